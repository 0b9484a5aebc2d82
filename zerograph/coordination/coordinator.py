"""The `Coordinator`, through which all ranks agree on each collective before it starts.

[Note: negotiation between ranks]
Ranks may run different modules, and then need different collectives. NCCL would hang on that, or
mix up the buffers. So the ranks negotiate, on the hosts, over the `ControlChannel`.

- As a forward or a backward begins, each rank `announce`s the collectives of its schedule. They
  become its pending requests. The first time, and after it has left the schedule, it announces them
  one `Compute` at a time.
- To launch one, a rank calls `take`. If no order is agreed yet, all ranks exchange their
  `RankStatus`. Where those are equal, which is the usual case, only a digest travels.
- Each rank passes the same statuses to the pure function `decide`, and so derives the same order.
- A rank *shadows* the collectives in that order that it does not need: it joins an all-gather and
  drops the result, or adds zeros to a reduction.
- Each forward and backward ends in `barrier`, where a rank shadows until all have finished.

If `decide` finds no order, every rank raises `RankMismatchError`. If a rank does not come at all,
the `Watchdog` ends the wait and names it.
"""

import contextlib
import itertools
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

from zerograph.coordination import desync, watchdog
from zerograph.coordination.control_channel import ControlChannel
from zerograph.coordination.edits import EditLog, first_conflict
from zerograph.coordination.interrupts import interrupts
from zerograph.coordination.model_parallel_peers import ModelParallelPeers
from zerograph.coordination.requests import (
    CollectiveRequest,
    DirtyState,
    Phase,
    RankStatus,
    decide,
    edited_early,
    models_to_compare,
    must_stop,
)
from zerograph.errors import OffloadError, RankMismatchError, ZerographError


class Participant(Protocol):
    """What the coordinator and the `GroupState` need of each model's runtime."""

    def shadow(self, request: CollectiveRequest) -> None:
        """Take part in a collective that only other ranks need."""

    def describe(self, request: CollectiveRequest) -> str:
        """Describe the request for an error message, in words that can follow 'to'."""

    def dirty_state(self) -> DirtyState:
        """Report what this rank knows of writes to local shards."""

    def drop_gradients(self) -> None:
        """Forget all gradients."""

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

    def record_barrier(self) -> None:
        """Record that all ranks are at the same point of the script."""

    def note_gradients(self) -> None:
        """Record that all ranks have ended a backward, with complete gradients."""


class Coordinator:
    """This rank's side of the negotiations in one process group, for all models in that group."""

    def __init__(self, ranks: Sequence[int], channel: ControlChannel | None) -> None:
        self.ranks = ranks  # the group's members, by their global ranks
        self.channel = channel  # `None` if there are no other ranks
        self.peers = ModelParallelPeers()
        self.model_ids = itertools.count()
        self.models = weakref.WeakValueDictionary[int, Any]()
        # See [Note: edits that differ by rank] in edits.py.
        self.edit_logs = weakref.WeakValueDictionary[int, EditLog]()
        self.phase: Phase | None = None
        self.doing = ""  # what error messages call the phase
        self.uses: int | None = None  # the model whose weights the phase uses
        self.shadowed = 0  # how many collectives this rank has joined without needing them
        self.withdrawn = 0  # how many of those it had announced itself
        self.disagreed = False  # whether the latest negotiation raised, which it does on all ranks
        self.heard_stop = False  # whether any rank had a signal to stop by the latest barrier
        self._pending: deque[CollectiveRequest] = deque()
        self._agreed_order: deque[CollectiveRequest] = deque()
        self._pinned: dict[int, Participant] = {}
        self._turns: Counter[int | None] = Counter()

    @property
    def has_failed(self) -> bool:
        """Whether the other ranks are known to have got an error."""
        return self.disagreed or bool(self.channel and self.channel.watchdog.failure)

    def add_model(self, number: int, model: Participant, edit_log: EditLog) -> None:
        self.models[number], self.edit_logs[number] = model, edit_log

    def remove_model(self, number: int) -> None:
        self.models.pop(number, None)

    def begin(self, phase: Phase, doing: str, timeout: float) -> None:
        """Record the phase that this rank enters, and what error messages should call it."""
        self.peers.begin(timeout)
        self.phase, self.disagreed, self.uses = phase, False, None
        interrupts.note_activity(self)
        self.name_activity(doing, timeout)

    def name_activity(self, doing: str, timeout: float) -> None:
        """Set what error messages call the next waits, and how long those may take."""
        self.doing = doing
        if self.channel is not None:
            self.channel.watchdog.latest, self.channel.watchdog.timeout = doing, timeout

    @contextlib.contextmanager
    def at(self, phase: Phase) -> Iterator[None]:
        """Switch to another phase of the same forward or backward, for the length of the block."""
        before, self.phase = self.phase, phase
        try:
            yield
        finally:
            self.phase = before

    def announce(self, requests: Iterable[CollectiveRequest]) -> None:
        """Announce the next requests, so that one negotiation covers them all.

        A wrong forecast costs time and changes no result. Without other ranks, `requests` is not
        evaluated.
        """
        if self.channel is not None:
            requests = list(requests)
            if requests != list(itertools.islice(self._pending, len(requests))):
                self.withdraw()
                self._pending.extend(requests)

    def take(self, request: CollectiveRequest) -> CollectiveRequest:
        """Shadow other ranks' collectives until this request is next in the agreed order.

        The result is the request merged with the other ranks', which the caller must launch now.
        """
        if self.channel is None:
            return request
        self._turns[request.model if request.kind in ("gather", "reduce") else None] += 1
        if request not in self._pending:
            self.announce([request])
        while self._pending[0] != request:
            # This rank has skipped a request, which it must shadow if that is agreed already.
            if skipped := self._shadow_up_to(self._pending.popleft()):
                self._shadow(skipped)
                self.withdrawn += 1
        while (merged := self._shadow_up_to(request)) is None:
            self._negotiate()
        self._pending.popleft()
        return merged

    def foreign_requests(self, model: int) -> int:
        """Count this rank's barriers and requests, except this model's gathers and reductions."""
        return self._turns.total() - self._turns[model]

    def withdraw(self) -> None:
        """Cancel the pending requests. This rank still shadows those that are agreed."""
        own = {request.key for request in self._pending}
        self._pending.clear()
        while self._agreed_order:
            self.withdrawn += self._agreed_order[0].key in own
            self._shadow(self._agreed_order.popleft())

    def barrier(self, facts: Any = None, raised: str | None = None) -> None:
        """Shadow other ranks' collectives until they have come as far as this rank."""
        released, self.heard_stop = self.channel is None, interrupts.wants_stop
        self._turns[None] += 1
        try:
            while not released:
                self.withdraw()
                released = self._negotiate(facts, raised)
        finally:
            self._pinned = {}
        if self.channel is None and interrupts.is_due and self.phase == Phase.FORWARD:
            interrupts.raise_together()

    def all_gather_object(self, value: Any) -> list[Any]:
        """Return every rank's value. All ranks must be known to make this call."""
        channel = self.channel
        return [value] if channel is None else channel.all_gather_object(self.doing, value)

    def waiting(
        self, what: str, interrupt: Callable[[], None] | None = None
    ) -> contextlib.AbstractContextManager[None]:
        """Wrap a wait for a collective, so that a timeout or a dead rank gets a clear error.

        The watchdog calls `interrupt` to end a wait that has no timeout of its own.
        """
        if self.channel is None:
            return contextlib.nullcontext()
        return self.channel.waiting(f"{self.doing}, {what}", interrupt)

    def _negotiate(self, facts: Any = None, raised: str | None = None) -> bool:
        """Exchange statuses once, and return whether that ends this rank's phase."""
        assert self.channel is not None
        # The models must outlive the requests that this negotiation may bring.
        self._pinned = dict(self.models)
        phase, pending = self.phase or Phase.FLUSH, tuple(self._pending)
        logs = dict(self.edit_logs)
        edits = tuple((model, digest) for model, log in logs.items() if (digest := log.digest()))
        ends_forward = not pending and phase in (Phase.FORWARD, Phase.EVALUATION)
        is_interrupted = interrupts.is_due if ends_forward else interrupts.raised_alone
        signals = is_interrupted, interrupts.wants_stop and phase == Phase.COLLECTIVE_CALL
        status = RankStatus(
            phase, self.doing, pending, facts, raised, (*self._pinned,), *signals, self.uses, edits
        )
        what = status.doing
        if pending:
            what += f", to {self._pinned[pending[0].model].describe(pending[0])}"
        statuses = self.channel.all_gather_object(what, status)
        # Equal statuses are one object, so agreement costs the same at any number of ranks.
        distinct = list({id(each): each for each in statuses}.values())
        decision = decide(distinct)
        self.disagreed, self.heard_stop = False, any(each.wants_stop for each in distinct)
        if decision is None:
            dropped = self._break_off(statuses)
            for rank, each in zip(self.ranks, statuses, strict=True):
                if isinstance(error := each.facts, ZerographError):
                    theirs = type(error)(f"On rank {rank}: {error}")
                    raise facts if isinstance(facts, ZerographError) else theirs
            places = self.all_gather_object(watchdog.stack_summary(threading.main_thread()))
            raise RankMismatchError(desync.out_of_step(self.ranks, statuses, places, dropped))
        if len(distinct) == 1:
            for model, _ in edits:
                logs[model].settle()
        elif not any(each.raised for each in distinct):
            for model in models_to_compare(distinct, decision):
                self._compare_edits(logs[model], statuses)
        if decision.phase <= Phase.EVALUATION and any(each != status for each in distinct):
            self._refuse_old_weights(decision.agreed_order, statuses)
        if decision.phase != status.phase:
            for request in decision.agreed_order:
                self._shadow(request)
            return False
        self._agreed_order.extend(decision.agreed_order)
        if not decision.agreed_order and any(each.is_interrupted for each in distinct):
            interrupts.raised_alone = False
            if ends_forward and must_stop(distinct):
                interrupts.raise_together()
        return not decision.agreed_order

    def _shadow_up_to(self, request: CollectiveRequest) -> CollectiveRequest | None:
        """Shadow the agreed order until this request's collective, and return that if it comes."""
        while self._agreed_order:
            if (first := self._agreed_order.popleft()).key == request.key:
                return first
            self._shadow(first)
        return None

    def _shadow(self, request: CollectiveRequest) -> None:
        self.shadowed += 1
        self._pinned[request.model].shadow(request)

    def _compare_edits(self, log: EditLog, statuses: Sequence[RankStatus]) -> None:
        """Raise if the ranks that hold one tensor have edited it differently."""
        if conflict := first_conflict(self.all_gather_object(log.report())):
            dropped = self._break_off(statuses)
            raise RankMismatchError(desync.edits_differ(self.ranks, statuses, *conflict, dropped))
        log.settle()

    def _refuse_old_weights(
        self, agreed_order: Sequence[CollectiveRequest], statuses: Sequence[RankStatus]
    ) -> None:
        """Raise if a write to one rank's local shards comes too early or too late for another."""
        late = {r.model: r for r in agreed_order if r.kind == "mark_stale_late"}
        gathered = {r.model for r in agreed_order if r.kind in ("gather", "read")}
        for model in sorted(gathered | late.keys()):
            member = self._pinned[model]
            states = self.all_gather_object(member.dirty_state())
            if model in gathered and any(early := edited_early(statuses, states)):
                self._break_off(statuses)
                raise RankMismatchError(desync.would_mix(self.ranks, statuses, early))
            alone = [rank for rank, each in zip(self.ranks, states, strict=True) if each.ran_alone]
            if model in late and alone:
                # All ranks gather the new rows at their next forward.
                member.shadow(late[model])
                self._break_off(statuses)
                raise RankMismatchError(
                    f"On {desync.listed(alone)}, the latest forward without gradients may have "
                    "used old weights: another rank has written to its local shard, and only now "
                    f"comes to {member.describe(late[model])}. After an edit through to_local(), "
                    "call zerograph.invalidate(model) on every rank."
                )

    def _break_off(self, statuses: Sequence[RankStatus]) -> bool:
        """End a negotiation that raises, and return whether that has dropped the gradients."""
        self.disagreed, self._pinned = True, {}
        self._pending.clear()
        dropped = any(status.phase.in_backward for status in statuses)
        if dropped:
            for member in list(self.models.values()):
                member.drop_gradients()
        return dropped


@contextlib.contextmanager
def raise_on_all_ranks(
    coordinator: Coordinator, consequence: str, kind: type[ZerographError] = OffloadError
) -> Iterator[None]:
    """Turn one rank's exception in the block into an error on every rank.

    All ranks must enter the block, and it must run no collective.
    """
    error, report = None, None
    try:
        yield
    except Exception as raised:
        ours = isinstance(raised, ZerographError)
        error, report = raised, str(raised) if ours else f"{type(raised).__name__}: {raised}"
    for rank, first in zip(coordinator.ranks, coordinator.all_gather_object(report), strict=True):
        if first is not None:
            raise kind(f"On rank {rank}: {first.rstrip('.')}. {consequence}".strip()) from error
