"""Reads each segment's FLOPs and memory off its fake tensors, for the cost model."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import CheckpointPolicy
from torch.utils.flop_counter import flop_registry

from zerograph import _torch
from zerograph.kernels.mm_accumulate import PRODUCT
from zerograph.passes import ir
from zerograph.schedule.nodes import Compute, Cost, Formula

aten = torch.ops.aten
ShapeOf = Callable[[Tensor], list[Formula]]

# Inductor computes these ops inside the loop of whatever reads them.
_INLINED = ("convert_element_type", "clone", "full", "iota", "scalar_tensor", "constant_pad_nd")
_DROPOUTS = ("native_dropout", "native_dropout_backward")
# These ops read their inputs one element at a time, so the inputs need not be stored.
_LOOPS = ("sum", "mean", "amax", "amin", "max", "var_mean", "any", "cat", "gather", "slice_scatter")
# Where the factors begin among a product's tensors. torch's formulas for these ops assert that the
# inner sizes are equal, which two symbolic sizes may be in value only.
_LEFT_FACTOR = {aten.mm: 0, aten.bmm: 0, aten._scaled_mm: 0, aten.addmm: 1, aten.baddbmm: 1}
# How often each collective sends all but this rank's share of its tensor.
_PASSES_AROUND = {
    "all_reduce": 2,
    **dict.fromkeys(("all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single"), 1),
}

# The key in `meta` for an op of which only a share of the FLOPs repeats the forward.
RECOMPUTED_SHARE = "zerograph_recomputed_share"
# For our own ops: the FLOPs and the temporary bytes of a node, given the formulas of a shape.
OP_COSTS: dict[Any, Callable[[fx.Node, ShapeOf], tuple[Any, Any]]] = {}
# The bytes that such a node sends.
OP_SENDS: dict[Any, Callable[[fx.Node, ShapeOf], Formula]] = {}
# And its `expert_bytes` and `expert_products`.
OP_EXPERT_WORK: dict[Any, Callable[[fx.Node, ShapeOf], tuple[Any, Any]]] = {}


def measure_costs(
    graph: fx.Graph, outputs: int | None, fused: bool, names: Mapping[Any, Any] | None = None
) -> None:
    """Give each `Compute` of a cut graph a cost, which is worked out when it is first read.

    Args:
        graph: The cut graph.
        outputs: How many of a forward's results are outputs; the others are saved for backward.
            `None` for a backward.
        fused: Whether Inductor compiles the segments.
        names: What to call the symbols in sizes. Others count as their example values.
    """
    costs = functools.cache(lambda: _Meter(graph, outputs, fused, names or {}).costs())
    for position, compute in enumerate(ir.calls(graph, Compute)):
        compute.meta["cost"] = lambda position=position: costs()[position]
        # A process group may be gone by the time that the costs are read.
        for node in filter(_sends, compute.meta["segment"].graph.nodes):
            node.meta["ranks"] = _torch.size_of_group(node.args[-1])


def flops_of(node: fx.Node, names: Mapping[Any, Any]) -> Formula:
    """Count the FLOPs of a matrix product, a convolution or attention. Other ops have none."""
    return _flops(node, functools.partial(_shape, names))


def _shape(names: Mapping[Any, Any], tensor: Tensor) -> list[Formula]:
    return [_torch.size_formula(size, names) for size in tensor.shape]


def _flops(node: fx.Node, shape_of: ShapeOf) -> Formula:
    if node.target in OP_COSTS:
        return OP_COSTS[node.target](node, shape_of)[0]
    op, arguments = ir.operator_call(node)
    values = ir.values_of(arguments)
    tensors = [value for value in values.values() if isinstance(value, Tensor)]
    if ir.is_attention(node):
        return _attention_flops(op.name(), tensors, shape_of)
    packet: Any = getattr(op, "overloadpacket", None)
    if node.target is PRODUCT or packet in _LEFT_FACTOR or _is_grouped(op):
        left, right = map(shape_of, tensors[_LEFT_FACTOR.get(packet, 0) :][:2])
        # The backward of a grouped product runs two products.
        return (4 if "backward" in op.name() else 2) * math.prod(left) * right[-1]
    if packet not in flop_registry:
        return 0
    given = list(values.values()), node.meta.get("val")
    args, out = _torch.tree_map_only(Tensor, shape_of, given)
    try:
        return flop_registry[packet](*args, out_val=out)
    except Exception:
        # A library's formula may compare sizes, or need tensors. That must not stop training.
        return 0


def _attention_flops(name: str, tensors: list[Tensor], shape_of: ShapeOf) -> Formula:
    """Count a fused kernel's FLOPs. Ragged rows count as if all had the mean length."""
    is_backward = "backward" in name or "bwd" in name
    # A backward takes the output's gradient first, except that of `flex_attention`.
    query, key = map(shape_of, tensors[is_backward and "flex" not in name :][:2])
    keys = key[-2] if "scaled_dot_product" in name or "flex" in name else key[-3]
    if len(key) == 3 and "flash" in name:
        bounds = (shape_of(t)[0] for t in tensors if t.dtype == torch.int32 and t.dim() == 1)
        keys //= next(bounds, 2) - 1
    return (10 if is_backward else 4) * math.prod(query) * keys


def _expert_work(node: fx.Node, shape_of: ShapeOf) -> tuple[Formula, Formula]:
    """Return the bytes that a grouped product moves in memory, and its number of single products.

    It passes over the matrices of all experts, however few tokens each has. The tokens' rows count
    twice, since the ops that sort, activate and unsort them pass over them too.
    """
    if node.target in OP_EXPERT_WORK:
        return OP_EXPERT_WORK[node.target](node, shape_of)
    op, arguments = ir.operator_call(node)
    if not _is_grouped(op):
        return 0, 0
    values = _torch.tree_leaves((ir.values_of(arguments), node.meta["val"]))
    tensors = [value for value in values if isinstance(value, Tensor) and value.dim() > 1]
    nbytes = sum((1 + (t.dim() == 2)) * math.prod(shape_of(t)) * t.dtype.itemsize for t in tensors)
    experts = next((shape_of(tensor)[0] for tensor in tensors if tensor.dim() == 3), 1)
    return nbytes, experts * (2 if "backward" in op.name() else 1)


def _is_grouped(op: Any) -> bool:
    return op is not None and "grouped_mm" in op.name()


def _storages(*nodes: Any) -> set[int]:
    return {s for n in nodes if isinstance(n, fx.Node) for s in ir.storages(n.meta.get("val"))}


class _Meter:
    def __init__(
        self, graph: fx.Graph, outputs: int | None, fused: bool, names: Mapping[Any, Any]
    ) -> None:
        self.graph, self.outputs, self.fused, self.names = graph, outputs, fused, names
        self.shape = functools.partial(_shape, names)
        self.sizes: dict[int, Formula] = {}

    def costs(self) -> list[Cost]:
        """List the segments' costs. A forward grows by what it saves, which its backward frees."""
        graph = self.graph
        computes = ir.calls(graph, Compute)
        read = {node for compute in computes for node in compute.all_input_nodes}
        inputs = [node for node in graph.find_nodes(op="placeholder") if node in read]
        results: Any = graph.output_node().args[0]
        self.note_sizes(graph)
        gradients = _storages(*(marker.args[0] for marker in ir.calls(graph, ir.reduce)))
        if self.outputs is None:
            saved: set[int] = set()
            live = _storages(*inputs)
            arriving = live - _storages(*(n for n in inputs if not ir.is_tangent(n)))
        else:
            saved = _storages(*results[self.outputs :])
            live = arriving = saved & _storages(*inputs)
        last_use = {s: compute for compute in computes for s in _storages(*compute.args)}
        returned = _storages(*results)

        costs = []
        for compute in computes:
            dying = {s for s in live if last_use.get(s, compute) is compute} - returned
            flops, peaks = self.walk(compute, dying)
            made = _storages(*compute.users) - _storages(*compute.args)
            # The step counts finished gradients by itself, and the rest of their terms here.
            made -= gradients
            live = (live | made) - dying
            if compute is computes[-1]:
                dying |= live - saved
            start = self.total(arriving) if compute is computes[0] else 0
            growth = start + self.total(made) - self.total(dying)
            peaks = {start + peak for peak in peaks}
            nodes = compute.meta["segment"].graph.nodes
            sent, again = sum(map(self.sent, nodes)), self.recomputed(compute)
            experts = map(
                sum, zip(*(_expert_work(node, self.shape) for node in nodes), strict=True)
            )
            costs.append(Cost(flops, tuple(peaks), growth, again, start, sent, *experts))
        return costs

    def recomputed(self, compute: fx.Node) -> Formula | None:
        """The FLOPs of a backward's ops that were tagged for recomputation, if it has any."""
        nodes = compute.meta["segment"].graph.nodes if self.outputs is None else ()
        again = [node for node in nodes if _is_repeated(node) and not ir.is_view(node)]
        shares = (_flops(node, self.shape) * node.meta.get(RECOMPUTED_SHARE, 1) for node in again)
        return sum(shares) if again else None

    def walk(self, compute: fx.Node, dying: set[int]) -> tuple[Formula, set[Formula]]:
        """A segment's FLOPs, and its memory wherever that is about to fall."""
        segment = compute.meta["segment"].graph
        self.note_sizes(segment)
        nodes = [node for node in segment.nodes if node.op == "call_function"]
        inlined = self.inlined(segment) if self.fused else set()
        reads: dict[fx.Node, set[int]] = {}
        last_use: dict[int, fx.Node] = {}
        for node in nodes:
            reads[node] = _storages(*node.all_input_nodes)
            for source in node.all_input_nodes:
                if not inlined.isdisjoint(_storages(source)):
                    reads[node] |= reads[source]
            last_use |= dict.fromkeys(reads[node] | _storages(node), node)

        seen = _storages(*segment.find_nodes(op="placeholder"), *segment.find_nodes(op="get_attr"))
        # Generated code drops each input at its last use, and Python only on returning.
        lasting = (seen - dying if self.fused else seen) | _storages(*compute.users)
        seen, lasting = seen | inlined, lasting | inlined
        level, peaks, rising = 0, set(), False
        for node in nodes:
            new = _storages(node) - seen
            seen |= new
            freed = {s for s in reads[node] | _storages(node) if last_use[s] is node} - lasting
            if self.fused and new and _is_inlinable(node):
                # The result overwrites an input of its size that has no other use.
                spare = [s for s in freed - new if self.sizes[s] == self.total(new)]
                if spare:
                    freed, new = freed - {spare[0]}, set()
            level, rising = level + self.total(new), rising or bool(new)
            if node.target in OP_COSTS:
                peaks.add(level + OP_COSTS[node.target](node, self.shape)[1])
            elif ir.op_name(node) in _DROPOUTS and not _first_value(node).is_cuda:
                # The CPU's kernel makes a floating copy of the mask.
                peaks.add(level + self.total(ir.storages(_first_value(node))))
            if freed:
                if rising:
                    peaks.add(level)
                level, rising = level - self.total(freed), False
        return sum(_flops(node, self.shape) for node in nodes), peaks | {level}

    def inlined(self, segment: fx.Graph) -> set[int]:
        """The storages that fusion never allocates."""
        candidates: set[int] = set()
        stored: set[int] = set()
        for node in segment.nodes:
            if node.op == "call_function" and ir.is_view(node):
                continue
            if _is_inlinable(node):
                candidates |= _storages(node)
            elif ir.op_name(node) not in _LOOPS:
                stored |= _storages(*node.all_input_nodes)
        return candidates - stored

    def sent(self, node: fx.Node) -> Formula:
        """The bytes that a collective sends in a ring, or to ranks that all get equal shares."""
        if node.target in OP_SENDS:
            return OP_SENDS[node.target](node, self.shape)
        if (ranks := node.meta.get("ranks")) is None:
            return 0
        whole = node if ir.op_name(node) == "all_gather_into_tensor" else node.all_input_nodes[0]
        nbytes = math.prod(self.shape(value := _first_value(whole))) * value.dtype.itemsize
        return nbytes * (_PASSES_AROUND[ir.op_name(node)] * (ranks - 1)) // ranks

    def note_sizes(self, graph: fx.Graph) -> None:
        for node in graph.nodes:
            for leaf in _torch.tree_leaves(node.meta.get("val")):
                for storage in ir.storages(leaf) - self.sizes.keys():
                    nbytes = leaf.untyped_storage().nbytes()
                    self.sizes[storage] = _torch.size_formula(nbytes, self.names)

    def total(self, storages: set[int]) -> Formula:
        return sum(self.sizes[storage] for storage in storages)


def _is_repeated(node: fx.Node) -> bool:
    """The partitioner drops the tag of an op that may draw random numbers, as attention may."""
    is_tagged = node.meta.get("recompute") is CheckpointPolicy.PREFER_RECOMPUTE
    return node.op == "call_function" and (is_tagged or "run_with_rng_state" in str(node.target))


def _sends(node: fx.Node) -> bool:
    return ir.is_collective(node) and ir.op_name(node) in _PASSES_AROUND


def _first_value(node: fx.Node) -> Tensor:
    return _torch.tree_leaves(node.meta["val"])[0]  # type: ignore[no-any-return]


def _is_inlinable(node: fx.Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) or ir.op_name(node) in _INLINED
