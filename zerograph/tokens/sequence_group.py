"""The ranks that split each sequence, and the tensors of which each of them has a slice.

[Note: sequence parallelism]
All ranks of a group get the same batch, and their scripts compute the same whole values. Only the
captured graphs divide the work: one that gets a `SplitTensor` computes this rank's positions, and
returns `SplitTensor`s. Any other use of one gathers it, so code outside a graph never sees a slice.

Autograd sees whole tensors with their true gradients. A `SplitTensor` that is a gradient stores its
slice times the number of ranks, which is what a graph takes. See passes/redistribute.py.
"""

import contextlib
import itertools
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from zerograph import _torch
from zerograph.comm.communicator import Communicator
from zerograph.coordination.requests import CollectiveRequest, Phase
from zerograph.errors import RankMismatchError
from zerograph.passes import ir
from zerograph.passes.redistribute import GROUPS, Placement, bounds, redistribute
from zerograph.sharding.mesh import MeshDim

_keys = itertools.count()
_KEPT_SPLIT = (
    ir.aten.clone.default,
    ir.aten._to_copy.default,
    ir.aten.mul.Tensor,
    ir.aten.add.Tensor,
)


class SequenceGroup:
    """This rank's run of `size` ranks. The communicator must have opened `MeshDim(size)`.

    Args:
        enter_backward: The model's, since a backward may reach an exchange before any weight.
    """

    def __init__(
        self, communicator: Communicator, size: int, enter_backward: Callable[[], None]
    ) -> None:
        self.size, self._mesh_dim = size, MeshDim(size)
        self.rank = self._mesh_dim.position(communicator.rank)
        self._communicator, self._enter_backward = communicator, enter_backward
        self.number = next(_keys)
        with torch.inference_mode(False):
            self.key = torch.tensor(self.number, device="cpu")
        GROUPS[self.number] = self

    def all_to_all(self, what: str, out: Tensor, sent: list[int], received: list[int]) -> Tensor:
        with self._together(what):
            return self._communicator.exchange(self._mesh_dim, out, sent, received, "positions")

    def gather_from_all_ranks(self, what: str, value: Any) -> list[Any]:
        """Return every rank's value, also from the other groups."""
        with self._together(what):
            return self._communicator.coordinator.all_gather_object(value)

    def agree_to_split(self, inputs: Mapping[str, Tensor], length: int, shortest: int) -> bool:
        """Raise unless each group has one batch, and return whether all are long enough.

        A second sequence that is too short, such as a decoder's, must be so in all groups.
        """
        digests = {name: _digest(tensor) for name, tensor in inputs.items()}
        found = self.gather_from_all_ranks("batches", (digests, length, shortest))
        ranks = self._communicator.coordinator.ranks
        for rank, (own, *_) in enumerate(found):
            first = self._mesh_dim.members(rank)[0]
            if differing := sorted({name for name, _ in own.items() ^ found[first][0].items()}):
                raise RankMismatchError(
                    f"With 'sequence_parallel_size' {self.size}, ranks {ranks[first]} and "
                    f"{ranks[rank]} split one batch, but their '{differing[0]}' differ. Give each "
                    f"run of {self.size} ranks the same batch, as a sampler does with "
                    f"rank // {self.size} for its rank."
                )
        # A size of 1 would be traced apart.
        are_long = {(first >= 2 * self.size, other >= 2 * self.size) for _, first, other in found}
        return len(are_long) == 1 and length >= 2 * self.size

    @contextlib.contextmanager
    def _together(self, what: str) -> Iterator[None]:
        """Wait until all ranks are at this exchange, which none can shadow."""
        communicator = self._communicator
        if _torch.in_backward():
            self._enter_backward()
        with communicator.activity(Phase.EVALUATION, "a use of a split output"):
            request = CollectiveRequest("exchange", communicator.model, algorithm=what)
            communicator.coordinator.take(request)
            yield

    def move(
        self, tensor: Tensor, source: Placement, target: Placement, dim: int = 0, length: int = 0
    ) -> Tensor:
        """Change the placement of a tensor whose positions lie along `dim`."""
        sizes = self.size, length, bounds(length, self.rank, self.size)[1]
        moved: Tensor = redistribute([tensor], source, target, [dim, 0], self.key, *sizes)[0]
        return moved

    def split(self, whole: Tensor) -> Tensor:
        """Return a `SplitTensor` with the values of a tensor of shape `[rows, length, ...]`."""
        return _Split.apply(whole, self)  # type: ignore[no-any-return]


def _digest(tensor: Tensor) -> tuple[Any, ...]:
    flat = tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
    return tuple(tensor.shape), zlib.crc32(flat.view(torch.uint8).numpy().data)


class SplitTensor(Tensor):
    """A tensor of its whole shape, of which this rank stores a slice until it is first used.

    Attributes:
        group: The number of the `SequenceGroup`.
        dimension: That of the positions, counted from the end.
        scale: The factor by which the slice is larger than the values.
    """

    __torch_function__ = _torch.call_without_torch_function
    group: int
    dimension: int
    scale: int
    # The slice, and the whole once it is gathered. Aliases share this list.
    _parts: list[Any]

    @classmethod
    def of(
        cls, local: Tensor, length: Any, group: int, dimension: int, scale: int = 1
    ) -> "SplitTensor":
        shape = list(local.shape)
        shape[dimension] = length
        split = _torch.make_contiguous_wrapper(cls, shape, local)
        split.group, split.dimension, split.scale = group, dimension, scale
        split._parts = [local, None]
        return split

    @property
    def local(self) -> Tensor:
        return self._parts[0]  # type: ignore[no-any-return]

    def like(self, local: Tensor) -> "SplitTensor":
        return self.of(local, self.shape[self.dimension], self.group, self.dimension, self.scale)

    def gathered(self) -> Tensor:
        """Return the whole. From then on the slice is a view of it, and so follows its edits."""
        if _torch.is_fake(self.local):
            return self.local.new_empty(self.shape)
        if self._parts[1] is None:
            group, dim, length = GROUPS[self.group], self.dimension, self.shape[self.dimension]
            with _torch.outside_autograd():
                whole = group.move(self.local, "tokens", "whole", dim, length)
            self._parts[:] = whole.narrow(dim, *bounds(length, group.rank, group.size)), whole
            if self.scale != 1:
                self._parts[:] = self.local.clone(), whole.div_(self.scale)
        return self._parts[1]  # type: ignore[no-any-return]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        first, kwargs = args[0], kwargs or {}
        if func in (ir.aten.detach.default, ir.aten.alias.default):
            alias = first.like(first.local)
            alias._parts = first._parts
            return alias
        if (
            isinstance(first, cls)
            and func in _KEPT_SPLIT
            and _can_stay_split(first, func, args, kwargs)
        ):
            return first.like(func(*_torch.tree_map_only(cls, lambda t: t.local, args), **kwargs))
        args, kwargs = _torch.tree_map_only(cls, cls.gathered, (args, kwargs))
        return func(*args, **kwargs)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["local"], (self.group, self.dimension, self.scale)

    @staticmethod
    def __tensor_unflatten__(inner: Any, facts: Any, shape: Any, _: Any) -> "SplitTensor":
        return SplitTensor.of(inner["local"], shape[facts[1]], *facts)

    # These would read the memory, of which a wrapper has none.

    def __repr__(self) -> str:  # type: ignore[override]
        return f"SplitTensor(shape={tuple(self.shape)}, dtype={self.dtype})"

    def tolist(self) -> Any:
        return self.gathered().tolist()

    def numpy(self, **options: Any) -> Any:  # type: ignore[override]
        return self[...].numpy(**options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.gathered().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.gathered().clone()


def _can_stay_split(first: SplitTensor, func: Any, args: Any, kwargs: Any) -> bool:
    """Whether an op is a copy on this device, a product with a number, or a sum of two alike."""
    if first._parts[1] is not None or kwargs.get("device", first.device) != first.device:
        return False
    if func is not ir.aten.add.Tensor:
        return all(not isinstance(other, Tensor) or other.dim() == 0 for other in args[1:])
    second = args[1]
    if not isinstance(second, SplitTensor) or second._parts[1] is not None:
        return False
    return first.shape == second.shape and first.__tensor_flatten__() == second.__tensor_flatten__()


# In code that Dynamo has given up on, this runs as plain Python and is no frame to compile.
_torch.skip_frame_and_callees(SplitTensor.__torch_dispatch__.__code__)


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, group: SequenceGroup) -> Tensor:
        dim, length = 1 - whole.dim(), whole.shape[1]
        local = group.move(whole, "whole", "tokens", dim, length)
        return SplitTensor.of(local, length, group.number, dim)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return gradient.gathered() if isinstance(gradient, SplitTensor) else gradient, None


class ToSlice(torch.autograd.Function):
    """Gives a graph this rank's slice of a `SplitTensor`."""

    @staticmethod
    def forward(ctx: Any, split: SplitTensor) -> Tensor:
        ctx.set_materialize_grads(False)
        length, ranks = split.shape[split.dimension], GROUPS[split.group].size
        ctx.facts = length, split.group, split.dimension, ranks
        return split.local.detach().contiguous()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:  # type: ignore[override]
        return None if gradient is None else SplitTensor.of(gradient, *ctx.facts)


class FromSlice(torch.autograd.Function):
    """Makes a `SplitTensor` of a graph's result."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, length: int, group: SequenceGroup, dim: int) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.group, ctx.dim = group, dim
        # Lazy logits would be computed for a `detach`.
        local = local.detach() if type(local) is Tensor else local
        return SplitTensor.of(local, length, group.number, dim)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:  # type: ignore[override]
        group, dim, local = ctx.group, ctx.dim, None
        if isinstance(gradient, SplitTensor):
            is_own = gradient.__tensor_flatten__()[1] == (group.number, dim, group.size)
            is_own = is_own and gradient._parts[1] is None
            local, gradient = (gradient.local, None) if is_own else (None, gradient.gathered())
        if gradient is not None:
            local = group.move(gradient, "whole", "tokens", dim, gradient.shape[dim])
            local.mul_(group.size)
        return local, None, None, None


class Gathered(torch.autograd.Function):
    """Gives a graph all of a `SplitTensor`."""

    @staticmethod
    def forward(ctx: Any, split: SplitTensor) -> Tensor:
        return split.gathered().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        return gradient


class Replicated(torch.autograd.Function):
    """Gives a graph a whole tensor. Each rank's gradient comes from its own positions alone."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, group: SequenceGroup) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.group = group
        return whole.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:  # type: ignore[override]
        if gradient is None:
            return None, None
        return ctx.group.move(gradient, "partial", "whole").div_(ctx.group.size), None
