"""Compiles a Dynamo graph into a forward and a backward, once for each plan that needs it."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from zerograph import _torch
from zerograph.capture.lowering import KernelCache
from zerograph.config import Backend
from zerograph.memory.block_costs import GraphCosts, own_inputs
from zerograph.memory.choose import Option
from zerograph.memory.history import NOTHING
from zerograph.passes import ir
from zerograph.passes.chunk_loss import chunk_loss, example
from zerograph.passes.compact_tokens import TokenList, compact_tokens
from zerograph.passes.count_flops import GraphFlops
from zerograph.passes.markers import READ, bind, handle_positions, reads_any
from zerograph.passes.partition import optimize, partition
from zerograph.passes.recompute import tag_forward
from zerograph.passes.token_flow import TokenFlow
from zerograph.planning.planner import Planner, SegmentedGraph
from zerograph.runtime.compile_log import CompileLog
from zerograph.runtime.handles import param_id_of
from zerograph.schedule.nodes import Direction, Kernel, Segments
from zerograph.schedule.plan import Level
from zerograph.state import ZeroState, resolve_param_ids, zero_states
from zerograph.tokens.stacks import BlockGraph

_LARGEST_INDEX = 2**31 - 1
Graphs = tuple[fx.GraphModule, fx.GraphModule]
Trace = Callable[..., Callable[..., Any]]


class _CompiledGraph:
    """The forward or the backward of a captured graph."""

    def __init__(self, module: fx.GraphModule, backend: Backend, outputs: int | None) -> None:
        """A forward has `outputs`, and saves the rest of its results."""
        self.module = module
        self.direction: Direction = "backward" if outputs is None else "forward"
        self._outputs = outputs
        self.positions = handle_positions(module.graph)
        self._dead: frozenset[str] = frozenset()
        self._option = NOTHING
        self._kernels = KernelCache(backend)
        self._without_parameters: dict[frozenset[str], Kernel] = {}
        self.reads_any = functools.cache(functools.partial(reads_any, module))
        self._flops = functools.cache(functools.partial(GraphFlops, module.graph))

    def prepare(self, dead: frozenset[str] = frozenset(), *, option: Option) -> None:
        """Say for the next call which tangents are `None`, and whether it tiles or offloads."""
        self._dead, self._option = dead, option

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        dead, self._dead = self._dead, frozenset()
        if not self.positions:
            for zero_state in zero_states():
                if zero_state.in_forward or zero_state.in_backward:
                    self._count_flops(zero_state, (), dead, inputs)
            return self.plain_kernel(dead)(inputs)
        zero_state, params = resolve_param_ids(
            param_id_of(inputs[position]) for position in self.positions
        )
        if self.direction == "backward":
            zero_state.runtime.enter_backward()
        self._count_flops(zero_state, params, dead, inputs)
        return zero_state.runtime.run_graph(self.segments(zero_state, params, dead), inputs)

    def _count_flops(
        self, zero_state: ZeroState, params: Sequence[int], dead: frozenset[str], inputs: list[Any]
    ) -> None:
        if (is_backward := self.direction == "backward") or zero_state.context.is_training:
            flops = self._flops(dead if is_backward else None)
            zero_state.monitor.count_graph(flops, inputs, params)

    def segments(
        self, zero_state: ZeroState, params: tuple[int, ...], dead: frozenset[str]
    ) -> Segments:
        is_backward = self.direction == "backward"
        accumulates = is_backward and zero_state.planner.may_postpone(zero_state.runtime.coalescing)
        tiled = params if self._option.level is Level.TILES else ()

        def cut() -> SegmentedGraph:
            if is_backward:
                zero_state.compile_log.backward(zero_state.layout.specs[params[0]].name)
            graph = bind(self.module, dict(zip(self.positions, params, strict=True)), dead)
            options = self._kernels, accumulates, None, tiled
            with _torch.compiling():
                segments = zero_state.planner.cut(graph, self.direction, *options)
            zero_state.planner.measure(segments, self._outputs)
            return segments

        recomputed = self.direction == "forward" and zero_state.context.recomputes_region
        offloads = self._option.offloads or zero_state.config.offload_activations
        key = self, dead, accumulates, bool(tiled)
        return zero_state.segments.get(key, params, recomputed, offloads, cut)

    def plain_kernel(self, dead: frozenset[str]) -> Kernel:
        if dead not in self._without_parameters:
            graph = bind(self.module, {}, dead)
            with _torch.compiling():
                self._without_parameters[dead] = self._kernels(fx.GraphModule(self.module, graph))
        return self._without_parameters[dead]


def tracer(module: fx.GraphModule, inputs: Sequence[Any], backend: Backend, *, lazy: bool) -> Trace:
    """Put a Dynamo graph's loss into chunks, and return the function that traces the result."""
    chunk_loss(module, lazy=lazy)
    return functools.partial(_torch.aot_compile, module, inputs, decompose=backend == "inductor")


class Variant:
    """A Dynamo graph, compiled for one level of recomputation, and with lazy logits or without.

    Args:
        trace: Takes the callbacks of `aot_compile`. It is a `tracer`, or another's `compile_again`.

    Attributes:
        outputs: How many of the forward's results are not saved tensors.
        read_by_backward: The positions of the handles whose weights the backward reads.
        partition_at: Partitions the same joint graph for another level, if it was kept.
        compile_again: Compiles that joint graph without a second trace, if torch allows it.
    """

    def __init__(
        self,
        trace: Trace,
        param_ids: Mapping[int, int],
        backend: Backend,
        level: Level = Level.EVERYTHING,
        keeps_joint: bool = False,
    ) -> None:
        self.backward: _CompiledGraph | None = None
        self.compile_again: Trace | None = None
        # A graph that needs no backward is not partitioned, and saves nothing.
        self.outputs = sys.maxsize
        self.read_by_backward: list[int] = []
        self._tangents: dict[str, int] | None = None

        def split(joint: fx.GraphModule, *args: Any, **options: Any) -> Graphs:
            def partition_at(level: Level, joint: fx.GraphModule = joint) -> Graphs:
                tag_forward(joint.graph, level)
                return partition(backend, joint, *args, **options)

            if keeps_joint:
                kept = _copy_of(joint)
                self.partition_at = lambda level: partition_at(level, _copy_of(kept))
                if (again := _torch.aot_recompiler()) is not None:
                    self.compile_again = lambda **callbacks: again(_copy_of(kept), **callbacks)
            forward, backward = partition_at(level)
            self.backward = _CompiledGraph(backward, backend, outputs=None)
            self.outputs = options["num_fwd_outputs"]
            read = {node.all_input_nodes[0].name for node in ir.calls(backward.graph, READ)}
            placeholders = forward.graph.find_nodes(op="placeholder")
            self.read_by_backward = [
                _torch.input_position(n) for n in placeholders if n.name in read
            ]
            return forward, backward

        def compile_forward(forward: fx.GraphModule, _: Any) -> Any:
            compiled = self.forward = _CompiledGraph(forward, backend, self.outputs)
            # Kernels are built now, while Dynamo can still take the guards that they add.
            if compiled.positions:
                placeholders = forward.graph.find_nodes(op="placeholder")
                positions = (_torch.input_position(placeholders[p]) for p in compiled.positions)
                compiled.segments(*resolve_param_ids(param_ids[p] for p in positions), frozenset())
            else:
                compiled.plain_kernel(frozenset())
            return _torch.boxed(compiled)

        self.run = trace(
            partition=split,
            forward=compile_forward,
            backward=lambda *_: _torch.boxed(self.backward),  # type: ignore[arg-type]
            inference=lambda graph, example: compile_forward(optimize(graph, backend), example),
        )

    def tangents_of(self, node: Any) -> dict[str, int]:
        """Return each tangent's place among the gradients of a call's autograd node."""
        if self._tangents is None and self.backward is not None:
            self._tangents = _torch.tangent_positions(self.backward.module.graph, node)
            _torch.allow_retain_graph(node)
        return self._tangents or {}


class Variants:
    """The variants of one Dynamo graph, for levels and lazy logits. Each is compiled at first use.

    Args:
        module: The graph.
        mode, fakes: The fake mode of its trace, and its inputs there.
        backend: The config's.
        has_levels: Whether a memory limit may ask for the costs of its levels.

    Attributes:
        symbols: Those of the graph's sizes, by the positions of the inputs that give their values.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        mode: Any,
        fakes: list[Any],
        backend: Backend,
        has_levels: bool,
    ) -> None:
        self._module, self._backend, self._has_levels = module, backend, has_levels
        self._mode, self._fakes = mode, fakes
        self.symbols = _torch.symbolic_inputs(fakes)
        self.block_graph = BlockGraph(module.graph)
        self._variants: dict[tuple[Level, bool], Variant] = {}
        self._compacted: dict[tuple[TokenFlow, bool], Variants] = {}
        self._costs: GraphCosts | None = None
        self._reason: str | None = None  # for the log, if the graph has had another layout first

    @property
    def is_empty(self) -> bool:
        return not self._variants

    @property
    def first(self) -> Variant:
        return next(iter(self._variants.values()))

    def compacted(self, flow: TokenFlow, tokens: TokenList, is_causal: bool) -> "Variants":
        """Return the variants that run on a list of tokens, whose sizes are always symbols."""
        if (key := (flow, is_causal)) not in self._compacted:
            mode, device = self._mode, tokens.positions.device
            shape = self._fakes[flow.streams[0]].shape[:2]
            # Inductor takes 32-bit indices if the example allows it, so a large batch gives more.
            largest = max(_torch.size_formula(size, {}) for size in _sizes_in(flow.graph))
            is_large = largest >= _LARGEST_INDEX
            examples = [tokens.tokens.numel() - 1] * 2 if is_large else tokens.as_inputs()[:2]
            count, copied = (
                _torch.symbolic_size(mode, f"{name}_{len(self._compacted)}", size)
                for name, size in zip(("tokens", "copies"), examples, strict=True)
            )
            with _torch.compiling_later(mode), mode:
                shapes = [count], shape, [shape[0] * shape[1]], [copied], [count]
                pairs = zip(shapes, tokens, strict=True)
                maps = [torch.empty(s, dtype=real.dtype, device=device) for s, real in pairs]
            module = compact_tokens(self._module, flow, is_causal)
            fakes = [*self._fakes, count, copied, *maps]
            self._compacted[key] = Variants(module, mode, fakes, self._backend, self._has_levels)
            if not self.is_empty or len(self._compacted) > 1:
                self._compacted[key]._reason = "for a batch whose tokens lie otherwise"
            self._reason = "for a batch with no tokens to spare"
        return self._compacted[key]

    def compile(self, level: Level, is_lazy: bool, param_ids: Mapping[int, int]) -> Variant:
        alike = (each for (_, lazy), each in self._variants.items() if lazy == is_lazy)
        trace = next((each.compile_again for each in alike), None)
        trace = trace or tracer(_copy_of(self._module), self._fakes, self._backend, lazy=is_lazy)
        keeps_joint = self._has_levels and self.is_empty
        variant = Variant(trace, param_ids, self._backend, level, keeps_joint)
        self._variants[level, is_lazy] = variant
        return variant

    def get(
        self, level: Level, is_lazy: bool, param_ids: Mapping[int, int], log: CompileLog
    ) -> Variant:
        """Return a variant. A graph without a backward has one level."""
        level = min(level, Level.INPUT)
        if self._variants and not self.first.backward:
            level = next(iter(self._variants))[0]
        if (variant := self._variants.get((level, is_lazy))) is not None:
            return variant
        if any(own is not level for own, _ in self._variants):
            log.variant(f"to save {level.name.lower()}, since 'memory_limit' has chosen that")
        elif self._variants:
            log.variant("with lazy logits" if is_lazy else "with real logits")
        elif self._reason is not None:
            log.variant(self._reason)
        with _torch.compiling_later(self._mode):
            return self.compile(level, is_lazy, param_ids)

    def costs(self, planner: Planner, param_at: Mapping[int, int]) -> GraphCosts | None:
        """Return the costs of a graph with a backward, which all blocks that share it have."""
        if self._costs is None and self.first.backward is not None:
            others = [None if at in param_at else fake for at, fake in enumerate(self._fakes)]
            cut = functools.partial(self._cut, planner, param_at)
            self._costs = GraphCosts(cut, list(self.symbols.values()), own_inputs(others))
        return self._costs

    def _cut(
        self, planner: Planner, param_at: Mapping[int, int], level: Level
    ) -> tuple[fx.Graph, fx.Graph, int]:
        """Cut a level's forward and backward without kernels, and measure them in the symbols."""
        is_tiled, level = level is Level.TILES, min(level, Level.INPUT)
        known = next((each for (own, _), each in self._variants.items() if own is level), None)
        outputs, names = (known or self.first).outputs, {s: s for s in self.symbols.values()}

        def cut(module: fx.GraphModule, direction: Direction, outputs: int | None) -> fx.Graph:
            own = module.graph.find_nodes(op="placeholder")
            params = {at: named[own[at].name] for at in handle_positions(module.graph)}
            graph, tiled = bind(module, params, frozenset()), params.values() if is_tiled else ()
            segments = planner.cut(graph, direction, tiled=tiled)
            planner.measure(segments, outputs, names)
            return segments.graph

        with _torch.compiling_later(self._mode):
            if known is None or known.backward is None:
                forward, backward = self.first.partition_at(level)
            else:
                forward, backward = known.forward.module, known.backward.module
            inputs = forward.graph.find_nodes(op="placeholder")
            named: Any = {node.name: param_at.get(_torch.input_position(node)) for node in inputs}
            return cut(forward, "forward", outputs), cut(backward, "backward", None), outputs


def guard_index_width(graph: fx.Graph) -> None:
    """Make Dynamo trace again for tensors that outgrow the 32-bit indices of a later variant."""
    for size in _sizes_in(graph):
        bool(size < _LARGEST_INDEX)


def _sizes_in(graph: fx.Graph) -> list[Any]:
    """List the distinct numbers of elements that a Dynamo graph's tensors have."""
    values = _torch.tree_leaves([example(node) for node in graph.nodes])
    return list({str(v.numel()): v.numel() for v in values if isinstance(v, Tensor)}.values())


def _copy_of(module: fx.GraphModule) -> fx.GraphModule:
    copy = _torch.lazy_module(module, ir.copy_of(module.graph))
    copy.graph.output_node().meta.update(module.graph.output_node().meta)
    return copy
