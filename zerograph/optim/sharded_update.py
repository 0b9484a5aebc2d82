"""`ShardedUpdate`, the base of the updates for optimizers that are not elementwise.

[Note: optimizers that are not elementwise]
Muon needs whole matrices, Adafactor whole rows and columns, and an 8-bit optimizer whole blocks.
The user's optimizer keeps its groups, its state and its hooks, and a `ShardedUpdate` does the
arithmetic of its step on this rank's shards, with the collectives that this takes. `step_hooks`
puts it in the place of the optimizer's own loop, in a plain step and under `zerograph.Optimizer`.

Each state tensor has the shape that it has in one process, and is sharded by a `ParamSpec` of its
own. So a checkpoint does not depend on the world size.
"""

import inspect
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from zerograph import _torch
from zerograph.comm.communicator import Communicator
from zerograph.comm.sharder import require_own_shard
from zerograph.errors import CheckpointError
from zerograph.sharding.layout import ParamSpec
from zerograph.sharding.mesh import MeshDim
from zerograph.state import ShardedParam, lookup


class Member(NamedTuple):
    """A parameter of an optimizer.

    Attributes:
        place: The number of its group, and its position there.
        sharded: Its `ShardedParam`, if it belongs to a compiled model.
    """

    parameter: Tensor
    group: dict[str, Any]
    place: tuple[int, int]
    spec: ParamSpec
    sharded: ShardedParam | None

    @property
    def master(self) -> Tensor:
        """This rank's shard of the parameter."""
        return _torch.local_tensor(self.parameter)

    @property
    def gradient(self) -> Tensor:
        """This rank's shard of the gradient."""
        assert self.parameter.grad is not None
        return _torch.local_tensor(self.parameter.grad)

    @property
    def is_split(self) -> bool:
        """Whether other ranks hold some of the elements."""
        return self.spec.travels and self.spec.sharding.shard_group.size > 1


class ShardGroup(NamedTuple):
    """The ranks over which some parameters are split. A peer is a position among them."""

    communicator: Communicator
    mesh_dim: MeshDim

    @property
    def position(self) -> int:
        return self.mesh_dim.position(self.communicator.rank)

    def all_to_all(
        self,
        what: str,
        dtype: torch.dtype,
        sends: Sequence[tuple[int, Tensor]],
        receives: Sequence[tuple[int, Tensor]],
    ) -> None:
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

    def _by_peer(self, pairs: Sequence[tuple[int, Tensor]]) -> tuple[list[Tensor], list[int]]:
        """Order the tensors of other ranks by peer, and count each peer's elements."""
        own, tensors, counts = self.position, [], [0] * self.mesh_dim.size
        for peer, tensor in sorted(pairs, key=lambda pair: pair[0]):
            if peer != own and tensor.numel():
                tensors.append(tensor)
                counts[peer] += tensor.numel()
        return tensors, counts


class ShardedUpdate(ABC):
    """The step of one optimizer on shards. See [Note: optimizers that are not elementwise]."""

    # Whether it can update parameters that tensor or expert parallelism has split.
    takes_model_parallel: ClassVar[bool] = False

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer: Any = optimizer

    @classmethod
    @abstractmethod
    def replaces(cls, kind: type) -> bool:
        """Whether this does all that the step of that class of optimizer does."""

    @abstractmethod
    def step(self, members: Sequence[Member]) -> None:
        """Update these parameters, which all have gradients. All ranks call this together."""

    @abstractmethod
    def new_keys(self, member: Member) -> Collection[str]:
        """Name the tensors that the first step creates for a parameter, apart from counters."""

    @abstractmethod
    def state_specs(self, spec: ParamSpec, keys: Collection[str]) -> dict[str, ParamSpec]:
        """Give the shape, dtype and sharding of the tensors in a state that has these keys."""

    def communicates(self, member: Member) -> bool:
        """Whether the update of this parameter takes a collective."""
        return member.is_split

    def sent_bytes(self, members: Sequence[Member]) -> list[int]:
        """Count what the first rank of a shard group sends by all-to-all, for each parameter."""
        return [0] * len(members)

    def problem(self) -> str | None:
        """Return why this optimizer's settings do not work on shards, if they do not."""
        return None

    def can_be_offloaded(self) -> bool:
        """Whether the optimizer can step any run of a shard's elements by itself."""
        return False

    def move_settings(self, old: Tensor, new: Tensor) -> None:  # noqa: B027
        """Give a shard the settings that the library keeps for the parameter that it replaces."""

    def plain_state(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Return a parameter's state with no tensor of the optimizer's own classes."""
        return dict(state)

    def own_state(self, state: Mapping[str, Any], parameter: Tensor) -> dict[str, Any]:
        """Undo `plain_state`, for the optimizer's own step on a whole parameter."""
        return dict(state)

    def state_of(self, member: Member, **counters: Any) -> dict[str, Any]:
        """Return a parameter's state, which at the first step gets zeros and these counters."""
        state: dict[str, Any] = self.optimizer.state[member.parameter]
        if not state:
            state.update(counters)
            for key, spec in self.state_specs(member.spec, self.new_keys(member)).items():
                state[key] = zeros(member.parameter, spec)
        return state

    def shard_state(self, parameter: Tensor) -> None:
        """Shard a state that is from before `compile` or from a plain process's state dict."""
        state, sharded = self.optimizer.state[parameter], lookup(parameter)
        if sharded is None:
            return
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
            elif isinstance(parameter, DTensor):
                require_own_shard(spec.name, value, parameter)
                # torch's `load_state_dict` casts all state to the parameter's dtype.
                if (local := _torch.local_tensor(value)).dtype != spec.master_dtype:
                    state[key] = _torch.dtensor_like(value, local.to(spec.master_dtype))


def members_of(optimizer: Optimizer) -> list[Member]:
    """List the parameters in their models' order, which is the same on all ranks."""
    members = []
    for number, group in enumerate(optimizer.param_groups):
        for position, parameter in enumerate(group["params"]):
            if (sharded := lookup(parameter)) is None:
                name = f"parameter {position} of group {number}"
                spec = replace(ParamSpec.standalone(name, parameter, 1, 0), sharded=False)
            else:
                spec = sharded.spec
            members.append(Member(parameter, group, (number, position), spec, sharded))
    return sorted(members, key=_model_order)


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


def inherits(kind: type, package: str, name: str, *methods: str) -> bool:
    """Whether `kind` has these methods of a library's class unchanged. Nothing is imported."""
    return any(
        (base.__module__.partition(".")[0], base.__name__) == (package, name)
        and all(
            inspect.unwrap(getattr(kind, method)) is inspect.unwrap(getattr(base, method))
            for method in methods
        )
        for base in kind.__mro__
    )


def twin_of(optimizer: Optimizer, **attributes: Any) -> Any:
    """Return a shallow copy of the optimizer with other attributes, such as groups and state."""
    twin: Any = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), **attributes)
    # A scheduler puts a `step` on the instance, which calls the original.
    vars(twin).pop("step", None)
    return twin


def _model_order(member: Member) -> tuple[int, int]:
    if member.sharded is None:
        return -1, 0
    return member.sharded.zero_state.communicator.model, member.sharded.index


def _views(flat: Tensor, tensors: Sequence[Tensor]) -> Iterator[Tensor]:
    pieces = flat.split([tensor.numel() for tensor in tensors])
    return (piece.view(tensor.shape) for piece, tensor in zip(pieces, tensors, strict=True))
