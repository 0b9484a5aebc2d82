"""`deepspeed.utils.zero_to_fp32`: a checkpoint's whole weights, in one process with no GPU.

The functions read the engine's checkpoints and DeepSpeed's own alike.
"""

import dataclasses
import functools
import json
import math
import os
import re
import tempfile
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from zerograph.checkpoint import folders, reading
from zerograph.checkpoint.model_state import key_of
from zerograph.checkpoint.stored import Save
from zerograph.checkpoint.tensor_files import Description, TensorFiles, split_into_files
from zerograph.deepspeed.engine_checkpoints import is_engine_extra
from zerograph.errors import ConfigError, bad_value
from zerograph.quantities import parse_bytes

Folder = str | os.PathLike[str]
Model = TypeVar("Model", bound=nn.Module)

# The files of either format. Loaders prefer safetensors, so an earlier export's must not stay.
_WEIGHT_FILES = re.compile(
    r"(pytorch_model(-\d+-of-\d+)?\.bin|model(-\d+-of-\d+)?\.safetensors)(\.index\.json)?"
)


@dataclasses.dataclass(frozen=True)
class LazyWeight:
    """A tensor of a checkpoint, which `contiguous` reads."""

    save: Save
    key: str

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.save.kind_of(self.key)[0])

    @property
    def dtype(self) -> torch.dtype:
        stored = self.save.kind_of(self.key)[1]
        return torch.float32 if stored.is_floating_point and stored.itemsize < 4 else stored

    def contiguous(self) -> Tensor:
        return self.save.tensor(self.key).to(self.dtype).contiguous()


def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: Folder,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
    lazy_mode: bool = False,
) -> dict[str, Any]:
    """Return the whole state dict on the host, with 16-bit tensors widened to fp32.

    Args:
        checkpoint_dir: What `save_checkpoint` was given.
        tag: The checkpoint's tag. By default it is read from `latest`.
        exclude_frozen_parameters: Whether to leave out those that did not train.
        lazy_mode: Whether each tensor stays in the files until its `contiguous()` is called.
    """
    save = reading.open_alone(Path(checkpoint_dir, "" if tag is None else str(tag)).expanduser())
    # Tied names get one tensor.
    read = functools.cache(LazyWeight.contiguous)
    state = {}
    for name, entry in save.united("model").items():
        if entry.get("frozen") and exclude_frozen_parameters:
            continue
        if key := key_of(entry):
            state[name] = LazyWeight(save, key) if lazy_mode else read(LazyWeight(save, key))
        elif "value" in entry:
            state[name] = save.decode(entry["value"])
    return state


def convert_zero_checkpoint_to_fp32_state_dict(
    checkpoint_dir: Folder,
    output_dir: Folder,
    max_shard_size: int | str | None = "5GB",
    safe_serialization: bool = False,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
) -> None:
    """Write `pytorch_model.bin` or `model.safetensors`, or their shards and an index."""
    largest = math.inf if max_shard_size is None else parse_bytes(str(max_shard_size))
    if not largest:
        raise ConfigError(bad_value("max_shard_size", max_shard_size, "a size, such as '5GB'"))
    state = get_fp32_state_dict_from_zero_checkpoint(
        checkpoint_dir, tag, exclude_frozen_parameters, lazy_mode=True
    )
    weights = {name: value for name, value in state.items() if isinstance(value, LazyWeight)}
    kinds = {name: (tuple(weight.shape), weight.dtype) for name, weight in weights.items()}
    folder = Path(output_dir).expanduser()
    if safe_serialization:
        files = TensorFiles(folder, Description("model", {}, None, []), kinds, largest)
        try:
            for name, weight in weights.items():
                files.write(name, weight.contiguous())
            files.finish()
        finally:
            files.discard()
        written = {path.name for path in folder.glob("*.safetensors*")}
    else:
        written = _write_pickles(folder, weights, split_into_files("pytorch_model", kinds, largest))
    for path in folder.iterdir():
        if _WEIGHT_FILES.fullmatch(path.name) and path.name not in written:
            path.unlink()


def load_state_dict_from_zero_checkpoint(
    model: Model, checkpoint_dir: Folder, tag: str | None = None
) -> Model:
    """Move a plain model to the host, load the whole weights into it, and return it."""
    state = get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag)
    model.cpu().load_state_dict(state, strict=False)
    return model


# Lightning passes the files that these two name to `torch.load`, for the stage and its own state.
# Our checkpoints have no such files, and DeepSpeed's need its classes, so both get stand-ins.


def get_optim_files(checkpoint_dir: Folder) -> list[str]:
    """Name a temporary file with only a `zero_stage`, which `get_model_state_file` ignores."""
    reading.locate(Path(checkpoint_dir))
    return [_stand_in({"optimizer_state_dict": {"zero_stage": 3}})]


def get_model_state_file(checkpoint_dir: Folder, zero_stage: int) -> str:
    """Name a temporary file with the first rank's client state and the engine's counters."""
    save = reading.open_save(reading.locate(Path(checkpoint_dir)))
    save.fit()
    extra = save.extra(0)
    return _stand_in(extra["engine"] | extra["client_state"] if is_engine_extra(extra) else extra)


def _write_pickles(
    folder: Path, weights: dict[str, LazyWeight], shards: dict[str, list[str]]
) -> set[str]:
    """Write one shard at a time, and return the files' names."""
    weight_map = {name: f"{stem}.bin" for stem, names in shards.items() for name in names}
    written = {f"{stem}.bin" for stem in shards}
    with folders.naming("write", folder):
        folder.mkdir(parents=True, exist_ok=True)
        for stem, names in shards.items():
            read = functools.cache(LazyWeight.contiguous)
            torch.save({name: read(weights[name]) for name in names}, folder / f"{stem}.bin")
        if len(shards) > 1:
            total = sum(weight.shape.numel() * weight.dtype.itemsize for weight in weights.values())
            index = {"metadata": {"total_size": total}, "weight_map": weight_map}
            (path := folder / "pytorch_model.bin.index.json").write_text(
                json.dumps(index, indent=2)
            )
            written.add(path.name)
    return written


@functools.cache
def _scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """Return a folder that is removed when the process ends."""
    return tempfile.TemporaryDirectory(prefix="zerograph-")


def _stand_in(content: Any) -> str:
    with tempfile.NamedTemporaryFile(dir=_scratch_folder().name, delete=False) as file:
        torch.save(content, file)
    return file.name
