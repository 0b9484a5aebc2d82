"""The passes in their order, and the way from their graph to nodes."""

import operator
import typing
from collections.abc import Callable
from typing import Any

from torch import fx

from zerograph.errors import ScheduleError
from zerograph.passes import ir
from zerograph.passes.choose_collectives import choose_collectives
from zerograph.passes.cut_segments import cut_segments
from zerograph.passes.hand_over import hand_over
from zerograph.passes.insert_gathers import insert_gathers
from zerograph.passes.insert_reductions import insert_reductions
from zerograph.passes.keep_resident import keep_resident
from zerograph.passes.offload import offload
from zerograph.passes.overlap_reductions import overlap_reductions
from zerograph.passes.prefetch import prefetch
from zerograph.schedule.nodes import (
    Accumulate,
    AddToBucket,
    Compute,
    Constant,
    Copy,
    Node,
    ReduceScatter,
)

Pass = Callable[[fx.Graph, ir.Context], fx.Graph]

# The first pass cuts each captured graph, whatever the plan. The others run on the graph of a whole
# forward or backward.
PIPELINE: tuple[Pass, ...] = (
    cut_segments,
    insert_gathers,
    insert_reductions,
    keep_resident,
    prefetch,
    overlap_reductions,
    choose_collectives,
    offload,
    hand_over,
)
_WITH_INPUTS = Compute, ReduceScatter, Accumulate, AddToBucket, Copy


def read_nodes(graph: fx.Graph) -> tuple[tuple[Node, ...], int, tuple[int | Constant, ...]]:
    """Return the graph's nodes, the number of its inputs, and its results, all unverified."""
    values = {node: number for number, node in enumerate(graph.find_nodes(op="placeholder"))}
    input_count = len(values)

    def number(node: Any) -> int:
        return values.setdefault(node, len(values))

    nodes: list[Node] = []
    for node in graph.nodes:
        if node.op != "call_function" or node.target in (operator.getitem, ir.reduce):
            continue
        if node.target not in typing.get_args(Node):
            raise ScheduleError(f"{node.target} is no schedule node")
        fields: dict[str, Any] = dict(node.kwargs)
        if issubclass(node.target, _WITH_INPUTS):  # type: ignore[arg-type]
            fields["inputs"] = tuple(map(number, node.args))
        if node.target is Compute:
            items = sorted(node.users, key=lambda item: item.args[1])  # type: ignore[arg-type,return-value]
            fields["outputs"] = tuple(map(number, items))
            fields |= {n: node.meta[n] for n in ("products", "kernel", "cost") if n in node.meta}
        nodes.append(node.target(**fields))  # type: ignore[operator]
    returned: Any = graph.output_node().args[0]
    results = tuple(number(r) if isinstance(r, fx.Node) else Constant(r) for r in returned)
    return tuple(nodes), input_count, results
