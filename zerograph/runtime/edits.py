"""Notices that a master has changed, so that a weight that stays gathered can follow it."""

from collections.abc import Callable, Iterable, Sequence

from torch import Tensor

from zerograph import _torch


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

    def restart(self, param: int) -> None:
        """Take the master as it is now for unedited."""
        self._doubtful.discard(param)
        self._versions[param] = self._version(param)
        _torch.watch_for_writes(_torch.local_tensor(self._params[param]))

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
        for param in touched:
            self.restart(param)
        self._doubtful.update(touched)
        return True

    def _touched(self, param: int) -> bool:
        shard = _torch.local_tensor(self._params[param])
        return _torch.may_be_written(shard) or self._versions.get(param) != self._version(param)

    def _version(self, param: int) -> tuple[int, int]:
        master = self._params[param]
        return _torch.version(master), _torch.version(_torch.local_tensor(master))
