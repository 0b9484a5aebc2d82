"""Finds the parameters that tensor or expert parallelism has split, and the ranks that have them.

See [Note: a second mesh dimension] in sharding/model_parallel.py.
"""

from collections.abc import Iterator

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from zerograph import _torch
from zerograph.comm.communicator import is_own_mesh
from zerograph.comm.subgroups import group_of
from zerograph.config import Config
from zerograph.coordination.group_state import group_state_of
from zerograph.errors import ConfigError, UnsupportedError
from zerograph.sharding.model_parallel import MODEL_PARALLEL_MARK, ModelParallel

# transformers' names for the mesh dimensions of its FSDP2.
_DATA_PARALLEL = "dp_replicate", "fsdp", "efsdp"


def mark_split_parameters(model: nn.Module, config: Config, group: dist.ProcessGroup) -> None:
    """Note on each module how a plan has split its parameters, or raise for a wrong group."""
    ranks, marks = dist.get_process_group_ranks(group), []
    for path, module in model.named_modules():
        for name, parameter in _torch.own_parameters(module).items():
            if isinstance(parameter, DTensor) and not is_own_mesh(parameter.device_mesh):
                full_name = f"{path}.{name}" if path else name
                if split := _split_of(full_name, parameter, module, ranks):
                    marks.append((module, name, split))
    for module, name, split in marks:
        vars(module).setdefault(MODEL_PARALLEL_MARK, {})[name] = split
    if config.zenflow and any(_splits(model)):
        raise UnsupportedError(
            "ZenFlow picks columns of whole matrices, which tensor or expert parallelism has "
            "split. Use 'offload_optimizer' without 'zenflow'."
        )


def group_of_all_ranks(
    model: nn.Module, group: dist.ProcessGroup, timeout: float
) -> dist.ProcessGroup:
    """Return the ranks that hold the model between them. The group's ranks call this together."""
    meshes = {split.mesh for split in _splits(model)}
    if not (own := sorted({rank for mesh in meshes for rank in _ranks_of(mesh)})):
        return group
    found = group_state_of(group, timeout).coordinator.all_gather_object(own)
    members = sorted(set().union(*found))
    return group if len(members) == group.size() else group_of(members, timeout)


def _split_of(
    name: str, parameter: DTensor, module: nn.Module, ranks: list[int]
) -> ModelParallel | None:
    mesh, placements = parameter.device_mesh, tuple(parameter.placements)
    if set(_DATA_PARALLEL).intersection(names := mesh.mesh_dim_names or ()):
        own = [i for i, dim_name in enumerate(names) if dim_name not in _DATA_PARALLEL]
        if not own:
            return None
        mesh, placements = mesh[tuple(names[i] for i in own)], tuple(placements[i] for i in own)
    hooks = _torch.forward_pre_hooks(module).values()
    is_planned = vars(module).get("_is_hooked") or any(map(_torch.is_hook_of_plan, hooks))
    if _ranks_of(mesh) == ranks and not is_planned:
        # The parameter is sharded as `compile` would shard it.
        return None
    if any(placement.is_partial() for placement in placements):
        raise UnsupportedError(f"'{name}' is a partial sum. Give it Shard or Replicate placements.")
    inside = [position for position, rank in enumerate(ranks) if rank in _ranks_of(mesh)]
    has_experts = vars(module).get("_is_expert_parallel") or parameter.dim() == 3
    cuts = list(map(_torch.cut_of, placements))
    by_expert = cuts == [(0, 1)] and len(parameter) % mesh.size() == 0
    in_a_row = inside[-1] - inside[0] < len(inside) and inside[0] % len(inside) == 0
    if len(inside) > 1 and not (has_experts and by_expert and in_a_row):
        raise ConfigError(
            f"'{name}' is split over the ranks {_ranks_of(mesh)}, which get the same batch, and "
            f"the data-parallel group is {ranks}. Pass the mesh's other dimension, as in "
            "process_group=mesh['dp'].get_group(). Only a stack of experts can be split evenly "
            "over consecutive ranks of that group."
        )
    return ModelParallel(mesh, placements, tuple(parameter.shape), len(inside))


def _splits(model: nn.Module) -> Iterator[ModelParallel]:
    for module in model.modules():
        yield from vars(module).get(MODEL_PARALLEL_MARK, {}).values()


def _ranks_of(mesh: DeviceMesh) -> list[int]:
    return mesh.mesh.flatten().tolist()
