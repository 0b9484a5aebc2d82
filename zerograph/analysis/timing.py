"""When each event of a step runs, on the device and on its links, and what the step waits for."""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from zerograph.analysis.assumptions import Assumptions
from zerograph.analysis.formulas import (
    BANDWIDTH,
    DISK_BANDWIDTH,
    FLOP_RATE,
    HOST_BANDWIDTH,
    INTER_NODE_BANDWIDTH,
    LATENCY,
    Point,
    total,
)
from zerograph.analysis.simulation import Event
from zerograph.schedule.nodes import (
    AllGather,
    Compute,
    Formula,
    Offload,
    ReduceScatter,
    Reload,
    Wait,
    WaitReductions,
    WaitReload,
)

_WAITS_FOR = {Wait.op: AllGather.op, WaitReductions.op: ReduceScatter.op, WaitReload.op: Reload.op}
TRANSFERS = AllGather.op, ReduceScatter.op
COPIES = Offload.op, Reload.op
_LANES = {**dict.fromkeys(TRANSFERS, "link"), Offload.op: "outward", Reload.op: "inward"}


class Span(NamedTuple):
    """An event's times in seconds. Micro-steps that are alike take the time of one."""

    issued: float
    start: float
    end: float
    critical: bool


@dataclass(frozen=True)
class Timing:
    spans: list[Span]
    step: float
    compute: float
    communication: float
    copies: float
    formula: Formula  # of the step's time, for as long as the critical path stays the same

    @property
    def exposed(self) -> float:
        """The communication that no compute hides."""
        return max(0.0, self.step - self.compute)


# A time, as amounts that are each divided by a rate.
_Terms = list[tuple[Formula, Formula]]


class _Work(NamedTuple):
    """An event's time on one lane, with the work for which it has waited longest."""

    event: int
    terms: _Terms
    seconds: float
    end: float
    after: "_Work | None"


def time_step(events: Sequence[Event], point: Point, given: Assumptions) -> Timing:
    """Time the events, and find the critical path."""
    works, path = _run(events, point, given)
    critical = {work.event for work in path if work.seconds}
    spans = [
        Span(issue.end - issue.seconds, own.end - own.seconds, own.end, own.event in critical)
        for issue, own in works
    ]

    def busy(*ops: str) -> float:
        pairs = zip(events, works, strict=True)
        return sum(e.phase.repeats * max(w.seconds for w in own) for e, own in pairs if e.op in ops)

    by_rate = defaultdict(list)
    for work in path:
        for amount, rate in work.terms:
            by_rate[rate].append(events[work.event].phase.repeats * amount)
    return Timing(
        spans,
        step=_length(path, events),
        compute=busy(Compute.op),
        communication=busy(*TRANSFERS),
        copies=busy(*COPIES),
        formula=total(total(amounts) / rate for rate, amounts in by_rate.items()),
    )


def step_seconds(events: Sequence[Event], point: Point, given: Assumptions) -> float:
    """Return the step's time alone."""
    return _length(_run(events, point, given)[1], events)


def _length(path: Sequence[_Work], events: Sequence[Event]) -> float:
    return sum(work.seconds * events[work.event].phase.repeats for work in path)


def _run(
    events: Sequence[Event], point: Point, given: Assumptions
) -> tuple[list[tuple[_Work, _Work]], list[_Work]]:
    """Return each event's work on the host and on its own lane, and the critical path."""
    rates = dict(point.values) | ({1 / LATENCY: 1 / given.latency} if given.latency else {})
    latest = {"host": _Work(0, [], 0.0, 0.0, None)}
    # The reloads of one kind are waited for in their order.
    running: dict[tuple[Any, ...], deque[_Work]] = defaultdict(deque)

    def add(lane: str, position: int, terms: _Terms, *awaited: _Work) -> _Work:
        after = max(latest.get(lane, latest["host"]), *awaited, latest["host"], key=_end)
        seconds = sum(point(amount) / rates[rate] for amount, rate in terms)
        latest[lane] = _Work(position, terms, seconds, after.end + seconds, after)
        return latest[lane]

    works = []
    for position, event in enumerate(events):
        if position and event.phase.micro_step != events[position - 1].phase.micro_step:
            # A micro-step ends with its transfers done.
            latest = {"host": max(latest.values(), key=_end)}
        on_host, on_lane = _terms(event, point, given)
        awaited = running[_WAITS_FOR.get(event.op), event.what, event.unit]
        issue = own = add("host", position, on_host, *([awaited.popleft()] if awaited else ()))
        if event.op in _LANES:
            own = add(_LANES[event.op], position, on_lane)
            running[event.op, event.what, event.unit].append(own)
        works.append((issue, own))
    path = [max(latest.values(), key=_end)]
    while path[-1].after is not None:
        path.append(path[-1].after)
    return works, path[:-1]


def _end(work: _Work) -> float:
    return work.end


def _terms(event: Event, point: Point, given: Assumptions) -> tuple[_Terms, _Terms]:
    """Return what an event takes of the compute, and of its own lane."""
    if event.op in COPIES and not event.hidden:
        return [], [(event.moved, HOST_BANDWIDTH), (event.disk, DISK_BANDWIDTH)]
    if event.op not in TRANSFERS:
        # A segment waits for the model's own collectives.
        own: _Terms = (
            [(event.sent, BANDWIDTH)] if event.op == Compute.op and event.sent != 0 else []
        )
        return [(event.flops, FLOP_RATE), *own], []
    latency: _Terms = [(1, 1 / LATENCY)] if given.latency and point(event.sent) else []
    near, far = [(event.sent, BANDWIDTH)], [(event.crossing, INTER_NODE_BANDWIDTH)]
    if given.transfers_use_cores:
        return near + latency, far if given.inter_node_bandwidth else []
    far_seconds = point(event.crossing) / (given.inter_node_bandwidth or math.inf)
    return [], (far if far_seconds > point(event.sent) / given.bandwidth else near) + latency
