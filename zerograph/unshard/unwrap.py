"""`zerograph.unwrap_model_for_generation`."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from zerograph import _torch
from zerograph.capture.module_state import cast_inputs
from zerograph.capture.modules import site_of, uninstalled
from zerograph.errors import RankMismatchError, UnsupportedError
from zerograph.lookup import owner_of_model, unwrapped
from zerograph.moe import experts
from zerograph.state import Owner, lookup
from zerograph.unshard.copies import fingerprint, lend

Model = TypeVar("Model", bound=nn.Module)

_BLOCK = "unwrap_model_for_generation"


@contextlib.contextmanager
def unwrap_model_for_generation(model: Model) -> Iterator[Model]:
    """Make the model plain for a while: whole weights in the compute dtype, and no collectives.

    All ranks enter and leave together, and do as they like in between. An edit that all make
    alike is kept. Leaving drops the schedule.
    """
    owner, module = owner_of_model(model), unwrapped(model)
    site = site_of(module)
    if site is not None and site.is_unwrapped:
        yield model
        return
    if owner.lent or owner.lockstep.busy:
        raise UnsupportedError(
            f"{_BLOCK} cannot begin inside a forward, a backward, GatheredParameters, or an unwrap "
            "of a part of the model. Make it the outer block."
        )
    owner.require_sound()
    found = map(lookup, module.parameters())
    params = [sharded.index for sharded in found if sharded and sharded.owner is owner]
    facts = {"The model": f"number {owner.communicator.model}", "Its parameters": str(params)}
    owner.together(_BLOCK, facts)
    owner.run_guards()
    owner.begin_unwrap()
    inside = False
    try:
        with torch.inference_mode(False):
            for param in params:
                slot, master = owner.layout.slots[param], owner.params[param]
                whole = owner.sharder.whole(master, slot, slot.dtype)
                owner.lent[param] = lend(whole, master, slot.name, _BLOCK)
        with _plain(module, owner):
            for copy in owner.lent.values():
                _torch.watch_for_writes(copy.detach())
            inside = True
            yield model
    except Exception:
        # A second error would hide the first.
        with contextlib.suppress(Exception):
            _leave(owner, together=inside)
        raise
    except BaseException:
        _leave(owner, together=False)
        raise
    _leave(owner, together=True)


@contextlib.contextmanager
def _plain(model: nn.Module, owner: Owner) -> Iterator[None]:
    tables = [_torch.own_parameters(module) for module in model.modules()]
    pairs = [(owner.params[param], copy) for param, copy in owner.lent.items()]

    def swap(old: int, new: int) -> None:
        replacements = {id(pair[old]): pair[new] for pair in pairs}
        for table in tables:
            table.update(
                {n: replacements[id(p)] for n, p in table.items() if id(p) in replacements}
            )

    with contextlib.ExitStack() as stack:
        stack.enter_context(uninstalled(model))
        swap(0, 1)
        stack.callback(swap, 1, 0)
        stack.enter_context(experts.all_present(model, owner.sharder, Tensor.detach, Tensor.clone))
        if (dtype := owner.config.compute_dtype) is not None:
            cast = functools.partial(_cast_inputs, dtype)
            stack.enter_context(model.register_forward_pre_hook(cast, with_kwargs=True))
        yield


def _cast_inputs(dtype: torch.dtype, _: nn.Module, *inputs: Any) -> Any:
    return cast_inputs(inputs, dtype)


def _leave(owner: Owner, *, together: bool) -> None:
    copies, owner.lent = owner.lent, {}
    for param, copy in copies.items():
        owner.params[param].requires_grad_(copy.requires_grad)
    owner.invalidate()
    if together:
        owner.together(f"the end of {_BLOCK}")
        try:
            _keep_edits(owner, {param: copy.detach() for param, copy in copies.items()})
        finally:
            copies.clear()
        owner.gather_ahead(_BLOCK)


def _keep_edits(owner: Owner, copies: dict[int, Tensor]) -> None:
    """Raise on all ranks, before anything is written, if that cannot be done."""
    roll, slots = owner.roll, owner.layout.slots
    touched = roll.share([param for param, copy in copies.items() if _torch.may_be_written(copy)])
    suspects = sorted(set().union(*touched))
    if not suspects:
        return
    prints = roll.share([fingerprint(copies[param]) for param in suspects])
    edited = []
    for param, found in zip(suspects, zip(*prints, strict=True), strict=True):
        slot = slots[param]
        for rank, (shape, dtype, *_) in zip(roll.ranks, found, strict=True):
            if (shape, dtype) != (slot.shape, str(slot.dtype)):
                raise UnsupportedError(
                    f"'{slot.name}' became {shape} {dtype} on rank {rank} inside {_BLOCK}, so no "
                    "edit of the block is kept. Convert a copy.deepcopy of the model instead."
                )
        holders = slot.spread.holders
        if all(own == found[holders.members(rank)[0]] for rank, own in enumerate(found)):
            edited.append(param)
            continue
        original = owner.sharder.whole(owner.params[param], slot, slot.dtype)
        if not all(undone := roll.share(_is_undone(copies[param], original))):
            raise RankMismatchError(
                f"rank {roll.ranks[undone.index(False)]} has edited '{slot.name}' inside {_BLOCK}, "
                "and other ranks not in the same way, so no edit of the block is kept. Undo it "
                "before the block ends, or use GatheredParameters with a modifier_rank."
            )
    for param in edited:
        master = owner.params[param]
        shard = _torch.local_tensor(master)
        rows = slots[param].shard_of(copies[param], owner.rank).to(shard.device)
        # A master is finer than its 16-bit copy, and keeps that where the copy has not changed.
        shard.copy_(torch.where(rows == shard.to(rows.dtype), shard, rows.to(shard.dtype)))


def _is_undone(copy: Tensor, original: Tensor) -> bool:
    """Whether no more is left than the rounding of adding something and taking it away again."""
    if not (original.is_floating_point() and original.numel()):
        return torch.equal(copy.to(original.device), original)
    rounding = 2 * torch.finfo(original.dtype).eps * original.abs().max()
    return bool((copy.to(original.device) - original).abs().max() <= rounding)
