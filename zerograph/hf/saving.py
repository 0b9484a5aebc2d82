"""Saving in the files of transformers, PEFT and diffusers: by their own method, or by `export`."""

import functools
import inspect
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from zerograph import _torch
from zerograph.checkpoint.tensor_files import Description, Piece
from zerograph.coordination.coordinator import raise_on_all_ranks
from zerograph.errors import CheckpointError, UnsupportedError
from zerograph.quantized.modules import named_codecs
from zerograph.state import ZeroState
from zerograph.unshard.copies import as_plain

_CALL = "save_pretrained"


def with_whole_weights(save_pretrained: Callable[..., Any]) -> Callable[..., Any]:
    """Make the method collective. The first rank runs it on a plain model in host memory."""

    @functools.wraps(save_pretrained)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(save_pretrained).bind(self, *args, **kwargs)
        holder = kwargs if "state_dict" in kwargs else given.arguments
        state, module_state = holder.get("state_dict"), self._zerograph
        zero_state: ZeroState = module_state.zero_state
        is_first = zero_state.all_ranks.rank == 0
        if state is not None and not state:
            # `full_state_dict(model, rank0_only=True)` gives the other ranks an empty dict.
            return save_pretrained(self, *args, **kwargs) if is_first else None
        if state is None and "state_dict" in holder and zero_state.gave_no_state_dict:
            return None
        if not any(isinstance(value, DTensor) for value in (state or self.state_dict()).values()):
            return save_pretrained(self, *args, **kwargs)
        if module_state.parameter_guard.catch_up(zero_state):
            return type(self).save_pretrained(self, *args, **kwargs)
        zero_state.require_consistent()
        zero_state.require_whole_model(_CALL)
        zero_state.assert_same_across_ranks(_CALL, {"The model": module_state.label})
        copies = []
        if state is None:
            wanted = _parameters_to_save(self)
            copies = [(p, _on_host(p, id(p) in wanted, is_first)) for p in self.parameters()]
        else:
            holder["state_dict"] = {k: _on_host(v, True, is_first) for k, v in state.items()}
        if holder is not kwargs:
            args, kwargs = given.args[1:], given.kwargs
        with raise_on_all_ranks(zero_state.all_ranks.coordinator, "", CheckpointError):
            if is_first:
                with as_plain(self, copies):
                    return save_pretrained(self, *args, **kwargs)
        return None

    return wrapper


def _on_host(value: Any, is_wanted: bool, is_first: bool) -> Any:
    """Return a whole copy on the first rank's host. All others get one without memory."""
    if not isinstance(value, DTensor):
        return value
    whole = _torch.on_meta(value)
    if is_wanted:
        with torch.no_grad():
            gathered = value.full_tensor()
        whole = gathered.cpu() if is_first else whole
    return nn.Parameter(whole, value.requires_grad) if isinstance(value, nn.Parameter) else whole


def _parameters_to_save(model: Any) -> set[int]:
    """Return the ids of all parameters, or of a PEFT model's adapters without its base."""
    state, everything = model.state_dict(keep_vars=True), set(map(id, model.parameters()))
    if "peft" not in sys.modules or not getattr(model, "peft_config", None):
        return everything
    wanted = {id(p) for name, p in state.items() if p.requires_grad or "prompt_encoder" in name}
    for module in (model.get_input_embeddings(), model.get_output_embeddings()):
        wanted.update(map(id, () if module is None else module.parameters()))
    for name, config in model.peft_config.items():
        if not config.is_prompt_learning:
            if (saved := _saved_by_peft(model, state, name)) is None:
                return everything
            wanted.update(id(state[key]) for key in saved)
    return wanted


def _saved_by_peft(model: Any, state: dict[str, Tensor], adapter: str) -> dict[str, str] | None:
    """Map the keys that PEFT saves of an adapter to its names, or return `None` if it computes."""
    stand_ins = _stand_ins(state)
    keys = {id(tensor): key for key, tensor in stand_ins.items()}
    chosen = sys.modules["peft"].get_peft_model_state_dict(model, stand_ins, adapter)
    is_plain = all(id(tensor) in keys for tensor in chosen.values())
    return {keys[id(tensor)]: name for name, tensor in chosen.items()} if is_plain else None


def describe_export(model: Any) -> Description | None:
    """Describe a model of these libraries. Only one that is imported can have made it."""
    peft, transformers = sys.modules.get("peft"), sys.modules.get("transformers")
    if peft is not None and isinstance(model, peft.PeftModel):
        return _adapter(model, model.active_adapter, peft)
    if (diffusers := sys.modules.get("diffusers")) and isinstance(model, diffusers.ModelMixin):
        files = {"config.json": model.to_json_string()}
        return Description("diffusion_pytorch_model", files, None, [])
    if peft is not None and getattr(model, "_hf_peft_config_loaded", False):
        return _adapter(model, model.active_adapters()[0], peft, prefix="base_model.model.")
    is_quantized = any(named_codecs(model))
    if is_quantized or transformers is None or not isinstance(model, transformers.PreTrainedModel):
        return None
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
    return {k: _torch.on_meta(v) for k, v in state.items()}


def _adapter(model: nn.Module, name: str, peft: Any, prefix: str = "") -> Description:
    config: Any = model.peft_config[name]  # type: ignore[index]
    if config.is_prompt_learning:
        # Without a projection, the prompt is the encoder's only parameter.
        own = [key for key in model.state_dict() if key.startswith(f"prompt_encoder.{name}.")]
        is_all = len(own) == 1 and not getattr(model, "modules_to_save", None)
        saved = {own[0]: "prompt_embeddings"} if is_all else None
    else:
        saved = _saved_by_peft(model, model.state_dict(), name)
    if not saved:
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
    names = {key: prefix + new for key, new in saved.items()}
    return Description("adapter_model", {"adapter_config.json": text, **cards}, names, [])
