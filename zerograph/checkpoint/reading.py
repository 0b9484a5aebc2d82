"""Reads a save, in one process or on each rank. It never opens the pickled `.metadata`."""

import io
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from zerograph.checkpoint import codec, folders
from zerograph.checkpoint.manifest import MANIFEST, Manifest, Seal, damaged
from zerograph.checkpoint.writing import index_name


class Save:
    """A complete save, open for reading.

    Attributes:
        parts: What each rank wrote beside its tensors.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._manifest = manifest = Manifest.read(folder)
        self._chunks: dict[str, list[dict[str, Any]]] = defaultdict(list)
        self.parts: list[dict[str, Any]] = []
        indexes = [index_name(rank) for rank in range(manifest.world_size)]
        if (
            not indexes
            or index_name(len(indexes)) in manifest.files
            or set(indexes) - {*manifest.files}
        ):
            raise damaged(folder / MANIFEST, "its world size does not match its files")
        for path in (folder / name for name in indexes):
            with folders.naming("read", path):
                index = path.read_bytes()
            manifest.check(path, Seal.of([index]))
            self.parts.append(json.loads(index))
            for key, chunk in self.parts[-1].pop("tensors").items():
                if chunk["file"] not in manifest.files:
                    raise damaged(path, "it names a file that the manifest lacks")
                self._chunks[key].append(chunk)
        self._require_complete()

    def _require_complete(self) -> None:
        """Raise unless the chunks cover each tensor, and fill each file without overlap."""
        places: dict[str, list[tuple[int, int]]] = defaultdict(list)
        for key, chunks in self._chunks.items():
            kinds = {(tuple(c["shape"]), c["dtype"], c.get("dim", 0)) for c in chunks}
            shape, _, dim = next(iter(kinds))
            if len(kinds) > 1 or dim not in range(len(shape) or 1):
                raise damaged(self.folder, f"its indexes disagree on the shape or dtype of '{key}'")
            if shape and not _fill(shape[dim], {(c["start"], c["rows"]) for c in chunks}):
                raise damaged(self.folder, f"its chunks do not cover '{key}'")
            for chunk in chunks:
                places[chunk["file"]].append((chunk["offset"], chunk["length"]))
        for name, ranges in places.items():
            if not _fill(self._manifest.files[name].nbytes, ranges):
                raise damaged(self.folder / name, "its index does not account for its bytes")

    def verify(self, position: int = 0, among: int = 1) -> None:
        """Check every byte of this reader's share of the files."""
        largest_first = sorted(self._manifest.files.items(), key=lambda pair: -pair[1].nbytes)
        for name, _ in largest_first[position::among]:
            self._manifest.check(self.folder / name, Seal.of_file(self.folder / name))

    def __contains__(self, key: str) -> bool:
        return key in self._chunks

    def kind_of(self, key: str) -> tuple[tuple[int, ...], torch.dtype]:
        first = self._chunks[key][0]
        return tuple(first["shape"]), codec.dtype_named(first["dtype"])

    def united(self, name: str) -> dict[str, Any]:
        """Merge a table of which each rank has written some entries."""
        return {k: v for part in reversed(self.parts) for k, v in part.get(name, {}).items()}

    def decode(self, value: Any) -> Any:
        return codec.decode(value, self.tensor)

    def tensor(self, key: str, dim: int = 0, extent: tuple[int, int] | None = None) -> Tensor:
        """Read a tensor to the host, or the slice with this start and length along `dim`."""
        shape, dtype = self.kind_of(key)
        chunks = self._chunks[key]
        if not shape:
            return self._read(chunks[0])
        wanted = _box(shape, dim, *(extent or (0, shape[dim])))
        # Version 1 has only slices along dimension 0.
        boxes = [_box(shape, c.get("dim", 0), c["start"], c["rows"]) for c in chunks]
        if wanted in boxes:
            return self._read(chunks[boxes.index(wanted)])
        result = torch.empty([len(side) for side in wanted], dtype=dtype, device="cpu")
        for chunk, box in zip(chunks, boxes, strict=True):
            sides = zip(wanted, box, strict=True)
            common = [range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in sides]
            if all(common):
                result[_within(wanted, common)] = self._read(chunk)[_within(box, common)]
        return result

    def _read(self, chunk: dict[str, Any]) -> Tensor:
        path = self.folder / chunk["file"]
        with folders.naming("read", path), path.open("rb") as file:
            file.seek(chunk["offset"])
            data = io.BytesIO(file.read(chunk["length"]))
        values = torch.load(data, map_location="cpu", weights_only=True)
        if type(values) is not Tensor:
            raise damaged(path, "it holds something that is no tensor")
        box = _box(chunk["shape"], chunk.get("dim", 0), chunk["start"], chunk["rows"])
        if (list(values.shape), codec.name_of(values.dtype)) != ([*map(len, box)], chunk["dtype"]):
            raise damaged(path, "it holds a tensor of another shape or dtype than its index says")
        return values


def _fill(size: int, ranges: Iterable[tuple[int, int]]) -> bool:
    """Whether ranges with these starts and lengths follow one another from 0 to `size`."""
    end = 0
    for start, length in sorted(each for each in ranges if each[1]):
        if start != end or length < 0:
            return False
        end += length
    return end == size


def _box(shape: Sequence[int], dim: int, start: int, length: int) -> list[range]:
    """Return the range of a slice's indices along each dimension."""
    return [range(start, start + length) if d == dim else range(n) for d, n in enumerate(shape)]


def _within(outer: Sequence[range], inner: Sequence[range]) -> tuple[slice, ...]:
    sides = zip(outer, inner, strict=True)
    return tuple(slice(b.start - a.start, b.stop - a.start) for a, b in sides)


def contents(path: Path) -> set[str]:
    """Return which of `"optimizer"` and `"scheduler"` a checkpoint has."""
    return Save(folders.newest(path)).parts[0].keys() & {"optimizer", "scheduler"}
