"""Ties torch's optimizers to sharded parameters, through torch's global step hooks."""

import functools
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
from zerograph.compiler.owner import Owner, owners
from zerograph.errors import UnsupportedError
from zerograph.front.retired import RetiredParameter
from zerograph.runtime.shards import Sharder

_NEED_WHOLE_TENSORS = ("LBFGS", "Muon", "Adafactor", "SparseAdam")
_STEP = "an optimizer step"


@functools.cache
def watch_optimizers() -> None:
    """Register the hooks, once for the process. They leave other parameters alone."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    for group in optimizer.param_groups:
        for position, old in enumerate(group["params"]):
            if isinstance(old, RetiredParameter):
                new = group["params"][position] = old.successor
                if old in optimizer.state:
                    state = optimizer.state.pop(old)
                    optimizer.state[new] = {k: _shard(k, v, new) for k, v in state.items()}
    for owner in _owners_of(optimizer):
        if owner.runtime.coalescing:
            raise UnsupportedError(
                "An optimizer step cannot run inside coalesce_grad_reduction, where the gradients "
                "are not reduced yet. Step after the block."
            )
        owner.runtime.settle(_STEP)
        # A gradient hook may step one parameter, and the ranks' backwards reach different ones.
        if not _torch.in_backward():
            owner.runtime.lockstep.together(_STEP, owner.config.timeout, _facts(optimizer, owner))
    kinds = {kind.__name__ for kind in type(optimizer).__mro__}
    if not kinds.isdisjoint(_NEED_WHOLE_TENSORS) and _sharded(optimizer):
        raise UnsupportedError(
            f"{type(optimizer).__name__} needs whole tensors, and each rank holds some rows only. "
            "Use an elementwise optimizer such as AdamW, or stage 0."
        )


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    # Fused and foreach steps leave a DTensor's version as it was, and a late backward reads it.
    torch.autograd.graph.increment_version([p for p in _sharded(optimizer) if p.grad is not None])
    for owner in _owners_of(optimizer):
        if owner.optimizer_states is None:
            largest = max(owner.params, key=lambda p: (p in optimizer.state, p.numel()))
            state = optimizer.state.get(largest, {}).items()
            owner.optimizer_states = sum(_is_elementwise(k, v, largest) for k, v in state)
        if not _torch.in_backward():
            owner.runtime.gather_ahead(_STEP)


def _facts(optimizer: Optimizer, owner: Owner) -> dict[str, str]:
    """What the step does to each parameter. Its shards would drift apart if ranks differed."""
    treatment = {}
    for group in optimizer.param_groups:
        # Reading a tensor would wait for the GPU.
        rate = group.get("lr")
        text = f"stepped with lr {rate:.9g}" if isinstance(rate, int | float) else "stepped"
        treatment.update(dict.fromkeys(map(id, group["params"]), text))
    facts = {"The model": f"number {owner.runtime.communicator.model}"}
    for slot, parameter in zip(owner.runtime.layout.slots, owner.params, strict=True):
        state = "without a gradient" if parameter.grad is None else treatment.get(id(parameter))
        facts[f"'{slot.name}'"] = state if state and id(parameter) in treatment else "not stepped"
    return facts


def _owners_of(optimizer: Optimizer) -> list[Owner]:
    stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    return [owner for owner in owners() if not stepped.isdisjoint(map(id, owner.params))]


def _is_elementwise(key: str, value: Any, parameter: Tensor) -> bool:
    counter = key in ("step", "eta", "mu", "mu_product")
    return isinstance(value, Tensor) and value.shape == parameter.shape and not counter


def _shard(key: str, value: Any, parameter: Tensor) -> Any:
    if _is_elementwise(key, value, parameter):
        return Sharder.shard_like(parameter, value.to(parameter.dtype))
    return value


def _sharded(optimizer: Optimizer) -> list[Tensor]:
    ours = {id(parameter) for owner in owners() for parameter in owner.params}
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return [p for p in parameters if isinstance(p, DTensor) and id(p) in ours]
