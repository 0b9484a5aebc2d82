"""The loop of `zerograph.join`, which keeps a rank without batches in step with the others."""

import itertools
from collections.abc import Iterator
from typing import Any, TypeVar

from zerograph.coordination import desync
from zerograph.coordination.group_state import GroupState
from zerograph.errors import RankMismatchError, UnsupportedError

Batch = TypeVar("Batch")

_NONE: Any = object()


def with_repeats(
    group_state: GroupState, batches: Iterator[Batch], average: str, timeout: float
) -> Iterator[Batch]:
    """Yield the batches, and then the last one again with no weight, until all ranks are out.

    So every rank runs the whole body of the loop, whose clipping, scheduler and collectives
    nothing could imitate from outside.
    """
    coordinator, last = group_state.coordinator, _NONE
    if any(model.splits_experts for model in coordinator.models.values()):
        raise UnsupportedError(
            "zerograph.join cannot keep a repeated batch's tokens out of other ranks' experts. "
            "Give all ranks equally many batches, or set 'ep_size' to 1."
        )
    try:
        for batch in itertools.chain(batches, itertools.repeat(_NONE)):
            facts = {"'average'": repr(average)}
            group_state.assert_same_across_ranks("zerograph.join", timeout, facts)
            have = coordinator.all_gather_object(batch is not _NONE)
            if not any(have):
                return
            if last is _NONE and not all(have):
                empty = [rank for rank, has in zip(coordinator.ranks, have, strict=True) if not has]
                raise RankMismatchError(
                    f"zerograph.join got no batch at all on {desync.listed(empty)}, so it has none "
                    "to repeat there. Give every rank at least one."
                )
            if batch is _NONE:
                group_state.weight = 0.0
            else:
                group_state.weight, last = 1.0 if average == "all" else len(have) / sum(have), batch
            forwards = group_state.forwards
            yield last
            if not all(have) and forwards == group_state.forwards:
                raise UnsupportedError(
                    "A batch was taken from zerograph.join before the previous one had run, so a "
                    "repeated batch could count as a new one. Put prefetching and grouping "
                    "inside join's argument, and loop over its result directly."
                )
    finally:
        group_state.weight = 1.0
