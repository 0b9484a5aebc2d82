"""What the ranks compare to find out that they have edited a tensor differently.

[Note: edits that differ by rank]
An edit of a sharded tensor sends nothing: each rank changes its own rows. If only some ranks make
it, or make it with other values, the tensor is a mixture that no process has computed. A replicated
tensor would drift apart.

- Each sharded tensor has a `History`, a hash of the ops that have led to its values, with their
  numbers and a checksum of each plain operand (tensors/history.py).
- At stage 0, parameters and gradients are plain tensors, whose ops nobody sees. The ranks find the
  ones that were written to, and take a `sketch` of their values (runtime/edit_logs.py).
- Each model's `EditLog` folds either into one digest, which rides on every negotiation.
- If digests differ where weights are about to be used, the ranks exchange a report on each tensor.
  They raise if two holders of one tensor disagree, and go on raising until all have overwritten it.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

# An odd length, so that the sum of a row changes when all of its signs do.
_ROW = 4095
_CHUNK = 1024 * _ROW
# Replicas on different processors may differ by this share of their norm, through rounding.
_DRIFT = 1e-5


@dataclass(slots=True, eq=False)
class History:
    """A hash of how a tensor has got its values, which the tensor's aliases share."""

    value: int = 0
    edits: int = 0

    def record(self, value: int) -> None:
        """Count an edit, after which the tensor has this hash."""
        self.value, self.edits = value, self.edits + 1

    def restart(self, value: int, edits: int = 0) -> None:
        self.value, self.edits = value, edits


class Evidence(NamedTuple):
    """What one rank knows of one tensor: its history's value, or a sketch, and a count of edits."""

    value: int | tuple[float, ...]
    edits: int


# Each tensor's evidence, by its name in a message and the first rank that holds the same tensor.
Report = dict[tuple[str, int], Evidence]


class EditLog(Protocol):
    """What the coordinator needs to compare the ranks' edits of one model."""

    def digest(self) -> int:
        """Return a number that is the same on ranks that have made the same edits."""

    def report(self) -> Report:
        """Describe each tensor."""

    def settle(self) -> None:
        """Record that the ranks' reports agree, so that their digests do from now on."""


def first_conflict(reports: Sequence[Report]) -> tuple[str, dict[int, Evidence]] | None:
    """Find a tensor on which its holders disagree, and return its name and each one's evidence."""
    for key in dict.fromkeys(key for report in reports for key in report):
        found = {rank: report[key] for rank, report in enumerate(reports) if key in report}
        first, *others = found.values()
        if not all(agree(first, other) for other in others):
            return key[0], found
    return None


def agree(first: Evidence, second: Evidence) -> bool:
    """Whether two ranks have the same history, or sketches that differ by rounding at most."""
    if isinstance(first.value, int) or isinstance(second.value, int):
        return first.value == second.value
    tolerance = _DRIFT * first.value[0]
    return all(
        abs(a - b) <= tolerance or not (math.isfinite(a) or math.isfinite(b))
        for a, b in zip(first.value, second.value, strict=True)
    )


def checksum(tensor: Tensor, dtype: torch.dtype | None = None) -> int:
    """Hash a plain tensor's bits, after a cast to `dtype`. On a GPU this waits for the device."""
    total = torch.zeros((), dtype=torch.int64, device=tensor.device)
    for chunk in _chunks(tensor):
        values = chunk.to(dtype or chunk.dtype)
        bits = {1: torch.int8, 2: torch.int16}.get(values.element_size(), torch.int32)
        # Sums of integers wrap around, so they do not depend on the order of their terms.
        for sums in _folded(values.view(bits)):
            weights = torch.arange(1, 2 * len(sums), 2, device=sums.device) * 2654435761
            total = total * 1000003 + (sums * weights).sum()
    return int(total)


def sketch(tensor: Tensor) -> Tensor:
    """Return a plain tensor's norm, and a projection of about that size that sees any element."""
    total = torch.zeros(2, dtype=torch.float64, device=tensor.device)
    for position, chunk in enumerate(_chunks(tensor)):
        values = (torch.view_as_real(chunk).flatten() if chunk.is_complex() else chunk).double()
        total[0] += values.square().sum()
        for sums in _folded(values):
            angles = torch.arange(len(sums), dtype=torch.float64, device=sums.device) + position
            total[1] += (sums * angles.square().cos()).sum()
    total[0].sqrt_()
    return total


def _chunks(tensor: Tensor) -> Sequence[Tensor]:
    flat = tensor.detach().to_dense().resolve_conj().contiguous().view(-1)
    # One element counts as contiguous at any stride, and a view as another dtype needs 1.
    flat = flat.as_strided(flat.shape, (1,))
    return flat.split(_CHUNK) if len(flat) else ()


def _folded(values: Tensor) -> Iterator[Tensor]:
    """Yield short vectors that change with any element, and when two elements trade places."""
    end = len(values) // _ROW * _ROW
    if end:
        rows = values[:end].view(-1, _ROW)
        yield from (rows.sum(dim, dtype=rows.dtype) for dim in (0, 1))
    if end < len(values):
        yield values[end:]
