"""Boxes, which are the rectangular slices of a tensor that ranks hold and files store."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

Box = list[range]  # a slice's indices along each dimension
Extent = tuple[int, int]  # a slice's start and length along one dimension


def box_of(shape: Sequence[int], dim: int = 0, extent: Extent | None = None) -> Box:
    """Return the box of a whole tensor, or of its slice along `dim`."""
    box = [range(size) for size in shape]
    if box and extent is not None:
        box[dim] = range(extent[0], extent[0] + extent[1])
    return box


def slices_of(box: Box) -> tuple[slice, ...]:
    return tuple(slice(side.start, side.stop) for side in box)


def overlap(first: Box, second: Box) -> Box:
    sides = zip(first, second, strict=True)
    return [range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in sides]


def assemble(
    wanted: Box,
    dtype: torch.dtype,
    chunks: Iterable[tuple[Box, Callable[[tuple[slice, ...]], Tensor]]],
) -> Tensor:
    """Copy a box of a tensor from its chunks, each given with a function that reads part of it."""
    result = torch.empty([len(side) for side in wanted], dtype=dtype, device="cpu")
    for box, read in chunks:
        if all(common := overlap(wanted, box)):
            result[_within(wanted, common)] = read(_within(box, common))
    return result


def _within(outer: Box, inner: Box) -> tuple[slice, ...]:
    sides = zip(outer, inner, strict=True)
    return tuple(slice(b.start - a.start, b.stop - a.start) for a, b in sides)
