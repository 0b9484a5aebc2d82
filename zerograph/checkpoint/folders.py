"""A checkpoint's path holds numbered saves. One is written under another name, and then renamed.

So whatever has a number is complete, and the highest is the one to load.
"""

import contextlib
import functools
import itertools
import json
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from zerograph.errors import CheckpointError

MANIFEST = "manifest.json"

_SAVE = re.compile(r"save-(\d{6,})")
_UNFINISHED = ".unfinished-"
_REMEDIES = {
    "read": "Check the path, and that every rank sees it.",
    "write": "Check that it is a writable folder with room.",
}


def saves_in(path: Path) -> list[Path]:
    """List the complete saves in a checkpoint, oldest first."""
    numbered = ((_SAVE.fullmatch(child.name), child) for child in path.iterdir())
    return [child for _, child in sorted((int(m[1]), child) for m, child in numbered if m)]


def index_name(rank: int) -> str:
    return f"rank-{rank}.json"


def is_save(path: Path) -> bool:
    """Whether this is one of a checkpoint's saves, though it may be damaged or renamed."""
    marks = path / MANIFEST, path / index_name(0)
    return bool(_SAVE.fullmatch(path.name)) or any(mark.exists() for mark in marks)


def begin(path: Path) -> str:
    """Clear away what interrupted saves have left, and return the name of a new one's folder."""
    with naming("write", path):
        if (path / MANIFEST).exists():
            raise CheckpointError(f"{path} is one save of a checkpoint. Save to {path.parent}.")
        made = [parent for parent in (path, *path.parents) if not parent.exists()]
        path.mkdir(parents=True, exist_ok=True)
        for folder in made:
            sync(folder.parent)
        for child in path.glob(f"{_UNFINISHED}*"):
            shutil.rmtree(child, ignore_errors=True)
        (draft := unfinished(path, uuid.uuid4().hex)).mkdir()
    return draft.name


def unfinished(path: Path, token: str) -> Path:
    return path / f"{_UNFINISHED}{token}"


def commit(folder: Path, keep: int) -> None:
    """Make the folder the newest save, and only then remove those that are too old."""
    path = folder.parent
    with naming("write", path):
        earlier = saves_in(path)
        number = int(earlier[-1].name.removeprefix("save-")) + 1 if earlier else 1
        sync(folder)
        folder.rename(path / f"save-{number:06}")
        sync(path)
    for old in earlier[: max(0, len(earlier) + 1 - keep)]:
        with contextlib.suppress(OSError):
            shutil.rmtree(old.rename(unfinished(path, old.name)))


def sync(path: Path) -> None:
    """Flush a file's content, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_durably(path: Path, data: bytes) -> None:
    """Replace a file atomically, and flush it to the disk."""
    with naming("write", path):
        temporary = path.with_name(f"{_UNFINISHED}{path.name}")
        temporary.write_bytes(data)
        sync(temporary)
        temporary.replace(path)


@contextlib.contextmanager
def naming(verb: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"Cannot {verb} {error.filename or path}: {error.strerror or error}."
        raise CheckpointError(f"{cause} {_REMEDIES[verb]}") from error


# The format's version grows when an older release could not read a save. Older ones stay readable.
VERSION = 3

_FRAME = re.compile(rb'\{"crc32": "([0-9a-f]{8})", "content": (.*)\}\n', re.DOTALL)
_BLOCK = 2**22


class Seal(NamedTuple):
    """A file's expected size and checksum."""

    nbytes: int
    crc32: int

    @classmethod
    def of(cls, blocks: Iterable[bytes]) -> "Seal":
        return functools.reduce(cls.followed_by, blocks, cls(0, 0))

    @classmethod
    def of_file(cls, path: Path) -> "Seal":
        with naming("read", path), path.open("rb", buffering=0) as file:
            return cls.of(iter(lambda: file.read(_BLOCK), b""))

    def followed_by(self, data: Any) -> "Seal":
        return Seal(self.nbytes + memoryview(data).nbytes, zlib.crc32(data, self.crc32))


class Manifest(NamedTuple):
    """Lists a save's files with their checksums. Its own file has a checksum too."""

    world_size: int
    files: Mapping[str, Seal]

    def write(self, folder: Path) -> None:
        content = json.dumps({"version": VERSION, **self._asdict()}).encode()
        framed = b'{"crc32": "%08x", "content": %s}\n' % (zlib.crc32(content), content)
        write_durably(folder / MANIFEST, framed)

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST
        with naming("read", path):
            frame = _FRAME.fullmatch(path.read_bytes())
        if frame is None or int(frame[1], 16) != zlib.crc32(frame[2]):
            raise damaged(path, "its checksum is wrong")
        with parsing(path):
            content = json.loads(frame[2])
            if content["version"] > VERSION:
                raise CheckpointError(
                    f"{path} has format version {content['version']}, and this zerograph reads up "
                    f"to {VERSION}. Upgrade it."
                )
            if any(name != Path(name).name for name in content["files"]):
                raise damaged(path, "it lists a file outside its folder")
            files = {name: Seal(*seal) for name, seal in content["files"].items()}
            indexes = itertools.takewhile(files.__contains__, map(index_name, itertools.count()))
            if not 0 < content["world_size"] == len(list(indexes)):
                raise damaged(path, "its world size does not match its files")
            return cls(content["world_size"], files)

    def check(self, path: Path, found: Seal) -> None:
        """Raise unless the file is as it was written."""
        expected = self.files[path.name]
        if found.nbytes != expected.nbytes:
            raise damaged(path, f"it has {found.nbytes} bytes of {expected.nbytes}")
        if found != expected:
            raise damaged(path, "its checksum is wrong")


def damaged(path: Path, how: str) -> CheckpointError:
    return CheckpointError(f"{path} is damaged: {how}. Restore it, or load an earlier save.")


@contextlib.contextmanager
def parsing(path: Path) -> Iterator[None]:
    """A block in which data of an unexpected structure raises a `CheckpointError`."""
    try:
        yield
    except (LookupError, TypeError, AttributeError, ValueError, RecursionError) as error:
        how = f"it has an unknown structure ({type(error).__name__}: {error})"
        raise damaged(path, how) from error
