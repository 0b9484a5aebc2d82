"""Tensors in files. Training reads and writes them through buffers, and leaves the mapping alone.

That keeps their pages out of resident memory, and makes a disk's fault an error and not a signal.
"""

import contextlib
import fcntl
import itertools
import mmap
import os
import uuid
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from zerograph.errors import OffloadError

# What direct I/O wants of addresses, offsets and lengths.
PAGE = max(4096, mmap.PAGESIZE)
# Elements that go through a scratch buffer at a time.
RUN = 2**20

_PATTERN = "zerograph-*.offload"
_EXTENT = "_zerograph_extent"


class _Mapping(mmap.mmap):
    """The memory mapping of a file, which is removed when the last tensor in it is freed."""

    path: Path
    descriptor: int
    direct: bool


class _Extent(NamedTuple):
    mapping: _Mapping
    offset: int


class Folder(NamedTuple):
    """Where a job makes its files. Each is locked while its job lives, so jobs can share one."""

    path: Path
    direct: bool = False

    def prepare(self) -> None:
        """Remove what dead jobs have left, and raise unless a file can be made here."""
        with _naming(self.path, "make"):
            self.path.mkdir(parents=True, exist_ok=True)
            for path in self.path.glob(_PATTERN):
                with contextlib.suppress(OSError), path.open("r+b") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    path.unlink()
        self.reserve([((1,), torch.uint8)])

    def reserve(self, kinds: Sequence[tuple[Sequence[int], torch.dtype]]) -> list[Tensor]:
        """Allocate zeros of these shapes and dtypes in a new file, and take its disk space now."""
        counts = [torch.Size(shape).numel() for shape, _ in kinds]
        sizes = (paged(n * dtype.itemsize) for n, (_, dtype) in zip(counts, kinds, strict=True))
        *offsets, nbytes = itertools.accumulate(sizes, initial=0)
        mapping = self._create(nbytes) if nbytes else None
        tensors = []
        for (shape, dtype), count, offset in zip(kinds, counts, offsets, strict=True):
            flat = torch.empty(0, dtype=dtype, device="cpu")
            if count and mapping is not None:
                flat = torch.frombuffer(mapping, dtype=dtype, count=count, offset=offset)
                setattr(flat.untyped_storage(), _EXTENT, _Extent(mapping, offset))
            tensors.append(flat.view(tuple(shape)).detach())
        return tensors

    def _create(self, nbytes: int) -> _Mapping:
        path = self.path.absolute() / _PATTERN.replace("*", uuid.uuid4().hex)
        with _naming(path, f"reserve {nbytes} bytes for"), contextlib.ExitStack() as undo:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
            undo.callback(_remove, path, descriptor, os.getpid())
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            if not os.fstat(descriptor).st_nlink:
                # Another job has removed the file as a dead job's, before it was locked here.
                return self._create(nbytes)
            os.posix_fallocate(descriptor, 0, nbytes)
            mapping = _Mapping(descriptor, nbytes)
            if self.direct:
                fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
            mapping.path, mapping.descriptor, mapping.direct = path, descriptor, self.direct
            weakref.finalize(mapping, undo.pop_all().close)
            return mapping


def paged(nbytes: int) -> int:
    """Round a size up to whole pages."""
    return -(-nbytes // PAGE) * PAGE


def page_aligned(buffer: Tensor) -> Tensor:
    """Return the part of a byte tensor from its first page boundary on."""
    return buffer[-buffer.data_ptr() % PAGE :]


def is_in_file(tensor: Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), _EXTENT)


def require_whole(tensor: Tensor) -> None:
    """Raise if the tensor's file has been cut short."""
    if is_in_file(tensor):
        mapping = _extent_of(tensor).mapping
        with _naming(mapping.path, "read"):
            size = os.fstat(mapping.descriptor).st_size
        if size < len(mapping):
            raise _short(mapping, size)


def resident(tensor: Tensor) -> Tensor:
    """Return the tensor, or a copy in host memory if it lies in a file."""
    if not is_in_file(tensor):
        return tensor
    copy = torch.empty_like(tensor)
    load(copy.view(-1), tensor.view(-1))
    return copy


def load(target: Tensor, source: Tensor) -> None:
    """Copy a flat tensor from the host or a file to the host, with a cast if need be."""
    if not is_in_file(source):
        target.copy_(source)
    elif _goes_straight(target, source):
        _transfer(_extent_of(source), target.view(torch.uint8), write=False)
    else:
        scratch = _scratch(source)
        for part, run in zip(target.split(RUN), source.split(RUN), strict=True):
            _transfer(_extent_of(run), scratch[: paged(run.nbytes)], write=False)
            part.copy_(scratch[: run.nbytes].view(run.dtype))


def store(target: Tensor, source: Tensor) -> None:
    """Copy a flat tensor to the host or a file. A target in a file is aligned to pages."""
    if not is_in_file(target):
        target.copy_(source)
    elif _goes_straight(source, target):
        _transfer(_extent_of(target), source.view(torch.uint8), write=True)
    else:
        scratch = _scratch(target)
        for run, part in zip(target.split(RUN), source.split(RUN), strict=True):
            scratch[: run.nbytes].view(run.dtype).copy_(part)
            _transfer(_extent_of(run), scratch[: paged(run.nbytes)], write=True)


def _extent_of(tensor: Tensor) -> _Extent:
    mapping, offset = getattr(tensor.untyped_storage(), _EXTENT)
    return _Extent(mapping, offset + int(tensor.storage_offset()) * tensor.element_size())


def _goes_straight(buffer: Tensor, mapped: Tensor) -> bool:
    if buffer.dtype != mapped.dtype or not buffer.is_cpu:
        return False
    return not _extent_of(mapped).mapping.direct or not (buffer.data_ptr() | buffer.nbytes) % PAGE


def _scratch(mapped: Tensor) -> Tensor:
    nbytes = paged(mapped[:RUN].nbytes) + PAGE
    return page_aligned(torch.empty(nbytes, dtype=torch.uint8, device="cpu"))


def _transfer(extent: _Extent, data: Tensor, *, write: bool) -> None:
    (mapping, offset), rest = extent, data.numpy().data
    if not rest:
        return
    with _naming(mapping.path, "write" if write else "read"):
        # Pages that other code has brought in would stay resident.
        mapping.madvise(mmap.MADV_DONTNEED, offset, len(rest))
        while rest:
            done = (os.pwritev if write else os.preadv)(mapping.descriptor, [rest], offset)
            if not done:
                raise _short(mapping, offset)
            rest, offset = rest[done:], offset + done


def _short(mapping: _Mapping, size: int) -> OffloadError:
    return OffloadError(
        f"{mapping.path} ends at byte {size} of {len(mapping)}, so what it held is lost. Keep "
        "other programs away from 'nvme_path', and resume from a checkpoint."
    )


@contextlib.contextmanager
def _naming(path: Path, verb: str) -> Iterator[None]:
    try:
        yield
    except OffloadError:
        raise
    except OSError as error:
        raise OffloadError(
            f"Cannot {verb} {path}: {error.strerror or error}. Set 'nvme_path' to a writable "
            "folder on a sound disk with room, and 'direct_io' only where its file system has that."
        ) from error


def _remove(path: Path, descriptor: int, maker: int) -> None:
    # A data loader's forked worker may collect its copy of the mapping.
    if os.getpid() == maker:
        with contextlib.suppress(OSError):
            path.unlink()
    os.close(descriptor)
