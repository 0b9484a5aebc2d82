"""Makes and loads the optimizer's state on the tiers where it lives."""

import contextlib
import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from zerograph import _torch
from zerograph.coordination.coordinator import failing_together
from zerograph.errors import OffloadError
from zerograph.offload import files, storage_tiers
from zerograph.optim import step_hooks, zenflow_columns
from zerograph.sharding.placement import ON_DEVICE
from zerograph.state import Owner


class Wanted(NamedTuple):
    """A tensor in the shape of a parameter."""

    param: int
    key: str
    dtype: torch.dtype


def offloaded(optimizer: Optimizer, owner: Owner) -> Iterator[tuple[int, dict[str, Any]]]:
    """The optimizer's parameters that are not wholly on the device, each with its group."""
    groups = {id(p): group for group in optimizer.param_groups for p in group["params"]}
    for param, slot in enumerate(owner.layout.slots):
        if slot.home != ON_DEVICE and (group := groups.get(id(owner.params[param]))) is not None:
            yield param, group


def zeros(owner: Owner, wanted: Sequence[Wanted]) -> dict[Wanted, Tensor]:
    """New state at its home."""
    slots, folder = owner.layout.slots, storage_tiers.folder_of(owner.config, masters=False)
    made: dict[Wanted, Tensor] = {}
    for tier in {slots[each.param].home.state for each in wanted}:
        here = [each for each in wanted if slots[each.param].home.state == tier]
        kinds = [(_torch.local_tensor(owner.params[w.param]).shape, w.dtype) for w in here]
        if tier == "device":
            device = owner.device
            rooms = [torch.zeros(shape, dtype=dtype, device=device) for shape, dtype in kinds]
        else:
            rooms = storage_tiers.rooms(kinds, tier, folder)
        for each, room in zip(here, rooms, strict=True):
            master = owner.params[each.param]
            made[each] = _torch.dtensor_like(master, room) if isinstance(master, DTensor) else room
    return made


def send_home(optimizer: Optimizer, owner: Owner) -> None:
    """Move the state that the optimizer has made itself, or had before `compile`."""
    tensors = [
        value
        for param, _ in offloaded(optimizer, owner)
        if owner.layout.slots[param].home.state != "device"
        for key, value in optimizer.state.get(owner.params[param], {}).items()
        if step_hooks.is_elementwise(key, value, owner.params[param])
    ]
    tier = owner.config.offload_optimizer or "device"
    storage_tiers.move(tensors, tier, storage_tiers.folder_of(owner.config, masters=False))


def load(optimizer: Optimizer, owners: Sequence[Owner], state_dict: Mapping[str, Any]) -> None:
    """As `load_state_dict`, which would bring all to the device, and cast ZenFlow's indices."""
    numbers = itertools.chain.from_iterable(g["params"] for g in state_dict["param_groups"])
    number_of = dict(zip(map(id, step_hooks.parameters_of(optimizer)), numbers, strict=False))
    others = dict(state_dict["state"])
    ours: dict[Tensor, dict[str, Any]] = {}
    for owner in owners:
        given = {
            param: others.pop(number_of[id(owner.params[param])])
            for param, _ in offloaded(optimizer, owner)
            if number_of.get(id(owner.params[param])) in others
        }
        ours |= {owner.params[param]: state for param, state in _copies(owner, given).items()}
    optimizer.load_state_dict({**state_dict, "state": others})
    for parameter, state in optimizer.state.items():
        if isinstance(parameter, DTensor):
            step_hooks.shard_state(state, parameter)
    step_hooks.adopt(optimizer)
    optimizer.state.update(ours)


def _copies(owner: Owner, given: Mapping[int, Mapping[str, Any]]) -> dict[int, dict[str, Any]]:
    params, slots = owner.params, owner.layout.slots
    wanted = [
        Wanted(param, key, params[param].dtype)
        for param, state in given.items()
        for key, value in state.items()
        if step_hooks.is_elementwise(key, value, params[param])
    ]
    copies: dict[int, dict[str, Any]] = {param: {} for param in given}
    for (param, key, _), room in zeros(owner, wanted).items():
        rows = _torch.local_tensor(owner.reshard(param, given[param][key]))
        if not isinstance(given[param][key], DTensor):
            rows = slots[param].shard_of(rows, owner.rank)
        files.store(_torch.local_tensor(room).view(-1), files.resident(rows).reshape(-1))
        copies[param][key] = room
    for param, state in given.items():
        made = copies[param] | zenflow_columns.reshard(owner, param, state)
        copies[param] = {k: made[k] if k in made else copy.deepcopy(v) for k, v in state.items()}
    return copies


_HALF_APPLIED = (
    "An optimizer step was applied only in part, so the weights and the optimizer's state cannot "
    "be used any more. Resume from a checkpoint."
)


@contextlib.contextmanager
def changing(owner: Owner) -> Iterator[None]:
    """Around a part of a step. If it fails on any rank, the model refuses further use on all."""
    owner.damage = _HALF_APPLIED
    try:
        with failing_together(owner.roll, _HALF_APPLIED):
            yield
    except OffloadError as error:
        owner.damage = str(error)
        raise
    owner.damage = None
