"""Puts an `Explanation` together, for a live model or an offline trace."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import fx, nn

from zerograph.analysis.assumptions import Assumptions
from zerograph.analysis.explanation import Explanation
from zerograph.analysis.prediction import names_in
from zerograph.analysis.simulation import Job
from zerograph.passes import ir
from zerograph.planning.planner import Planner
from zerograph.schedule.nodes import Direction, EagerGradients, EagerRead, HandOver, Piece
from zerograph.schedule.order import ExecutionOrder, order_of
from zerograph.sharding.footprint import OptimizerFootprint
from zerograph.sharding.layout import Layout


def explain_pieces(
    model: nn.Module,
    planner: Planner,
    pieces: Mapping[Direction, Sequence[Piece]],
    assumptions: Assumptions,
    optimizer_states: OptimizerFootprint,
    coalescing: bool = False,
    orders: Mapping[Direction, ExecutionOrder | None] | None = None,
    group_size: int = 1,
    **facts: Any,
) -> Explanation:
    """Explain a micro-step that runs these pieces, by the schedules for these orders.

    Without an order, the schedule is that for the pieces. What has not run is predicted. With
    orders, the pieces are those of a whole group of micro-batches, and else those of one.
    """
    has_run, layout, update = any(pieces.values()), planner.layout, planner.update
    # The orders may need room that the plan in force does not have yet.
    planner = copy.copy(planner)
    ran: dict[Direction, Sequence[Piece]] = {}
    planned: dict[Direction, ExecutionOrder] = {}
    for direction, own in pieces.items():
        if not own:
            planned[direction] = planner.scheduler(coalescing).guess(direction)
            ran[direction] = list(_as_eager_code(planned[direction], layout))
            if direction == "forward" or planner.trainable:
                continue
        ran[direction] = list(own)
        order = orders[direction] if orders and own else None
        planned[direction] = order or order_of(layout, direction, own)
        planner.make_room_for(planned[direction])
    if group_size > 1:
        planner.make_room_for_sums()
    scheduler = planner.scheduler(coalescing)
    job = Job(
        planner.config,
        layout,
        planner.traits,
        planner.trainable,
        ran,
        planned,
        scheduler,
        optimizer_states,
        sum(buffer.nbytes for buffer in model.buffers()),
        update,
        group_size,
        1 if orders else group_size,
    )

    def nodes_after(name: str) -> list[dict[str, Any]]:
        planner.require_pass(name)
        return [
            {**fields, "graph": number if has_run else None, "direction": order.direction}
            for number, order in enumerate(planned.values())
            for fields in _list_graph(
                next(graph for stage, graph in scheduler.stages(order) if stage == name), layout
            )
        ]

    return Explanation(job, assumptions, nodes_after, has_run=has_run, **facts)


def _list_graph(graph: fx.Graph, layout: Layout) -> Iterator[dict[str, Any]]:
    """Yield the schedule nodes and gradient markers of a graph between two passes."""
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


def _as_eager_code(order: ExecutionOrder, layout: Layout) -> Iterator[Piece]:
    """Yield the reads and the gradients of code that has this order."""
    yield from map(EagerRead, sorted(order.small_reads))
    for gradients, reads in [
        *((use.finished, use.reads) for use in order.uses),
        (order.small_gradients, ()),
    ]:
        yield from map(EagerRead, sorted(reads))
        for unit in sorted({layout.specs[param].unit for param in gradients}):
            params = gradients.intersection(layout.units[unit].params)
            yield EagerGradients(unit, tuple(sorted(params)))
