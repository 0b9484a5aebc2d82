"""Reads a save in zerograph's own format. It never opens the pickled `.metadata`."""

import functools
import io
import json
import math
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from zerograph.checkpoint import codec, folders
from zerograph.checkpoint.folders import MANIFEST, Manifest, Seal, damaged, parsing
from zerograph.checkpoint.stored import Save, misfit
from zerograph.checkpoint.writing import index_name
from zerograph.sharding.boxes import Box, Extent, assemble, box_of


class OwnSave(Save):
    """What `zerograph.save` has written."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._manifest = Manifest.read(folder)
        self._chunks: dict[str, list[dict[str, Any]]] = defaultdict(list)
        self.parts = []
        with parsing(folder):
            self._read_indexes()
            self._require_complete()

    def _read_indexes(self) -> None:
        folder, manifest = self.folder, self._manifest
        indexes = [index_name(rank) for rank in range(manifest.world_size)]
        if index_name(len(indexes)) in manifest.files or set(indexes) - {*manifest.files}:
            raise damaged(folder / MANIFEST, "its world size does not match its files")
        for path in (folder / name for name in indexes):
            with folders.naming("read", path):
                index = path.read_bytes()
            manifest.check(path, Seal.of([index]))
            self.parts.append(json.loads(index))
            for key, own in self.parts[-1].pop("tensors").items():
                chunks = own if isinstance(own, list) else [_as_version_3(own)]
                if any(chunk["file"] not in manifest.files for chunk in chunks):
                    raise damaged(path, "it names a file that the manifest lacks")
                self._chunks[key] += chunks

    def _require_complete(self) -> None:
        """Raise unless the chunks cover each tensor, and fill each file without overlap."""
        places: dict[str, list[tuple[int, int]]] = defaultdict(list)
        for key, chunks in self._chunks.items():
            kinds = {(tuple(c["shape"]), c["dtype"], len(c["offsets"])) for c in chunks}
            if len(kinds) != 1:
                raise damaged(self.folder, f"its indexes disagree on the shape or dtype of '{key}'")
            if not _cover(chunks[0]["shape"], chunks):
                raise damaged(self.folder, f"its chunks do not cover '{key}'")
            for chunk in chunks:
                if math.prod(chunk["sizes"]) > chunk["length"]:
                    raise damaged(self.folder, f"its index has more of '{key}' than its files")
                places[chunk["file"]].append((chunk["offset"], chunk["length"]))
        for name, ranges in places.items():
            if not _fill(self._manifest.files[name].nbytes, ranges):
                raise damaged(self.folder / name, "its index does not account for its bytes")

    def verify(self, position: int = 0, among: int = 1) -> None:
        largest_first = sorted(self._manifest.files.items(), key=lambda pair: -pair[1].nbytes)
        for name, _ in largest_first[position::among]:
            self._manifest.check(self.folder / name, Seal.of_file(self.folder / name))

    def fit(self, model: nn.Module | None = None, optimizer: Any = None) -> None:
        """The save has the names and the groups already."""

    def contents(self) -> set[str]:
        return self.parts[0].keys() & {"optimizer", "scheduler"}

    def extra(self, rank: int) -> Any:
        return self.decode(self.parts[rank % len(self.parts)]["extra"])

    def scheduler_state(self, scheduler: Any) -> Any:
        saved, ours = self.parts[0].get("scheduler"), type(scheduler).__name__
        if saved is None or saved["class"] != ours:
            theirs = saved["class"] if saved else "no scheduler"
            raise misfit(self, f"has {theirs}, and this is a {ours}")
        return self.decode(saved["state"])

    def kind_of(self, key: str) -> tuple[tuple[int, ...], torch.dtype]:
        first = self._chunks[key][0]
        return tuple(first["shape"]), codec.dtype_named(first["dtype"])

    def tensor(self, key: str, dim: int = 0, extent: Extent | None = None) -> Tensor:
        return self.box(key, box_of(self.kind_of(key)[0], dim, extent))

    def box(self, key: str, box: Box) -> Tensor:
        chunks, dtype = self._chunks[key], self.kind_of(key)[1]
        boxes = [_box(chunk) for chunk in chunks]
        if box in boxes:
            return self._read(chunks[boxes.index(box)])
        readers = [functools.partial(self._read_part, chunk) for chunk in chunks]
        return assemble(box, dtype, zip(boxes, readers, strict=True))

    def _read_part(self, chunk: dict[str, Any], part: tuple[slice, ...]) -> Tensor:
        return self._read(chunk)[part]

    def _read(self, chunk: dict[str, Any]) -> Tensor:
        path = self.folder / chunk["file"]
        with folders.naming("read", path), path.open("rb") as file:
            file.seek(chunk["offset"])
            data = io.BytesIO(file.read(chunk["length"]))
        values = torch.load(data, map_location="cpu", weights_only=True)
        if type(values) is not Tensor:
            raise damaged(path, "it holds something that is no tensor")
        box = _box(chunk)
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


def _cover(shape: list[int], chunks: list[dict[str, Any]]) -> bool:
    """Whether the chunks are the cells of a grid over the whole tensor."""
    cells = {tuple(zip(chunk["offsets"], chunk["sizes"], strict=False)) for chunk in chunks}
    if any(len(cell) != len(shape) for cell in cells):
        return False
    sides = [{cell[dim] for cell in cells} for dim in range(len(shape))]
    return all(map(_fill, shape, sides)) and len(cells) == math.prod(map(len, sides))


def _box(chunk: dict[str, Any]) -> Box:
    return [range(at, at + size) for at, size in zip(chunk["offsets"], chunk["sizes"], strict=True)]


def _as_version_3(chunk: dict[str, Any]) -> dict[str, Any]:
    """Convert a chunk of version 2, which is a slice along `dim`, or of version 1, along 0."""
    box = box_of(chunk["shape"], chunk.get("dim", 0), (chunk["start"], chunk["rows"]))
    return chunk | {"offsets": [side.start for side in box], "sizes": [*map(len, box)]}
