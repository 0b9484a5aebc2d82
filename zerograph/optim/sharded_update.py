"""`ShardedUpdate`, the base of the updates for optimizers that are not elementwise.

[Note: optimizers that are not elementwise]
Muon needs whole matrices, Adafactor whole rows and columns, and an 8-bit optimizer whole blocks.
A `ShardedUpdate` does the arithmetic of such a step on this rank's shards, with the collectives
that this takes. It runs in the place of the optimizer's own loop, in a plain step and under
`zerograph.Optimizer`.

Each state tensor has the shape that it has in one process, and is sharded by a `ParamSpec` of its
own. So a checkpoint does not depend on the world size.
"""

import functools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from zerograph import _torch
from zerograph.comm.communicator import Communicator
from zerograph.comm.sharder import require_own_shard
from zerograph.errors import CheckpointError, UnsupportedError
from zerograph.optim.update import Closure, Member, Update, parameters_of, twin_of
from zerograph.sharded_param import ShardedParam
from zerograph.sharding.footprint import OptimizerFootprint
from zerograph.sharding.layout import ON_DEVICE, ParamSpec
from zerograph.sharding.mesh import MeshDim
from zerograph.state import lookup
from zerograph.tensors.sharded_tensor import ShardedTensor

Pieces = Sequence[tuple[int, Tensor]]  # tensors, each with the peer that gets it or sends it


class ShardGroup(NamedTuple):
    """The ranks over which some parameters are split. A peer is a position among them."""

    communicator: Communicator
    mesh_dim: MeshDim

    @property
    def position(self) -> int:
        return self.mesh_dim.position(self.communicator.rank)

    def all_to_all(self, what: str, dtype: torch.dtype, sends: Pieces, receives: Pieces) -> None:
        """Send each tensor to its peer. That fills the tensors it expects of this rank in order."""
        own = self.position
        kept = ([t for peer, t in side if peer == own and t.numel()] for side in (receives, sends))
        _torch.copy_many(list(zip(*kept, strict=True)))
        (outgoing, sent), (incoming, received) = map(self._by_peer, (sends, receives))
        flat = torch.empty(sum(sent), dtype=dtype, device=self.communicator.device)
        _torch.copy_many(list(zip(_views(flat, outgoing), outgoing, strict=True)))
        flat = self.communicator.exchange(self.mesh_dim, flat, sent, received, what)
        _torch.copy_many(list(zip(incoming, _views(flat, incoming), strict=True)))

    def add_up(self, what: str, tensors: Sequence[Tensor]) -> None:
        """Replace small tensors with their sums over the ranks, in one all-reduce."""
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
        self.communicator.add_up(what, flat, self.mesh_dim)
        _torch.copy_many(list(zip(tensors, _views(flat, tensors), strict=True)))

    def _by_peer(self, pairs: Pieces) -> tuple[list[Tensor], list[int]]:
        """Order the tensors of other ranks by peer, and count each peer's elements."""
        own, tensors, counts = self.position, [], [0] * self.mesh_dim.size
        for peer, tensor in sorted(pairs, key=lambda pair: pair[0]):
            if peer != own and tensor.numel():
                tensors.append(tensor)
                counts[peer] += tensor.numel()
        return tensors, counts


class ShardedUpdate(Update, ABC):
    """Subclasses have a collective `run`. See [Note: optimizers that are not elementwise]."""

    takes_model_parallel = can_be_offloaded = False
    may_communicate = True

    @abstractmethod
    def new_keys(self, member: Member) -> Collection[str]:
        """Name the tensors that the first step creates for a parameter, apart from counters."""

    def communicates(self, member: Member) -> bool:
        """Whether the update of this parameter takes a collective."""
        return member.is_split

    def sent_bytes(self, members: Sequence[Member]) -> list[int]:
        """Count what the first rank of a shard group sends by all-to-all, for each parameter."""
        return [0] * len(members)

    def problem(self) -> str | None:
        return None

    def runs_in_slices(self) -> bool:
        # On whole parameters, the optimizer's own loop runs.
        return any(isinstance(p, DTensor) and lookup(p) for p in parameters_of(self.optimizer))

    def redirect(self, closure: Closure, is_compiled: bool) -> tuple[Optimizer, Closure]:
        """Give the optimizer's own loop no parameter, and run the update as its closure.

        So the user's step hooks still run before and after it.
        """
        if not self.runs_in_slices():
            return super().redirect(closure, is_compiled)
        # A member that cannot be stepped must raise before the gradients are clipped.
        self.members_with_gradients()
        return twin_of(self.optimizer, param_groups=[]), functools.partial(self.run_after, closure)

    def members_with_gradients(self) -> list[Member]:
        """List the members that this step updates, or raise if it cannot update one."""
        members, name = super().members_with_gradients(), type(self.optimizer).__name__
        for member in members:
            if member.sharded is None and isinstance(member.parameter, DTensor):
                raise UnsupportedError(
                    f"In {name}, {member.spec.name} is a DTensor of no compiled model. Give it an "
                    "optimizer of its own."
                )
            if _torch.in_backward() and self.communicates(member):
                raise UnsupportedError(
                    f"{name} needs the other ranks to update '{member.spec.name}', so it cannot "
                    "step inside a backward. Step after it."
                )
        return members

    def run_after(self, closure: Closure) -> Any:
        """Call the script's closure, and then update all parameters that have gradients."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            self.run(self.members_with_gradients())
        return loss

    def add_to(
        self, footprint: OptimizerFootprint, members: Mapping[int, Member]
    ) -> OptimizerFootprint:
        trained = {index: m for index, m in sorted(members.items()) if m.parameter.requires_grad}
        tensors = {
            index: tuple(self.state_specs(member.spec, self.new_keys(member)).values())
            for index, member in trained.items()
            if member.spec.placement == ON_DEVICE
        }
        sent = dict(footprint.sent)
        sending = {index: member for index, member in trained.items() if self.communicates(member)}
        for mesh_dim in {member.spec.sharding.shard_group for member in sending.values()}:
            alike = {i: m for i, m in sending.items() if m.spec.sharding.shard_group == mesh_dim}
            counts = self.sent_bytes(list(alike.values()))
            sent |= {index: (mesh_dim, count) for index, count in zip(alike, counts, strict=True)}
        return replace(footprint, tensors={**footprint.tensors, **tensors}, sent=sent)

    def state_of(self, member: Member, **counters: Any) -> dict[str, Any]:
        """Return a parameter's state, which at the first step gets zeros and these counters."""
        state: dict[str, Any] = self.optimizer.state[member.parameter]
        if not state:
            state.update(counters)
            for key, spec in self.state_specs(member.spec, self.new_keys(member)).items():
                state[key] = zeros(member.parameter, spec)
        return state

    def adopt(self) -> None:
        super().adopt()
        if not self.problem():
            for parameter in self.optimizer.state:
                if isinstance(parameter, ShardedTensor) and (sharded := lookup(parameter)):
                    self._shard_state(parameter, sharded)

    def _shard_moments(self, parameter: Tensor) -> None:
        """Leave the state to `_shard_state`, which knows the layout of each tensor."""

    def _shard_state(self, parameter: DTensor, sharded: ShardedParam) -> None:
        """Shard a state that is from before `compile` or from a plain process's state dict."""
        state = self.optimizer.state[parameter]
        state.update(self.plain_state(state))
        for key, spec in self.state_specs(sharded.spec, state.keys()).items():
            value = state[key]
            if tuple(value.shape) != spec.full_shape:
                raise CheckpointError(
                    f"The optimizer's '{key}' of '{spec.name}' has the shape {tuple(value.shape)}, "
                    f"and not {spec.full_shape}. Load the state into what it was saved from."
                )
            if not isinstance(value, DTensor):
                own = spec.shard_of(value, sharded.zero_state.rank)
                if spec.sharded or own.dtype != spec.master_dtype or own.device != parameter.device:
                    state[key] = zeros(parameter, spec)
                    _torch.local_tensor(state[key]).copy_(own)
            else:
                require_own_shard(spec.name, value, parameter)
                # torch's `load_state_dict` casts all state to the parameter's dtype.
                if (local := _torch.local_tensor(value)).dtype != spec.master_dtype:
                    state[key] = _torch.dtensor_like(value, local.to(spec.master_dtype))


def by_shard_group(members: Sequence[Member]) -> dict[ShardGroup, list[Member]]:
    """Sort split parameters by the ranks with which their collectives run."""
    groups = defaultdict(list)
    for member in members:
        assert member.sharded is not None
        communicator = member.sharded.zero_state.communicator
        groups[ShardGroup(communicator, member.spec.sharding.shard_group)].append(member)
    return groups


def state_spec(
    spec: ParamSpec, dtype: torch.dtype, shape: Sequence[int], dim: int | None
) -> ParamSpec:
    """Describe a tensor of a parameter's state, which is sharded on `dim` or else whole."""
    sharded = spec.sharded and dim is not None
    dim = dim if sharded and dim is not None else 0
    return replace(spec, shape=tuple(shape), master_dtype=dtype, sharded=sharded, dim=dim)


def zeros(parameter: Tensor, spec: ParamSpec) -> Tensor:
    """Create a tensor of the parameter's state. It is a `DTensor` if it is sharded."""
    shape, sharded = list(spec.shape), lookup(parameter)
    if sharded is None or not spec.sharded:
        return torch.zeros(shape, dtype=spec.master_dtype, device=parameter.device)
    shape[spec.dim] = spec.extent(sharded.zero_state.rank)[1]
    local = torch.zeros(shape, dtype=spec.master_dtype, device=parameter.device)
    is_alike = (spec.shape, spec.dim) == (sharded.spec.shape, sharded.spec.dim)
    if is_alike and isinstance(parameter, DTensor):
        return _torch.dtensor_like(parameter, local)
    return sharded.zero_state.sharder.wrap(local, spec)


def _views(flat: Tensor, tensors: Sequence[Tensor]) -> Iterator[Tensor]:
    pieces = flat.split([tensor.numel() for tensor in tensors])
    return (piece.view(tensor.shape) for piece, tensor in zip(pieces, tensors, strict=True))
