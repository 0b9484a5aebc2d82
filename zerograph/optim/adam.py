"""`AdamUpdate`, which steps torch's Adam and AdamW with our fused kernel."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Adam, Optimizer

from zerograph import _torch
from zerograph.kernels import adamw
from zerograph.optim.torch_update import TorchUpdate
from zerograph.optim.update import Step
from zerograph.state import lookup

MOMENTS = "exp_avg", "exp_avg_sq"
_UNUSUAL = "amsgrad", "maximize", "differentiable"


class _Work(NamedTuple):
    """A parameter to update, with its gradient."""

    parameter: Tensor
    group: int
    counter: Tensor
    shard: adamw.Shard


class AdamUpdate(TorchUpdate):
    """Runs the kernel under `zerograph.Optimizer`, wherever the settings and tensors suit it."""

    @classmethod
    def replaces(cls, kind: type) -> bool:
        return issubclass(kind, Adam)

    def step(self, step: Step) -> None:
        if (fused := self.step_on_device()) is None:
            super().step(step)
        else:
            fused(adamw.GradScale.known(step.divisor, step.zero_states[0].device))

    def step_on_device(self) -> Callable[[adamw.GradScale], None] | None:
        work = _work_of(self.optimizer)
        return None if work is None else functools.partial(_run_kernel, self.optimizer, work)


def is_plain_adam(optimizer: Optimizer) -> bool:
    """Whether our kernel does all that the optimizer's own step would."""
    own_step = inspect.unwrap(vars(optimizer).get("step", type(optimizer).step))
    if own_step is not inspect.unwrap(Adam.step) or _torch.has_step_hooks(optimizer):
        return False
    return not any(group.get(option) for group in optimizer.param_groups for option in _UNUSUAL)


def _work_of(optimizer: Optimizer) -> list[_Work] | None:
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
                moments = {key: torch.zeros_like(parameter) for key in MOMENTS}
                count = torch.zeros((), dtype=torch.float32, device=parameter.device)
                state.update(step=count, **moments)
            if state["step"].device != master.device:
                state["step"] = state["step"].to(master.device, non_blocking=master.is_cuda)
            mean, variance = (_torch.local_tensor(state[key]) for key in MOMENTS)
            if not all(map(Tensor.is_contiguous, (master, gradient, mean, variance))):
                return None
            shard = adamw.Shard(master, gradient, mean, variance, None)
            work.append(_Work(parameter, number, state["step"], shard))
    return work


def _run_kernel(optimizer: Optimizer, work: list[_Work], scale: adamw.GradScale) -> None:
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


def settings_of(group: dict[str, Any]) -> adamw.Settings:
    first, second = map(float, group["betas"])
    return adamw.Settings(
        lr=float(group["lr"]),
        betas=(first, second),
        eps=group["eps"],
        weight_decay=group["weight_decay"],
        decoupled=group["decoupled_weight_decay"],
    )
