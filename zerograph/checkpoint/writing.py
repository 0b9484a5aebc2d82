"""Writes a save's files, in the layout of `torch.distributed.checkpoint`.

`dcp.save` would agree through the model's process group, where a dead rank is a silent hang and a
background thread crosses training's collectives. Its writer would also keep a host copy of each
tensor until the file ends. So only `.metadata` is left to torch.
"""

import io
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, StorageMeta, TensorProperties
from torch.distributed.checkpoint.storage import WriteResult

from zerograph import _torch
from zerograph.checkpoint import codec, folders
from zerograph.checkpoint.folders import Manifest, Seal, index_name
from zerograph.errors import CheckpointError
from zerograph.offload import files


class Chunk(NamedTuple):
    """A box of a tensor, given by the whole shape and by where its values start."""

    values: Tensor
    shape: tuple[int, ...]
    offsets: tuple[int, ...]

    @classmethod
    def whole(cls, tensor: Tensor) -> "Chunk":
        return cls(tensor, tuple(tensor.shape), (0,) * tensor.dim())


@dataclass
class Part:
    """The tensors and plain data that one rank writes."""

    rank: int  # among all ranks of the model
    data_parallel_rank: int
    is_in_first_group: bool  # whether its group writes what tensor parallelism replicates
    tensors: dict[str, list[Chunk]] = field(default_factory=dict)
    state: dict[str, Any] = field(default_factory=dict)

    def keep(self, tensor: Tensor) -> str:
        """Add a tensor that is this rank's own, and return its key."""
        key = f"rank-{self.rank}.{len(self.tensors)}"
        self.tensors[key] = [Chunk.whole(plain_values("A tensor to save", tensor))]
        return key

    def snapshot(self) -> "Part":
        """Return a copy on the host, which training no longer changes."""

        def copied(chunk: Chunk) -> Chunk:
            values = files.resident(chunk.values)
            return chunk._replace(values=values.to("cpu", copy=values is chunk.values))

        return replace(self, tensors={k: [*map(copied, own)] for k, own in self.tensors.items()})


def plain_values(what: str, tensor: Tensor) -> Tensor:
    """Return a tensor's values in torch's own class, which alone can be read without its code."""
    if hasattr(tensor, "full_tensor"):
        return cast(Tensor, tensor.full_tensor())
    if not _torch.has_own_dispatch(tensor) and not tensor.is_quantized and not tensor.is_meta:
        return tensor if type(tensor) is Tensor else tensor.as_subclass(Tensor)
    if "dequantize" not in vars(type(tensor)):
        raise CheckpointError(
            f"{what} is a {type(tensor).__name__} on {tensor.device} in {tensor.dtype}, which "
            "could not be loaded again. Convert it to a plain tensor."
        )
    return tensor.dequantize()


def write_part(folder: Path, part: Part) -> dict[str, Seal]:
    """Write this rank's tensors and its index of them."""
    name, tensors = f"__{part.rank}_0.distcp", defaultdict(list)
    with folders.naming("write", folder), _SealedFile(io.FileIO(folder / name, "wb")) as file:
        for key, chunks in part.tensors.items():
            for values, shape, offsets in chunks:
                box = {"shape": shape, "offsets": offsets, "sizes": values.shape}
                place = {"file": name, **file.save(values)}
                tensors[key].append({"dtype": codec.name_of(values.dtype), **box, **place})
        file.flush()
        folders.sync(folder / name)
    index = json.dumps({"tensors": tensors, **part.state}).encode()
    folders.write_durably(folder / index_name(part.rank), index)
    return {name: file.seal, index_name(part.rank): Seal.of([index])}


def finish(folder: Path, seals: Sequence[Mapping[str, Seal]], keep: int) -> None:
    """Write the files that cover all ranks, and make the save the newest."""
    everything = {name: Seal(*seal) for own in seals for name, seal in own.items()}
    for name, seal in everything.items():
        if not (folder / name).exists() or (folder / name).stat().st_size != seal.nbytes:
            raise CheckpointError(
                f"The first rank does not see all of {folder / name}, which another has written. "
                "Save to a folder that all ranks share."
            )
    tensors: dict[str, Any] = {}
    results = []
    for rank in range(len(seals)):
        index = json.loads((folder / index_name(rank)).read_bytes())["tensors"]
        for key, chunk in ((key, chunk) for key, own in index.items() for chunk in own):
            shape, offsets, sizes = (torch.Size(chunk[k]) for k in ("shape", "offsets", "sizes"))
            properties = TensorProperties(codec.dtype_named(chunk["dtype"]))
            tensors.setdefault(key, dcp.TensorStorageMetadata(properties, shape, []))
            tensors[key].chunks.append(dcp.ChunkStorageMetadata(offsets, sizes))
            place = _torch.checkpoint_place(chunk["file"], chunk["offset"], chunk["length"])
            results.append(WriteResult(MetadataIndex(key, offsets), chunk["length"], place))
    with folders.naming("write", folder / ".metadata"):
        _Finisher(folder).finish(dcp.Metadata(tensors), [results])
    everything[".metadata"] = Seal.of_file(folder / ".metadata")
    Manifest(len(seals), everything).write(folder)
    folders.commit(folder, keep)


class _Finisher(dcp.FileSystemWriter):
    def storage_meta(self) -> StorageMeta:
        """Leave out the folder's name, since the folder is renamed after the write."""
        return StorageMeta()


class _SealedFile(io.BufferedWriter):
    """A file of tensors, which computes its checksum as it is written."""

    seal = Seal(0, 0)
    _failure: OSError | None = None

    def save(self, values: Tensor) -> dict[str, int]:
        """Append a tensor as `torch.save` writes it, and return where it lies."""
        files.require_whole(values)
        start, values = self.seal.nbytes, values.detach()
        fills_storage = values.untyped_storage().nbytes() == values.nbytes
        if not (values.is_cpu and values.is_contiguous() and fills_storage):
            values = torch.empty(values.shape, dtype=values.dtype, device="cpu").copy_(values)
        try:
            torch.save(values, self)
        except RuntimeError as error:
            # torch.save puts an error of its own over the disk's.
            raise self._failure or error from None
        return {"offset": start, "length": self.seal.nbytes - start}

    def write(self, data: Any) -> int:
        self.seal = self.seal.followed_by(data)
        try:
            return super().write(data)
        except OSError as error:
            self._failure = error
            raise
