"""The Dynamo backend. A captured graph belongs to no model: its handles name the parameters."""

import functools
import itertools
import sys
import types
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from zerograph import _torch
from zerograph.capture.input_casts import InputCasts, cast_assigned_values
from zerograph.capture.lazy_logits import LazyHeads, Promises
from zerograph.capture.lowering import KernelCache
from zerograph.capture.output_hooks import InnerOutputs
from zerograph.config import Backend
from zerograph.memory.block_costs import GraphCosts, input_bytes
from zerograph.memory.history import NOTHING
from zerograph.passes import ir
from zerograph.passes.bind import bind, handle_positions, reads_any
from zerograph.passes.chunk_loss import chunk_loss
from zerograph.passes.markers import READ
from zerograph.passes.partition import optimize, partition
from zerograph.passes.recompute import tag_forward
from zerograph.planning.planner import Planner, SegmentedGraph
from zerograph.runtime.all_gather import edit_error
from zerograph.runtime.core import refuse_double_backward
from zerograph.runtime.eager import around_graph, attach
from zerograph.runtime.handles import is_handle, param_id_of
from zerograph.schedule.nodes import Direction, Kernel, Segments
from zerograph.schedule.plan import Level
from zerograph.state import ZeroState, resolve_param_ids

Graphs = tuple[fx.GraphModule, fx.GraphModule]


class _CompiledGraph:
    """The forward or the backward of a captured graph."""

    def __init__(self, module: fx.GraphModule, backend: Backend, outputs: int | None) -> None:
        """A forward has `outputs`, and saves the rest of its results."""
        self.module = module
        self.direction: Direction = "backward" if outputs is None else "forward"
        self._outputs = outputs
        self.positions = handle_positions(module.graph)
        self._dead: frozenset[str] = frozenset()
        self._offloads = False
        self._kernels = KernelCache(backend)
        self._without_parameters: dict[frozenset[str], Kernel] = {}
        self.reads_any = functools.cache(functools.partial(reads_any, module))

    def prepare(self, dead: frozenset[str] = frozenset(), *, offloads: bool) -> None:
        """Say for the next call which tangents are `None`, and whether activations are offloaded."""
        self._dead, self._offloads = dead, offloads

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        dead, self._dead = self._dead, frozenset()
        if not self.positions:
            return self.plain_kernel(dead)(inputs)
        zero_state, params = resolve_param_ids(
            param_id_of(inputs[position]) for position in self.positions
        )
        if self.direction == "backward":
            zero_state.runtime.enter_backward()
        return zero_state.runtime.run_graph(self.segments(zero_state, params, dead), inputs)

    def segments(
        self, zero_state: ZeroState, params: tuple[int, ...], dead: frozenset[str]
    ) -> Segments:
        is_backward = self.direction == "backward"
        accumulates = is_backward and zero_state.planner.may_postpone(zero_state.runtime.coalescing)

        def cut() -> SegmentedGraph:
            if is_backward:
                zero_state.compile_log.backward(zero_state.layout.specs[params[0]].name)
            graph = bind(self.module, dict(zip(self.positions, params, strict=True)), dead)
            segments = zero_state.planner.cut(graph, self.direction, self._kernels, accumulates)
            zero_state.planner.measure(segments, self._outputs)
            return segments

        recomputed = self.direction == "forward" and zero_state.context.recomputes_region
        offloads = self._offloads or zero_state.config.offload_activations
        return zero_state.segments.get((self, dead, accumulates), params, recomputed, offloads, cut)

    def plain_kernel(self, dead: frozenset[str]) -> Kernel:
        if dead not in self._without_parameters:
            graph = bind(self.module, {}, dead)
            self._without_parameters[dead] = self._kernels(fx.GraphModule(self.module, graph))
        return self._without_parameters[dead]


class _Variant:
    """A Dynamo graph, compiled for one level of recomputation, and with lazy logits or without.

    Attributes:
        outputs: How many of the forward's results are not saved tensors.
        read_by_backward: The positions of the handles whose weights the backward reads.
        partition_at: Partitions the same joint graph for another level, if it was kept.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        param_ids: Mapping[int, int],
        backend: Backend,
        level: Level,
        keeps_joint: bool,
    ) -> None:
        self.backward: _CompiledGraph | None = None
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

        self.run = _torch.aot_compile(
            module,
            inputs,
            decompose=backend == "inductor",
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


class _CapturedGraph:
    """What Dynamo calls in place of a frame's tensor code.

    Under a memory limit, each call asks which variant to run, and compiles that if it is new.
    """

    def __init__(
        self, module: fx.GraphModule, inputs: Sequence[Any], backend: Backend, has_limit: bool
    ) -> None:
        param_ids = {position: param_id_of(v) for position, v in enumerate(inputs) if is_handle(v)}
        _refuse_edits(module, param_ids)
        cast_assigned_values(module)
        self._backend, self._handles = backend, list(param_ids)
        self._others = [position for position in range(len(inputs)) if position not in param_ids]
        self._inner_outputs = InnerOutputs(module)
        self._returned_weights = _returned_weights(module.graph)
        self._variants: dict[tuple[Level, bool], _Variant] = {}
        self._costs: dict[bool, GraphCosts] = {}
        self._heads: LazyHeads | None = None
        zero_state = resolve_param_ids(param_ids.values())[0] if has_limit and param_ids else None
        if zero_state is None or (limit := zero_state.memory_limit) is None:
            chunk_loss(module, lazy=False)
            self._plain = _Variant(module, inputs, param_ids, backend, Level.EVERYTHING, False)
            return
        self._module, self._heads = module, LazyHeads(module)
        self._fake_mode, self._fakes = _torch.fake_inputs(inputs)
        sizes = enumerate(self._fakes)
        self._symbols = {at: n.node.expr for at, n in sizes if isinstance(n, torch.SymInt)}
        name = zero_state.context.block
        self._is_block = name is not None
        is_lazy = self._may_be_lazy(zero_state) and limit.device.expects_lazy_logits(
            self._logits_bytes(
                [
                    _torch.size_formula(v, {}) if at in self._symbols else v
                    for at, v in enumerate(inputs)
                ]
            )[1]
        )
        self._plain = self._compile(limit.likely_level(name), is_lazy, param_ids)

    def _compile(self, level: Level, is_lazy: bool, param_ids: Mapping[int, int]) -> _Variant:
        module = _copy_of(self._module)
        chunk_loss(module, lazy=is_lazy)
        keeps_joint = self._is_block and not self._variants
        variant = _Variant(module, self._fakes, param_ids, self._backend, level, keeps_joint)
        self._variants[level, is_lazy] = variant
        return variant

    def _may_be_lazy(self, zero_state: ZeroState) -> bool:
        """A checkpoint's recomputation must run the variant that its forward ran."""
        is_in_block = self._is_block or zero_state.context.is_in_block
        return bool(self._heads) and not (is_in_block or _torch.in_checkpoint())

    def _logits_bytes(self, inputs: Sequence[Any]) -> tuple[int, int]:
        assert self._heads is not None
        return self._heads.nbytes(inputs, fused=self._backend == "inductor")

    def __call__(self, *inputs: Any) -> Any:
        # The graph has its casts already.
        with _torch.without_modes(InputCasts):
            if self._heads is None:
                return self._run(self._plain, inputs)[0]
            return self._run_within_limit(inputs)

    def _run_within_limit(self, inputs: Sequence[Any]) -> list[Any]:
        param_ids = {position: param_id_of(inputs[position]) for position in self._handles}
        zero_state, params = resolve_param_ids(param_ids.values())
        context, limit = zero_state.context, zero_state.memory_limit
        name, call, is_lazy = context.take_block(), None, False
        is_measured = not (context.is_in_block or _torch.in_backward())
        if limit is not None and is_measured and torch.is_grad_enabled():
            name = name if self._plain.backward is not None else None
            size = input_bytes([inputs[position] for position in self._others])
            sizes = tuple(inputs[position] for position in self._symbols)
            costs = self._plain.backward and self._costs_of(zero_state, params)
            call = limit.begin_graph(name or params[0], size, costs, sizes, params)
        if limit is not None and self._may_be_lazy(zero_state):
            is_lazy = limit.wants_lazy_logits(call, *self._logits_bytes(inputs))
        option = NOTHING if call is None else call.option
        # A graph without a backward has no levels.
        level = option.level if self._plain.backward else next(iter(self._variants))[0]
        if (variant := self._variants.get((level, is_lazy))) is None:
            kind = "with lazy logits" if is_lazy else f"to save {level.name.lower()}"
            zero_state.compile_log.variant(kind)
            with _torch.compiling_later(self._fake_mode):
                variant = self._compile(level, is_lazy, param_ids)
        activations = zero_state.runtime.activations
        if call is not None and call.block is not None and not option.offloads:
            activations.finish_offloads()
        with activations.offloading(option.offloads or activations.enabled):
            promises = limit.promises if limit is not None and is_lazy else None
            outputs, node = self._run(variant, inputs, promises, offloads=option.offloads)
        if limit is not None and call is not None and call.block is not None:
            limit.end_block(name, call, [] if node is None else [node], is_graph=True)
        return outputs

    def _costs_of(self, zero_state: ZeroState, params: Sequence[int]) -> GraphCosts:
        """Return the graph's costs, which are the same for all blocks that share it."""
        if not self._costs:
            planner, symbols = zero_state.planner, list(self._symbols.values())
            param_at, plain, variants = (
                dict(zip(self._handles, params, strict=True)),
                self._plain,
                self._variants,
            )
            mode = self._fake_mode

            def cut(level: Level) -> tuple[fx.Graph, fx.Graph, int]:
                known = next((v for (own, _), v in variants.items() if own is level), None)
                with _torch.compiling_later(mode):
                    if known is None or known.backward is None:
                        graphs = plain.partition_at(level)
                    else:
                        graphs = known.forward.module, known.backward.module
                    outputs = (known or plain).outputs
                    return *_measured(planner, graphs, outputs, param_at, symbols), outputs

            differentiable = [
                at for at in self._others if getattr(self._fakes[at], "requires_grad", 0)
            ]
            self._costs[False] = GraphCosts(cut, symbols, differentiable)
        return self._costs[False]

    def _run(
        self,
        variant: _Variant,
        inputs: Sequence[Any],
        promises: Promises | None = None,
        *,
        offloads: bool = False,
    ) -> tuple[list[Any], Any]:
        """Return the graph's outputs, and its autograd node."""
        since, node = _torch.next_sequence_number(), None
        variant.forward.prepare(offloads=offloads)
        with around_graph(inputs[position] for position in self._others):
            outputs = list(variant.run(*inputs))
        if variant.backward is not None:
            node = _torch.find_graph_node([*inputs, *outputs], since)
        if promises is not None and self._heads is not None:
            outputs = self._heads.promise(outputs, inputs, promises)
        if node is not None:
            if self._inner_outputs.feeds:
                self._inner_outputs.watch(outputs, inputs, node)
            self._prepare_backward(variant, node, inputs, offloads)
        for result, handle in self._returned_weights.items():
            # A custom function may take it, and want its gradient from a backward of its own.
            zero_state, (param,) = resolve_param_ids([param_id_of(inputs[handle])])
            outputs[result] = attach(zero_state.runtime, {param: outputs[result].detach()})[param]
        return outputs, node

    def _prepare_backward(
        self, variant: _Variant, node: Any, inputs: Sequence[Any], offloads: bool
    ) -> None:
        backward = variant.backward
        assert backward is not None
        tangents, node_ref = variant.tangents_of(node), weakref.ref(node)
        # The segments get only the inputs that they read, so the others may be None.
        takes_none = backward.positions and _torch.has_plain_tangents(node)
        zero_state = versions = None
        if self._handles:
            zero_state, params = resolve_param_ids(
                param_id_of(inputs[position]) for position in self._handles
            )
            param_at = dict(zip(self._handles, params, strict=True))
            versions = zero_state.runtime.versions(param_at[p] for p in variant.read_by_backward)

        # The hook also keeps the model's state alive for as long as a backward may come.
        def before_backward(gradients: Sequence[torch.Tensor | None]) -> None:
            refuse_double_backward()
            if zero_state is not None and versions is not None:
                zero_state.runtime.require_unchanged(versions)
            dead = frozenset(name for name, place in tangents.items() if gradients[place] is None)
            backward.prepare(dead, offloads=offloads)
            if dead and takes_none:
                # Zeros for the logits beside a loss would take as much memory as the logits.
                node_ref().set_materialize_grads(backward.reads_any(dead))  # type: ignore[union-attr]

        node.register_prehook(before_backward)


def _copy_of(module: fx.GraphModule) -> fx.GraphModule:
    copy = fx.GraphModule(module, ir.copy_of(module.graph))
    copy.graph.output_node().meta.update(module.graph.output_node().meta)
    return copy


def _measured(
    planner: Planner, graphs: Graphs, outputs: int, param_at: Mapping[int, int], symbols: list[Any]
) -> tuple[fx.Graph, fx.Graph]:
    """Cut a forward and a backward without kernels, and give them costs in these symbols."""
    inputs = graphs[0].graph.find_nodes(op="placeholder")
    named = {node.name: param_at.get(_torch.input_position(node)) for node in inputs}

    def cut(module: fx.GraphModule, direction: Direction, outputs: int | None) -> fx.Graph:
        own = module.graph.find_nodes(op="placeholder")
        params: Any = {at: named[own[at].name] for at in handle_positions(module.graph)}
        segments = planner.cut(bind(module, params, frozenset()), direction)
        planner.measure(segments, outputs, dict(zip(symbols, symbols, strict=True)))
        return segments.graph

    return cut(graphs[0], "forward", outputs), cut(graphs[1], "backward", None)


def _returned_weights(graph: fx.Graph) -> dict[int, int]:
    """Find the results that are trainable weights, each with the position of its handle."""
    placeholders = graph.find_nodes(op="placeholder")
    return {
        position: placeholders.index(result.args[0])
        for position, result in enumerate(_torch.tree_leaves(graph.output_node().args[0]))
        if getattr(result, "target", None) is READ and result.meta["example_value"].requires_grad
    }


def _refuse_edits(module: fx.GraphModule, param_ids: dict[int, int]) -> None:
    """Refuse a graph that writes to a weight, which functionalization would silently drop.

    At stages 0 to 2 its code runs eagerly, where the edit is kept. An assignment may turn
    out to change nothing, so eager code decides on that at any stage.
    """
    placeholders = module.graph.find_nodes(op="placeholder")
    handles = {}
    for node in module.graph.nodes:
        value = node.meta.get("example_value")
        if node.target is READ:
            handles.update(dict.fromkeys(ir.storages(value), node.args[0]))
        # That is how Dynamo records `weight.data = x`.
        is_assignment = getattr(node.target, "__name__", node.target) == "set_"
        if is_assignment and node.all_input_nodes[0].target is READ:
            handles.update(dict.fromkeys(ir.storages(value), node.all_input_nodes[0].args[0]))
        if isinstance(value, torch.Tensor) and handles and (is_assignment or _torch.version(value)):
            for storage in ir.storages(value) & handles.keys():
                zero_state, (param,) = resolve_param_ids(
                    [param_ids[placeholders.index(handles[storage])]]
                )
                error = edit_error(zero_state.layout.specs[param].name)
                is_refused = zero_state.config.stage == 3 and not is_assignment
                raise error if is_refused else _torch.run_frame_eagerly(error)


@functools.cache
def dynamo_backend(
    backend: Backend, has_limit: bool
) -> Callable[[fx.GraphModule, Sequence[Any]], Any]:
    """The same function for every model, so that Dynamo shares its graphs among them."""

    def zerograph(module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        return _CapturedGraph(module, inputs, backend, has_limit).__call__

    return zerograph


_serials = itertools.count()


class Frames:
    """Dynamo keeps graphs, and counts recompiles, by code object. These die with the model.

    Attributes:
        most_graphs: How many one piece of code may need. Library code, such as a decorator's
            wrapper, is shared by many modules and models, and a region that computes with its
            own number shares no graph with the others.
        broken: The classes of the blocks that a memory limit has found to be no single graph.
    """

    def __init__(self, backend: Backend, regions: int) -> None:
        self.most_graphs = max(64, 8 * regions)
        self.broken: set[type] = set()
        self._backend = backend
        self._compiled: dict[Hashable, Callable[..., Any]] = {}

    def compiled(self, function: Any, user: Hashable, has_limit: bool) -> Callable[..., Any]:
        """A compiled copy of the function, whose graphs are for this user alone."""
        # Dynamo's guards notice neither such a hook nor which modules it picks out.
        if _torch.has_global_module_hooks():
            return function  # type: ignore[no-any-return]
        key = function, user
        if key not in self._compiled:
            name = f"{function.__name__}_{next(_serials)}"
            code = function.__code__.replace(co_name=name)
            self._compiled[key] = torch.compile(
                types.FunctionType(code, function.__globals__, name),
                backend=dynamo_backend(self._backend, has_limit),
            )
        return self._compiled[key]
