"""Splits whole parameters into shards, and puts them together again."""

from collections.abc import Iterable
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from zerograph import _torch
from zerograph.comm.communicator import Communicator
from zerograph.comm.transports import FlatBuffer
from zerograph.config import Config
from zerograph.errors import CheckpointError, ConfigError
from zerograph.offload import files
from zerograph.sharding.layout import ParamSpec, choose_shard_dim
from zerograph.sharding.mesh import MeshDim


class Sharder:
    """Converts between one model's whole tensors and their shards."""

    def __init__(
        self, communicator: Communicator, config: Config, all_ranks: Communicator | None = None
    ) -> None:
        self.communicator = communicator  # of the data-parallel group
        self.all_ranks = all_ranks or communicator  # with the tensor- and expert-parallel ranks
        self.config = config
        self._meshes: dict[tuple[MeshDim, DeviceMesh], DeviceMesh] = {}

    def join_meshes(self, specs: Iterable[ParamSpec]) -> None:
        """Make the meshes of masters that have a second mesh dimension. This is collective."""
        communicator = self.communicator
        for spec in specs:
            if spec.model_parallel is None:
                continue
            mesh_dim, other = key = spec.sharding.shard_group, spec.model_parallel.mesh
            if key not in self._meshes:
                own = other.mesh.tolist(), list(other.get_coordinate() or ())
                found = communicator.coordinator.all_gather_object(own)
                members = [found[rank] for rank in mesh_dim.members(communicator.rank)]
                if any(place != own[1] for _, place in members):
                    raise ConfigError(
                        f"The ranks of 'process_group' hold different parts of '{spec.name}'. Take "
                        "the group from the same DeviceMesh as the parameter's plan."
                    )
                ranks = torch.tensor([row for row, _ in members], device="cpu")
                self._meshes[key] = communicator.mesh_with(mesh_dim, other, ranks)

    def shard(self, parameter: nn.Parameter, spec: ParamSpec, narrow: bool = True) -> nn.Parameter:
        """Shard rank 0's values. At stage 0, or after `Init`, the parameter changes in place.

        With `narrow`, a frozen parameter is stored in the compute dtype.
        """
        is_narrow = not parameter.requires_grad and (narrow or parameter.dtype == spec.dtype)
        dtype = spec.dtype if is_narrow else spec.master_dtype
        gradient, parameter.grad = parameter.grad, None
        sharded = parameter
        if self.config.stage == 0:
            parameter.data = self.from_first(spec.name, parameter, dtype)
        elif not isinstance(parameter, DTensor):
            data = self.distribute(self.from_first(spec.name, parameter, dtype), spec)
            sharded = nn.Parameter(data, parameter.requires_grad)
        elif self._lies_right(parameter, spec):
            local = _torch.local_tensor(parameter).to(self.communicator.device, dtype)
            _torch.replace_data(parameter, self.wrap(local.contiguous(), spec))
        else:
            data = self.distribute(self._first(parameter, spec, dtype), spec)
            _torch.replace_data(parameter, data)
        if spec.grad_dtype != spec.master_dtype:
            sharded.grad_dtype = dtype = spec.grad_dtype
        if gradient is not None:
            whole = _plain(gradient).detach().to(sharded.device, dtype)
            sharded.grad = self.distribute(whole, spec) if self.config.stage else whole
        return sharded

    def from_first(
        self, name: str, tensor: Tensor, dtype: torch.dtype | None = None, is_buffer: bool = False
    ) -> Tensor:
        """Broadcast rank 0's whole tensor, and return a copy on this rank's device.

        A buffer may differ between tensor-parallel ranks, as the slopes of their heads do.
        """
        whole = self._copy(_plain(tensor.detach()), dtype)
        (self.communicator if is_buffer else self.all_ranks).broadcast(f"'{name}'", whole)
        return whole

    def distribute(self, whole: Tensor, spec: ParamSpec) -> DTensor:
        """Return a `DTensor` with a copy of this rank's shard."""
        own = spec.shard_of(whole, self.communicator.rank)
        return self.wrap(own.clone(memory_format=torch.contiguous_format), spec)

    def standalone_spec(self, name: str, tensor: Tensor) -> ParamSpec:
        """How a tensor outside any model is sharded, or would be by `compile`."""
        ranks = self.communicator.size
        dim = choose_shard_dim(tensor.shape, ranks, self.config.persistence_threshold)
        return as_sharded(ParamSpec.standalone(name, tensor, ranks, dim), tensor)

    def wrap(self, local: Tensor, spec: ParamSpec) -> DTensor:
        mesh, like = self._mesh_of(spec), torch.empty(spec.full_shape, device="meta")
        device = self.communicator.device
        on_device = local if local.device == device else _torch.stand_in(local, device)
        placements, strides = _placements(spec), like.stride()
        result = DTensor.from_local(on_device, mesh, placements, shape=like.shape, stride=strides)
        _torch.replace_local(result, local)
        return result

    def rows(self, whole: Tensor, spec: ParamSpec) -> Tensor:
        """Copy this rank's shard, to the host if the config may keep masters off the device."""
        offloads = self.config.offload_optimizer or self.config.offload_param
        own = spec.shard_of(whole, self.communicator.rank)
        device = "cpu" if offloads else own.device
        return own.to(device, copy=True, memory_format=torch.contiguous_format)

    def widen(self, parameter: nn.Parameter, spec: ParamSpec) -> None:
        """Give an fp32 master to a parameter that was frozen in 16 bits."""
        if parameter.dtype != spec.master_dtype:
            local = files.resident(_torch.local_tensor(parameter))
            data = local.to(self.communicator.device, spec.master_dtype)
            sharded = isinstance(parameter, DTensor)
            _torch.replace_data(parameter, self.wrap(data, spec) if sharded else data)

    def whole(self, parameter: Tensor, spec: ParamSpec, dtype: torch.dtype | None = None) -> Tensor:
        """All-gather a copy of the master, or of a tensor that is sharded like it."""
        part = self.unsharded(parameter, spec, dtype)
        return part if spec.model_parallel is None else spec.model_parallel.whole(part)

    def unsharded(
        self, parameter: Tensor, spec: ParamSpec, dtype: torch.dtype | None = None
    ) -> Tensor:
        """`whole`, over the data-parallel group alone. A tensor-parallel rank gets its part."""
        local = files.resident(_torch.local_tensor(parameter))
        if not spec.travels:
            return local.reshape(spec.shape).to(self.communicator.device, dtype, copy=True)
        spec = as_sharded(spec, parameter)
        padded = self.join(local, spec.chunk, spec.sharding.shard_group, spec.name, dtype)
        if not spec.is_strided:
            return padded[: spec.numel].view(spec.shape)
        whole = padded.new_empty(spec.shape)
        _torch.copy_many(spec.matching_views(whole, padded))
        return whole

    def join(
        self,
        local: Tensor,
        chunk: int,
        mesh_dim: MeshDim,
        name: str,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """All-gather a tensor along a mesh dimension, with each rank's part padded to `chunk`."""
        communicator = self.communicator
        padded = local.new_empty(chunk * mesh_dim.size, dtype=dtype, device=communicator.device)
        flat = FlatBuffer(padded, chunk, tag=0)
        piece = flat.piece(mesh_dim.position(communicator.rank))
        own = piece[: local.numel()], local.reshape(-1)
        if local.numel() < chunk:
            piece[local.numel() :].zero_()
        communicator.wait(communicator.all_gather(f"'{name}'", [flat], [own], mesh_dim))
        return flat.data

    def _first(self, parameter: DTensor, spec: ParamSpec, dtype: torch.dtype) -> Tensor:
        """Like `from_first`, but a parameter that only its plan has split is never made whole."""
        split = spec.model_parallel
        if split is None or parameter.device_mesh != split.mesh:
            return self.from_first(spec.name, parameter, dtype)
        part = self._copy(_torch.local_tensor(parameter).detach(), dtype)
        self.communicator.broadcast(f"'{spec.name}'", part, 0, spec.sharding.data_parallel_group)
        return part

    def _copy(self, tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
        device = self.communicator.device
        return tensor.to(device, dtype, copy=True, memory_format=torch.contiguous_format)

    def _mesh_of(self, spec: ParamSpec) -> DeviceMesh:
        if spec.model_parallel is None:
            return self.communicator.mesh(spec.sharding.shard_group)
        return self._meshes[spec.sharding.shard_group, spec.model_parallel.mesh]

    def _lies_right(self, parameter: DTensor, spec: ParamSpec) -> bool:
        """Whether all ranks can keep their parts as they are."""
        return (
            spec.sharding.replicate_group.size == 1
            and not spec.is_own_expert
            and parameter.device_mesh.mesh.tolist() == self._mesh_of(spec).mesh.tolist()
            and list(parameter.placements) == _placements(spec)
        )


def as_sharded(spec: ParamSpec, tensor: Tensor) -> ParamSpec:
    """Return the spec, changed to the dimension on which this tensor is sharded if it is."""
    placement = tensor.placements[0] if isinstance(tensor, DTensor) else None
    if isinstance(placement, Shard) and placement.dim != spec.dim and not spec.model_parallel:
        return replace(spec, dim=placement.dim)
    return spec


def merge_edit(shard: Tensor, rows: Tensor) -> None:
    """Write edited rows into a master's shard, which keeps its finer values elsewhere."""
    rows = rows.to(shard.device)
    shard.copy_(torch.where(rows == shard.to(rows.dtype), shard, rows.to(shard.dtype)))


def require_own_shard(name: str, tensor: DTensor, parameter: DTensor) -> None:
    """Raise for a shard that another rank has saved."""
    saved, own = tensor.device_mesh.get_coordinate(), parameter.device_mesh.get_coordinate()
    if saved and own and list(saved) != list(own) and not tensor.placements[0].is_replicate():
        theirs, ours = (".".join(map(str, coordinate)) for coordinate in (saved, own))
        raise CheckpointError(
            f"The tensor for '{name}' is shard {theirs}, which another rank saved, and this "
            f"rank holds shard {ours}. Let each rank load its own file, or save with "
            "zerograph.save or zerograph.full_state_dict, which cover all shards."
        )


def _placements(spec: ParamSpec) -> list[Placement]:
    split = spec.model_parallel
    if not spec.sharded:
        return [Replicate(), *(split.placements if split else ())]
    if split is None:
        return [Shard(spec.dim)]
    return [_torch.shard_placement(spec.dim, split.parts(spec.dim)), *split.placements]


def _plain(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, DTensor):
        return tensor
    # `Init` may have left the rows on the host.
    return cast(DTensor, tensor.to(tensor.device_mesh.device_type)).full_tensor()
