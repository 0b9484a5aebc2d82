"""Times a step's events on the device and its links, and returns the prediction as plain data."""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, get_args

import sympy

from zerograph.analysis import formulas
from zerograph.analysis.assumptions import Assumptions
from zerograph.analysis.formulas import (
    BANDWIDTH,
    DISK_BANDWIDTH,
    FLOP_RATE,
    HOST_BANDWIDTH,
    INTER_NODE_BANDWIDTH,
    LATENCY,
    RANKS,
    Point,
    total,
)
from zerograph.analysis.simulation import Event, Job, simulate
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
from zerograph.sharding.layout import Layout, Tier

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
    formula: Formula  # the step's time, for as long as the critical path stays the same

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


def point_of(job: Job, given: Assumptions) -> Point:
    """Give the formulas' symbols their values."""
    rates = {BANDWIDTH: given.bandwidth, FLOP_RATE: given.flops}
    config = job.config
    offloads = config.offload_optimizer or config.offload_param or config.offload_activations
    if offloads or config.memory_limit is not None:
        rates |= {HOST_BANDWIDTH: given.host_bandwidth, DISK_BANDWIDTH: given.disk_bandwidth}
    optional = {INTER_NODE_BANDWIDTH: given.inter_node_bandwidth, LATENCY: given.latency}
    rates |= {symbol: rate for symbol, rate in optional.items() if rate}
    return Point({RANKS: job.layout.world_size, **given.sizes, **rates})


def predict(job: Job, given: Assumptions) -> dict[str, Any]:
    """Predict a step's nodes, memory, traffic and time for rank 0, which has the largest shards."""
    layout, ranks, config = job.layout, job.layout.world_size, job.config
    point = point_of(job, given)
    events, tracker, departures = simulate(job, given.micro_steps, point)
    timing = time_step(events, point, given)

    kinds, on_host, on_disk = (
        formulas.model_states(layout, config, job.trainable, job.optimizer_states, tier)
        for tier in get_args(Tier)
    )
    stowed = (
        e.moved
        for e in events
        if e.op == Offload.op and e.what == "activations" and not e.phase.micro_step
    )
    states = total(kinds.values())
    peak, at_peak = tracker.peak_formula(), dict(tracker.peak)
    # Stage 1 has room for whole gradients by definition, even in a step that postpones none.
    if (unused := point(states) - point(peak)) > 0:
        peak = states
        at_peak["gradients"] += unused
    update = formulas.update_bytes(layout, job.traits, job.optimizer_states)
    sent = total(event.phase.repeats * event.sent for event in events) + update.sent
    far = point(total(event.phase.repeats * event.far for event in events) + update.far)
    flops = total(event.phase.repeats * event.flops for event in events)
    model_share = sum(spec.nbytes for spec in layout.specs) * (ranks - 1) / ranks

    def how_many(op: str) -> int:
        return sum(event.phase.repeats for event in events if event.op == op)

    return {
        "assumes": {
            "micro_steps": given.micro_steps,
            "group_size": job.group_size,
            "bandwidth": given.bandwidth,
            "inter_node_bandwidth": given.inter_node_bandwidth,
            "latency": given.latency,
            "flops": given.flops,
            "host_bandwidth": given.host_bandwidth,
            "disk_bandwidth": given.disk_bandwidth,
            "ranks_per_node": layout.node_size,
            "transport": job.traits.name,
            "optimizer_states": job.optimizer_states.moments,
        },
        "nodes": [_node(layout, point, *pair) for pair in zip(events, timing.spans, strict=True)],
        "left_schedule": {way: where.describe(layout) for way, where in departures.items()},
        "memory": {
            "model_states_bytes": point(states),
            "model_states": {kind: point(nbytes) for kind, nbytes in kinds.items()},
            "peak_bytes": point(peak),
            "at_peak": at_peak,
            "host_bytes": point(total([*on_host.values(), *stowed])),
            "nvme_bytes": point(total(on_disk.values())),
            "device_bytes": given.device_memory,
            "fits": None if given.device_memory is None else point(peak) <= given.device_memory,
        },
        "traffic": {
            "sent_bytes_per_step": point(sent),
            "optimizer_bytes_per_step": point(update.sent),
            "inside_node_bytes_per_step": point(sent) - far,
            "between_nodes_bytes_per_step": far,
            "model_sizes_per_step": point(sent) / model_share if model_share else 0.0,
            "host_bytes_per_step": point(total(e.phase.repeats * e.moved for e in events)),
            "nvme_bytes_per_step": point(total(e.phase.repeats * e.disk for e in events)),
            "all_gathers_per_step": how_many(AllGather.op),
            "reductions_per_step": how_many(ReduceScatter.op),
        },
        "time": {
            "step_seconds": timing.step,
            "compute_seconds": timing.compute,
            "communication_seconds": timing.communication,
            "offload_seconds": timing.copies,
            "exposed_communication_seconds": timing.exposed,
        },
        "formulas": {
            "model_states_bytes": str(states),
            "peak_bytes": str(sympy.expand(peak)),
            "sent_bytes_per_step": str(sympy.collect(sent, RANKS - 1)),
            "flops_per_step": str(sympy.expand(flops)),
            "step_seconds": str(timing.formula),
        },
        "symbols": {
            str(symbol): {"meaning": formulas.MEANINGS[symbol], "value": value}
            for symbol, value in point.values.items()
        },
    }


def names_in(layout: Layout, unit: int | None, params: tuple[int, ...]) -> dict[str, Any]:
    """The fields of a node that name its unit, or its units, and its parameters."""
    specs = [layout.specs[param] for param in params]
    fields: dict[str, Any] = {"params": [spec.name for spec in specs]} if params else {}
    if unit is not None:
        return {"unit": layout.units[unit].name, **fields}
    # The small parameters are read everywhere, and would only crowd the list.
    units = [layout.units[unit] for unit in dict.fromkeys(spec.unit for spec in specs)]
    return {"units": [u.name for u in [u for u in units if not u.packed] or units], **fields}


def _node(layout: Layout, point: Point, event: Event, span: Span) -> dict[str, Any]:
    amount: dict[str, Any] = {"flops": point(event.flops)} if event.op == Compute.op else {}
    if event.op == Compute.op and event.sent != 0:
        amount["sent_bytes"] = point(event.sent)
    if event.recomputed is not None:
        amount["recomputed_flops"] = point(event.recomputed)
    if event.op in (AllGather.op, ReduceScatter.op):
        amount = {"sent_bytes": point(event.sent), "via": event.via}
    if event.what:
        amount = {"what": event.what}
    if event.op in COPIES:
        amount |= {"host_bytes": point(event.moved), "nvme_bytes": point(event.disk)}
    return {
        "op": event.op,
        "direction": event.phase.direction,
        "micro_step": event.phase.micro_step,
        "repeats": event.phase.repeats,
        "captured": event.captured,
        **names_in(layout, event.unit, event.params),
        **amount,
        "issued_seconds": span.issued,
        "start_seconds": span.start,
        "end_seconds": span.end,
        "critical": span.critical,
        "memory": dict(event.memory),
    }
