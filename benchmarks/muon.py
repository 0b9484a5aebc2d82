"""Muon's step with one owner for each matrix, beside one in which every rank takes all matrices."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

import zerograph
from benchmarks.contenders import Setting
from benchmarks.measure import meet
from benchmarks.workloads import blocks_of, build_model
from zerograph import _torch
from zerograph.capture.lookup import zero_state_of
from zerograph.coordination import process_groups

PEER = "all-gather"


class GatheringMuon:
    """Keeps the momentum sharded, gathers every update in bf16, and orthogonalizes all of them.

    A block's matrices travel in one all-gather, which overlaps the iterations of the block before.

    Attributes:
        masters: Its own copy of this rank's shard of each parameter.
        sent_bytes: What this rank has sent so far, without padding.
    """

    def __init__(self, blocks: Sequence[Sequence[Any]], settings: dict[str, Any]) -> None:
        self.blocks, self.settings, self.sent_bytes = blocks, settings, 0
        self.masters = {p: p.to_local().detach().clone() for block in blocks for p in block}
        self.momenta = {p: torch.zeros_like(master) for p, master in self.masters.items()}
        # gloo's threads run as they do for zerograph.
        with process_groups.as_batch():
            self.group = dist.new_group()
        self.rank, self.size = dist.get_rank(), dist.get_world_size()

    @torch.no_grad()
    def step(self) -> None:
        following = self._start_gather(self.blocks[0])
        for number, block in enumerate(self.blocks, 1):
            work, gathered = following
            if number < len(self.blocks):
                following = self._start_gather(self.blocks[number])
            work.wait()
            for parameter, shards in zip(block, gathered, strict=True):
                self._update(parameter, shards)

    def _start_gather(self, block: Sequence[Any]) -> tuple[Any, Sequence[Tensor]]:
        """Advance the momenta. Return the all-gather, and for each matrix a row for each rank."""
        beta, shapes = self.settings["momentum"], list(map(self._padded_shape, block))
        sizes = [shape.numel() for shape in shapes]
        own = self.masters[block[0]].new_empty(sum(sizes), dtype=torch.bfloat16)
        for parameter, shape, piece in zip(block, shapes, own.split(sizes), strict=True):
            gradient, momentum = _torch.local_tensor(parameter.grad), self.momenta[parameter]
            momentum.lerp_(gradient, 1 - beta)
            rows, columns = gradient.shape
            piece.view(shape)[:rows, :columns] = gradient.lerp(momentum, beta)
            self.sent_bytes += (self.size - 1) * gradient.numel() * own.itemsize
        gathered = own.new_empty(self.size, len(own))
        work = _torch.all_gather_single(gathered.view(-1), own, self.group, async_op=True)
        return work, gathered.split(sizes, dim=1)

    def _update(self, parameter: Any, shards: Tensor) -> None:
        master, dim, shape = self.masters[parameter], _dim(parameter), self._padded_shape(parameter)
        rows, columns = parameter.shape
        padded = torch.cat(shards.unflatten(1, shape).unbind(), dim)
        whole = _torch.newton_schulz(padded[:rows, :columns].contiguous(), self.settings)
        start = min(self.rank * shape[dim], whole.shape[dim])
        rate = self.settings["lr"]
        master.mul_(1 - rate * self.settings["weight_decay"])
        factor = _torch.muon_rate_factor(self.settings, rows, columns)
        master.add_(whole.narrow(dim, start, master.shape[dim]), alpha=-rate * factor)

    def _padded_shape(self, parameter: Any) -> torch.Size:
        shape, dim = list(parameter.shape), _dim(parameter)
        shape[dim] = -(-shape[dim] // self.size)
        return torch.Size(shape)


def compare(model_name: str | None, setting: Setting, rounds: int) -> dict[str, Any]:
    """Step equal shards of the blocks' matrices in turn, and return each contender's figures."""
    model = build_model(model_name, setting.workload, setting.device)
    zerograph.compile(model, zerograph.Config(backend="eager", persistence_threshold=0))
    blocks = [[p for p in block.parameters() if p.dim() == 2] for block in blocks_of(model)]
    matrices = [parameter for block in blocks for parameter in block]
    ours = torch.optim.Muon(matrices, lr=0.02)
    peer, traffic = GatheringMuon(blocks, ours.defaults), zero_state_of(model).communicator.traffic
    steps: dict[str, Callable[[], Any]] = {"zerograph": ours.step, PEER: peer.step}

    torch.manual_seed(dist.get_rank())
    _draw_gradients(matrices)
    sent_before = traffic.sent_bytes
    counts = {name: _count_iterations(step) for name, step in steps.items()}
    sent = {"zerograph": traffic.sent_bytes - sent_before, PEER: peer.sent_bytes}

    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for number in range(rounds):
        _draw_gradients(matrices)
        for name in sorted(steps, reverse=bool(number % 2)):
            meet(setting.device)
            start = time.perf_counter()
            steps[name]()
            meet(setting.device)
            seconds[name].append(time.perf_counter() - start)

    differing = sum(int((p.to_local() != own).sum()) for p, own in peer.masters.items())
    contenders = {
        name: {
            "seconds": statistics.median(own),
            "ratio": statistics.median(map(float.__truediv__, own, seconds["zerograph"])),
            "sent_bytes": _most(sent[name], setting.device),
            "matrices": _most(counts[name], setting.device),
        }
        for name, own in seconds.items()
    }
    return {"contenders": contenders, "weights_agree": not _most(differing, setting.device)}


def _dim(parameter: DTensor) -> int:
    return int(parameter.placements[-1].dim)  # type: ignore[attr-defined]


def _draw_gradients(parameters: Sequence[Tensor]) -> None:
    for parameter in parameters:
        parameter.grad = torch.empty_like(parameter)
        _torch.local_tensor(parameter.grad).normal_()


def _count_iterations(step: Callable[[], Any]) -> int:
    """Run a step, which also warms up, and count the matrices that this rank orthogonalizes."""
    count, newton_schulz = 0, _torch.newton_schulz

    def counting(*arguments: Any) -> Tensor:
        nonlocal count
        count += 1
        return newton_schulz(*arguments)

    with mock.patch.object(_torch, "newton_schulz", counting):
        step()
    return count


def _most(count: int, device: torch.device) -> int:
    """Return the largest of the ranks' counts."""
    largest = torch.tensor(count, device=device)
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    return int(largest)
