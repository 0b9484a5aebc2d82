"""Makes sure that when one rank pickles its shards, the ranks with the other shards do so too.

A file with one rank's shards is a checkpoint only together with the others' files. So the first
shard that a pickler meets waits for those ranks. They count their saves in the process group's
store. A negotiation would not do: a save may run on another thread, and one that fails must leave
the ranks able to train on.
"""

import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from zerograph.coordination import desync
from zerograph.coordination.watchdog import Watchdog
from zerograph.errors import CheckpointError, RankMismatchError

# How long a rank waits for one that has exited, or that waits for other ranks itself.
PATIENCE = 30


class Rendezvous:
    """Waits for the other ranks as it is pickled, and is loaded as an empty dict.

    Each pickled shard refers to it. A pickler saves an object once, so it waits once for a file.
    All `members` must have the same `digest` of their edits then.
    """

    def __init__(
        self,
        group: dist.ProcessGroup,
        members: Sequence[int],
        watchdog: Watchdog,
        timeout: float,
        kind: str,
        digest: Callable[[], int],
    ) -> None:
        self._store = dist.PrefixStore(f"zerograph/saves/{kind}", group.get_group_store())
        self._rank, self._ranks = group.rank(), dist.get_process_group_ranks(group)
        self._others = [member for member in members if member != self._rank]
        self._watchdog, self._timeout, self._digest = watchdog, timeout, digest

    def __reduce_ex__(self, protocol: Any) -> Any:
        store, digest = self._store, str(self._digest()).encode()
        absent = self._others
        try:
            # No rank gets more than one save ahead, so two keys for its digests are enough.
            number = store.add(f"count/{self._rank}", 0) + 1
            store.set(f"digest/{self._rank}/{number % 2}", digest)  # type: ignore[arg-type]
            store.add(f"count/{self._rank}", 1)
            if absent := self._wait(number):
                store.add(f"count/{self._rank}", -1)
            else:
                digests = store.multi_get([f"digest/{r}/{number % 2}" for r in self._others])
        except RuntimeError as error:
            # The store has exited with the rank that hosted it.
            raise self._error(absent or self._others) from error
        if absent:
            raise self._error(absent)
        if any(other != digest for other in digests):
            raise RankMismatchError(
                "The ranks have not edited the model alike, so their files would hold a mixture of "
                f"their weights. {desync.EDIT_ALIKE}"
            )
        return OrderedDict, ()

    def _wait(self, number: int) -> list[int]:
        """Wait until the others have begun as many saves, and return those that have not."""
        start = seen = time.monotonic()
        absent, work, watchdog = list(self._others), None, self._watchdog
        while True:
            while absent and self._store.add(f"count/{absent[-1]}", 0) >= number:
                absent.pop()
            now = time.monotonic()
            if not absent or now - start > self._timeout:
                return absent
            if now - seen > PATIENCE / 2:
                # The count of negotiations grows only if this save runs on another thread.
                found = absent[-1], watchdog.work_of(absent[-1]), watchdog.exchanges
                if found == work:
                    return absent
                seen, work = now, found
            time.sleep(min(0.05, 0.001 + (now - start) / 10))

    def _error(self, absent: Sequence[int]) -> CheckpointError:
        return CheckpointError(
            f"Rank {self._ranks[self._rank]} is saving only its own shards, and rank "
            f"{self._ranks[absent[-1]]} has not come to save the others, so the file would lack "
            "most values. For one file with whole tensors, call zerograph.full_state_dict(model) "
            "on all ranks and save its result. For a checkpoint with the optimizer's state, call "
            "zerograph.save. For a file for each rank, save on all ranks with no barrier or other "
            "collective between their saves."
        )
