"""Adafactor on shards, with the statistics of whole tensors from two all-reduces a step.

The first adds up the parameters' norms and the means along a sharded dimension. The second adds up
the norms of the updates, by which they are clipped. A factor of the second moment is sharded as its
parameter is, unless it is the mean along the sharded dimension.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

from zerograph import _torch
from zerograph.optim.sharded_update import ShardedUpdate, by_shard_group, state_spec
from zerograph.optim.update import Member
from zerograph.sharding.layout import ParamSpec

# The dimensions along which the factor of the rows, and that of the columns, is a mean.
_ROWS, _COLUMNS = -1, -2


@dataclass(eq=False)
class _Work:
    """One parameter's step."""

    member: Member
    state: dict[str, Any]
    weight: float  # this step's weight in the running means
    # This rank's part of the two factors, each with 1 in the dimension of its mean.
    factors: dict[int, Tensor] = field(default_factory=dict)
    # This rank's terms of the statistics, and after an all-reduce the whole sums.
    sums: dict[str, Tensor] = field(default_factory=dict)

    @property
    def split_dim(self) -> int | None:
        """The dimension that is split over ranks, counted from the end."""
        spec = self.member.spec
        return spec.dim - len(spec.shape) if self.member.is_split else None

    def rms(self, name: str) -> Tensor:
        return self.sums[name].sqrt() / math.sqrt(max(1, self.member.spec.numel))


class _AdafactorUpdate(ShardedUpdate):
    """What the two libraries' Adafactors have in common."""

    # The state's keys for the two factors, and for the second moment of a vector.
    factor_keys: ClassVar[dict[int, str]]
    variance_key: ClassVar[str]
    decay_key: ClassVar[str]  # the group's key for the exponent of the running means' weights
    counts_in_tensor: ClassVar[bool]  # whether `step` is a tensor, and no integer
    # Whether a factor is stored with a dimension of length 1 in the place of its mean.
    keeps_dim: ClassVar[bool]
    least_dtype: ClassVar[torch.dtype | None] = None  # to which a narrower state is widened

    def new_keys(self, member: Member) -> Collection[str]:
        return [*self.factor_keys.values()] if len(member.spec.shape) > 1 else [self.variance_key]

    def state_specs(self, spec: ParamSpec, keys: Collection[str]) -> dict[str, ParamSpec]:
        dtype = torch.promote_types(spec.master_dtype, self.least_dtype or spec.master_dtype)
        elementwise = state_spec(spec, dtype, spec.shape, spec.dim)
        specs = {self.variance_key: elementwise, "exp_avg": elementwise}
        if len(spec.shape) > 1:
            for mean_dim, key in self.factor_keys.items():
                gone = len(spec.shape) + mean_dim
                shape = *spec.shape[:gone], *[1] * self.keeps_dim, *spec.shape[gone + 1 :]
                dim = spec.dim - (spec.dim > gone and not self.keeps_dim)
                specs[key] = state_spec(spec, dtype, shape, None if spec.dim == gone else dim)
        return {key: specs[key] for key in keys if key in specs}

    def run(self, members: Sequence[Member]) -> None:
        works = {member.parameter: self._begin(member) for member in members}

        def add_up(what: str, sums_of: Callable[[_Work], list[Tensor]]) -> None:
            for ranks, split in by_shard_group([m for m in members if m.is_split]).items():
                ranks.add_up(what, [total for m in split for total in sums_of(works[m.parameter])])

        for work in works.values():
            self._measure(work)
        add_up("Adafactor's statistics", lambda work: list(work.sums.values()))
        for work in works.values():
            if work.split_dim in work.factors:
                self._advance(work, work.split_dim, work.sums.pop("squares"))
            work.sums["update"] = _sum_of_squares(self._direction(work))
        add_up("the norms of Adafactor's updates", lambda work: [work.sums["update"]])
        # Each update is computed a second time, so that only one of them exists at once.
        for work in works.values():
            self._apply(work, self._direction(work))

    def _begin(self, member: Member) -> _Work:
        count = torch.zeros((), device="cpu") if self.counts_in_tensor else 0
        state = self.state_of(member, step=count)
        state["step"] += 1
        return _Work(member, state, float(state["step"]) ** member.group[self.decay_key])

    def _measure(self, work: _Work) -> None:
        """Advance the running means that need no other rank, and sum up the shard for the rest."""
        member, state = work.member, work.state
        work.sums["parameter"] = _sum_of_squares(member.master)
        squares = self._squares(member)
        if len(member.spec.shape) < 2:
            variance = _torch.local_tensor(state[self.variance_key])
            variance.lerp_(squares.to(variance.dtype), work.weight)
            return
        for dim, key in self.factor_keys.items():
            factor = _torch.local_tensor(state[key])
            work.factors[dim] = factor if self.keeps_dim else factor.unsqueeze(dim)
            if dim == work.split_dim:
                work.sums["squares"] = squares.sum(dim, keepdim=True)
            else:
                self._advance(work, dim, squares.sum(dim, keepdim=True))
        if work.split_dim == _COLUMNS:
            work.sums["rows"] = _widened(work.factors[_ROWS]).sum(_COLUMNS, keepdim=True)

    def _advance(self, work: _Work, dim: int, sums: Tensor) -> None:
        factor = work.factors[dim]
        factor.lerp_((sums / work.member.spec.shape[dim]).to(factor.dtype), work.weight)

    def _mean_of_rows(self, work: _Work) -> Tensor:
        if work.split_dim == _COLUMNS:
            return work.sums["rows"] / work.member.spec.shape[_COLUMNS]
        return work.factors[_ROWS].mean(_COLUMNS, keepdim=True)

    def _squares(self, member: Member) -> Tensor:
        """Return the squared gradient, of which the second moment is a running mean."""
        return _widened(member.gradient).square()

    @abstractmethod
    def _direction(self, work: _Work) -> Tensor:
        """Return the gradient divided by the root of its second moment."""

    @abstractmethod
    def _apply(self, work: _Work, direction: Tensor) -> None:
        """Clip the direction, and move the parameter. The host reads no norm."""


class TorchAdafactorUpdate(_AdafactorUpdate):
    """The step of `torch.optim.Adafactor`."""

    factor_keys: ClassVar = {_ROWS: "row_var", _COLUMNS: "col_var"}
    variance_key, decay_key = "variance", "beta2_decay"
    keeps_dim = counts_in_tensor = True

    def _direction(self, work: _Work) -> Tensor:
        member = work.member
        if (floor := member.group["eps"][0]) is None:
            floor = torch.finfo(member.spec.master_dtype).eps
        if work.factors:
            variance = _widened(work.factors[_ROWS]) * work.factors[_COLUMNS]
            variance.div_(self._mean_of_rows(work).clamp(min=floor))
        else:
            variance = _widened(_torch.local_tensor(work.state[self.variance_key])).clone()
        return variance.clamp_(min=floor * floor).rsqrt_().mul_(member.gradient)

    def _apply(self, work: _Work, direction: Tensor) -> None:
        master, group = work.member.master, work.member.group
        rate = float(group["lr"])
        relative = min(rate, 1 / math.sqrt(float(work.state["step"])))
        size = work.rms("parameter").clamp(min=group["eps"][1]) * relative
        size /= (work.rms("update") / group["d"]).clamp(min=1)
        if group["weight_decay"]:
            master.mul_(1 - rate * group["weight_decay"])
        master.add_(direction.mul_(size), alpha=1 if group["maximize"] else -1)


class TransformersAdafactorUpdate(_AdafactorUpdate):
    """The step of `transformers.Adafactor`."""

    factor_keys: ClassVar = {_ROWS: "exp_avg_sq_row", _COLUMNS: "exp_avg_sq_col"}
    variance_key, decay_key = "exp_avg_sq", "decay_rate"
    keeps_dim = counts_in_tensor = False
    least_dtype = torch.float32

    def new_keys(self, member: Member) -> Collection[str]:
        return [*super().new_keys(member), *["exp_avg"] * (member.group["beta1"] is not None)]

    def _squares(self, member: Member) -> Tensor:
        return super()._squares(member).add_(member.group["eps"][0])

    def _direction(self, work: _Work) -> Tensor:
        if work.factors:
            rows = work.factors[_ROWS] / self._mean_of_rows(work)
            scale = rows.rsqrt_() * work.factors[_COLUMNS].rsqrt()
        else:
            scale = _torch.local_tensor(work.state[self.variance_key]).rsqrt()
        return scale.mul_(work.member.gradient)

    def _apply(self, work: _Work, direction: Tensor) -> None:
        master, group, state = work.member.master, work.member.group, work.state
        state["RMS"], rate = work.rms("parameter"), group["lr"]
        if group["relative_step"]:
            most = 1e-6 * state["step"] if group["warmup_init"] else 1e-2
            rate = min(most, 1 / math.sqrt(state["step"]))
        if group["scale_parameter"]:
            rate = state["RMS"].clamp(min=group["eps"][1]) * rate
        direction.div_((work.rms("update") / group["clip_threshold"]).clamp(min=1)).mul_(rate)
        if group["beta1"] is not None:
            mean = _torch.local_tensor(state["exp_avg"])
            direction = mean.lerp_(direction, 1 - group["beta1"])
        wide = _widened(master)
        if group["weight_decay"]:
            wide.sub_(wide * (group["weight_decay"] * rate))
        wide.sub_(direction)
        if wide is not master:
            master.copy_(wide)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _sum_of_squares(tensor: Tensor) -> Tensor:
    return _widened(tensor).square().sum()
