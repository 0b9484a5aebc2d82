"""Times a step's events on the device and its links, and returns the prediction as plain data."""

import math
import operator
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

import sympy

from zerograph.analysis import formulas
from zerograph.analysis.assumptions import DEFAULTS, Assumptions
from zerograph.analysis.formulas import BANDWIDTH, EXPERT_LATENCY, LATENCY, Point, total
from zerograph.analysis.simulation import Event, Job, Simulation
from zerograph.schedule import nodes
from zerograph.schedule.nodes import AllGather, Compute, Formula, Offload, ReduceScatter, Reload
from zerograph.sharding.layout import Layout

_WAITS_FOR = {
    nodes.Wait.op: AllGather.op,
    nodes.WaitReductions.op: ReduceScatter.op,
    nodes.WaitReload.op: Reload.op,
}
_TRANSFERS = AllGather.op, ReduceScatter.op
_COPIES = Offload.op, Reload.op
_LANES = {**dict.fromkeys(_TRANSFERS, "link"), Offload.op: "outward", Reload.op: "inward"}
_END = operator.attrgetter("end")

# A time, as amounts that are each divided by a rate.
_Terms = list[tuple[Formula, Formula]]


class _Work(NamedTuple):
    """An event's time on one lane, with the work for which it has waited longest."""

    event: Event
    terms: _Terms
    seconds: float
    end: float
    after: "_Work | None"


class Timeline:
    """A step's events on the host and on their own lanes, in seconds.

    Micro-steps that are alike take the time of one in `works`, and all count in the totals.
    """

    def __init__(self, step: Simulation) -> None:
        point, given = step.point, step.given
        latencies = point.values.keys() & {LATENCY, EXPERT_LATENCY}
        rates = point.values | {1 / symbol: 1 / point.values[symbol] for symbol in latencies}
        latest: dict[str, _Work] = {}
        # The reloads of one kind are waited for in their order.
        running: dict[tuple[Any, ...], deque[_Work]] = defaultdict(deque)

        def add(lane: str, event: Event, terms: _Terms, awaited: _Work | None = None) -> _Work:
            earlier = latest.get(lane) or latest.get("host"), awaited, latest.get("host")
            after = max(filter(None, earlier), key=_END, default=None)
            seconds = sum(point(amount) / rates[rate] for amount, rate in terms)
            start = after.end if after else 0.0
            latest[lane] = _Work(event, terms, seconds, start + seconds, after)
            return latest[lane]

        self.works: list[tuple[_Work, _Work]] = []  # each event's, on the host and on its lane
        for event in step.events:
            if latest and event.micro_step != latest["host"].event.micro_step:
                # A micro-step ends with its transfers done.
                latest = {"host": max(latest.values(), key=_END)}
            on_host, on_lane = _terms(event, point, given)
            awaited = running[_WAITS_FOR.get(event.op), event.what, event.unit]
            issue = own = add("host", event, on_host, awaited.popleft() if awaited else None)
            if event.op in _LANES:
                own = add(_LANES[event.op], event, on_lane)
                running[event.op, event.what, event.unit].append(own)
            self.works.append((issue, own))
        self.critical_path: list[_Work] = []
        work = max(latest.values(), key=_END, default=None)
        while work is not None:
            self.critical_path.append(work)
            work = work.after
        self.step = sum(work.seconds * work.event.repeats for work in self.critical_path)
        self.compute, self.communication = self.busy(Compute.op), self.busy(*_TRANSFERS)
        self.exposed = max(0.0, self.step - self.compute)  # the communication that nothing hides
        again = (event.repeats * point(event.recomputed or 0) for event in step.events)
        self.recomputation = sum(again) / given.flops
        # What experts' products take beyond the time of their FLOPs.
        self.experts = sum(
            work.event.repeats * point(amount) / rates[rate]
            for work, _ in self.works
            for amount, rate in _expert_terms(work.event, given)
        )

    def busy(self, *ops: str) -> float:
        """Return the time that the events of these ops take in all."""
        works = ((issue, own) for issue, own in self.works if own.event.op in ops)
        return sum(own.event.repeats * max(issue.seconds, own.seconds) for issue, own in works)

    def formula(self) -> Formula:
        """Return the step's time, for as long as the critical path stays the same."""
        by_rate = defaultdict(list)
        for work in self.critical_path:
            for amount, rate in work.terms:
                by_rate[rate].append(work.event.repeats * amount)
        return total(total(amounts) / rate for rate, amounts in by_rate.items())


def _terms(event: Event, point: Point, given: Assumptions) -> tuple[_Terms, _Terms]:
    """Return what an event takes of the compute, and of its own lane."""
    if event.op in _COPIES and not event.hidden:
        return [], [(event.moved, formulas.HOST_BANDWIDTH), (event.disk, formulas.DISK_BANDWIDTH)]
    sent, _, crossing = event.traffic
    near, far = [(sent, BANDWIDTH)], [(crossing, formulas.INTER_NODE_BANDWIDTH)]
    far_seconds = point(crossing) / (given.inter_node_bandwidth or math.inf)
    slower = far if far_seconds > point(sent) / given.bandwidth else near
    if event.op not in _TRANSFERS:
        # A segment waits for the model's own collectives.
        return [(event.flops, formulas.FLOP_RATE), *_expert_terms(event, given), *slower], []
    latency: _Terms = [(1, 1 / LATENCY)] if given.latency and point(sent) else []
    if given.transfers_use_cores:
        return near + latency, far if given.inter_node_bandwidth else []
    return [], slower + latency


def _expert_terms(event: Event, given: Assumptions) -> _Terms:
    """Return what grouped products take for passing over memory, and for their launches."""
    terms: _Terms = []
    if event.expert_bytes and given.memory_bandwidth:
        terms.append((event.expert_bytes, formulas.MEMORY_BANDWIDTH))
    if event.expert_products and given.expert_latency:
        terms.append((event.expert_products, 1 / EXPERT_LATENCY))
    return terms


def predict(job: Job, given: Assumptions) -> dict[str, Any]:
    """Predict a step's nodes, memory, traffic and time for rank 0, which has the largest shards."""
    step, layout, ranks = Simulation(job, given), job.layout, job.layout.world_size
    events, point, timeline = step.events, step.point, Timeline(step)
    critical = {id(work.event) for work in timeline.critical_path if work.seconds}

    def per_step(amount: Callable[[Event], Formula]) -> Formula:
        return total(event.repeats * amount(event) for event in events)

    offloads = (e for e in events if e.op == Offload.op and not e.micro_step)
    stowed = (event.moved for event in offloads if event.what == "activations")
    kinds = step.states["device"]
    states, peak, at_peak = total(kinds.values()), step.tracker.peak_formula(), step.tracker.peak
    # Stage 1 has room for whole gradients by definition, even in a step that postpones none.
    if (unused := point(states) - point(peak)) > 0:
        peak, at_peak = states, at_peak | {"gradients": at_peak["gradients"] + unused}
    update = formulas.sent_in(layout, job.traits, list(job.optimizer_states.sent.values()))
    sent = per_step(lambda event: event.traffic.sent) + update.sent
    far = point(per_step(lambda event: event.traffic.far) + update.far)
    model_share = sum(spec.nbytes for spec in layout.specs) * (ranks - 1) / ranks
    rates = *DEFAULTS, "inter_node_bandwidth", "latency", "memory_bandwidth", "expert_latency"
    return {
        "assumes": {
            "micro_steps": given.micro_steps,
            "group_size": job.group_size,
            **{name: getattr(given, name) for name in rates},
            "ranks_per_node": layout.node_size,
            "transport": job.traits.name,
            "optimizer_states": job.optimizer_states.moments,
        },
        "nodes": [_node(step, *works, critical) for works in timeline.works],
        "left_schedule": {way: where.describe(layout) for way, where in step.departures.items()},
        "memory": {
            "model_states_bytes": point(states),
            "model_states": {kind: point(nbytes) for kind, nbytes in kinds.items()},
            "peak_bytes": point(peak),
            "at_peak": at_peak,
            "host_bytes": point(total([*step.states["cpu"].values(), *stowed])),
            "nvme_bytes": point(total(step.states["nvme"].values())),
            "device_bytes": given.device_memory,
            "fits": None if given.device_memory is None else point(peak) <= given.device_memory,
        },
        "traffic": {
            "sent_bytes_per_step": point(sent),
            "optimizer_bytes_per_step": point(update.sent),
            "inside_node_bytes_per_step": point(sent) - far,
            "between_nodes_bytes_per_step": far,
            "model_sizes_per_step": point(sent) / model_share if model_share else 0.0,
            "host_bytes_per_step": point(per_step(lambda event: event.moved)),
            "nvme_bytes_per_step": point(per_step(lambda event: event.disk)),
            "all_gathers_per_step": sum(e.repeats for e in events if e.op == AllGather.op),
            "reductions_per_step": sum(e.repeats for e in events if e.op == ReduceScatter.op),
        },
        "time": {
            "step_seconds": timeline.step,
            "compute_seconds": timeline.compute,
            "communication_seconds": timeline.communication,
            "offload_seconds": timeline.busy(*_COPIES),
            "exposed_communication_seconds": timeline.exposed,
        },
        "formulas": {
            "model_states_bytes": str(states),
            "peak_bytes": str(sympy.expand(peak)),
            "sent_bytes_per_step": str(sympy.collect(sent, formulas.RANKS - 1)),
            "flops_per_step": str(sympy.expand(per_step(lambda event: event.flops))),
            "step_seconds": str(timeline.formula()),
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


def _node(step: Simulation, issue: _Work, own: _Work, critical: set[int]) -> dict[str, Any]:
    event, point = own.event, step.point
    amount: dict[str, Any] = {"flops": point(event.flops)} if event.op == Compute.op else {}
    if event.op in _TRANSFERS or event.traffic.sent != 0:
        amount["sent_bytes"] = point(event.traffic.sent)
    if event.op in _TRANSFERS:
        amount["via"] = event.via
    if event.recomputed is not None:
        amount["recomputed_flops"] = point(event.recomputed)
    if event.expert_bytes:
        amount["expert_bytes"] = point(event.expert_bytes)
    if event.what:
        amount["what"] = event.what
    if event.op in _COPIES:
        amount |= {"host_bytes": point(event.moved), "nvme_bytes": point(event.disk)}
    plain = "op", "direction", "micro_step", "repeats", "captured"
    return {
        **{key: getattr(event, key) for key in plain},
        **names_in(step.layout, event.unit, event.params),
        **amount,
        "issued_seconds": issue.end - issue.seconds,
        "start_seconds": own.end - own.seconds,
        "end_seconds": own.end,
        "critical": id(event) in critical,
        "memory": dict(event.memory),
    }
