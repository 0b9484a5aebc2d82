"""Merges the collectives that each rank requests into one order.

Every rank decides from the same statuses, so all arrive at the same order. Nothing here
communicates or holds a tensor. See [Note: negotiation between ranks] in coordinator.py.
"""

import enum
import functools
from collections import Counter, deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Kind = Literal[
    "gather",
    "read",  # an all-gather of one master outside a forward, whose index is the request's `unit`
    "reduce",  # into `p.grad`
    "reduce_for_autograd",  # into the result of `autograd.grad`
    "announce_unreduced",  # some rank has postponed these parameters' reductions
    "drop_zero_filled",  # some rank, and perhaps every rank, gave these only zeros
    "mark_stale",  # these parameters were edited on some rank
    "mark_stale_late",  # such edits, found by a forward that other ranks may have run alone
    "measure",  # an exchange of the ranks' free memory
    "exchange",  # tokens between experts, which no rank can shadow
]
_USE_WEIGHTS = "gather", "read", "mark_stale", "mark_stale_late"


class CollectiveRequest(NamedTuple):
    """A collective that one rank needs, and in which all ranks must take part."""

    kind: Kind
    model: int
    unit: int = 0
    params: tuple[int, ...] = ()
    postponed: tuple[int, ...] = ()  # the parameters whose postponed gradients go along
    algorithm: str = ""  # a gather's or a reduction's algorithm, from its node

    @property
    def key(self) -> tuple[Kind, int, int]:
        """Requests with the same key can be merged into one collective."""
        return self.kind, self.model, self.unit


class Phase(enum.IntEnum):
    """How far a rank is in a step. The ranks furthest behind go first, and the others shadow."""

    EVALUATION_START = enum.auto()
    EVALUATION = enum.auto()
    FORWARD_START = enum.auto()
    FORWARD = enum.auto()
    BACKWARD = enum.auto()
    DELIVERY = enum.auto()  # gradients go to hooks or to `autograd.grad`
    MICRO_STEP_END = enum.auto()  # the end of a backward that more may follow
    BACKWARD_END = enum.auto()  # the end of a backward after which `p.grad` is complete
    FLUSH = enum.auto()
    COLLECTIVE_CALL = enum.auto()  # something that all ranks must do alike

    @property
    def in_backward(self) -> bool:
        return Phase.BACKWARD <= self <= Phase.BACKWARD_END


@dataclass(frozen=True)
class RankStatus:
    """What a rank reports in a negotiation. Without pending requests, it has ended its phase."""

    phase: Phase
    doing: str
    pending: tuple[CollectiveRequest, ...] = ()
    facts: Any = None  # what a collective call compares, or the error of a check after a backward
    raised: str | None = None
    # The models that the rank still has. Garbage collection differs, so they are not compared.
    models: tuple[int, ...] = field(default=(), compare=False, repr=False)
    # Whether the rank has a Ctrl-C to raise after this forward, or has raised one by itself.
    is_interrupted: bool = field(default=False, compare=False)
    # Whether the rank has had a signal that `should_stop` has yet to report.
    wants_stop: bool = field(default=False, compare=False)
    # The model whose weights this phase uses, and the digest of each model that has edits.
    uses: int | None = field(default=None, compare=False)
    edits: tuple[tuple[int, int], ...] = field(default=(), compare=False)


class Decision(NamedTuple):
    """The collectives to run for the ranks in a phase. If there are none, those ranks go on."""

    phase: Phase
    agreed_order: tuple[CollectiveRequest, ...] = ()


class DirtyState(NamedTuple):
    """What a rank knows of writes to local shards of one model, which leave no history."""

    touched: bool  # whether a shard was edited, or perhaps only read, after an evaluation
    ran_alone: bool  # its latest forward took no other rank, and it knows of no edit since


def edited_early(statuses: Sequence[RankStatus], dirty_states: Sequence[DirtyState]) -> list[bool]:
    """For each rank, whether it has written to shards that others, which still evaluate, need."""
    evaluating = [status.phase <= Phase.EVALUATION for status in statuses]
    pairs = list(zip(evaluating, dirty_states, strict=True))
    untouched = any(now and not dirty_state.touched for now, dirty_state in pairs)
    return [dirty_state.touched and untouched and not now for now, dirty_state in pairs]


def models_to_compare(statuses: Collection[RankStatus], decision: Decision) -> list[int]:
    """List the models whose weights are about to be used, and whose digests of edits differ."""
    # In a backward, each rank's gradient hooks may edit parameters at another time.
    if Phase.BACKWARD <= decision.phase <= Phase.FLUSH:
        return []
    used: set[int | None] = {r.model for r in decision.agreed_order if r.kind in _USE_WEIGHTS}
    if not decision.agreed_order and all(status.phase == decision.phase for status in statuses):
        used = {status.uses for status in statuses}
    digests = [dict(status.edits) for status in statuses]
    return sorted(
        model
        for model in used
        if model is not None
        and all(model in status.models for status in statuses)
        and len({digest.get(model) for digest in digests}) > 1
    )


def must_stop(statuses: Collection[RankStatus]) -> bool:
    """Whether the ranks that end a forward now raise an interrupt, with none left training."""
    phase = min(status.phase for status in statuses)
    others = [status for status in statuses if status.phase != phase]
    return not others or any(status.is_interrupted for status in others)


def decide(statuses: Collection[RankStatus]) -> Decision | None:
    """Decide what happens next, or return `None` if these statuses cannot be reconciled."""
    phase = min(status.phase for status in statuses)
    due = [status for status in statuses if status.phase == phase]
    everyone = len(due) == len(statuses)
    if phase == Phase.BACKWARD_END and not everyone:
        return None
    if sequences := frozenset(status.pending for status in due if status.pending):
        if shadowable := frozenset(each for each in sequences if each[0].kind != "exchange"):
            sequences = shadowable
        elif not everyone or len({status.pending for status in due}) > 1:
            return None
        agreed_order = merge(sequences, descending=phase == Phase.BACKWARD)
        needed = {request.model for request in agreed_order}
        all_have_them = all(needed <= {*status.models} for status in statuses)
        return Decision(phase, agreed_order) if all_have_them else None
    raised = [status.raised is not None for status in due]
    if any(raised) and not (everyone and all(raised)):
        return None
    if phase == Phase.COLLECTIVE_CALL and any(status != due[0] for status in due):
        return None
    return Decision(phase)


@functools.lru_cache(maxsize=256)
def merge(
    sequences: frozenset[tuple[CollectiveRequest, ...]], descending: bool
) -> tuple[CollectiveRequest, ...]:
    """Merge the ranks' sequences into one that keeps each one's order, until the shortest ends.

    The rank whose sequence ends may next request what the others do, and then one collective covers
    all. For the same reason, a request waits if it is still to come in another sequence. Ties go to
    the unit that comes first in a forward, or with `descending` in a backward.
    """
    if len(sequences) == 1:
        return next(iter(sequences))
    queues = [deque(sequence) for sequence in sequences]
    to_come = Counter(request.key for sequence in sequences for request in sequence[1:])

    def precedence(request: CollectiveRequest) -> tuple[Any, ...]:
        order = (-request.model, -request.unit) if descending else (request.model, request.unit)
        return to_come[request.key] > 0, order, request.kind != "gather", request.key

    agreed_order = []
    while all(queues):
        first = min((queue[0] for queue in queues), key=precedence)
        matching = [queue for queue in queues if queue[0].key == first.key]
        alike = [queue.popleft() for queue in matching]
        to_come.subtract(queue[0].key for queue in matching if queue)
        params = tuple(sorted({param for request in alike for param in request.params}))
        postponed = tuple(sorted({param for request in alike for param in request.postponed}))
        # "hpz" sorts first. If one rank has secondary shards, all have.
        algorithm = min(request.algorithm for request in alike)
        agreed_order.append(first._replace(params=params, postponed=postponed, algorithm=algorithm))
    return tuple(agreed_order)
