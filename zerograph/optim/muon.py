"""Muon on shards: each matrix goes to one owner by all-to-all, is orthogonalized, and comes back.

The momentum stays sharded. Matrices travel in bf16, to which torch's Muon rounds them before and
after its iteration, so the result is that of one process bit for bit.
"""

import heapq
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adam import adam

from zerograph import _torch
from zerograph.capture.lookup import RetiredParameter, current
from zerograph.config import recipes
from zerograph.optim.adam import MOMENTS, settings_of
from zerograph.optim.sharded_update import ShardedUpdate, ShardGroup, by_shard_group
from zerograph.optim.update import Closure, Member, member_slices, slice_elements
from zerograph.sharding.layout import ParamSpec
from zerograph.state import lookup

_DTYPE = torch.bfloat16
# An owner receives at most so many elements at a time, or else one larger matrix.
_ROUND_ELEMENTS = 16 << 20
# DeepSpeed gives a matrix to Adam if its name has one of these.
_NOT_HIDDEN = "embed", "lm_head"
# A parameter, and the position in its shard group of the rank that orthogonalizes it.
Owned = tuple[Member, int]


class MuonUpdate(ShardedUpdate):
    """The step of `torch.optim.Muon`."""

    takes_model_parallel = True

    def new_keys(self, member: Member) -> Collection[str]:
        return ["momentum_buffer"]

    def state_specs(self, spec: ParamSpec, keys: Collection[str]) -> dict[str, ParamSpec]:
        return {key: spec for key in keys if key != "step"}

    def communicates(self, member: Member) -> bool:
        spec = member.spec
        is_cut = spec.model_parallel and spec.model_parallel.parts(*_matrix_dims(member)) > 1
        # A shard of a stack of matrices, such as packed experts, may consist of whole ones.
        return member.is_split and bool(is_cut or spec.dim in _matrix_dims(member))

    def sent_bytes(self, members: Sequence[Member]) -> list[int]:
        owners = {m.parameter: owner for batch in assign_owners(members) for m, owner in batch}
        specs = ((member.spec, owners[member.parameter]) for member in members)
        return [(s.chunk if owner else s.numel - s.chunk) * _DTYPE.itemsize for s, owner in specs]

    def run(self, members: Sequence[Member]) -> None:
        for member in members:
            if not self.communicates(member):
                direction = self._direction(member)
                _orthogonalize(direction, member)
                _apply(member, direction)
        for ranks, split in by_shard_group(list(filter(self.communicates, members))).items():
            for batch in assign_owners(split):
                self._run_round(ranks, batch)

    def _direction(self, member: Member) -> Tensor:
        """Advance the momentum, and return this rank's shard of the matrix to orthogonalize."""
        momentum = _torch.local_tensor(self.state_of(member)["momentum_buffer"])
        gradient, beta = member.gradient, member.group["momentum"]
        momentum.lerp_(gradient, 1 - beta)
        direction = gradient.lerp(momentum, beta) if member.group["nesterov"] else momentum
        return direction.to(_DTYPE, copy=True, memory_format=torch.contiguous_format)

    def _run_round(self, ranks: ShardGroup, batch: Sequence[Owned]) -> None:
        shards = [(owner, self._direction(member)) for member, owner in batch]
        wholes: list[tuple[Member, Tensor]] = []
        parts: list[tuple[int, Tensor]] = []
        for member, owner in batch:
            if owner == ranks.position:
                whole = member.master.new_empty(member.spec.shape, dtype=_DTYPE)
                wholes.append((member, whole))
                parts += enumerate(whole.split(member.spec.rows, member.spec.dim))
        ranks.all_to_all("Muon's matrices", _DTYPE, shards, parts)
        for member, whole in wholes:
            _orthogonalize(whole, member)
        ranks.all_to_all("Muon's updates", _DTYPE, parts, shards)
        for (member, _), (_, shard) in zip(batch, shards, strict=True):
            _apply(member, shard)


class MuonWithAdam(Optimizer):
    """The optimizer of a config's `"type": "Muon"`: Muon for hidden matrices, Adam for the rest.

    It splits each group in two, as DeepSpeed does. A group's `use_muon` says which half it is, its
    own settings win over the config's, and frozen parameters are left out. `names` has the
    parameters' names by their `id`, unless their model is compiled already.
    """

    def __init__(self, settings: recipes.Muon, names: Mapping[int, str] | None = None) -> None:
        muon, others = settings.of_muon(), settings.of_adam()
        # torch checks the values, and adds its defaults.
        stand_in = [torch.zeros(1, 1, device="cpu")]
        self._halves = {
            "muon": torch.optim.Muon(stand_in, **muon).defaults,
            "adam": {key: torch.optim.Adam(stand_in, **others).defaults[key] for key in others},
        }
        self._names = names or {}
        params = list(settings.params)
        groups = [group for group in params if isinstance(group, dict)]
        if loose := [parameter for parameter in params if not isinstance(parameter, dict)]:
            groups.append({"params": loose})
        if len(groups) > 1:
            groups = [{"name": f"group{number}", **group} for number, group in enumerate(groups)]
        super().__init__(groups, {})
        if not self.param_groups:
            raise ValueError("no parameter requires a gradient")

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add the group's matrices for Muon, and then its other parameters for Adam."""
        given = param_group["params"]
        given = [given] if isinstance(given, Tensor) else given
        params = [current(p) if isinstance(p, RetiredParameter) else p for p in given]
        for half, defaults in self._halves.items():
            use_muon = half == "muon"
            members = [p for p in params if p.requires_grad and self._suits_muon(p) == use_muon]
            # A group's `eps` is Adam's.
            keys = param_group.keys() & defaults.keys() - ({"eps"} if use_muon else set())
            name = "-".join(filter(None, (param_group.get("name"), half, "params")))
            if members:
                own = {key: param_group[key] for key in keys}
                super().add_param_group(
                    {"params": members, **defaults, **own, "use_muon": use_muon, "name": name}
                )

    def step(self, closure: Closure = None) -> Any:
        return MuonWithAdamUpdate(self).run_after(closure)

    def _suits_muon(self, parameter: Tensor) -> bool:
        sharded = lookup(parameter)
        name = self._names.get(id(parameter)) if sharded is None else sharded.spec.name
        if name is None:
            return parameter.dim() >= 2 and bool(getattr(parameter, "use_muon", True))
        return parameter.dim() >= 2 and not any(word in name.lower() for word in _NOT_HIDDEN)


class MuonWithAdamUpdate(MuonUpdate):
    """The step of `MuonWithAdam`."""

    def new_keys(self, member: Member) -> Collection[str]:
        return super().new_keys(member) if member.group["use_muon"] else MOMENTS

    def communicates(self, member: Member) -> bool:
        return member.group["use_muon"] and super().communicates(member)

    def run(self, members: Sequence[Member]) -> None:
        super().run([member for member in members if member.group["use_muon"]])
        for group in self.optimizer.param_groups:
            if not group["use_muon"]:
                for own in member_slices([member for member in members if member.group is group]):
                    self._step_adam(group, own)

    def _step_adam(self, group: dict[str, Any], members: Sequence[Member]) -> None:
        states = [self.state_of(member, step=torch.zeros((), device="cpu")) for member in members]
        means, variances = ([_torch.local_tensor(s[key]) for s in states] for key in MOMENTS)
        masters, gradients = [m.master for m in members], [m.gradient for m in members]
        steps = [state["step"] for state in states]
        adam(masters, gradients, means, variances, [], steps, **settings_of(group).for_torch())


def assign_owners(members: Sequence[Member]) -> list[list[Owned]]:
    """Give each matrix of one shard group an owner, and divide them into rounds.

    The costliest matrix goes first, each to the rank that has the least work so far. So two ranks'
    work differs by at most one matrix, and a round has matrices of similar cost.
    """
    size = members[0].spec.sharding.shard_group.size
    loads = [(0, position) for position in range(size)]
    rounds: list[list[Owned]] = [[]]
    held = [0] * size
    most = min(_ROUND_ELEMENTS, slice_elements(member.parameter for member in members))
    for member in sorted(members, key=lambda member: -_flops(member.spec.full_shape)):
        load, owner = loads[0]
        heapq.heapreplace(loads, (load + _flops(member.spec.full_shape), owner))
        if held[owner] and held[owner] + member.spec.model_numel > most:
            rounds.append([])
            held = [0] * size
        held[owner] += member.spec.model_numel
        rounds[-1].append((member, owner))
    return rounds


def _as_matrices(shape: Sequence[int]) -> tuple[int, int, int]:
    """Count a tensor's matrices, rows and columns. As in DeepSpeed, a 4-D filter is one matrix."""
    if len(shape) == 4:
        return 1, shape[0], math.prod(shape[1:])
    return math.prod(shape[:-2]), shape[-2], shape[-1]


def _flops(shape: Sequence[int]) -> int:
    """Count the multiplications in one Newton-Schulz iteration."""
    count, *sides = _as_matrices(shape)
    short, long = sorted(sides)
    return count * short * short * (2 * long + short)


def _orthogonalize(tensor: Tensor, member: Member) -> None:
    """Overwrite whole matrices, or a tensor-parallel rank's part of them, with their updates."""
    split, whole = member.spec.model_parallel, tensor
    # All ranks of the mesh have the same position in their shard groups, so all are its owners.
    if split is not None and split.parts(*_matrix_dims(member)) > 1:
        whole = split.whole(tensor).contiguous()
    if whole.numel():
        for matrix in whole.view(_as_matrices(whole.shape)):
            matrix.copy_(_torch.newton_schulz(matrix, member.group))
    if split is not None and whole is not tensor:
        tensor.copy_(split.part_of(whole))


def _matrix_dims(member: Member) -> range:
    dims = len(member.spec.shape)
    return range(0 if dims == 4 else dims - 2, dims)


def _apply(member: Member, direction: Tensor) -> None:
    master, group = member.master, member.group
    if master.numel():
        rate, (_, rows, columns) = float(group["lr"]), _as_matrices(member.spec.full_shape)
        master.mul_(1 - rate * group["weight_decay"])
        master.add_(direction, alpha=-rate * _torch.muon_rate_factor(group, rows, columns))
