"""Compiles a model that transformers has laid out by a `DistributedConfig`."""

import dataclasses
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Replicate

from zerograph import _torch
from zerograph.comm.subgroups import group_of
from zerograph.config import Config
from zerograph.errors import ConfigError, UnsupportedError
from zerograph.sharding.model_parallel import MODEL_PARALLEL_MARK, ModelParallel

_HOOK_THAT_SUMS = "ReplicatedWithGradAllReduce."


def take_over_layout(
    model: nn.Module, config: Config, group: dist.ProcessGroup | None
) -> tuple[Config, dist.ProcessGroup | None]:
    """Remove FSDP2 from a model that a `DistributedConfig` has laid out, and keep its other plans.

    The parameters stay sharded. The result is the config and the group to compile with.
    """
    root: Any = next(filter(_is_laid_out, model.modules()), None)
    if root is None:
        return config, group
    plan, meshes = root.config.distributed_config, vars(root)["_mesh_manager"].get_mesh
    if plan.pp_size > 1:
        raise UnsupportedError(
            "transformers' pipeline ('pp_size') is not supported. Compile each stage of one of "
            "torch's pipeline schedules."
        )
    for theirs, ours in (
        ("fsdp_mixed_precision", "precision"),
        ("fsdp_cpu_offload", "offload_param"),
    ):
        if getattr(plan, theirs) and not getattr(config, ours):
            raise ConfigError(f"'{theirs}' is a setting of FSDP2. Set '{ours}' in its place.")
    for name, parameter in root.named_parameters():
        cuts = list(filter(None, map(_torch.cut_of, getattr(parameter, "placements", ()))))
        dims = [dim % parameter.dim() for dim, _ in cuts]
        if len(set(dims)) < len(dims) and cuts[-1][1] > 1:
            raise UnsupportedError(
                f"transformers loads '{name}' in a wrong order under both FSDP2 and a packed plan. "
                "Give it 'colwise_gather_output', and the next layer 'rowwise_split_input'."
            )
    ranks = meshes(("dp_replicate", "fsdp")).mesh.flatten().tolist()
    if group is not None and dist.get_process_group_ranks(group) != ranks:
        raise ConfigError(
            f"'process_group' has the ranks {dist.get_process_group_ranks(group)}, and the model's "
            f"DistributedConfig makes {ranks} data-parallel. Leave 'process_group' out."
        )
    for module in root.modules():
        _torch.remove_fsdp(module)
        hooks = _torch.forward_pre_hooks(module)
        for key, hook in list(hooks.items()):
            # This hook would all-reduce `p.grad`, which is a shard here, or a sum of micro-steps.
            if getattr(hook, "__qualname__", "").startswith(_HOOK_THAT_SUMS):
                del hooks[key]
                vars(module)[MODEL_PARALLEL_MARK] = {
                    name: ModelParallel(meshes("tp"), (Replicate(),), (), sums_gradients=True)
                    for name, _ in module.named_parameters(recurse=False)
                }
    # The flag keeps `generate` in step. Without the plan, `save_pretrained` gathers nothing itself.
    vars(root)["_is_fsdp_managed_module"] = plan.ep_size > plan.tp_size
    root.config.distributed_config = None
    if plan.dp_replicate_size > 1 and config.shard_size is None:
        config = dataclasses.replace(config, shard_size=plan.fsdp_size)
    return config, group or group_of(ranks, config.timeout)


def _is_laid_out(module: nn.Module) -> bool:
    plan = getattr(vars(module).get("config"), "distributed_config", None)
    return plan is not None and vars(module).get("_mesh_manager") is not None
