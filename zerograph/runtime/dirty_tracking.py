"""Notices that a master has changed, so that a weight that stays gathered can follow it."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from zerograph import _torch
from zerograph.coordination.requests import Stamp


class Versions(NamedTuple):
    """What a forward saw: how often the model had been unwrapped, and its masters edited."""

    unwraps: int
    masters: dict[int, int]


class EditWatch:
    """Watches this rank's shards.

    Version counters miss `p.data`, foreach ops and fused optimizers. Copy-on-write sees those,
    and also some reads, such as a checkpoint's or a collective's.
    """

    def __init__(self, params: Sequence[Tensor]) -> None:
        self._params = params
        self._versions: dict[int, tuple[int, int]] = {}
        # Found unchanged on this rank, which says nothing of the other ranks' rows.
        self._doubtful: set[int] = set()
        self._generations = [0] * len(params)
        self._count_at_meeting = 0
        self._evaluated = self._touched_since = False

    def restart(self, param: int) -> None:
        """Take the master as it is now for unedited."""
        self._doubtful.discard(param)
        self._generations[param] += self._touched(param)
        self._versions[param] = self._version(param)
        _torch.watch_for_writes(_torch.local_tensor(self._params[param]))

    def generation(self, param: int) -> int:
        """A number that changes whenever this rank's rows may have."""
        if self._touched(param):
            self._shelve([param])
        return self._generations[param]

    def doubt_all(self) -> None:
        """Take every master for edited."""
        self._doubtful.update(range(len(self._params)))

    def suspects(self, params: Iterable[int]) -> list[int]:
        """Those that may have changed."""
        return [param for param in params if param in self._doubtful or self._touched(param)]

    def acquits(self, params: Iterable[int], is_unchanged: Callable[[int, Tensor], bool]) -> bool:
        """Whether this rank's rows show that the parameters have at most been read."""
        touched = {p: _torch.local_tensor(self._params[p]) for p in params if self._touched(p)}
        if any(self._versions.get(param) != self._version(param) for param in touched):
            return False
        evidence = [(param, shard) for param, shard in touched.items() if shard.numel()]
        if touched and not (evidence and all(is_unchanged(*each) for each in evidence)):
            return False
        self._shelve(touched)
        return True

    def note_meeting(self) -> None:
        """All ranks are at one point of the script."""
        self._count_at_meeting = self._count()
        self._evaluated = self._touched_since = False

    def note_evaluation(self) -> None:
        """A forward without gradients has ended here. Other ranks may have more to run."""
        self._shelve([param for param in range(len(self._params)) if self._touched(param)])
        self._evaluated = True

    def stamp(self) -> Stamp:
        """What has happened to the shards since the ranks last met."""
        if self._evaluated and not self._touched_since:
            self._touched_since = any(map(self._touched, range(len(self._params))))
        return Stamp(self._count() - self._count_at_meeting, self._touched_since)

    def _count(self) -> int:
        return sum(map(_torch.version, self._params))

    def _shelve(self, params: Collection[int]) -> None:
        for param in params:
            self.restart(param)
        self._doubtful.update(params)

    def _touched(self, param: int) -> bool:
        shard = _torch.local_tensor(self._params[param])
        return _torch.may_be_written(shard) or self._versions.get(param) != self._version(param)

    def _version(self, param: int) -> tuple[int, int]:
        master = self._params[param]
        return _torch.version(master), _torch.version(_torch.local_tensor(master))
