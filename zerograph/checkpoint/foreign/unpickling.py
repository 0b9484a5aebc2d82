"""Reads pickles and the files of `torch.save`, without running their code or loading their tensors.

[Note: inert unpickling]
A pickle runs code by naming a global and calling it. Here no name is ever imported: each becomes a
`Record`, which only notes how it was called. A second pass turns the records on an allowlist into
values. The others stay records, and their attributes can be read as data.
"""

import argparse
import contextlib
import dataclasses
import io
import math
import mmap
import pickle
import struct
import zipfile
import zlib
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from zerograph.checkpoint import folders
from zerograph.checkpoint.codec import require_bounded
from zerograph.checkpoint.folders import damaged
from zerograph.checkpoint.stored import LazyTensor
from zerograph.errors import CheckpointError
from zerograph.sharding.boxes import slices_of

_BLOCK = 2**22
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C


@dataclasses.dataclass
class _Storage:
    path: Path
    dtype: torch.dtype
    nbytes: int
    start: int = -1  # in the file, which is known once the pickle has been read


class FileTensor(LazyTensor):
    """A strided view of a file's bytes. Only the pages that a read needs are touched."""

    def __init__(
        self, storage: _Storage, offset: int, shape: Any, strides: Any, dtype: torch.dtype
    ) -> None:
        super().__init__(shape, dtype, lambda box: self.read_part(slices_of(box)))
        self.storage, self.offset, self.strides = storage, offset, tuple(strides)
        self._span = 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
        is_inside = (offset + self._span) * dtype.itemsize <= storage.nbytes
        if min((offset, *shape, *strides)) < 0 or (self.numel() and not is_inside):
            raise ValueError("a tensor reaches outside its storage")

    def view(self, start: int, *shape: int) -> "FileTensor":
        """Return a vector's elements from `start` on, as a contiguous tensor of this shape."""
        (step,) = self.strides
        strides = tuple(step * math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        return FileTensor(self.storage, self.offset + start * step, shape, strides, self.dtype)

    def read_part(self, part: tuple[slice, ...]) -> Tensor:
        if not self.numel():
            return torch.empty(self.shape, dtype=self.dtype, device="cpu")[part]
        path, width = self.storage.path, self.dtype.itemsize
        start = self.storage.start + self.offset * width
        lead = start % mmap.ALLOCATIONGRANULARITY
        with folders.naming("read", path), path.open("rb") as file:
            length = lead + self._span * width
            pages = mmap.mmap(file.fileno(), length, offset=start - lead, access=mmap.ACCESS_COPY)
        # The values are copied as bytes, since a distributed checkpoint does not align its tensors.
        strides = [stride * width for stride in self.strides]
        mapped = torch.frombuffer(pages, dtype=torch.uint8, offset=lead)
        data = mapped.as_strided((*self.shape, width), (*strides, 1))[part]
        result = torch.empty(data.shape[:-1], dtype=self.dtype, device="cpu")
        result.view(-1).view(torch.uint8).view(data.shape).copy_(data)
        return result


class Record:
    """An object of a class that was not imported. See [Note: inert unpickling]."""

    origin = ""  # the module and the name of the class or function
    arguments: tuple[Any, ...]  # what that was called with
    state: Any  # the object's attributes, or whatever else its class has pickled
    entries: list[tuple[Any, Any]]  # the keys and values that it has as a mapping
    elements: list[Any]  # the items that it has as a list or a set

    def __new__(cls, /, *arguments: Any, **_: Any) -> "Record":
        record = super().__new__(cls)
        record.arguments, record.state, record.entries, record.elements = arguments, None, [], []
        return record

    def __call__(self, *arguments: Any) -> "Record":
        return type(self)(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries.append((key, value))

    def append(self, element: Any) -> None:
        self.elements.append(element)

    add = append


def load_pickle(path: Path) -> Any:
    with _reading(path, 0, None) as file:
        return _interpreted(_Unpickler(io.BytesIO(file.read()), path).load(), path)


def load_torch(path: Path, start: int = 0, length: int | None = None) -> Any:
    """Read what `torch.save` has written to a file or a range of it, with each tensor lazy."""
    with _reading(path, start, length) as file:
        raw = _load_archive(file) if file.is_archive() else _load_legacy(file)
        return _interpreted(raw, path)


def verify_torch(path: Path, start: int = 0, length: int | None = None) -> None:
    """Check the CRC-32 of each record that `torch.save` has written."""
    with _reading(path, start, length) as file:
        if not file.is_archive():
            _load_legacy(file)
            return
        with zipfile.ZipFile(file) as archive:
            for member in archive.infolist():
                for _ in _blocks(file, member):
                    pass


def as_data(value: Any, replaced: set[str]) -> Any:
    """Read a value's tensors, and replace its records with plain data, noting their classes."""
    if isinstance(value, LazyTensor):
        return value.read()
    if isinstance(value, Record):
        replaced.add(value.origin)
        return as_data(_data_in(value), replaced)
    if isinstance(value, argparse.Namespace | SimpleNamespace):
        return type(value)(**as_data(vars(value), replaced))
    if isinstance(value, dict):
        pairs = ((_as_key(key, replaced), as_data(item, replaced)) for key, item in value.items())
        return type(value)(dict(pairs))
    if type(value) in (list, tuple):
        return type(value)(as_data(item, replaced) for item in value)
    return value


def _as_key(key: Any, replaced: set[str]) -> Any:
    data = as_data(key, replaced)
    return data if isinstance(data, str | int) else key


def _data_in(record: Record) -> Any:
    if record.entries or record.elements:
        return dict(record.entries) or record.elements
    if record.state is not None:
        return record.state
    if record.origin == "builtins.getattr":
        return record.arguments[-1]  # as some Pythons pickle an enum's member
    if len(record.arguments) == 1:
        return record.arguments[0]  # an enum's value
    return record.arguments or {}


class _Window(io.BufferedIOBase):
    """A range of a file, which reads as a file of its own."""

    def __init__(self, file: IO[bytes], path: Path, start: int, length: int) -> None:
        self._file, self._position = file, 0
        self.path, self.start, self.length = path, start, length

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, (0, self._position, self.length)[whence] + offset)
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        left = max(0, self.length - self._position)
        self._file.seek(self.start + self._position)
        data = self._file.read(left if size is None or size < 0 else min(size, left))
        self._position += len(data)
        return data

    def is_archive(self) -> bool:
        self.seek(0)
        return self.read(4) == b"PK\x03\x04"


@contextlib.contextmanager
def _reading(path: Path, start: int, length: int | None) -> Iterator[_Window]:
    """Open a range of a file, and turn whatever its content raises into an error that names it."""
    with folders.naming("read", path), path.open("rb") as file:
        size = file.seek(0, io.SEEK_END)
        if start + (length or 0) > size:
            raise damaged(path, f"it has {size} bytes of at least {start + (length or 0)}")
        try:
            yield _Window(file, path, start, size if length is None else length)
        except (OSError, CheckpointError):
            raise
        except Exception as error:
            raise damaged(path, f"it cannot be parsed ({type(error).__name__}: {error})") from error


def _load_archive(file: _Window) -> Any:
    with zipfile.ZipFile(file) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
    unpickler = _Unpickler(io.BytesIO(b"".join(_blocks(file, members["data.pkl"]))), file.path)
    raw = unpickler.load()
    for key, storage in unpickler.storages.items():
        member = members[f"data/{key}"]
        storage.start = file.start + _seek_data(file, member)
        if member.file_size < storage.nbytes:
            raise damaged(file.path, "a storage is shorter than its tensors")
    return raw


def _load_legacy(file: _Window) -> Any:
    """Read the format of five pickles and raw storages, which DeepSpeed's fast writer uses."""
    file.seek(0)
    if _Unpickler(file, file.path).load() != _LEGACY_MAGIC:
        raise damaged(file.path, "torch.save has not written it")
    unpicklers = [_Unpickler(file, file.path) for _ in range(4)]
    _, _, raw, keys = (unpickler.load() for unpickler in unpicklers)
    storages, end = dict(unpicklers[2].storages), file.tell()
    for key in keys:
        storage = storages.pop(key)
        # Each storage's bytes follow an 8-byte count of its elements.
        storage.start, end = file.start + end + 8, end + 8 + storage.nbytes
    if storages or end > file.length:
        raise damaged(file.path, "it lacks some of its tensors' bytes")
    return raw


def _seek_data(file: _Window, member: zipfile.ZipInfo) -> int:
    """Go to a zip member's data, which follows a header, a name and torch's padding."""
    if member.compress_type != zipfile.ZIP_STORED:
        raise damaged(file.path, "it is compressed, which torch.save never does")
    file.seek(member.header_offset + 26)
    start = file.seek(sum(struct.unpack("<HH", file.read(4))), io.SEEK_CUR)
    if start + member.file_size > file.length:
        raise damaged(file.path, f"it ends inside '{member.filename}'")
    return start


def _blocks(file: _Window, member: zipfile.ZipInfo) -> Iterator[bytes]:
    _seek_data(file, member)
    checksum = 0
    for done in range(0, member.file_size, _BLOCK):
        yield (block := file.read(min(_BLOCK, member.file_size - done)))
        checksum = zlib.crc32(block, checksum)
    # torch writes 0 if it was told to compute none.
    if member.CRC not in (0, checksum):
        raise damaged(file.path, "its checksum is wrong")


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: Any, path: Path) -> None:
        super().__init__(file)
        self._path = path
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> type[Record]:
        # Protocol 2 has Python 2's name, and libraries move things into private modules.
        module = module.replace("__builtin__", "builtins").replace("._core", ".core")
        return type("Record", (Record,), {"origin": f"{module.removesuffix('._local')}.{name}"})

    def persistent_load(self, pid: Any) -> _Storage:
        _, kind, key, _, count, *_ = pid
        name = kind.origin.rpartition(".")[2].replace("Untyped", "Byte")
        dtype = torch.serialization.StorageType(name).dtype
        return self.storages.setdefault(key, _Storage(self._path, dtype, count * dtype.itemsize))


def _interpreted(root: Any, path: Path) -> Any:
    """Turn the records on the allowlist into values."""
    require_bounded(root, str(path), Record)
    # Each raw object is kept with its value, so that its id is not used again.
    done: dict[int, tuple[Any, Any]] = {}

    def value_of(raw: Any) -> Any:
        if raw is None or type(raw) in (bool, int, float, str, bytes, bytearray, _Storage):
            return raw
        if id(raw) not in done:
            done[id(raw)] = raw, None  # what an object that contains itself finds
            done[id(raw)] = raw, interpret(raw)
        return done[id(raw)][1]

    def interpret(raw: Any) -> Any:
        if type(raw) is dict:
            return {value_of(key): value_of(item) for key, item in raw.items()}
        if type(raw) in (list, tuple, set, frozenset):
            return type(raw)(map(value_of, raw))
        if isinstance(raw, type) and issubclass(raw, Record):
            # This is a global that was named and not called.
            module, _, name = raw.origin.rpartition(".")
            dtype = vars(torch).get(name) if module == "torch" else None
            return dtype if isinstance(dtype, torch.dtype) else raw()
        record = type(raw)(*map(value_of, raw.arguments))
        record.state, record.elements = value_of(raw.state), value_of(raw.elements)
        record.entries = value_of(raw.entries)
        return _built(record)

    return value_of(root)


def _built(record: Record) -> Any:
    return _ALLOWED[record.origin](record) if record.origin in _ALLOWED else record


def _tensor(record: Record) -> FileTensor:
    storage, offset, shape, strides, *rest = record.arguments
    dtype = rest[2] if record.origin.endswith("v3") else storage.dtype
    if not isinstance(storage, _Storage) or not isinstance(dtype, torch.dtype):
        raise ValueError("a tensor has no storage or no dtype")
    return FileTensor(storage, offset, shape, strides, dtype)


def _tensor_with_attributes(record: Record) -> Any:
    rebuild, _, arguments, _ = record.arguments
    return _built(type(rebuild)(*arguments))


def _numpy(record: Record) -> Any:
    """Build an array or a scalar of numbers. One of objects stays a record."""
    is_scalar = record.origin.endswith("scalar")
    kind, data = record.arguments if is_scalar else (record.state[2], record.state[4])
    dtype = np.dtype(str(kind.arguments[0]))
    if dtype.kind not in "biufc":
        return record
    flat = np.frombuffer(data, dtype.newbyteorder(kind.state[1]))
    if is_scalar:
        return flat[0]
    return flat.reshape(record.state[1], order="F" if record.state[3] else "C").copy()


_ALLOWED: dict[str, Callable[[Record], Any]] = {
    "builtins.set": lambda record: set(*record.arguments),
    "builtins.frozenset": lambda record: frozenset(*record.arguments),
    "builtins.complex": lambda record: complex(*record.arguments),
    # Protocol 2 has no bytes, and writes these two for them.
    "builtins.bytes": lambda record: b"",
    "_codecs.encode": lambda record: str(record.arguments[0]).encode("latin1"),
    "collections.OrderedDict": lambda record: OrderedDict(record.entries),
    "collections.defaultdict": lambda record: dict(record.entries),
    "collections.Counter": lambda record: Counter(*record.arguments),
    "argparse.Namespace": lambda record: argparse.Namespace(**(record.state or {})),
    "types.SimpleNamespace": lambda record: SimpleNamespace(**(record.state or {})),
    "pathlib.PosixPath": lambda record: Path(*record.arguments),
    "numpy.core.multiarray.scalar": _numpy,
    "numpy.core.multiarray._reconstruct": _numpy,
    "torch.Size": lambda record: torch.Size(*record.arguments),
    "torch.device": lambda record: torch.device(*record.arguments),
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor,
    "torch._utils._rebuild_parameter": lambda record: record.arguments[0],
    "torch._utils._rebuild_parameter_with_state": lambda record: record.arguments[0],
    "torch._tensor._rebuild_from_type_v2": _tensor_with_attributes,
}
