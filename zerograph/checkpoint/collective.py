"""How the ranks begin a save, a load or an export together, and fail together."""

import contextlib
import weakref
from pathlib import Path
from typing import Any

from zerograph.checkpoint.background import BackgroundSave
from zerograph.coordination.coordinator import failing_together
from zerograph.coordination.group_state import Lockstep
from zerograph.errors import CheckpointError, UnsupportedError
from zerograph.state import Owner

_latest: weakref.WeakKeyDictionary[Lockstep, BackgroundSave] = weakref.WeakKeyDictionary()


def meet(owner: Owner, doing: str, path: Path, *arguments: Any) -> None:
    """Wait for all ranks, and for a save that is still running in the background."""
    lockstep = owner.lockstep
    if owner.lent or lockstep.busy:
        raise UnsupportedError(
            f"{doing} cannot run inside a forward, a backward, GatheredParameters or "
            "unwrap_model_for_generation. Call it outside."
        )
    plain = [each if isinstance(each, int | None) else type(each).__name__ for each in arguments]
    facts = {"The model": f"number {owner.communicator.model}", "The path": str(path)}
    lockstep.together(doing, owner.config.timeout, facts | {"The other arguments": str(plain)})
    if (running := _latest.pop(lockstep, None)) is not None:
        with together(owner, f"This {doing} has done nothing."):
            running.settle()


def settle_at_next_meeting(owner: Owner, running: BackgroundSave) -> None:
    _latest[owner.lockstep] = running


def together(owner: Owner, consequence: str) -> contextlib.AbstractContextManager[None]:
    """A block that raises `CheckpointError` on all ranks if it fails on one."""
    return failing_together(owner.roll, consequence, CheckpointError)
