"""Gives values to a model from the meta device, without ever holding all of them."""

import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from zerograph import _torch
from zerograph.capture.lookup import replace_retired, retire
from zerograph.config import Config
from zerograph.errors import UnsupportedError
from zerograph.init import blocks
from zerograph.state import ZeroState

# All bits set is NaN in every floating dtype, and hardly what a constructor leaves in another.
_UNSET = 0xFF
# The attribute of a tensor that may still be unset. It outlasts a new compile, and a copy has it.
_WAS_META = "_zerograph_was_meta"


def materialize(model: nn.Module, config: Config, group: dist.ProcessGroup) -> None:
    """Run the modules' own initialisation, and mark the tensors that needed it."""
    names = {name for name, tensor in _named_tensors(model) if tensor.is_meta}
    if not names:
        return
    entirely = all(parameter.is_meta for parameter in model.parameters())
    made: dict[Tensor, Any] = {}
    with blocks.InitBlock(config, group), torch.device("cpu"), torch.no_grad():
        for module in dict.fromkeys(_children_first(model)):
            _reset(module, made)
        if entirely and hasattr(model, "initialize_weights"):
            # A Hugging Face model initialises all its modules again, unless they say it has.
            for marked in (*model.modules(), *made.values()):
                vars(marked).pop("_is_hf_initialized", None)
            model.initialize_weights()  # type: ignore[operator]
        blocks.finish_early(model)
    for old, new in made.items():
        if isinstance(old, nn.Parameter) and not isinstance(old, DTensor):
            retire(old, new)
    replace_retired(model.modules())
    for name, tensor in _named_tensors(model):
        if name in names:
            vars(tensor)[_WAS_META] = True


def guard_unset_tensors(model: nn.Module, zero_state: ZeroState) -> None:
    """Make a forward raise for as long as a tensor from the meta device has no values."""
    alive = weakref.ref(model)

    def marked() -> list[tuple[str, Tensor]]:
        return [(n, t) for n, t in _named_tensors(alive() or nn.Module()) if _WAS_META in vars(t)]

    def all_have_values() -> bool:
        for name, tensor in marked():
            local = _torch.local_tensor(tensor).reshape(-1)
            if local.numel() and local.view(torch.uint8).eq(_UNSET).all():
                raise UnsupportedError(
                    f"'{name}' was on the meta device, and no reset_parameters gave it values. "
                    "Load them, add that method, or build the model under zerograph.Init."
                )
            del vars(tensor)[_WAS_META]
        return True

    if marked():
        zero_state.add_guard(all_have_values)


def _named_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return itertools.chain(model.named_parameters(), model.named_buffers())


def _children_first(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _children_first(child)
    yield module


def _reset(module: nn.Module, made: dict[Tensor, Any]) -> None:
    """Initialise a module's meta tensors. Its other tensors get scratch copies meanwhile."""
    tables = _torch.own_parameters(module), _torch.own_buffers(module)
    olds = {name: old for table in tables for name, old in table.items() if old is not None}
    if not any(old.is_meta for old in olds.values()):
        return
    for name, old in olds.items():
        raw = torch.full((old.numel() * old.element_size(),), _UNSET, dtype=torch.uint8)
        new = raw.view(old.dtype).view(old.shape)
        setattr(module, name, nn.Parameter(new, old.requires_grad) if name in tables[0] else new)
        del raw, new
    if reset := _torch.reset_method(module):
        reset()
    for name, old in olds.items():
        table = tables[name not in tables[0]]
        table[name] = made.setdefault(old, table[name]) if old.is_meta else old
