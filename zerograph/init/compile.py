"""`zerograph.compile`."""

import itertools
import warnings
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from zerograph.capture.modules import install
from zerograph.comm.communicator import Communicator
from zerograph.comm.sharder import Sharder
from zerograph.comm.subgroups import contended
from zerograph.config.reader import ConfigLike, read_config
from zerograph.coordination.group_state import group_state_of
from zerograph.init import context, meta, preflight
from zerograph.lookup import replace_retired, retire
from zerograph.moe import experts
from zerograph.offload import storage_tiers
from zerograph.optim.step_hooks import watch_optimizers
from zerograph.planning.planner import Planner
from zerograph.process_groups import join_group, node_size_in, pick_device, use_share_of_cores
from zerograph.sharding.layout import Layout, ParamSpec, build_layout
from zerograph.state import ZeroState

Model = TypeVar("Model", bound=nn.Module)

_COMPILE = "zerograph.compile"


def compile(
    model: Model, config: ConfigLike = None, *, process_group: dist.ProcessGroup | None = None
) -> Model:
    """Shard a model in place and return it. All ranks call this together.

    Args:
        model: Any module. Rank 0's values win, and it moves to the rank's device.
        config: A `Config`, a DeepSpeed-style dict, or the path of a DeepSpeed config file.
            `None` means stage 3.
        process_group: The ranks to shard over. By default the group that exists, else one
            from torchrun's variables, else this process alone.
    """
    config = read_config(config)
    preflight.check_model(model, config)
    preflight.check_leaves(model, config)
    for message in preflight.idle_offloads(config):
        warnings.warn(message, stacklevel=2)
    tensors = itertools.chain(model.parameters(), model.buffers())
    devices = (tensor.device for tensor in tensors if not tensor.is_meta)
    device = pick_device(process_group, next(devices, torch.device("cpu")))
    preflight.check_toolchain(config, device)
    group = join_group(process_group, device, config.timeout)
    if device.type == "cuda" and (config.offload_optimizer or config.offload_param):
        use_share_of_cores()
    group_state = group_state_of(group, config.timeout)
    context.finish_early(model)
    replace_retired(model.modules())

    own_experts = experts.assign(model, config, group)
    with experts.only(own_experts):
        layout = build_layout(model, config, group.size(), node_size_in(group))
        group_state.assert_same_across_ranks(
            _COMPILE, config.timeout, preflight.facts_of(model, config, layout)
        )
        communicator = Communicator(group, device, config, group_state.coordinator)
        planner = Planner(config, layout, communicator.traits, model)
        reserved = storage_tiers.reserve_masters(
            model.parameters(), layout, config, group.rank(), group_state.coordinator
        )
    mesh_dims = (mesh_dim for unit in layout.units for mesh_dim in unit.sharding.mesh_dims)
    communicator.open(mesh_dims, contended(layout))
    sharder = Sharder(communicator, config)
    unset = meta.materialize(model, config, group)
    with context.suspended():
        _shard(model, layout, sharder, own_experts, reserved)
        zero_state = ZeroState(
            planner, list(model.parameters()), communicator, group_state, sharder
        )
        if unset:
            zero_state.guards.append(meta.guard(model, unset))
        install(model, zero_state)
        watch_optimizers()
        zero_state.gather_ahead(_COMPILE, wait=True)
    return model


def _shard(
    model: nn.Module,
    layout: Layout,
    sharder: Sharder,
    own_experts: experts.Assignment,
    reserved: dict[ParamSpec, Tensor],
) -> None:
    """Shard rank 0's values. Every rank takes part for every tensor, other ranks' experts too."""
    with experts.only(own_experts):
        specs = dict(zip(map(id, model.parameters()), layout.specs, strict=True))
    for name, old in list(model.named_parameters()):
        if id(old) not in specs:
            sharder.from_first(name, old)
            continue
        spec = specs[id(old)]
        if (new := sharder.shard(old, spec)) is not old:
            retire(old, new)
        storage_tiers.place_master(new, spec, reserved)
    replace_retired(model.modules())
    for name, buffer in model.named_buffers():
        buffer.data = sharder.from_first(name, buffer)
    experts.drop_others(own_experts)
