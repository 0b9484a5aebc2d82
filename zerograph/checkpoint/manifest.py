"""The manifest, which lists a save's files with their checksums and has a checksum itself."""

import contextlib
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from zerograph.checkpoint.folders import MANIFEST, naming, write_durably
from zerograph.errors import CheckpointError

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
        seal = cls(0, 0)
        for block in blocks:
            seal = seal.followed_by(block)
        return seal

    @classmethod
    def of_file(cls, path: Path) -> "Seal":
        with naming("read", path), path.open("rb", buffering=0) as file:
            return cls.of(iter(lambda: file.read(_BLOCK), b""))

    def followed_by(self, data: Any) -> "Seal":
        return Seal(self.nbytes + memoryview(data).nbytes, zlib.crc32(data, self.crc32))


class Manifest(NamedTuple):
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
            # Each rank has written an index, so there are no more ranks than files.
            if not 0 < content["world_size"] <= len(files):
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
