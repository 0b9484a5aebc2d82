"""A checkpoint's path holds numbered saves. One is written under another name, and then renamed.

So whatever has a number is complete, and the highest is the one to load.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from zerograph.errors import CheckpointError

MANIFEST = "manifest.json"

_SAVE = re.compile(r"save-(\d{6,})")
_UNFINISHED = ".unfinished-"


def saves_in(path: Path) -> list[Path]:
    """List the complete saves in a checkpoint, oldest first."""
    numbered = ((_SAVE.fullmatch(child.name), child) for child in path.iterdir())
    return [child for _, child in sorted((int(m[1]), child) for m, child in numbered if m)]


def is_save(path: Path) -> bool:
    """Whether this is one of a checkpoint's saves, though it may be damaged or renamed."""
    marks = path / MANIFEST, path / "rank-0.json"
    return bool(_SAVE.fullmatch(path.name)) or any(mark.exists() for mark in marks)


def begin(path: Path, token: str) -> Path:
    """Clear away what interrupted saves have left, and make the folder for a new one."""
    with naming("write", path):
        if (path / MANIFEST).exists():
            raise CheckpointError(f"{path} is one save of a checkpoint. Save to {path.parent}.")
        made = [parent for parent in (path, *path.parents) if not parent.exists()]
        path.mkdir(parents=True, exist_ok=True)
        for folder in made:
            sync(folder.parent)
        for child in path.glob(f"{_UNFINISHED}*"):
            shutil.rmtree(child, ignore_errors=True)
        unfinished(path, token).mkdir()
    return unfinished(path, token)


def unfinished(path: Path, token: str) -> Path:
    return path / f"{_UNFINISHED}{token}"


def commit(folder: Path, keep: int) -> None:
    """Make it the newest save, and only then remove those that are too old."""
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
        remedy = "Check that it is a writable folder with room." * (verb == "write")
        raise CheckpointError(
            f"Cannot {verb} {error.filename or path}: {error.strerror or error}. "
            + (remedy or "Check the path, and that every rank sees it.")
        ) from error
