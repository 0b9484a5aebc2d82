"""The private interfaces of tensors, modules, autograd, optimizers and collectives."""

import collections
import contextlib
import functools
import importlib
import threading
import traceback
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn
from torch._functorch import pyfunctorch
from torch.autograd.graph import Node
from torch.nn.utils import parametrize, stateless
from torch.utils import _python_dispatch, checkpoint

T = TypeVar("T", bound=Tensor)

_OWN_HOOK = -1

# Tensors and storages

foreach_add_ = torch._foreach_add_
foreach_mul = torch._foreach_mul
foreach_norm = torch._foreach_norm
foreach_zero_ = torch._foreach_zero_
chunk_cat = torch._chunk_cat
without_torch_function = torch._C.DisableTorchFunctionSubclass
without_any_torch_function = torch._C.DisableTorchFunction
call_without_torch_function: Any = torch._C._disabled_torch_function_impl


@functools.cache
def without_override(func: Any) -> Any:
    """A copy of one of torch's Python functions that does not hand itself to a tensor subclass.

    Unlike `without_torch_function`, this leaves the functions that it calls as they are.
    """
    checks = "has_torch_function", "has_torch_function_unary", "has_torch_function_variadic"
    names = func.__globals__ | dict.fromkeys(checks, lambda *_: False)
    copy = types.FunctionType(func.__code__, names, None, func.__defaults__, func.__closure__)
    copy.__kwdefaults__ = func.__kwdefaults__
    return copy


def aten_overloads(name: str) -> list[Any]:
    """The overloads of the ATen operator with this name, if there is one."""
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return []
    return [getattr(packet, overload) for overload in packet.overloads()]


def allow_foreach(kind: type[Tensor]) -> None:
    """Register a tensor subclass for the foreach and fused paths, as `DTensor` registers itself."""
    for name in ("torch.optim.optimizer", "torch.utils._foreach_utils"):
        importlib.import_module(name)._foreach_supported_types.append(kind)


def make_wrapper(kind: type[T], like: Tensor, device: torch.device) -> T:
    """An instance of a tensor subclass without memory, with another tensor's geometry and dtype."""
    return Tensor._make_wrapper_subclass(  # type: ignore[no-any-return, attr-defined, unused-ignore]
        kind, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
    )


def has_own_dispatch(tensor: Tensor) -> bool:
    """Whether the tensor's class computes its ops itself, so that its memory may mean anything."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def same_storage(first: Tensor, second: Tensor) -> bool:
    """Whether both start at the same element of one storage, or are meta views of one."""
    shared = storage_id(first.untyped_storage()) == storage_id(second.untyped_storage())
    return shared and (first.is_meta or first.storage_offset() == second.storage_offset())


def copy_many(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Copy each source into its destination, in one launch for each pair of dtypes."""
    groups: dict[Any, tuple[list[Tensor], list[Tensor]]] = {}
    for destination, source in pairs:
        if source.device != destination.device:
            destination.copy_(source)
        elif source.numel():
            destinations, sources = groups.setdefault((destination.dtype, source.dtype), ([], []))
            destinations.append(destination)
            sources.append(source)
    for destinations, sources in groups.values():
        torch._foreach_copy_(destinations, sources)


def make_subclass(kind: type[T], data: Tensor) -> T:
    """An instance of a tensor subclass in the storage of `data`."""
    return Tensor._make_subclass(kind, data)


def version(tensor: Tensor) -> int:
    """How often autograd has seen the tensor change in place."""
    if type(tensor) is Tensor:
        return tensor._version
    with without_torch_function():
        return tensor._version


def view_base(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def storage_id(storage: torch.UntypedStorage) -> int:
    """An identity that all views of one allocation share, also when they are fake."""
    return int(storage._cdata)


def is_unreferenced(storage: torch.UntypedStorage) -> bool:
    """Whether no tensor points into the storage."""
    return bool(torch._C._storage_Use_Count(storage._cdata) == 1)


def is_unshared(tensor: Tensor) -> bool:
    """Whether no other tensor points into its storage."""
    storage = tensor.untyped_storage()
    return bool(torch._C._storage_Use_Count(storage._cdata) == 2)


def is_sole_owner(tensor: Tensor) -> bool:
    """Whether the tensor fills its storage in order, and no other tensor points into it."""
    fills = tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes
    return fills and is_unshared(tensor)


def watch_for_writes(tensor: Tensor) -> None:
    """Make the storage copy-on-write. With the clone dropped, a write clears that for free."""
    # Storages that torch did not allocate refuse, and so count as always written.
    with contextlib.suppress(RuntimeError):
        torch._lazy_clone(tensor)


def may_be_written(tensor: Tensor) -> bool:
    """Whether anything took a writable pointer since `watch_for_writes`."""
    return not torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]


def with_torch_function() -> Any:
    """Let subclasses override torch functions again, inside a call that has turned that off."""
    return torch._C._EnableTorchFunction()


def on_meta(tensor: Tensor) -> Tensor:
    """A plain tensor without values, of any tensor's shape and dtype."""
    return torch.empty(
        tensor.shape, dtype=tensor.dtype, device="meta", requires_grad=tensor.requires_grad
    )


# Modules


def has_global_module_hooks() -> bool:
    """Whether a hook is registered on all modules."""
    return bool(nn.modules.module._has_any_global_hook())  # type: ignore[no-untyped-call]


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's live table of parameters."""
    return module._parameters


def set_own_parameters(module: nn.Module, table: dict[str, Any]) -> None:
    """Give the module another table of parameters."""
    vars(module)["_parameters"] = table


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """The module's live table of buffers."""
    return module._buffers


def own_modules(module: nn.Module) -> dict[str, Any]:
    """The module's live table of children, repeated ones included."""
    return module._modules


def hide_hooks(module: nn.Module, keep: Callable[[Any], bool]) -> None:
    """Give the module new tables with fewer hooks. The caller has its `vars`, to put them back."""
    for name in ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"):
        hooks = vars(module)[name].items()
        vars(module)[name] = collections.OrderedDict(pair for pair in hooks if keep(pair[1]))


def reset_method(module: nn.Module) -> Callable[[], None] | None:
    """The method that gives a module's own tensors their first values."""
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def is_compiled_wrapper(module: nn.Module) -> bool:
    """Whether `torch.compile` returned this module."""
    return isinstance(module, torch._dynamo.OptimizedModule)


def in_functional_call() -> bool:
    """Whether `torch.func.functional_call` has put other tensors into some module."""
    code = stateless._functional_call.__code__
    return any(frame.f_code is code for frame, _ in traceback.walk_stack(None))


def module_class_under_parametrizations(module: nn.Module) -> type:
    """The module's class, without the subclass that torch adds for its parametrizations."""
    kind = type(module)
    return kind.__bases__[0] if kind.__module__ == parametrize.__name__ else kind


def set_class_under_parametrizations(module: nn.Module, base: type) -> None:
    """Change the module's class. The one for its parametrizations stays on top, as torch needs."""
    kind = type(module)
    if module_class_under_parametrizations(module) is not kind:
        base = type(kind.__name__, (base,), dict(vars(kind)))
    module.__class__ = base


# Autograd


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
    stacks: tuple[list[Any], ...]  # of saved-tensor hooks, function modes and dispatch modes


def take_thread_state(devices: Iterable[str]) -> ThreadState:
    """Return this thread's state, and empty its stacks and its cache of casts."""
    hooks = []
    while (top := saved_tensor_hooks()) is not None:
        hooks.append(top)
        torch._C._autograd._pop_saved_tensors_default_hooks()
    functions = [
        torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())
    ]
    dispatches = [_python_dispatch._pop_mode() for _ in range(torch._C._len_torch_dispatch_stack())]
    torch.clear_autocast_cache()
    return ThreadState(
        (torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()),
        {d: (torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in devices},
        torch.is_autocast_cache_enabled(),
        (hooks, functions, dispatches),
    )


def restore_thread_state(state: ThreadState) -> None:
    """Put a state in force, on a thread whose own has been taken."""
    torch._C._set_grad_enabled(state.grad_modes[0])
    torch._C._set_fwd_grad_enabled(state.grad_modes[1])
    for device, (enabled, dtype) in state.autocast.items():
        torch.set_autocast_enabled(device, enabled)
        torch.set_autocast_dtype(device, dtype)
    torch.set_autocast_cache_enabled(state.caches_casts)
    hooks, functions, dispatches = map(reversed, state.stacks)
    for pair in hooks:
        torch._C._autograd._push_saved_tensors_default_hooks(*pair)
    for mode in functions:
        torch._C._push_on_torch_function_stack(mode)
    for mode in dispatches:
        _python_dispatch._push_mode(mode)


def sequence_number(node: Node) -> int:
    """The number by which autograd orders its nodes."""
    return node._sequence_nr()


def forward_hooks(module: nn.Module) -> list[Any]:
    """The hooks around the module's forward and backward."""
    tables = module._forward_pre_hooks, module._forward_hooks, module._backward_hooks
    return [hook for table in (*tables, module._backward_pre_hooks) for hook in table.values()]


def in_checkpoint() -> bool:
    """Whether this is a checkpoint's recomputation, or the forward of a non-reentrant one."""
    pack = torch._C._autograd._top_saved_tensors_default_hooks(True)
    while pack is not None and hasattr(pack[0], "outer_hooks"):
        pack = pack[0].outer_hooks
    return in_backward() or (pack is not None and pack[0].__module__ == checkpoint.__name__)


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


def outside_autograd() -> contextlib.AbstractContextManager[object]:
    """Record no gradients, and make no inference tensors. In a graph, that holds already."""
    if torch.is_grad_enabled() or torch.is_inference_mode_enabled():
        return _outside_autograd()
    return contextlib.nullcontext()


@contextlib.contextmanager
def _outside_autograd() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad():
        yield


def flatten(tensors: list[Tensor]) -> Tensor:
    """The tensors' elements, one after the other, in one call."""
    return torch._C._nn.flatten_dense_tensors(tensors)


def next_sequence_number() -> int:
    """The number that this thread's next autograd node will get."""
    return int(torch.autograd._get_sequence_nr())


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


# Optimizers


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Whether this optimizer has hooks of its own around its step."""
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def mark_stepped(optimizer: Any) -> None:
    """Tell its schedulers that the optimizer has stepped."""
    optimizer._opt_called = True


# Checkpoints


def checkpoint_place(file_name: str, offset: int, length: int) -> Any:
    """Where a chunk lies, as `torch.distributed.checkpoint` notes it in its metadata."""
    from torch.distributed.checkpoint import filesystem

    return filesystem._StorageInfo(file_name, offset, length)
