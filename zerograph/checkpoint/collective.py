"""How the ranks begin a save, a load or an export together, and fail together."""

import contextlib
import weakref
from pathlib import Path
from typing import Any

from zerograph.checkpoint.background import BackgroundSave
from zerograph.coordination.coordinator import raise_on_all_ranks
from zerograph.coordination.group_state import GroupState
from zerograph.errors import CheckpointError, UnsupportedError
from zerograph.state import ZeroState

_latest: weakref.WeakKeyDictionary[GroupState, BackgroundSave] = weakref.WeakKeyDictionary()


def begin(zero_state: ZeroState, doing: str, path: Path, *arguments: Any) -> None:
    """Wait for all ranks, and for a save that is still running in the background."""
    group_state = zero_state.group_state
    if zero_state.unsharded or group_state.busy:
        raise UnsupportedError(
            f"{doing} cannot run inside a forward, a backward, GatheredParameters or "
            "unwrap_model_for_generation. Call it outside."
        )
    plain = [each if isinstance(each, int | None) else type(each).__name__ for each in arguments]
    facts = {"The model": f"number {zero_state.communicator.model}", "The path": str(path)}
    zero_state.assert_same_across_ranks(doing, facts | {"The other arguments": str(plain)})
    if (running := _latest.pop(group_state, None)) is not None:
        with failing_on_all_ranks(zero_state, f"This {doing} has done nothing."):
            running.flush()


def finish_at_next_call(zero_state: ZeroState, running: BackgroundSave) -> None:
    _latest[zero_state.group_state] = running


def failing_on_all_ranks(
    zero_state: ZeroState, consequence: str
) -> contextlib.AbstractContextManager[None]:
    """A block that raises `CheckpointError` on all ranks if it fails on one."""
    return raise_on_all_ranks(zero_state.all_ranks.coordinator, consequence, CheckpointError)
