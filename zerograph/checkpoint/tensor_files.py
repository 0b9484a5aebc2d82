"""Describes the files and tensor names of an export, and writes them one tensor at a time.

The writer of safetensors would take all tensors at once.
"""

import json
import math
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from zerograph.capture.adapter import Adapter
from zerograph.checkpoint import codec, folders
from zerograph.errors import CheckpointError, UnsupportedError
from zerograph.quantized.modules import named_codecs

Geometry = tuple[Sequence[int], Sequence[int], int]  # a view's shape, strides and offset
Piece = tuple[str, Geometry | None]  # a tensor in the files, as all of the model's or a view of it


class Description(NamedTuple):
    """An export's files and names as plain data, so that a checkpoint can store them."""

    stem: str  # the start of the tensor files' names
    files: dict[str, str]  # the other files, with their text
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


def describe(model: nn.Module) -> Description:
    """Describe the model's export, in the files of its library if it has one."""
    description: Description | None = Adapter.registered.describe_export(model)
    if description is None and (quantized := next(named_codecs(model), None)):
        raise UnsupportedError(
            f"'{quantized[0]}' is quantized, and only its library knows the files for that. Call "
            "model.save_pretrained, or save zerograph.full_state_dict(model)."
        )
    return description or Description("model", {}, None, [])


Kind = tuple[tuple[int, ...], torch.dtype]

_LARGEST_FILE = 5 * 10**9
_DTYPES = {
    torch.bool: "BOOL",
    torch.bfloat16: "BF16",
    torch.complex64: "C64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    **{getattr(torch, f"float{bits}"): f"F{bits}" for bits in (16, 32, 64)},
    **{getattr(torch, f"int{bits}"): f"I{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): f"U{bits}" for bits in (8, 16, 32, 64)},
}


def split_into_files(stem: str, kinds: Mapping[str, Kind], largest: float) -> dict[str, list[str]]:
    """Map each file's stem, numbered as transformers does, to the names of its tensors."""
    batches: list[list[str]] = [[]]
    filled = 0
    for name, (shape, dtype) in kinds.items():
        nbytes = math.prod(shape) * dtype.itemsize
        if batches[-1] and filled + nbytes > largest:
            batches.append([])
            filled = 0
        batches[-1].append(name)
        filled += nbytes
    if len(batches) == 1:
        return {stem: batches[0]}
    return {f"{stem}-{n:05}-of-{len(batches):05}": names for n, names in enumerate(batches, 1)}


class TensorFiles:
    """Writes an export. Nothing in the folder is replaced before all of it is written."""

    def __init__(
        self,
        folder: Path,
        description: Description,
        kinds: Mapping[str, Kind],
        largest_file: float | None = None,
    ) -> None:
        self._folder, self._description, self._kinds = folder, description, kinds
        self._draft = folders.unfinished(folder, "export")
        self._places: dict[str, tuple[str, int]] = {}
        for name, (_, dtype) in kinds.items():
            if dtype not in _DTYPES:
                raise CheckpointError(f"safetensors has no {dtype} for '{name}'. Use a checkpoint.")
        with folders.naming("write", folder):
            shutil.rmtree(self._draft, ignore_errors=True)
            self._draft.mkdir(parents=True)
            largest = largest_file or _LARGEST_FILE
            for stem, names in split_into_files(description.stem, kinds, largest).items():
                self._begin(f"{stem}.safetensors", names)

    def write(self, name: str, tensor: Tensor) -> None:
        file_name, offset = self._places[name]
        data = tensor.to("cpu", self._kinds[name][1]).contiguous().view(-1).view(torch.uint8)
        with folders.naming("write", self._folder), (self._draft / file_name).open("r+b") as file:
            file.seek(offset)
            file.write(data.numpy().data)

    def finish(self) -> None:
        """Write the small files, and replace an earlier export with this one."""
        stem, texts = self._description.stem, dict(self._description.files)
        weight_map = {name: file_name for name, (file_name, _) in self._places.items()}
        if len(set(weight_map.values())) > 1:
            total = {"total_size": sum(map(self._nbytes, self._kinds))}
            index = {"metadata": total, "weight_map": weight_map}
            texts[f"{stem}.safetensors.index.json"] = json.dumps(index, indent=2) + "\n"
        if (self._folder / "README.md").exists():
            texts.pop("README.md", None)
        if "config.json" in texts and stem == "model":
            config = json.loads(texts["config.json"]) | {"dtype": codec.name_of(self._main_dtype())}
            texts["config.json"] = json.dumps(config, indent=2, sort_keys=True) + "\n"
        with folders.naming("write", self._folder):
            for name, text in texts.items():
                (self._draft / Path(name).name).write_text(text)
            written = {path.name: path for path in self._draft.iterdir()}
            for path in written.values():
                folders.sync(path)
            for name, path in written.items():
                path.replace(self._folder / name)
            ours = re.compile(rf"{stem}(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
            for path in self._folder.iterdir():
                if ours.fullmatch(path.name) and path.name not in written:
                    path.unlink()
            self._draft.rmdir()
            folders.sync(self._folder)

    def discard(self) -> None:
        shutil.rmtree(self._draft, ignore_errors=True)

    def _begin(self, file_name: str, names: list[str]) -> None:
        header: dict[str, object] = {"__metadata__": {"format": "pt"}}
        starts, end = {}, 0
        # With the widest first, each tensor is aligned.
        for name in sorted(names, key=lambda name: -self._kinds[name][1].itemsize):
            (shape, dtype), starts[name], end = self._kinds[name], end, end + self._nbytes(name)
            header[name] = {
                "dtype": _DTYPES[dtype],
                "shape": shape,
                "data_offsets": [starts[name], end],
            }
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        (self._draft / file_name).write_bytes(len(text).to_bytes(8, "little") + text)
        self._places |= {name: (file_name, 8 + len(text) + start) for name, start in starts.items()}

    def _nbytes(self, name: str) -> int:
        shape, dtype = self._kinds[name]
        return math.prod(shape) * dtype.itemsize

    def _main_dtype(self) -> torch.dtype:
        """Return the widest dtype among the matrices, so that loading in it rounds none."""
        dtypes = {d for shape, d in self._kinds.values() if d.is_floating_point and len(shape) > 1}
        return max(dtypes, key=lambda dtype: dtype.itemsize, default=torch.float32)
