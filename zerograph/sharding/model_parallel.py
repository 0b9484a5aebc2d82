"""How tensor or expert parallelism has split a parameter, before zerograph shards it further.

[Note: a second mesh dimension]
Each rank's *part* of such a parameter takes the place of the whole weight. `ParamSpec.shape` is the
part's, so layouts, schedules, collectives and the cost model need to know nothing more. Three
things differ.

- The forward gets the gathered part as the `DTensor` that its plan expects. Its gradient comes back
  in the same placements, so `DTensor` sums a partial one.
- The master has the whole shape, and the mesh of FSDP2: the shard group, then the plan's.
- The gradient norm, whole copies and checkpoints involve `ZeroState.all_ranks`, which is more than
  the data-parallel group.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement

from zerograph import _torch
from zerograph.sharding.boxes import Box, box_of, slices_of

# The attribute in which a module has the `ModelParallel` of each such parameter, by name.
MODEL_PARALLEL_MARK = "_zerograph_model_parallel"


@dataclass(frozen=True)
class ModelParallel:
    """The mesh and the placements that a plan has given a parameter."""

    mesh: DeviceMesh
    placements: tuple[Placement, ...]
    shape: tuple[int, ...]  # of the whole parameter
    # How many consecutive ranks of the data-parallel group are in the mesh. That is above 1 only
    # for experts, which get their tokens from all of those ranks.
    ep_size: int = 1
    # Whether the forward expects a plain tensor, of whose gradient each rank computes one term.
    sums_gradients: bool = False
    # Dynamo reads these two fields, and could not trace their computation.
    _is_even: bool = field(init=False)
    _strides: tuple[int, ...] = field(init=False)

    def __post_init__(self) -> None:
        vars(self).update(
            _is_even=all(size % self.parts(dim) == 0 for dim, size in enumerate(self.shape)),
            _strides=torch.empty(self.shape, device="meta").stride(),
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "ModelParallel":
        return self

    def __str__(self) -> str:
        sizes = zip(self.placements, self.mesh.shape, strict=True)
        return ", ".join(f"{placement!r} over {size}" for placement, size in sizes)

    @functools.cached_property
    def part_shape(self) -> tuple[int, ...]:
        return tuple(sum(map(len, runs)) for runs in self._runs(self._coordinate))

    @property
    def first_part_shape(self) -> tuple[int, ...]:
        """The shape of the largest part, which all ranks know."""
        return tuple(sum(map(len, runs)) for runs in self._runs([0] * self.mesh.ndim))

    @property
    def is_first_copy(self) -> bool:
        """Whether no earlier rank of the mesh has the same part."""
        pairs = zip(self.placements, self._coordinate, strict=True)
        return not any(position for placement, position in pairs if placement.is_replicate())

    def parts(self, *dims: int) -> int:
        """Count the distinct parts along these dimensions of the tensor, or else along all."""
        cuts = zip(map(_torch.cut_of, self.placements), self.mesh.shape, strict=True)
        ndim = len(self.shape)
        wanted = [dim % ndim for dim in dims] or range(ndim)
        return math.prod(size for cut, size in cuts if cut and cut[0] % ndim in wanted)

    def is_strided(self, dim: int) -> bool:
        """Whether a part has several runs along a dimension, as of fused gate and up matrices."""
        cuts = filter(None, map(_torch.cut_of, self.placements))
        return any(pieces > 1 and cut % len(self.shape) == dim for cut, pieces in cuts)

    def boxes(self, box: Box) -> list[tuple[Box, Box]]:
        """Find a box of this rank's part in the whole tensor, where it may be several.

        Each is returned with the piece of `box` that it holds, counted from the start of `box`.
        """
        sides = []
        for runs, side in zip(self._runs(self._coordinate), box, strict=True):
            found = _slice(runs, side.start, side.stop)
            bounds = itertools.pairwise(itertools.accumulate(map(len, found), initial=0))
            sides.append(list(zip(found, itertools.starmap(range, bounds), strict=True)))
        return [([w for w, _ in each], [p for _, p in each]) for each in itertools.product(*sides)]

    def part_of(self, whole: Tensor) -> Tensor:
        """Return this rank's part of a whole tensor. It is a view unless it has several boxes."""
        for dim, runs in enumerate(self._runs(self._coordinate)):
            pieces = [whole.narrow(dim, run.start, len(run)) for run in runs or [range(0)]]
            whole = torch.cat(pieces, dim) if len(pieces) > 1 else pieces[0]
        return whole

    @torch.no_grad()
    def whole(self, part: Tensor) -> Tensor:
        """All-gather the parts. All ranks of the mesh call this together."""
        if not any(map(self.is_strided, range(len(self.shape)))):
            return self.as_dtensor(part).full_tensor() if self.parts() > 1 else part
        # torch 2.11 cannot gather strided parts, so they are added up in their places.
        whole = part.new_zeros(self.shape)
        for box, own in self.boxes(box_of(part.shape)):
            whole[slices_of(box)] = part[slices_of(own)]
        terms = [each if each.is_replicate() else Partial() for each in self.placements]
        return DTensor.from_local(whole, self.mesh, terms).full_tensor()

    def as_dtensor(self, part: Tensor) -> DTensor:
        """Wrap this rank's part, under autograd."""
        if self._is_even:
            return DTensor.from_local(part, self.mesh, self.placements)
        shape, strides = torch.Size(self.shape), self._strides
        return DTensor.from_local(part, self.mesh, self.placements, shape=shape, stride=strides)

    def for_forward(self, part: Tensor) -> Tensor:
        """Return the gathered part as the model's code expects it."""
        weight = self.as_dtensor(part)
        return weight.to_local(grad_placements=[Partial()]) if self.sums_gradients else weight

    @property
    def _coordinate(self) -> Sequence[int]:
        return self.mesh.get_coordinate() or ()

    def _runs(self, coordinate: Sequence[int]) -> list[list[range]]:
        """List the indices of one rank's part, along each dimension."""
        runs = [[range(size)] for size in self.shape]
        for placement, ranks, own in zip(self.placements, self.mesh.shape, coordinate, strict=True):
            if (cut := _torch.cut_of(placement)) is not None:
                dim, pieces = cut
                parts = (_chunk(runs[dim], pieces, piece) for piece in range(pieces))
                runs[dim] = [run for part in parts for run in _chunk(part, ranks, own)]
        return runs


def _chunk(runs: list[range], count: int, position: int) -> list[range]:
    """Take one of `count` pieces, as `torch.chunk` cuts them."""
    length = -(-sum(map(len, runs)) // count)
    return _slice(runs, position * length, (position + 1) * length)


def _slice(runs: list[range], start: int, stop: int) -> list[range]:
    """Slice the runs as if they were one sequence."""
    found = []
    for run in runs:
        found.append(run[max(0, start) : max(0, stop)])
        start, stop = start - len(run), stop - len(run)
    return list(filter(None, found))
