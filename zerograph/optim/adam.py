"""`AdamUpdate`, which steps torch's Adam and AdamW with our fused kernel."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, Optimizer

from zerograph import _torch
from zerograph.kernels import adamw
from zerograph.optim.update import Step, Update
from zerograph.state import lookup

MOMENTS = "exp_avg", "exp_avg_sq"
_UNUSUAL = "amsgrad", "maximize", "differentiable"
_Shards = tuple[Tensor, Tensor, Tensor, Tensor]  # of a master, its gradient and its moments
# By group and device, each parameter with its step count and its shards.
_Work = dict[tuple[int, torch.device], list[tuple[Tensor, Tensor, _Shards]]]


class AdamUpdate(Update):
    """Runs the kernel under `zerograph.Optimizer`, wherever the settings and tensors suit it."""

    def step(self, step: Step) -> None:
        if (fused := self.step_on_device()) is None:
            super().step(step)
        else:
            fused(adamw.GradScale.known(step.divisor, step.zero_states[0].device))

    def step_on_device(self) -> Callable[[adamw.GradScale], None] | None:
        """The state is as torch's fused Adam keeps it, with each step count on the device."""
        if not is_plain_adam(optimizer := self.optimizer):
            return None
        work: _Work = defaultdict(list)
        for number, group in enumerate(optimizer.param_groups):
            for parameter in group["params"]:
                if (gradient := parameter.grad) is None:
                    continue
                master, gradient = _torch.local_tensor(parameter), _torch.local_tensor(gradient)
                if master.dtype != torch.float32 or gradient.layout != torch.strided:
                    return None
                if not (state := optimizer.state[parameter]):
                    count = torch.zeros((), dtype=torch.float32, device=parameter.device)
                    state.update(step=count, **{k: torch.zeros_like(parameter) for k in MOMENTS})
                if state["step"].device != (device := master.device):
                    state["step"] = state["step"].to(device, non_blocking=master.is_cuda)
                mean, variance = (_torch.local_tensor(state[key]) for key in MOMENTS)
                tensors = master, gradient, mean, variance
                if not all(map(Tensor.is_contiguous, tensors)):
                    return None
                work[number, device].append((parameter, state["step"], tensors))
        return functools.partial(self._run_kernel, work)

    def _run_kernel(self, work: _Work, scale: adamw.GradScale) -> None:
        """Step in one launch for each parameter group. The host reads nothing."""
        prefilled = []
        for (number, device), entries in work.items():
            shards, counters = [], [counter for _, counter, _ in entries]
            for parameter, _, tensors in entries:
                # Writing the 16-bit copy here saves the next all-gather a cast.
                sharded = lookup(parameter)
                copy = None if sharded is None else sharded.next_all_gather_input()
                if sharded is not None and copy is not None:
                    prefilled.append(sharded)
                shards.append(adamw.Shard(*tensors, copy))
            local_scale = adamw.GradScale(*(scalar.to(device) for scalar in scale))
            _torch.foreach_add_(counters, [1 - local_scale.found_inf] * len(counters))
            settings = settings_of(self.optimizer.param_groups[number])
            adamw.update(shards, torch.stack(counters).float(), settings, local_scale)
        torch.autograd.graph.increment_version([p for own in work.values() for p, _, _ in own])
        for sharded in prefilled:
            sharded.mark_prefilled()


def is_plain_adam(optimizer: Optimizer) -> bool:
    """Whether our kernel does all that the optimizer's own step would."""
    own_step = inspect.unwrap(vars(optimizer).get("step", type(optimizer).step))
    if own_step is not inspect.unwrap(Adam.step) or _torch.has_step_hooks(optimizer):
        return False
    return not any(group.get(option) for group in optimizer.param_groups for option in _UNUSUAL)


def settings_of(group: dict[str, Any]) -> adamw.Settings:
    first, second = map(float, group["betas"])
    decay = group["weight_decay"], group["decoupled_weight_decay"]
    return adamw.Settings(float(group["lr"]), (first, second), group["eps"], *decay)
