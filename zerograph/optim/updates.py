"""The two ways to update the masters: our own AdamW, or any optimizer's step."""

import contextlib
import inspect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Adam, Optimizer

from zerograph import _torch
from zerograph.kernels import adamw
from zerograph.optim import step_hooks
from zerograph.state import ZeroState, lookup

MOMENTS = "exp_avg", "exp_avg_sq"
_UNUSUAL = "amsgrad", "maximize", "differentiable"


class Work(NamedTuple):
    """A parameter to update, with its gradient."""

    parameter: Tensor
    group: int
    counter: Tensor
    shard: adamw.Shard


def update(optimizer: Optimizer, zero_states: Sequence[ZeroState], divisor: float) -> None:
    """Take one step on the gradients divided by `divisor`."""
    if (work := adam_work(optimizer)) is not None:
        device = zero_states[0].device
        run_adam(optimizer, work, adamw.GradScale.known(divisor, device))
        return
    step_hooks.exempt.add(optimizer)
    try:
        with _prepared(step_hooks.parameters_of(optimizer), divisor):
            optimizer.step()
    finally:
        step_hooks.exempt.discard(optimizer)
    step_hooks.count_edits(optimizer)


@contextlib.contextmanager
def _prepared(parameters: Sequence[Tensor], divisor: float) -> Iterator[None]:
    """Divide the gradients, and give 16-bit ones their masters' dtype inside the block."""
    narrow = {p: p.grad for p in parameters if p.grad is not None and p.grad.dtype != p.dtype}
    try:
        for parameter, gradient in narrow.items():
            parameter.grad, parameter.grad_dtype = None, parameter.dtype
            parameter.grad = gradient.to(parameter.dtype)
        if divisor != 1:
            for parameter in parameters:
                if parameter.grad is not None:
                    _torch.local_tensor(parameter.grad).div_(divisor)
        yield
    finally:
        for parameter, gradient in narrow.items():
            parameter.grad, parameter.grad_dtype = None, gradient.dtype
            parameter.grad = gradient


def is_plain_adam(optimizer: Optimizer) -> bool:
    """Whether our kernel does all that the optimizer's own step would."""
    own_step = inspect.unwrap(vars(optimizer).get("step", type(optimizer).step))
    if own_step is not inspect.unwrap(Adam.step) or _torch.has_step_hooks(optimizer):
        return False
    return not any(group.get(option) for group in optimizer.param_groups for option in _UNUSUAL)


def adam_work(optimizer: Optimizer) -> list[Work] | None:
    """Return the AdamW kernel's input, or `None` if the optimizer or a tensor does not suit it.

    The state is as torch's fused Adam keeps it, with each step count on its parameter's device.
    """
    if not is_plain_adam(optimizer):
        return None
    work = []
    for number, group in enumerate(optimizer.param_groups):
        for parameter in group["params"]:
            if (gradient := parameter.grad) is None:
                continue
            master, gradient = _torch.local_tensor(parameter), _torch.local_tensor(gradient)
            if master.dtype != torch.float32 or gradient.layout != torch.strided:
                return None
            state = optimizer.state[parameter]
            if not state:
                state.update(_fresh_state(parameter))
            if state["step"].device != master.device:
                state["step"] = state["step"].to(master.device, non_blocking=master.is_cuda)
            mean, variance = (_torch.local_tensor(state[key]) for key in MOMENTS)
            if not all(map(Tensor.is_contiguous, (master, gradient, mean, variance))):
                return None
            shard = adamw.Shard(master, gradient, mean, variance, None)
            work.append(Work(parameter, number, state["step"], shard))
    return work


def run_adam(optimizer: Optimizer, work: list[Work], scale: adamw.GradScale) -> None:
    """Step with our kernel, in one launch for each parameter group. The host reads nothing."""
    prefilled = []
    alike: dict[tuple[int, torch.device], list[tuple[adamw.Shard, Tensor]]] = defaultdict(list)
    for parameter, group, counter, shard in work:
        sharded = lookup(parameter)
        # Writing the 16-bit copy here saves the next all-gather a cast.
        if sharded is not None and (buffer := sharded.next_all_gather_input()) is not None:
            shard = shard._replace(copy=buffer)
            prefilled.append(sharded)
        alike[group, shard.master.device].append((shard, counter))

    for (group, device), members in alike.items():
        shards, counters = zip(*members, strict=True)
        local_scale = adamw.GradScale(*(scalar.to(device) for scalar in scale))
        _torch.foreach_add_(counters, [1 - local_scale.found_inf] * len(counters))
        steps = torch.stack(counters).float()
        adamw.update(shards, steps, settings_of(optimizer.param_groups[group]), local_scale)

    torch.autograd.graph.increment_version([each.parameter for each in work])
    for sharded in prefilled:
        sharded.mark_prefilled()


def _fresh_state(parameter: Tensor) -> dict[str, Tensor]:
    moments = {key: torch.zeros_like(parameter) for key in MOMENTS}
    return {"step": torch.zeros((), dtype=torch.float32, device=parameter.device), **moments}


def settings_of(group: dict[str, Any]) -> adamw.Settings:
    first, second = map(float, group["betas"])
    return adamw.Settings(
        lr=float(group["lr"]),
        betas=(first, second),
        eps=group["eps"],
        weight_decay=group["weight_decay"],
        decoupled=group["decoupled_weight_decay"],
    )
