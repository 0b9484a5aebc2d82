"""Runs the forwards of several micro-batches block by block, so that they share each gather.

[Note: accumulation by layer]
Each micro-batch's `loss_fn` runs in a greenlet. It pauses as its first training forward of the
model begins, around each region of that forward, and as the forward ends.

- To the runtime, a group's forwards are one forward, in which each use of a unit has the compute of
  all micro-batches. So the schedule is that of a single micro-batch.
- Autograd runs the latest node first, by a counter that greenlets share and threads do not. So one
  backward of all the losses also goes block by block.
- The script's own code runs only outside that forward, and for one micro-batch at a time.
- Each micro-batch has its own grad mode, autocast, saved-tensor hooks, torch modes and random
  stream. It reads back the attributes that it has assigned to modules, whatever others assign, and
  so does its recomputation in the backward.
- One that changes the model, another's inputs or a generator other than torch's before its forward
  runs *alone*, as in the plain loop. Its changes are taken back until those before it have ended.
- A forward that edits a buffer in place cannot be kept apart from the others. If a model may
  do that, its first micro-batch ever runs alone to show it. An edit that shows only in a group
  raises.
"""

import bisect
import contextlib
import contextvars
import enum
import functools
import random
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import greenlet
import numpy as np
import torch
from torch import Tensor, nn

from zerograph import _torch
from zerograph.accumulation.micro_batch_state import (
    Change,
    Generators,
    ModuleAttributes,
    Place,
    Stream,
    TensorWatch,
    is_same,
    is_same_stream,
    may_edit_buffers,
    tensors_of,
)
from zerograph.capture.blocks import MOST_COPIED_ELEMENTS, running_statistics
from zerograph.capture.modules import module_state_of
from zerograph.capture.regions import Role
from zerograph.errors import UnsupportedError
from zerograph.forward_context import ForwardContext
from zerograph.state import ZeroState


@dataclass
class _Habits:
    """What a model's forwards have been seen to do with its buffers."""

    is_known: bool  # whether a micro-batch has run alone to show that, or none needs to
    edited: str | None = None  # the name of a buffer that they edit in place
    # The ids of the buffers that some kernel reads in a way that may be a write.
    read_by_address: set[int] = field(default_factory=set)


_habits: weakref.WeakKeyDictionary[ZeroState, _Habits] = weakref.WeakKeyDictionary()


def edited_buffer(zero_state: ZeroState) -> str | None:
    """Name a buffer that the model's micro-batches have been seen to edit in place."""
    return _habits[zero_state].edited if zero_state in _habits else None


class Progress(enum.Enum):
    """Where a micro-batch waits."""

    NEW = enum.auto()
    AT_FORWARD = enum.auto()
    IN_FORWARD = enum.auto()
    PAST_FORWARD = enum.auto()
    DONE = enum.auto()


class MicroBatch:
    """One call of `loss_fn`, which can pause."""

    def __init__(self, compute_loss: Callable[[], Tensor]) -> None:
        self.progress = Progress.NEW
        self.loss: Any = None
        self.call: Any = None  # the module and the arguments of the forward at which it waits
        self.region: nn.Module | None = None  # the region or eager parent at which it waits there
        self.assigned: dict[Place, Any] = {}  # its view of the modules' attributes that differ
        self.thread_state: Any = None
        self.context: ForwardContext | None = None
        # Each function makes one of its changes again, which earlier micro-batches must not see.
        self.put_off: list[Callable[[], object]] = []
        # The states of torch's default generators and of the others. `None` is the script's stream.
        self.stream: Stream | None = None
        self.first_stream: Stream = []
        self.other_stream: Stream | None = None
        # The autograd nodes that it has created.
        self.nodes: list[Any] = []
        # Holds the context of the group's forward, which the first micro-batch enters.
        self.opens: contextlib.ExitStack | None = None
        self.is_alone = False
        self.greenlet = greenlet.greenlet(compute_loss)
        self.greenlet.gr_context = contextvars.copy_context()

    @contextlib.contextmanager
    def sharing(self, forward: Any, module: nn.Module, args: Any, kwargs: Any) -> Iterator[None]:
        """Take part in the group's forward, in place of one's own."""
        self.call = module, args, kwargs
        self._wait(Progress.AT_FORWARD)
        self.call = None
        if self.is_alone:
            self.progress = Progress.PAST_FORWARD
            with forward:
                yield
            return
        if self.opens is not None:
            self.opens.enter_context(forward)
        self.progress = Progress.IN_FORWARD
        yield
        self._wait(Progress.PAST_FORWARD)

    def can_share(self) -> bool:
        """Whether a forward that begins now is this micro-batch's first."""
        return self.progress is Progress.NEW and greenlet.getcurrent() is self.greenlet

    def pause_at(self, region: nn.Module) -> None:
        """Let the group's other micro-batches come as far."""
        is_running = greenlet.getcurrent() is self.greenlet and not _torch.in_backward()
        if self.progress is Progress.IN_FORWARD and is_running:
            self.region = region
            self._wait(Progress.IN_FORWARD)

    def catch_up(self) -> None:
        """Make the changes that were put off for the sake of the earlier micro-batches."""
        while self.put_off:
            self.put_off.pop()()

    def _wait(self, progress: Progress) -> None:
        self.progress = progress
        self.greenlet.parent.switch()  # type: ignore[union-attr]


class Interleaver:
    """Switches between the micro-batches of one call of `accumulate`."""

    def __init__(self, model: nn.Module, zero_state: ZeroState) -> None:
        self._model, self._zero_state = model, zero_state
        self._attributes = attributes = ModuleAttributes(model)
        self._devices = tuple({"cpu", zero_state.device.type})
        defaults = [torch.default_generator]
        if zero_state.device.type == "cuda":
            defaults.append(torch.cuda.default_generators[zero_state.device.index])
        self._generators = Generators(defaults)
        held = (each for each in attributes.instances(Generators.KINDS) if each not in defaults)
        self._other_generators = Generators([np.random, random, *held])
        if zero_state not in _habits:
            _habits[zero_state] = _Habits(is_known=not may_edit_buffers(model))
        self._habits = _habits[zero_state]
        self._started: list[MicroBatch] = []
        # The buffers and inputs of the micro-batches that wait, or that have run together.
        self._watch: TensorWatch | None = None
        # The attributes that the latest group has changed, with their values before it.
        self._originals: dict[Place, Any] = {}
        # The autograd sequence number at each switch, and the micro-batch that ran from there.
        self._turns: list[tuple[int, MicroBatch]] = []
        self._positions: dict[nn.Module, int] = {}
        regions: dict[nn.Module, list[int]] = {}
        outer: list[nn.Module] = []

        def visit(module: nn.Module) -> None:
            if getattr(module_state_of(module), "role", None) is Role.REGION:
                regions[module] = attributes.tables_of(module.modules())
            else:
                outer.append(module)
                for child in module.children():
                    visit(child)
            self._positions[module] = len(self._positions)

        visit(model)
        self._outer = set(attributes.tables_of(outer))
        # What a turn from a module may assign to: the outer modules, that region and the next.
        self._tables: dict[nn.Module | None, list[int]] = {}
        following: list[int] = []
        for module in reversed(self._positions):
            self._tables[module] = [*self._outer, *regions.get(module, ()), *following]
            following = regions.get(module, following)

    def start(self, compute_loss: Callable[[], Tensor]) -> MicroBatch:
        """Run a micro-batch up to its forward. One that has changed what others read runs alone."""
        attributes, new = self._attributes, MicroBatch(compute_loss)
        waiting = [each for each in self._started if each.progress is not Progress.DONE]
        self._started = [*waiting, new]
        watch = TensorWatch()
        if waiting:
            # The waiting micro-batches' forwards are yet to read the buffers and inputs.
            watch = self._watch = self._watch or self._watch_buffers()
            watch.add(("an input", value) for value in _torch.tree_leaves(waiting[-1].call[1:]))
            previous = waiting[-1].stream or self._generators.current()
            new.stream = new.first_stream = self._generators.seeded_from(previous)
        attributes.changes()
        trainable, versions = attributes.swap_trainable(), attributes.versions()
        other_stream = self._other_generators.current()
        self._switch(new)

        changes, edits = attributes.changes(), watch.edited()
        has_edited_weights = attributes.versions() != versions
        lost = [each.name for each in edits if each.values is None]
        if waiting and (lost or has_edited_weights):
            raise UnsupportedError(
                f"loss_fn edits {next(iter(lost), 'a parameter')} in place, which earlier "
                "micro-batches have yet to use. Pass group_size=1 to accumulate, which runs them "
                "in turn."
            )
        # The earlier micro-batches must not see the new one's changes, which are put off.
        if changes:
            attributes.assign({place: change.old for place, change in changes.items()})
            values = {place: change.new for place, change in changes.items()}
            new.put_off.append(functools.partial(attributes.assign, values))
        if (own := attributes.swap_trainable(trainable)) != trainable:
            new.put_off.append(functools.partial(attributes.swap_trainable, own))
        for _, tensor, _, earlier in edits:
            new.put_off.append(functools.partial(setattr, tensor, "data", tensor.data))
            tensor.data = earlier  # type: ignore[assignment]
        if not is_same_stream(other_stream, self._other_generators.current()):
            own_stream = self._other_generators.swap(other_stream)
            new.put_off.append(functools.partial(self._other_generators.swap, own_stream))
        is_safe = self._habits.is_known and not (self._habits.edited or has_edited_weights)
        new.is_alone = bool(new.put_off) or not is_safe or new.progress is Progress.DONE
        return new

    def run_alone(self, micro_batch: MicroBatch) -> None:
        """Finish a micro-batch that shares nothing, which may be the latest to have started."""
        micro_batch.catch_up()
        micro_batch.is_alone, self._watch = True, None
        is_trial = not self._habits.is_known and micro_batch.progress is not Progress.DONE
        watch = self._watch_buffers() if is_trial else None
        self._switch(micro_batch)
        if watch is not None:
            self._habits.is_known = True
            self._note_edits(watch, read=None)

    def run_together(self, group: Sequence[MicroBatch]) -> str | None:
        """Finish these micro-batches, and name what they turn out to share, if anything."""
        attributes, late = self._attributes, Counter[Place]()
        unexplained: list[Place] = []
        previous = None

        def resume(position: int, tables: list[int] | None, is_late: bool) -> None:
            each = group[position]
            # As in the plain loop, a micro-batch finds the attributes that earlier ones assigned.
            for earlier in reversed(group[:position] if self._originals else ()):
                each.assigned = earlier.assigned | each.assigned
            attributes.assign(each.assigned)
            self._switch(each)
            for place, change in attributes.changes(tables).items():
                is_outer = tables is None or place.table in self._outer
                differs = not any(is_same(other.assigned.get(place), change.new) for other in group)
                late[place] += is_late and is_outer and differs and _may_be_carried_over(change.new)
                self._note_assignment(group[: position + 1], place, change)

        attributes.changes()
        self._turns.clear()
        self._originals.clear()
        watch = self._watch = self._watch_buffers()
        with contextlib.ExitStack() as group[0].opens:
            try:
                with self._other_streams(group):
                    for position in range(len(group)):
                        resume(position, None, is_late=False)
                while inside := [each for each in group if each.progress is Progress.IN_FORWARD]:
                    region = min((each.region for each in inside), key=self._positions.__getitem__)  # type: ignore[arg-type]
                    if region is not previous:
                        unexplained += attributes.changes(self._tables[region])
                    previous = region
                    for each in (each for each in inside if each.region is region):
                        resume(group.index(each), self._tables[region], is_late=True)
            except BaseException:
                self.cancel()
                raise
        unexplained += attributes.changes()
        for position in range(len(group)):
            resume(position, None, is_late=True)
        self._note_edits(watch, self._habits.read_by_address)
        if self._habits.edited:
            return f"the buffer {self._habits.edited}, which is edited in place"
        for place in (*unexplained, *(place for place, count in late.items() if count > 1)):
            return f"the attribute {attributes.describe(place)}"
        if not all(map(self._find_own_nodes, group)):
            return "a tensor, perhaps through a list or a global variable"
        return None

    def undo_group(self) -> None:
        """Take back what the group that has just run together has done to the model."""
        self._attributes.assign(self._originals)
        if self._watch is not None:
            self._watch.undo()

    @contextlib.contextmanager
    def backward_of(self, group: Sequence[MicroBatch]) -> Iterator[None]:
        """Give each micro-batch its attributes back, for a checkpoint's recomputation to read."""
        self._watch = None
        if not any(each.assigned for each in group):
            yield
            return
        latest = None

        def turn_to(micro_batch: MicroBatch, _: Any = None) -> None:
            nonlocal latest
            if micro_batch is not latest:
                latest = micro_batch
                self._attributes.assign(micro_batch.assigned)

        with contextlib.ExitStack() as hooks:
            hooks.callback(turn_to, group[-1])
            for each in group:
                for node in each.nodes:
                    hooks.enter_context(node.register_prehook(functools.partial(turn_to, each)))
            yield

    def cancel(self) -> None:
        """Unwind the micro-batches that have not ended."""
        for each in reversed(self._started):
            each.catch_up()
            if each.greenlet:
                # A second error would hide the first.
                with contextlib.suppress(Exception):
                    self._switch(each, cancels=True)

    def _switch(self, micro_batch: MicroBatch, cancels: bool = False) -> None:
        """Run a micro-batch until it pauses or ends."""
        zero_state, latest = self._zero_state, self._zero_state.context
        if micro_batch.progress is Progress.DONE:
            # A recomputation in its backward must run as its forward did.
            zero_state.set_context(micro_batch.context or latest, None)
            return
        own = _torch.take_thread_state(self._devices)
        _torch.restore_thread_state(micro_batch.thread_state or own)
        own_stream = self._generators.swap(micro_batch.stream)
        other_stream = self._other_generators.swap(micro_batch.other_stream)
        zero_state.set_context(micro_batch.context or latest, micro_batch)
        self._turns.append((_torch.next_sequence_number(), micro_batch))
        try:
            result = micro_batch.greenlet.throw() if cancels else micro_batch.greenlet.switch()
        finally:
            micro_batch.context = zero_state.context
            zero_state.set_context(latest if zero_state.in_forward else zero_state.context, None)
            micro_batch.stream = self._generators.swap(own_stream)
            micro_batch.other_stream = self._other_generators.swap(other_stream)
            micro_batch.thread_state = _torch.take_thread_state(self._devices)
            _torch.restore_thread_state(own)
        if micro_batch.greenlet.dead:
            micro_batch.progress, micro_batch.loss = Progress.DONE, result
            if not is_same_stream(micro_batch.first_stream, micro_batch.stream or []):
                _advance_seeds()

    def _note_assignment(self, up_to: Sequence[MicroBatch], place: Place, change: Change) -> None:
        """Record what the last of these micro-batches has assigned, which the others do not see."""
        original = self._originals.setdefault(place, change.old)
        for earlier in up_to[:-1]:
            original = earlier.assigned.setdefault(place, original)
        up_to[-1].assigned[place] = change.new

    def _watch_buffers(self) -> TensorWatch:
        watch = TensorWatch()
        watch.add(tensors_of(self._model), MOST_COPIED_ELEMENTS)
        return watch

    def _note_edits(self, watch: TensorWatch, read: set[int] | None) -> None:
        edits = watch.edited(running_statistics(self._model), read)
        self._habits.edited = next((each.name for each in edits), None)

    @contextlib.contextmanager
    def _other_streams(self, group: Sequence[MicroBatch]) -> Iterator[None]:
        """Give out streams of the other generators, to keep if the forwards' beginnings use them.

        That is where a forward would seed one. To swap them at every turn takes too long otherwise.
        """
        generators, followers = self._other_generators, group[1:]
        scripts = generators.current()
        firsts = [generators.seeded_from(scripts, each.first_stream) for each in followers]
        for each, stream in zip(followers, firsts, strict=True):
            each.other_stream = stream
        yield
        if is_same_stream(scripts, generators.current()):
            if all(map(is_same_stream, firsts, (each.other_stream or [] for each in followers))):
                for each in followers:
                    each.other_stream = None
            else:
                _advance_seeds()

    def _find_own_nodes(self, micro_batch: MicroBatch) -> bool:
        """Collect a micro-batch's autograd nodes, and return false if one of them is another's."""
        starts = [start for start, _ in self._turns]
        pending, seen = [getattr(micro_batch.loss, "grad_fn", None)], set()
        while pending:
            node = pending.pop()
            # Our own nodes lead to the parameters, and a leaf's node has no sequence number.
            if node is None or node in seen or hasattr(node, "zerograph_runtime"):
                continue
            seen.add(node)
            turn = bisect.bisect_right(starts, _torch.sequence_number(node)) - 1
            if turn >= 0 and node.next_functions and not hasattr(node, "handles"):
                if self._turns[turn][1] is not micro_batch:
                    return False
                if micro_batch.assigned:
                    micro_batch.nodes.append(node)
                pending += (source for source, _ in node.next_functions)
        return True


def _advance_seeds() -> None:
    """Make the next streams differ from these, even if the first micro-batch draws nothing."""
    torch.rand((), device="cpu")


def _may_be_carried_over(value: Any) -> bool:
    """Whether a plain loop could hand this to the next micro-batch, unlike a part of a graph."""
    leaves = [leaf for leaf in _torch.tree_leaves(value) if leaf is not None]
    return not all(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in leaves)
