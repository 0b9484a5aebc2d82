"""Keeps track of one model's edits, for the ranks to compare.

See [Note: edits that differ by rank] in coordination/edits.py.
"""

import contextlib
import operator
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zerograph import _torch
from zerograph.coordination.edits import Evidence, History, Report, sketch
from zerograph.runtime.masters import DirtyTracker, Masters

# Replicas compare a recurring write by value the first time, and then once in so many steps.
AUDIT_EVERY = 100

_value = operator.attrgetter("value")


class EditLog:
    """The histories of a model's masters. This base class serves ranks that share no tensor."""

    def __init__(self, masters: Masters) -> None:
        self.histories = [History() for _ in masters.params]
        self._specs, self._params = masters.layout.specs, masters.params
        self._rank = masters.communicator.rank
        self._settled = self.of_masters()
        # The digest of the gradients, while they are compared too.
        self._of_gradients: int | None = None

    def digest(self) -> int:
        found = self.of_masters()
        return (0 if found == self._settled else found) + (self._of_gradients or 0)

    def report(self) -> Report:
        """Describe each master, and each gradient while those are compared."""
        report = {}
        for param, spec in enumerate(self._specs):
            holders = spec.sharding.data_parallel_group
            first = holders.members(self._rank)[0] if spec.is_own_expert else 0
            master, gradient = self._params[param], self._gradient(param)
            report[f"'{spec.name}'", first] = self._evidence(master, self.histories[param])
            if self._of_gradients is not None and gradient is not None:
                history = getattr(gradient, "_history", None) or History()
                report[f"the gradient of '{spec.name}'", first] = self._evidence(gradient, history)
        return report

    def settle(self) -> None:
        self._settled = self.of_masters()

    @contextlib.contextmanager
    def with_gradients(self, doing: str) -> Iterator[None]:
        """Compare the gradients too inside the block, which all ranks enter at the same point."""
        self._look(doing)
        self._of_gradients = self._digest_gradients()
        try:
            yield
        finally:
            self._of_gradients = None

    def begin_forward(self, *, training: bool) -> None:
        """Note that a forward begins."""

    def begin_backward(self) -> None:
        """Note that a backward begins."""

    def end_use(self, *, of_backward: bool) -> None:
        """Note that a forward or a backward has ended."""

    def note_gradients(self) -> None:
        """Note that all ranks have the same gradients, at the end of a backward."""

    def note_update(self) -> None:
        """Note that all ranks have changed the masters together, as in an optimizer's step."""

    def of_masters(self) -> int:
        return hash(tuple(map(_value, self.histories)))

    def _look(self, doing: str | None) -> None:
        """Find the edits that have not recorded themselves."""

    def _gradient(self, param: int) -> Tensor | None:
        """Return the gradient, unless it is this rank's own sum that waits for its reduction."""
        gradient = self._params[param].grad
        return None if hasattr(type(gradient), "stands_in") else gradient

    def _digest_gradients(self) -> int:
        return 0

    def _evidence(self, tensor: Tensor, history: History) -> Evidence:
        return Evidence(history.value, history.edits)


class ShardLog(EditLog):
    """The log of sharded tensors, whose ops write their own histories."""

    def __init__(self, masters: Masters) -> None:
        super().__init__(masters)
        self._experts = [param for param, spec in enumerate(self._specs) if spec.is_own_expert]
        self._updates = 0

    def settle(self) -> None:
        """Give the ranks' own experts, whose histories may differ, a common one to go on from."""
        for param in self._experts:
            self.histories[param].value = hash((param, self._updates))
        super().settle()

    def note_update(self) -> None:
        """Count the step in each master's history, which then differs from an earlier copy's."""
        self._updates += 1
        for history in self.histories:
            history.value = hash((history.value,))

    def note_gradients(self) -> None:
        """Count the backward in each gradient's history, which shows a one-sided `zero_grad`."""
        for param, master in enumerate(self._params):
            gradient: Any = master.grad
            if not hasattr(gradient, "_history"):
                continue
            if gradient._history is None:
                gradient._history = History()
            gradient._history.value = hash((gradient._history.value, param, self._updates))

    def _digest_gradients(self) -> int:
        histories = [getattr(master.grad, "_history", None) for master in self._params]
        values = tuple(history.value for history in histories if history)
        return hash(values) if values else 0


class _Mark(NamedTuple):
    """A plain gradient as the latest backward has left it, and how many have added to it."""

    gradient: weakref.ref[Tensor]
    version: int
    backwards: int

    def is_outdated(self, gradient: Tensor) -> bool:
        return _torch.version(gradient) != self.version or _torch.may_be_written(gradient)


class ReplicaLog(EditLog):
    """The log at stage 0, where a tensor's version and copy-on-write show that it was written to.

    A master's history is then a hash of its sketch. Gradients are written to in most steps, as by
    clipping, and a sketch takes a pass and a wait for the device. So their digest says only which
    were written to how often, unless that pattern is new or due for an audit. An *audit* sketches
    tensors whatever they show, and so finds the writes that leave no trace too.
    """

    def __init__(self, masters: Masters, dirty_tracker: DirtyTracker) -> None:
        super().__init__(masters)
        self._dirty_tracker = dirty_tracker
        self._versions = [-1] * len(masters.params)
        self._marks: dict[int, _Mark] = {}
        # The gradients that were written to between two of this step's backwards.
        self._written_earlier: set[int] = set()
        self._patterns: Counter[int] = Counter()
        self._pattern: int | None = None
        self._steps = 0
        # The calls that have compared the masters in this step, and in the one before.
        self._calls: set[str] = set()
        self._earlier_calls: set[str] = set()
        # Whether a forward or backward runs, whose kernels read weights through writable pointers.
        self._is_in_use = False
        self._watch_masters()

    def settle(self) -> None:
        if self._of_gradients and self._pattern is not None:
            self._patterns[self._pattern] += 1
            self._pattern = None
        if self.of_masters() != self._settled:
            for history in self.histories:
                history.restart(0)
            super().settle()

    def begin_forward(self, *, training: bool) -> None:
        self._look("a forward" if training else None)
        self._is_in_use = True

    def begin_backward(self) -> None:
        self._look(None)
        self._is_in_use = True
        for param, mark in self._marks.items():
            if (gradient := mark.gradient()) is not None and mark.is_outdated(gradient):
                self._written_earlier.add(param)

    def end_use(self, *, of_backward: bool) -> None:
        # What changes masters inside a backward is an optimizer in a gradient hook.
        written = self._watch_masters()
        self._is_in_use = False
        if not of_backward:
            self._sketch_masters(written)

    def note_gradients(self) -> None:
        earlier, self._marks, gradients = self._marks, {}, []
        for param, master in enumerate(self._params):
            if type(gradient := master.grad) is Tensor and not gradient.is_sparse:
                mark = earlier.get(param)
                backwards = mark.backwards if mark and mark.gradient() is gradient else 0
                version = _torch.version(gradient)
                self._marks[param] = _Mark(weakref.ref(gradient), version, backwards + 1)
                gradients.append(gradient)
        _torch.watch_all_for_writes(gradients)

    def note_update(self) -> None:
        """Trust the step, unless it is due for an audit."""
        self._watch_masters()
        if self._marks:
            if self._steps % AUDIT_EVERY == 0:
                self._sketch_masters(range(len(self._params)))
            self._steps += 1
            self._written_earlier.clear()
            self._earlier_calls, self._calls = self._calls, set()

    def _look(self, doing: str | None) -> None:
        """A call that is no part of each step, such as a save or the first forward, is audited."""
        written: Sequence[int] = self._watch_masters()
        if doing is not None and doing not in self._calls:
            self._calls.add(doing)
            if doing not in self._earlier_calls:
                written = range(len(self._params))
        self._sketch_masters(written)

    def _watch_masters(self) -> list[int]:
        """List the masters that were written to since the last call, and watch those again."""
        versions, unwatched = _torch.writes_of(self._params)
        _torch.watch_all_for_writes([self._params[param] for param in unwatched])
        self._dirty_tracker.mark_dirty(unwatched)
        written = set(() if self._is_in_use else unwatched)
        if versions != self._versions:
            written.update(p for p, version in enumerate(versions) if version != self._versions[p])
        self._versions = versions
        return sorted(written)

    def _sketch_masters(self, params: Sequence[int]) -> None:
        params = [param for param in params if self._specs[param].numel]
        sketches = _sketches([self._params[param] for param in params])
        for param, found in zip(params, sketches, strict=True):
            self.histories[param].record(_hash(found))

    def _digest_gradients(self) -> int:
        gradients = list(map(self._gradient, range(len(self._params))))
        ages, written = [], {}
        for param, gradient in enumerate(gradients):
            if gradient is None or gradient.is_sparse:
                continue
            mark = self._marks.get(param)
            if mark is None or mark.gradient() is not gradient:
                written[param] = -1
                continue
            ages.append(mark.backwards)
            if mark.is_outdated(gradient) or param in self._written_earlier:
                written[param] = _torch.version(gradient) - mark.version
        if not (ages or written):
            return 0
        pattern = self._pattern = hash(tuple(written.items()))
        if len(written) >= len(ages):
            # Clipping is the same pattern whichever parameters have gradients.
            self._pattern = hash(frozenset(written.values()))
        is_due = self._patterns[self._pattern] % AUDIT_EVERY == 0
        sketches = _sketches([gradients[param] for param in written] if is_due else [])
        return hash((pattern, *ages, *map(_hash, sketches)))

    def _evidence(self, tensor: Tensor, history: History) -> Evidence:
        return Evidence(_sketches([tensor])[0], history.edits)


def _sketches(tensors: Sequence[Tensor | None]) -> list[tuple[float, ...]]:
    with _torch.outside_autograd():
        found = [sketch(_torch.local_tensor(tensor)) for tensor in tensors if tensor is not None]
        if not found:
            return []
        return list(map(tuple, torch.stack([each.to(found[0].device) for each in found]).tolist()))


def _hash(numbers: tuple[float, ...]) -> int:
    # Python hashes a NaN by its address.
    return hash(tuple(number if number == number else 0.0 for number in numbers))
