"""Moves tensors between the device, the host and files. Each stays the same Python object."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from zerograph import _torch
from zerograph.config import Config
from zerograph.coordination.coordinator import Coordinator, raise_on_all_ranks
from zerograph.offload import files
from zerograph.offload.copy_engine import CopyEngine
from zerograph.sharding.layout import Layout, ParamSpec, Tier


def folder_of(config: Config, *, masters: bool) -> files.Folder:
    """Return the folder for the masters or for the optimizer's state. One path does for both."""
    paths = config.nvme_path, config.param_nvme_path
    path = next(filter(None, paths[::-1] if masters else paths), "")
    return files.Folder(Path(path).expanduser(), config.direct_io)


def _is_at(tensor: Tensor, tier: Tier) -> bool:
    """Whether the tensor is at least as far from the device as this tier."""
    local = _torch.local_tensor(tensor)
    if tier == "device" or not local.numel():
        return True
    return files.is_in_file(local) if tier == "nvme" else local.is_cpu


def allocate(
    kinds: Sequence[tuple[Sequence[int], torch.dtype]], tier: Tier, folder: files.Folder
) -> list[Tensor]:
    """Allocate zeros of these shapes and dtypes, on the host or in one file."""
    if tier == "nvme":
        return folder.reserve(kinds)
    return [torch.zeros(tuple(shape), dtype=dtype, device="cpu") for shape, dtype in kinds]


def move_into(tensor: Tensor, buffer: Tensor) -> None:
    """Copy this rank's shard into `buffer`, and make that the tensor's local shard."""
    files.store(buffer.view(-1), files.resident(_torch.local_tensor(tensor)).reshape(-1))
    _torch.replace_local(tensor, buffer)


def move(tensors: Sequence[Tensor], tier: Tier, folder: files.Folder) -> None:
    """Move the tensors that are not on the tier yet. If this raises, all keep their values."""
    moving = [tensor for tensor in dict.fromkeys(tensors) if not _is_at(tensor, tier)]
    kinds = [(local.shape, local.dtype) for local in map(_torch.local_tensor, moving)]
    for tensor, buffer in zip(moving, allocate(kinds, tier, folder), strict=True):
        move_into(tensor, buffer)


def reserve_masters(
    params: Iterable[Tensor], layout: Layout, config: Config, rank: int, coordinator: Coordinator
) -> dict[ParamSpec, Tensor]:
    """Reserve file space for the masters on NVMe. An unusable folder raises on all ranks."""
    kinds = {}
    for spec, parameter in zip(layout.specs, params, strict=True):
        if spec.placement.master == "nvme":
            rows = spec.shard_of(torch.empty(spec.shape, device="meta"), rank)
            kinds[spec] = rows.shape, spec.master_dtype if parameter.requires_grad else spec.dtype
    states = any(spec.placement.state == "nvme" for spec in layout.specs)
    if not (kinds or states):
        return {}
    with raise_on_all_ranks(coordinator, "The model is as it was."):
        for masters in [True] * bool(kinds) + [False] * states:
            folder_of(config, masters=masters).prepare()
        reserved = folder_of(config, masters=True).reserve(list(kinds.values()))
    return dict(zip(kinds, reserved, strict=True))


def place_master(master: Tensor, spec: ParamSpec, reserved: Mapping[ParamSpec, Tensor]) -> None:
    """Move a new master and its gradient to their tiers."""
    if spec.placement.master == "nvme":
        move_into(master, reserved[spec])
    elif spec.placement.master == "cpu":
        _torch.replace_local(master, _torch.local_tensor(master).cpu())
    place_gradient(master, spec)


def place_gradient(master: Tensor, spec: ParamSpec) -> None:
    """Move a gradient that autograd or the user made to its tier, under its master's device."""
    gradient = master.grad
    if not (isinstance(master, DTensor) and isinstance(gradient, DTensor)):
        return
    local = _torch.local_tensor(gradient)
    placed = local.to(master.device if spec.placement.gradient == "device" else "cpu")
    if placed is not local or gradient.device != master.device:
        master.grad = _torch.dtensor_like(gradient, placed, master.device)


KINDS = "optim_states", "hp_params", "lp_params", "lp_grads", "contiguous_grad_buffer"
WEIGHTS = "hp_params", "lp_params"


class OffloadedStates:
    """The tensors of one model that `offload_states` has moved, by their identity."""

    def __init__(self, copy_engine: CopyEngine) -> None:
        self._copy_engine = copy_engine
        # By kind, each tensor that its user has not dropped, with its former device.
        self._offloaded: dict[str, WeakIdKeyDictionary] = {}

    def offload(
        self, kind: str, tensors: Iterable[Tensor], tier: Tier, folder: files.Folder
    ) -> None:
        """Move the tensors that are nearer to the device. If this raises, all keep their values."""
        offloaded = self._offloaded.setdefault(kind, WeakIdKeyDictionary())
        moving = [t for t in {id(t): t for t in tensors}.values() if self._moves(t, kind, tier)]
        kinds = [(local.shape, local.dtype) for local in map(_torch.local_tensor, moving)]
        in_file = folder.reserve(kinds) if tier == "nvme" else None
        for position, tensor in enumerate(moving):
            local = _torch.local_tensor(tensor)
            buffer = in_file[position] if in_file else local.new_empty(local.shape, device="cpu")
            if local.device == self._copy_engine.device:
                self._copy_engine.put(buffer, local)
            else:
                files.store(buffer.view(-1), local.reshape(-1))
            offloaded.setdefault(tensor, local.device)
            _torch.replace_local(tensor, buffer)

    def fetch(self, kinds: Sequence[str] = KINDS) -> None:
        """Bring these kinds back. What cannot be read stays offloaded, and raises again."""
        engine = self._copy_engine
        for kind in filter(self._offloaded.__contains__, kinds):
            offloaded = self._offloaded[kind]
            for tensor, device in list(offloaded.items()):
                copy = engine.fetch if device == engine.device else files.resident
                with torch.inference_mode(False):
                    _torch.replace_local(tensor, copy(_torch.local_tensor(tensor)))
                del offloaded[tensor]
            del self._offloaded[kind]

    def _moves(self, tensor: Tensor, kind: str, tier: Tier) -> bool:
        local = _torch.local_tensor(tensor)
        if local.layout != torch.strided or not (local.dim() and local.numel()):
            return False
        if files.is_in_file(local) or tier == "nvme":
            return not files.is_in_file(local)
        on_device = self._copy_engine.separate and local.device == self._copy_engine.device
        return on_device and tensor not in self._offloaded[kind]
