"""Splits whole parameters into shards, and puts them together again."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from zerograph import _torch
from zerograph.comm.communicator import Communicator
from zerograph.comm.transports import Parcel
from zerograph.config import Config
from zerograph.offload import files
from zerograph.sharding.layout import Slot, choose_shard_dim
from zerograph.sharding.mesh import Span


class Sharder:
    """Makes and reads one model's shards."""

    def __init__(self, communicator: Communicator, config: Config) -> None:
        self.communicator = communicator
        self._config = config

    def shard(self, parameter: nn.Parameter, slot: Slot) -> nn.Parameter:
        """This rank's share of rank 0's values. At stage 0, or after `Init`, in place."""
        dtype = self._master_dtype(parameter, slot)
        gradient, parameter.grad = parameter.grad, None
        sharded = parameter
        if self._config.stage == 0:
            parameter.data = self.from_first(slot.name, parameter, dtype)
        elif not isinstance(parameter, DTensor):
            data = self.distribute(self.from_first(slot.name, parameter, dtype), slot)
            sharded = nn.Parameter(data, parameter.requires_grad)
        elif self._lies_right(parameter, slot):
            local = _torch.local_tensor(parameter).to(self.communicator.device, dtype)
            _torch.replace_data(parameter, self.wrap(local.contiguous(), slot))
        else:
            data = self.distribute(self.from_first(slot.name, parameter, dtype), slot)
            _torch.replace_data(parameter, data)
        if slot.grad_dtype != slot.master_dtype:
            sharded.grad_dtype = dtype = slot.grad_dtype
        if gradient is not None:
            sharded.grad = self.shard_like(sharded, _plain(gradient).to(dtype))
        return sharded

    def from_first(self, name: str, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """A copy of rank 0's whole tensor, on this rank's device."""
        whole = _plain(tensor.detach()).to(
            self.communicator.device, dtype, copy=True, memory_format=torch.contiguous_format
        )
        self.communicator.broadcast(f"'{name}'", whole)
        return whole

    def distribute(self, whole: Tensor, slot: Slot) -> DTensor:
        """A copy of this rank's shard."""
        own = slot.shard_of(whole, self.communicator.rank)
        return self.wrap(own.clone(memory_format=torch.contiguous_format), slot)

    def slot_alone(self, name: str, tensor: Tensor) -> Slot:
        """How a tensor outside any model is sharded, or would be by `compile`."""
        ranks = self.communicator.size
        dim = choose_shard_dim(tensor.shape, ranks, self._config.persistence_threshold)
        return as_sharded(Slot.alone(name, tensor, ranks, dim), tensor)

    def wrap(self, local: Tensor, slot: Slot) -> DTensor:
        """The DTensor that this is the rank's part of."""
        mesh = self.communicator.mesh(slot.spread.shards)
        like = torch.empty(slot.shape, device="meta")
        device = self.communicator.device
        on_device = local if local.device == device else _torch.stand_in(local, device)
        result = DTensor.from_local(
            on_device, mesh, _placements(slot), shape=like.shape, stride=like.stride()
        )
        _torch.replace_local(result, local)
        return result

    def rows(self, whole: Tensor, slot: Slot) -> Tensor:
        """A copy of this rank's, on the host if the config may keep masters off the device."""
        offloads = self._config.offload_optimizer or self._config.offload_param
        own = slot.shard_of(whole, self.communicator.rank)
        device = "cpu" if offloads else own.device
        return own.to(device, copy=True, memory_format=torch.contiguous_format)

    @staticmethod
    def shard_like(parameter: Tensor, whole: Tensor) -> Tensor:
        """This rank's shard of a tensor of the parameter's shape, without communication."""
        if not isinstance(parameter, DTensor):
            return whole.to(parameter.device)
        mesh, placements = parameter.device_mesh, parameter.placements
        if whole.dim():
            slot = as_sharded(Slot.alone("", whole, mesh.size(), dim=0), parameter)
            whole = slot.shard_of(whole, mesh.get_local_rank())
        local = whole.detach().to(parameter.device, copy=True).contiguous()
        return DTensor.from_local(
            local, mesh, placements, shape=parameter.shape, stride=parameter.stride()
        )

    def widen(self, parameter: nn.Parameter, slot: Slot) -> None:
        """Give an fp32 master to a parameter that was frozen in 16 bits and now trains."""
        dtype = self._master_dtype(parameter, slot)
        if parameter.dtype != dtype:
            data = files.resident(_torch.local_tensor(parameter)).to(
                self.communicator.device, dtype
            )
            sharded = isinstance(parameter, DTensor)
            _torch.replace_data(parameter, self.wrap(data, slot) if sharded else data)

    def whole(self, parameter: Tensor, slot: Slot, dtype: torch.dtype | None = None) -> Tensor:
        """A copy of the whole master, or of a tensor sharded like it. It is collective."""
        local = files.resident(_torch.local_tensor(parameter))
        if not slot.travels:
            return local.reshape(slot.shape).to(self.communicator.device, dtype, copy=True)
        slot = as_sharded(slot, parameter)
        padded = self.join(local, slot.chunk, slot.spread.shards, slot.name, dtype)
        if not slot.is_strided:
            return padded[: slot.numel].view(slot.shape)
        whole = padded.new_empty(slot.shape)
        _torch.copy_many(slot.matching_views(whole, padded))
        return whole

    def join(
        self, local: Tensor, chunk: int, span: Span, name: str, dtype: torch.dtype | None = None
    ) -> Tensor:
        """The span's tensors, each flattened and padded to `chunk`, one after the other."""
        communicator = self.communicator
        padded = local.new_empty(chunk * span.size, dtype=dtype, device=communicator.device)
        parcel = Parcel(padded, chunk, tag=0)
        own = parcel.piece(span.position(communicator.rank))[: local.numel()], local.reshape(-1)
        communicator.wait(communicator.all_gather(f"'{name}'", [parcel], [own], span))
        return parcel.data

    def _master_dtype(self, parameter: Tensor, slot: Slot) -> torch.dtype:
        return slot.master_dtype if parameter.requires_grad else slot.dtype

    def _lies_right(self, parameter: DTensor, slot: Slot) -> bool:
        """Whether all ranks can keep their parts as they are."""
        members = self.communicator.roll.ranks
        return (
            slot.spread.shards.size == len(members)
            and parameter.device_mesh.mesh.tolist() == list(members)
            and list(parameter.placements) == _placements(slot)
        )


def as_sharded(slot: Slot, tensor: Tensor) -> Slot:
    """The slot, with the dimension on which this tensor is sharded if it is."""
    placement = tensor.placements[0] if isinstance(tensor, DTensor) else None
    if isinstance(placement, Shard) and placement.dim != slot.dim:
        return replace(slot, dim=placement.dim)
    return slot


def _placements(slot: Slot) -> list[Placement]:
    return [Shard(slot.dim) if slot.sharded else Replicate()]


def _plain(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, DTensor):
        return tensor
    # `Init` may have left the rows on the host.
    on_mesh: Any = tensor.to(tensor.device_mesh.device_type)
    return on_mesh.full_tensor()  # type: ignore[no-any-return]
