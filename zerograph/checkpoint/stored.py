"""`Save`, which is what `load` and `export` need of any format, and the reader of our own."""

import functools
import io
import json
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from zerograph.checkpoint import codec, folders
from zerograph.checkpoint.folders import Manifest, Seal, damaged, index_name, parsing
from zerograph.errors import CheckpointError
from zerograph.sharding.boxes import Box, assemble, box_of


class LazyTensor:
    """A tensor whose values are still in files, with the function that reads a box of it."""

    def __init__(
        self, shape: Sequence[int], dtype: torch.dtype, read_box: Callable[[Box], Tensor]
    ) -> None:
        self.shape, self.dtype, self._read_box = tuple(shape), dtype, read_box

    def read(self, box: Box | None = None) -> Tensor:
        """Copy the tensor, or a box of it, to the host."""
        return self._read_box(box_of(self.shape) if box is None else box)

    def numel(self) -> int:
        return math.prod(self.shape)


class Save(ABC):
    """A complete save, open for reading. Call `verify`, then `fit`, and then read."""

    marks_frozen = False  # whether the model's table marks every parameter that was frozen

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.tensors: dict[str, LazyTensor] = {}
        # What each rank wrote beside its tensors, as in our format's `rank-R.json`.
        self.parts: list[dict[str, Any]] = []

    @abstractmethod
    def verify(self, position: int = 0, among: int = 1) -> None:
        """Check this reader's share of the files against their checksums."""

    def fit(self, model: nn.Module | None = None, optimizer: Any = None) -> None:  # noqa: B027
        """Put another format's `parts` in terms of this model's names and optimizer's groups."""

    def contents(self) -> set[str]:
        """Return which of `"optimizer"`, `"scheduler"` and DeepSpeed's `"counters"` it has."""
        return self.parts[0].keys() & {"optimizer", "scheduler"}

    def extra(self, rank: int) -> Any:
        """Return what the training script has saved of its own."""
        return self.decode(self.part_of(rank)["extra"])

    def scheduler_state(self, scheduler: Any) -> Any:
        """Return the state for this scheduler, or raise if the save has another's."""
        saved, ours = self.parts[0].get("scheduler"), type(scheduler).__name__
        if saved is None or saved["class"] != ours:
            theirs = saved["class"] if saved else "no scheduler"
            raise self.misfit(f"has {theirs}, and this is a {ours}")
        return self.decode(saved["state"])

    def part_of(self, rank: int) -> dict[str, Any]:
        return self.parts[rank % len(self.parts)]

    def table(self, name: str, rank: int = 0) -> dict[str, Any]:
        """Merge a table of which each rank has written some entries. This rank's own win."""
        parts = *reversed(self.parts), self.part_of(rank)
        return {key: entry for part in parts for key, entry in part.get(name, {}).items()}

    def tensor_of(self, entry: Mapping[str, Any]) -> LazyTensor | None:
        """Return the tensor for an entry of the model's table, unless that has another value."""
        value = entry.get("value")
        key = value.get("tensor") if isinstance(value, dict) else entry.get("parameter")
        return self.tensors[key] if key else None

    def decode(self, value: Any) -> Any:
        return codec.decode(value, lambda key: self.tensors[key].read())

    def misfit(self, how: str) -> CheckpointError:
        return CheckpointError(f"{self.folder} {how}. Load it into what it was saved from.")


class OwnSave(Save):
    """What `zerograph.save` has written. The pickled `.metadata` is never opened."""

    marks_frozen = True

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._manifest = Manifest.read(folder)
        self._chunks: dict[str, list[dict[str, Any]]] = defaultdict(list)
        with parsing(folder):
            self._read_indexes()
            self._require_complete()
            for key, (first, *_) in self._chunks.items():
                shape, dtype = first["shape"], codec.dtype_named(first["dtype"])
                self.tensors[key] = LazyTensor(shape, dtype, functools.partial(self._box, key))

    def _read_indexes(self) -> None:
        manifest = self._manifest
        for path in (self.folder / index_name(rank) for rank in range(manifest.world_size)):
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

    def _box(self, key: str, box: Box) -> Tensor:
        chunks = [(_box_of(c), functools.partial(self._read, c)) for c in self._chunks[key]]
        if read := next((read for own, read in chunks if own == box), None):
            return read()
        return assemble(box, self.tensors[key].dtype, chunks)

    def _read(self, chunk: dict[str, Any], part: tuple[slice, ...] = ()) -> Tensor:
        path = self.folder / chunk["file"]
        with folders.naming("read", path), path.open("rb") as file:
            file.seek(chunk["offset"])
            data = io.BytesIO(file.read(chunk["length"]))
        values = torch.load(data, map_location="cpu", weights_only=True)
        if type(values) is not Tensor:
            raise damaged(path, "it holds something that is no tensor")
        if (list(values.shape), codec.name_of(values.dtype)) != (chunk["sizes"], chunk["dtype"]):
            raise damaged(path, "it holds a tensor of another shape or dtype than its index says")
        return values[part] if part else values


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


def _box_of(chunk: dict[str, Any]) -> Box:
    return [range(at, at + size) for at, size in zip(chunk["offsets"], chunk["sizes"], strict=True)]


def _as_version_3(chunk: dict[str, Any]) -> dict[str, Any]:
    """Convert a chunk of version 2, which is a slice along `dim`, or of version 1, along 0."""
    box = box_of(chunk["shape"], chunk.get("dim", 0), (chunk["start"], chunk["rows"]))
    return chunk | {"offsets": [side.start for side in box], "sizes": [*map(len, box)]}
