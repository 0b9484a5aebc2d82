"""The private interfaces of tensors, their storages and their subclasses."""

import contextlib
import functools
import importlib
import types
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T", bound=Tensor)

foreach_add_ = torch._foreach_add_
foreach_mul = torch._foreach_mul
foreach_norm = torch._foreach_norm
foreach_zero_ = torch._foreach_zero_
chunk_cat = torch._chunk_cat
flatten = torch._C._nn.flatten_dense_tensors
make_subclass = Tensor._make_subclass
without_torch_function = torch._C.DisableTorchFunctionSubclass
without_any_torch_function = torch._C.DisableTorchFunction
with_torch_function = torch._C._EnableTorchFunction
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


def allow_foreach(*kinds: type[Tensor]) -> None:
    """Register tensor subclasses for the foreach and fused paths, as `DTensor` registers itself."""
    for name in ("torch.optim.optimizer", "torch.utils._foreach_utils"):
        importlib.import_module(name)._foreach_supported_types.extend(kinds)


def make_wrapper(kind: type[T], like: Tensor, device: torch.device) -> T:
    """An instance of a tensor subclass without memory, with another tensor's geometry and dtype."""
    return Tensor._make_wrapper_subclass(  # type: ignore[no-any-return, attr-defined, unused-ignore]
        kind, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
    )


def make_contiguous_wrapper(kind: type[T], shape: Sequence[Any], like: Tensor) -> T:
    """An instance of a tensor subclass without memory, with another tensor's dtype and device."""
    return Tensor._make_wrapper_subclass(kind, shape, dtype=like.dtype, device=like.device)  # type: ignore[no-any-return, attr-defined, unused-ignore]


def is_fake(tensor: Tensor) -> bool:
    """Whether the tensor is a compiler's stand-in, which has no values."""
    return isinstance(tensor, torch._subclasses.FakeTensor) or tensor.is_meta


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


def watch_all_for_writes(tensors: Sequence[Tensor]) -> None:
    """`watch_for_writes` for many plain tensors or parameters, in a fast loop."""
    with torch.no_grad(), without_torch_function():
        for tensor in tensors:
            try:  # noqa: SIM105
                torch._lazy_clone(tensor)
            except RuntimeError:
                pass


def may_be_written(tensor: Tensor) -> bool:
    """Whether anything took a writable pointer since `watch_for_writes`."""
    return not torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]


def count_as_written(tensor: Tensor) -> None:
    """Take a writable pointer, so that the tensor `may_be_written`."""
    tensor.data_ptr()


def writes_of(tensors: Sequence[Tensor]) -> tuple[list[int], list[int]]:
    """Each tensor's `version`, and the positions of those that `may_be_written`, in fast loops."""
    with without_torch_function():
        watched = list(map(torch._C._is_cow_tensor, tensors))  # type: ignore[attr-defined]
        versions = [tensor._version for tensor in tensors]
    return versions, [position for position, flag in enumerate(watched) if not flag]


def on_meta(tensor: Tensor) -> Tensor:
    """A plain tensor without values, of any tensor's shape and dtype."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
