"""Writes a save's files with torch's checkpoint writer.

`dcp.save` would agree through the model's process group, where a dead rank is a silent hang and a
background thread crosses training's collectives. So its steps are taken here, with none of that.
"""

import contextlib
import io
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint import planner
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.metadata import MetadataIndex, StorageMeta, TensorProperties
from torch.distributed.checkpoint.storage import WriteResult

from zerograph import _torch
from zerograph.checkpoint import codec, folders
from zerograph.checkpoint.manifest import Manifest, Seal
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
    """The tensors and plain data that one rank writes.

    Attributes:
        rank: Among all ranks of the model.
        data_parallel_rank: In its data-parallel group.
        is_in_first_group: Whether that group writes what tensor parallelism replicates.
    """

    rank: int
    data_parallel_rank: int
    is_in_first_group: bool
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


def index_name(rank: int) -> str:
    return f"rank-{rank}.json"


def write_part(folder: Path, part: Part) -> dict[str, Seal]:
    """Write this rank's tensors and its index of them."""
    rank = part.rank
    chunks = {(key, chunk.offsets): chunk for key, own in part.tensors.items() for chunk in own}
    items = [
        _item(key, values.dtype, shape, offsets, values.shape)
        for (key, _), (values, shape, offsets) in chunks.items()
    ]
    writer = dcp.FileSystemWriter(folder)
    # Copying ahead pins host memory for all that it writes, and in a new thread uses the first GPU.
    writer.per_thread_copy_ahead = 0
    sealing = writer.fs = _Sealing()
    with folders.naming("write", folder):
        # Each plan is named after its place in the list.
        plans = writer.prepare_global_plan([dcp.SavePlan([])] * rank + [dcp.SavePlan(items)])
        try:
            results = writer.write_data(plans[rank], _Source(chunks)).wait()
        except RuntimeError as error:
            # torch.save puts an error of its own over the disk's.
            raise sealing.failure or error from None
    tensors = defaultdict(list)
    for result in results:
        chunk, place = chunks[_key_of(result.index)], result.storage_data
        tensors[result.index.fqn].append(
            {
                "dtype": codec.name_of(chunk.values.dtype),
                "shape": chunk.shape,
                "offsets": chunk.offsets,
                "sizes": chunk.values.shape,
                "file": place.relative_path,
                "offset": place.offset,
                "length": place.length,
            }
        )
    index = json.dumps({"tensors": tensors, **part.state}).encode()
    folders.write_durably(folder / index_name(rank), index)
    return {**sealing.seals, index_name(rank): Seal.of([index])}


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
            dtype = codec.dtype_named(chunk["dtype"])
            item = _item(key, dtype, chunk["shape"], chunk["offsets"], chunk["sizes"])
            data: Any = item.tensor_data
            tensors.setdefault(key, dcp.TensorStorageMetadata(data.properties, data.size, []))
            tensors[key].chunks.append(data.chunk)
            place = _torch.checkpoint_place(chunk["file"], chunk["offset"], chunk["length"])
            results.append(WriteResult(item.index, chunk["length"], place))
    with folders.naming("write", folder / ".metadata"):
        _Finisher(folder).finish(dcp.Metadata(tensors), [results])
    everything[".metadata"] = Seal.of_file(folder / ".metadata")
    Manifest(len(seals), everything).write(folder)
    folders.commit(folder, keep)


def _key_of(index: MetadataIndex) -> tuple[str, tuple[int, ...]]:
    return index.fqn, tuple(index.offset or ())


def _item(
    key: str, dtype: torch.dtype, shape: Sequence[int], offsets: Sequence[int], sizes: Sequence[int]
) -> Any:
    chunk = dcp.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))
    data = planner.TensorWriteData(chunk, TensorProperties(dtype), torch.Size(shape))
    return dcp.WriteItem(MetadataIndex(key, offsets), planner.WriteItemType.SHARD, tensor_data=data)


class _Source(dcp.DefaultSavePlanner):
    def __init__(self, chunks: Mapping[tuple[str, tuple[int, ...]], Chunk]) -> None:
        super().__init__()
        self._chunks = chunks
        self._copy: Tensor | None = None

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor:
        # The writer keeps each tensor until its file ends. It has written the last one by now.
        if self._copy is not None:
            self._copy.untyped_storage().resize_(0)
            self._copy = None
        values = self._chunks[_key_of(write_item.index)].values
        files.require_whole(values)
        fills_storage = values.untyped_storage().nbytes() == values.nbytes
        if not (values.is_cpu and values.is_contiguous() and fills_storage):
            values = self._copy = torch.empty(values.shape, dtype=values.dtype, device="cpu").copy_(
                values.detach()
            )
        return values


class _Finisher(dcp.FileSystemWriter):
    def storage_meta(self) -> StorageMeta:
        """Leave out the folder's name, since the folder is renamed after the write."""
        return StorageMeta()


class _Sealing(FileSystem):
    """Computes each file's checksum as it is written."""

    def __init__(self) -> None:
        self.seals: dict[str, Seal] = {}
        self.failure: OSError | None = None

    @contextlib.contextmanager
    def create_stream(self, path: Any, mode: str) -> Iterator[Any]:  # type: ignore[override]
        system, name = self, Path(path).name

        class Stream(io.BufferedWriter):
            def write(self, data: Any) -> int:
                system.seals[name] = system.seals[name].followed_by(data)
                try:
                    return super().write(data)
                except OSError as error:
                    system.failure = error
                    raise

            def fileno(self) -> int:
                # The writer asks for this in order to sync, and has not flushed.
                self.flush()
                return super().fileno()

        self.seals[name] = Seal(0, 0)
        with Stream(io.FileIO(path, mode)) as stream:
            yield stream
