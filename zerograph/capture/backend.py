"""The Dynamo backend. A captured graph belongs to no model: its handles name the parameters."""

import functools
import itertools
import types
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import fx

from zerograph import _torch
from zerograph.capture.input_casts import InputCasts, cast_assigned_values
from zerograph.capture.lazy_logits import LazyHeads, Promises, promises_without_limit
from zerograph.capture.output_hooks import InnerOutputs
from zerograph.capture.split_graph import SplitGraph
from zerograph.capture.variants import Variant, Variants, guard_index_width, tracer
from zerograph.config import Backend
from zerograph.memory.block_costs import input_bytes, input_tokens
from zerograph.memory.choose import Option
from zerograph.memory.history import NOTHING
from zerograph.passes import ir
from zerograph.passes.markers import READ
from zerograph.passes.redistribute import GROUPS
from zerograph.runtime.all_gather import edit_error
from zerograph.runtime.core import refuse_double_backward
from zerograph.runtime.eager import around_graph, attach
from zerograph.runtime.handles import is_handle, param_id_of
from zerograph.schedule.plan import Level
from zerograph.state import ZeroState, resolve_param_ids
from zerograph.tokens.sequence_group import SplitTensor


class _CapturedGraph:
    """What Dynamo calls in place of a frame's tensor code.

    With variants, each call asks for its level and its tokens, and compiles a variant that is new.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        is_split: bool = False,
        *,
        backend: Backend,
        has_variants: bool,
    ) -> None:
        param_ids = {position: param_id_of(v) for position, v in enumerate(inputs) if is_handle(v)}
        _refuse_edits(module, param_ids)
        cast_assigned_values(module)
        self._backend, self._handles = backend, list(param_ids)
        self._others = [position for position in range(len(inputs)) if position not in param_ids]
        self.inner_outputs = InnerOutputs(module)
        self._returned_weights = _returned_weights(module.graph)
        self._heads = self._variants = None
        self._is_split = is_split
        if not (has_variants and param_ids):
            self._plain = Variant(tracer(module, inputs, backend, lazy=False), param_ids, backend)
            return
        zero_state = resolve_param_ids(param_ids.values())[0]
        block, limit = zero_state.context.block, zero_state.memory_limit
        keeps_joint = block is not None and limit is not None
        mode, fakes = _torch.fake_inputs(inputs)
        self._variants = Variants(module, mode, fakes, backend, keeps_joint)
        if zero_state.config.compacts_tokens and block is not None:
            guard_index_width(module.graph)
            # Its first call shows whether the plain layout is needed at all. But AOTAutograd may
            # need a symbolic float to be a constant, for which Dynamo must still be tracing.
            if not _torch.has_symbolic_floats(mode):
                return
        self._heads, is_lazy = LazyHeads(module) if block is None else None, False
        if (logits := self._lazy_bytes(zero_state, inputs)) is not None:
            is_lazy = (
                limit.device.expects_lazy_logits(logits[1]) if limit else _are_unused(zero_state)
            )
        level = limit.likely_level(block and block.name) if limit else Level.EVERYTHING
        self._variants.compile(level, is_lazy, param_ids)

    def _lazy_bytes(self, zero_state: ZeroState, inputs: Sequence[Any]) -> tuple[int, int] | None:
        """Return what real logits hold and take at most, if this call's may be lazy."""
        # A checkpoint's recomputation must run the variant that its forward ran.
        if not self._heads or zero_state.context.is_in_block or _torch.in_checkpoint():
            return None
        known = [_torch.size_formula(v, {}) if isinstance(v, torch.SymInt) else v for v in inputs]
        return self._heads.nbytes(known, fused=self._backend == "inductor")

    def __call__(self, *inputs: Any) -> Any:
        # The graph has its casts already.
        with _torch.without_modes(InputCasts):
            if self._variants is None:
                return self._run(self._plain, inputs)[0]
            return self._run_a_variant(self._variants, inputs)

    def _run_a_variant(self, variants: Variants, inputs: Sequence[Any]) -> list[Any]:
        param_ids = {position: param_id_of(inputs[position]) for position in self._handles}
        zero_state, params = resolve_param_ids(param_ids.values())
        context, limit, log = zero_state.context, zero_state.memory_limit, zero_state.compile_log
        (name, visit), call, is_lazy, share = context.take_block(), None, False, 1.0
        if visit is not None and (chosen := visit.choose(variants.block_graph, inputs)):
            flow, (tokens, _, is_causal) = chosen
            variants = variants.compacted(flow, tokens, is_causal)
            inputs = *inputs, *tokens.as_inputs()
            share = len(tokens.positions) / tokens.tokens.numel()
        if limit and torch.is_grad_enabled() and not (context.is_in_block or _torch.in_backward()):
            if variants.is_empty:
                variants.get(limit.likely_level(name), False, param_ids, log)
            agree = functools.partial(_agreed_level, inputs[-1]) if self._is_split else None
            others = [inputs[position] for position in self._others]
            size, count = (int(share * of(others)) for of in (input_bytes, input_tokens))
            sizes = tuple(inputs[position] for position in variants.symbols)
            costs = variants.costs(zero_state.planner, dict(zip(param_ids, params, strict=True)))
            call = limit.begin_graph(name or params[0], size, costs, sizes, params, count, agree)
        if (logits := self._lazy_bytes(zero_state, inputs)) is not None:
            is_lazy = limit.wants_lazy_logits(call, *logits) if limit else _are_unused(zero_state)
        option = NOTHING if call is None else call.option
        variant = variants.get(option.level, is_lazy, param_ids, log)
        activations, promises = zero_state.runtime.activations, None
        if is_lazy:
            promises = limit.promises if limit else promises_without_limit(zero_state)
        with activations.offloading(option.offloads or activations.enabled):
            outputs, node = self._run(variant, inputs, promises, option)
        if visit is not None:
            visit.note_outputs(outputs)
        if limit and name is not None and call is not None and call.block is not None:
            limit.end_block(name, call, [] if node is None else [node], is_graph=True)
        return outputs

    def _run(
        self,
        variant: Variant,
        inputs: Sequence[Any],
        promises: Promises | None = None,
        option: Option = NOTHING,
    ) -> tuple[list[Any], Any]:
        """Return the graph's outputs, and its autograd node."""
        since, node = _torch.next_sequence_number(), None
        variant.forward.prepare(option=option)
        with around_graph(inputs[position] for position in self._others):
            outputs = list(variant.run(*inputs))
        if variant.backward is not None:
            node = _torch.find_graph_node([*inputs, *outputs], since)
        if promises is not None and self._heads is not None:
            outputs = self._heads.promise(outputs, inputs, promises)
        if node is not None:
            if self.inner_outputs.feeds:
                self.inner_outputs.watch(outputs, inputs, node)
            self._prepare_backward(variant, node, inputs, option)
        for result, handle in self._returned_weights.items():
            # A custom function may take it, and want its gradient from a backward of its own.
            zero_state, (param,) = resolve_param_ids([param_id_of(inputs[handle])])
            outputs[result] = attach(zero_state.runtime, {param: outputs[result].detach()})[param]
        return outputs, node

    def _prepare_backward(
        self, variant: Variant, node: Any, inputs: Sequence[Any], option: Option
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
            backward.prepare(dead, option=option)
            if dead and takes_none:
                # Zeros for the logits beside a loss would take as much memory as the logits.
                node_ref().set_materialize_grads(backward.reads_any(dead))  # type: ignore[union-attr]

        node.register_prehook(before_backward)


def _agreed_level(key: torch.Tensor, level: Level) -> Level:
    """Return the level to use at least, if any rank's repeats the all-to-alls of a split block."""
    leanest: Level = max(GROUPS[int(key)].gather_from_all_ranks("levels", min(level, Level.INPUT)))
    return max(level, leanest) if leanest >= Level.ATTENTION else level


def _are_unused(zero_state: ZeroState) -> bool:
    """Whether to expect that the script does not use the logits of this forward."""
    # A quantized gather cannot give the head's weight again as the forward saw it.
    may_be_lazy = torch.is_grad_enabled() and not zero_state.config.quantized_weights
    return may_be_lazy and not promises_without_limit(zero_state).were_used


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
    backend: Backend, has_variants: bool
) -> Callable[[fx.GraphModule, Sequence[Any]], Any]:
    """The same function for every model, so that Dynamo shares its graphs among them."""

    def zerograph(module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        build = functools.partial(_CapturedGraph, backend=backend, has_variants=has_variants)
        is_split = any(isinstance(value, SplitTensor) for value in inputs)
        return (SplitGraph(module, inputs, build) if is_split else build(module, inputs)).__call__

    return zerograph


_serials = itertools.count()


class Frames:
    """Dynamo keeps graphs, and counts recompiles, by code object. These die with the model.

    Attributes:
        most_graphs: How many one piece of code may need. Library code, such as a decorator's
            wrapper, is shared by many modules and models, and a region that computes with its
            own number shares no graph with the others.
        broken: The classes of the blocks that have been found to be no single graph.
    """

    def __init__(self, backend: Backend, regions: int) -> None:
        self.most_graphs = max(64, 8 * regions)
        self.broken: set[type] = set()
        self._backend = backend
        self._compiled: dict[Hashable, Callable[..., Any]] = {}

    def compiled(self, function: Any, user: Hashable, has_variants: bool) -> Callable[..., Any]:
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
                backend=dynamo_backend(self._backend, has_variants),
            )
        return self._compiled[key]
