"""Muon on shards: each matrix goes to one owner by all-to-all, is orthogonalized, and comes back.

The momentum stays sharded. Matrices travel in bf16, to which torch's Muon rounds them before and
after its iteration, so the result is that of one process bit for bit.
"""

import heapq
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from zerograph import _torch
from zerograph.optim.sharded_update import (
    Member,
    ShardedUpdate,
    ShardGroup,
    by_shard_group,
    inherits,
)
from zerograph.sharding.layout import ParamSpec

_DTYPE = torch.bfloat16
# An owner receives at most so many elements at a time, or else one larger matrix.
_ROUND_ELEMENTS = 16 << 20


class Owned(NamedTuple):
    """A parameter, and the position in its shard group of the rank that orthogonalizes it."""

    member: Member
    owner: int


class MuonUpdate(ShardedUpdate):
    """The step of `torch.optim.Muon`."""

    takes_model_parallel = True

    @classmethod
    def replaces(cls, kind: type) -> bool:
        return inherits(kind, "torch", "Muon", "step")

    def new_keys(self, member: Member) -> Collection[str]:
        return ["momentum_buffer"]

    def state_specs(self, spec: ParamSpec, keys: Collection[str]) -> dict[str, ParamSpec]:
        return {key: spec for key in keys if key != "step"}

    def communicates(self, member: Member) -> bool:
        spec = member.spec
        is_cut = spec.model_parallel and spec.model_parallel.parts(*_matrix_dims(member)) > 1
        # A shard of a stack of matrices, such as packed experts, may consist of whole ones.
        return member.is_split and bool(is_cut or spec.dim in _matrix_dims(member))

    def sent_bytes(self, members: Sequence[Member]) -> list[int]:
        sent = {}
        for batch in assign_owners(members):
            for member, owner in batch:
                spec = member.spec
                sent[member.place] = spec.chunk if owner else spec.numel - spec.chunk
        return [sent[member.place] * _DTYPE.itemsize for member in members]

    def step(self, members: Sequence[Member]) -> None:
        for member in members:
            if not self.communicates(member):
                direction = self._direction(member)
                _orthogonalize(direction, member)
                _apply(member, direction)
        for ranks, split in by_shard_group(list(filter(self.communicates, members))).items():
            for batch in assign_owners(split):
                self._run_round(ranks, batch)

    def _direction(self, member: Member) -> Tensor:
        """Advance the momentum, and return this rank's shard of the matrix to orthogonalize."""
        momentum = _torch.local_tensor(self.state_of(member)["momentum_buffer"])
        gradient, beta = member.gradient, member.group["momentum"]
        momentum.lerp_(gradient, 1 - beta)
        direction = gradient.lerp(momentum, beta) if member.group["nesterov"] else momentum
        return direction.to(_DTYPE, copy=True, memory_format=torch.contiguous_format)

    def _run_round(self, ranks: ShardGroup, batch: Sequence[Owned]) -> None:
        shards = [(owner, self._direction(member)) for member, owner in batch]
        wholes: list[tuple[Member, Tensor]] = []
        parts: list[tuple[int, Tensor]] = []
        for (member, owner), (_, shard) in zip(batch, shards, strict=True):
            if owner == ranks.position:
                whole = shard.new_empty(member.spec.shape)
                wholes.append((member, whole))
                parts += enumerate(whole.split(member.spec.rows, member.spec.dim))
        ranks.all_to_all("Muon's matrices", _DTYPE, shards, parts)
        for member, whole in wholes:
            _orthogonalize(whole, member)
        ranks.all_to_all("Muon's updates", _DTYPE, parts, shards)
        for (member, _), (_, shard) in zip(batch, shards, strict=True):
            _apply(member, shard)


def assign_owners(members: Sequence[Member]) -> list[list[Owned]]:
    """Give each matrix of one shard group an owner, and divide them into rounds.

    The costliest matrix goes first, each to the rank that has the least work so far. So two ranks'
    work differs by at most one matrix, and a round has matrices of similar cost.
    """
    size = members[0].spec.sharding.shard_group.size
    loads = [(0, position) for position in range(size)]
    rounds: list[list[Owned]] = [[]]
    held = [0] * size
    for member in sorted(members, key=lambda member: -_flops(member.spec.full_shape)):
        load, owner = loads[0]
        heapq.heapreplace(loads, (load + _flops(member.spec.full_shape), owner))
        if held[owner] and held[owner] + member.spec.model_numel > _ROUND_ELEMENTS:
            rounds.append([])
            held = [0] * size
        held[owner] += member.spec.model_numel
        rounds[-1].append(Owned(member, owner))
    return rounds


def _as_matrices(shape: Sequence[int]) -> tuple[int, int, int]:
    """Count a tensor's matrices, rows and columns. As in DeepSpeed, a 4-D filter is one matrix."""
    if len(shape) == 4:
        return 1, shape[0], math.prod(shape[1:])
    return math.prod(shape[:-2]), shape[-2], shape[-1]


def _flops(shape: Sequence[int]) -> int:
    """Count the multiplications in one Newton-Schulz iteration."""
    count, *sides = _as_matrices(shape)
    short, long = sorted(sides)
    return count * short * short * (2 * long + short)


def _orthogonalize(tensor: Tensor, member: Member) -> None:
    """Overwrite whole matrices, or a tensor-parallel rank's part of them, with their updates."""
    split, whole = member.spec.model_parallel, tensor
    # All ranks of the mesh have the same position in their shard groups, so all are its owners.
    if split is not None and split.parts(*_matrix_dims(member)) > 1:
        whole = split.whole(tensor).contiguous()
    if whole.numel():
        for matrix in whole.view(_as_matrices(whole.shape)):
            matrix.copy_(_torch.newton_schulz(matrix, member.group))
    if split is not None and whole is not tensor:
        tensor.copy_(split.part_of(whole))


def _matrix_dims(member: Member) -> range:
    dims = len(member.spec.shape)
    return range(0 if dims == 4 else dims - 2, dims)


def _apply(member: Member, direction: Tensor) -> None:
    master, group = member.master, member.group
    if master.numel():
        rate, (_, rows, columns) = float(group["lr"]), _as_matrices(member.spec.full_shape)
        master.mul_(1 - rate * group["weight_decay"])
        master.add_(direction, alpha=-rate * _torch.muon_rate_factor(group, rows, columns))
