"""`deepspeed.utils.zero_to_fp32`: a checkpoint's whole weights, in one process with no GPU.

The functions read the engine's checkpoints and DeepSpeed's own alike.
"""

import functools
import math
import re
import tempfile
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from zerograph.checkpoint import folders, reading, tensor_files
from zerograph.checkpoint.stored import LazyTensor
from zerograph.deepspeed.engine_checkpoints import Folder, is_engine_extra
from zerograph.errors import ConfigError, bad_value
from zerograph.quantities import parse_bytes

Model = TypeVar("Model", bound=nn.Module)

# The files of either format. Loaders prefer safetensors, so an earlier export's must not stay.
_WEIGHT_FILES = re.compile(
    r"(pytorch_model(-\d+-of-\d+)?\.bin|model(-\d+-of-\d+)?\.safetensors)(\.index\.json)?"
)


class LazyWeight:
    """A tensor of a checkpoint, which `contiguous` reads and widens."""

    def __init__(self, stored: LazyTensor) -> None:
        is_narrow = stored.dtype.is_floating_point and stored.dtype.itemsize < 4
        self.dtype = torch.float32 if is_narrow else stored.dtype
        self.shape, self._stored = torch.Size(stored.shape), stored

    def contiguous(self) -> Tensor:
        return self._stored.read().to(self.dtype).contiguous()


def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: Folder,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
    lazy_mode: bool = False,
) -> dict[str, Any]:
    """Return the whole state dict on the host, with 16-bit tensors widened to fp32.

    `tag` is by default read from `latest`. With `lazy_mode`, each tensor stays in the files until
    its `contiguous()` is called.
    """
    save = reading.open_alone(Path(checkpoint_dir, "" if tag is None else str(tag)).expanduser())
    # Tied names get one tensor.
    weight_of, read = functools.cache(LazyWeight), functools.cache(LazyWeight.contiguous)
    state = {}
    for name, entry in save.table("model").items():
        if entry.get("frozen") and exclude_frozen_parameters:
            continue
        if stored := save.tensor_of(entry):
            state[name] = weight_of(stored) if lazy_mode else read(weight_of(stored))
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
    kinds = {name: tensor_files.meta_like(weight) for name, weight in weights.items()}
    folder = Path(output_dir).expanduser()
    file_name = "model.safetensors" if safe_serialization else "pytorch_model.bin"
    files, index = tensor_files.split_into_files(file_name, kinds, largest)
    if safe_serialization:
        description = tensor_files.Description("model", {}, None, [])
        with tensor_files.safetensors_writer(folder, description, kinds, largest) as write:
            for name, weight in weights.items():
                write(name, weight.contiguous())
    else:
        with folders.naming("write", folder):
            folder.mkdir(parents=True, exist_ok=True)
            for file, names in files.items():
                read = functools.cache(LazyWeight.contiguous)
                torch.save({name: read(weights[name]) for name in names}, folder / file)
            for file, text in index.items():
                (folder / file).write_text(text)
    for path in folder.iterdir():
        if _WEIGHT_FILES.fullmatch(path.name) and path.name not in {*files, *index}:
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


@functools.cache
def _scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """Return a folder that is removed when the process ends."""
    return tempfile.TemporaryDirectory(prefix="zerograph-")


def _stand_in(content: Any) -> str:
    with tempfile.NamedTemporaryFile(dir=_scratch_folder().name, delete=False) as file:
        torch.save(content, file)
    return file.name
