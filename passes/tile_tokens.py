"""Makes a segment run its per-token regions on one tile of the tokens at a time.

The pass works on the forward and the backward of a block that saves only its input. It changes
neither the segment's weights nor its results, so it changes no collective. Attention, dropout and
all ops that `token_ops` has no rule for run on whole tensors, between the regions.
"""

import functools
import hashlib
import math
import operator
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import CheckpointPolicy

from zerograph import _torch
from zerograph.passes import ir, token_ops
from zerograph.passes.chunk_loss import example
from zerograph.passes.cut_segments import cut_segments
from zerograph.passes.measure_costs import RECOMPUTED_SHARE, measure_costs
from zerograph.passes.tile_op import FEWEST_TOKENS, PROGRAMS, TILE, TILED, Program, Result
from zerograph.passes.token_ops import Axes, op_name, sizes_of
from zerograph.schedule.nodes import Compute, Kernel

BuildKernel = Callable[[fx.GraphModule], Kernel]

# The programs' names by their regions' signatures, which spare equal regions a trace.
_NAMES: dict[Hashable, str] = {}


def tile_tokens(
    graph: fx.Graph,
    context: ir.Context,
    params: Collection[int],
    fused: bool,
    build_kernel: BuildKernel | None,
) -> None:
    """Tile each segment of a cut graph that reads any of these parameters."""
    for compute in ir.calls(graph, Compute):
        weights, segment = ir.field(compute, "weights"), compute.meta["segment"]
        if set(weights).isdisjoint(params):
            continue
        _shrink_constants(segment.graph)
        regions = _Regions(
            segment.graph, segment.graph.find_nodes(op="placeholder")[-len(weights) :]
        )
        build = functools.partial(_program_of, regions, context, fused, build_kernel)
        if regions.tiled:
            compute.meta["segment"] = fx.GraphModule(segment, _rewritten(regions, build))


def _shrink_constants(graph: fx.Graph) -> None:
    """Make a scalar of each `full` that is only broadcast, such as the ones in SiLU's derivative.

    Inductor would fuse it away, but as a region's input it would take its whole size.
    """

    def layout(node: fx.Node) -> Any:
        value = example(node)
        is_tensor = isinstance(value, Tensor)
        return is_tensor and (sizes_of(value), token_ops.memory_order(value), value.dtype)

    for node in graph.find_nodes(op="call_function", target=ir.aten.full.default):
        if all(
            token_ops.is_pointwise(user)
            and any(s is not node and layout(s) == layout(node) for s in user.all_input_nodes)
            for user in node.users
        ):
            node.update_arg(0, [])
            node.meta = {**node.meta, "val": example(node).new_empty(())}


class _Regions:
    """A segment's regions. They run in stages, each after the other ops that it needs.

    Attributes:
        shape: The rows and the length, as the graph's products have them.
        inside: The ops that can run on a tile. Views among them are made again where needed.
        sums: Those of them that add up over the tokens.
        tiled: For each stage that gains from tiles, its ops and its results.
    """

    def __init__(self, graph: fx.Graph, weights: Sequence[fx.Node]) -> None:
        self.graph = graph
        self.axes: dict[fx.Node, Axes] = {}
        self.inside: set[fx.Node] = set()
        self.sums: set[fx.Node] = set()
        self.stages: dict[fx.Node, int] = {}
        self.tiled: dict[int, tuple[list[fx.Node], list[fx.Node]]] = {}
        self.shape = _token_shape(graph, set(weights))
        if self.shape:
            self._follow_tokens(set(weights))
            self._assign_stages()
            self._collect()

    def _follow_tokens(self, tokenless: set[fx.Node]) -> None:
        for node in self.graph.nodes:
            sources = [source for source in node.all_input_nodes if not ir.is_symbolic(source)]
            known = {source: self.axes[source] for source in sources if source in self.axes}
            if node.op == "output" or node in tokenless or ir.is_symbolic(node):
                continue
            if known and _is_sum(node, known):
                self.sums.add(node)
            if node in self.sums or (sources and tokenless.issuperset(sources)):
                tokenless.add(node)
            elif known and (axes := self._axes_on_a_tile(node, known)):
                self.axes[node] = axes
                self.inside.add(node)
            elif isinstance(value := example(node), Tensor) and value.dim() > 1:
                # The rules prove that a dimension can be sliced, whatever it stands for.
                if sizes_of(value)[:2] == self.shape and value.dim() > 2:
                    self.axes[node] = Axes.leading(value)
                elif sizes_of(value)[0] == math.prod(self.shape):
                    self.axes[node] = Axes(-value.dim(), -value.dim())
                if node in self.axes and not token_ops.has_fixed_width(value, self.axes[node]):
                    del self.axes[node]
        self.inside |= self.sums

    def _axes_on_a_tile(self, node: fx.Node, known: token_ops.Known) -> Axes | None:
        axes = token_ops.axes_of(node, known, self.shape)
        if axes is None or axes.order:
            return None
        if token_ops.is_resize(node):
            return axes if token_ops.has_fixed_width(example(node), axes) else None
        others = [example(source) for source in node.all_input_nodes if source not in known]
        if _torch.symbols_in(others) or not all(isinstance(other, Tensor) for other in others):
            return None
        is_pointwise = token_ops.is_pointwise(node)
        return None if is_pointwise and any(token_ops.varies(o, axes) for o in others) else axes

    def _base(self, node: fx.Node) -> fx.Node:
        """Return the node whose memory a view among the ops inside has."""
        while node in self.inside and ir.is_view(
            node.all_input_nodes[0] if token_ops.is_item(node) else node
        ):
            node = node.all_input_nodes[0]
        return node

    def _assign_stages(self) -> None:
        """Run whole ops as early as they can, and a region's ops just before they are needed."""
        nodes, stages, ordered = [n for n in self.graph.nodes if self._base(n) is n], self.stages, 0
        sources = {node: [*map(self._base, node.all_input_nodes)] for node in nodes}
        latest: dict[fx.Node, float] = dict.fromkeys(nodes, math.inf)

        def earliest(node: fx.Node) -> int:
            waits = node not in self.inside
            return max((stages[s] + (waits and s in self.inside) for s in sources[node]), default=0)

        for node in nodes:
            stages[node] = earliest(node)
            # Random ops and collectives keep their order.
            if node.op == "call_function" and not token_ops.is_repeatable(node):
                stages[node] = ordered = max(ordered, stages[node])
        for node in reversed(nodes[:-1]):
            due = latest[node] if node in self.inside else stages[node] - 1
            for source in sources[node]:
                if source not in self.sums:
                    latest[source] = min(latest[source], due)
        for node in filter(self.inside.__contains__, nodes):
            is_free = latest[node] == math.inf or token_ops.is_item(node)
            stages[node] = earliest(node) if is_free else int(latest[node])
        for node in nodes:
            stages[node] = max(stages[node], earliest(node))

    def _collect(self) -> None:
        """Find each stage's ops. A wide value of an earlier stage is computed again, not kept."""
        inputs = [node for node in self.graph.find_nodes(op="placeholder") if node in self.axes]
        narrow = 2 * max(map(self._width, inputs), default=0)
        whole = [n for n in self.graph.nodes if n not in self.inside and not ir.is_symbolic(n)]
        wanted = {self._base(source) for node in whole for source in node.all_input_nodes}
        for stage in range(max(self.stages.values()), -1, -1):
            results = [
                n for n in self.stages if n in wanted & self.inside and self.stages[n] == stage
            ]
            ops, pending = set(results), list(results)
            while pending:
                for source in set(pending.pop().all_input_nodes) - ops:
                    is_own = self.stages.get(source, stage) == stage
                    if source in self.inside and (is_own or self._width(source) > narrow):
                        ops.add(source)
                        pending.append(source)
                    else:
                        wanted.add(source)
            if any(op_name(node) in token_ops.PRODUCTS for node in ops):
                self.tiled[stage] = [node for node in self.graph.nodes if node in ops], results

    def _width(self, node: fx.Node) -> float:
        value = example(node)
        return token_ops.width_of(value, self.axes[node]) if isinstance(value, Tensor) else math.inf


def _token_shape(graph: fx.Graph, weights: set[fx.Node]) -> list[Any]:
    """Return the rows and the length of the first product with a weight, or nothing."""
    for node in graph.nodes:
        sources = [source for source in node.all_input_nodes if not ir.is_symbolic(source)]
        if sources and weights.issuperset(sources):
            weights.add(node)
        elif op_name(node) in token_ops.PRODUCTS and not weights.isdisjoint(sources):
            first = next(example(source) for source in sources if source not in weights)
            tokens = math.prod(sizes_of(first)[:-1])
            values = (example(each) for each in graph.nodes if each not in weights)
            shapes = (sizes_of(v)[:2] for v in values if isinstance(v, Tensor) and v.dim() == 3)
            return next((shape for shape in shapes if math.prod(shape) == tokens), [1, tokens])
    return []


def _is_sum(node: fx.Node, known: token_ops.Known) -> bool:
    """Whether the node adds up all tokens, as the gradient of a weight or a bias does."""
    axes = [known.get(argument) for argument in node.args if isinstance(argument, fx.Node)]
    if node.target is ir.aten.mm.default and axes[0]:
        return axes == [Axes(-1, -1, axes[0].factor), Axes(-2, -2, axes[0].factor)]
    if node.target is not ir.aten.sum.dim_IntList or _torch.symbols_in(example(node)):
        return False
    rank, dims = example(node.args[0]).dim(), token_ops.argument(node, 1, "dim") or ()
    # One row needs no sum.
    summed = {dim % rank - rank for dim in dims}
    sizes = sizes_of(example(node.args[0]))
    return all(dim in summed or sizes[dim] == 1 for dim in known[node.args[0]][:2])


def _rewritten(regions: _Regions, build: Callable[..., tuple[Any, ...]]) -> fx.Graph:
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    symbols: dict[Any, Any] = {}

    def size_node(size: Any) -> Any:
        """Compute a size from the inputs, so that no tensor has to be whole for its shape."""
        if size in symbols or not getattr(size, "free_symbols", None):
            return symbols.get(size) or int(size)
        if not (size.is_Add or size.is_Mul):
            return None
        terms = [*map(size_node, size.args)]
        combine = functools.partial(_combined, graph, operator.add if size.is_Add else operator.mul)
        return None if None in terms else symbols.setdefault(size, functools.reduce(combine, terms))

    def copy(node: fx.Node) -> fx.Node:
        if node not in copies:
            size = example(node).node.expr if isinstance(example(node), torch.SymInt) else None
            is_derived = size is not None and node.op != "placeholder"
            found = size_node(size) if is_derived else None
            copies[node] = found if isinstance(found, fx.Node) else graph.node_copy(node, copy)
            symbols.setdefault(size, copies[node])
        return copies[node]

    for stage in range(max(regions.stages.values()) + 1):
        for node, own in regions.stages.items():
            # A constant is made when it is first needed.
            is_due = own == stage and node.target is not ir.aten.full.default
            if is_due and node not in regions.inside and node.op != "output":
                copy(node)
        if stage in regions.tiled and None not in (sizes := [*map(size_node, regions.shape)]):
            ops, results = regions.tiled[stage]
            name, sliced, shared = build(ops, results)
            arguments = [*map(copy, sliced)], [*map(copy, shared)], *sizes, name
            call = graph.call_function(TILED, arguments)
            call.meta = {"val": [*map(example, results)], **_recomputation_in(ops)}
            for position, result in enumerate(results):
                copies[result] = graph.call_function(operator.getitem, (call, position))
                copies[result].meta["val"] = example(result)
    copy(regions.graph.output_node())
    return graph


def _combined(graph: fx.Graph, combine: Any, *sizes: Any) -> fx.Node:
    node = graph.call_function(combine, sizes)
    node.meta["val"] = combine(*map(example, sizes))
    return node


def _recomputation_in(ops: Sequence[fx.Node]) -> dict[str, Any]:
    """Tell the cost model which share of a region's products repeat the forward's."""
    policy, flops = CheckpointPolicy.PREFER_RECOMPUTE, [0, 0]
    for node in (node for node in ops if op_name(node) in token_ops.PRODUCTS):
        left = example(node.args[node.target is ir.aten.addmm.default])
        elements = _torch.size_formula(left.numel() * example(node).shape[-1], {})
        flops[node.meta.get("recompute") is policy] += elements
    return {"recompute": policy, RECOMPUTED_SHARE: sympy.Rational(flops[1], sum(flops))}


def _program_of(
    regions: _Regions,
    context: ir.Context,
    fused: bool,
    build_kernel: BuildKernel | None,
    ops: Sequence[fx.Node],
    results: Sequence[fx.Node],
) -> tuple[str, list[fx.Node], list[fx.Node]]:
    """Trace a region for one tile, and return its name with its sliced and its shared inputs."""
    sources = (s for node in ops for s in node.all_input_nodes if not ir.is_symbolic(s))
    inputs, axes = [s for s in dict.fromkeys(sources) if s not in ops], regions.axes
    sliced, shared = [s for s in inputs if s in axes], [s for s in inputs if s not in axes]

    described = [_described(node, axes.get(node)) for node in results]
    key = _signature(regions, ops, results, sliced, shared), repr(described), fused
    if (name := _NAMES.get(key, "")) in PROGRAMS and (PROGRAMS[name].kernel or not build_kernel):
        return name, sliced, shared

    def run(_: Any, *tensors: Tensor) -> list[Tensor]:
        values: dict[Any, Any] = dict(zip((*sliced, *shared), tensors, strict=True))
        values |= {node: token_ops.with_axes(values[node], axes[node], 1) for node in sliced}
        for node in ops:
            if token_ops.is_resize(node):
                method, sizes = token_ops.resized(node, axes[node], 1)
                values[node] = getattr(values[node.args[0]], method)(sizes)
                continue
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            if node not in regions.sums:
                values[node] = token_ops.call(node, args, kwargs)
            elif node.target is ir.aten.mm.default:
                values[node] = args
            else:
                wide = torch.promote_types(example(node).dtype, torch.float32)
                values[node] = token_ops.call(node, args, {**kwargs, "dtype": wide})
        by_token = {n: token_ops.by_position(values[n], axes[n]) for n in results if n in axes}
        return _torch.tree_leaves([by_token.get(node, values[node]) for node in results])

    mode, device = _torch.fake_mode(), example(sliced[0]).device
    count = _torch.symbolic_size(mode, "tile", 2 * FEWEST_TOKENS + 1)
    with (
        _torch.compiling_later(mode),
        mode,
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
    ):
        fakes = [_tile_of(example(node), axes[node], count) for node in sliced]
        for value in map(example, shared):
            options = {"dtype": value.dtype, "device": value.device}
            fakes.append(torch.empty_strided(value.shape, value.stride(), **options))
        module = make_fx(run)(count, *fakes)
        module = fx.GraphModule(module, ir.copy_of(module.graph))
        module.graph.eliminate_dead_code()
        module.recompile()
    layouts = [(fake.shape[1:], fake.stride(), fake.dtype, fake.device) for fake in fakes]
    sliced_axes = [axes[node] for node in sliced]
    name = _NAMES[key] = hashlib.sha256(
        str((module.code, layouts, sliced_axes, described, fused)).encode()
    ).hexdigest()
    if name not in PROGRAMS:
        cut = cut_segments(ir.copy_of(module.graph), context)
        measure_costs(
            cut, len(module.graph.output_node().all_input_nodes), fused, {count.node.expr: TILE}
        )
        PROGRAMS[name] = Program(sliced_axes, described, ir.calls(cut, Compute)[0].meta["cost"])
    if build_kernel is not None and PROGRAMS[name].kernel is None:
        with _torch.compiling_later(mode):
            PROGRAMS[name].kernel = build_kernel(module)
    return name, sliced, shared


def _signature(
    regions: _Regions,
    ops: Sequence[fx.Node],
    results: Sequence[fx.Node],
    sliced: Sequence[fx.Node],
    shared: Sequence[fx.Node],
) -> Hashable:
    """Return all that the trace of a region depends on, which is equal in equal blocks."""
    number, axes = {node: at for at, node in enumerate((*sliced, *shared, *ops))}, regions.axes

    def of_input(node: fx.Node) -> Any:
        value = example(node)
        layout = _described(node, axes[node]) if node in axes else (value.shape, value.stride())
        return layout, value.dtype, value.device

    def of_op(node: fx.Node) -> Any:
        arguments = fx.map_arg(
            (node.args, node.kwargs), lambda source: {"node": number.get(source)}
        )
        sizes = token_ops.resized(node, axes[node], 1) if token_ops.is_resize(node) else None
        return arguments, sizes, node in regions.sums and example(node).dtype

    parts = [*map(of_input, (*sliced, *shared))], [*map(of_op, ops)], [*map(number.get, results)]
    return tuple(node.target for node in ops), repr(parts)


def _tile_of(value: Tensor, axes: Axes, count: Any) -> Tensor:
    others = [int(value.shape[dim]) for dim in range(-value.dim(), 0) if dim not in axes[:2]]
    shape = [count, *[axes.factor] * axes.is_flat, *others]
    return torch.empty(shape, dtype=value.dtype, device=value.device)


def _described(node: fx.Node, axes: Axes | None) -> Result:
    value, tokens = example(node), axes[:2] if axes else ()
    shape = (0 if dim in tokens else int(value.shape[dim]) for dim in range(-value.dim(), 0))
    is_product = axes is None and node.target is ir.aten.mm.default
    return Result(tuple(shape), token_ops.memory_order(value), value.dtype, axes, is_product)
