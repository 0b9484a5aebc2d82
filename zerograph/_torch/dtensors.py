"""DTensors, also those that name the GPU as their device while their rows are on the host."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from zerograph._torch.tensors import aten_overloads, without_torch_function

# The attributes and methods that give or write a view, and have no ATen op that says so.
_ALIASING = "data", "T", "H", "__getitem__", "__setitem__", "cuda"


class _Offloaded(DTensor):
    """The class of a DTensor while its rows are not on the device that it names.

    A view of a DTensor is on the rows' device, and torch refuses to give it the storage of a base
    that is on another. So views are taken of an alias that names the host. torch 2.11 never calls
    the `__torch_dispatch__` of a subclass of DTensor.
    """

    __slots__ = ()

    @classmethod
    def __torch_function__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not all(issubclass(cls, kind) for kind in types):
            return NotImplemented
        name = func.__name__
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")  # type: ignore[attr-defined]
        with torch._C.DisableTorchFunctionSubclass():
            first = args[0] if args else None
            if not (isinstance(first, cls) and _aliases(name)):
                return func(*args, **(kwargs or {}))
            if name in ("detach", "data"):
                # `nn.Parameter` wants the same class, and `p.grad` the same device.
                return dtensor_like(first, first._local_tensor.detach())
            result = func(_Alias.apply(first), *args[1:], **(kwargs or {}))
            if name == "__setitem__":
                torch.autograd.graph.increment_version(first)
            return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A file needs neither this class nor a GPU."""
        return self._twin().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self._twin(), memo)

    def _twin(self) -> Tensor:
        twin = at_its_rows(self).requires_grad_(self.requires_grad)
        vars(twin).update(vars(self))
        return twin


class _Alias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return at_its_rows(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        return gradient


@functools.cache
def _aliases(name: str) -> bool:
    return name in _ALIASING or any(overload.is_view for overload in aten_overloads(name))


def is_dtensor(tensor: object) -> bool:
    """Whether the tensor is a DTensor of no other subclass, wherever its rows are."""
    return type(tensor) in (DTensor, _Offloaded)


def at_its_rows(tensor: Tensor) -> Tensor:
    """The tensor, or if it is offloaded an alias that names the host, outside autograd."""
    if not isinstance(tensor, DTensor) or tensor._local_tensor.device == tensor.device:
        return tensor
    return dtensor_like(tensor, tensor._local_tensor, tensor._local_tensor.device)


def plain_dtensor(tensor: DTensor) -> DTensor:
    """An alias of the class `DTensor` itself, outside autograd."""
    return DTensor(tensor._local_tensor, tensor._spec, requires_grad=False)


def is_sharded_alike(first: DTensor, second: DTensor) -> bool:
    """Whether both have the same shape, and the same placements over the same ranks."""
    one, other = first._spec, second._spec
    if one is other:
        return True
    if (one.shape, one.placements) != (other.shape, other.placements):
        return False
    return one.mesh is other.mesh or one.mesh.mesh.tolist() == other.mesh.mesh.tolist()


def dtensor_dims(tensor: DTensor) -> int:
    """The number of a DTensor's dimensions, without a call of its `__torch_function__`."""
    return tensor._local_tensor.dim()


def local_tensor(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, or a plain tensor's data, outside autograd."""
    if isinstance(tensor, DTensor):
        return tensor._local_tensor
    if not isinstance(tensor, torch.nn.Parameter) or hasattr(tensor, "stands_in"):
        return tensor.detach()
    with without_torch_function():
        return tensor.detach()


def dtensor_like(template: DTensor, local: Tensor, device: torch.device | None = None) -> DTensor:
    """A DTensor with the template's shape and placement, at a tenth of `from_local`'s cost.

    It names `device`, by default the template's, wherever `local` is. A template with an
    `adopt_dtensor` method passes its class on.
    """
    with without_torch_function():
        spec, device = template._spec, device or template.device
    if spec.tensor_meta is not None and local.dtype != spec.tensor_meta.dtype:
        spec = spec.shallow_copy_with_tensor_meta(spec.tensor_meta._replace(dtype=local.dtype))
    is_there = local.device == device
    # `__init__` does nothing, slowly.
    result = DTensor.__new__(
        DTensor, local if is_there else stand_in(local, device), spec, requires_grad=False
    )
    if not is_there:
        replace_local(result, local)
    if hasattr(template, "adopt_dtensor"):
        template.adopt_dtensor(result)
    return result


def accumulate_locally(parameter: Tensor, accumulator: Any) -> None:
    """Keep autograd from gathering the first gradient of a parameter with uneven shards.

    It copies that with `new_empty_strided`, which torch 2.11 replicates for such shards. So it is
    given zeros to add to.
    """
    if not isinstance(parameter, DTensor):
        return

    def start_from_zero(gradients: tuple[Tensor | None]) -> None:
        if isinstance(gradients[0], DTensor) and parameter.grad is None:
            parameter.grad = dtensor_like(parameter, torch.zeros_like(local_tensor(gradients[0])))

    if parameter._local_tensor.numel() * parameter.device_mesh.size() != parameter.numel():
        accumulator.register_prehook(start_from_zero)


def forget_accumulator(parameter: Tensor) -> None:
    """Make the next use of a leaf get a new `AccumulateGrad`, as a change of its dtype does."""
    with without_torch_function():
        local = local_tensor(parameter)
        other = local.new_empty((), dtype=torch.cdouble)
        pair = other.expand(local.shape), local
        if isinstance(parameter, DTensor):
            pair = dtensor_like(parameter, pair[0]), dtensor_like(parameter, local)
        for data in pair:
            parameter.data = data


def stand_in(tensor: Tensor, device: torch.device) -> Tensor:
    """One element on a device, in the tensor's shape and dtype."""
    return torch.empty((), dtype=tensor.dtype, device=device).expand(tensor.shape)


def replace_local(tensor: Tensor, local: Tensor) -> None:
    """Change where this rank's part lies. A DTensor goes on naming its mesh's device."""
    if not isinstance(tensor, DTensor):
        with without_torch_function():
            tensor.data = local
        return
    tensor._local_tensor = local
    if is_dtensor(tensor):
        tensor.__class__ = DTensor if local.device == tensor.device else _Offloaded


def replace_data(tensor: Tensor, data: Tensor) -> None:
    """`tensor.data = data`, which DTensor alone would apply to its wrapper only."""
    with without_torch_function():
        tensor.data = data
    if isinstance(tensor, DTensor) and isinstance(data, DTensor):
        tensor._spec = data._spec
        replace_local(tensor, data._local_tensor)


def cut_of(placement: Placement) -> tuple[int, int] | None:
    """The dimension that a placement splits, and into how many pieces that is cut beforehand."""
    if isinstance(placement, Shard | _StridedShard):
        return placement.dim, int(getattr(placement, "split_factor", 1))
    return None


def shard_placement(dim: int, earlier_pieces: int) -> Placement:
    """The placement of a split that comes after a later mesh dimension's, as in FSDP2."""
    return _StridedShard(dim, split_factor=earlier_pieces) if earlier_pieces > 1 else Shard(dim)


def dtensor_spec(tensor: DTensor) -> Any:
    """All that a DTensor has beside this rank's part."""
    return tensor._spec


def dtensor_of(spec: Any, local: Tensor) -> DTensor:
    """Undo `dtensor_spec`."""
    return DTensor(local, spec, requires_grad=False)
