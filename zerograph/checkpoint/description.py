"""Describes the files and the tensor names of a model's export."""

import json
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from zerograph import _torch
from zerograph.errors import UnsupportedError
from zerograph.quantized.modules import named_codecs

Geometry = tuple[Sequence[int], Sequence[int], int]  # a view's shape, strides and offset
Piece = tuple[str, Geometry | None]  # a tensor in the files, as all of the model's or a view of it


class Description(NamedTuple):
    """An export's files and names as plain data, so that a checkpoint can store them."""

    stem: str  # of the files of tensors
    files: dict[str, str]  # the others, with their text
    only: dict[str, str] | None  # the names to write, each with what it is to be called
    left_out: list[str]
    # The tensors that a library stores otherwise, with the name and the place of each piece.
    converted: dict[str, list[Piece]] | None = None

    def pieces(self, state_names: Iterable[str]) -> dict[str, list[Piece]]:
        """Map the state dict's names that are exported to what the files have of each."""
        if self.only is not None:
            return {name: [(new, None)] for name, new in self.only.items()}
        left_out, converted = set(self.left_out), self.converted or {}
        return {n: converted.get(n, [(n, None)]) for n in state_names if n not in left_out}


def cut(whole: Tensor, geometry: Geometry | None) -> Tensor:
    """Return a piece of a tensor."""
    if geometry is None:
        return whole
    shape, strides, offset = geometry
    whole = whole.contiguous()
    return whole.as_strided(shape, strides, whole.storage_offset() + offset)


def needs_its_own_method(model: Any) -> bool:
    """Whether the model's library computes some of what it saves, so only its code can write it."""
    try:
        description = describe(model)
    except UnsupportedError:
        return hasattr(model, "save_pretrained")
    return description.converted is None and description.stem == "model" and bool(description.files)


def describe(model: Any) -> Description:
    """Describe the model's export. Only libraries that are already imported can have made it."""
    peft, transformers = sys.modules.get("peft"), sys.modules.get("transformers")
    if peft is not None and isinstance(model, peft.PeftModel):
        return _adapter(model, model.active_adapter, peft)
    if (diffusers := sys.modules.get("diffusers")) and isinstance(model, diffusers.ModelMixin):
        return Description(
            "diffusion_pytorch_model", {"config.json": model.to_json_string()}, None, []
        )
    if peft is not None and getattr(model, "_hf_peft_config_loaded", False):
        return _adapter(model, model.active_adapters()[0], peft, prefix="base_model.model.")
    for name, _ in named_codecs(model):
        raise UnsupportedError(
            f"'{name}' is quantized, and only its library knows the files for that. Call "
            "model.save_pretrained, or save zerograph.full_state_dict(model)."
        )
    if transformers is None or not isinstance(model, transformers.PreTrainedModel):
        return Description("model", {}, None, [])
    config = json.loads(model.config.to_json_string()) | {"architectures": [type(model).__name__]}
    files = {"config.json": json.dumps(config, indent=2, sort_keys=True) + "\n"}
    if model.can_generate() and getattr(model, "generation_config", None) is not None:
        files["generation_config.json"] = model.generation_config.to_json_string()
    state = model.state_dict(keep_vars=True)
    ties = getattr(model, "all_tied_weights_keys", None) or {}
    tied = [name for name, source in ties.items() if state.get(name, 0) is state.get(source)]
    left_out = [*tied, *(model._keys_to_ignore_on_save or ())]
    stored = {name: tensor for name, tensor in state.items() if name not in left_out}
    return Description("model", files, None, left_out, _in_original_format(model, stored))


def _in_original_format(model: Any, state: dict[str, Tensor]) -> dict[str, list[Piece]] | None:
    """Find out how transformers renames and splits these tensors when it saves them.

    The result is `None` if it also joins some, or computes with them.
    """
    stand_ins = _stand_ins(state)
    sources = {_torch.storage_id(t.untyped_storage()): name for name, t in stand_ins.items()}
    converted: dict[str, list[Piece]] = {name: [] for name in state}
    try:
        with _WithoutCopies():
            revert = sys.modules["transformers"].core_model_loading.revert_weight_conversion
            saved = revert(model, dict(stand_ins))
    except (RuntimeError, NotImplementedError):
        return None
    for new, view in saved.items():
        if (name := sources.get(_torch.storage_id(view.untyped_storage()))) is None:
            return None
        geometry = tuple(view.shape), view.stride(), int(view.storage_offset())
        is_all = geometry == (stand_ins[name].shape, stand_ins[name].stride(), 0)
        converted[name].append((new, None if is_all else geometry))
    return {name: pieces for name, pieces in converted.items() if pieces != [(name, None)]}


class _WithoutCopies(torch.overrides.TorchFunctionMode):
    """Keeps a view where code would copy it, so that its place in the source stays known."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_copy = func in (Tensor.contiguous, Tensor.clone)
        return args[0] if is_copy else func(*args, **(kwargs or {}))


def _stand_ins(state: dict[str, Tensor]) -> dict[str, Tensor]:
    return {k: torch.empty(v.shape, dtype=v.dtype, device="meta") for k, v in state.items()}


def _adapter(model: nn.Module, name: str, peft: Any, prefix: str = "") -> Description:
    stand_ins = _stand_ins(model.state_dict())
    sources = {id(tensor): key for key, tensor in stand_ins.items()}
    config: Any = model.peft_config[name]  # type: ignore[index]
    if config.is_prompt_learning:
        # Without a projection, the prompt is the encoder's only parameter.
        own = [t for key, t in stand_ins.items() if key.startswith(f"prompt_encoder.{name}.")]
        is_all = len(own) == 1 and not getattr(model, "modules_to_save", None)
        chosen = {"prompt_embeddings": own[0]} if is_all else {}
    else:
        chosen = peft.get_peft_model_state_dict(model, stand_ins, name)
    if not chosen or not all(id(tensor) in sources for tensor in chosen.values()):
        raise UnsupportedError(
            f"PEFT computes what it saves of a {type(config).__name__}. Load the checkpoint "
            "into its model, and call zerograph.export."
        )
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        settings = json.loads(Path(folder, "adapter_config.json").read_text())
        if isinstance(model, peft.PeftModel):
            model.create_or_update_model_card(folder)
        cards = {path.name: path.read_text() for path in Path(folder).glob("README.md")}
    text = json.dumps(settings | {"inference_mode": True}, indent=2, sort_keys=True) + "\n"
    names = {sources[id(tensor)]: prefix + key for key, tensor in chosen.items()}
    return Description("adapter_model", {"adapter_config.json": text, **cards}, names, [])
