"""The private interfaces of autograd, and of the modes that torch keeps for each thread."""

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch._functorch import pyfunctorch
from torch.autograd.graph import Node
from torch.utils import _python_dispatch, checkpoint

from zerograph._torch.tensors import without_torch_function

_OWN_HOOK = -1


def in_functorch() -> bool:
    """Whether a transform of `torch.func`, such as `grad` or `vmap`, is running."""
    return bool(torch._C._are_functorch_transforms_active())


def outside_functorch() -> contextlib.AbstractContextManager[object]:
    """Hide ops from the running transforms of `torch.func`."""
    if not in_functorch():
        return contextlib.nullcontext()
    return pyfunctorch.temporarily_clear_interpreter_stack()  # type: ignore[no-any-return, no-untyped-call]


def outside_functorch_at_both_ends(
    context: contextlib.AbstractContextManager[None],
) -> contextlib.AbstractContextManager[None]:
    """Enter and leave a context outside the running transforms, and run its block inside them."""
    return _both_ends_outside(context) if in_functorch() else context


@contextlib.contextmanager
def _both_ends_outside(context: contextlib.AbstractContextManager[None]) -> Iterator[None]:
    restore: Any = pyfunctorch.temporarily_restore_interpreter_stack
    with outside_functorch() as stack, context, restore(stack):
        yield


def in_backward() -> bool:
    """Whether the autograd engine is running on this thread."""
    return bool(torch._C._current_graph_task_id() != -1)


def running_custom_function() -> Any:
    """The node of the custom autograd function whose backward is running on this thread, if any."""
    node = torch._C._current_autograd_node()
    return node if isinstance(node, torch.autograd.function.BackwardCFunction) else None


def can_hook_saved_tensors() -> bool:
    """Whether saved-tensor hooks are allowed, which they are not under `torch.func.grad`."""
    return bool(torch._C._autograd._saved_tensors_hooks_is_enabled())  # type: ignore[attr-defined]


def is_foreign_thread() -> bool:
    """Whether C++ code has started this thread, as autograd does for each device."""
    return isinstance(threading.current_thread(), threading._DummyThread)


def is_profiling() -> bool:
    """Whether torch's profiler is recording this thread."""
    return bool(torch._C._autograd._profiler_enabled())


def after_backward(callback: Callable[[], None]) -> None:
    """Call this when the running backward has ended without an error."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def will_execute(node: Node) -> bool:
    """Whether the running backward reaches the node. Raises on a leaf of `autograd.grad`."""
    return bool(torch._C._will_engine_execute_node(node))  # type: ignore[attr-defined]


def gradient_hooks(tensor: Tensor) -> tuple[list[Any], list[Any]]:
    """The user's hooks on the tensor that run before and after accumulation."""
    with without_torch_function():
        before, after = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    users = [hook for key, hook in before.items() if key != _OWN_HOOK] if before else []
    return users, list(after.values()) if after else []


def set_first_gradient_hook(tensor: Tensor, hook: Callable[[Any], Any] | None) -> None:
    """Set or remove zerograph's one hook on a leaf's gradient, which runs before the user's."""
    if hook is not None:
        tensor.register_hook(hook).remove()
    hooks: Any = {} if tensor._backward_hooks is None else tensor._backward_hooks
    users = {key: hooks.pop(key) for key in list(hooks)}
    users.pop(_OWN_HOOK, None)
    if hook is not None:
        hooks[_OWN_HOOK] = torch.utils.hooks.unserializable_hook(hook)  # type: ignore[no-untyped-call]
    hooks.update(users)


class _NoticingHooks(OrderedDict[int, Any]):
    callbacks: tuple[Callable[[], None], ...] = ()

    def __setitem__(self, key: int, hook: Any) -> None:
        for callback in self.callbacks:
            callback()
        super().__setitem__(key, hook)


def before_gradient_hook(tensor: Tensor, callback: Callable[[], None]) -> None:
    """Call this whenever a tensor that is no leaf is about to get a hook, or now if it has one."""
    hooks = tensor._backward_hooks
    if hooks:
        callback()
        return
    if not isinstance(hooks, _NoticingHooks):
        hooks = tensor._backward_hooks = _NoticingHooks()
        tensor.grad_fn._register_hook_dict(tensor)  # type: ignore[union-attr]
    hooks.callbacks += (callback,)


def rng_state(device: torch.device) -> Tensor:
    """Return the states of the host's random generator and of the device's, as one byte tensor."""
    host = torch.get_rng_state()
    return torch.cat([host, torch.cuda.get_rng_state(device)]) if device.type == "cuda" else host


def set_rng_state(state: Tensor, device: torch.device) -> None:
    """Restore what `rng_state` has returned."""
    size = len(torch.get_rng_state())
    torch.set_rng_state(state[:size].clone())
    if device.type == "cuda":
        torch.cuda.set_rng_state(state[size:].clone(), device)


def saved_tensor_hooks() -> tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]] | None:
    """The pack and unpack hooks in force."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


@contextlib.contextmanager
def outer_saved_tensor_hooks() -> Iterator[None]:
    """Take the innermost pack and unpack hooks out of force for the length of the block."""
    pack, unpack = torch._C._autograd._top_saved_tensors_default_hooks(True)
    torch._C._autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        torch._C._autograd._push_saved_tensors_default_hooks(pack, unpack)


class ThreadState(NamedTuple):
    """What torch keeps for each thread, and a forward may change."""

    grad_modes: tuple[bool, bool]
    autocast: dict[str, tuple[bool, torch.dtype]]
    caches_casts: bool
    stacks: tuple[list[Any], ...]  # the saved-tensor hooks, function modes and dispatch modes


def take_thread_state(devices: Iterable[str]) -> ThreadState:
    """Return this thread's state, and empty its stacks and its cache of casts."""
    hooks = []
    while (top := saved_tensor_hooks()) is not None:
        hooks.append(top)
        torch._C._autograd._pop_saved_tensors_default_hooks()
    dispatches = [_python_dispatch._pop_mode() for _ in range(torch._C._len_torch_dispatch_stack())]
    torch.clear_autocast_cache()
    return ThreadState(
        (torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()),
        {d: (torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in devices},
        torch.is_autocast_cache_enabled(),
        (hooks, _swap_function_modes([]), dispatches),
    )


def restore_thread_state(state: ThreadState) -> None:
    """Put a state in force, on a thread whose own has been taken."""
    torch._C._set_grad_enabled(state.grad_modes[0])
    torch._C._set_fwd_grad_enabled(state.grad_modes[1])
    for device, (enabled, dtype) in state.autocast.items():
        torch.set_autocast_enabled(device, enabled)
        torch.set_autocast_dtype(device, dtype)
    torch.set_autocast_cache_enabled(state.caches_casts)
    hooks, functions, dispatches = state.stacks
    for pair in reversed(hooks):
        torch._C._autograd._push_saved_tensors_default_hooks(*pair)
    for mode in reversed(dispatches):
        _python_dispatch._push_mode(mode)
    _swap_function_modes(functions)


def _swap_function_modes(modes: list[Any]) -> list[Any]:
    """Put these function modes in force, outermost first, and return those that were."""
    count = torch._C._len_torch_function_stack()
    before = [torch._C._pop_torch_function_stack() for _ in range(count)]
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)
    return before[::-1]


def sequence_number(node: Node) -> int:
    """The number by which autograd orders its nodes."""
    return node._sequence_nr()


def in_checkpoint() -> bool:
    """Whether this is a checkpoint's recomputation, or the forward of a non-reentrant one."""
    return in_backward() or under_checkpoint_hooks()


def under_checkpoint_hooks() -> bool:
    """Whether a non-reentrant checkpoint takes the saved tensors, or its recomputation."""
    pack: Any = saved_tensor_hooks()
    while pack is not None and hasattr(pack[0], "outer_hooks"):
        pack = pack[0].outer_hooks
    return pack is not None and pack[0].__module__ == checkpoint.__name__


def outside_selective_checkpoint() -> contextlib.AbstractContextManager[object]:
    """Hide ops from a selective checkpoint, which wants the same ones in its recomputation."""
    mode = _python_dispatch._get_current_dispatch_mode()
    if isinstance(mode, checkpoint._CachingTorchDispatchMode | checkpoint._CachedTorchDispatchMode):
        return _python_dispatch._pop_mode_temporarily()  # type: ignore[no-any-return]
    return contextlib.nullcontext()


def without_mode(mode: object) -> contextlib.AbstractContextManager[object]:
    """Take this function mode out of force for the length of the block, if it is the innermost."""
    if mode is None or torch.overrides._get_current_function_mode() is not mode:  # type: ignore[no-untyped-call]
        return contextlib.nullcontext()
    return torch.overrides._pop_mode_temporarily()  # type: ignore[no-any-return]


def without_modes(kind: type) -> contextlib.AbstractContextManager[object]:
    """Take the function modes of this class out of force for the length of the block."""
    return (
        _without_modes(kind) if torch._C._len_torch_function_stack() else contextlib.nullcontext()
    )


@contextlib.contextmanager
def _without_modes(kind: type) -> Iterator[None]:
    before = _swap_function_modes([])
    _swap_function_modes([mode for mode in before if not isinstance(mode, kind)])
    try:
        yield
    finally:
        _swap_function_modes(before)


def outside_autograd() -> contextlib.AbstractContextManager[object]:
    """Record no gradients, and make no inference tensors. In a graph, that holds already."""
    if torch.is_grad_enabled() or torch.is_inference_mode_enabled():
        return _outside_autograd()
    return contextlib.nullcontext()


@contextlib.contextmanager
def _outside_autograd() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad():
        yield


def has_storage(value: Any) -> bool:
    return isinstance(value, Tensor) and torch._C._has_storage(value)


def identity(value: Any) -> Any:
    """Return what is equal for a tensor's aliases, until it is written to or freed."""
    if not isinstance(value, Tensor):
        return value
    writes = value.is_inference() or value._version
    start = value.untyped_storage()._cdata, value.storage_offset()
    return *start, value.shape, value.stride(), writes


def next_sequence_number() -> int:
    """The number that this thread's next autograd node will get."""
    return int(torch.autograd._get_sequence_nr())


def running_sequence_number() -> int:
    """The number of the autograd node whose backward is running on this thread, or else -1."""
    node = torch._C._current_autograd_node()
    return -1 if node is None else int(node._sequence_nr())


def find_graph_node(tensors: Sequence[Any], since: int) -> Node | None:
    """The autograd node that a compiled graph made, at or after sequence number `since`."""
    pending = [value.grad_fn for value in tensors if isinstance(value, Tensor)]
    while pending:
        node: Any = pending.pop()
        if node is None or node._sequence_nr() < since:
            continue
        if hasattr(getattr(node, "_forward_cls", None), "_aot_id"):
            return cast(Node, node)
        pending.extend(parent for parent, _ in node.next_functions)
    return None
