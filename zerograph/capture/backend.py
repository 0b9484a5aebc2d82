"""The Dynamo backend. A captured graph belongs to no model: its handles name the parameters."""

import functools
import itertools
import sys
import types
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import fx

from zerograph import _torch
from zerograph.capture.input_casts import InputCasts, cast_assigned_values
from zerograph.capture.lazy_logits import LazyHeads, Promises
from zerograph.capture.lowering import KernelCache
from zerograph.capture.output_hooks import InnerOutputs
from zerograph.config import Backend
from zerograph.passes import ir
from zerograph.passes.bind import bind, handle_positions, reads_any
from zerograph.passes.chunk_loss import chunk_loss
from zerograph.passes.markers import READ
from zerograph.passes.partition import optimize, partition
from zerograph.passes.recompute import tag_forward
from zerograph.planning.planner import SegmentedGraph
from zerograph.runtime.all_gather import edit_error
from zerograph.runtime.core import refuse_double_backward
from zerograph.runtime.eager import around_graph, attach
from zerograph.runtime.handles import is_handle, param_id_of
from zerograph.schedule.nodes import Direction, Kernel, Segments
from zerograph.schedule.plan import Level
from zerograph.state import ZeroState, resolve_param_ids


class _CompiledGraph:
    """The forward or the backward of a captured graph."""

    def __init__(self, module: fx.GraphModule, backend: Backend, outputs: int | None) -> None:
        """A forward has `outputs`, and saves the rest of its results."""
        self.module = module
        self.direction: Direction = "backward" if outputs is None else "forward"
        self._outputs = outputs
        self.positions = handle_positions(module.graph)
        # Set by the backward's pre-hook for the call that follows it.
        self.dead: frozenset[str] = frozenset()
        self._kernels = KernelCache(backend)
        self._without_parameters: dict[frozenset[str], Kernel] = {}
        self.reads_any = functools.cache(functools.partial(reads_any, module))

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        dead, self.dead = self.dead, frozenset()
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
        return zero_state.segments.get((self, dead, accumulates), params, recomputed, cut)

    def plain_kernel(self, dead: frozenset[str]) -> Kernel:
        if dead not in self._without_parameters:
            graph = bind(self.module, {}, dead)
            self._without_parameters[dead] = self._kernels(fx.GraphModule(self.module, graph))
        return self._without_parameters[dead]


class _CapturedGraph:
    """What Dynamo calls in place of a frame's tensor code."""

    def __init__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        backend: Backend,
        level: Level,
        lazy_logits: bool,
    ) -> None:
        self._heads = LazyHeads(module) if lazy_logits else None
        self._promises = Promises(on_use=lambda: None)
        self._inner_outputs = InnerOutputs(module)
        param_ids = {position: param_id_of(v) for position, v in enumerate(inputs) if is_handle(v)}
        _refuse_edits(module, param_ids)
        self._returned_weights = _returned_weights(module.graph)
        self._backend, self._level = backend, level
        self._backward: _CompiledGraph | None = None
        # Positions among the inputs: all handles, and those whose weights backward reads.
        self._handles = list(param_ids)
        self._read_by_backward: list[int] = []
        self._others = [position for position in range(len(inputs)) if position not in param_ids]
        self._tangents: dict[str, int] | None = None
        # A graph that needs no backward is not partitioned, and saves nothing.
        self._outputs = sys.maxsize

        def compile_forward(forward: fx.GraphModule, _: Any) -> Any:
            compiled = _CompiledGraph(forward, backend, self._outputs)
            # Kernels are built now, while Dynamo can still take the guards that they add.
            if compiled.positions:
                placeholders = forward.graph.find_nodes(op="placeholder")
                positions = (_torch.input_position(placeholders[p]) for p in compiled.positions)
                compiled.segments(*resolve_param_ids(param_ids[p] for p in positions), frozenset())
            else:
                compiled.plain_kernel(frozenset())
            return _torch.boxed(compiled)

        cast_assigned_values(module)
        chunk_loss(module, lazy=lazy_logits)
        self._run = _torch.aot_compile(
            module,
            inputs,
            decompose=backend == "inductor",
            partition=self._partition,
            forward=compile_forward,
            backward=lambda *_: _torch.boxed(self._backward),  # type: ignore[arg-type]
            inference=lambda graph, example: compile_forward(optimize(graph, backend), example),
        )

    def _partition(self, *args: Any, **options: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
        if self._level is not Level.EVERYTHING:
            tag_forward(args[0].graph, self._level)
        forward, backward = partition(self._backend, *args, **options)
        self._backward = _CompiledGraph(backward, self._backend, outputs=None)
        self._outputs = options["num_fwd_outputs"]
        read = {node.all_input_nodes[0].name for node in ir.calls(backward.graph, READ)}
        self._read_by_backward = [
            _torch.input_position(node)
            for node in forward.graph.find_nodes(op="placeholder")
            if node.name in read
        ]
        return forward, backward

    def __call__(self, *inputs: Any) -> Any:
        since = _torch.next_sequence_number()
        with (
            # The graph has its casts already.
            _torch.without_modes(InputCasts),
            around_graph(inputs[position] for position in self._others),
        ):
            outputs = list(self._run(*inputs))
        if self._heads:
            outputs = self._heads.promise(outputs, inputs, self._promises)
        if self._backward is not None:
            node = _torch.find_graph_node([*inputs, *outputs], since)
            if node is not None:
                if self._inner_outputs.feeds:
                    self._inner_outputs.watch(outputs, inputs, node)
                self._prepare_backward(self._backward, node, inputs)
        for result, handle in self._returned_weights.items():
            # A custom function may take it, and want its gradient from a backward of its own.
            zero_state, (param,) = resolve_param_ids([param_id_of(inputs[handle])])
            outputs[result] = attach(zero_state.runtime, {param: outputs[result].detach()})[param]
        return outputs

    def _prepare_backward(self, backward: _CompiledGraph, node: Any, inputs: Sequence[Any]) -> None:
        if self._tangents is None:
            self._tangents = _torch.tangent_positions(backward.module.graph, node)
            _torch.allow_retain_graph(node)
        tangents, node_ref = self._tangents, weakref.ref(node)
        # The segments get only the inputs that they read, so the others may be None.
        takes_none = backward.positions and _torch.has_plain_tangents(node)
        zero_state = versions = None
        if self._handles:
            zero_state, params = resolve_param_ids(
                param_id_of(inputs[position]) for position in self._handles
            )
            param_at = dict(zip(self._handles, params, strict=True))
            versions = zero_state.runtime.versions(param_at[p] for p in self._read_by_backward)

        # The hook also keeps the model's state alive for as long as a backward may come.
        def before_backward(gradients: Sequence[torch.Tensor | None]) -> None:
            refuse_double_backward()
            if zero_state is not None and versions is not None:
                zero_state.runtime.require_unchanged(versions)
            backward.dead = frozenset(
                n for n, place in tangents.items() if gradients[place] is None
            )
            if backward.dead and takes_none:
                # Zeros for the logits beside a loss would take as much memory as the logits.
                node_ref().set_materialize_grads(backward.reads_any(backward.dead))  # type: ignore[union-attr]

        node.register_prehook(before_backward)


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
    backend: Backend, level: Level, lazy_logits: bool
) -> Callable[[fx.GraphModule, Sequence[Any]], Any]:
    """The same function for every model, so that Dynamo shares its graphs among them."""

    def zerograph(module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        return _CapturedGraph(module, inputs, backend, level, lazy_logits).__call__

    return zerograph


_serials = itertools.count()


class Frames:
    """Dynamo keeps graphs, and counts recompiles, by code object. These die with the model.

    Attributes:
        most_graphs: How many one piece of code may need. Library code, such as a decorator's
            wrapper, is shared by many modules and models, and a region that computes with its
            own number shares no graph with the others.
    """

    def __init__(self, backend: Backend, regions: int) -> None:
        self.most_graphs = max(64, 8 * regions)
        self._backend = backend
        self._compiled: dict[Hashable, Callable[..., Any]] = {}

    def compiled(
        self,
        function: Any,
        user: Hashable,
        level: Level = Level.EVERYTHING,
        lazy_logits: bool = False,
    ) -> Callable[..., Any]:
        """A compiled copy of the function, whose graphs are for this user alone."""
        # Dynamo's guards notice neither such a hook nor which modules it picks out.
        if _torch.has_global_module_hooks():
            return function  # type: ignore[no-any-return]
        key = function, user, level, lazy_logits
        if key not in self._compiled:
            name = f"{function.__name__}_{next(_serials)}"
            code = function.__code__.replace(co_name=name)
            self._compiled[key] = torch.compile(
                types.FunctionType(code, function.__globals__, name),
                backend=dynamo_backend(self._backend, level, lazy_logits),
            )
        return self._compiled[key]
