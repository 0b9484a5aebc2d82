"""`zerograph.compile`."""

import functools
import itertools
import warnings
from collections.abc import Collection, Mapping
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from zerograph import _torch
from zerograph.analysis.memory_limit import MemoryLimit
from zerograph.capture.module_state import ParameterSetGuard
from zerograph.capture.modules import install, module_state_of, uninstall
from zerograph.comm.communicator import Communicator
from zerograph.comm.sharder import Sharder
from zerograph.comm.subgroups import contended
from zerograph.config import Config
from zerograph.config.reader import ConfigLike, read_config
from zerograph.coordination.group_state import group_state_of
from zerograph.coordination.interrupts import interrupts
from zerograph.errors import UnsupportedError
from zerograph.init import context, meta, model_parallel, preflight
from zerograph.lookup import replace_retired, retire, zero_state_of
from zerograph.moe import experts
from zerograph.offload import storage_tiers
from zerograph.optim.step_hooks import watch_optimizers
from zerograph.planning.planner import Planner
from zerograph.process_groups import join_group, node_size_in, pick_device, use_share_of_cores
from zerograph.quantized.modules import pack_model
from zerograph.sharding.layout import Layout, ParamSpec, build_layout
from zerograph.state import ZeroState
from zerograph.tensors import sharded_tensor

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
    preflight.check_uncompiled(model)
    config, process_group = model_parallel.take_over_from_transformers(model, config, process_group)
    preflight.check_model(model, config)
    preflight.check_leaves(model, config)
    for message in preflight.idle_offloads(config):
        warnings.warn(message, stacklevel=2)
    _compile(model, config, process_group)
    return model


def _compile(
    model: nn.Module,
    config: Config,
    process_group: dist.ProcessGroup | None,
    former_masters: Collection[int] = (),
) -> None:
    """Compile a checked model. The former masters, given by their ids, keep their precision."""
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
    with context.suspended():
        pack_model(model, device, config.compute_dtype)
    model_parallel.mark_split_parameters(model, config, group)
    of_all = model_parallel.group_of_all_ranks(
        model, group, group_state.coordinator, config.timeout
    )
    state_of_all = group_state_of(of_all, config.timeout)

    own_experts = experts.assign(model, config, group)
    with experts.only(own_experts):
        layout = build_layout(model, config, group.size(), node_size_in(group))
        facts = preflight.facts_of(model, config, layout)
        group_state.assert_same_across_ranks(
            _COMPILE, config.timeout, facts | preflight.buffer_facts(model)
        )
        communicator = all_ranks = Communicator(group, device, config, group_state.coordinator)
        if of_all is not group:
            state_of_all.assert_same_across_ranks(_COMPILE, config.timeout, facts)
            all_ranks = Communicator(of_all, device, config, state_of_all.coordinator)
        planner = Planner(config, layout, communicator.traits, model)
        reserved = storage_tiers.reserve_masters(
            model.parameters(), layout, config, group.rank(), group_state.coordinator
        )
    mesh_dims = (mesh_dim for unit in layout.units for mesh_dim in unit.sharding.mesh_dims)
    communicator.open(mesh_dims, contended(layout))
    sharder = Sharder(communicator, config, all_ranks)
    sharder.join_meshes(layout.specs)
    shared = preflight.find_shared_memory(model, config)
    unset = meta.materialize(model, config, of_all)
    with context.suspended():
        _shard(model, layout, sharder, own_experts, reserved, former_masters)
        parameters = dict(model.named_parameters())
        for first, second in shared:
            _torch.replace_local(parameters[second], _torch.local_tensor(parameters[first]))
        zero_state = ZeroState(
            planner, list(model.parameters()), sharder, group_state, state_of_all
        )
        zero_state.find_shared_memory()
        sharded_tensor.adopt_masters(zero_state)
        if unset:
            zero_state.guards.append(meta.guard(model, unset))
        compile_copy = functools.partial(_compile_copy, config=config, group=group)
        install(model, zero_state, ParameterSetGuard(model, _compile_again, compile_copy))
        if config.memory_limit is not None:
            zero_state.memory_limit = MemoryLimit(zero_state)
        watch_optimizers()
        interrupts.install()
        zero_state.gather_ahead(_COMPILE, wait=True)


def _compile_copy(model: nn.Module, config: Config, group: dist.ProcessGroup) -> None:
    for module in model.modules():
        vars(module).pop("_zerograph", None)
    _compile(model, config, group, set(map(id, model.parameters())))


def _compile_again(model: nn.Module, changed: str) -> None:
    """Lay out a model whose parameters have changed. Those that stay keep their identities."""
    found = [state for module in model.modules() if (state := module_state_of(module))]
    zero_state, config = found[0].zero_state, found[0].zero_state.config
    doing = f"compiling the model again for the change of '{changed}'"
    zero_state.require_whole_model(f"Compiling again, for the change of '{changed}',")
    zero_state.assert_same_across_ranks(doing)
    # A compiled model that has become a part of this one is taken over.
    guards = {state.zero_state: state.parameter_guard for state in found}
    for other in guards:
        if other.updates_with_state or (other.config, other.group_state) != (
            config,
            zero_state.group_state,
        ):
            raise UnsupportedError(
                f"'{changed}' was added, removed or replaced after zerograph.compile. That works "
                "neither once ZenFlow steps the model, nor with parts that were compiled with "
                "other settings. Finish the model before compiling it."
            )
    _replace_states(model, config, guards, doing)


def compile_around(model: nn.Module) -> None:
    """Compile a wrapper of a compiled model, such as PEFT's, with that model's settings."""
    compiled = (name for name, module in model.named_modules() if module_state_of(module))
    if name := next(compiled, None):
        _compile_again(model, name)


def compile_with(model: nn.Module, config: Config) -> None:
    """Compile a compiled model with other settings. Its masters keep their values."""
    zero_state, doing = zero_state_of(model), "compiling the model again with other settings"
    module_state = module_state_of(model)
    assert module_state is not None
    if (
        not module_state.is_root
        or zero_state.updates_with_state
        or (zero_state.config.stage and not config.stage)
    ):
        raise UnsupportedError(
            "The model is compiled already, with other settings. They cannot change for a part of "
            "a model, to stage 0, or once ZenFlow steps it. Pass the same config, or a new model."
        )
    zero_state.require_whole_model("Compiling again with other settings")
    zero_state.assert_same_across_ranks(doing)
    _replace_states(model, config, {zero_state: module_state.parameter_guard}, doing)


def _replace_states(
    model: nn.Module, config: Config, guards: Mapping[ZeroState, ParameterSetGuard], doing: str
) -> None:
    """Compile the model in place of these states, whose masters it takes over."""
    preflight.check_model(model, config, guards)
    for other, guard in guards.items():
        other.complete_gradients(doing)
        other.close()
        for module in guard.modules:
            uninstall(module)
    former_masters = {id(master) for other in guards for master in other.params}
    _compile(model, config, next(iter(guards)).communicator.group, former_masters)


def _shard(
    model: nn.Module,
    layout: Layout,
    sharder: Sharder,
    own_experts: experts.Assignment,
    reserved: dict[ParamSpec, Tensor],
    former_masters: Collection[int],
) -> None:
    """Shard rank 0's values. Every rank takes part for every tensor, other ranks' experts too."""
    with experts.only(own_experts):
        specs = dict(zip(map(id, model.parameters()), layout.specs, strict=True))
    for name, old in list(model.named_parameters()):
        if id(old) not in specs:
            sharder.from_first(name, old)
            continue
        spec = specs[id(old)]
        for tensor in (old.grad, old):
            sharded_tensor.release(tensor)
        if (new := sharder.shard(old, spec, narrow=id(old) not in former_masters)) is not old:
            retire(old, new)
        storage_tiers.place_master(new, spec, reserved)
    replace_retired(model.modules())
    for name, buffer in model.named_buffers():
        if not isinstance(buffer, DTensor):
            buffer.data = sharder.from_first(name, buffer, is_buffer=True)
    experts.drop_others(own_experts)
