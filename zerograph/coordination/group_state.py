"""The state that all models of one process group share, and the points at which ranks meet."""

import contextlib
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import torch.distributed as dist

from zerograph import _torch
from zerograph.coordination import desync
from zerograph.coordination.control_channel import ControlChannel
from zerograph.coordination.coordinator import Coordinator, Participant
from zerograph.coordination.process_groups import backend_of
from zerograph.coordination.requests import Phase
from zerograph.errors import RankMismatchError, ZerographError

_of_group: weakref.WeakKeyDictionary[dist.ProcessGroup, "GroupState"] = weakref.WeakKeyDictionary()


Check = Callable[[], ZerographError | None]


def group_state_of(group: dist.ProcessGroup, timeout: float) -> "GroupState":
    """Return the group's state, or a new one after a failure. All ranks call this together."""
    known = _of_group.get(group)
    channel = None if known is None else known.coordinator.channel
    if known is None or (channel and channel.watchdog.is_closed()):
        alone = group.size() == 1 or backend_of(group, "cpu") == "fake"
        channel = None if alone else ControlChannel(group, timeout)
        known = GroupState(Coordinator(dist.get_process_group_ranks(group), channel))
        _of_group[group] = known
    return known


@dataclass
class _Backward:
    """One run of autograd, through any number of models."""

    # A weak reference to the final callback, which autograd drops if the backward fails.
    finish: Callable[[], object]
    nested: bool  # whether it runs inside a forward
    shadowed: int  # the coordinator's counts as it began
    withdrawn: int
    entered: set[int] = field(default_factory=set)  # the models that it has reached
    checks: dict[Check, None] = field(default_factory=dict)


class GroupState:
    """What the models of one process group share.

    One rank may run one model while another rank runs another, so all models have one coordinator.
    """

    def __init__(self, coordinator: Coordinator) -> None:
        self.coordinator = coordinator
        self.weight = 1.0  # the factor on this rank's gradients, which `zerograph.join` sets
        self.forwards = 0  # how many have begun, in any of the models
        self._backward: _Backward | None = None

    @property
    def busy(self) -> bool:
        """Whether a forward or a backward is running."""
        self._recover()
        return self.coordinator.phase is not None

    @contextlib.contextmanager
    def activity(self, phase: Phase, doing: str, timeout: float) -> Iterator[None]:
        """Wrap work that ranks may do differently, and end it with a barrier that shadows.

        So no rank is left needing one that has gone on into a collective of the user's. If the work
        raises on some ranks, it raises on all.
        """
        coordinator = self.coordinator
        if self.busy:
            yield
            return
        coordinator.begin(phase, doing, timeout)
        try:
            yield
        except Exception as error:
            cause = coordinator.peers.report(doing, error)
            if not coordinator.has_failed:
                # A second error would hide the first.
                with contextlib.suppress(Exception):
                    coordinator.barrier(raised=desync.summary(error))
            if cause is not None:
                raise RankMismatchError(cause) from error
            raise
        else:
            coordinator.barrier()
            self._deliver(is_complete=phase == Phase.BACKWARD_END)
        finally:
            coordinator.phase = None

    def assert_same_across_ranks(
        self,
        doing: str,
        timeout: float,
        facts: Mapping[str, str] | None = None,
        uses: int | None = None,
    ) -> None:
        """Wait until all ranks make this call, and raise on all if they differ in any fact.

        If the call `uses` a model, they must also have edited that alike.
        """
        self._recover()
        coordinator = self.coordinator
        before = coordinator.phase, coordinator.doing, coordinator.uses
        coordinator.begin(Phase.COLLECTIVE_CALL, doing, timeout)
        coordinator.uses = uses
        try:
            coordinator.barrier(facts)
            self._record_barrier()
        finally:
            coordinator.phase = before[0]
            if coordinator.phase is not None:
                coordinator.doing, coordinator.uses = before[1:]

    def begin_forward(self, model_id: int) -> None:
        self.forwards += 1
        self.coordinator.uses = model_id

    def enter_backward(self, model_id: int, timeout: float) -> bool:
        """Record that a backward has reached a model, and return whether this is the first time."""
        nested, coordinator = self.busy, self.coordinator
        if self._backward is None:
            finish = self._end_backward  # a new bound method, which only autograd will hold
            alive = weakref.ref(finish, self._on_failure)
            self._backward = _Backward(alive, nested, coordinator.shadowed, coordinator.withdrawn)
            _torch.after_backward(finish)
            if not nested:
                coordinator.begin(Phase.BACKWARD, "a backward", timeout)
        is_first = model_id not in self._backward.entered
        self._backward.entered.add(model_id)
        return is_first

    def has_reached(self, model_id: int) -> bool:
        return self._backward is not None and model_id in self._backward.entered

    def check_after_backward(self, check: Check) -> None:
        """Run this once as the running backward ends. All ranks raise an error that it returns."""
        assert self._backward is not None
        self._backward.checks[check] = None

    def _end_backward(self) -> None:
        coordinator, backward = self.coordinator, self._backward
        assert backward is not None
        # The traceback of an error in here would keep the callback alive.
        backward.finish = lambda: None
        entered = list(filter(None, map(coordinator.models.get, sorted(backward.entered))))
        if not backward.nested:
            more_follow = all(model.is_postponing for model in entered)
            coordinator.phase = Phase.MICRO_STEP_END if more_follow else Phase.BACKWARD_END
        for model in entered:
            model.end_backward()
        self._drop_zero_filled(backward)
        is_complete = not backward.nested and coordinator.phase == Phase.BACKWARD_END
        error = next(filter(None, [check() for check in backward.checks]), None)
        if not backward.nested:
            # The barrier raises on all ranks if only some have an error.
            coordinator.barrier(error, None if error is None else desync.summary(error))
            if is_complete:
                self._record_barrier()
            coordinator.phase = None
        self._backward = None
        if error is not None:
            for model in self._models():
                model.drop_gradients()
            raise error
        self._deliver(is_complete=is_complete)

    def _drop_zero_filled(self, backward: _Backward) -> None:
        """A reduction that all ranks announced and none needed must leave no gradient behind."""
        self.coordinator.withdraw()
        if self.coordinator.withdrawn > backward.withdrawn:
            for model in self._models():
                model.drop_zero_filled()

    def _deliver(self, *, is_complete: bool) -> None:
        """Run the hooks of gradients that only other ranks made, and note complete gradients."""
        for model in self._models():
            model.deliver_leftovers()
        for model in self._models() if is_complete else ():
            model.note_gradients()

    def _record_barrier(self) -> None:
        for model in self._models():
            model.record_barrier()

    def _on_failure(self, _: object) -> None:
        """Tell the other ranks of a failed backward before the script's handler can wait for them.

        On one of autograd's own threads, that would race with the script.
        """
        if not _torch.is_foreign_thread():
            # A second error would hide the first. If the ranks are lost, the next call says so.
            with contextlib.suppress(Exception), _torch.outside_autograd():
                self._recover()

    def _recover(self) -> None:
        """Tidy up after a backward that raised, and find out whether it did so on all ranks."""
        coordinator, backward = self.coordinator, self._backward
        if backward is None or backward.finish() is not None:
            return
        self._backward = None
        for model in self._models():
            model.abandon_backward()
        if backward.nested:
            return
        coordinator.peers.report("a backward")
        try:
            if not coordinator.has_failed:
                self._report_failure(backward)
        finally:
            coordinator.phase = None

    def _report_failure(self, backward: _Backward) -> None:
        """Tell the others that this rank's backward raised, and drop incomplete gradients."""
        coordinator = self.coordinator
        coordinator.phase = Phase.MICRO_STEP_END
        try:
            self._drop_zero_filled(backward)
            coordinator.barrier(raised="an exception")
        except RankMismatchError:
            # This rank has had its error, and the others are getting theirs.
            if coordinator.disagreed:
                return
            raise
        withdrawn = coordinator.withdrawn - backward.withdrawn
        shadowed = coordinator.shadowed - backward.shadowed
        counts = coordinator.all_gather_object((shadowed, withdrawn))
        if any(each != (withdrawn, withdrawn) for each in counts):
            warnings.warn(
                "A backward raised at different points on different ranks, so the gradients "
                "of this step are dropped.",
                stacklevel=1,
            )
            for model in self._models():
                model.drop_gradients()

    def _models(self) -> list[Participant]:
        return list(self.coordinator.models.values())
