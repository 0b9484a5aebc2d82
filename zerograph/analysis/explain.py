"""Puts an `Explanation` together, for a live model or an offline trace."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import fx, nn

from zerograph.analysis.explanation import Explanation
from zerograph.analysis.prediction import Assumptions, names_in
from zerograph.analysis.simulation import Job
from zerograph.errors import ConfigError
from zerograph.passes import ir
from zerograph.planning.planner import Planner, SegmentedGraph
from zerograph.quantities import parse_bandwidth, parse_bytes, parse_flops
from zerograph.schedule.nodes import Direction, EagerGradients, EagerRead, HandOver, Piece, Schedule
from zerograph.sharding.layout import Layout

# A 200 Gbit/s link, and what a data-centre GPU sustains in 16 bits, roughly.
DEFAULT_BANDWIDTH = "25GB/s"
DEFAULT_FLOPS = "300TFLOP/s"
# PCIe 4.0 with 16 lanes, and one NVMe drive.
DEFAULT_HOST_BANDWIDTH = "25GB/s"
DEFAULT_DISK_BANDWIDTH = "5GB/s"


def read_assumptions(
    micro_steps: int,
    bandwidth: float | str,
    flops: float | str,
    device_memory: int | str | None,
    host_bandwidth: float | str = DEFAULT_HOST_BANDWIDTH,
    disk_bandwidth: float | str = DEFAULT_DISK_BANDWIDTH,
) -> Assumptions:
    """Check and parse what the user says about the step and the machine."""

    def read(name: str, value: Any, parse: Callable[[str], Any], example: str) -> Any:
        amount = parse(str(value))
        if not amount or not math.isfinite(amount):
            raise ConfigError(f"'{name}' is {value!r}. Set it to an amount such as '{example}'.")
        return amount

    if type(micro_steps) is not int or micro_steps < 1:
        raise ConfigError(f"'micro_steps' is {micro_steps!r}. Set it to an integer, 1 or more.")
    return Assumptions(
        micro_steps,
        read("bandwidth", bandwidth, parse_bandwidth, DEFAULT_BANDWIDTH),
        read("flops", flops, parse_flops, DEFAULT_FLOPS),
        None
        if device_memory is None
        else read("device_memory", device_memory, parse_bytes, "80GiB"),
        read("host_bandwidth", host_bandwidth, parse_bandwidth, DEFAULT_HOST_BANDWIDTH),
        read("disk_bandwidth", disk_bandwidth, parse_bandwidth, DEFAULT_DISK_BANDWIDTH),
    )


def explain_pieces(
    model: nn.Module,
    planner: Planner,
    pieces: Mapping[Direction, Sequence[Piece]],
    assumptions: Assumptions,
    optimizer_states: int,
    coalescing: bool = False,
    **facts: Any,
) -> Explanation:
    """Explain a micro-step that runs these pieces. What has not run is predicted."""
    has_run = any(pieces.values())
    pieces = {way: pieces[way] or guess for way, guess in _in_execution_order(planner).items()}
    cuts = [p.source for ran in pieces.values() for p in ran if isinstance(p, Schedule)]
    # The plan may have changed since the graphs ran. First it must have seen them all.
    for segmented in cuts:
        planner.schedule(segmented, coalescing)
    job = Job(
        planner.config,
        planner.layout,
        planner.traits,
        planner.trainable,
        {
            direction: [
                planner.schedule(p.source, coalescing) if isinstance(p, Schedule) else p
                for p in ran
            ]
            for direction, ran in pieces.items()
        },
        {direction: planner.fallback(direction, coalescing) for direction in pieces},
        optimizer_states,
        sum(buffer.nbytes for buffer in model.buffers()),
        planner.update,
    )

    def nodes_after(name: str) -> list[dict[str, Any]]:
        planner.require_pass(name)
        numbered: list[tuple[int | None, SegmentedGraph]] = list(enumerate(cuts))
        return [
            {**fields, "graph": number, "direction": segmented.direction}
            for number, segmented in numbered or [(None, s.source) for s in job.fallbacks.values()]
            for fields in _list_graph(
                next(
                    graph for stage, graph in planner.stages(segmented, job.plan) if stage == name
                ),
                job.layout,
            )
        ]

    return Explanation(job, assumptions, nodes_after, has_run=has_run, **facts)


def _list_graph(graph: fx.Graph, layout: Layout) -> Iterator[dict[str, Any]]:
    """The schedule nodes and gradient markers of a graph between two passes."""
    node: Any
    for node in graph.nodes:
        if node.target is ir.reduce:
            name = layout.specs[node.args[1]].name
            yield {"op": "gradient", "units": [name], "params": [name]}
        elif node.target is HandOver:
            yield {"op": HandOver.op, "units": [layout.units[u].name for u in node.kwargs["units"]]}
        elif hasattr(node.target, "op"):
            params = node.kwargs.get("weights") or node.kwargs.get("params", ())
            via = {key: node.kwargs[key] for key in ("via", "what") if node.kwargs.get(key)}
            yield {"op": node.target.op, **names_in(layout, node.kwargs.get("unit"), params), **via}


def _in_execution_order(planner: Planner) -> dict[Direction, list[Piece]]:
    layout = planner.layout
    packed = [unit for unit, members in enumerate(layout.units) if members.packed]
    forward: list[Piece] = [EagerRead(unit) for unit in (*packed, *layout.forward_order)]
    backward: list[Piece] = []
    for unit in dict.fromkeys([*reversed(layout.forward_order), *packed]):
        if unit in layout.backward_order:
            backward.append(EagerRead(unit))
        if params := tuple(sorted(planner.trainable.intersection(layout.units[unit].params))):
            backward.append(EagerGradients(unit, params))
    return {"forward": forward, "backward": backward if planner.trainable else []}
