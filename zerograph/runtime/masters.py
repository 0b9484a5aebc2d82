"""One model's masters, and the detection of edits after which a weight must be gathered again."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from zerograph import _torch
from zerograph.comm.communicator import Communicator
from zerograph.offload.copy_engine import CopyEngine
from zerograph.sharding.layout import Layout


class Masters(NamedTuple):
    """What each part of the runtime works with: the masters, and the means to move their values."""

    layout: Layout
    params: Sequence[Tensor]
    communicator: Communicator
    copy_engine: CopyEngine


class Versions(NamedTuple):
    """The counts of unwraps and of each master's edits, as a forward saw them."""

    unwraps: int
    masters: dict[int, int]


class DirtyTracker:
    """Tracks which of this rank's shards may have been written to.

    Version counters miss `p.data`, foreach ops and fused optimizers. Copy-on-write sees those, and
    also some reads, such as a checkpoint's or a collective's.
    """

    def __init__(self, params: Sequence[Tensor]) -> None:
        self._params = params
        self._versions: dict[int, tuple[int, int]] = {}
        # Parameters that count as dirty until all ranks know: a peer's shard may have changed.
        self._unconfirmed: set[int] = set()
        self._generations = [0] * len(params)
        self._evaluated = self._touched_since = False

    def mark_clean(self, param: int) -> None:
        """Take the master's current values as unedited."""
        self._unconfirmed.discard(param)
        self._generations[param] += self._touched(param)
        self._versions[param] = self._version(param)
        _torch.watch_for_writes(_torch.local_tensor(self._params[param]))

    def generation(self, param: int) -> int:
        """Return a number that changes whenever this rank's shard may have changed."""
        if self._touched(param):
            self._mark_unconfirmed([param])
        return self._generations[param]

    def mark_dirty(self, params: Iterable[int]) -> None:
        """Treat these masters as edited, whatever their shards show."""
        for param in params:
            self._unconfirmed.add(param)
            self._generations[param] += 1

    def mark_all_dirty(self) -> None:
        self._unconfirmed.update(range(len(self._params)))

    def maybe_dirty(self, params: Iterable[int]) -> list[int]:
        return [param for param in params if param in self._unconfirmed or self._touched(param)]

    def verify_clean(
        self, params: Iterable[int], is_unchanged: Callable[[int, Tensor], bool]
    ) -> bool:
        """Whether this rank's shards show that the parameters were at most read."""
        touched = {p: _torch.local_tensor(self._params[p]) for p in params if self._touched(p)}
        if any(self._versions.get(param) != self._version(param) for param in touched):
            return False
        evidence = [(param, shard) for param, shard in touched.items() if shard.numel()]
        if touched and not (evidence and all(is_unchanged(*each) for each in evidence)):
            return False
        self._mark_unconfirmed(touched)
        return True

    def record_barrier(self) -> None:
        self._evaluated = self._touched_since = False

    def note_evaluation(self) -> None:
        """Record that a forward without gradients has ended. Other ranks may have more to run."""
        self._mark_unconfirmed(list(filter(self._touched, range(len(self._params)))))
        self._evaluated = True

    def touched_after_evaluation(self) -> bool:
        """Whether a shard may have been written to after an evaluation, since the last barrier."""
        if self._evaluated and not self._touched_since:
            self._touched_since = any(map(self._touched, range(len(self._params))))
        return self._touched_since

    def _mark_unconfirmed(self, params: Collection[int]) -> None:
        for param in params:
            self.mark_clean(param)
        self._unconfirmed.update(params)

    def _touched(self, param: int) -> bool:
        shard = _torch.local_tensor(self._params[param])
        return _torch.may_be_written(shard) or self._versions.get(param) != self._version(param)

    def _version(self, param: int) -> tuple[int, int]:
        master = self._params[param]
        return _torch.version(master), _torch.version(_torch.local_tensor(master))
