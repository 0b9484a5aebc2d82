"""The private interfaces of Dynamo. Its modules take seconds, and load on first use."""

import contextlib
import gc
import re
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from zerograph._torch.clock import compile_clock
from zerograph._torch.modules import has_global_module_hooks

# Tracing makes millions of objects that live on. At Python's threshold of 700 new objects, the
# garbage collector's passes over them take a tenth of its time.
_TRACING_THRESHOLD = 100_000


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
