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
from zerograph.quantized.modules import pack_model

DEFAULT_BATCH = 1
DEFAULT_SEQUENCE = 2048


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
        model, example = _from_hub(source, batch or DEFAULT_BATCH, sequence)
    if checkpointing:
        # transformers 6 drops the second name.
        names = "activation_checkpointing_enable", "gradient_checkpointing_enable"
        enable = next((getattr(model, name) for name in names if hasattr(model, name)), None)
        if enable is None:
            raise ConfigError(
                "--gradient-checkpointing is for Hugging Face models. Use checkpoint in the model."
            )
        enable({"use_reentrant": False})
    settings = getattr(getattr(model, "config", None), "quantization_config", None)
    if isinstance(settings, Mapping) and settings.get("load_in_4bit"):
        _quantize(model, bool(settings.get("bnb_4bit_use_double_quant")))
    elif in_4_bits:
        _quantize(model, nested=True)
    model = model if lora is None else _with_adapters(model, lora)
    pack_model(model, torch.device("cpu"), None)
    return model, example


def _quantize(model: nn.Module, nested: bool) -> None:
    """Replace the linear layers with 4-bit ones, but for the output layer, as transformers does."""
    try:
        from bitsandbytes.nn import Linear4bit
    except ImportError:
        raise ConfigError("A model in 4 bits needs bitsandbytes. Install it.") from None
    head = getattr(model, "get_output_embeddings", lambda: None)()
    for name, layer in list(model.named_modules()):
        if type(layer) is nn.Linear and layer is not head and name:
            sizes, dtype = (layer.in_features, layer.out_features), layer.weight.dtype
            packed = Linear4bit(*sizes, layer.bias is not None, dtype, nested, "nf4", device="meta")
            model.set_submodule(name, packed)


def _with_adapters(model: nn.Module, rank: int) -> nn.Module:
    try:
        import peft
    except ImportError:
        raise ConfigError("--lora needs peft. Install it.") from None
    with torch.device("meta"):
        return peft.inject_adapter_in_model(
            peft.LoraConfig(r=rank, target_modules="all-linear"), model
        )


def _from_hub(source: str, batch: int, sequence: int | None) -> tuple[nn.Module, Example]:
    try:
        import transformers
    except ImportError:
        raise ConfigError(f"Reading '{source}' needs transformers. Install it.") from None
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    except Exception as error:
        cause = str(error).strip().splitlines()[0]
        if "trust_remote_code" in str(error):
            cause = "it needs code of its own, which is never run unasked."
        raise ConfigError(
            f"Cannot read the model '{source}': {cause} Give a Hugging Face name, a folder with "
            "a config.json, or package.module:factory."
        ) from None
    config.use_cache = config.get_text_config().use_cache = False
    with torch.device("meta"):
        model = _instantiate(transformers, config, source).train()

    if model.main_input_name == "pixel_values" and (image := _image_shape(config)):
        return model, Example({BATCH: batch}, lambda s: ((torch.empty(s[BATCH], *image),), {}))
    if model.main_input_name != "input_ids":
        raise ConfigError(
            f"'{source}' takes '{model.main_input_name}', for which there is no example. "
            "Give package.module:factory, which returns the model and its inputs."
        )
    longest = getattr(config, "max_position_embeddings", None) or DEFAULT_SEQUENCE
    name = type(model).__name__
    predicts_tokens = model.can_generate() or name.endswith("MaskedLM")

    def inputs(sizes: Mapping[Any, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        names = ["input_ids"] + ["labels"] * predicts_tokens
        names += ["decoder_input_ids"] * config.is_encoder_decoder
        return (), {n: torch.empty(sizes[BATCH], sizes[SEQUENCE], dtype=torch.long) for n in names}

    sizes = {BATCH: batch, SEQUENCE: sequence or min(longest, DEFAULT_SEQUENCE)}
    return model, Example(sizes, inputs)


def _image_shape(config: Any) -> tuple[int, ...] | None:
    """Channels, height and width, if the config has them."""
    size = getattr(config, "image_size", None)
    sides = size if isinstance(size, list | tuple) else (size, size)
    shape: tuple[Any, ...] = (getattr(config, "num_channels", None), *sides)
    return shape if all(isinstance(length, int) for length in shape) else None


def _instantiate(transformers: Any, config: Any, source: str) -> Any:
    """Build the class that the config names, or else the first kind of model of its type."""
    for name in config.architectures or ():
        kind = getattr(transformers, name, None)
        if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
            # Like from_pretrained, this keeps the dtype that the config gives.
            return kind._from_config(config)  # type: ignore[attr-defined]
    tasks = ("Seq2SeqLM",) if config.is_encoder_decoder else ("MaskedLM", "CausalLM")
    for auto in (*(f"AutoModelFor{task}" for task in tasks), "AutoModel"):
        try:
            return getattr(transformers, auto).from_config(config, trust_remote_code=False)
        except ValueError:
            continue
    raise ConfigError(f"transformers has no model for '{source}'. Give package.module:factory.")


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
        # It reads its weights, or moves them to a device, so it must have real ones.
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
