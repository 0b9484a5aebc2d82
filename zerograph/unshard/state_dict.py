"""`zerograph.full_state_dict`."""

from typing import Any

from torch import Tensor, nn

from zerograph.capture.lookup import unwrapped, zero_state_of
from zerograph.moe import experts
from zerograph.quantized.modules import entries_of, named_codecs


def full_state_dict(model: nn.Module, *, rank0_only: bool = False) -> dict[str, Any]:
    """Return the `state_dict()` with whole CPU tensors. All ranks call this together.

    With `rank0_only`, the other ranks get an empty dict. Tied names share one tensor.
    """
    return whole_state_dict(model, rank0_only=rank0_only)


def whole_state_dict(
    model: nn.Module, *, rank0_only: bool, as_computed: bool = False, frozen: bool = True
) -> dict[str, Any]:
    """`full_state_dict`, optionally in the compute dtype or without the frozen parameters."""
    zero_state, model = zero_state_of(model, provisional=True), unwrapped(model)
    zero_state.require_consistent()
    specs = dict(zip(map(id, zero_state.params), zero_state.layout.specs, strict=True))
    keep = not rank0_only or zero_state.all_ranks.rank == 0
    state = model.state_dict(keep_vars=True)
    gathered = dict.fromkeys(id(value) for value in state.values() if id(value) in specs)
    facts = {"The model": f"number {zero_state.communicator.model}"} | {
        f"'{specs[key].name}'": f"entry {position}" for position, key in enumerate(gathered)
    }
    facts["The dtypes"] = str([value.dtype for value in state.values() if id(value) in specs])
    zero_state.assert_same_across_ranks("zerograph.full_state_dict", facts)

    def whole(tensor: Tensor) -> Tensor:
        spec = specs.get(id(tensor))
        if spec is None:
            return tensor.detach()
        return zero_state.sharder.whole(tensor, spec, spec.dtype if as_computed else None)

    def to_host(tensor: Tensor, copy: bool = True) -> Tensor:
        return tensor.to("cpu", copy=copy) if keep else tensor.new_empty(0)

    copies: dict[int, Any] = {}
    with experts.all_present(model, zero_state.sharder, whole, to_host):
        state = model.state_dict(keep_vars=True)
        for name, value in list(state.items()):
            if not frozen and isinstance(value, nn.Parameter) and not value.requires_grad:
                del state[name]
            elif isinstance(value, Tensor) and id(value) not in copies:
                copies[id(value)] = to_host(whole(value), copy=id(value) not in specs)
    if not keep:
        return {}
    state.update({name: copies.get(id(value), value) for name, value in state.items()})
    for name, codec in named_codecs(model):
        if name in state:
            entries = entries_of(name, codec, state[name].to(zero_state.device))
            state.update({key: value.cpu() for key, value in entries.items()})
    return state
