"""Steps any elementwise optimizer on one run of a parameter's elements at a time."""

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from zerograph.kernels import adamw
from zerograph.optim import step_hooks, updates
from zerograph.optim.sharded_update import twin_of
from zerograph.optim.step_hooks import is_elementwise


@dataclass(eq=False)
class Task:
    """The update of one parameter.

    Attributes:
        moments: Its elementwise state, with room for what this step adds.
        fresh: The keys of those that the step adds.
        before: The rest of its state, from which each run starts.
        after: The same, as the runs leave it.
    """

    parameter: Tensor
    group: dict[str, Any]
    moments: dict[str, Tensor]
    fresh: frozenset[str]
    before: dict[str, Any]
    after: dict[str, Any] = field(default_factory=dict)


class Work(NamedTuple):
    """The flat tensors of one range of a parameter's elements, all on one device."""

    task: Task
    master: Tensor
    gradient: Tensor
    moments: dict[str, Tensor]


def step(optimizer: Optimizer, works: Sequence[Work], divisor: float, is_adam: bool) -> None:
    """Update the runs' masters and moments in place."""
    alike: dict[tuple[adamw.Settings, int], list[adamw.Shard]] = defaultdict(list)
    for task, master, gradient, moments in works:
        if is_adam and master.dtype == torch.float32:
            task.after = task.after or {"step": task.before["step"] + 1}
            kind = updates.settings_of(task.group), int(task.after["step"])
            mean, variance = (moments[key] for key in updates.MOMENTS)
            alike[kind].append(adamw.Shard(master, gradient, mean, variance, None))
            continue
        state = copy.deepcopy(task.before) | {k: moments[k] for k in moments.keys() - task.fresh}
        _step_alone(optimizer, task.group, master, gradient.to(master.dtype) / divisor, state)
        for key, room in moments.items():
            if (result := state.pop(key)) is not room:
                room.copy_(result)
        task.after = state
    for (settings, count), shards in alike.items():
        device = shards[0].master.device
        steps = torch.full([len(shards)], count, dtype=torch.float32, device=device)
        adamw.update(shards, steps, settings, adamw.GradScale.known(divisor, device))


def moments_added(
    optimizer: Optimizer, group: dict[str, Any], parameter: Tensor, state: Mapping[str, Any]
) -> dict[str, torch.dtype]:
    """Return the dtypes of the elementwise state that a step would add, by a trial on a dummy."""
    master = torch.ones(2, dtype=parameter.dtype, device="cpu")
    known = {
        k: master.to(v.dtype, copy=True)
        for k, v in state.items()
        if is_elementwise(k, v, parameter)
    }
    trial = {key: known[key] if key in known else copy.deepcopy(state[key]) for key in state}
    _step_alone(optimizer, group, master, torch.ones_like(master), trial)
    return {k: v.dtype for k, v in trial.items() if k not in known and is_elementwise(k, v, master)}


def _step_alone(
    optimizer: Optimizer,
    group: dict[str, Any],
    master: Tensor,
    gradient: Tensor,
    state: dict[str, Any],
) -> None:
    """Step one tensor with a copy of the optimizer, so that the original's counters stay."""
    master = master.detach()
    master.grad = gradient
    plain = dict.fromkeys(group.keys() & {"fused", "foreach", "capturable"}, False)
    groups = [{**group, **plain, "params": [master]}]
    twin = twin_of(optimizer, param_groups=groups, state=defaultdict(dict, {master: state}))
    step_hooks.exempt.add(twin)
    twin.step()
    state.update(twin.state[master])
