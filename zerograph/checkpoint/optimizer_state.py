"""Saves and loads an optimizer's groups and state, by the parameters' names."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from zerograph import _torch
from zerograph.checkpoint import codec, zenflow_state
from zerograph.checkpoint.model_state import add_shard, read_shard, write_into
from zerograph.checkpoint.stored import LazyTensor, Save
from zerograph.checkpoint.writing import Part
from zerograph.errors import CheckpointError
from zerograph.optim import offloaded_update, step_hooks, zenflow_columns
from zerograph.optim.choose_update import update_of
from zerograph.optim.optimizer import Optimizer
from zerograph.optim.sharded_update import zeros
from zerograph.optim.update import Member, Update, is_elementwise, members_of
from zerograph.sharding.layout import ON_DEVICE, ParamSpec
from zerograph.state import ZeroState

# How an optimizer computes, which is up to the job that loads.
_IMPLEMENTATION = "fused", "foreach", "capturable"
_MEMBERS = "params", "param_names"


def by_table(given: Any) -> dict[str, Any]:
    """Name an optimizer, or each of a list of them, as a rank's index does."""
    optimizers = given if isinstance(given, list | tuple) else [given] * (given is not None)
    return {f"optimizer-{n}" if n else "optimizer": each for n, each in enumerate(optimizers)}


def collect(part: Part, table: str, optimizer: Any, model: nn.Module) -> None:
    """Add the optimizer to what this rank writes."""
    keep = part.keep
    inner, outer = layers_of(optimizer)
    entries: dict[str, Any] = {}
    update = update_of(inner)
    for member in named_members(inner, model):
        name, parameter, spec, state = member.name, member.parameter, member.spec, {}
        own = update.plain_state(inner.state.get(parameter, {}))
        specs = _state_specs(update, member, own)
        for key, value in own.items():
            picked = own.get("picked") if key in zenflow_columns.UNPICKED else None
            if picked is not None and spec.dim:
                # Ranks hold unequal numbers of these columns, so they are saved in their places.
                columns = zenflow_columns.OwnColumns(spec, part.data_parallel_rank)
                shard = columns.as_shard(value, picked)
                value = _torch.dtensor_like(cast(DTensor, parameter), shard)
            by_rows = isinstance(value, DTensor) or is_elementwise(key, value, parameter)
            if member.sharded is not None and (by_rows or key in specs):
                state[key] = {"rows": f"{table}.{name}.{key}"}
                add_shard(part, state[key]["rows"], value, specs.get(key, spec))
            else:
                state[key] = codec.encode(value, f"The optimizer's '{key}' of '{name}'", keep)
        entries[name] = {"group": member.number, "state": state}
    groups = [{k: v for k, v in g.items() if k not in _MEMBERS} for g in inner.param_groups]
    settings = {"groups": groups, "own": outer.own_state() if outer else {}}
    part.state[f"{table}_state"] = entries
    encoded = codec.encode(settings, "The optimizer's settings", keep)
    part.state[table] = {"family": family_of(inner), "settings": encoded}


class OptimizerState:
    """One rank's optimizer state in a save. The constructor checks it, and allocates for it."""

    def __init__(
        self, save: Save, table: str, optimizer: Any, model: nn.Module, zero_state: ZeroState
    ) -> None:
        self._save, self._rank = save, zero_state.rank
        self._inner, self._outer = inner, _ = layers_of(optimizer)
        self._update = update_of(inner)
        saved = save.parts[0].get(table)
        if saved is None and "optimizer" in save.parts[0]:
            raise save.misfit("has fewer optimizers than were given")
        if saved is None:
            raise CheckpointError(f"{save.folder} has no optimizer. Load it without one.")
        self._settings = save.decode(saved["settings"])
        theirs = f"{saved['family']} with {len(self._settings['groups'])}"
        if theirs != (ours := f"{family_of(inner)} with {len(inner.param_groups)}"):
            raise save.misfit(f"has {theirs} groups, and this is {ours}")
        entries = save.table(f"{table}_state", zero_state.all_ranks.rank)
        members = named_members(inner, model)
        self.names, self.saved_names = {member.name for member in members}, set(entries)
        self.trained: set[int] = set()  # the ids of the parameters that the saved job has trained
        weights = save.table("model", zero_state.all_ranks.rank)
        self._states: dict[Tensor, dict[str, Any]] = {}
        # Each entry of a state that `apply` fills, with its tensor in the save and its sharding.
        self._reads: list[tuple[dict[str, Any], str, LazyTensor, ParamSpec]] = []
        # The matrices that ZenFlow has stepped, each with its entries, in a job without ZenFlow.
        self._unfinished: list[tuple[Member, dict[str, Any]]] = []
        # The moments to allocate, which get one file for each model under NVMe offload.
        self._wanted: dict[ZeroState, dict[int, dict[str, torch.dtype]]] = defaultdict(dict)
        for member in members:
            if (entry := entries.get(member.name, {})).get("group") != member.number:
                where = f"in the optimizer's group {member.number}"
                raise save.misfit(f"has no '{member.name}' {where}")
            is_frozen = weights.get(member.name, {}).get("frozen")
            if entry["state"] or (save.marks_frozen and not is_frozen):
                self.trained.add(id(member.parameter))
            keys = zenflow_columns.KEYS if "zenflow" in self._settings["own"] else ()
            self._prepare(member, {k: v for k, v in entry["state"].items() if k not in keys})
            if zenflows := {k: v for k, v in entry["state"].items() if k in keys}:
                self._prepare_zenflow(member, zenflows, zero_state)
        for owner, wanted in self._wanted.items():
            for param, moments in offloaded_update.zeros(owner, wanted).items():
                self._states[owner.params[param]].update(moments)

    def apply(self) -> None:
        for state, name, stored, spec in self._reads:
            write_into(state[name], read_shard(stored, spec, self._rank))
        inner = self._inner
        for group, saved in zip(inner.param_groups, self._settings["groups"], strict=True):
            for key, value in saved.items():
                if isinstance(value, Tensor) and isinstance(group.get(key), Tensor):
                    value = value.to(group[key].device)
                if key not in _IMPLEMENTATION:
                    group[key] = value
        for member, saved in self._unfinished:
            zenflow_state.finish(member, self._states[member.parameter], saved, self._rank)
        inner.state.clear()
        inner.state.update({parameter: state for parameter, state in self._states.items() if state})
        if not any(isinstance(p, DTensor) for p in inner.state):
            # The optimizer's own step will run, on whole parameters.
            inner.state.update({p: self._update.own_state(s, p) for p, s in inner.state.items()})
        for zero_state in step_hooks.zero_states_of(inner):
            zero_state.add_optimizer(inner)
        if self._outer is not None:
            self._outer.load_own_state(self._settings["own"])

    def _prepare(self, member: Member, saved: dict[str, Any]) -> None:
        """Decode a parameter's small values, and find a tensor for each sharded one."""
        parameter, specs = member.parameter, _state_specs(self._update, member, saved)
        state = {k: v if _key_of(v) else self._small(member, k, v) for k, v in saved.items()}
        self._states[parameter], there = state, self._inner.state.get(parameter, {})
        for name, key in ((name, key) for name in saved if (key := _key_of(saved[name]))):
            stored, spec = self._save.tensors[key], specs.get(name, member.spec)
            if member.sharded is None or stored.shape != spec.full_shape:
                raise self._save.misfit(f"has '{key}' in the shape {stored.shape}")
            if name in specs:
                if stored.dtype.is_floating_point != spec.master_dtype.is_floating_point:
                    raise self._save.misfit(f"has '{key}' in {stored.dtype}")
                state[name] = zeros(parameter, spec)
            elif is_elementwise(name, there.get(name), parameter):
                state[name] = there[name]
            else:
                wanted = self._wanted[member.sharded.zero_state]
                wanted.setdefault(member.sharded.index, {})[name] = spec.master_dtype
            self._reads.append((state, name, stored, spec))

    def _prepare_zenflow(self, member: Member, saved: dict[str, Any], owner: ZeroState) -> None:
        """Decode ZenFlow's entries for a matrix, to go on with them or to finish their work."""
        save, shape = self._save, member.spec.full_shape
        entries = {name: save.decode(value) for name, value in saved.items() if not _key_of(value)}
        for name, key in ((name, key) for name in saved if (key := _key_of(saved[name]))):
            stored = zenflow_state.with_all_columns(save.tensors[key], entries["picked"], shape)
            if stored.shape != shape:
                raise save.misfit(f"has '{key}' in the shape {stored.shape}")
            entries[name] = stored
        if self._outer is not None and self._outer.uses_zenflow:
            self._states[member.parameter] |= zenflow_state.resumed(owner, member.spec, entries)
        else:
            self._unfinished.append((member, entries))

    def _small(self, member: Member, key: str, value: Any) -> Any:
        value, group = self._save.decode(value), member.group
        if not isinstance(value, Tensor) or member.spec.placement != ON_DEVICE:
            return value
        stays = key == "step" and not (group.get("fused") or group.get("capturable"))
        return value if stays else value.to(member.parameter.device)


def _state_specs(update: Update, member: Member, keys: Collection[str]) -> dict[str, ParamSpec]:
    """Describe the state of an optimizer that is not elementwise, or else nothing."""
    is_resident = member.sharded is not None and member.spec.placement == ON_DEVICE
    return update.state_specs(member.spec, keys) if is_resident else {}


def _key_of(value: Any) -> Any:
    return value.get("rows") if isinstance(value, dict) else None


def layers_of(optimizer: Any) -> tuple[torch.optim.Optimizer, Optimizer | None]:
    """Return the innermost optimizer, and the `zerograph.Optimizer` that wraps it, if any."""
    outer = None
    while isinstance(vars(optimizer).get("optimizer"), torch.optim.Optimizer):
        outer = optimizer if isinstance(optimizer, Optimizer) else outer
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise CheckpointError(f"'optimizer' is a {type(optimizer).__name__}. Pass an optimizer.")
    return optimizer, outer


def named_members(optimizer: torch.optim.Optimizer, model: nn.Module) -> list[Member]:
    """List the parameters in the optimizer's order, under the names that a checkpoint uses."""
    update_of(optimizer).adopt()
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    return [
        m._replace(name=names.get(id(m.parameter), f"parameter {m.position} of group {m.number}"))
        for m in sorted(members_of(optimizer), key=lambda m: (m.number, m.position))
    ]


def family_of(optimizer: torch.optim.Optimizer) -> str:
    """Name the base class that defines the optimizer's state, such as Adam for AdamW."""
    kinds = type(optimizer).__mro__
    return kinds[max(0, kinds.index(torch.optim.Optimizer) - 1)].__name__
