"""Counts the model's FLOPs in a captured graph, at the sizes of each call."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import fx

from zerograph.passes import ir
from zerograph.passes.markers import READ
from zerograph.passes.measure_costs import flops_of
from zerograph.schedule.nodes import Formula


class GraphFlops:
    """The FLOPs of a forward or a backward, without those that repeat the forward.

    Args:
        graph: A partitioned graph, whose markers still take handles.
        dead: The names of a backward's tangents that are `None`, or `None` for a forward.
    """

    def __init__(self, graph: fx.Graph, dead: frozenset[str] | None) -> None:
        inputs = graph.find_nodes(op="placeholder")
        sizes = {at: node.meta.get("val") for at, node in enumerate(inputs)}
        exprs = {at: s.node.expr for at, s in sizes.items() if isinstance(s, torch.SymInt)}
        self._positions = {expr: at for at, expr in exprs.items() if expr.is_Symbol}
        names = {symbol: symbol for symbol in self._positions}
        counted: Any = graph.nodes
        if dead is not None:
            # What depends on no gradient is a recomputation.
            tangents = (node for node in inputs if ir.is_tangent(node) and node.name not in dead)
            counted = ir.descendants(graph, tangents)
        # By the position of the handle whose weight they use, if they use one.
        self._formulas: dict[int | None, Formula] = defaultdict(int)
        for node in counted:
            if node.op == "call_function" and (flops := flops_of(node, names)) != 0:
                if dead is not None and ir.is_attention(node):
                    # One of the five products of a fused backward computes the scores again.
                    flops = flops * sympy.Rational(4, 5)
                handle = next(filter(None, map(_handle_behind, node.all_input_nodes)), None)
                self._formulas[None if handle is None else inputs.index(handle)] += flops
        self._total = sympy.sympify(sum(self._formulas.values()))
        self._total_at = functools.lru_cache(256)(functools.partial(self._value, self._total))

    def total(self, inputs: Sequence[Any]) -> float:
        """Return the FLOPs of a call with these inputs."""
        return self._total_at(self._sizes(inputs) if self._positions else ())

    def by_handle(self, inputs: Sequence[Any]) -> dict[int | None, float]:
        """Split a forward's FLOPs by the inputs that are their weights' handles."""
        sizes = self._sizes(inputs)
        return {at: self._value(sympy.sympify(f), sizes) for at, f in self._formulas.items()}

    def _sizes(self, inputs: Sequence[Any]) -> tuple[int, ...]:
        return tuple([inputs[at] for at in self._positions.values()])

    def _value(self, formula: Any, sizes: tuple[int, ...]) -> float:
        values = zip(self._positions, map(sympy.Integer, sizes), strict=True)
        return float(formula.xreplace(dict(values)))


def _handle_behind(node: fx.Node) -> fx.Node | None:
    """Return the handle of the weight of which this node is a view or a cast."""
    while node.target is not READ:
        tensors = [source for source in node.all_input_nodes if not ir.is_symbolic(source)]
        if len(tensors) != 1 or not ir.is_cheap(node):
            return None
        node = tensors[0]
    return node.all_input_nodes[0]
