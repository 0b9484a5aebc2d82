"""What goes before and after any optimizer's step on sharded parameters."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from zerograph import _torch
from zerograph.compiler.owner import Owner, owners
from zerograph.errors import UnsupportedError
from zerograph.front.retired import RetiredParameter, current
from zerograph.runtime.offload.parking import KINDS
from zerograph.runtime.shards import Sharder

_NEED_WHOLE_TENSORS = ("LBFGS", "Muon", "Adafactor", "SparseAdam")
_STEP = "an optimizer step"


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def owners_of(optimizer: Optimizer) -> list[Owner]:
    stepped = set(map(id, parameters_of(optimizer)))
    return [owner for owner in owners() if not stepped.isdisjoint(map(id, owner.params))]


def adopt(optimizer: Optimizer) -> None:
    """Point an optimizer from before `compile` at the shards, and shard its state as they are."""
    for group in optimizer.param_groups:
        for position, old in enumerate(group["params"]):
            if isinstance(old, RetiredParameter):
                new = group["params"][position] = current(old)
                if old in optimizer.state:
                    optimizer.state[new] = optimizer.state.pop(old)
                    shard_state(optimizer.state[new], new)
    for owner in owners():
        for param in owner.layout.uneven_params:
            state = optimizer.state.get(owner.params[param], {})
            state.update({key: owner.reshard(param, value) for key, value in state.items()})


def shard_state(state: dict[str, Any], parameter: Tensor) -> None:
    """Replace whole tensors in a parameter's state with this rank's shards."""
    for key, value in state.items():
        if is_elementwise(key, value, parameter) and not isinstance(value, DTensor):
            state[key] = Sharder.shard_like(parameter, value.to(parameter.dtype))


def is_elementwise(key: str, value: Any, parameter: Tensor) -> bool:
    counter = key in ("step", "eta", "mu", "mu_product")
    return isinstance(value, Tensor) and value.shape == parameter.shape and not counter


def whole_tensor_problem(kind: type) -> str | None:
    """Why this kind of optimizer cannot step shards, if it cannot."""
    if {base.__name__ for base in kind.__mro__}.isdisjoint(_NEED_WHOLE_TENSORS):
        return None
    return (
        f"{kind.__name__} needs whole tensors, and each rank holds only a shard. "
        "Use an elementwise optimizer such as AdamW, or stage 0."
    )


def require_elementwise(optimizer: Optimizer) -> None:
    if (problem := whole_tensor_problem(type(optimizer))) and _sharded(optimizer):
        raise UnsupportedError(problem)


def agree(optimizer: Optimizer, owner: Owner, facts: Mapping[str, str] | None = None) -> None:
    """Complete the gradients, and raise on all ranks unless they are about to take one step."""
    if owner.runtime.coalescing:
        raise UnsupportedError(
            "An optimizer step cannot run inside coalesce_grad_reduction, where the gradients "
            "are not reduced yet. Step after the block."
        )
    if owner.lent:
        raise UnsupportedError(
            "An optimizer step cannot run inside unwrap_model_for_generation or "
            "GatheredParameters, whose whole weights would miss it. Step after the block."
        )
    owner.require_sound()
    owner.runtime.settle(_STEP, parked=KINDS)
    # A gradient hook may step one parameter, and the ranks' backwards reach different ones.
    if not _torch.in_backward():
        facts = {**_facts(optimizer, owner), **(facts or {})}
        owner.together(_STEP, facts)


def count_edits(optimizer: Optimizer) -> None:
    """A fused step counts no version, and on a GPU it also writes past copy-on-write."""
    torch.autograd.graph.increment_version([p for p in _ours(optimizer) if p.grad is not None])


def conclude(optimizer: Optimizer, owner: Owner) -> None:
    """Note the size of the optimizer's state, and start gathering the new weights."""
    owner.optimizers.add(optimizer)
    if owner.optimizer_states is None:
        largest = max(owner.params, key=lambda p: (p in optimizer.state, p.numel()))
        state = optimizer.state.get(largest, {}).items()
        owner.optimizer_states = sum(is_elementwise(k, v, largest) for k, v in state)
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
    for slot, parameter in zip(owner.layout.slots, owner.params, strict=True):
        state = "without a gradient" if parameter.grad is None else treatment.get(id(parameter))
        facts[f"'{slot.name}'"] = state if state and id(parameter) in treatment else "not stepped"
    return facts


def _ours(optimizer: Optimizer) -> list[Tensor]:
    ours = {id(parameter) for owner in owners() for parameter in owner.params}
    return [parameter for parameter in parameters_of(optimizer) if id(parameter) in ours]


def _sharded(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for parameter in _ours(optimizer) if isinstance(parameter, DTensor)]
