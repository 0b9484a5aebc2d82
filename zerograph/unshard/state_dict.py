"""`zerograph.full_state_dict`."""

from typing import Any

from torch import Tensor, nn

from zerograph.lookup import owner_of_model, unwrapped
from zerograph.moe import experts


def full_state_dict(model: nn.Module, *, rank0_only: bool = False) -> dict[str, Any]:
    """The `state_dict()` with whole CPU tensors. All ranks call this together.

    With `rank0_only`, the other ranks get an empty dict. Tied names share one tensor.
    """
    owner, model = owner_of_model(model), unwrapped(model)
    owner.require_sound()
    slots = dict(zip(map(id, owner.params), owner.layout.slots, strict=True))
    keep = not rank0_only or owner.rank == 0
    state = model.state_dict(keep_vars=True)
    gathered = dict.fromkeys(id(value) for value in state.values() if id(value) in slots)
    facts = {"The model": f"number {owner.communicator.model}"} | {
        f"'{slots[key].name}'": f"entry {position}" for position, key in enumerate(gathered)
    }
    facts["The dtypes"] = str([value.dtype for value in state.values() if id(value) in slots])
    owner.together("zerograph.full_state_dict", facts)

    def whole(tensor: Tensor) -> Tensor:
        slot = slots.get(id(tensor))
        return tensor.detach() if slot is None else owner.sharder.whole(tensor, slot)

    def to_host(tensor: Tensor, copy: bool = True) -> Tensor:
        return tensor.to("cpu", copy=copy) if keep else tensor.new_empty(0)

    copies: dict[int, Any] = {}
    with experts.all_present(model, owner.sharder, whole, to_host):
        state = model.state_dict(keep_vars=True)
        for value in state.values():
            if isinstance(value, Tensor) and id(value) not in copies:
                copies[id(value)] = to_host(whole(value), copy=id(value) not in slots)
    if not keep:
        return {}
    state.update({name: copies.get(id(value), value) for name, value in state.items()})
    return state
