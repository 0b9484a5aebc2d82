"""Packs a quantized weight into one tensor of bytes, and rebuilds the library's object over it.

[Note: quantized weights]
A quantized weight is several tensors, such as its codes and its scales, and some plain data. Its
codec lays the tensors end to end, and those bytes become the parameter. So it is sharded, gathered,
offloaded and saved as any frozen parameter is, and no pass knows of it. The plain data stays in the
codec, which all layers of one shape and format share, so that they also share a graph.
"""

import hashlib
import inspect
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.nn import functional

from zerograph import _torch
from zerograph.comm.subgroups import group_of
from zerograph.config import Config

# Enough for any dtype, and for kernels that load vectors.
_ALIGNMENT = 16


class _Flattened(NamedTuple):
    """A weight's tensors, the function that rebuilds it from them, and all that the two omit."""

    tensors: Sequence[Tensor]
    rebuild: Callable[[list[Tensor]], Tensor]
    description: str
    shape: Sequence[int]


@dataclass(frozen=True, eq=False)
class ParamCodec:
    """The packed form of all weights of one shape and format."""

    name: str  # the format, the shape and a digest of all settings, by which graphs refer to it
    shape: tuple[int, ...]  # of the weight that the bytes stand for
    nbytes: int
    fields: tuple[tuple[int, tuple[int, ...], torch.dtype], ...]  # each part's offset, shape, dtype
    rebuild: Callable[[list[Tensor]], Tensor]

    @property
    def format(self) -> str:
        """Such as `nf4` or `Int8Tensor`."""
        return self.name.partition(" ")[0]

    def decode(self, packed: Tensor) -> Tensor:
        """Return the library's object, whose tensors are views of these bytes."""
        packed = packed.detach().as_subclass(Tensor)
        parts = [
            packed[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
            for offset, shape, dtype in self.fields
        ]
        return self.rebuild(parts)

    def linear(self, x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
        """Multiply with the library's own kernel."""
        weight: Any = self.decode(packed)
        if is_bitsandbytes(weight):
            return _bnb().matmul_4bit(x, weight.data, weight.quant_state, bias=bias)  # type: ignore[no-any-return]
        return functional.linear(x, weight.to(x.dtype) if type(weight) is Tensor else weight, bias)

    def dequantize(self, packed: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the values of a matrix."""
        weight: Any = self.decode(packed)
        if is_bitsandbytes(weight):
            weight = _bnb().functional.dequantize_4bit(weight.data, weight.quant_state)
        elif hasattr(weight, "get_original_weight"):
            weight = weight.get_original_weight()
        elif type(weight).dequantize is not Tensor.dequantize:
            weight = weight.dequantize()
        elif type(weight) is not Tensor:
            # A subclass may offer no more than its product.
            identity = torch.eye(self.shape[1], dtype=dtype, device=packed.device)
            weight = functional.linear(identity, weight).T
        return weight.to(dtype).contiguous()  # type: ignore[no-any-return]


CODECS: dict[str, ParamCodec] = {}


def is_bitsandbytes(weight: object) -> bool:
    """Whether this is a 4-bit weight of bitsandbytes, which may have yet to be quantized."""
    return "bitsandbytes" in sys.modules and isinstance(weight, _bnb().nn.Params4bit)


def has_codec(weight: object) -> bool:
    """Whether `encode` takes this: a 4-bit weight, or a tensor subclass that shows its parts."""
    if not isinstance(weight, Tensor) or isinstance(weight, DTensor):
        return False
    methods = "fsdp_pre_all_gather", "__tensor_flatten__"
    return is_bitsandbytes(weight) or any(hasattr(type(weight), name) for name in methods)


@torch.no_grad()
def encode(
    weight: Any, module: nn.Module, device: torch.device, dtype: torch.dtype | None
) -> tuple[ParamCodec, Tensor]:
    """Pack a weight that will be used on this device, in this compute dtype."""
    if is_bitsandbytes(weight):
        flat = _flatten_bitsandbytes(weight, device)
    else:
        weight = weight if weight.is_meta or weight.device == device else weight.to(device)
        has_hooks = hasattr(weight, "fsdp_pre_all_gather") and dist.is_initialized()
        flat = _flatten_by_hooks(weight, module, dtype) if has_hooks else _flatten_subclass(weight)
    fields, nbytes = [], 0
    for tensor in flat.tensors:
        fields.append((nbytes, tuple(tensor.shape), tensor.dtype))
        nbytes += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
    packed = torch.zeros(nbytes, dtype=torch.uint8, device=flat.tensors[0].device)
    for (offset, _, _), tensor in zip(fields, flat.tensors, strict=True):
        packed[offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
    digest = hashlib.sha256(f"{flat.description} {fields} {packed.device}".encode()).hexdigest()
    name = f"{flat.description.partition(' ')[0]} {'x'.join(map(str, flat.shape))} {digest[:16]}"
    codec = ParamCodec(name, tuple(flat.shape), nbytes, tuple(fields), flat.rebuild)
    return CODECS.setdefault(name, codec), packed


def _bnb() -> Any:
    return sys.modules["bitsandbytes"]


def _flatten_bitsandbytes(weight: Any, device: torch.device) -> _Flattened:
    bnb, quant_state = _bnb(), _bnb().functional.QuantState
    data, state = weight.data, weight.quant_state
    if state is None:
        data, state = bnb.functional.quantize_4bit(
            data if data.is_meta else data.to(device),
            blocksize=weight.blocksize,
            compress_statistics=weight.compress_statistics,
            quant_type=weight.quant_type,
            quant_storage=weight.quant_storage,
        )
    elif getattr(state, "packing_format_for_cpu", False):
        # An evaluation on some CPUs has rearranged the codes.
        data, state = bnb.functional._convert_weight_packed_for_cpu_inverse(data, state)
    device = data.device if data.is_meta else device
    settings = {key: getattr(state, key) for key in ("shape", "blocksize", "quant_type", "dtype")}
    code, tensors, inner, inner_code = state.code.to(device), [data, state.absmax], {}, None
    if state.nested:
        inner = {"blocksize": state.state2.blocksize, "dtype": state.state2.dtype}
        inner_code = state.state2.code.to(device)
        tensors += [state.state2.absmax, state.offset]

    def rebuild(tensors: list[Tensor]) -> Tensor:
        data, absmax, *rest = tensors
        state2 = quant_state(rest[0], code=inner_code, **inner) if rest else None
        offset = rest[1] if rest else None
        state = quant_state(absmax, code=code, offset=offset, state2=state2, **settings)
        return bnb.nn.Params4bit(  # type: ignore[no-any-return]
            data,
            quant_state=state,
            blocksize=state.blocksize,
            compress_statistics=state.nested,
            quant_type=state.quant_type,
            quant_storage=data.dtype,
            bnb_quantized=True,
        )

    description = f"{state.quant_type} {settings} {inner}"
    return _Flattened([tensor.to(device) for tensor in tensors], rebuild, description, state.shape)


def _flatten_by_hooks(weight: Any, module: nn.Module, dtype: torch.dtype | None) -> _Flattened:
    """Call FSDP2's hooks as it would on one rank, so the bytes are the same on any number."""
    from torch.distributed.fsdp import MixedPrecisionPolicy

    mesh = DeviceMesh.from_group(group_of([dist.get_rank()], Config().timeout), weight.device.type)
    arguments = mesh, weight.size(), weight.stride(), module, MixedPrecisionPolicy(dtype)
    count = len(inspect.signature(weight.fsdp_pre_all_gather).parameters)
    outputs, metadata = weight.fsdp_pre_all_gather(*arguments[:count])
    # Tensors among the metadata may be this weight's own, such as the mean of its scales.
    leaves, structure = _torch.tree_flatten(metadata)
    tensors = [*outputs, *(leaf for leaf in leaves if isinstance(leaf, Tensor))]
    leaves = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    gathered, param_dtype = len(outputs), dtype or weight.dtype
    # This object has the weight's methods, and does not keep its memory.
    shell = _torch.make_wrapper(type(weight), weight, weight.device)
    vars(shell).update(_torch.tree_map_only(Tensor, _torch.on_meta, vars(weight)))

    def rebuild(tensors: list[Tensor]) -> Tensor:
        rest = iter(tensors[gathered:])
        metadata = structure.unflatten([next(rest) if leaf is Tensor else leaf for leaf in leaves])
        return shell.fsdp_post_all_gather(tuple(tensors[:gathered]), metadata, param_dtype)[0]  # type: ignore[no-any-return]

    settings = {key: value for key, value in vars(weight).items() if not isinstance(value, Tensor)}
    description = f"{type(weight).__name__} {tuple(weight.shape)} {param_dtype} {leaves} {settings}"
    return _Flattened(tensors, rebuild, description, weight.shape)


def _flatten_subclass(weight: Any) -> _Flattened:
    """Take a subclass apart as `torch.compile` does. Its parts may be subclasses again."""
    if not hasattr(weight, "__tensor_flatten__"):
        return _Flattened([weight], lambda tensors: tensors[0], "", weight.shape)
    names, context = weight.__tensor_flatten__()
    parts = [_flatten_subclass(getattr(weight, name)) for name in names]
    recipes = [(len(part.tensors), part.rebuild) for part in parts]
    kind, shape, strides = type(weight), weight.size(), weight.stride()

    def rebuild(tensors: list[Tensor]) -> Tensor:
        rest = iter(tensors)
        inner = [make([next(rest) for _ in range(count)]) for count, make in recipes]
        named = dict(zip(names, inner, strict=True))
        return kind.__tensor_unflatten__(named, context, shape, strides)  # type: ignore[no-any-return]

    description = f"{kind.__name__} {names} {context} {[part.description for part in parts]}"
    return _Flattened([t for part in parts for t in part.tensors], rebuild, description, shape)
