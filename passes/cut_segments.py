"""Cuts the compute into segments, at the points where it turns to another unit."""

import operator
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import torch
from torch import fx

from zerograph import _torch
from zerograph.passes import ir
from zerograph.schedule.nodes import Compute


def cut_segments(
    graph: fx.Graph, context: ir.Context, regions: Mapping[int, Hashable] | None = None
) -> fx.Graph:
    """Return a graph of `Compute` nodes, each followed by the `reduce` markers that it feeds.

    Small parameters cause no cut, except for those to which `regions` gives a region.
    """
    weights = ir.weight_nodes(graph)
    floating = _floating_nodes(graph, weights)
    runs = _split(graph, context, weights, floating, regions or {})
    terms = _gradient_terms(graph)

    outer = fx.Graph()
    values = {node: outer.node_copy(node) for node in graph.find_nodes(op="placeholder")}
    extractor = _Extractor(graph, floating)
    for run in runs:
        body = [node for node in run if node.target is not ir.reduce]
        if body:
            segment, inputs, params, outputs = extractor.extract(body)
            arguments = tuple(values[node] for node in inputs)
            fields: dict[str, Any] = {
                "weights": params,
                "gradients": tuple(p for node in outputs for p in terms.get(node, ())),
                "absorbs": tuple(p for node in inputs for p in _absorbed(node, terms, body)),
            }
            compute = outer.call_function(Compute, arguments, fields)
            compute.meta["segment"] = segment
            for position, node in enumerate(outputs):
                values[node] = outer.call_function(operator.getitem, (compute, position))
                values[node].meta["val"] = node.meta.get("val")
        for node in run:
            if node.target is ir.reduce:
                outer.node_copy(node, values.__getitem__)
    outer.node_copy(graph.output_node(), values.__getitem__)
    return outer


def _gradient_terms(graph: fx.Graph) -> dict[fx.Node, list[int]]:
    """The gradients, and the values that exist only to be added into one, with the parameters."""
    terms: dict[fx.Node, list[Any]] = defaultdict(list)
    for marker in ir.calls(graph, ir.reduce):
        pending = [marker.all_input_nodes[0]]
        while pending:
            node = pending.pop()
            terms[node].append(marker.args[1])
            if node.target is ir.aten.add.Tensor or ir.is_view(node):
                sources = node.all_input_nodes[: 1 if ir.is_view(node) else 2]
                pending += [s for s in sources if len(s.users) == 1 and s.op == "call_function"]
    return terms


def _absorbed(node: fx.Node, terms: dict[fx.Node, list[int]], body: list[fx.Node]) -> list[int]:
    only_here = node in terms and all(user in body for user in node.users)
    return terms[node] if only_here else []


def _floating_nodes(graph: fx.Graph, weights: Iterable[fx.Node]) -> set[fx.Node]:
    """Nodes that belong to no one segment: each segment that needs one gets a copy."""
    floating = set(weights)
    for node in graph.nodes:
        arithmetic = (
            node.op == "call_function"
            and ir.is_symbolic(node)
            and all(ir.is_symbolic(source) for source in node.all_input_nodes)
        )
        if arithmetic or node.op == "get_attr":
            floating.add(node)
    return floating


def _split(
    graph: fx.Graph,
    context: ir.Context,
    weights: dict[fx.Node, tuple[fx.Node, ...]],
    floating: set[fx.Node],
    regions: Mapping[int, Hashable],
) -> list[list[fx.Node]]:
    # A gradient belongs to its unit from the op that makes it, which may precede any read.
    makes: dict[fx.Node, Any] = {}
    for marker in ir.calls(graph, ir.reduce):
        producer = marker.all_input_nodes[0]
        while ir.is_view(producer):
            producer = producer.all_input_nodes[0]
        makes[producer] = marker.args[1]

    runs: list[list[fx.Node]] = [[]]
    run_of: dict[fx.Node, list[fx.Node]] = {}
    current: set[Hashable] = set()
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        if node in floating:
            if not any(user.op == "output" or user.target is ir.reduce for user in node.users):
                continue
        elif node.target is operator.getitem and node.args[0] in run_of:
            # A tuple cannot cross from one segment to another.
            run_of[node] = run_of[node.args[0]]
            run_of[node].append(node)
            continue
        markers = [m for source in (node, *node.all_input_nodes) for m in weights.get(source, ())]
        params: list[Any] = [marker.args[0] for marker in markers]
        if node in makes:
            params.append(makes[node])
        units: set[Hashable] = {regions[param] for param in params if param in regions}
        units.update(set(context.units_of(tuple(params))) - context.layout.packed_units)
        if not units <= current:
            if current:
                runs.append([])
            current = units
        run_of[node] = runs[-1]
        runs[-1].append(node)
    runs[-1].extend(n for n in graph.output_node().all_input_nodes if n.op == "get_attr")
    return runs


class _Extractor:
    """Copies runs of nodes into graph modules of their own."""

    def __init__(self, graph: fx.Graph, floating: set[fx.Node]) -> None:
        self.root = graph.owning_module or torch.nn.Module()
        self.floating = floating
        self.sizes: dict[Any, fx.Node] = {}
        self._note_sizes(graph.find_nodes(op="placeholder"))

    def extract(
        self, body: list[fx.Node]
    ) -> tuple[fx.GraphModule, list[fx.Node], tuple[int, ...], list[fx.Node]]:
        """Return the segment, its input nodes, the parameters it reads, and its output nodes."""
        nodes = self._with_floating(body)
        inside = set(nodes)
        inputs = dict.fromkeys(s for node in nodes for s in node.all_input_nodes if s not in inside)
        # Generated code needs each symbol itself, even if an input's size is a product of it.
        for node in (*inputs, *nodes):
            for symbol in _torch.symbols_in(node.meta.get("val")):
                size = self.sizes.get(symbol)
                if size is not None and size not in inside:
                    inputs[size] = None
        outputs = [node for node in body if self._leaves(node, inside)]
        self._note_sizes(outputs)

        segment = fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}

        def placeholder(node: fx.Node) -> fx.Node:
            copy = segment.placeholder(f"input_{len(segment.nodes)}")
            copy.meta["val"] = node.meta.get("val")
            return copy

        for node in inputs:
            copies[node] = placeholder(node)
        params: dict[Any, fx.Node] = {}
        for node in nodes:
            if node.target is ir.read:
                if node.args[0] not in params:
                    params[node.args[0]] = placeholder(node)
                copies[node] = params[node.args[0]]
        for node in nodes:
            if node not in copies:
                arguments, keywords = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
                # Fresh names make equal segments print equally, which is how they are matched.
                name = f"value_{len(segment.nodes)}"
                copies[node] = segment.create_node(node.op, node.target, arguments, keywords, name)
                copies[node].meta = dict(node.meta)
        segment.output(tuple(copies[node] for node in outputs))
        return fx.GraphModule(self.root, segment), list(inputs), tuple(params), outputs

    def _note_sizes(self, nodes: Iterable[fx.Node]) -> None:
        for node in nodes:
            if isinstance(value := node.meta.get("val"), torch.SymInt):
                self.sizes.setdefault(value.node.expr, node)

    def _with_floating(self, body: list[fx.Node]) -> list[fx.Node]:
        placed: dict[fx.Node, None] = {}

        def place(node: fx.Node) -> None:
            for source in node.all_input_nodes:
                if source in self.floating and source not in placed:
                    place(source)
            placed[node] = None

        for node in body:
            place(node)
        return list(placed)

    def _leaves(self, node: fx.Node, inside: set[fx.Node]) -> bool:
        if node in self.floating:
            return any(user.op == "output" or user.target is ir.reduce for user in node.users)
        # Later segments may need a size for their shapes without naming it.
        return ir.is_symbolic(node) or any(user not in inside for user in node.users)
