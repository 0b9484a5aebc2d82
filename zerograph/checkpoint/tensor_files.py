"""Describes the files and tensor names of an export, and writes them one tensor at a time.

The writer of safetensors would take all tensors at once.
"""

import contextlib
import json
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from zerograph.capture.adapter import Adapter
from zerograph.checkpoint import codec, folders
from zerograph.errors import CheckpointError, UnsupportedError
from zerograph.optim.update import in_slices
from zerograph.quantized.modules import named_codecs

Geometry = tuple[Sequence[int], Sequence[int], int]  # a view's shape, strides and offset
Piece = tuple[str, Geometry | None]  # a tensor in the files, as all of the model's or a view of it
Kinds = Mapping[str, Tensor]  # for each name, a meta tensor with the shape and the dtype to store
Write = Callable[[str, Tensor], None]  # takes a whole tensor with its name in the state dict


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


def _cut(whole: Tensor, geometry: Geometry | None) -> Tensor:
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


def meta_like(tensor: Any, dtype: torch.dtype | None = None) -> Tensor:
    """Return a meta tensor of this shape, which has the given dtype if its own is floating."""
    dtype = dtype if dtype and tensor.dtype.is_floating_point else tensor.dtype
    return torch.empty(tensor.shape, dtype=dtype, device="meta")


def split_into_files(
    file_name: str, kinds: Kinds, largest: float
) -> tuple[dict[str, list[str]], dict[str, str]]:
    """Return files with their tensors' names, numbered as transformers does, and their index."""
    batches = list(in_slices(kinds, lambda name: kinds[name].nbytes, largest))
    if len(batches) < 2:
        return {file_name: list(kinds)}, {}
    stem, _, suffix = file_name.rpartition(".")
    files = {f"{stem}-{n:05}-of-{len(batches):05}.{suffix}": b for n, b in enumerate(batches, 1)}
    index = {
        "metadata": {"total_size": sum(kind.nbytes for kind in kinds.values())},
        "weight_map": {name: file for file, names in files.items() for name in names},
    }
    return files, {f"{file_name}.index.json": json.dumps(index, indent=2) + "\n"}


@contextlib.contextmanager
def safetensors_writer(
    folder: Path, description: Description, kinds: Kinds, largest: float = 0
) -> Iterator[Write]:
    """Yield the function that takes each tensor of an export.

    Nothing in the folder is replaced before the block has ended without an error.
    """
    pieces, draft = description.pieces(kinds), folders.unfinished(folder, "export")
    stored = {new: _cut(kinds[name], view) for name in pieces for new, view in pieces[name]}
    for name, meta in stored.items():
        if (dtype := meta.dtype) not in _DTYPES:
            raise CheckpointError(f"safetensors has no {dtype} for '{name}'. Use a checkpoint.")
    file_name = f"{description.stem}.safetensors"
    files, index = split_into_files(file_name, stored, largest or _LARGEST_FILE)
    places: dict[str, tuple[Path, int]] = {}

    def write(name: str, whole: Tensor) -> None:
        for new, geometry in pieces[name]:
            values = _cut(whole, geometry).to("cpu", stored[new].dtype).contiguous()
            path, offset = places[new]
            with folders.naming("write", folder), path.open("r+b") as file:
                file.seek(offset)
                file.write(values.view(-1).view(torch.uint8).numpy().data)

    try:
        with folders.naming("write", folder):
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)
            for file, names in files.items():
                places |= _write_header(draft / file, {name: stored[name] for name in names})
        yield write
        with folders.naming("write", folder):
            for name, text in (_small_files(folder, description, stored) | index).items():
                (draft / Path(name).name).write_text(text)
            _replace_export(draft, description.stem)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _write_header(path: Path, kinds: Kinds) -> dict[str, tuple[Path, int]]:
    """Begin a file of safetensors, and return where each tensor's bytes go."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    # With the widest dtype first, each tensor is aligned.
    for name, kind in sorted(kinds.items(), key=lambda pair: -pair[1].itemsize):
        offsets = [end, end := end + kind.nbytes]
        header[name] = {"dtype": _DTYPES[kind.dtype], "shape": kind.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    return {name: (path, 8 + len(text) + header[name]["data_offsets"][0]) for name in kinds}


def _small_files(folder: Path, description: Description, kinds: Kinds) -> dict[str, str]:
    texts = dict(description.files)
    if (folder / "README.md").exists():
        texts.pop("README.md", None)
    if "config.json" in texts and description.stem == "model":
        # Loading in the widest dtype among the matrices rounds none of them.
        dtypes = {t.dtype for t in kinds.values() if t.is_floating_point() and t.dim() > 1}
        widest = max(dtypes, key=lambda dtype: dtype.itemsize, default=torch.float32)
        config = json.loads(texts["config.json"]) | {"dtype": codec.name_of(widest)}
        texts["config.json"] = json.dumps(config, indent=2, sort_keys=True) + "\n"
    return texts


def _replace_export(draft: Path, stem: str) -> None:
    """Move the draft's files up into its parent, and remove an earlier export's tensors there."""
    folder, written = draft.parent, [path.name for path in draft.iterdir()]
    for name in written:
        folders.sync(draft / name)
    for name in written:
        (draft / name).replace(folder / name)
    ours = re.compile(rf"{stem}(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
    for path in folder.iterdir():
        if ours.fullmatch(path.name) and path.name not in written:
            path.unlink()
    folders.sync(folder)
