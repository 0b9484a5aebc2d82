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
  stream. It reads back the attributes that it has assigned to modules, whatever others assign.
"""

import bisect
import contextlib
import contextvars
import enum
import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import greenlet
import torch
from torch import Tensor, nn

from zerograph import _torch
from zerograph.capture.module_attributes import ModuleAttributes, Place, is_same
from zerograph.capture.modules import module_state_of
from zerograph.capture.regions import Role
from zerograph.errors import UnsupportedError
from zerograph.state import ZeroState


class SharedStateError(UnsupportedError):
    """Micro-batches that passed the blocks together have turned out to depend on each other."""


class Progress(enum.Enum):
    """Where a micro-batch waits."""

    NEW = enum.auto()
    AT_FORWARD = enum.auto()
    IN_FORWARD = enum.auto()
    PAST_FORWARD = enum.auto()
    DONE = enum.auto()


class MicroBatch:
    """One call of `loss_fn`, which can pause.

    Attributes:
        call: The module of the forward at which it waits, with the arguments.
        region: The region or the eager parent at which it waits inside that forward.
        assigned: What it has assigned to the modules' attributes.
    """

    def __init__(self, compute_loss: Callable[[], Tensor]) -> None:
        self.progress = Progress.NEW
        self.loss: Any = None
        self.call: Any = None
        self.region: nn.Module | None = None
        self.assigned: dict[Place, Any] = {}
        self.thread_state: Any = None
        self.random_state: list[Tensor] | None = None
        self.first_random_state: list[Tensor] = []
        # The bracket of the group's forward, which the first micro-batch opens.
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

    def _wait(self, progress: Progress) -> None:
        self.progress = progress
        self.greenlet.parent.switch()  # type: ignore[union-attr]


class Interleaver:
    """Switches between the micro-batches of one call of `accumulate`."""

    def __init__(self, model: nn.Module, zero_state: ZeroState) -> None:
        self._zero_state = zero_state
        self._attributes = ModuleAttributes(model)
        self._devices = tuple({"cpu", zero_state.device.type})
        self._generators = [torch.default_generator]
        if zero_state.device.type == "cuda":
            self._generators.append(torch.cuda.default_generators[zero_state.device.index])
        self._started: list[MicroBatch] = []
        # The autograd sequence number at each switch, and the micro-batch that ran from there.
        self._turns: list[tuple[int, MicroBatch]] = []
        self._positions: dict[nn.Module, int] = {}
        self._tables: dict[nn.Module | None, list[int]] = {}
        outer: list[nn.Module] = []

        def visit(module: nn.Module) -> None:
            if getattr(module_state_of(module), "role", None) is Role.REGION:
                self._tables[module] = self._attributes.tables_of(module.modules())
            else:
                outer.append(module)
                for child in module.children():
                    visit(child)
            self._positions[module] = len(self._positions)

        visit(model)
        self._outer = set(self._attributes.tables_of(outer))

    def start(self, compute_loss: Callable[[], Tensor]) -> MicroBatch:
        """Run a micro-batch up to its forward. One that has changed the model runs alone."""
        attributes, new = self._attributes, MicroBatch(compute_loss)
        self._started = [each for each in self._started if each.progress is not Progress.DONE]
        if self._started:
            new.random_state = new.first_random_state = self._new_stream(self._started[-1])
        self._started.append(new)
        attributes.changes()
        trainable = attributes.swap_trainable()
        self._switch(new)
        changes = attributes.changes()
        # Those before it must not see its changes, so these wait until it goes on.
        attributes.assign({place: change.old for place, change in changes.items()})
        new.assigned = {place: change.new for place, change in changes.items()}
        attributes.trainable = attributes.swap_trainable(trainable)
        new.is_alone = (
            bool(changes) or attributes.trainable != trainable or new.progress is Progress.DONE
        )
        return new

    def run_alone(self, micro_batch: MicroBatch) -> None:
        """Finish a micro-batch that shares nothing, which may be the latest to have started."""
        self._attributes.assign(micro_batch.assigned)
        if micro_batch.is_alone:
            self._attributes.swap_trainable(self._attributes.trainable)
        micro_batch.is_alone = True
        self._switch(micro_batch)

    def run_together(self, group: Sequence[MicroBatch]) -> None:
        """Finish these micro-batches, or raise if they turn out to depend on each other."""
        late: Counter[Place] = Counter()

        def resume(each: MicroBatch, tables: list[int] | None, is_late: bool) -> None:
            self._attributes.assign(each.assigned)
            self._switch(each)
            for place, (_, value) in self._attributes.changes(tables).items():
                is_outer = tables is None or place.table in self._outer
                differs = not any(is_same(other.assigned.get(place), value) for other in group)
                late[place] += is_late and is_outer and differs and _may_be_carried_over(value)
                each.assigned[place] = value

        self._attributes.changes()
        self._turns.clear()
        with contextlib.ExitStack() as group[0].opens:
            try:
                for each in group:
                    resume(each, list(self._outer), is_late=False)
                while inside := [each for each in group if each.progress is Progress.IN_FORWARD]:
                    region = min((each.region for each in inside), key=self._positions.__getitem__)  # type: ignore[arg-type]
                    tables = [*self._outer, *self._tables.get(region, ())]
                    for each in (each for each in inside if each.region is region):
                        resume(each, tables, is_late=True)
            except BaseException:
                self.cancel()
                raise
        unexplained = list(self._attributes.changes())
        for each in group:
            resume(each, None, is_late=True)
        carried = [place for place, count in late.items() if count > 1]
        for place in (*unexplained, *carried):
            raise _shared(f"the attribute {self._attributes.describe(place)}")
        if any(map(self._uses_anothers_tensor, group)):
            raise _shared("a tensor, perhaps through a list or a global variable")

    def inside(self, micro_batch: MicroBatch, function: Callable[[], int]) -> int:
        """Call a function under a waiting micro-batch's autocast."""
        own = _torch.take_thread_state(self._devices)
        _torch.restore_thread_state(micro_batch.thread_state._replace(stacks=own.stacks))
        try:
            return function()
        finally:
            _torch.take_thread_state(self._devices)
            _torch.restore_thread_state(own)

    def cancel(self) -> None:
        """Unwind the micro-batches that have not ended."""
        for each in reversed(self._started):
            if each.greenlet:
                if each.is_alone and each.progress is Progress.AT_FORWARD:
                    self._attributes.assign(each.assigned)
                    self._attributes.swap_trainable(self._attributes.trainable)
                # A second error would hide the first.
                with contextlib.suppress(Exception):
                    self._switch(each, cancels=True)

    def _switch(self, micro_batch: MicroBatch, cancels: bool = False) -> None:
        """Run a micro-batch until it pauses or ends."""
        if micro_batch.progress is Progress.DONE:
            return
        zero_state = self._zero_state
        own = _torch.take_thread_state(self._devices)
        _torch.restore_thread_state(micro_batch.thread_state or own)
        own_stream = self._swap_stream(micro_batch.random_state)
        zero_state.micro_batch = micro_batch
        zero_state.in_forward = micro_batch.progress is Progress.IN_FORWARD
        self._turns.append((_torch.next_sequence_number(), micro_batch))
        try:
            result = micro_batch.greenlet.throw() if cancels else micro_batch.greenlet.switch()
        finally:
            zero_state.micro_batch, zero_state.in_forward = None, False
            micro_batch.random_state = self._swap_stream(own_stream)
            micro_batch.thread_state = _torch.take_thread_state(self._devices)
            _torch.restore_thread_state(own)
        if micro_batch.greenlet.dead:
            micro_batch.progress, micro_batch.loss = Progress.DONE, result
            if not all(
                map(torch.equal, micro_batch.first_random_state, micro_batch.random_state or ())
            ):
                # The next seeds must differ, even if the first micro-batch draws nothing.
                torch.rand((), device="cpu")

    def _swap_stream(self, state: list[Tensor] | None) -> list[Tensor] | None:
        """Set the generators' states, and return the former. `None` stands for the script's own."""
        if state is None:
            return None
        before = [generator.get_state() for generator in self._generators]
        for generator, own in zip(self._generators, state, strict=True):
            generator.set_state(own)
        return before

    def _new_stream(self, previous: MicroBatch) -> list[Tensor]:
        """Seed a stream from the previous micro-batch's, without drawing from the script's."""
        sources = previous.random_state or [generator.get_state() for generator in self._generators]
        digest = hashlib.sha256(b"".join(state.numpy().tobytes() for state in sources)).digest()
        seed = int.from_bytes(digest[:8])
        return [torch.Generator(g.device).manual_seed(seed).get_state() for g in self._generators]

    def _uses_anothers_tensor(self, micro_batch: MicroBatch) -> bool:
        starts = [start for start, _ in self._turns]
        pending, seen = [getattr(micro_batch.loss, "grad_fn", None)], set()
        while pending:
            node = pending.pop()
            # Our own nodes lead to the parameters, and a leaf's has no number.
            if node is None or node in seen or hasattr(node, "zerograph_runtime"):
                continue
            seen.add(node)
            turn = bisect.bisect_right(starts, _torch.sequence_number(node)) - 1
            if turn >= 0 and node.next_functions and not hasattr(node, "handles"):
                if self._turns[turn][1] is not micro_batch:
                    return True
                pending += (source for source, _ in node.next_functions)
        return False


def _may_be_carried_over(value: Any) -> bool:
    """Whether a plain loop could hand this to the next micro-batch, unlike a part of a graph."""
    leaves = [leaf for leaf in _torch.tree_leaves(value) if leaf is not None]
    return not all(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in leaves)


def _shared(what: str) -> SharedStateError:
    return SharedStateError(
        f"The micro-batches share {what}, so they cannot pass the blocks together. This group has "
        "left no gradient. Pass group_size=1 to accumulate, which runs them in turn."
    )
