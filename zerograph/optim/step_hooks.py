"""The hooks that run before and after any optimizer's step on sharded parameters."""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from zerograph import _torch
from zerograph.coordination.interrupts import interrupts
from zerograph.coordination.requests import Phase
from zerograph.errors import CheckpointError, UnsupportedError
from zerograph.lookup import RetiredParameter, current
from zerograph.optim import plain_step
from zerograph.optim.choose_update import require_supported, update_of, with_optimizer
from zerograph.optim.sharded_update import ShardedUpdate, members_of, twin_of
from zerograph.optim.step_facts import facts_of, record_in_histories
from zerograph.sharding.footprint import ADAMW
from zerograph.state import ZeroState, lookup, zero_states
from zerograph.tensors import history
from zerograph.tensors.local_ops import is_aligned
from zerograph.tensors.sharded_tensor import ShardedTensor, trace_as_dtensors

_STEP = "an optimizer step"


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def zero_states_of(optimizer: Optimizer) -> list[ZeroState]:
    stepped = set(map(id, parameters_of(optimizer)))
    return [
        zero_state
        for zero_state in zero_states()
        if not stepped.isdisjoint(map(id, zero_state.params))
    ]


def adopt(optimizer: Optimizer) -> None:
    """Point an optimizer from before `compile` at the shards, and shard its state as they are."""
    update = update_of(optimizer)
    for group in optimizer.param_groups:
        for position, old in enumerate(group["params"]):
            if isinstance(old, RetiredParameter):
                new = group["params"][position] = current(old)
                if update is not None:
                    update.move_settings(old, new)
                if old in optimizer.state:
                    optimizer.state[new] = optimizer.state.pop(old)
                    if update is None:
                        shard_state(optimizer.state[new], new)
    for zero_state in zero_states():
        for param in zero_state.layout.uneven_params:
            state = optimizer.state.get(zero_state.params[param], {})
            state.update({key: zero_state.reshard(param, value) for key, value in state.items()})
    for parameter, state in optimizer.state.items():
        if isinstance(parameter, ShardedTensor):
            for value in state.values():
                if type(value) is DTensor:
                    _adopt_loaded(parameter, value)
    if update is not None and not update.problem():
        for parameter in optimizer.state:
            if isinstance(parameter, ShardedTensor):
                update.shard_state(parameter)


def _adopt_loaded(parameter: ShardedTensor, value: DTensor) -> None:
    """Make a tensor from a file a `ShardedTensor`, or raise on all ranks if it is another's."""
    sharded = lookup(parameter)
    try:
        if is_aligned(value, parameter) and type(_torch.local_tensor(value)) is Tensor:
            parameter.adopt_dtensor(value)
    except CheckpointError:
        if sharded is None:
            raise
        # The other ranks are about to complete their gradients, and get the error there.
        zero_state = sharded.zero_state
        with zero_state.group_state.activity(Phase.FLUSH, _STEP, zero_state.config.timeout):
            raise


def shard_state(state: dict[str, Any], parameter: Tensor) -> None:
    """Replace whole tensors in a parameter's state with this rank's shards."""
    for key, value in state.items():
        if is_elementwise(key, value, parameter) and not isinstance(value, DTensor):
            value = value.detach().to(parameter.device, parameter.dtype)
            state[key] = _shard_like(parameter, value) if isinstance(parameter, DTensor) else value


def _shard_like(parameter: DTensor, whole: Tensor) -> Tensor:
    if (sharded := lookup(parameter)) is not None:
        return sharded.zero_state.sharder.distribute(whole, sharded.spec)
    return distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None)


def is_elementwise(key: str, value: Any, parameter: Tensor) -> bool:
    counter = key in ("step", "eta", "mu", "mu_product")
    return isinstance(value, Tensor) and value.shape == parameter.shape and not counter


def agree(
    optimizer: Optimizer, zero_state: ZeroState, facts: Mapping[str, str] | None = None
) -> None:
    """Complete the gradients, and raise on all ranks unless they are about to take one step."""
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
    zero_state.complete_gradients(_STEP)
    # A gradient hook may step one parameter, and the ranks' backwards reach different ones.
    if not _torch.in_backward():
        is_first = optimizer not in _measured.get(zero_state, ())
        facts = {**facts_of(optimizer, zero_state, reads_device=is_first), **(facts or {})}
        zero_state.assert_same_across_ranks(_STEP, facts)


def count_edits(optimizer: Optimizer) -> None:
    """Raise the stepped parameters' version counters, which a fused step does not do."""
    torch.autograd.graph.increment_version([p for p in _ours(optimizer) if p.grad is not None])


def conclude(optimizer: Optimizer, zero_state: ZeroState) -> None:
    """Note the size of the optimizer's state, and start gathering the new weights."""
    zero_state.optimizers.add(optimizer)
    _measure(optimizer, zero_state)
    if not _torch.in_backward():
        zero_state.gather_ahead(_STEP)


def _measure(optimizer: Optimizer, zero_state: ZeroState) -> None:
    """Add an optimizer to the model's footprint, at its first step."""
    measured = _measured.setdefault(zero_state, weakref.WeakSet())
    if optimizer in measured:
        return
    measured.add(optimizer)
    footprint, update = zero_state.optimizer_states or ADAMW, update_of(optimizer)
    if not footprint.has_counted and (update is None or update.can_be_offloaded()):
        largest = max(zero_state.params, key=lambda p: (p in optimizer.state, p.numel()))
        state = optimizer.state.get(largest, {}).items()
        moments = sum(is_elementwise(key, value, largest) for key, value in state)
        footprint = replace(footprint, moments=moments, has_counted=True)
    zero_state.optimizer_states = with_optimizer(footprint, optimizer, zero_state)


def _ours(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for parameter in parameters_of(optimizer) if lookup(parameter) is not None]


def _sharded(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for parameter in _ours(optimizer) if isinstance(parameter, DTensor)]


# Those whose steps `zerograph.Optimizer` looks after.
exempt: weakref.WeakSet[Optimizer] = weakref.WeakSet()
# Those that each model's footprint covers.
_measured: weakref.WeakKeyDictionary[ZeroState, weakref.WeakSet[Optimizer]] = (
    weakref.WeakKeyDictionary()
)


@functools.cache
def watch_optimizers() -> None:
    """Register the hooks, once for the process. They leave other parameters alone."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    closure = args[1] if len(args) > 1 and callable(args[1]) else kwargs.get("closure")
    update = update_of(optimizer)
    models: list[ZeroState] = []
    if optimizer not in exempt:
        adopt(optimizer)
        models = zero_states_of(optimizer)
        for zero_state in models:
            plain_step.review_config(optimizer, zero_state)
            agree(optimizer, zero_state)
        require_supported(optimizer)
    if update is not None and _sharded(optimizer):
        _require_steppable(update)
    else:
        update = None
    redirected: Any = None
    if closure is None:
        _begin_update(optimizer, models)
    elif models:
        closure = functools.partial(_run_closure, optimizer, models, closure)
        if "closure" in kwargs:
            redirected = args, {**kwargs, "closure": closure}
        else:
            redirected = (args[0], closure, *args[2:]), kwargs
    if update is not None:
        # The optimizer's own loop finds no parameter, and the update runs as its closure. So the
        # user's step hooks still run before and after it.
        empty = twin_of(optimizer, param_groups=[])
        redirected = (empty,), {"closure": functools.partial(_run_update, update, closure)}
    trace_as_dtensors(True)
    interrupts.hold(True)
    return redirected


def _require_steppable(update: ShardedUpdate) -> None:
    name = type(update.optimizer).__name__
    for member in members_of(update.optimizer):
        if member.parameter.grad is None:
            continue
        if member.sharded is None and isinstance(member.parameter, DTensor):
            raise UnsupportedError(
                f"In {name}, {member.spec.name} is a DTensor of no compiled model. Give it an "
                "optimizer of its own."
            )
        if _torch.in_backward() and update.communicates(member):
            raise UnsupportedError(
                f"{name} needs the other ranks to update '{member.spec.name}', so it cannot step "
                "inside a backward. Step after it."
            )


def _begin_update(optimizer: Optimizer, models: Sequence[ZeroState]) -> None:
    """Clip the gradients, which the script has done with."""
    for zero_state in models:
        if limit := zero_state.config.gradient_clipping:
            plain_step.clip_once(optimizer, zero_state, limit)
    history.begin_step(optimizer)


def _run_closure(
    optimizer: Optimizer, models: Sequence[ZeroState], closure: Callable[[], Any]
) -> Any:
    """Run the script's closure, and then complete and clip the gradients that it has made."""
    loss = closure()
    for zero_state in models:
        # The collectives that follow need the ranks to have gradients for the same parameters.
        if zero_state.config.gradient_clipping or update_of(optimizer) is not None:
            agree(optimizer, zero_state)
    _begin_update(optimizer, models)
    return loss


def _run_update(update: ShardedUpdate, closure: Callable[[], Any] | None) -> Any:
    optimizer = update.optimizer
    with torch.enable_grad():
        loss = None if closure is None else closure()
    with torch.no_grad():
        members = members_of(optimizer)
        update.step([member for member in members if member.parameter.grad is not None])
    return loss


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    history.end_step()
    trace_as_dtensors(False)
    interrupts.hold(False)
    if optimizer in exempt:
        return
    count_edits(optimizer)
    if _torch.in_backward():
        record_in_histories(optimizer)
    for zero_state in zero_states_of(optimizer):
        plain_step.note_step(optimizer, zero_state)
        conclude(optimizer, zero_state)
