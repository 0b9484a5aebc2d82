"""Turns what each rank is about to do into one order of collectives.

Every rank decides from the same calls, so all arrive at the same order. Nothing here
communicates or holds a tensor.
"""

import enum
import functools
from collections import Counter, deque
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Kind = Literal[
    "gather",
    "reduce",  # into `p.grad`
    "answer",  # reduce for `autograd.grad`
    "expect",  # these parameters have gradients that wait on some rank
    "retract",  # these parameters got only zeros from some rank, and perhaps from all
    "outdate",  # these parameters were edited on some rank
    "correct",  # the same, found by a forward that other ranks may have run by themselves
    "measure",  # the free memory
    "exchange",  # tokens between experts, which no rank can serve
]


class Errand(NamedTuple):
    """Something that one rank needs, and that all ranks must take part in."""

    kind: Kind
    model: int
    unit: int = 0
    params: tuple[int, ...] = ()
    waited: tuple[int, ...] = ()  # those of `params` whose postponed gradients go along

    @property
    def key(self) -> tuple[Kind, int, int]:
        """Errands with one key can be done as one."""
        return self.kind, self.model, self.unit


class Phase(enum.IntEnum):
    """How far a rank has come in a step. Those furthest behind go first, and the others serve."""

    EVALUATION_START = enum.auto()
    EVALUATION = enum.auto()
    FORWARD_START = enum.auto()
    FORWARD = enum.auto()
    BACKWARD = enum.auto()
    DELIVERY = enum.auto()  # of gradients to hooks or to `autograd.grad`
    MICRO_STEP_END = enum.auto()  # of a backward that more may follow
    BACKWARD_END = enum.auto()  # of one after which `p.grad` is complete
    SETTLE = enum.auto()
    TOGETHER = enum.auto()  # something that all ranks must do alike

    @property
    def in_backward(self) -> bool:
        return Phase.BACKWARD <= self <= Phase.BACKWARD_END


@dataclass(frozen=True)
class Call:
    """What a rank says at a roll call. Without wishes, it has ended its phase and asks to go on."""

    phase: Phase
    doing: str
    wishes: tuple[Errand, ...] = ()
    facts: Any = None
    raised: str | None = None
    # Those that the rank still has. Garbage collection differs, so they decide no agreement.
    models: tuple[int, ...] = field(default=(), compare=False, repr=False)


class Ruling(NamedTuple):
    """The errands to do for the ranks in a phase. With none, those ranks go on."""

    phase: Phase
    agenda: tuple[Errand, ...] = ()


class Stamp(NamedTuple):
    """What has happened to a rank's shards of one model since the ranks last met."""

    edits: int  # that version counters saw
    touched: bool  # after an evaluation, in a way that may be an edit or a read


def edited_early(calls: Sequence[Call], stamps: Sequence[Stamp]) -> list[bool]:
    """For each rank, whether it has made an edit that others, which still evaluate, have not."""
    evaluating = [call.phase <= Phase.EVALUATION for call in calls]
    fewest = min(stamp.edits for stamp in stamps)
    untouched = any(
        now and not stamp.touched for now, stamp in zip(evaluating, stamps, strict=True)
    )
    return [
        stamp.edits > fewest or (stamp.touched and untouched and not now)
        for now, stamp in zip(evaluating, stamps, strict=True)
    ]


def decide(calls: Collection[Call]) -> Ruling | None:
    """What happens next, or `None` if these calls cannot be reconciled."""
    phase = min(call.phase for call in calls)
    due = [call for call in calls if call.phase == phase]
    everyone = len(due) == len(calls)
    if phase == Phase.BACKWARD_END and not everyone:
        return None
    if routes := frozenset(call.wishes for call in due if call.wishes):
        if servable := frozenset(route for route in routes if route[0].kind != "exchange"):
            routes = servable
        elif not everyone or len({call.wishes for call in due}) > 1:
            return None
        agenda = merge(routes, descending=phase == Phase.BACKWARD)
        needed = {errand.model for errand in agenda}
        return Ruling(phase, agenda) if all(needed <= {*call.models} for call in calls) else None
    raised = [call.raised is not None for call in due]
    if any(raised) and not (everyone and all(raised)):
        return None
    if phase == Phase.TOGETHER and any(call != due[0] for call in due):
        return None
    return Ruling(phase)


@functools.lru_cache(maxsize=256)
def merge(routes: frozenset[tuple[Errand, ...]], descending: bool) -> tuple[Errand, ...]:
    """One order that keeps the order of each route, up to the end of the first that ends.

    That rank may go on to what the others wish next, and then one collective does for all.
    For the same reason, an errand that is still to come on another route yields, and among
    equals the one goes first that is earliest in a forward, or with `descending` in a backward.
    """
    if len(routes) == 1:
        return next(iter(routes))
    queues = [deque(route) for route in routes]
    to_come = Counter(errand.key for route in routes for errand in route[1:])

    def precedence(errand: Errand) -> tuple[Any, ...]:
        order = (-errand.model, -errand.unit) if descending else (errand.model, errand.unit)
        return to_come[errand.key] > 0, order, errand.kind != "gather", errand.key

    agenda = []
    while all(queues):
        first = min((queue[0] for queue in queues), key=precedence)
        served = [queue for queue in queues if queue[0].key == first.key]
        alike = [queue.popleft() for queue in served]
        to_come.subtract(queue[0].key for queue in served if queue)
        params, waited = _union(e.params for e in alike), _union(e.waited for e in alike)
        agenda.append(first._replace(params=params, waited=waited))
    return tuple(agenda)


def _union(groups: Iterable[tuple[int, ...]]) -> tuple[int, ...]:
    return tuple(sorted(set().union(*groups)))
