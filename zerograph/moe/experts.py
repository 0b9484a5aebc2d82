"""Splits the experts of a model's `MoE` layers between the ranks, and brings them together again.

In a compiled model, the entry of another rank's expert is `None`, and its module is kept aside
without values.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from zerograph import _torch
from zerograph.comm.sharder import Sharder
from zerograph.config import Config
from zerograph.errors import ConfigError
from zerograph.moe.layer import MoE
from zerograph.sharding.mesh import MeshDim
from zerograph.sharding.units import EXPERTS_MARK, find_experts

# For each list of experts that is split, the numbers of this rank's.
Assignment = dict[nn.ModuleList, range]

_ASIDE = "_zerograph_aside"


def assign(model: nn.Module, config: Config, group: dist.ProcessGroup) -> Assignment:
    """Choose this rank's experts of each layer. Stage 0 splits none."""
    assignment = {}
    for path, layer in model.named_modules():
        if not isinstance(layer, MoE) or not config.stage:
            continue
        size, what = min(layer.ep_size, group.size()), f"'{path}'" if path else "the model"
        if group.size() % size or layer.num_experts % size:
            raise ConfigError(
                f"'ep_size' of {what} is {layer.ep_size}, with {layer.num_experts} experts on "
                f"{group.size()} ranks. Set it to a number that divides both."
            )
        if size == 1:
            continue
        kinds = {
            tuple((t.shape, t.dtype, t.requires_grad) for t in _tensors(e)) for e in layer.experts
        }
        if len(kinds) > 1 or not list(layer.experts.parameters()):
            raise ConfigError(
                f"The experts of {what} have no parameters, or differ in their shapes, dtypes or "
                "in which are frozen. Make them alike, or set 'ep_size' to 1."
            )
        each = layer.num_experts // size
        first = MeshDim(size).position(group.rank()) * each
        assignment[layer.experts] = range(first, first + each)
    return assignment


@contextlib.contextmanager
def only(assignment: Assignment) -> Iterator[None]:
    """Hide the other ranks' experts for a while."""
    hidden = {experts: _take_out(experts, own) for experts, own in assignment.items()}
    try:
        yield
    finally:
        for experts, others in hidden.items():
            _torch.own_modules(experts).update(others)
            del vars(experts)[EXPERTS_MARK]


def drop_others(assignment: Assignment) -> None:
    """Take the other ranks' experts out for good."""
    for experts, own in assignment.items():
        others = vars(experts)[_ASIDE] = _take_out(experts, own)
        empty: dict[int, nn.Parameter] = {}
        for module in itertools.chain.from_iterable(e.modules() for e in others.values()):
            table = _torch.own_parameters(module)
            for name, old in table.items():
                if old is not None:
                    fresh = nn.Parameter(torch.empty(0, device=old.device), requires_grad=False)
                    table[name] = empty.setdefault(id(old), fresh)


@contextlib.contextmanager
def all_present(
    model: nn.Module, sharder: Sharder, whole: Callable[[Tensor], Tensor], keep: Callable[..., Any]
) -> Iterator[None]:
    """Put the other ranks' experts back for a while. It is collective.

    `whole` gives the whole value of a tensor of one of this rank's experts, and `keep` copies such
    a value of another rank's to where it is wanted.
    """
    lists = [(experts, size, vars(experts)[_ASIDE]) for _, experts, size in find_experts(model)]
    try:
        for experts, size, others in lists:
            table, mesh_dim = _torch.own_modules(experts), MeshDim(size)
            table.update(others)
            modules, each = list(table.values()), len(table) // size
            own = mesh_dim.position(sharder.communicator.rank)
            for alike in (modules[first::each] for first in range(each)):
                for tensors in zip(*map(_tensors, alike), strict=True):
                    value = whole(tensors[own])
                    values = sharder.join(value, value.numel(), mesh_dim, "an expert")
                    for position, other in enumerate(values.view(size, *value.shape)):
                        if position != own:
                            tensors[position].data = keep(other)
        yield
    finally:
        for experts, _, others in lists:
            _torch.own_modules(experts).update(dict.fromkeys(others))
            for tensor in itertools.chain.from_iterable(map(_tensors, others.values())):
                tensor.data = tensor.new_empty(0)


def _take_out(experts: nn.ModuleList, own: range) -> dict[str, nn.Module]:
    table = _torch.own_modules(experts)
    others = {name: expert for name, expert in table.items() if int(name) not in own}
    table.update(dict.fromkeys(others))
    vars(experts)[EXPERTS_MARK] = len(table) // len(own)
    return others


def _tensors(expert: nn.Module) -> list[Tensor]:
    return [*expert.parameters(), *expert.buffers()]
