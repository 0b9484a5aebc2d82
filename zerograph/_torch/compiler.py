"""The private interfaces of AOTAutograd and Inductor, whose modules load on first use."""

import contextlib
import copy
import itertools
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from zerograph._torch.autograd import saved_tensor_hooks, without_modes
from zerograph._torch.dynamo import compiling

# The releases of torch on which AOTAutograd's second stage is known to run twice on one trace.
_RECOMPILING_RELEASES = "2.11.", "2.13.", "2.15."

# AOTAutograd


def aot_compile(
    graph: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    decompose: bool,
    partition: Callable[..., tuple[fx.GraphModule, fx.GraphModule]],
    forward: Callable[..., Any],
    backward: Callable[..., Any],
    inference: Callable[..., Any],
) -> Callable[..., Any]:
    """Trace a Dynamo graph's forward and backward, and hand them to the callbacks.

    A graph that needs no backward goes to `inference` alone.
    """
    from torch._dynamo.backends.common import aot_autograd

    with _aot_settings():
        return aot_autograd(
            fw_compiler=forward,
            bw_compiler=backward,
            inference_compiler=inference,
            partition_fn=partition,
            decompositions=_inductor_decompositions() if decompose else None,
            keep_inference_input_mutations=False,
        )(graph, inputs)


def _aot_settings() -> Any:
    # A donated buffer forbids retain_graph, and eager backward runs outside autocast.
    return torch._functorch.config.patch(donated_buffer=False, backward_pass_autocast="off")


def aot_recompiler() -> Callable[..., Any] | None:
    """Return a function that repeats the running `aot_compile` from its partition on.

    Call this as `partition` begins. The function takes a copy of that joint graph, and the
    callbacks of `aot_compile`. There is none for a graph with subclasses, effects, subgraphs or
    symbolic floats, on which torch's later stages cannot run twice, nor on an untested release.
    """
    if not torch.__version__.startswith(_RECOMPILING_RELEASES):
        return None
    from torch._functorch._aot_autograd.graph_compile import aot_stage2_compile

    frames = (frame for frame, _ in traceback.walk_stack(None))
    given = next((f.f_locals for f in frames if f.f_code is aot_stage2_compile.__code__), {})
    if not {"aot_state", "aot_graph_capture"} <= given.keys():
        return None
    state, capture = _copy_of(given["aot_state"]), _copy_of(given["aot_graph_capture"])
    metadata = _copy_of(state.fw_metadata)
    mode: Any = torch._guards.detect_fake_mode()
    is_nested = bool(capture.maybe_subclass_meta or list(capture.graph_module.children()))
    if is_nested or metadata.tokens or has_symbolic_floats(mode):
        return None
    capture.graph_module, inputs = None, tuple(map(list, capture.updated_flat_args))

    def again(
        joint: fx.GraphModule, *, partition: Any, forward: Any, backward: Any, inference: Any
    ) -> Any:
        own_state, own_capture = _copy_of(state), _copy_of(capture)
        own_state.fw_metadata = _copy_of(metadata)
        own_state.aot_config = copy.copy(state.aot_config)
        own_capture.graph_module = joint
        own_capture.updated_flat_args = tuple(map(list, inputs))
        outside_dynamo = torch.compiler.disable
        with _aot_settings(), mode, keeping_sizes_symbolic():
            run, _ = aot_stage2_compile(
                own_state,
                own_capture,
                partition,
                forward,
                outside_dynamo(lambda *graph: outside_dynamo(backward(*graph))),
            )
        return outside_dynamo(lambda *arguments: run(list(arguments)))

    return again


def has_symbolic_floats(mode: Any) -> bool:
    """Whether this trace has taken a float for a symbol, as Dynamo does once it has seen two."""
    return any(not symbol.is_integer for symbol in mode.shape_env.var_to_range)


def _copy_of(record: Any) -> Any:
    """Copy one of AOTAutograd's records, with the lists and dicts that it fills in later."""
    twin = copy.copy(record)
    vars(twin).update({k: v.copy() for k, v in vars(record).items() if type(v) in (list, dict)})
    return twin


def fake_inputs(inputs: Sequence[Any]) -> tuple[Any, list[Any]]:
    """The fake mode of the running trace, and its stand-ins for the inputs of its graph."""
    context = torch._guards.TracingContext.get()
    mode: Any = context.fake_mode

    def fake(value: Any) -> Any:
        if not isinstance(value, Tensor) or getattr(value, "fake_mode", None) is mode:
            return value
        symbols = context.tensor_to_context.get(value)
        source = symbols and symbols.tensor_source
        return mode.from_tensor(value, static_shapes=False, symbolic_context=symbols, source=source)

    return mode, list(map(fake, inputs))


@contextlib.contextmanager
def compiling_later(mode: Any) -> Iterator[None]:
    """Compile a Dynamo graph after its trace has ended, and leave the random state as it is."""
    from torch._dynamo.utils import preserve_rng_state

    with (
        compiling(),
        still_tracing(mode),
        preserve_rng_state(),
        _disable_current_modes(),
        without_modes(TorchFunctionMode),
    ):
        yield


def keeping_sizes_symbolic() -> contextlib.AbstractContextManager[None]:
    """Run ops on fakes as Dynamo does. Some C++ kernels, such as `pad`'s, make sizes constants."""
    from torch._dispatch.python import enable_python_dispatcher

    return enable_python_dispatcher()


def retains_graph() -> bool:
    """Whether the running backward leaves the saved tensors for another."""
    return torch._C._autograd._get_current_graph_task_keep_graph()  # type: ignore[attr-defined, no-any-return]


def boxed(function: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """Tell AOTAutograd to pass arguments as one list, which the function may clear."""
    function._boxed_call = True  # type: ignore[attr-defined]
    return function


def input_position(placeholder: fx.Node) -> int:
    """Which input of the Dynamo graph a forward placeholder is."""
    return int(placeholder.meta["desc"].idx)


def tangent_positions(backward: fx.Graph, node: Any) -> dict[str, int]:
    """For each tangent placeholder, its place among the gradients that reach `node`.

    Tangents of mutated inputs are left out.
    """
    from torch._functorch._aot_autograd import descriptors

    metadata = node._forward_cls.metadata
    first_output = metadata.num_mutated_inp_runtime_indices
    next_base = first_output + metadata.num_outputs
    positions = {}
    for placeholder in backward.find_nodes(op="placeholder"):
        source = placeholder.meta.get("desc")
        if not isinstance(source, descriptors.TangentAOTInput):
            continue
        if isinstance(source.output, descriptors.PlainAOTOutput):
            positions[placeholder.name] = first_output + source.output.idx
        elif isinstance(source.output, descriptors.IntermediateBaseAOTOutput):
            positions[placeholder.name] = next_base
            next_base += 1
    return positions


def operator_call(node: fx.Node) -> tuple[Any, dict[str, Any]]:
    """The operator that a node calls, and its arguments by name. Other nodes give `None`.

    That looks through the higher-order ops that restore a random state, or hide a mutation.
    """
    op: Any = node.target
    args, kwargs = node.args, node.kwargs
    if isinstance(op, torch._ops.HigherOrderOperator):
        start = next(
            (i for i, a in enumerate(args[:2]) if isinstance(a, torch._ops.OpOverload)), None
        )
        if start is None:
            return op, {f"arg{position}": value for position, value in enumerate(args)}
        op, args = args[start], args[start + 1 :]
    if not isinstance(op, torch._ops.OpOverload):
        return None, {}
    names = [argument.name for argument in op._schema.arguments]
    given = {**dict(zip(names, args, strict=False)), **kwargs}
    return op, {name: given[name] for name in names if name in given}


def allow_retain_graph(node: Any) -> None:
    """Record that the node's graph donates no buffer. torch takes a missing list for a full one."""
    node._forward_cls.metadata.bw_donated_idxs = []


def has_plain_tangents(node: Any) -> bool:
    """Whether the tangents of a graph's node are all of outputs, and none of a tensor subclass."""
    compiled = node._forward_cls
    return (
        not compiled.maybe_subclass_metadata
        and not compiled.metadata.num_mutated_inp_runtime_indices
    )


def symbols_in(value: Any) -> list[Any]:
    """The sympy symbols in a fake value's sizes and strides, in order of appearance."""
    from torch.fx.experimental.symbolic_shapes import free_symbols

    symbolic = (Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
    return [
        symbol
        for leaf in tree_leaves(value)
        if isinstance(leaf, symbolic)
        for symbol in sorted(free_symbols(leaf), key=str)  # type: ignore[arg-type]
    ]


def symbolic_inputs(values: Iterable[Any]) -> dict[int, Any]:
    """The formulas of those of a graph's fake inputs that are sizes, by their positions."""
    return {at: n.node.expr for at, n in enumerate(values) if isinstance(n, torch.SymInt)}


def is_known(condition: bool | torch.SymBool) -> bool:
    """Whether a condition on sizes holds for all their values. It adds no guard."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def size_formula(size: int | torch.SymInt, names: Mapping[Any, Any]) -> Any:
    """A size as a formula in the symbols that `names` renames, else as its example value."""
    if isinstance(size, int):
        return size
    formula = size.node.expr
    if formula.free_symbols <= names.keys():
        return formula.xreplace(names).expand() if formula.free_symbols else int(formula)
    # A size that depends on data has no example.
    return int(size.node.hint or 0)


# Tracing without Dynamo


def fake_mode() -> Any:
    """A mode whose tensors have shapes and no data. Branching on a value raises."""
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    shapes = ShapeEnv(allow_dynamic_output_shape_ops=False)
    return FakeTensorMode(allow_non_fake_inputs=True, shape_env=shapes)


def outside_tracing() -> contextlib.AbstractContextManager[object]:
    """Run the block on real tensors, whichever dispatch modes are in force."""
    return _disable_current_modes()  # type: ignore[no-any-return, no-untyped-call]


@contextlib.contextmanager
def still_tracing(mode: Any) -> Iterator[None]:
    """Let the compiler's passes find the fake mode of a trace that has ended."""
    with torch._guards.tracing(torch._guards.TracingContext(mode)), _code_on_demand():
        yield


def lazy_module(root: fx.GraphModule, graph: fx.Graph) -> fx.GraphModule:
    """Make a module that generates its Python code only if it is called or asked for that."""
    from torch.fx._lazy_graph_module import _LazyGraphModule

    return _LazyGraphModule(root, graph)


def _code_on_demand() -> contextlib.AbstractContextManager[None]:
    """Let the compiler make lazy modules, as it does under Dynamo. Most are never called."""
    from torch.fx._lazy_graph_module import _use_lazy_graph_module

    return _use_lazy_graph_module(True)


def symbolic_size(mode: Any, name: str, example: int) -> torch.SymInt:
    """A size that stays a symbol, unless the traced code needs it to equal the example."""
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    source = ConstantSource(name)
    symbol = mode.shape_env.create_symbol(example, source, DimDynamic.DYNAMIC)
    return cast(torch.SymInt, mode.shape_env.create_symintnode(symbol, hint=example, source=source))


def depends_on_data(error: BaseException) -> bool:
    """Whether tracing failed because the code needed a fake tensor's values."""
    from torch._subclasses import fake_tensor
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    kinds = fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException
    return isinstance(error, (*kinds, GuardOnDataDependentSymNode))


class _CheckpointTagger(TorchDispatchMode):
    """Tags the ops under a non-reentrant checkpoint for the partitioner, as Dynamo would.

    It passes every node to `tag` too.
    """

    def __init__(self, tag: Callable[[fx.Node], None]) -> None:
        from torch.fx.experimental.proxy_tensor import get_proxy_mode

        super().__init__()
        self._tracing = get_proxy_mode()
        self._regions: dict[Any, int] = {}
        self._tag = tag

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        pack, _ = saved_tensor_hooks() or (None, None)
        if self._tracing is None:
            return op(*args, **(kwargs or {}))
        nodes = self._tracing.tracer.graph.nodes
        count = len(nodes)
        result = op(*args, **(kwargs or {}))
        for node in itertools.islice(reversed(nodes), len(nodes) - count):
            if getattr(pack, "__module__", "") == checkpoint.__name__:
                node.meta["recompute"] = checkpoint.CheckpointPolicy.PREFER_RECOMPUTE
                node.meta["ac_graph_id"] = self._regions.setdefault(pack, len(self._regions))
            self._tag(node)
        return result


def aot_trace(
    function: Callable[..., Any],
    inputs: Sequence[Any],
    *,
    decompose: bool,
    partition: Any,
    tag: Callable[[fx.Node], None],
) -> None:
    """Trace a function's forward and backward on fake tensors, and hand them to `partition`."""
    from torch._functorch.aot_autograd import aot_function

    def tagged(*arguments: Any) -> Any:
        with _CheckpointTagger(tag):
            return function(*arguments)

    decompositions = _inductor_decompositions() if decompose else None
    traced = aot_function(
        tagged, lambda graph, _: graph, partition_fn=partition, decompositions=decompositions
    )
    # Libraries ask for this flag, and then leave out their checks of data, as under Dynamo.
    before, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
    try:
        with torch.enable_grad(), _code_on_demand():
            traced(*inputs)
    finally:
        torch.compiler._is_compiling_flag = before


# Inductor

# With torch's own random kernels, dropout draws what it draws in a plain process. Shape padding
# times products on real, random tensors, which takes memory and shifts those draws.
_INDUCTOR_SETTINGS = {"fallback_random": True, "shape_padding": False}


def _inductor_decompositions() -> dict[Any, Any]:
    from torch._inductor.decomposition import select_decomp_table

    with inductor_settings():
        return dict(select_decomp_table())


def inductor_settings() -> contextlib.AbstractContextManager[None]:
    """Our settings for Inductor. The partitioner reads them too, under any backend."""
    from torch._inductor import config

    return cast(contextlib.AbstractContextManager[None], config.patch(_INDUCTOR_SETTINGS))


def joint_graph_passes(graph: fx.GraphModule) -> fx.GraphModule:
    """Run the passes that Inductor applies before the partition, such as attention fusion."""
    from torch._guards import detect_fake_mode
    from torch._inductor import compile_fx
    from torch._inductor.virtualized import V

    values = tree_leaves([node.meta.get("val") for node in graph.graph.nodes])
    devices = [value.device for value in values if isinstance(value, Tensor)]
    if not devices:
        return graph
    # The patterns are traced for one device, and handles are on the host.
    device = next((device for device in devices if device.type != "cpu"), devices[0])
    with (
        inductor_settings(),
        V.set_fake_mode(detect_fake_mode(values)),
        compile_fx.get_cuda_device_context(graph),
    ):
        return compile_fx._recursive_joint_graph_passes(graph, input_device=device)


def cpp_compilers() -> list[str]:
    """The C++ compilers that Inductor would try."""
    from torch._inductor import config

    names = config.cpp.cxx
    return [names] if isinstance(names, str) else [name for name in names if name]


def inductor_compile(graph: fx.GraphModule, inputs: list[Any]) -> Callable[[list[Any]], Any]:
    """Generate kernels for an ATen graph. Outputs keep the strides of their fake values."""
    from torch._guards import TracingContext, detect_fake_mode, tracing
    from torch._inductor import compile_fx
    from torch._inductor.virtualized import V

    values = [node.meta.get("val") for node in graph.graph.nodes]
    mode: Any = detect_fake_mode(tree_leaves(values)) or torch._subclasses.FakeTensorMode()
    output = graph.graph.output_node()
    # A backward graph returns None for an input without a gradient.
    results: Any = output.args[0]
    visible = [position for position, result in enumerate(results) if isinstance(result, fx.Node)]
    output.meta["user_visible_output_idxs"] = visible
    compile_fx.record_original_output_strides(graph)
    with (
        inductor_settings(),
        tracing(TracingContext(mode)),
        V.set_fake_mode(mode),
        torch._C._DisableAutocast(),
        torch.no_grad(),
    ):
        return compile_fx.compile_fx_inner(graph, inputs)
