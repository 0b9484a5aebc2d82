"""Makes a model's own `save_pretrained` a collective call that writes whole weights."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from zerograph import _torch
from zerograph.capture.modules import uninstalled
from zerograph.coordination.coordinator import raise_on_all_ranks
from zerograph.errors import CheckpointError
from zerograph.state import ZeroState

_CALL = "save_pretrained"


def with_whole_weights(save_pretrained: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the method, so that the first rank runs it on a plain model in host memory."""

    @functools.wraps(save_pretrained)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(save_pretrained).bind(self, *args, **kwargs)
        holder = kwargs if "state_dict" in kwargs else given.arguments
        state = holder.get("state_dict")
        if state is not None and not state:
            # That is what `full_state_dict(model, rank0_only=True)` gives the other ranks.
            is_first = self._zerograph.zero_state.all_ranks.rank == 0
            return save_pretrained(self, *args, **kwargs) if is_first else None
        if (
            state is None
            and "state_dict" in holder
            and self._zerograph.zero_state.gave_no_state_dict
        ):
            return None
        if not any(isinstance(value, DTensor) for value in (state or self.state_dict()).values()):
            return save_pretrained(self, *args, **kwargs)
        if self._zerograph.parameter_guard.catch_up(self._zerograph.zero_state):
            return type(self).save_pretrained(self, *args, **kwargs)
        zero_state: ZeroState = self._zerograph.zero_state
        zero_state.require_consistent()
        zero_state.require_whole_model(_CALL)
        zero_state.assert_same_across_ranks(_CALL, {"The model": self._zerograph.label})
        if state is None:
            wanted = _parameters_to_save(self)
            copies = {
                id(p): _on_first_rank(p, zero_state, id(p) in wanted) for p in self.parameters()
            }
        else:
            copies = {}
            holder["state_dict"] = {
                k: _on_first_rank(v, zero_state, True) for k, v in state.items()
            }
        if holder is not kwargs:
            args, kwargs = given.args[1:], given.kwargs
        with raise_on_all_ranks(zero_state.all_ranks.coordinator, "", CheckpointError):
            if zero_state.all_ranks.rank == 0:
                with uninstalled(self), _replaced(self, copies):
                    return save_pretrained(self, *args, **kwargs)
        return None

    return wrapper


def _on_first_rank(value: Any, zero_state: ZeroState, is_wanted: bool) -> Any:
    """Return a whole copy on the first rank's host. All others get one without memory."""
    if not isinstance(value, DTensor):
        return value
    whole = torch.empty(value.shape, dtype=value.dtype, device="meta")
    if is_wanted:
        with torch.no_grad():
            gathered = value.full_tensor()
        whole = gathered.cpu() if zero_state.all_ranks.rank == 0 else whole
    return nn.Parameter(whole, value.requires_grad) if isinstance(value, nn.Parameter) else whole


def _parameters_to_save(model: Any) -> set[int]:
    """Return the ids of all parameters, or of a PEFT model's adapters without its base."""
    state, peft = model.state_dict(keep_vars=True), sys.modules.get("peft")
    everything = set(map(id, model.parameters()))
    if peft is None or not getattr(model, "peft_config", None):
        return everything
    stand_ins = {k: torch.empty(v.shape, dtype=v.dtype, device="meta") for k, v in state.items()}
    sources = {id(stand_in): id(state[key]) for key, stand_in in stand_ins.items()}
    wanted = {id(p) for name, p in state.items() if p.requires_grad or "prompt_encoder" in name}
    for module in (model.get_input_embeddings(), model.get_output_embeddings()):
        wanted.update(map(id, () if module is None else module.parameters()))
    for name, config in model.peft_config.items():
        if not config.is_prompt_learning:
            chosen = peft.get_peft_model_state_dict(model, stand_ins, name).values()
            if not all(id(tensor) in sources for tensor in chosen):
                return everything
            wanted.update(sources[id(tensor)] for tensor in chosen)
    return wanted


@contextlib.contextmanager
def _replaced(model: nn.Module, copies: dict[int, Tensor]) -> Iterator[None]:
    before = [(table, dict(table)) for table in map(_torch.own_parameters, model.modules())]
    for table, masters in before:
        table.update({name: copies.get(id(master), master) for name, master in masters.items()})
    try:
        yield
    finally:
        for table, masters in before:
            table.update(masters)
