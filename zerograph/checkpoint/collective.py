"""How the ranks begin a save, a load or an export together, and fail together."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from zerograph.checkpoint.background import BackgroundSave
from zerograph.coordination.control_channel import ControlChannel
from zerograph.coordination.coordinator import Coordinator, raise_on_all_ranks
from zerograph.coordination.group_state import GroupState
from zerograph.errors import CheckpointError, UnsupportedError
from zerograph.state import ZeroState

_latest: weakref.WeakKeyDictionary[GroupState, BackgroundSave] = weakref.WeakKeyDictionary()
_beside: weakref.WeakKeyDictionary[GroupState, Coordinator] = weakref.WeakKeyDictionary()


def begin(
    zero_state: ZeroState, doing: str, path: Path, *arguments: Any, uses_values: bool = True
) -> None:
    """Wait for all ranks, and for a save that is still running in the background.

    Without `uses_values`, the ranks may have edited the model differently, which a load mends.
    """
    group_state = zero_state.group_state
    if zero_state.unsharded or group_state.busy:
        raise UnsupportedError(
            f"{doing} cannot run inside a forward, a backward, GatheredParameters or "
            "unwrap_model_for_generation. Call it outside."
        )
    plain = [
        each if isinstance(each, int | str | None) else type(each).__name__ for each in arguments
    ]
    facts = {"The model": f"number {zero_state.communicator.model}", "The path": str(path)}
    facts["The other arguments"] = str(plain)
    zero_state.assert_same_across_ranks(doing, facts, uses_values=uses_values)
    if (running := _latest.pop(group_state, None)) is not None:
        with failing_on_all_ranks(zero_state, f"This {doing} has done nothing."):
            running.flush()


def in_background(
    zero_state: ZeroState, path: Path, write: Callable[[Coordinator], None]
) -> BackgroundSave:
    """Start a save on a thread, for which the next `begin` waits. It is collective."""
    write_all = functools.partial(write, _background_coordinator(zero_state))
    running = _latest[zero_state.group_state] = BackgroundSave(path, write_all)
    return running


def _background_coordinator(zero_state: ZeroState) -> Coordinator:
    """Return the coordinator of the threads that save in the background. It is collective.

    Its control channel is a second one, so the threads' messages never cross training's, and a
    save goes on after training has failed.
    """
    ranks, timeout = zero_state.all_ranks, zero_state.config.timeout
    if ranks.coordinator.channel is None:
        return Coordinator(ranks.coordinator.ranks, None)
    known = _beside.get(zero_state.group_state)
    is_usable = (
        known is not None and not known.has_failed and known.ranks == ranks.coordinator.ranks
    )
    if not all(ranks.coordinator.all_gather_object(is_usable)) or known is None:
        channel = ControlChannel(ranks.communicator.group, timeout, follows_script=False)
        known = _beside[zero_state.group_state] = Coordinator(ranks.coordinator.ranks, channel)
    known.name_activity("the save", timeout)
    return known


def failing_on_all_ranks(
    zero_state: ZeroState, consequence: str
) -> contextlib.AbstractContextManager[None]:
    """A block that raises `CheckpointError` on all ranks if it fails on one."""
    return raise_on_all_ranks(zero_state.all_ranks.coordinator, consequence, CheckpointError)
