"""Moves tensors to the tiers where they live. Each stays the object that it is."""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from zerograph import _torch
from zerograph.config import Config
from zerograph.coordination.coordinator import Roll, failing_together
from zerograph.offload import files
from zerograph.offload.copy_engine import Link
from zerograph.sharding.layout import Layout, Slot
from zerograph.sharding.placement import Tier


def folder_of(config: Config, *, masters: bool) -> files.Folder:
    """For the masters, or for the optimizer's state. One path does for both."""
    paths = config.nvme_path, config.param_nvme_path
    path = next(filter(None, paths[::-1] if masters else paths), "")
    return files.Folder(Path(path).expanduser(), config.direct_io)


def is_at(tensor: Tensor, tier: Tier) -> bool:
    """Whether it is at least that far from the device."""
    local = _torch.local_tensor(tensor)
    if tier == "device" or not local.numel():
        return True
    return files.is_in_file(local) if tier == "nvme" else local.is_cpu


def rooms(
    kinds: Sequence[tuple[Sequence[int], torch.dtype]], tier: Tier, folder: files.Folder
) -> list[Tensor]:
    """Zeros of these shapes and dtypes, on the host or in one file."""
    if tier == "nvme":
        return folder.reserve(kinds)
    return [torch.zeros(tuple(shape), dtype=dtype, device="cpu") for shape, dtype in kinds]


def move_into(tensor: Tensor, room: Tensor) -> None:
    """Make `room` this rank's part of the tensor, with its values."""
    local = _torch.local_tensor(tensor)
    files.store(room.view(-1), files.resident(local).reshape(-1))
    _torch.replace_local(tensor, room)


def move(tensors: Sequence[Tensor], tier: Tier, folder: files.Folder) -> None:
    """Move those that are not there yet. If this raises, all still have their values."""
    locals_ = {t: _torch.local_tensor(t) for t in tensors if not is_at(t, tier)}
    kinds = [(local.shape, local.dtype) for local in locals_.values()]
    moving = list(locals_)
    del locals_
    for tensor, room in zip(moving, rooms(kinds, tier, folder), strict=True):
        move_into(tensor, room)


def reserve_masters(
    params: Iterable[Tensor], layout: Layout, config: Config, rank: int, roll: Roll
) -> dict[Slot, Tensor]:
    """Room for the masters that live in a file. A folder that will not do raises on all ranks."""
    kinds = {}
    for slot, parameter in zip(layout.slots, params, strict=True):
        if slot.home.master == "nvme":
            rows = slot.shard_of(torch.empty(slot.shape, device="meta"), rank)
            kinds[slot] = rows.shape, slot.master_dtype if parameter.requires_grad else slot.dtype
    states = any(slot.home.state == "nvme" for slot in layout.slots)
    if not (kinds or states):
        return {}
    with failing_together(roll, "The model is as it was."):
        for masters in [True] * bool(kinds) + [False] * states:
            folder_of(config, masters=masters).prepare()
        reserved = folder_of(config, masters=True).reserve(list(kinds.values()))
    return dict(zip(kinds, reserved, strict=True))


def house_master(master: Tensor, slot: Slot, reserved: Mapping[Slot, Tensor]) -> None:
    """Move a new master, and its gradient, to their home."""
    if slot.home.master == "nvme":
        move_into(master, reserved[slot])
    elif slot.home.master == "cpu":
        _torch.replace_local(master, _torch.local_tensor(master).cpu())
    house_gradient(master, slot)


def house_gradient(master: Tensor, slot: Slot) -> None:
    """Move a gradient that autograd or the user made to its home, under its master's device."""
    gradient = master.grad
    if not (isinstance(master, DTensor) and isinstance(gradient, DTensor)):
        return
    local = _torch.local_tensor(gradient)
    home = local.to(master.device if slot.home.gradient == "device" else "cpu")
    if home is not local or gradient.device != master.device:
        master.grad = _torch.dtensor_like(gradient, home, master.device)


KINDS = "optim_states", "hp_params", "lp_params", "lp_grads", "contiguous_grad_buffer"
WEIGHTS = "hp_params", "lp_params"


class Parking:
    """One model's. It knows a tensor by its identity, so no order or grouping can mix two up."""

    def __init__(self, link: Link) -> None:
        self._link = link
        # By kind and identity: the tensor, unless its user has dropped it, and where it came from.
        self._parked: dict[str, dict[int, tuple[weakref.ref[Tensor], torch.device]]]
        self._parked = defaultdict(dict)

    def park(self, kind: str, tensors: Iterable[Tensor], tier: Tier, folder: files.Folder) -> None:
        """Move those that are nearer to the device. If this raises, all still have their values."""
        parked = self._parked[kind]
        moving = [t for t in {id(t): t for t in tensors}.values() if self._moves(t, kind, tier)]
        kinds = [(local.shape, local.dtype) for local in map(_torch.local_tensor, moving)]
        in_file = folder.reserve(kinds) if tier == "nvme" else None
        for position, tensor in enumerate(moving):
            local = _torch.local_tensor(tensor)
            room = in_file[position] if in_file else local.new_empty(local.shape, device="cpu")
            if local.device == self._link.device:
                self._link.put(room, local)
            else:
                files.store(room.view(-1), local.reshape(-1))
            if not self._is_parked(tensor, kind):
                parked[id(tensor)] = weakref.ref(tensor), local.device
            _torch.replace_local(tensor, room)

    def fetch(self, kinds: Sequence[str] = KINDS) -> None:
        """Bring these kinds back. What cannot be read stays parked, and raises again."""
        for kind in kinds if self._parked else ():
            parked = self._parked.get(kind, {})
            for key, (alive, device) in list(parked.items()):
                if (tensor := alive()) is not None:
                    with torch.inference_mode(False):
                        self._bring_back(tensor, device)
                del parked[key]
            self._parked.pop(kind, None)

    def _bring_back(self, tensor: Tensor, device: torch.device) -> None:
        copy = self._link.fetch if device == self._link.device else files.resident
        _torch.replace_local(tensor, copy(_torch.local_tensor(tensor)))

    def _is_parked(self, tensor: Tensor, kind: str) -> bool:
        alive, _ = self._parked[kind].get(id(tensor), (lambda: None, None))
        return alive() is tensor

    def _moves(self, tensor: Tensor, kind: str, tier: Tier) -> bool:
        local = _torch.local_tensor(tensor)
        if local.layout != torch.strided or not (local.dim() and local.numel()):
            return False
        if files.is_in_file(local) or tier == "nvme":
            return not files.is_in_file(local)
        on_device = self._link.separate and local.device == self._link.device
        return on_device and not self._is_parked(tensor, kind)
