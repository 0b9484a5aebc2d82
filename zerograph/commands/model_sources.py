"""Builds the model that the command line names, without its weights."""

import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from zerograph import _torch
from zerograph.analysis.formulas import BATCH, SEQUENCE
from zerograph.analysis.trace import Example
from zerograph.errors import ConfigError
from zerograph.hf import meta_models
from zerograph.quantized.modules import pack_model

_LONGEST_DEFAULT_SEQUENCE = 2048


def build_model(
    source: str,
    batch: int | None,
    sequence: int | None,
    checkpointing: bool,
    lora: int | None = None,
    in_4_bits: bool = False,
) -> tuple[nn.Module, Example]:
    """Build a Hugging Face name or folder, or `package.module:factory`, on the meta device."""
    if ":" in source and not Path(source).exists():
        model, example = _from_factory(source, batch, sequence)
    else:
        model = meta_models.build(source)
        inputs, usual = meta_models.example_inputs(model, source, _LONGEST_DEFAULT_SEQUENCE)
        sizes = {BATCH: batch or 1} | ({} if usual is None else {SEQUENCE: sequence or usual})
        example = Example(sizes, lambda given: inputs(*(given[symbol] for symbol in sizes)))
    if checkpointing:
        meta_models.enable_checkpointing(model)
    meta_models.quantize(model, always=in_4_bits)
    model = model if lora is None else meta_models.with_adapters(model, lora)
    pack_model(model, torch.device("cpu"), None)
    return model, example


def _from_factory(name: str, batch: int | None, sequence: int | None) -> tuple[nn.Module, Example]:
    try:
        factory = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"Cannot import '{name}': {error}. Check the name.") from None

    # Each parameter goes to the meta device as it is registered, before anything fills it.
    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        if type(parameter) is nn.Parameter and not parameter.is_meta:
            empty = nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)
            vars(empty).update(vars(parameter))
            torch.utils.swap_tensors(parameter, empty)

    try:
        with register_module_parameter_registration_hook(to_meta):
            made = factory()
    except RuntimeError as error:
        if "meta" not in str(error).lower():
            raise
        # The factory reads its weights, or moves them to a device, so it must have real ones.
        made = factory()
    if not (isinstance(made, tuple | list) and len(made) > 1 and isinstance(made[0], nn.Module)):
        raise ConfigError(f"'{name}' must return a model and its example inputs.")
    model, given = made[0], made[1] if len(made) == 2 else tuple(made[1:])
    if len(made) == 3 and isinstance(made[1], tuple | list) and isinstance(made[2], Mapping):
        inputs = tuple(made[1]), dict(made[2])
    elif isinstance(given, Mapping):
        inputs = (), dict(given)
    else:
        inputs = tuple(given) if isinstance(given, tuple | list) else (given,), {}
    return model, _resizable(inputs, {BATCH: batch, SEQUENCE: sequence})


def _resizable(inputs: Any, asked: Mapping[Any, int | None]) -> Example:
    """Make example inputs resizable. The first tensor's dimensions give batch and sequence."""
    tensors = [t for t in _torch.tree_leaves(inputs) if isinstance(t, Tensor) and t.dim()]
    found = {BATCH: tensors[0].shape[0]} if tensors else {}
    if tensors and tensors[0].dim() == (3 if tensors[0].is_floating_point() else 2):
        found[SEQUENCE] = tensors[0].shape[1]
    if asked[SEQUENCE] and SEQUENCE not in found:
        raise ConfigError("The example inputs have no sequence dimension. Leave out --seq.")

    def make(sizes: Mapping[Any, Any]) -> Any:
        def resize(tensor: Tensor) -> Tensor:
            shape = list(tensor.shape)
            for dimension, symbol in enumerate(found):
                if shape[dimension : dimension + 1] != [found[symbol]]:
                    break
                shape[dimension] = sizes[symbol]
            return torch.empty(shape, dtype=tensor.dtype, requires_grad=tensor.requires_grad)

        return _torch.tree_map_only(Tensor, resize, inputs)

    return Example({symbol: asked[symbol] or size for symbol, size in found.items()}, make)
