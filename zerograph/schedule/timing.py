"""When each event of a step runs, on one compute lane and one link, and what the step waits for."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import networkx

from zerograph.schedule.formulas import BANDWIDTH, FLOP_RATE, Point, total
from zerograph.schedule.nodes import (
    AllGather,
    Compute,
    Formula,
    ReduceScatter,
    Wait,
    WaitReductions,
)
from zerograph.schedule.step import Event

_WAITS_FOR = {Wait.op: AllGather.op, WaitReductions.op: ReduceScatter.op}
TRANSFERS = tuple(_WAITS_FOR.values())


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
    formula: Formula  # of the step's time, for as long as the critical path stays the same

    @property
    def exposed(self) -> float:
        """The communication that no compute hides."""
        return max(0.0, self.step - self.compute)


def time_step(events: Sequence[Event], point: Point) -> Timing:
    """Every micro-step ends with all its transfers done, so each has a critical path of its own."""
    bandwidth, flop_rate = point.values[BANDWIDTH], point.values[FLOP_RATE]
    seconds = [point(e.sent) / bandwidth + point(e.flops) / flop_rate for e in events]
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
            lane = "link" if event.op in TRANSFERS else "host"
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
        formula=total(e.phase.repeats * e.flops for e in path) / FLOP_RATE
        + total(e.phase.repeats * e.sent for e in path) / BANDWIDTH,
    )


def _dependencies(events: dict[int, Event], seconds: Sequence[float]) -> networkx.DiGraph:
    """A node is the end of an event on a lane. An edge weighs what its target takes."""
    graph = networkx.DiGraph()
    host, link = ("host", -1), None
    transfers = {}
    for position, event in events.items():
        issue = "host", position
        graph.add_edge(host, issue, weight=seconds[position] if event.op == Compute.op else 0.0)
        host = issue
        if event.op in TRANSFERS:
            transfer = transfers[event.op, event.unit] = "link", position
            for source in filter(None, (issue, link)):
                graph.add_edge(source, transfer, weight=seconds[position])
            link = transfer
        elif (awaited := (_WAITS_FOR.get(event.op), event.unit)) in transfers:
            graph.add_edge(transfers[awaited], issue, weight=0.0)
    return graph
