"""`zerograph.accumulate`: gradient accumulation in which micro-batches pass each block together.

`loss_fn` may run collectives of its own, as TRL's does for its metrics. Those must come in one
order with ours on all ranks, so the ranks agree on each group. See also [Note: accumulation by
layer] in accumulation/interleaving.py.
"""

import contextlib
import copy
import dataclasses
import functools
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from zerograph import _torch
from zerograph.accumulation.interleaving import Interleaver, MicroBatch, edited_buffer
from zerograph.capture.adapter import Adapter
from zerograph.capture.lookup import unwrapped, zero_state_of
from zerograph.capture.modules import capture_by_blocks, module_state_of
from zerograph.coordination import desync
from zerograph.coordination.requests import Phase
from zerograph.errors import ConfigError, UnsupportedError, bad_value
from zerograph.state import ZeroState

Batch = TypeVar("Batch")
Call = Callable[[], Tensor]

_DOING = "zerograph.accumulate"
# How long an error waits to be told to ranks that may be stuck in a collective of `loss_fn`.
_REPORT_SECONDS = 30


class SharedStateError(UnsupportedError):
    """Micro-batches that passed the blocks together have turned out to depend on each other."""

    shared = ""  # what they share
    finished = 0  # how many micro-batches, in the groups before, have left their gradients


def accumulate(
    model: nn.Module,
    loss_fn: Callable[[Batch], Tensor],
    micro_batches: Iterable[Batch],
    *,
    group_size: int | None = None,
) -> list[Tensor]:
    """Leave the gradients of `loss_fn(batch).backward()` for each batch, and return the losses.

    The micro-batches pass each block together, so a unit is gathered once each way and reduced
    once. All ranks call this together, with any number of micro-batches.

    Args:
        model: A compiled model.
        loss_fn: Runs the model on a micro-batch, and returns a scalar loss.
        micro_batches: This rank's. They must share no global, and carry no result to the next.
        group_size: The most that go together. The default is all, or what `memory_limit` holds.
    """
    root_state = module_state_of(unwrapped(model))
    if root_state is not None and not zero_state_of(model).group_state.busy:
        root_state.parameter_guard.catch_up(root_state.zero_state)
    zero_state, model = zero_state_of(model), unwrapped(model)
    if zero_state.group_state.busy or zero_state.micro_batch is not None:
        raise UnsupportedError("accumulate cannot run inside a forward, a backward or a loss_fn.")
    with _raising_on_all_ranks(zero_state):
        if group_size is not None and (type(group_size) is not int or group_size < 1):
            raise ConfigError(bad_value("group_size", group_size, "an integer, 1 or more"))
        # An iterator may refill one tensor for all its batches.
        is_stored = isinstance(micro_batches, list | tuple)
        batches = micro_batches if is_stored else map(_copy_of, micro_batches)
        calls: list[Call] = [functools.partial(_checked_loss, loss_fn, batch) for batch in batches]
        # At stages 0 and 1 the plain loop sends no more than accumulation by layer.
        if zero_state.config.stage >= 2 and zero_state.config.capture != "model":
            can_interleave = group_size != 1 and _can_interleave(model, zero_state)
            able, counts = zip(*_poll(zero_state, (can_interleave, len(calls))), strict=True)
            if all(able) and any(counts):
                return _run_by_layer(model, zero_state, calls, max(counts), group_size)
        return _run_in_turn(zero_state, calls)


def _run_in_turn(zero_state: ZeroState, calls: Sequence[Call]) -> list[Tensor]:
    losses: list[Tensor] = []
    if not calls:
        _backward(zero_state, [], more_follow=False)
    for position, call in enumerate(calls, 1):
        losses += _backward(zero_state, [call()], more_follow=position < len(calls))
    return losses


def _run_by_layer(
    model: nn.Module, zero_state: ZeroState, calls: Sequence[Call], count: int, most: int | None
) -> list[Tensor]:
    """Run this rank's part of the groups, where the rank with the most has `count` calls."""
    interleaver, finished = Interleaver(model, zero_state), 0
    losses: list[Tensor] = []
    # Each forward restores Dynamo's settings as it ends, which is while the others still run.
    with _torch.tracing_settings(module_state_of(model).most_graphs):  # type: ignore[union-attr]
        try:
            for group, size in _groups(interleaver, zero_state, calls, count, most or count):
                with zero_state.by_layer(len(group) or 1):
                    if size > 1:
                        _run_together(interleaver, zero_state, group, finished)
                    elif group:
                        interleaver.run_alone(group[0])
                    finished += size
                    with interleaver.backward_of(group):
                        own = [each.loss for each in group]
                        losses += _backward(zero_state, own, more_follow=finished < count)
        finally:
            interleaver.cancel()
    return losses


def _run_together(
    interleaver: Interleaver, zero_state: ZeroState, group: Sequence[MicroBatch], finished: int
) -> None:
    """Run a group's forwards, and raise on all ranks if some rank's depend on each other."""
    own = interleaver.run_together(group) if group else None
    if shared := next(filter(None, _poll(zero_state, own)), None):
        if group:
            interleaver.undo_group()
        error = SharedStateError(
            f"The micro-batches share {shared}, so they cannot pass the blocks together. This "
            "group has left no gradient. Pass group_size=1 to accumulate, which runs them in turn."
        )
        error.shared, error.finished = shared, finished
        raise error


def _backward(zero_state: ZeroState, losses: list[Tensor], *, more_follow: bool) -> list[Tensor]:
    postpones = more_follow and not zero_state.coalescing
    with zero_state.no_sync() if postpones else contextlib.nullcontext():
        if losses:
            torch.autograd.backward(losses)
        else:
            zero_state.shadow_backwards(_DOING)
    return [loss.detach() for loss in losses]


def _checked_loss(loss_fn: Callable[[Batch], Tensor], batch: Batch) -> Tensor:
    loss: Any = loss_fn(batch)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise UnsupportedError(f"loss_fn returned {found}. Return the loss as a scalar tensor.")
    return loss


def _copy_of(batch: Any) -> Any:
    """Copy a batch's tensors and arrays, and the containers that hold them."""

    def copy_leaf(leaf: Any) -> Any:
        # A leaf that requires a gradient is one that the script wants the gradient of.
        if type(leaf) is Tensor and not (leaf.requires_grad and leaf.is_leaf):
            if leaf.is_cpu and torch.cuda.is_initialized() and leaf.is_pinned():
                return torch.empty_like(leaf, pin_memory=True).copy_(leaf)
            return leaf.clone()
        if isinstance(leaf, np.ndarray):
            return leaf.copy()
        is_record = dataclasses.is_dataclass(type(leaf)) and hasattr(leaf, "__dict__")
        if is_record or isinstance(leaf, UserDict | SimpleNamespace):
            leaf = copy.copy(leaf)
            vars(leaf).update(_copy_of(vars(leaf)))
        elif isinstance(leaf, dict):
            leaf = copy.copy(leaf)
            leaf.update(_copy_of(dict(leaf)))
        return leaf

    return _torch.tree_map_only(object, copy_leaf, batch)


def _can_interleave(model: nn.Module, zero_state: ZeroState) -> bool:
    """Whether the model has blocks to pass together, and nothing would notice that."""
    if not torch.is_grad_enabled():
        return False
    hooks = (hook for module in model.modules() for hook in _torch.forward_hooks(module))
    origins = (getattr(h, "__module__", None) or "" for h in hooks if not _torch.is_hook_of_plan(h))
    known = Adapter.registered.packages_with_hooks
    has_hooks = not all(origin.partition(".")[0] in known for origin in origins)
    has_hooks |= any(any(_torch.gradient_hooks(parameter)) for parameter in zero_state.params)
    if has_hooks or _torch.has_global_module_hooks():
        cause = "a hook of the script's would see them out of order"
    elif buffer := edited_buffer(zero_state):
        cause = f"they edit the buffer {buffer} in place"
    elif capture_by_blocks(model):
        return True
    else:
        cause = "the model has no stack of blocks"
    zero_state.compile_log.plain_loop(cause)
    return False


def _groups(
    interleaver: Interleaver, zero_state: ZeroState, calls: Sequence[Call], count: int, most: int
) -> Iterator[tuple[list[MicroBatch], int]]:
    """Start the micro-batches in order, and yield each group as soon as it is complete.

    With it comes its size on the rank that has the most. A rank that has run out has fewer.
    """

    def own_room_for(group: list[MicroBatch]) -> int:
        if any(each.is_alone or each.call[0] is not group[0].call[0] for each in group):
            return 1
        if zero_state.memory_limit is None or not group:
            return most
        return zero_state.memory_limit.group_size([m.call[1:] for m in group], min(most, count))

    def room_for(group: list[MicroBatch]) -> int:
        return int(min(_poll(zero_state, own_room_for(group))))

    group: list[MicroBatch] = []
    size = 0
    for position in range(count):
        new = [interleaver.start(calls[position])] if position < len(calls) else []
        room = room_for([*group, *new])
        if room <= size:
            yield group, size
            group, size, room = [], 0, room_for(new)
        group, size = [*group, *new], size + 1
        if room == size or position == count - 1:
            yield group, size
            group, size = [], 0


def _poll(zero_state: ZeroState, value: Any) -> list[Any]:
    """Return every rank's value, and until all have one take part in their collectives."""
    for communicator in dict.fromkeys([zero_state.communicator, zero_state.all_ranks]):
        with communicator.activity(Phase.COLLECTIVE_CALL, _DOING):
            pass
    return zero_state.all_ranks.coordinator.all_gather_object(value)


@contextlib.contextmanager
def _raising_on_all_ranks(zero_state: ZeroState) -> Iterator[None]:
    """Tell the other ranks of an error, or they would go on with this rank's next micro-batches."""
    states = zero_state.group_state, zero_state.all_ranks.group_state
    watchdogs = {s: channel.watchdog for s in states if (channel := s.coordinator.channel)}
    exchanges = {each: watchdog.exchanges for each, watchdog in watchdogs.items()}
    try:
        yield
    except Exception as error:
        timeout = min(zero_state.config.timeout, _REPORT_SECONDS)
        for each, watchdog in watchdogs.items():
            # A forward or a backward that raised has told the ranks, unless it was an earlier one.
            if each.busy or (each.coordinator.has_failed and watchdog.exchanges > exchanges[each]):
                continue
            # In the earliest phase, the error reaches the other ranks at their next negotiation.
            with contextlib.suppress(Exception), each.coordinator.at(Phase.EVALUATION_START):
                each.coordinator.begin(Phase.EVALUATION_START, _DOING, timeout)
                each.coordinator.barrier(raised=desync.summary(error))
        raise
