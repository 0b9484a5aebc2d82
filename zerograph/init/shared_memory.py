"""Finds the tensors of a model that share memory, which sharding would untie."""

import types
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from zerograph import _torch
from zerograph.capture.lookup import current
from zerograph.config import Config
from zerograph.errors import UnsupportedError
from zerograph.offload import files
from zerograph.quantized.codecs import has_codec
from zerograph.tensors import shards
from zerograph.tensors.sharded_tensor import ShardedTensor, ShardedView, copied_from


def tied_parameters(model: nn.Module, config: Config) -> list[tuple[str, str]]:
    """List the pairs of parameters that go on sharing memory, or raise for any that could not."""
    named = list(_named_tensors(model.named_modules()))
    names = {id(tensor): name for name, tensor in named}
    for name, tensor in named:
        # `tensor.data = p.data` could only copy a sharded `p`.
        if (link := copied_from.get(tensor)) and id(link.master()) in names:
            raise _untied(names[id(link.master())], name)
        with _torch.without_any_torch_function():
            if _place_of(tensor) == (tensor.device, 0):
                raise UnsupportedError(
                    f"'{name}' has no memory, as after an assignment of a sharded tensor to its "
                    "'data'. Assign that tensor's full_tensor()."
                )
    parameters = {id(current(parameter)) for parameter in model.parameters()}
    offloads = config.stage > 0 and (config.offload_optimizer or config.offload_param)
    pairs = []
    for pair in _overlapping(tensor for _, tensor in named):
        first, second = (names[id(tensor)] for tensor in pair)
        if parameters.isdisjoint(map(id, pair)):
            continue
        can_tie = config.stage < 3 and not offloads and parameters.issuperset(map(id, pair))
        if not (can_tie and _are_alike(*pair)):
            raise _untied(first, second)
        pairs.append((first, second))
    return pairs


def sharing_memory(modules: Iterable[nn.Module]) -> set[int]:
    """Return the ids of the modules' own tensors that have an element in common with another."""
    tensors = (tensor for _, tensor in _named_tensors(("", module) for module in modules))
    return {id(tensor) for pair in _overlapping(tensors) for tensor in pair}


def assign(buffer: Tensor, value: Tensor) -> None:
    """Give a buffer this value and its device. On that device, it goes on sharing its memory."""
    is_plain = buffer.layout == torch.strided and not _torch.has_own_dispatch(buffer)
    # Memory that torch did not allocate may be the pages of a file.
    can_stay = is_plain and buffer.device == value.device and buffer.untyped_storage().resizable()
    if not can_stay or _torch.is_unshared(buffer) or 0 in buffer.stride():
        buffer.data = value
    elif not torch.equal(buffer, value):
        buffer.data.copy_(value)


def _untied(first: str, second: str) -> UnsupportedError:
    return UnsupportedError(
        f"'{first}' and '{second}' share their memory, and sharding would untie them. To tie "
        "them, assign the parameter itself, as in b.weight = a.weight, and take any transpose or "
        "slice of it in the forward. Otherwise clone one."
    )


def _named_tensors(modules: Iterable[tuple[str, nn.Module]]) -> Iterator[tuple[str, Tensor]]:
    """Yield the modules' parameters, buffers and tensor attributes, each under its first name."""
    seen = set()
    for path, module in modules:
        parameters = _torch.own_parameters(module)
        # torch's older spectral norm keeps `weight_orig.data` as `weight`, until its first forward.
        attributes = {k: v for k, v in vars(module).items() if f"{k}_orig" not in parameters}
        for name, tensor in (parameters | _torch.own_buffers(module) | attributes).items():
            if isinstance(tensor, Tensor) and id(tensor := current(tensor)) not in seen:  # type: ignore[arg-type]
                seen.add(id(tensor))
                yield f"{path}.{name}" if path else name, tensor


def _overlapping(tensors: Iterable[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Pair the tensors that have a byte in common. Interleaved columns of one matrix have none."""
    spaces: dict[Hashable, list[tuple[int, Tensor]]] = defaultdict(list)
    pairs: list[tuple[Tensor, Tensor]] = []
    # An open `Init` block would gather its parameters to answer.
    with _torch.without_any_torch_function():
        for tensor in tensors:
            if (place := _place_of(tensor)) is not None and place[1]:
                spaces[place[0]].append((place[1], tensor))
        for members in spaces.values():
            reaching: list[tuple[Tensor, Any]] = []
            for address, tensor in sorted(members, key=lambda member: member[0]):
                array = _as_array(tensor, address)
                reaching = [each for each in reaching if np.may_share_memory(each[1], array)]
                pairs += (
                    (other, tensor) for other, its in reaching if np.shares_memory(its, array)
                )
                reaching.append((tensor, array))
    return pairs


def _place_of(tensor: Tensor) -> tuple[Hashable, int] | None:
    """Return a tensor's address space and its address there. A sharded one has its own space."""
    if nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided or not tensor.numel():
        return None
    if isinstance(tensor, ShardedTensor | ShardedView):
        source = tensor.source if isinstance(tensor, ShardedView) else tensor
        local, master = shards.local_of(source), shards.master_of(source)
        space: Hashable = _torch.storage_id(local.untyped_storage()), local.storage_offset()
        if files.is_in_file(local):
            # A file holds many shards, and the empty ones take no room there.
            space = id(source if master is None else master)
        return space, _address_in_storage(tensor)
    if tensor.is_nested or _torch.has_own_dispatch(tensor) or has_codec(tensor):
        return None
    if tensor.is_meta:
        return _torch.storage_id(tensor.untyped_storage()), _address_in_storage(tensor)
    return tensor.device, tensor.data_ptr()


def _address_in_storage(tensor: Tensor) -> int:
    # NumPy refuses an array at address 0.
    return 4096 + int(tensor.storage_offset()) * tensor.element_size()


def _as_array(tensor: Tensor, address: int) -> Any:
    """Describe a tensor's bytes to NumPy, which finds overlaps exactly and reads none of them."""
    width = tensor.element_size()
    interface = {
        "version": 3,
        "data": (address, True),
        "typestr": f"|V{width}",
        "shape": tuple(tensor.shape),
        "strides": tuple(width * stride for stride in tensor.stride()),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))


def _are_alike(first: Tensor, second: Tensor) -> bool:
    with _torch.without_any_torch_function():
        kinds = {
            (_place_of(p), p.shape, p.stride(), p.dtype, p.requires_grad) for p in (first, second)
        }
    return len(kinds) == 1
