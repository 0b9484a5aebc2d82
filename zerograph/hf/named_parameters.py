"""`zerograph.named_full_parameters`."""

import copy
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from zerograph.capture.lookup import require_sharded, unwrapped, zero_state_of
from zerograph.capture.modules import uninstalled
from zerograph.errors import UnsupportedError
from zerograph.quantized.modules import codecs_of
from zerograph.state import lookup

_CALL = "zerograph.named_full_parameters"


def named_full_parameters(
    model: nn.Module, *, dtype: torch.dtype | None = None, merge_adapters: bool = True
) -> Iterator[tuple[str, Tensor]]:
    """Yield a whole copy of each parameter on the device, as a rollout engine loads them.

    All ranks iterate together. A rank holds one layer's weights at a time, and the model does not
    change. Quantized weights come dequantized.

    Args:
        model: A compiled model.
        dtype: The dtype of the floating parameters. By default the compute dtype.
        merge_adapters: Whether a PEFT model gives the names and values of `merge_and_unload()`.
    """
    peft, model = sys.modules.get("peft") if merge_adapters else None, unwrapped(model)
    if peft is not None and isinstance(model, peft.PeftModel):
        model = model.get_base_model()
    zero_state = zero_state_of(model, provisional=True)
    zero_state.require_consistent()
    zero_state.require_whole_model(_CALL)
    seen: set[int] = set()
    floating = dtype or zero_state.config.compute_dtype

    def visit(module: nn.Module, path: str) -> Iterator[tuple[str, Tensor]]:
        if peft is not None and _has_adapters(module, peft):
            for name, merged in _merged(module).named_parameters(path):
                wanted = floating if merged.is_floating_point() else None
                yield name, merged.detach().to(dtype=wanted)
            return
        for name, parameter in module.named_parameters(path, recurse=False):
            if id(parameter) not in seen and (sharded := lookup(parameter)) is not None:
                seen.add(id(parameter))
                narrow = dtype or sharded.spec.dtype if parameter.is_floating_point() else None
                whole = _gather(parameter, narrow)
                codec = codecs_of(module).get(name.rpartition(".")[2])
                yield name, codec.dequantize(whole, floating or torch.float32) if codec else whole
        for name, child in module.named_children():
            yield from visit(child, f"{path}.{name}" if path else name)

    return visit(model, "")


def _gather(parameter: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    sharded = require_sharded(parameter)
    sharded.zero_state.assert_same_across_ranks(_CALL, {"The parameter": f"'{sharded.spec.name}'"})
    return sharded.zero_state.sharder.whole(parameter, sharded.spec, dtype)


def _has_adapters(module: nn.Module, peft: Any) -> bool:
    kinds = peft.tuners.tuners_utils.BaseTunerLayer, peft.utils.AuxiliaryTrainingWrapper
    return isinstance(module, kinds)


@torch.no_grad()
def _merged(layer: nn.Module) -> Any:
    """Let PEFT merge a whole copy of its layer, and return the plain module that it leaves."""
    wholes = {id(p): nn.Parameter(_gather(p), False) for p in layer.parameters()}
    with uninstalled(layer):
        twin: Any = copy.deepcopy(layer, wholes)
    if codecs := codecs_of(base := getattr(twin, "base_layer", twin)):
        if not hasattr(twin, "lora_variant") or twin.lora_variant:
            raise UnsupportedError(f"{_CALL} merges only plain LoRA into a quantized weight.")
        # PEFT would quantize the sum again, which rounds most of an adapter away.
        weight, bias = codecs["weight"].dequantize(base._packed_weight, torch.float32), base.bias
        for name in twin.active_adapters:
            if name not in twin.scaling or name in twin.merged_adapters:
                continue
            weight = weight + twin.get_delta_weight(name)
            if twin.lora_bias[name]:
                if bias is None:
                    raise UnsupportedError(f"{_CALL} cannot merge 'lora_bias' without a base bias.")
                bias = bias + twin.scaling[name] * twin.lora_B[name].bias
        return nn.ParameterDict({"weight": weight, "bias": bias})
    if hasattr(twin, "unload_and_optionally_merge_module"):
        return twin.unload_and_optionally_merge_module(True, False, None)
    twin.merge()
    return twin.get_base_layer()
