"""Runs a model's blocks as one graph each, or else under a memory limit checkpointed as a whole.

A block that is one graph recomputes inside that graph's backward, which runs no Python again. One
that breaks its graph, or runs eagerly, saves everything or goes under `torch.utils.checkpoint`.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from zerograph import _torch
from zerograph.capture.adapter import Adapter
from zerograph.forward_context import Block
from zerograph.memory.block_costs import MeasuredCosts, input_bytes
from zerograph.schedule.plan import Level
from zerograph.state import ZeroState

# Runs the block on these arguments and keyword arguments.
Run = Callable[[Any, Any], Any]
# A larger buffer, such as a packed weight, is not copied. Only its version counter is watched.
MOST_COPIED_ELEMENTS = 2**20


def run_as_one_graph(
    zero_state: ZeroState, block: Block, run: Callable[[], Any]
) -> tuple[list[Any], str | None]:
    """Return a list with the block's output if it has run, and why it is no single graph, if so.

    Dynamo finds a graph break while it traces, before any of the block's code has run.
    """
    context, eager_reads = zero_state.context, len(zero_state.read_eagerly)
    with context.in_block(block):
        try:
            with _torch.error_on_graph_break():
                output = [run()]
        except _torch.tracing_errors() as error:
            if context.block is None:
                raise
            return [], " ".join(line.strip() for line in str(error).splitlines()[:2])
    return output, None if len(zero_state.read_eagerly) == eager_reads else "it runs eagerly"


class WholeBlock:
    """A block that is no single graph, with what it has been measured to save."""

    def __init__(self, zero_state: ZeroState, name: str) -> None:
        self._name = name
        specs = zero_state.layout.specs
        own = [p for p, spec in enumerate(specs) if spec.name.startswith(f"{name}.")]
        self._params, self._elements = own, sum(specs[p].numel for p in own)
        # A recomputation repeats the block's own collectives, so all ranks must make it.
        has_collectives = zero_state.splits_experts or any(specs[p].model_parallel for p in own)
        self._costs = MeasuredCosts(may_save=not has_collectives)

    def run(
        self,
        zero_state: ZeroState,
        adapter: Adapter,
        block: nn.Module,
        run: Run,
        repeat: Run,
        arguments: tuple[Any, Any],
    ) -> Any:
        """Run the block at the level that the limit chooses. `repeat` runs it in a backward."""
        limit, leaves = zero_state.memory_limit, _torch.tree_leaves(arguments)
        assert limit is not None
        size = input_bytes(leaves)
        first = next((leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.dim()), None)
        flops = 0 if first is None else 2 * self._elements * first.shape[:-1].numel()
        call = limit.begin_graph(self._name, size, self._costs, (size, flops), self._params)
        with zero_state.context.in_block(None):
            if call is None or call.option.level is Level.EVERYTHING:
                output = run(*arguments)
            else:

                def measured(args: Any, kwargs: Any) -> None:
                    before = limit.device.measure()
                    # A checkpoint ends its recomputation with an exception.
                    try:
                        repeat(args, kwargs)
                    finally:
                        self._costs.note(size, limit.device.measure() - before)

                offloading = zero_state.runtime.activations.offloading(call.option.offloads)
                output = _checkpointed(adapter, block, run, measured, arguments, offloading)
        if call is not None:
            nodes = {t.grad_fn for t in _torch.tree_leaves(output) if isinstance(t, Tensor)}
            nodes -= {None, *(leaf.grad_fn for leaf in leaves if isinstance(leaf, Tensor))}
            limit.end_block(self._name, call, list(nodes), is_graph=False)
        return output


def _checkpointed(
    adapter: Adapter,
    block: nn.Module,
    run: Run,
    repeat: Run,
    arguments: tuple[Any, Any],
    offloading: contextlib.AbstractContextManager[None],
) -> Any:
    """Run a block under a checkpoint whose recomputation leaves no trace in the model."""
    leaves, structure = _torch.tree_flatten(adapter.arguments_to_repeat(block, *arguments))
    # The checkpoint keeps the tensors, so that they can wait on the host.
    others = [None if isinstance(leaf, Tensor) else [leaf] for leaf in leaves]
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    state, pending = _BlockState(block), [(run, arguments)]

    def function(*saved: Tensor) -> Any:
        if pending:
            first, given = pending.pop()
            output = first(*given)
            state.drop_unedited()
            return output
        remaining = iter(saved)
        again = [next(remaining) if other is None else other[0] for other in others]
        with state.restored():
            return repeat(
                *adapter.arguments_to_repeat(block, *_torch.tree_unflatten(again, structure))
            )

    with offloading:
        return checkpoint(function, *tensors, use_reentrant=False)


class _BlockState:
    """A block's attributes and buffers, as its forward found them."""

    def __init__(self, block: nn.Module) -> None:
        modules = list(block.modules())
        self._tables: list[dict[str, Any]] = [
            *map(vars, modules),
            *map(_torch.own_buffers, modules),
        ]
        self._entries = [_with_own_lists(table) for table in self._tables]
        small = (buffer for buffer in block.buffers() if buffer.numel() <= MOST_COPIED_ELEMENTS)
        self._values = {id(b): (b, _torch.version(b), b.detach().clone()) for b in small}
        # The kernel of a batch norm writes past the version counters.
        self._statistics = running_statistics(block)
        # So does an edit through `data`, which copy-on-write shows without a wait for the GPU.
        self._watched = [b for b, _, _ in self._values.values() if type(b) is Tensor]
        self._were_written = list(filter(_torch.may_be_written, self._watched))
        _torch.watch_all_for_writes(self._watched)

    def drop_unedited(self) -> None:
        """Keep the values of only those buffers that the forward has edited."""
        written = self._statistics | set(map(id, filter(_torch.may_be_written, self._watched)))
        self._values = {
            key: (buffer, version, values)
            for key, (buffer, version, values) in self._values.items()
            if key in written or _torch.version(buffer) != version
        }
        # `accumulate` watches the same buffers, and must still see the earlier edits.
        for buffer in self._were_written:
            _torch.count_as_written(buffer)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Give the block copies of that state for a while."""
        current = list(map(dict, self._tables))
        for table, entries in zip(self._tables, self._entries, strict=True):
            table.update(_with_own_lists(entries))
            edited = (name for name, value in entries.items() if id(value) in self._values)
            table.update({name: self._values[id(entries[name])][2].clone() for name in edited})
        try:
            yield
        finally:
            for table, entries in zip(self._tables, current, strict=True):
                for name in table.keys() - entries.keys():
                    del table[name]
                table.update(entries)


def running_statistics(model: nn.Module) -> set[int]:
    """Return the ids of batch norm's buffers, which a training forward writes and never reads."""
    norms = (m for m in model.modules() if m.training and vars(m).get("track_running_stats"))
    return {id(buffer) for norm in norms for buffer in _torch.own_buffers(norm).values()}


def _with_own_lists(table: dict[str, Any]) -> dict[str, Any]:
    """Copy a module's attributes, with the lists and dicts that its forward may add to."""
    return {
        name: value.copy() if type(value) in (list, dict) and not name.startswith("_") else value
        for name, value in table.items()
    }
