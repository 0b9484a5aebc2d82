"""What `load` and `export` need of a save, whichever library wrote it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from zerograph.checkpoint import codec
from zerograph.errors import CheckpointError
from zerograph.sharding.boxes import Box, Extent, slices_of


class Save(ABC):
    """A complete save, open for reading. Call `verify`, then `fit`, and then read.

    Attributes:
        parts: What each rank wrote beside its tensors, as in our format's `rank-R.json`.
    """

    folder: Path
    parts: list[dict[str, Any]]

    def choose(self, keys: Sequence[str]) -> None:
        """Name the entries to load, for a format that can have several models."""
        if keys:
            raise CheckpointError(f"{self.folder} has one model. Load it without 'keys'.")

    @abstractmethod
    def verify(self, position: int = 0, among: int = 1) -> None:
        """Check this reader's share of the files against their checksums."""

    @abstractmethod
    def fit(self, model: nn.Module | None = None, optimizer: Any = None) -> None:
        """Put `parts` in terms of this model's names and this optimizer's groups."""

    @abstractmethod
    def contents(self) -> set[str]:
        """Return which of `"optimizer"`, `"scheduler"` and DeepSpeed's `"counters"` it has."""

    @abstractmethod
    def kind_of(self, key: str) -> tuple[tuple[int, ...], torch.dtype]:
        """Return a tensor's whole shape and its dtype."""

    @abstractmethod
    def tensor(self, key: str, dim: int = 0, extent: Extent | None = None) -> Tensor:
        """Read a tensor to the host, or the slice with this start and length along `dim`."""

    def box(self, key: str, box: Box) -> Tensor:
        """Read a box of a tensor to the host."""
        shape = self.kind_of(key)[0]
        dim = next((dim for dim, side in enumerate(box) if len(side) < shape[dim]), None)
        if dim is None:
            return self.tensor(key)
        rows = self.tensor(key, dim, (box[dim].start, len(box[dim])))
        return rows[slices_of([*box[:dim], range(len(box[dim])), *box[dim + 1 :]])]

    @abstractmethod
    def extra(self, rank: int) -> Any:
        """Return what the training script has saved of its own."""

    @abstractmethod
    def scheduler_state(self, scheduler: Any) -> Any:
        """Return the state for this scheduler, or raise if the save has another's."""

    def united(self, name: str) -> dict[str, Any]:
        """Merge a table of which each rank has written some entries."""
        return {k: v for part in reversed(self.parts) for k, v in part.get(name, {}).items()}

    def decode(self, value: Any) -> Any:
        return codec.decode(value, self.tensor)


def misfit(save: Save, how: str) -> CheckpointError:
    return CheckpointError(f"{save.folder} {how}. Load it into what it was saved from.")
