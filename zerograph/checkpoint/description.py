"""Describes the files and the tensor names of a model's export."""

import json
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from zerograph.errors import UnsupportedError


class Description(NamedTuple):
    """An export's files and names as plain data, so that a checkpoint can store them."""

    stem: str  # of the files of tensors
    files: dict[str, str]  # the others, with their text
    only: dict[str, str] | None  # the names to write, each with what it is to be called
    left_out: list[str]

    def names(self, state_names: Iterable[str]) -> dict[str, str]:
        """Map the state dict's names that are exported to their names in the files."""
        if self.only is not None:
            return self.only
        left_out = set(self.left_out)
        return {name: name for name in state_names if name not in left_out}


def describe(model: Any) -> Description:
    """Describe the model's export. Only libraries that are already imported can have made it."""
    peft, transformers = sys.modules.get("peft"), sys.modules.get("transformers")
    if peft is not None and isinstance(model, peft.PeftModel):
        return _adapter(model, model.active_adapter, peft)
    if transformers is None or not isinstance(model, transformers.PreTrainedModel):
        return Description("model", {}, None, [])
    if peft is not None and getattr(model, "_hf_peft_config_loaded", False):
        return _adapter(model, model.active_adapters()[0], peft, prefix="base_model.model.")
    config = json.loads(model.config.to_json_string()) | {"architectures": [type(model).__name__]}
    files = {"config.json": json.dumps(config, indent=2, sort_keys=True) + "\n"}
    if model.can_generate() and getattr(model, "generation_config", None) is not None:
        files["generation_config.json"] = model.generation_config.to_json_string()
    state = model.state_dict(keep_vars=True)
    ties = getattr(model, "all_tied_weights_keys", None) or {}
    tied = [name for name, source in ties.items() if state.get(name, 0) is state.get(source)]
    return Description("model", files, None, tied)


def _adapter(model: nn.Module, name: str, peft: Any, prefix: str = "") -> Description:
    state = model.state_dict()
    stand_ins = {k: torch.empty(v.shape, dtype=v.dtype, device="meta") for k, v in state.items()}
    sources = {id(tensor): key for key, tensor in stand_ins.items()}
    config: Any = model.peft_config[name]  # type: ignore[index]
    chosen = (
        {} if config.is_prompt_learning else peft.get_peft_model_state_dict(model, stand_ins, name)
    )
    if not chosen or not all(id(tensor) in sources for tensor in chosen.values()):
        raise UnsupportedError(
            f"PEFT computes what it saves of a {type(config).__name__}. Call save_pretrained "
            "inside unwrap_model_for_generation."
        )
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        settings = json.loads(Path(folder, "adapter_config.json").read_text())
    text = json.dumps(settings | {"inference_mode": True}, indent=2, sort_keys=True) + "\n"
    names = {sources[id(tensor)]: prefix + key for key, tensor in chosen.items()}
    return Description("adapter_model", {"adapter_config.json": text}, names, [])
