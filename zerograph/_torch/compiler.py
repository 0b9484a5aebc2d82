"""The private interfaces of the compiler. Its modules take seconds, and load on first use."""

import contextlib
import copy
import gc
import itertools
import re
import traceback
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from zerograph._torch.autograd import saved_tensor_hooks, without_modes
from zerograph._torch.clock import compile_clock
from zerograph._torch.modules import has_global_module_hooks

# Tracing makes millions of objects that live on. At Python's threshold of 700 new objects, the
# garbage collector's passes over them take a tenth of its time.
_TRACING_THRESHOLD = 100_000
# The releases of torch on which AOTAutograd's second stage is known to run twice on one trace.
_RECOMPILING_RELEASES = "2.11.", "2.13.", "2.15."

# Dynamo


def skip_frame(code: types.CodeType) -> None:
    """Never compile this code as a frame of its own. Dynamo still inlines it."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(code)


def skip_frame_and_callees(code: types.CodeType) -> None:
    """Compile neither this code nor what it calls, at no cost for each call. It can be inlined."""
    from torch._dynamo.eval_frame import set_code_exec_strategy
    from torch._dynamo.types import FrameAction, FrameExecStrategy

    set_code_exec_strategy(code, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))


def prefer_dynamic(tensor: Tensor, dim: int) -> None:
    """Make Dynamo take this size as a symbol from its first trace on, where it can."""
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


@contextlib.contextmanager
def dynamic_size(size: int | None) -> Iterator[None]:
    """Make Dynamo take each size of this value as a symbol. torch 2.11 has no such setting."""
    config: Any = torch.compiler.config
    before = None if size is None else getattr(config, "dynamic_values", None)
    if before is None or not torch._dynamo.config.automatic_dynamic_shapes:
        yield
        return
    config.dynamic_values = f"{before},{size}"
    try:
        yield
    finally:
        config.dynamic_values = before


def is_traceable(kind: type) -> bool:
    """Whether Dynamo may put a tensor subclass into its graphs."""
    return kind not in torch._dynamo.config.nontraceable_tensor_subclasses


def set_traceable(kind: type, traceable: bool) -> None:
    """Let Dynamo put a tensor subclass into its graphs, or make it treat it as any other object."""
    untraceable = torch._dynamo.config.nontraceable_tensor_subclasses
    (untraceable.discard if traceable else untraceable.add)(kind)


def run_frame_eagerly(reason: Exception) -> Exception:
    """The exception with which a backend makes Dynamo leave the frame uncompiled."""
    return torch._dynamo.exc.SkipFrame(str(reason))


def is_never_compiled(function: object) -> bool:
    """Whether the function is under `torch.compiler.disable`."""
    return bool(getattr(function, "_torchdynamo_disable", False))


@contextlib.contextmanager
def tracing_settings(graphs: int) -> Iterator[None]:
    """Dynamo's settings for a forward, in which one piece of code may need so many graphs."""
    # `config.patch` would leave a context variable behind at each call.
    config: Any = torch._dynamo.config
    before = config.recompile_limit, config.accumulated_recompile_limit
    config.recompile_limit, config.accumulated_recompile_limit = (max(graphs, n) for n in before)
    # By default, a graph that was traced without hooks also runs for modules that have some.
    skips, config.skip_nnmodule_hook_guards = config.skip_nnmodule_hook_guards, False
    # That check of a graph's first call fails on any tensor subclass among its inputs.
    aot: Any = torch._functorch.config
    checks, aot.check_custom_op_aliasing = aot.check_custom_op_aliasing, False
    try:
        yield
    finally:
        aot.check_custom_op_aliasing = checks
        config.recompile_limit, config.accumulated_recompile_limit = before
        config.skip_nnmodule_hook_guards = skips


def runs_eagerly() -> bool:
    """Whether the script has switched Dynamo off, or has hooks that its guards would miss."""
    is_off = (
        torch._dynamo.config.disable or torch._dynamo.eval_frame._stance.stance == "force_eager"
    )
    return is_off or has_global_module_hooks()


def error_on_graph_break() -> contextlib.AbstractContextManager[None]:
    """Make a trace raise one of `tracing_errors` at a graph break, and trace as it else would."""
    return torch._dynamo.error_on_graph_break(True)  # type: ignore[return-value]


def tracing_errors() -> tuple[type[Exception], ...]:
    return torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit


@contextlib.contextmanager
def oldest_graph_first() -> Iterator[None]:
    """Of the graphs that fit a call, take the oldest, so that equal calls always get one graph."""
    # This has no getter, so the end restores torch's default.
    set_lru = torch._C._dynamo.eval_frame._set_lru_cache  # type: ignore[attr-defined]
    set_lru(False)
    try:
        yield
    finally:
        set_lru(True)


@contextlib.contextmanager
def before_tracing(callback: Callable[[], None]) -> Iterator[None]:
    """Call this whenever Dynamo is about to trace a frame, and run the trace under `compiling`."""
    handler, trace = torch._dynamo.callback_handler, contextlib.ExitStack()

    @handler.register_start_callback
    def registered(start: Any) -> None:
        trace.enter_context(compiling())
        # Tuning a kernel counts as a start too.
        if start.callback_trigger.name == "DYNAMO":
            callback()

    ended = handler.register_end_callback(lambda _: trace.close())
    try:
        yield
    finally:
        trace.close()
        # `torch._dynamo.reset` drops all callbacks.
        with contextlib.suppress(ValueError):
            handler.remove_start_callback(registered)
            handler.remove_end_callback(ended)


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Count the block's time as the compiler's, and collect garbage rarely in it."""
    threshold = gc.get_threshold()[0]
    # The script may have its own setting, or another thread may be compiling.
    is_low = 0 < threshold < _TRACING_THRESHOLD
    try:
        if is_low:
            gc.set_threshold(_TRACING_THRESHOLD)
        with compile_clock:
            yield
    finally:
        if is_low:
            gc.set_threshold(threshold)


def recompile_reason() -> str | None:
    """The guard that failed, if the frame that Dynamo is about to trace has a graph already."""
    from torch._dynamo.utils import get_metrics_context

    reason = get_metrics_context()._metrics.get("recompile_reason")
    # The frame's number comes first, and a stack trace may follow.
    return reason and re.sub(r"^[\d/]+: ", "", reason).splitlines()[0]  # type: ignore[no-any-return]


def is_unguarded_attribute(name: str, value: object) -> bool:
    """Whether Dynamo has read the value from an attribute of this name, and not looked at it yet.

    Asking adds no guard on the value. Outside a trace the answer is no. The name comes first,
    since torch 2.11 guards on the first argument of any function that it inlines.
    """
    answer = False
    if torch.compiler.is_dynamo_compiling():
        from torch._dynamo.comptime import comptime

        comptime(_answer_for_attribute)
    return answer


def _answer_for_attribute(_: object) -> None:
    from torch._dynamo.variables import ConstantVariable, LazyVariableTracker

    variables = _translator().symbolic_locals
    value, name = variables["value"], variables["name"].as_python_constant()
    # `isinstance` would look at the value.
    if issubclass(type(value), LazyVariableTracker) and not value.is_realized():
        source = value.source
        while not hasattr(source, "member") and type(source).__name__.endswith("NNModuleSource"):
            source = source.base
        variables["answer"] = ConstantVariable.create(getattr(source, "member", None) == name)


def traced_under_mode(mode: object, body: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the body of a higher-order op, so that Dynamo traces it under a function mode.

    A mode that handles such an op is out of force in its body, and a body may not enter one.
    """
    from torch._dynamo.comptime import comptime

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        entered = mode  # noqa: F841, `_push_mode` reads it
        comptime(_push_mode)
        result = body(*args, **kwargs)
        comptime(_pop_mode)
        return result

    return wrapper


def _push_mode(_: object) -> None:
    translator = _translator()
    mode = translator.symbolic_locals["entered"]
    translator.symbolic_torch_function_state.push_torch_function_mode(mode)


def _pop_mode(_: object) -> None:
    _translator().symbolic_torch_function_state.pop_torch_function_mode()


def _translator() -> Any:
    """Return Dynamo's interpreter of the function that it is tracing or inlining now."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().output.current_tx


def is_compiler_code(code: types.CodeType) -> bool:
    """Whether a thread that runs this code is tracing or building kernels."""
    return code.co_filename.endswith(("_dynamo/convert_frame.py", "_inductor/compile_fx.py"))


def backend_failure(error: BaseException) -> BaseException | None:
    """The exception of ours that Dynamo wrapped in `error`."""
    return getattr(error, "inner_exception", None)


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
