"""When each event of a step runs, on the device and on its links, and what the step waits for."""

import itertools
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import networkx

from zerograph.analysis.formulas import (
    BANDWIDTH,
    DISK_BANDWIDTH,
    FLOP_RATE,
    HOST_BANDWIDTH,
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


def time_step(events: Sequence[Event], point: Point) -> Timing:
    """Time the events. A micro-step ends with its transfers done, so each has a critical path."""
    bandwidth, flop_rate = point.values[BANDWIDTH], point.values[FLOP_RATE]
    seconds = [point(e.sent) / bandwidth + point(e.flops) / flop_rate for e in events]
    for position, event in enumerate(events):
        if event.op in COPIES and not event.hidden:
            seconds[position] = point(event.moved) / point.values[HOST_BANDWIDTH]
            seconds[position] += point(event.disk) / point.values[DISK_BANDWIDTH]
    spans: list[Span] = []
    clock = 0.0
    for _, group in itertools.groupby(enumerate(events), lambda item: item[1].phase.micro_step):
        numbered = dict(group)
        graph = _dependencies(numbered, seconds)
        critical = set(networkx.dag_longest_path(graph))
        done: dict[tuple[str, int], float] = {}
        for node in networkx.topological_sort(graph):
            arrivals = (done[source] + edge["weight"] for source, edge in graph.pred[node].items())
            done[node] = max(arrivals, default=clock)
        for position, event in numbered.items():
            lane = _LANES.get(event.op, "host")
            end, issued = done[lane, position], done["host", position]
            busy = seconds[position] > 0 and (lane, position) in critical
            if event.op == Compute.op:
                issued -= seconds[position]
            spans.append(Span(issued, end - seconds[position], end, busy))
        clock = max(done.values())

    def whole(chosen: Sequence[bool]) -> float:
        return sum(
            s * e.phase.repeats for s, e, c in zip(seconds, events, chosen, strict=True) if c
        )

    path = [event for event, span in zip(events, spans, strict=True) if span.critical]
    return Timing(
        spans,
        step=whole([span.critical for span in spans]),
        compute=whole([event.op == Compute.op for event in events]),
        communication=whole([event.op in TRANSFERS for event in events]),
        copies=whole([event.op in COPIES for event in events]),
        formula=total(e.phase.repeats * e.flops for e in path) / FLOP_RATE
        + total(e.phase.repeats * e.sent for e in path) / BANDWIDTH
        + total(e.phase.repeats * e.moved for e in path) / HOST_BANDWIDTH
        + total(e.phase.repeats * e.disk for e in path) / DISK_BANDWIDTH,
    )


def _dependencies(events: dict[int, Event], seconds: Sequence[float]) -> networkx.DiGraph:
    """Build a graph of the events' ends on their lanes. An edge weighs its target's seconds."""
    graph = networkx.DiGraph()
    host = "host", -1
    latest: dict[str, tuple[str, int]] = {}
    # The reloads of one kind are waited for in their order.
    running: dict[tuple[Any, ...], deque[tuple[str, int]]] = defaultdict(deque)
    for position, event in events.items():
        issue = "host", position
        graph.add_edge(host, issue, weight=seconds[position] if event.op == Compute.op else 0.0)
        host = issue
        if lane := _LANES.get(event.op):
            transfer = lane, position
            running[event.op, event.what, event.unit].append(transfer)
            for source in filter(None, (issue, latest.get(lane))):
                graph.add_edge(source, transfer, weight=seconds[position])
            latest[lane] = transfer
        elif awaited := running[_WAITS_FOR.get(event.op), event.what, event.unit]:
            graph.add_edge(awaited.popleft(), issue, weight=0.0)
    return graph
