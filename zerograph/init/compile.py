"""`zerograph.compile`, and `zerograph.Init`.

[Note: provisional compilation]
Scripts do much to a model between the end of `Init` and `compile`: they load, tie, resize and
edit its weights, add adapters, and run it. So `Init` compiles the model, *provisionally*: at stage
3, on the shards that it has, in their own dtypes, with all experts, and without capture. Reads,
edits and forwards are then those of any compiled model. `compile` *dissolves* that state and takes
over its masters, so no edit is lost. What needs the real settings, such as `zerograph.Optimizer`,
takes a provisional model for one that is not compiled.

A master that no model takes over stays a `ShardedTensor`, which gathers itself for each use.
"""

import functools
import itertools
import warnings
import weakref
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from zerograph import _torch
from zerograph.capture.adapter import Adapter
from zerograph.capture.lazy_logits import Promises
from zerograph.capture.lookup import replace_retired, retire, zero_state_of
from zerograph.capture.module_state import ParameterSetGuard
from zerograph.capture.modules import install, module_state_of, uninstall
from zerograph.capture.regions import choose_roles, find_stacks
from zerograph.comm.communicator import Communicator, is_own_mesh
from zerograph.comm.sharder import Sharder
from zerograph.comm.subgroups import contended
from zerograph.config import Config
from zerograph.config.reader import ConfigLike, read_config
from zerograph.coordination import process_groups
from zerograph.coordination.group_state import group_state_of
from zerograph.coordination.interrupts import interrupts
from zerograph.errors import UnsupportedError
from zerograph.init import blocks, meta, model_parallel, preflight, shared_memory
from zerograph.init.pager import allow_backward, on_all_ranks
from zerograph.moe import experts
from zerograph.offload import storage_tiers
from zerograph.optim.step_hooks import watch_optimizers
from zerograph.planning.planner import Planner
from zerograph.quantized.codecs import has_codec
from zerograph.quantized.modules import pack_model
from zerograph.sharding.layout import Layout, ParamSpec, build_layout
from zerograph.sharding.mesh import sequence_dims
from zerograph.state import ZeroState, lookup
from zerograph.tensors import sharded_tensor

Model = TypeVar("Model", bound=nn.Module)

_COMPILE = "zerograph.compile"
_AGAIN = "compiling the model again for the change of '{}'"
_provisional = weakref.WeakKeyDictionary[ZeroState, ParameterSetGuard]()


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
    config = read_config(config, is_final=True)
    preflight.check_uncompiled(model)
    config, process_group = Adapter.registered.take_over_layout(model, config, process_group)
    preflight.check_model(model, config, list(_provisional))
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
    *,
    provisional: bool = False,
) -> None:
    """Compile a checked model. The former masters, given by their ids, keep their precision."""
    tensors = itertools.chain(model.parameters(), model.buffers())
    devices = (tensor.device for tensor in tensors if not tensor.is_meta)
    device = process_groups.pick_device(process_group, next(devices, torch.device("cpu")))
    preflight.check_toolchain(config, device)
    group = process_groups.join_group(process_group, device, config.timeout)
    if device.type == "cuda" and (config.offload_optimizer or config.offload_param):
        process_groups.use_share_of_cores()
    group_state = group_state_of(group, config.timeout)
    blocks.finish_early(model)
    replace_retired(model.modules())
    shared = shared_memory.tied_parameters(model, config)
    predecessors = _dissolve(model)
    with blocks.suspended():
        _copy_views(model)
        pack_model(model, device, config.compute_dtype)
    model_parallel.mark_split_parameters(model, config, group)
    of_all = model_parallel.group_of_all_ranks(model, group, config.timeout)
    state_of_all = group_state_of(of_all, config.timeout)

    own_experts = {} if provisional else experts.assign(model, config, group)
    with experts.only(own_experts):
        layout = build_layout(model, config, group.size(), process_groups.node_size_in(group))
        facts = preflight.facts_of(model, config, layout)
        own_facts = facts | preflight.buffer_facts(model)
        group_state.assert_same_across_ranks(_COMPILE, config.timeout, own_facts)
        communicator = all_ranks = Communicator(group, device, config)
        if of_all is not group:
            state_of_all.assert_same_across_ranks(_COMPILE, config.timeout, facts)
            all_ranks = Communicator(of_all, device, config)
        planner = Planner(config, layout, communicator.traits, model)
        reserved = storage_tiers.reserve_masters(
            model.parameters(), layout, config, group.rank(), group_state.coordinator
        )
    mesh_dims = (mesh_dim for unit in layout.units for mesh_dim in unit.sharding.mesh_dims)
    communicator.open([*mesh_dims, *sequence_dims(config, group.size())], contended(layout))
    sharder = Sharder(communicator, config, all_ranks)
    sharder.join_meshes(layout.specs)
    # The provisional states have kept their process groups alive for this model.
    del predecessors
    meta.materialize(model, config, of_all)
    with blocks.suspended():
        _shard(model, layout, sharder, own_experts, reserved, former_masters)
        parameters = dict(model.named_parameters())
        for first, second in shared:
            _torch.replace_local(parameters[second], _torch.local_tensor(parameters[first]))
        zero_state = ZeroState(planner, list(model.parameters()), sharder)
        zero_state.find_shared_memory()
        sharded_tensor.adopt_masters(zero_state)
        meta.guard_unset_tensors(model, zero_state)
        settings: dict[str, Any] = {"config": config, "group": group}
        guard = ParameterSetGuard(
            model,
            functools.partial(_provisionally_again, **settings) if provisional else _compile_again,
            functools.partial(_compile_copy, **settings, provisional=provisional),
        )
        install(model, zero_state, guard, provisional=provisional)
        if provisional:
            _provisional[zero_state] = guard
        if config.memory_limit is not None:
            names = {module: name for name, module in model.named_modules()}
            stacks = find_stacks(choose_roles(model, config.capture_mode))
            zero_state.limit_memory([[names[block] for block in s] for s in stacks], Promises)
        watch_optimizers()
        interrupts.install()
        zero_state.gather_ahead(_COMPILE, wait=True)


class Init(blocks.InitBlock):
    """Shards the parameters of the modules that are built inside, as they are made.

    All ranks enter it together and run the same constructors. Rank 0's values win. Blocks nest,
    and after the outermost a model behaves as a compiled one at stage 3, whose forward runs
    eagerly. `zerograph.compile` then gives it its settings.

    Args:
        config: The model's config. At stage 0 nothing is sharded.
        process_group: The ranks to shard over. By default an outer block's, else all.
    """

    def _hand_over(
        self, sharder: Sharder, parameters: dict[int, nn.Parameter], modules: list[nn.Module]
    ) -> None:
        """Compile the largest modules that have only these parameters, provisionally."""
        numbers = {id(parameter): number for number, parameter in parameters.items()}
        # A module goes by its parameters' numbers, and by its size among those with the same ones.
        candidates: dict[tuple[tuple[int, ...], int], nn.Module] = {}
        for module in modules:
            own = tuple(numbers.get(id(p), 0) for p in nn.Module.parameters(module))
            if own and all(own):
                candidates.setdefault((own, len(list(module.modules()))), module)
        # A constructor's garbage may have been collected on some ranks only.
        left, roots = on_all_ranks(sharder, parameters, candidates)
        given, group = sharder.config, sharder.communicator.group
        config = Config(
            backend="eager",
            capture="model",
            timeout=given.timeout,
            gradient_clipping=given.gradient_clipping,
            persistence_threshold=given.persistence_threshold,
            offload_param="cpu" if given.offload_optimizer or given.offload_param else None,
        )
        with _torch.outside_autograd():
            for key in sorted(roots, key=lambda key: (-len(key[0]), -key[1], key)):
                if left.issuperset(key[0]) and _can_compile_provisionally(candidates[key]):
                    _compile(candidates[key], config, group, provisional=True)
                    left.difference_update(key[0])
            if left:
                # These parameters fill no module, and become sharded tensors without a model.
                holder = nn.ParameterList(parameters[number] for number in sorted(left))
                _compile(holder, config, group, provisional=True)
                _dissolve(holder)


def _can_compile_provisionally(model: nn.Module) -> bool:
    """Whether `compile` would take the model as it is. If not, the script may yet change it."""
    try:
        preflight.check_model(model, Config(), list(_provisional))
    except UnsupportedError:
        return False
    return not _needs_real_settings(model)


def _dissolve(model: nn.Module, *, together: bool = True) -> list[ZeroState]:
    """End and return the provisional states that have a module or a parameter of this model."""
    found = filter(None, (module_state_of(m, provisional=True) for m in model.modules()))
    own = [z for z in dict.fromkeys(state.zero_state for state in found) if z in _provisional]
    for zero_state in own if together else ():
        zero_state.assert_same_across_ranks(_COMPILE)
        zero_state.complete_gradients(_COMPILE)
    # The other states may be garbage, which some ranks have collected already.
    tied = (sharded.zero_state for sharded in map(lookup, model.parameters()) if sharded)
    zero_states = [z for z in dict.fromkeys([*own, *tied]) if z in _provisional]
    for zero_state in zero_states:
        zero_state.reload_states()
        _close(zero_state, _provisional.pop(zero_state))
    return zero_states


def _needs_real_settings(model: nn.Module) -> bool:
    """Whether a part is compiled, or has tensors that only `compile` may fill, pack or lay out."""
    meshes = (p.device_mesh for p in model.parameters() if isinstance(p, DTensor))
    if any(map(module_state_of, model.modules())) or not all(map(is_own_mesh, meshes)):
        return True
    has_meta = any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
    return has_meta or any(map(has_codec, model.parameters()))


def _provisionally_again(
    model: nn.Module, changed: str, config: Config, group: dist.ProcessGroup
) -> None:
    """Lay out a provisional model whose parameters have changed, or leave it without a state."""
    group_state = group_state_of(group, config.timeout)
    if group_state.busy or _needs_real_settings(model):
        # Inside another model's forward, only some ranks may have come here.
        _dissolve(model, together=False)
        return
    group_state.assert_same_across_ranks(_AGAIN.format(changed), config.timeout)
    preflight.check_model(model, config, list(_provisional))
    _compile(model, config, group, provisional=True)


def _compile_copy(
    model: nn.Module, config: Config, group: dist.ProcessGroup, provisional: bool
) -> None:
    for module in model.modules():
        vars(module).pop("_zerograph", None)
    _compile(model, config, group, set(map(id, model.parameters())), provisional=provisional)


def _compile_again(model: nn.Module, changed: str) -> None:
    """Lay out a model whose parameters have changed. Those that stay keep their identities."""
    found = [state for module in model.modules() if (state := module_state_of(module))]
    zero_state, config = found[0].zero_state, found[0].zero_state.config
    doing = _AGAIN.format(changed)
    zero_state.require_whole_model(f"Compiling again, for the change of '{changed}',")
    zero_state.assert_same_across_ranks(doing)
    # A compiled model that has become a part of this one is taken over.
    guards = {state.zero_state: state.parameter_guard for state in found}
    own = config, zero_state.group_state
    if any(z.updates_with_state or (z.config, z.group_state) != own for z in guards):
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
    module_state: Any = module_state_of(model)
    to_stage_0 = zero_state.config.stage and not config.stage
    if not module_state.is_root or zero_state.updates_with_state or to_stage_0:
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
    preflight.check_model(model, config, [*guards, *_provisional])
    for other, guard in guards.items():
        other.complete_gradients(doing)
        _close(other, guard)
    former_masters = {id(master) for other in guards for master in other.params}
    _compile(model, config, next(iter(guards)).communicator.group, former_masters)


def _copy_views(model: nn.Module) -> None:
    """Give values of their own to parameters such as `nn.Parameter(p[:8])`, of a sharded `p`."""
    for view in model.parameters():
        if isinstance(view, sharded_tensor.ShardedView):
            with torch.no_grad():
                whole = view.full_tensor().detach().as_subclass(Tensor).clone()
            del view.source, view.replay
            retire(view, nn.Parameter(whole, view.requires_grad))
    replace_retired(model.modules())


def _close(zero_state: ZeroState, guard: ParameterSetGuard) -> None:
    zero_state.close()
    for module in guard.modules:
        uninstall(module)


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
        allow_backward(old)
        for tensor in (old.grad, old):
            sharded_tensor.release(tensor)
        if id(old) not in specs:
            sharder.from_first(name, old)
            continue
        spec = specs[id(old)]
        if (new := sharder.shard(old, spec, narrow=id(old) not in former_masters)) is not old:
            retire(old, new)
        storage_tiers.place_master(new, spec, reserved)
    replace_retired(model.modules())
    for name, buffer in model.named_buffers():
        if not isinstance(buffer, DTensor):
            shared_memory.assign(buffer, sharder.from_first(name, buffer, is_buffer=True))
    experts.drop_others(own_experts)
