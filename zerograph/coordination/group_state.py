"""The points of a step at which the ranks of a group meet."""

import contextlib
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Protocol

import torch.distributed as dist

from zerograph import _torch
from zerograph.coordination import desync
from zerograph.coordination.control_channel import Line
from zerograph.coordination.coordinator import Member, Roll
from zerograph.coordination.requests import Phase
from zerograph.errors import RankMismatchError
from zerograph.process_groups import backend_of

_of_group: weakref.WeakKeyDictionary[dist.ProcessGroup, "Lockstep"] = weakref.WeakKeyDictionary()


def lockstep_of(group: dist.ProcessGroup, timeout: float) -> "Lockstep":
    """The group's lockstep. All ranks call this together, and get a new one after a failure."""
    known = _of_group.get(group)
    if known is None or (known.roll.line is not None and known.roll.line.lookout.is_cut()):
        alone = group.size() == 1 or backend_of(group, "cpu") == "fake"
        roll = Roll(dist.get_process_group_ranks(group), None if alone else Line(group, timeout))
        known = _of_group[group] = Lockstep(roll)
    return known


class Model(Member, Protocol):
    """What the end of a backward needs of each model's runtime."""

    @property
    def is_postponing(self) -> bool:
        """Whether the running backward was told that more micro-steps follow."""

    def end_backward(self) -> None:
        """Send the remaining gradients, and release the gathered units."""

    def abandon_backward(self) -> None:
        """Forget the gradients of a backward that raised."""

    def drop_zero_filled(self) -> None:
        """Reset to `None` the gradients to which every rank contributed only zeros."""

    def deliver_leftovers(self) -> None:
        """Run the gradient hooks of parameters that only other ranks' backwards reached."""

    def note_meeting(self) -> None:
        """Record that all ranks are at the same point of the script."""


class _Backward:
    """One run of autograd, through any number of models."""

    def __init__(self, finish: Callable[[], None], nested: bool, roll: Roll) -> None:
        # The engine holds the callback while a backward lives, so this dies if one fails.
        self.finish: Callable[[], object] = weakref.ref(finish)
        self.nested = nested
        self.served, self.withdrawn = roll.served, roll.withdrawn
        self.entered: list[int] = []


class Lockstep:
    """What the models of one process group share.

    A rank may run one model while another rank runs another, so they have one roll call.

    Attributes:
        weight: The factor on this rank's gradients, which `join` sets.
        forwards: How many have begun, in any of the models.
    """

    def __init__(self, roll: Roll) -> None:
        self.roll = roll
        self.weight = 1.0
        self.forwards = 0
        self._backward: _Backward | None = None

    @property
    def busy(self) -> bool:
        """Whether a forward or a backward is running."""
        self._recover()
        return self.roll.phase is not None

    @contextlib.contextmanager
    def activity(self, phase: Phase, doing: str, timeout: float) -> Iterator[None]:
        """Around work that ranks may do differently. At its end, each serves the others.

        So no rank is left needing one that has gone on into a collective of the user's. And if
        the work raises on some ranks, it raises on all.
        """
        roll = self.roll
        if self.busy:
            yield
            return
        roll.begin(phase, doing, timeout)
        try:
            yield
        except Exception as error:
            if not roll.has_failed:
                # A second error would hide the first.
                with contextlib.suppress(Exception):
                    roll.meet(raised=desync.summary(error))
            raise
        else:
            roll.meet()
            self._deliver_leftovers()
        finally:
            roll.phase = None

    def together(self, doing: str, timeout: float, facts: Mapping[str, str] | None = None) -> None:
        """Wait until all ranks are doing this. Raise on all if they differ in one of the facts."""
        self._recover()
        roll = self.roll
        before = roll.phase, roll.doing
        roll.begin(Phase.TOGETHER, doing, timeout)
        try:
            roll.meet(facts)
            self._note_meeting()
        finally:
            roll.phase = before[0]
            if roll.phase is not None:
                roll.doing = before[1]

    def enter_backward(self, model_id: int, timeout: float) -> bool:
        """Note that a backward has reached a model, and return whether that is news."""
        nested = self.busy
        if self._backward is None:

            def finish() -> None:
                self._end_backward()

            self._backward = _Backward(finish, nested, self.roll)
            _torch.after_backward(finish)
            if not nested:
                self.roll.begin(Phase.BACKWARD, "a backward", timeout)
        if model_id in self._backward.entered:
            return False
        self._backward.entered.append(model_id)
        return True

    def _end_backward(self) -> None:
        roll, backward = self.roll, self._backward
        assert backward is not None
        # The traceback of an error in here would keep the callback alive.
        backward.finish = lambda: None
        entered = self._models(sorted(backward.entered))
        if not backward.nested:
            more_follow = all(model.is_postponing for model in entered)
            roll.phase = Phase.MICRO_STEP_END if more_follow else Phase.BACKWARD_END
        for model in entered:
            model.end_backward()
        self._retract(backward)
        if not backward.nested:
            roll.meet()
            if roll.phase == Phase.BACKWARD_END:
                self._note_meeting()
            roll.phase = None
        self._backward = None
        self._deliver_leftovers()

    def _retract(self, backward: _Backward) -> None:
        """A reduction that all ranks announced and none needed must leave no gradient behind."""
        roll = self.roll
        roll.withdraw()
        if roll.withdrawn > backward.withdrawn:
            for model in self._models(list(roll.members)):
                model.drop_zero_filled()

    def _note_meeting(self) -> None:
        for model in self._models(list(self.roll.members)):
            model.note_meeting()

    def _deliver_leftovers(self) -> None:
        for model in self._models(list(self.roll.members)):
            model.deliver_leftovers()

    def _recover(self) -> None:
        """Tidy up after a backward that raised, and find out whether it did so on all ranks."""
        roll, backward = self.roll, self._backward
        if backward is None or backward.finish() is not None:
            return
        self._backward = None
        for model in self._models(list(roll.members)):
            model.abandon_backward()
        if backward.nested:
            return
        try:
            if not roll.has_failed:
                self._own_up(backward)
        finally:
            roll.phase = None

    def _own_up(self, backward: _Backward) -> None:
        roll = self.roll
        roll.phase = Phase.MICRO_STEP_END
        try:
            self._retract(backward)
            roll.meet(raised="an exception")
        except RankMismatchError:
            # This rank has had its error, and the others are getting theirs.
            if roll.disagreed:
                return
            raise
        withdrawn = roll.withdrawn - backward.withdrawn
        counts = roll.share((roll.served - backward.served, withdrawn))
        if any(each != (withdrawn, withdrawn) for each in counts):
            warnings.warn(
                "A backward raised at different points on different ranks, so the gradients "
                "of this step are dropped.",
                stacklevel=1,
            )
            for model in self._models(list(roll.members)):
                model.drop_gradients()

    def _models(self, numbers: list[int]) -> list[Model]:
        return [m for number in numbers if (m := self.roll.members.get(number)) is not None]
