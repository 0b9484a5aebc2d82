"""Replaces a model's quantized weights with their bytes.

See [Note: quantized weights] in codecs.py. Such a module gets a subclass, whose attribute gives the
library's object wherever the bytes are whole, as its `state_dict()` does.
"""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from zerograph import _torch
from zerograph.errors import CheckpointError
from zerograph.quantized.codecs import CODECS, ParamCodec, encode, has_codec, is_bitsandbytes
from zerograph.quantized.linear import QUANTIZED_LINEAR
from zerograph.sharding.units import CODECS_MARK

# PEFT reads these from a 4-bit weight as it adds adapters.
_KEPT_ATTRIBUTES = "compress_statistics", "quant_type", "blocksize", "_is_hf_initialized"


def codecs_of(module: nn.Module) -> dict[str, ParamCodec]:
    """Return the codecs of the module's own packed parameters, by their names."""
    return {name: CODECS[codec] for name, codec in vars(module).get(CODECS_MARK, {}).items()}


def named_codecs(model: nn.Module) -> Iterator[tuple[str, ParamCodec]]:
    """Yield the name and the codec of each packed parameter."""
    for path, module in model.named_modules(remove_duplicate=False):
        for name, codec in codecs_of(module).items():
            yield f"{path}.{name}" if path else name, codec


def attribute_for(module: nn.Module, name: str) -> str:
    """Name the attribute through which a module reads the tensor in its table."""
    return f"_packed_{name}" if name in codecs_of(module) else name


def pack_model(model: nn.Module, device: torch.device, dtype: torch.dtype | None) -> None:
    """Pack all of a model's quantized weights, one at a time."""
    done: dict[int, tuple[nn.Parameter, nn.Module, str]] = {}
    for module in model.modules():
        table = _torch.own_parameters(module)
        for name in [name for name, weight in table.items() if has_codec(weight)]:
            if (key := id(table[name])) in done:
                table[name], owner, first = done[key]
                _set_codec(module, name, codecs_of(owner)[first])
            else:
                table[name] = pack(module, name, table[name], device, dtype)
                done[key] = table[name], module, name


def pack(
    module: nn.Module, name: str, weight: Any, device: torch.device, dtype: torch.dtype | None
) -> nn.Parameter:
    """Return the parameter that is to take this weight's place, and prepare the module for it."""
    codec, packed = encode(weight, module, device, dtype)
    parameter = nn.Parameter(packed.to(weight.device), requires_grad=False)
    vars(parameter).update({k: v for k, v in vars(weight).items() if k in _KEPT_ATTRIBUTES})
    if is_bitsandbytes(weight):
        # The layer has a second reference to the scales.
        vars(module)["quant_state"] = None
    _set_codec(module, name, codec)
    return parameter


def entries_of(key: str, codec: ParamCodec, packed: Tensor) -> dict[str, Tensor]:
    """Return what the library's own `state_dict()` has for a weight."""
    weight: Any = codec.decode(packed)
    if not is_bitsandbytes(weight):
        return {key: weight}
    state = weight.quant_state.as_dict(packed=True)
    return {key: weight.data, **{f"{key}.{name}": value for name, value in state.items()}}


def pack_entries(module: nn.Module, state: dict[str, Any], prefix: str) -> None:
    """Replace the library's entries in a state dict that is being loaded with packed ones."""
    for name, codec in codecs_of(module).items():
        key, own = prefix + name, _torch.own_parameters(module)[name]
        weight, extras = state.get(key), [k for k in state if k.startswith(f"{key}.")]
        if extras and codec.format in ("nf4", "fp4"):
            from bitsandbytes.nn import Params4bit

            statistics = {extra: state.pop(extra) for extra in extras}
            weight = Params4bit.from_prequantized(weight, statistics, device=own.device)  # type: ignore[arg-type]
        if has_codec(weight):
            found, state[key] = encode(weight, module, own.device, None)
            if (found.format, found.fields) == (codec.format, codec.fields):
                continue
        elif weight is None or (weight.dtype, weight.shape) == (own.dtype, own.shape):
            continue
        raise CheckpointError(
            f"'{key}' is quantized as {codec.format}, and the state dict has it in another form. "
            "Load the weights before they are quantized, or quantize them alike."
        )


def _set_codec(module: nn.Module, name: str, codec: ParamCodec) -> None:
    names: Mapping[str, str] = {**vars(module).get(CODECS_MARK, {}), name: codec.name}
    vars(module)[CODECS_MARK] = names
    base = type(module).__bases__[1] if isinstance(module, _Packed) else type(module)
    module.__class__ = _subclass(base, tuple(names))


class _Packed:
    """The methods that a module with packed weights gets, ahead of its own."""

    def _save_to_state_dict(self: Any, destination: Any, prefix: str, keep_vars: bool) -> None:
        nn.Module._save_to_state_dict(self, destination, prefix, keep_vars)
        for name, codec in codecs_of(self).items():
            if not keep_vars and _is_whole(packed := destination[prefix + name], codec):
                destination.update(entries_of(prefix + name, codec, packed))


def _is_whole(tensor: Tensor, codec: ParamCodec) -> bool:
    is_packed = tensor.dtype == torch.uint8 and tensor.shape == (codec.nbytes,)
    return is_packed and not isinstance(tensor, DTensor) and not tensor.is_meta


@torch.compiler.disable
def _decoded(module: Any, name: str) -> Any:
    packed = getattr(module, f"_packed_{name}")
    # Inside `GatheredParameters`, the parameter stands for a whole copy.
    whole, codec = getattr(packed, "whole", packed), codecs_of(module).get(name)
    return codec.decode(whole) if codec and _is_whole(whole, codec) else packed


def _linear(module: Any, x: Tensor) -> Tensor:
    """`nn.Linear.forward`."""
    if torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    bias = None if module.bias is None else module.bias.to(x.dtype)
    return QUANTIZED_LINEAR(x, module._packed_weight, bias, module._zerograph_codecs["weight"])  # type: ignore[no-any-return]


def _linear_4bit(module: Any, x: Tensor) -> Tensor:
    """The forward of bitsandbytes' `Linear4bit`, which has a compute dtype of its own."""
    return _linear(module, x.to(module.compute_dtype or x.dtype)).to(x.dtype)


@functools.cache
def _subclass(base: Any, names: tuple[str, ...]) -> Any:
    members: dict[str, Any] = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    for name in names:
        members[name] = property(lambda module, name=name: _decoded(module, name))  # type: ignore[misc]
        members[f"_packed_{name}"] = property(lambda module, name=name: module.__getattr__(name))  # type: ignore[misc]
    forwards = {"Linear.forward": _linear, "Linear4bit.forward": _linear_4bit}
    is_known = base.forward.__module__.startswith(("torch.nn.", "bitsandbytes."))
    if names == ("weight",) and is_known and base.forward.__qualname__ in forwards:
        members["forward"] = forwards[base.forward.__qualname__]
    return type(base)(base.__name__, (_Packed, base), members)
