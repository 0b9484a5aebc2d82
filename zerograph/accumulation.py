"""`zerograph.accumulate`: gradient accumulation in which micro-batches pass each block together."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from zerograph import _torch
from zerograph.capture.interleaving import Interleaver, MicroBatch
from zerograph.capture.modules import capture_by_blocks, module_state_of
from zerograph.errors import ConfigError, UnsupportedError, bad_value
from zerograph.lookup import unwrapped, zero_state_of
from zerograph.state import ZeroState

Batch = TypeVar("Batch")

# Their hooks keep what they see in context variables, of which each micro-batch has its own.
_LIBRARIES = "transformers.", "peft."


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
        micro_batches: This rank's.
        group_size: The most that go together. The default is all, or what `memory_limit` holds.
    """
    if group_size is not None and (type(group_size) is not int or group_size < 1):
        raise ConfigError(bad_value("group_size", group_size, "an integer, 1 or more"))
    root_state = module_state_of(unwrapped(model))
    if root_state is not None and not zero_state_of(model).group_state.busy:
        root_state.parameter_guard.catch_up(root_state.zero_state)
    zero_state, model, batches = zero_state_of(model), unwrapped(model), list(micro_batches)
    if zero_state.group_state.busy or zero_state.micro_batch is not None:
        raise UnsupportedError("accumulate cannot run inside a forward, a backward or a loss_fn.")
    if not batches:
        zero_state.shadow_backwards("accumulate")
        return []
    if zero_state.memory_limit is not None:
        zero_state.memory_limit.expect(zero_state, len(batches))
    calls = [functools.partial(_checked_loss, loss_fn, batch) for batch in batches]
    losses: list[Tensor] = []

    def backward(own: list[Tensor]) -> None:
        more_follow = len(losses) + len(own) < len(calls) and not zero_state.coalescing
        with zero_state.no_sync() if more_follow else contextlib.nullcontext():
            torch.autograd.backward(own)
        losses.extend(loss.detach() for loss in own)

    if group_size == 1 or not _can_interleave(model, zero_state):
        for call in calls:
            backward([call()])
        return losses
    interleaver = Interleaver(model, zero_state)
    # Each forward restores Dynamo's settings as it ends, which is while the others still run.
    with _torch.tracing_settings(module_state_of(model).most_graphs):  # type: ignore[union-attr]
        try:
            for group in _groups(interleaver, zero_state, calls, group_size or len(calls)):
                with zero_state.by_layer(len(group)):
                    if len(group) == 1:
                        interleaver.run_alone(group[0])
                    else:
                        interleaver.run_together(group)
                    backward([each.loss for each in group])
        finally:
            interleaver.cancel()
    return losses


def _checked_loss(loss_fn: Callable[[Batch], Tensor], batch: Batch) -> Tensor:
    loss: Any = loss_fn(batch)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise UnsupportedError(f"loss_fn returned {found}. Return the loss as a scalar tensor.")
    return loss


def _can_interleave(model: nn.Module, zero_state: ZeroState) -> bool:
    """Whether groups would send less than the plain loop, and no hook would notice them."""
    config = zero_state.config
    if config.stage < 2 or config.capture == "model" or not torch.is_grad_enabled():
        return False
    hooks = (hook for module in model.modules() for hook in _torch.forward_hooks(module))
    origins = (getattr(h, "__module__", None) or "" for h in hooks if not _torch.is_hook_of_plan(h))
    has_hooks = not all(origin.startswith(_LIBRARIES) for origin in origins)
    has_hooks |= any(any(_torch.gradient_hooks(parameter)) for parameter in zero_state.params)
    if has_hooks or _torch.has_global_module_hooks():
        zero_state.compile_log.plain_loop("a hook of the script's would see them out of order")
        return False
    if not capture_by_blocks(model):
        zero_state.compile_log.plain_loop("the model has no stack of blocks")
        return False
    return True


def _groups(
    interleaver: Interleaver, zero_state: ZeroState, calls: Sequence[Any], most: int
) -> Iterator[list[MicroBatch]]:
    """Start the micro-batches in order, and yield each group as soon as it is complete."""

    def room_for(group: list[MicroBatch]) -> int:
        module, *inputs = max((each.call for each in group), key=_elements)
        if zero_state.memory_limit is None:
            return most
        if not module_state_of(module).is_root:  # type: ignore[union-attr]
            return 1
        size: int = interleaver.inside(
            group[0],
            lambda: zero_state.memory_limit.group_size(module, zero_state, inputs, most),  # type: ignore[union-attr]
        )
        # The ranks of a plan's mesh must run its collectives in one order.
        splits = filter(None, (spec.model_parallel for spec in zero_state.layout.specs))
        for split in {split.mesh: split for split in splits}.values():
            size = split.least(size)
        return size

    group: list[MicroBatch] = []
    for call in calls:
        new = interleaver.start(call)
        joins = group and not new.is_alone and new.call[0] is group[0].call[0]
        if group and not (joins and room_for([*group, new]) > len(group)):
            yield group
            group = []
        group.append(new)
        if new.is_alone or room_for(group) <= len(group):
            yield group
            group = []
    if group:
        yield group


def _elements(call: Any) -> int:
    return sum(leaf.numel() for leaf in _torch.tree_leaves(call[1:]) if isinstance(leaf, Tensor))
