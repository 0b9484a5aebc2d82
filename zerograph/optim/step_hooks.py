"""What comes before and after any optimizer's step. See [Note: an optimizer step] in update.py.

[Note: clipping with a plain optimizer]
The config's clipping is `clip_grad_norm_` over all the model's gradients, just before the update.
Several optimizers may share a model, so the first one to step clips for all. The next clipping is
due when new gradients have been reduced, or when a parameter is stepped a second time. All ranks
take part in each reduction, even those without a backward, so they agree on when it is due.
"""

import functools
import warnings
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from zerograph import _torch
from zerograph.coordination.edits import History
from zerograph.coordination.interrupts import interrupts
from zerograph.errors import UnsupportedError
from zerograph.optim.choose_update import require_supported, update_of, with_optimizer
from zerograph.optim.grad_norm import clip_gradients
from zerograph.optim.update import MANAGED, STEP, moments_in, parameters_of
from zerograph.sharding.footprint import ADAMW, OptimizerFootprint
from zerograph.state import ZeroState, lookup, zero_states
from zerograph.tensors import history
from zerograph.tensors.sharded_tensor import trace_as_dtensors

_WRAP = "Step through zerograph.Optimizer(model, optimizer)"
# For each model's latest clipping, the count of its reductions by then, and the ids of the
# parameters that have been stepped since.
_latest: weakref.WeakKeyDictionary[ZeroState, tuple[int, set[int]]] = weakref.WeakKeyDictionary()


def zero_states_of(optimizer: Optimizer) -> list[ZeroState]:
    stepped = set(map(id, parameters_of(optimizer)))
    return [each for each in zero_states() if not stepped.isdisjoint(map(id, each.params))]


def agree(
    optimizer: Optimizer,
    zero_state: ZeroState,
    facts: Mapping[str, str] | None = None,
    *,
    has_closure: bool = False,
) -> None:
    """Complete the gradients, and raise on all ranks unless they are about to take one step.

    The update begins here, unless a closure is still to run a forward and a backward.
    """
    if zero_state.coalescing:
        raise UnsupportedError(
            "An optimizer step cannot run inside coalesce_grad_reduction, where the gradients "
            "are not reduced yet. Step after the block."
        )
    if zero_state.unsharded:
        raise UnsupportedError(
            "An optimizer step cannot run inside unwrap_model_for_generation or "
            "GatheredParameters, whose whole weights would miss it. Step after the block."
        )
    zero_state.require_consistent()
    zero_state.complete_gradients(STEP)
    if not has_closure:
        # This may all-gather a weight, which the other ranks shadow in the negotiation below.
        zero_state.before_update()
    # A gradient hook may step one parameter, and the ranks' backwards reach different ones.
    if not _torch.in_backward():
        is_first = zero_state not in update_of(optimizer).stepped
        facts = {**facts_of(optimizer, zero_state, reads_device=is_first), **(facts or {})}
        zero_state.assert_same_across_ranks(STEP, facts)


def conclude(optimizer: Optimizer, zero_state: ZeroState) -> None:
    """End a step that was taken, and start gathering the new weights."""
    zero_state.after_update(_new_footprint(optimizer, zero_state))
    zero_state.monitor.count_step(optimizer)
    if not _torch.in_backward():
        zero_state.gather_ahead(STEP)


def _new_footprint(optimizer: Optimizer, zero_state: ZeroState) -> OptimizerFootprint | None:
    """Return the model's footprint with the optimizer's state in it, after its first step."""
    if zero_state in (update := update_of(optimizer)).stepped:
        return None
    update.stepped.add(zero_state)
    zero_state.add_optimizer(optimizer)
    footprint = zero_state.optimizer_states or ADAMW
    if not footprint.has_counted and update.can_be_offloaded:
        largest = max(zero_state.params, key=lambda p: (p in optimizer.state, p.numel()))
        moments = len(moments_in(optimizer.state.get(largest, {}), largest))
        footprint = replace(footprint, moments=moments, has_counted=True)
    return with_optimizer(footprint, optimizer, zero_state)


@functools.cache
def watch_optimizers() -> None:
    """Register the hooks, once for the process. They leave other parameters alone."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    return _prepare_step(optimizer, args, kwargs, _torch.is_under_torch_compile())


@torch.compiler.disable
def _prepare_step(optimizer: Optimizer, args: Any, kwargs: Any, is_compiled: bool) -> Any:
    """Return the arguments with which the optimizer's `step` is to go on, if they are others."""
    given = args[1] if len(args) > 1 and callable(args[1]) else kwargs.get("closure")
    update = update_of(optimizer)
    models: list[ZeroState] = []
    if MANAGED not in vars(optimizer):
        update.adopt()
        models = zero_states_of(optimizer)
        for zero_state in models:
            _review_config(optimizer, zero_state)
            agree(optimizer, zero_state, has_closure=given is not None)
        require_supported(optimizer)
    is_watched = given is not None and models
    closure = (lambda: _after_closure(optimizer, models, given())) if is_watched else given
    stepped, closure = update.redirect(closure, is_compiled)
    if given is None:
        _begin_update(optimizer, models)
    trace_as_dtensors(True)
    interrupts.hold(True)
    if closure is given:
        return None if stepped is optimizer else ((stepped, *args[1:]), kwargs)
    if len(args) > 1 and "closure" not in kwargs:
        return (stepped, closure, *args[2:]), kwargs
    return (stepped, *args[1:]), {**kwargs, "closure": closure}


@torch.compiler.disable
def _after_closure(optimizer: Optimizer, models: Sequence[ZeroState], loss: Any) -> Any:
    """Complete and clip the gradients that the script's closure has made, and pass its loss on."""
    for zero_state in models:
        config, update = zero_state.config, update_of(optimizer)
        # The ranks agree a second time only if the rest of the step may take collectives.
        if config.gradient_clipping or config.memory_limit or update.may_communicate:
            agree(optimizer, zero_state)
        else:
            zero_state.before_update()
    _begin_update(optimizer, models)
    return loss


def _begin_update(optimizer: Optimizer, models: Sequence[ZeroState]) -> None:
    """Clip the gradients, which the script has done with."""
    for zero_state in models:
        if limit := zero_state.config.gradient_clipping:
            _clip_once(optimizer, zero_state, limit)
    history.begin_step(optimizer)


@torch.compiler.disable
def _after_step(optimizer: Optimizer, *_: Any) -> None:
    history.end_step()
    trace_as_dtensors(False)
    interrupts.hold(False)
    if MANAGED in vars(optimizer):
        return
    update_of(optimizer).count_edits()
    if _torch.in_backward():
        record_in_histories(optimizer)
    for zero_state in zero_states_of(optimizer):
        # Noting this only at the end keeps a step inside another's from clipping again.
        if zero_state in _latest:
            _reductions, stepped = _latest[zero_state]
            stepped.update(map(id, parameters_of(optimizer)))
        conclude(optimizer, zero_state)


def _review_config(optimizer: Optimizer, zero_state: ZeroState) -> None:
    """Raise if a plain optimizer's step would leave out a setting that changes results."""
    config, name = zero_state.config, type(optimizer).__name__
    if any(spec.grad_dtype != spec.master_dtype for spec in zero_state.layout.specs):
        raise UnsupportedError(
            f"'grad_accum_dtype' is '{config.grad_accum_dtype}', and a plain {name} cannot widen "
            f"such gradients. {_WRAP}."
        )
    placements = {spec.placement for spec in zero_state.layout.specs}
    if zero_state.copy_engine.separate and any(p.master != "device" for p in placements):
        raise UnsupportedError(f"A plain {name} cannot step offloaded masters. {_WRAP}.")
    if config.zenflow:
        raise UnsupportedError(f"A plain {name} cannot apply 'zenflow'. {_WRAP}.")
    if config.needs_scaled_loss and not _torch.is_stepped_by_grad_scaler(optimizer):
        raise UnsupportedError(
            f"The model computes in fp16, and a plain {name} neither scales the loss nor skips an "
            f"overflow. {_WRAP} after optimizer.scale(loss).backward(), or use torch's "
            "GradScaler. To do without a loss scale, set 'loss_scale' to 1."
        )
    if config.gradient_clipping and _torch.in_backward():
        raise UnsupportedError(
            f"'gradient_clipping' needs the norm of all gradients, so {name} cannot step inside "
            "a backward. Step after it, or set 'gradient_clipping' to 0."
        )
    if zero_state.optimizer_states is None and any(p.state != p.gradient for p in placements):
        message = f"A plain {name} does not apply 'offload_optimizer'. {_WRAP}."
        warnings.warn(message, stacklevel=6)


def _clip_once(optimizer: Optimizer, zero_state: ZeroState, limit: float) -> None:
    """Clip the model's complete gradients, unless another optimizer has in this step."""
    with_gradients = {id(p) for p in zero_state.params if p.grad is not None}
    own = with_gradients.intersection(map(id, parameters_of(optimizer)))
    reductions = zero_state.communicator.traffic.reductions
    clipped_at, stepped = _latest.get(zero_state, (None, set()))
    if clipped_at == reductions and stepped.isdisjoint(own):
        return
    if len(own) < len(with_gradients) and _torch.is_stepped_by_grad_scaler(optimizer):
        pairs = zip(zero_state.layout.specs, zero_state.params, strict=True)
        other = next(spec.name for spec, p in pairs if p.grad is not None and id(p) not in own)
        raise UnsupportedError(
            f"'gradient_clipping' needs all the model's gradients unscaled, and the GradScaler "
            f"unscales those of one optimizer at a time. This one lacks '{other}'. Use one "
            "optimizer, or set 'gradient_clipping' to 0 and call clip_grad_norm_ after "
            "scaler.unscale_ of each."
        )
    # A GradScaler leaves it to a fused optimizer to unscale, and hands it the scale.
    clip_gradients(zero_state, limit, getattr(optimizer, "grad_scale", None))
    _latest[zero_state] = reductions, set()


# The keys of a parameter group that are no hyperparameters.
_LABELS = frozenset(("params", "param_names", "name"))
_EXACT = frozenset((type(None), bool, int, str))


def facts_of(optimizer: Optimizer, zero_state: ZeroState, *, reads_device: bool) -> dict[str, str]:
    """Say how the step treats each parameter, which must be alike or the ranks' shards drift apart.

    The first parameter with some hyperparameters lists them, and later ones refer to it. So the
    order of the groups is free, and an error names the hyperparameter that differs. One that is a
    tensor on a GPU counts only with `reads_device`, since reading it waits for the GPU.
    """
    settings = [_settings_of(group, reads_device) for group in optimizer.param_groups]
    # Groups with equal settings count as one.
    distinct: dict[tuple[Any, ...], int] = {}
    numbers = {}
    for number, group in enumerate(optimizer.param_groups):
        first = distinct.setdefault(tuple(settings[number].items()), number)
        numbers.update(dict.fromkeys(map(id, group["params"]), first))
    facts = {
        "The model": f"number {zero_state.communicator.model}",
        "The optimizer": type(optimizer).__name__,
    }
    references: dict[int, str] = {}
    for spec, parameter in zip(zero_state.layout.specs, zero_state.params, strict=True):
        name, number = f"'{spec.name}'", numbers.get(id(parameter), -1)
        if number < 0:
            facts[name] = "not stepped"
        elif parameter.grad is None:
            facts[name] = "without a gradient"
        elif number in references:
            facts[name] = references[number]
        else:
            own, references[number] = settings[number], f"stepped as {name} is"
            facts[name] = f"stepped with lr {own['lr']}" if "lr" in own else "stepped"
            facts.update((f"The {key} of {name}", text) for key, text in own.items())
    states = filter(None, map(optimizer.state.get, zero_state.params))
    values = (state[key] for state in states for key in sorted(state, key=str))
    return facts | history.as_facts(values)


def record_in_histories(optimizer: Optimizer) -> None:
    """Leave a step's settings with its parameters, for the ranks to compare at their next use.

    That is for a step inside a backward, which each rank may take at another time.
    """
    for group in optimizer.param_groups:
        text = f"{type(optimizer).__name__} {_settings_of(group, reads_device=False)}"
        for parameter in group["params"]:
            if parameter.grad is None or (sharded := lookup(parameter)) is None:
                continue
            if isinstance(parameter, DTensor):
                history.record_fill(parameter, "step", [parameter, text], {})
            else:
                sharded.track(History(history.value_of(text)))


def _settings_of(group: dict[str, Any], reads_device: bool) -> dict[str, str]:
    return {key: _text(group[key], reads_device) for key in sorted(group.keys() - _LABELS)}


def _text(value: Any, reads_device: bool) -> str:
    """Write a hyperparameter without addresses, which differ between processes."""
    if type(value) in _EXACT:
        return str(value)
    if isinstance(value, float | Real):
        return f"{float(value):.9g}"
    if isinstance(value, tuple | list):
        return f"({', '.join(_text(member, reads_device) for member in value)})"
    if type(value) is Tensor and value.numel() == 1 and (value.is_cpu or reads_device):
        return _text(value.item(), reads_device)
    if isinstance(value, torch.dtype):
        return str(value)
    return str(getattr(value, "__qualname__", f"a {type(value).__name__}"))
