"""Finds the save that a path stands for, and opens it with the reader for its format."""

import os
from collections.abc import Sequence
from pathlib import Path

from zerograph.checkpoint import folders
from zerograph.checkpoint.foreign.dcp_save import DcpSave
from zerograph.checkpoint.foreign.deepspeed_save import LATEST, DeepSpeedSave
from zerograph.checkpoint.stored import OwnSave, Save
from zerograph.errors import CheckpointError


def holds_checkpoint(path: str | os.PathLike[str]) -> bool:
    """Whether zerograph, DeepSpeed or FSDP has saved to this folder.

    It looks at the files' names alone, so that a damaged checkpoint counts, and fails in `load`.
    """
    path = Path(path).expanduser()
    return path.is_dir() and (_save_in(path) is not None or (path / LATEST).is_file())


def locate(path: Path) -> Path:
    """Return the folder of the newest save under a path, which may be the path itself."""
    with folders.naming("read", path):
        found = _save_in(path)
        if found is None and (path / LATEST).is_file():
            path = path / (path / LATEST).read_text().strip()
            found = _save_in(path)
    if found is None:
        raise CheckpointError(
            f"{path} holds no checkpoint. Give the path that zerograph.save, DeepSpeed's "
            "save_checkpoint or torch.distributed.checkpoint.save has written to."
        )
    return found


def open_save(folder: Path, rank: int = 0, keys: Sequence[str] = ()) -> Save:
    """Open what `locate` has found. `keys` choose among the entries of an FSDP2 checkpoint."""
    if not (folders.is_save(folder) or DeepSpeedSave.is_in(folder)):
        return DcpSave(folder, keys)
    if keys:
        raise CheckpointError(f"{folder} has one model. Load it without 'keys'.")
    return OwnSave(folder) if folders.is_save(folder) else DeepSpeedSave(folder, rank)


def open_alone(path: Path, keys: Sequence[str] = ()) -> Save:
    """Open and check a checkpoint in one process, with the names that it was saved under."""
    save = open_save(locate(path), keys=keys)
    save.verify()
    save.fit()
    return save


def contents(path: str | os.PathLike[str]) -> set[str]:
    """Return which of `"optimizer"`, `"scheduler"` and DeepSpeed's `"counters"` a path has."""
    return open_save(locate(Path(path).expanduser())).contents()


def _save_in(path: Path) -> Path | None:
    if saves := folders.saves_in(path):
        return saves[-1]
    is_save = folders.is_save(path) or DeepSpeedSave.is_in(path) or DcpSave.is_in(path)
    return path if is_save else None
