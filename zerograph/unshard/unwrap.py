"""`zerograph.unwrap_model_for_generation`."""

import contextlib
from collections.abc import Iterator
from typing import TypeVar

import torch
from torch import Tensor, nn

from zerograph import _torch
from zerograph.capture.input_casts import casting_inputs_of
from zerograph.capture.lookup import unwrapped, zero_state_of
from zerograph.capture.modules import module_state_of
from zerograph.comm.sharder import merge_edit
from zerograph.errors import RankMismatchError, UnsupportedError
from zerograph.moe import experts
from zerograph.state import ZeroState, lookup
from zerograph.unshard.copies import as_plain, fingerprint, lend

Model = TypeVar("Model", bound=nn.Module)

_BLOCK = "unwrap_model_for_generation"


@contextlib.contextmanager
def unwrap_model_for_generation(model: Model) -> Iterator[Model]:
    """Make the model plain for a while: whole weights in the compute dtype, and no collectives.

    All ranks enter and leave together, and do as they like in between. An edit that all make
    alike is kept. Leaving drops the schedule.
    """
    zero_state, module = zero_state_of(model, provisional=True), unwrapped(model)
    module_state = module_state_of(module, provisional=True)
    if module_state is not None and module_state.is_unwrapped:
        yield model
        return
    if zero_state.unsharded or zero_state.group_state.busy:
        raise UnsupportedError(
            f"{_BLOCK} cannot begin inside a forward, a backward, GatheredParameters, or an unwrap "
            "of a part of the model. Make it the outer block."
        )
    zero_state.require_consistent()
    found = map(lookup, module.parameters())
    params = [sharded.index for sharded in found if sharded and sharded.zero_state is zero_state]
    facts = {"The model": f"number {zero_state.communicator.model}", "Its parameters": str(params)}
    zero_state.assert_same_across_ranks(_BLOCK, facts)
    zero_state.run_guards()
    zero_state.begin_unwrap()
    inside = False
    try:
        with torch.inference_mode(False):
            for param in params:
                spec, master = zero_state.layout.specs[param], zero_state.params[param]
                whole = zero_state.sharder.unsharded(master, spec, spec.dtype)
                if spec.model_parallel is not None:
                    whole = spec.model_parallel.for_forward(whole)
                zero_state.lend(param, lend(whole, master, spec.name, _BLOCK))
        with (
            as_plain(module, [(zero_state.params[p], zero_state.unsharded[p]) for p in params]),
            experts.all_present(module, zero_state.sharder, Tensor.detach, Tensor.clone),
            casting_inputs_of(module, zero_state.config.compute_dtype),
        ):
            for copy in zero_state.unsharded.values():
                _torch.watch_for_writes(_torch.local_tensor(copy))
            inside = True
            yield model
    except BaseException as error:
        # A second error would hide the first.
        with contextlib.suppress(Exception):
            _leave(zero_state, together=inside and isinstance(error, Exception))
        raise
    _leave(zero_state, together=True)


def _leave(zero_state: ZeroState, *, together: bool) -> None:
    copies = {param: zero_state.take_back(param) for param in list(zero_state.unsharded)}
    for param, copy in copies.items():
        zero_state.params[param].requires_grad_(copy.requires_grad)
    zero_state.invalidate()
    if together:
        zero_state.assert_same_across_ranks(f"the end of {_BLOCK}")
        try:
            _keep_edits(zero_state, {p: _torch.local_tensor(copy) for p, copy in copies.items()})
        finally:
            copies.clear()
        zero_state.gather_ahead(_BLOCK)


def _keep_edits(zero_state: ZeroState, copies: dict[int, Tensor]) -> None:
    """Write edits of the whole weights into the shards, or raise on all ranks before any write."""
    coordinator, specs = zero_state.coordinator, zero_state.layout.specs
    written = [param for param, copy in copies.items() if _torch.may_be_written(copy)]
    if not (maybe_dirty := sorted(set().union(*coordinator.all_gather_object(written)))):
        return
    prints = coordinator.all_gather_object([fingerprint(copies[param]) for param in maybe_dirty])
    edited = []
    for param, found in zip(maybe_dirty, zip(*prints, strict=True), strict=True):
        spec = specs[param]
        for rank, (shape, dtype, *_) in zip(coordinator.ranks, found, strict=True):
            if (shape, dtype) != (spec.shape, str(spec.dtype)):
                raise UnsupportedError(
                    f"'{spec.name}' became {shape} {dtype} on rank {rank} inside {_BLOCK}, so no "
                    "edit of the block is kept. Convert a copy.deepcopy of the model instead."
                )
        holders = spec.sharding.data_parallel_group
        if all(own == found[holders.members(rank)[0]] for rank, own in enumerate(found)):
            edited.append(param)
            continue
        original = zero_state.sharder.unsharded(zero_state.params[param], spec, spec.dtype)
        if not all(undone := coordinator.all_gather_object(_is_undone(copies[param], original))):
            editor = coordinator.ranks[undone.index(False)]
            raise RankMismatchError(
                f"rank {editor} has edited '{spec.name}' inside {_BLOCK}, "
                "and other ranks not in the same way, so no edit of the block is kept. Undo it "
                "before the block ends, or use GatheredParameters with a modifier_rank."
            )
    for param in edited:
        shard = _torch.local_tensor(zero_state.params[param])
        merge_edit(shard, specs[param].shard_of(copies[param], zero_state.rank))


def _is_undone(copy: Tensor, original: Tensor) -> bool:
    """Whether an edit was undone, up to the rounding of an addition and a subtraction."""
    if not (original.is_floating_point() and original.numel()):
        return torch.equal(copy.to(original.device), original)
    rounding = 2 * torch.finfo(original.dtype).eps * original.abs().max()
    return bool((copy.to(original.device) - original).abs().max() <= rounding)
