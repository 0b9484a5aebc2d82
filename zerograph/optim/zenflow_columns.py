"""One matrix under ZenFlow: its picked columns on the device, and the others on the host.

The master stays where it is, and the host sends it an update, not new values. So an edit of the
master, or a checkpoint, needs nothing of ZenFlow.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from zerograph import _torch
from zerograph.kernels.adamw import Settings
from zerograph.offload import files
from zerograph.offload.copy_engine import CopyRequest
from zerograph.optim.adam import MOMENTS
from zerograph.sharding.layout import ParamSpec, picked_columns
from zerograph.state import ZeroState

KEYS = (
    *("picked", "selection", "column_steps"),
    *("postponed", "postponed_steps", "postponed_size", "pending", "pending_shrink"),
)
# The keys of the state's matrices of the columns that are not picked.
UNPICKED = "postponed", "pending"


class OwnColumns:
    """The columns in one rank's shard of a matrix: all, if that is sharded on dimension 0."""

    def __init__(self, spec: ParamSpec, rank: int) -> None:
        self._spec, self._rank = spec, rank
        self.shard_shape = spec.shard_of(torch.empty(spec.shape, device="meta"), rank).shape

    def of(self, row: Tensor) -> Tensor:
        """Pick this rank's entries from a vector that has one for each column."""
        return self._view(row).flatten()

    def padded(self, entries: Tensor) -> Tensor:
        """Expand this rank's entries to all columns, with zeros for the other ranks'."""
        row = entries.new_zeros(math.prod(self._spec.shape[1:]))
        own = self._view(row)
        own.copy_(entries.view(own.shape))
        return row

    def unpicked_in(self, whole: Tensor, picked: Tensor) -> Tensor:
        """Pick this rank's columns from a matrix of all unpicked columns."""
        return whole[:, self.padded(torch.ones_like(self.of(picked)))[~picked]].contiguous()

    def as_shard(self, unpicked: Tensor, picked: Tensor) -> Tensor:
        """Put this rank's unpicked columns into a shard of zeros on the host."""
        shard = torch.zeros(self.shard_shape, dtype=unpicked.dtype, device="cpu")
        shard.flatten(1)[:, ~self.of(picked)] = unpicked.cpu()
        return shard

    def _view(self, row: Tensor) -> Tensor:
        row = row.view(1, *self._spec.shape[1:])
        return self._spec.shard_of(row, self._rank) if self._spec.dim else row


def wrap_unpicked(zero_state: ZeroState, spec: ParamSpec, local: Tensor) -> Tensor:
    """Wrap this rank's rows in a DTensor. Its columns stay plain, since their numbers differ."""
    if spec.dim:
        return local
    return zero_state.sharder.wrap(local, replace(spec, shape=(spec.shape[0], local.shape[1])))


def reshard(zero_state: ZeroState, param: int, state: Mapping[str, Any]) -> dict[str, Tensor]:
    """Convert the unpicked columns of a state that was saved by rows, if the matrix is not."""
    spec, converted = zero_state.layout.specs[param], {}
    for key in UNPICKED:
        if spec.dim and isinstance(rows := state.get(key), DTensor):
            facts = {"The state": f"'{spec.name}'"}
            zero_state.assert_same_across_ranks("loading shards of another dimension", facts)
            whole = zero_state.sharder.whole(rows, replace(spec, shape=tuple(rows.shape)))
            own = OwnColumns(spec, zero_state.rank)
            converted[key] = own.unpicked_in(whole.to(rows.to_local().device), state["picked"])
    return converted


class Columns:
    """One matrix under ZenFlow. Its lasting state is in the optimizer's, beside Adam's keys.

    | Key | Holds |
    |---|---|
    | `picked`, `selection` | A mask of the columns, and the number of the selection that made it |
    | `column_steps` | How often each has been updated |
    | `postponed`, `postponed_steps` | The other columns' sum of gradients, and of how many |
    | `postponed_size` | The sum of those gradients' absolute values, for one column |
    | `pending`, `pending_shrink` | An update of those columns that is not installed yet |

    Between two calls of `fold`, the picked columns' moments are here, and outdated there.
    """

    def __init__(self, zero_state: ZeroState, param: int, state: dict[str, Any]) -> None:
        self.state = state
        self.parameter, self.spec = zero_state.params[param], zero_state.layout.specs[param]
        self._wrap = functools.partial(wrap_unpicked, zero_state, self.spec)
        self._copy_engine = zero_state.copy_engine
        self._count = picked_columns(zero_state.config, self.spec)
        self._own = OwnColumns(self.spec, zero_state.rank)
        self._shape = self._own.shard_shape[0], math.prod(self._own.shard_shape[1:])
        self._wide = torch.promote_types(self.parameter.dtype, torch.float32)
        self._moments: list[Tensor] = []
        self._indices: list[Tensor] = []

    def sizes(self) -> Tensor:
        """Return each column's sum of absolute gradients, over this rank's shard."""
        sizes = self._gradient().abs().sum(dim=0, dtype=torch.float64)
        return self._own.padded(sizes) if self.spec.dim else sizes

    def select(self, sizes: Tensor, number: int) -> None:
        """Pick the largest columns, the first among equals. No update may be outstanding."""
        picked = torch.zeros(len(sizes), dtype=torch.bool, device="cpu")
        picked[sizes.argsort(descending=True, stable=True)[: self._count]] = True
        self.state.update(picked=picked, selection=number)
        self.state.setdefault("column_steps", torch.full_like(sizes, float(self.state["step"])))
        self._indices = []

    def is_due(self, sizes: Tensor) -> bool:
        """Count this gradient, and return whether a postponed column has reached a picked one."""
        picked = self.state["picked"]
        postponed = self.state.get("postponed_size", 0.0) + float(sizes[~picked].mean())
        self.state["postponed_size"] = postponed
        return not postponed < float(sizes[picked].mean())

    def step(self, settings: Settings, divisor: float) -> CopyRequest:
        """Update the picked columns, and return the copy that offloads the others' gradient."""
        state, mask, (picked, others) = self.state, self._picked(), self._split()
        if not self._moments:
            rows = (files.resident(self._matrix(state[key]))[:, mask] for key in MOMENTS)
            self._moments = [self._copy_engine.fetch(each) for each in rows]
        gradient, self.parameter.grad = self._gradient(), None
        state["step"] = state["step"] + 1
        state["column_steps"] = state["column_steps"] + state["picked"]
        with self._master() as master:
            own, rest = (gradient.index_select(1, i).to(self._wide) for i in (picked, others))
            weights = master.index_select(1, picked).to(self._wide)
            for part, index in ((own, picked), (rest, others)):
                part.div_(divisor)
                if settings.weight_decay and not settings.decoupled:
                    part.add_(master.index_select(1, index), alpha=settings.weight_decay)
            (mean, variance), steps = self._moments, self._own.of(state["column_steps"])[mask]
            change = _adam(own, mean, variance, steps, settings)
            master.index_copy_(1, picked, weights.mul_(_shrink(settings)).sub_(change).to(master))
        overwrite = "postponed" not in state
        if overwrite:
            state["postponed"] = self._wrap(torch.empty_like(rest, device="cpu"))
        state["postponed_steps"] = state.get("postponed_steps", 0) + 1
        return CopyRequest(_torch.local_tensor(state["postponed"]), rest, overwrite)

    def catch_up(self, settings: Settings) -> Callable[[], None]:
        """Take the accumulated gradients, and return the job that computes their update."""
        state, others = self.state, ~self._picked()
        total, count = _torch.local_tensor(state.pop("postponed")), state.pop("postponed_steps")
        state.pop("postponed_size", None)
        state["column_steps"] = state["column_steps"] + ~state["picked"]
        pending = torch.empty_like(total, device=self._copy_engine.device)
        state.update(pending=self._wrap(pending), pending_shrink=_shrink(settings))
        placements = [self._matrix(state[key]) for key in MOMENTS]
        steps = self._own.of(state["column_steps"])[others]

        def work() -> None:
            with _changing(placements, others.nonzero()[:, 0]) as (mean, variance):
                change = _adam(total.div_(count), mean, variance, steps, settings)
            self._copy_engine.background.to_device(pending.view(-1), change.view(-1))

        return work

    def install(self) -> None:
        """Apply the pending update, once its work is done."""
        pending, (_, others) = _torch.local_tensor(self.state.pop("pending")), self._split()
        with self._master() as master:
            weights = master.index_select(1, others).to(self._wide)
            weights.mul_(self.state.pop("pending_shrink")).sub_(pending.to(weights.device))
            master.index_copy_(1, others, weights.to(master))

    def fold(self) -> None:
        """Put the picked columns' moments back among the others."""
        if self._moments:
            placements = [self._matrix(self.state[key]) for key in MOMENTS]
            with _changing(placements, self._picked().nonzero()[:, 0]) as parts:
                for part, moment in zip(parts, self._moments, strict=True):
                    self._copy_engine.put(part, moment)
            self._moments = []

    def _picked(self) -> Tensor:
        return self._own.of(self.state["picked"])

    def _split(self) -> list[Tensor]:
        """Return the indices of the picked columns and of the others, on the device."""
        if not self._indices:
            # On a GPU, `nonzero` waits for the size of its result.
            on_host = (mask.nonzero()[:, 0] for mask in (self._picked(), ~self._picked()))
            self._indices = [i.to(self._copy_engine.device, non_blocking=True) for i in on_host]
        return self._indices

    def _matrix(self, tensor: Tensor) -> Tensor:
        return _torch.local_tensor(tensor).view(self._shape)

    def _gradient(self) -> Tensor:
        assert self.parameter.grad is not None
        return _torch.local_tensor(self.parameter.grad).reshape(self._shape)

    @contextlib.contextmanager
    def _master(self) -> Iterator[Tensor]:
        master = placement = self._matrix(self.parameter)
        if self.spec.placement.master != "device":
            master = self._copy_engine.fetch(placement)
        yield master
        if master is not placement:
            self._copy_engine.put(placement, master)
        torch.autograd.graph.increment_version(self.parameter)


def finish(master: Tensor, state: Mapping[str, Any], settings: Settings) -> None:
    """Apply all that is postponed, as a selection would, and leave moments for plain Adam.

    It works in place. The state's vectors and matrices are expanded to the master's shape.
    """
    others, steps, updated = ~state["picked"], state["column_steps"], master
    moments = [state[key] for key in MOMENTS]
    if "pending" in state:
        updated = updated * state["pending_shrink"] - state["pending"]
    if "postponed" in state:
        gradient, steps = state["postponed"] / state["postponed_steps"], steps + others
        mean, variance = (moment.clone() for moment in moments)
        updated = updated * _shrink(settings) - _adam(gradient, mean, variance, steps, settings)
        for moment, new in zip(moments, (mean, variance), strict=True):
            moment.copy_(new.where(others, moment))
    master.copy_(updated.where(others, master))
    # Adam corrects the bias by one count for the whole matrix, and most columns have a lower one.
    for moment, beta in zip(moments, settings.betas, strict=True):
        moment.mul_((1 - beta ** float(state["step"])) / (1 - beta**steps))


@contextlib.contextmanager
def _changing(placements: list[Tensor], columns: Tensor) -> Iterator[list[Tensor]]:
    """Yield copies of some columns of offloaded matrices, and write them back afterwards."""
    wholes = [files.resident(placement) for placement in placements]
    parts = [whole.index_select(1, columns) for whole in wholes]
    yield parts
    for placement, whole, part in zip(placements, wholes, parts, strict=True):
        whole.index_copy_(1, columns, part)
        if whole is not placement:
            files.store(placement.view(-1), whole.view(-1))


def _adam(
    gradient: Tensor, mean: Tensor, variance: Tensor, steps: Tensor, settings: Settings
) -> Tensor:
    """Update the moments, and return what to subtract. Each column has its own count of steps."""
    first, second = settings.betas
    mean.lerp_(gradient.to(mean), 1 - first)
    variance.mul_(second).addcmul_(gradient, gradient, value=1 - second)
    rates, corrections = settings.lr / (1 - first**steps), (1 - second**steps).sqrt()
    # The counts are on the host, and a blocking copy would wait for the GPU.
    rates, corrections = (each.to(gradient, non_blocking=True) for each in (rates, corrections))
    deviation = gradient.copy_(variance).sqrt_().div_(corrections).add_(settings.eps)
    return torch.div(mean, deviation, out=deviation).mul_(rates)


def _shrink(settings: Settings) -> float:
    return 1 - settings.lr * settings.weight_decay * settings.decoupled
