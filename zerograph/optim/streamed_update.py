"""Runs the update's schedule: each portion is read, updated and written, through a few buffers."""

import contextlib
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from zerograph import _torch
from zerograph.buffer_pool import BufferPool
from zerograph.offload import files
from zerograph.offload.copy_engine import WaitFunction
from zerograph.optim import elementwise, offloaded_state, updates
from zerograph.optim.elementwise import Task, Work
from zerograph.optim.step_hooks import is_elementwise
from zerograph.schedule.nodes import Offload, Reload, Update, WaitReload
from zerograph.sharding.portions import Portion
from zerograph.state import ZeroState


class _Staged(NamedTuple):
    works: list[Work]
    copies: list[tuple[Tensor, Tensor]]  # each buffer, with the offloaded run that it stands for
    job: WaitFunction


class Streaming:
    """One optimizer step on one model's offloaded parameters."""

    def __init__(self, optimizer: Optimizer, zero_state: ZeroState) -> None:
        """Allocate new state and check the files first, so that most faults change nothing."""
        self._optimizer = optimizer
        self._zero_state = zero_state
        self._copy_engine = zero_state.copy_engine
        self._is_adam = updates.is_plain_adam(optimizer)
        self._pools = {
            "device": BufferPool(self._copy_engine.device),
            "cpu": BufferPool(torch.device("cpu")),
        }
        groups = {
            param: group
            for param, group in offloaded_state.offloaded(optimizer, zero_state)
            if zero_state.params[param].grad is not None
        }
        offloaded_state.move_to_tiers(optimizer, zero_state)
        new: dict[int, dict[str, Tensor]] = {param: {} for param in groups}
        for (param, key, _), room in offloaded_state.zeros(
            zero_state, list(self._lacking(groups))
        ).items():
            new[param][key] = room
        self._tasks = {}
        self._first_states: dict[Tensor, dict[str, Tensor]] = {}
        for param, group in groups.items():
            parameter = zero_state.params[param]
            state = optimizer.state[parameter]
            if self._is_adam and not state:
                state = {"step": torch.zeros((), device="cpu"), **new.pop(param)}
                self._first_states[parameter] = state
            moments = {k: v for k, v in state.items() if is_elementwise(k, v, parameter)}
            before = {key: value for key, value in state.items() if key not in moments}
            fresh = new.get(param, {})
            self._tasks[param] = Task(parameter, group, moments | fresh, frozenset(fresh), before)
            for tensor in (parameter, *moments.values()):
                files.require_whole(_torch.local_tensor(tensor))

    def install_new_state(self) -> None:
        """Give the optimizer the state that it lacked, once all ranks have allocated theirs."""
        for parameter, state in self._first_states.items():
            self._optimizer.state[parameter].update(state)

    def run(self, divisor: float) -> list[Tensor]:
        """Update the parameters that still have gradients, and return them."""
        self._tasks = {p: t for p, t in self._tasks.items() if t.parameter.grad is not None}
        if not self._tasks:
            return []
        schedule = self._zero_state.planner.update
        staged: dict[int, _Staged] = {}
        writes: deque[WaitFunction] = deque()
        try:
            for node in schedule.nodes:
                portion = schedule.portions[node.portion]
                match node:
                    case Reload():
                        while len(writes) > 1:
                            writes.popleft()()
                        staged[node.portion] = self._read(portion)
                    case WaitReload():
                        staged[node.portion].job()
                    case Update():
                        elementwise.step(
                            self._optimizer, staged[node.portion].works, divisor, self._is_adam
                        )
                    case Offload():
                        writes.append(self._write(portion, staged.pop(node.portion).copies))
            while writes:
                writes.popleft()()
        finally:
            for job in (*writes, *(each.job for each in staged.values())):
                # A second error would hide the first.
                with contextlib.suppress(Exception):
                    job()
        for task in self._tasks.values():
            self._optimizer.state[task.parameter].update(task.after | task.moments)
        updated = [task.parameter for task in self._tasks.values()]
        torch.autograd.graph.increment_version(updated)
        return updated

    def _lacking(self, groups: dict[int, dict[str, object]]) -> Iterator[offloaded_state.Wanted]:
        known: dict[object, dict[str, torch.dtype]] = {}
        for param, group in groups.items():
            parameter = self._zero_state.params[param]
            state = self._optimizer.state[parameter]
            kind = id(group), parameter.dtype, *((k, v is None) for k, v in state.items())
            if self._is_adam:
                known[kind] = dict.fromkeys(() if state else updates.MOMENTS, parameter.dtype)
            elif kind not in known:
                known[kind] = elementwise.moments_added(self._optimizer, group, parameter, state)
            yield from (offloaded_state.Wanted(param, *pair) for pair in known[kind].items())

    def _read(self, portion: Portion) -> _Staged:
        on_device = portion.placement.gradient == "device"
        works, reads, copies = [], [], []
        # Each entry is a table of one run's tensors, and the key of one that must be staged.
        away: list[tuple[dict[str, Tensor], str, bool]] = []
        tables = []
        for param, start, stop in portion.runs:
            if (task := self._tasks.get(param)) is None:
                continue
            tensors = {"": task.parameter, **task.moments}
            table = {k: _flat(tensor)[start:stop] for k, tensor in tensors.items()}
            for key, run in table.items():
                tier = portion.placement.state if key else portion.placement.master
                crosses = on_device and tier != "device" and self._copy_engine.separate
                if run.numel() and (crosses or files.is_in_file(run)):
                    away.append((table, key, key not in task.fresh))
            assert task.parameter.grad is not None
            tables.append(
                (task, table, _torch.local_tensor(task.parameter.grad).reshape(-1)[start:stop])
            )
        buffers = self._buffers(portion, [table[key] for table, key, _ in away])
        for (table, key, exists), buffer in zip(away, buffers, strict=True):
            copies.append((buffer, table[key]))
            reads += copies[-1:] if exists else []
            table[key] = buffer
        works = [Work(task, table.pop(""), gradient, table) for task, table, gradient in tables]
        stream = self._copy_engine.h2d
        copy = stream.to_device if on_device else files.load
        job = stream.start(lambda: [copy(*pair) for pair in reads]) if reads else lambda: None
        return _Staged(works, copies, job)

    def _write(self, portion: Portion, copies: list[tuple[Tensor, Tensor]]) -> WaitFunction:
        stream = self._copy_engine.d2h
        copy = stream.to_host if portion.placement.gradient == "device" else files.store
        if not copies:
            return lambda: None
        return stream.start(lambda: [copy(placement, buffer) for buffer, placement in copies])

    def _buffers(self, portion: Portion, runs: Sequence[Tensor]) -> list[Tensor]:
        if not runs:
            return []
        sizes = [files.paged(run.nbytes) for run in runs]
        whole = files.page_aligned(
            self._pools[portion.placement.gradient].take(sum(sizes) + files.PAGE)
        )
        parts = whole[: sum(sizes)].split(sizes)
        return [part[: run.nbytes].view(run.dtype) for part, run in zip(parts, runs, strict=True)]


def _flat(tensor: Tensor) -> Tensor:
    return _torch.local_tensor(tensor).view(-1)
