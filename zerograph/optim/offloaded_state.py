"""Allocates and loads the optimizer's state on the host or in files."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from zerograph import _torch
from zerograph.offload import files, storage_tiers
from zerograph.optim import zenflow_columns
from zerograph.optim.update import is_elementwise
from zerograph.sharding.layout import ON_DEVICE
from zerograph.state import ZeroState


class Wanted(NamedTuple):
    """A state tensor to allocate, in the shape of its parameter."""

    param: int
    key: str
    dtype: torch.dtype


def offloaded(optimizer: Optimizer, zero_state: ZeroState) -> Iterator[tuple[int, dict[str, Any]]]:
    """Find the optimizer's offloaded parameters, each with its parameter group."""
    groups = {id(p): group for group in optimizer.param_groups for p in group["params"]}
    for param, spec in enumerate(zero_state.layout.specs):
        if spec.placement != ON_DEVICE and (group := groups.get(id(zero_state.params[param]))):
            yield param, group


def zeros(zero_state: ZeroState, wanted: Sequence[Wanted]) -> dict[Wanted, Tensor]:
    """Create new optimizer state on its storage tier."""
    specs = zero_state.layout.specs
    folder = storage_tiers.folder_of(zero_state.config, masters=False)
    made: dict[Wanted, Tensor] = {}
    for tier in {specs[each.param].placement.state for each in wanted}:
        here = [each for each in wanted if specs[each.param].placement.state == tier]
        kinds = [(_torch.local_tensor(zero_state.params[w.param]).shape, w.dtype) for w in here]
        if tier == "device":
            device = zero_state.device
            allocate = [torch.zeros(shape, dtype=dtype, device=device) for shape, dtype in kinds]
        else:
            allocate = storage_tiers.allocate(kinds, tier, folder)
        for each, buffer in zip(here, allocate, strict=True):
            master = zero_state.params[each.param]
            made[each] = (
                _torch.dtensor_like(master, buffer) if isinstance(master, DTensor) else buffer
            )
    return made


def move_to_tiers(optimizer: Optimizer, zero_state: ZeroState) -> None:
    """Move the state that the optimizer has made itself, or had before `compile`."""
    tensors = [
        value
        for param, _ in offloaded(optimizer, zero_state)
        if zero_state.layout.specs[param].placement.state != "device"
        for key, value in optimizer.state.get(zero_state.params[param], {}).items()
        if is_elementwise(key, value, zero_state.params[param])
    ]
    tier = zero_state.config.offload_optimizer or "device"
    storage_tiers.move(tensors, tier, storage_tiers.folder_of(zero_state.config, masters=False))


def copies_of(
    zero_state: ZeroState, given: Mapping[int, Mapping[str, Any]]
) -> dict[int, dict[str, Any]]:
    """Copy these parameters' entries of a state dict to their storage tiers."""
    params, specs = zero_state.params, zero_state.layout.specs
    wanted = [
        Wanted(param, key, params[param].dtype)
        for param, state in given.items()
        for key, value in state.items()
        if is_elementwise(key, value, params[param])
    ]
    copies: dict[int, dict[str, Any]] = {param: {} for param in given}
    for (param, key, _), buffer in zeros(zero_state, wanted).items():
        rows = _torch.local_tensor(zero_state.reshard(param, given[param][key]))
        if not isinstance(given[param][key], DTensor):
            rows = specs[param].shard_of(rows, zero_state.rank)
        files.store(_torch.local_tensor(buffer).view(-1), files.resident(rows).reshape(-1))
        copies[param][key] = buffer
    for param, state in given.items():
        made = copies[param] | zenflow_columns.reshard(zero_state, param, state)
        copies[param] = {k: made[k] if k in made else copy.deepcopy(v) for k, v in state.items()}
    return copies
