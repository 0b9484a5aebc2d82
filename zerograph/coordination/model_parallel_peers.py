"""Ends the job's wait when a rank raises alone in the middle of a tensor-parallel plan.

The plan's collectives run in the script's own groups, outside negotiation. A rank that raises
leaves its peers in one of those, and if it went on, its next batch would answer their call. So it
posts in each group's store how many collectives it has issued there. If all peers post the same
number, the ranks have failed alike and may go on. If not, it closes the group after the timeout.
As long as nothing raises, nothing is sent.
"""

import contextlib
import json
import logging
import re
import threading
import time
import weakref
from collections.abc import Iterable

import torch.distributed as dist

from zerograph import _torch
from zerograph.coordination import desync
from zerograph.coordination.process_groups import backend_of
from zerograph.coordination.tree import departed_among, hang_up
from zerograph.errors import RankMismatchError

_LOST_CONNECTION = re.compile("by peer|broken pipe", re.IGNORECASE)

_logger = logging.getLogger("zerograph")


class _Group:
    """What this rank knows of the failures in one of a plan's groups."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = weakref.ref(group)
        self._rank, self._ranks = dist.get_rank(), dist.get_process_group_ranks(group)
        self._store = dist.PrefixStore("zerograph/raised", group.get_group_store())
        self._peers = [peer for peer in range(group.size()) if peer != group.rank()]
        self._is_gloo = backend_of(group, "cpu") == "gloo"
        self._count = 0  # how often this rank has failed
        self._comparing: threading.Thread | None = None
        self.failure: str | None = None  # the error message, once the ranks are out of step

    def post(self, text: str, timeout: float) -> None:
        """Post that this rank has raised, and have a thread wait for the peers to do the same."""
        if (group := self._group()) is None or self.settled() is not None:
            return
        self._count += 1
        issued = _torch.collectives_issued(group)
        with contextlib.suppress(RuntimeError):
            self._store.set(f"{self._count}/{self._rank}", json.dumps([issued, text]))
        self._comparing = threading.Thread(
            target=self._compare, args=(issued, text, timeout), name="zerograph peers", daemon=True
        )
        self._comparing.start()

    def settled(self) -> str | None:
        """Wait for the verdict on this rank's latest failure, and return `failure`."""
        if self._comparing is not None:
            self._comparing.join()
            self._comparing = None
        return self.failure

    def blame_peer(self) -> str | None:
        """After a lost connection, return the message for a peer that has raised, or has died."""
        if self.settled() is None and (group := self._group()) is not None:
            if notices := self._notices(self._count + 1):
                self._fail(_first_of(notices))
            elif self._is_gloo and (gone := departed_among(group, self._peers)):
                self._fail(f"rank {self._ranks[gone[0]]} has exited or died")
        return self.failure

    def _compare(self, issued: int, text: str, timeout: float) -> None:
        start = time.monotonic()
        while len(notices := self._notices(self._count)) < len(self._ranks):
            if (waited := time.monotonic() - start) > timeout:
                break
            time.sleep(min(0.5, 0.005 + waited / 10))
        if [count for count, _ in notices.values()] != [issued] * len(self._ranks):
            self._fail(_first_of(notices | {self._rank: (issued, text)}))

    def _notices(self, count: int) -> dict[int, tuple[int, str]]:
        notices = {}
        with contextlib.suppress(RuntimeError):
            for rank in self._ranks:
                if self._store.check([key := f"{count}/{rank}"]):
                    notices[rank] = tuple(json.loads(self._store.get(key)))
        return notices

    def _fail(self, cause: str) -> None:
        self.failure = (
            f"The ranks {self._ranks} split the model between them, and are out of step: {cause}. "
            "Their process group cannot be used again. See that rank's log, and restart from a "
            "checkpoint."
        )
        # In a backward, the script gets gloo's own error.
        _logger.error(self.failure)
        # Each rank hangs up, since a peer may be waiting for any of them. Under NCCL no host waits
        # in the collective, and torch's watchdog ends it.
        if self._is_gloo and (group := self._group()) is not None:
            hang_up(group, self._peers)


def _first_of(notices: dict[int, tuple[int, str]]) -> str:
    """Name the rank that raised after the fewest collectives."""
    rank = min(notices, key=lambda rank: notices[rank][0])
    return f"rank {rank} raised {notices[rank][1]}, and the others did not at that point"


_groups: weakref.WeakKeyDictionary[dist.ProcessGroup, _Group] = weakref.WeakKeyDictionary()


class ModelParallelPeers:
    """The groups of tensor or expert parallelism that the models of one process group use."""

    def __init__(self) -> None:
        self._of_model = weakref.WeakKeyDictionary[object, list[_Group]]()
        self._has_raised, self._timeout = False, 0.0

    def add(self, owner: object, groups: Iterable[dist.ProcessGroup]) -> None:
        """Watch these groups for as long as their owner lives."""
        for group in groups:
            if group.size() > 1 and backend_of(group, "cpu") != "fake":
                watched = _groups.setdefault(group, _Group(group))
                self._of_model.setdefault(owner, []).append(watched)

    def begin(self, timeout: float) -> None:
        """Raise unless the peers have shared this rank's latest failure. That may have to wait."""
        self._timeout = timeout
        if self._has_raised:
            for group in self._watched():
                if (failure := group.settled()) is not None:
                    raise RankMismatchError(failure)
            self._has_raised = False

    def report(self, doing: str, error: Exception | None = None) -> str | None:
        """Tell the peers that this rank has raised. If a peer is the cause, return that message."""
        self._has_raised, groups = True, self._watched()
        is_lost = isinstance(error, RuntimeError) and _LOST_CONNECTION.search(str(error))
        cause = next(filter(None, map(_Group.blame_peer, groups)), None) if is_lost else None
        what = "an exception" if error is None else desync.summary(error)
        for group in groups:
            group.post(f"{what} in {doing}", self._timeout)
        return cause

    def _watched(self) -> list[_Group]:
        return list(dict.fromkeys(group for own in self._of_model.values() for group in own))
