"""Traces five blocks of a long stack of equal ones, and repeats the middle one's segments.

The blocks at the ends differ from the rest in what they hand on, and a segment may hold some
small parameters of a neighbour. So the third is the first with plain blocks on both sides. Where
kinds of blocks alternate, one period of them counts as a block.
"""

import contextlib
import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx, nn

from zerograph import _torch
from zerograph.passes import ir
from zerograph.schedule.nodes import Compute, Direction
from zerograph.sharding.layout import Layout

_TEMPLATE = 2
_FEWEST_BLOCKS = 8
_LONGEST_PERIOD = 8


class NotRegular(Exception):
    """The blocks are not used as a plain chain, so all of them must be traced."""


@dataclass(frozen=True)
class Fold:
    """A run of equal periods of blocks, with each period's parameters."""

    layout: Layout
    blocks: Sequence[nn.Module]
    params: Sequence[tuple[int, ...]]

    @property
    def skipped_params(self) -> list[int]:
        return [param for params in self.params[_TEMPLATE + 1 : -2] for param in params]

    @contextlib.contextmanager
    def skipping(self) -> Iterator[None]:
        """Make the blocks behind the template return its output, and check that they chain."""
        order: list[int] = []
        latest: list[Any] = [None]

        def call(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
            index = indices[block]
            handed_on = [t for t in _torch.tree_leaves(latest[0]) if isinstance(t, Tensor)][:1]
            taken = _torch.tree_leaves((args, kwargs))
            if order and not any(ours is theirs for ours in handed_on for theirs in taken):
                raise NotRegular
            order.append(index)
            if not _TEMPLATE < index // period < len(self.params) - 2:
                latest[0] = bases[index].__call__(block, *args, **kwargs)
            return latest[0]

        indices = {block: index for index, block in enumerate(self.blocks)}
        bases, period = list(map(type, self.blocks)), len(self.blocks) // len(self.params)
        watched = {base: type(base.__name__, (base,), {"__call__": call}) for base in set(bases)}
        with contextlib.ExitStack() as undo:
            for block, base in zip(self.blocks, bases, strict=True):
                undo.callback(setattr, block, "__class__", base)
                block.__class__ = watched[base]
            yield
        if order and order != list(range(len(self.blocks))):
            raise NotRegular

    def unfold(self, graph: fx.Graph, direction: Direction) -> fx.Graph:
        """The cut graph with segments for the skipped blocks. Its values are a plain chain."""
        place = {p: (b, i) for b, params in enumerate(self.params) for i, p in enumerate(params)}
        after = len(self.params) - 2

        def block_of(compute: fx.Node) -> int | None:
            large = params_of(compute, self.layout, packed=False)
            return next((place[param][0] for param in large if param in place), None)

        def moved(params: Any, move: dict[int, int]) -> tuple[int, ...]:
            places = ((param, *place.get(param, (-1, 0))) for param in params)
            return tuple(self.params[move[b]][i] if b in move else p for p, b, i in places)

        runs = [(b, list(run)) for b, run in itertools.groupby(ir.calls(graph, Compute), block_of)]
        found = [block for block, _ in runs]
        if all(block is None for block in found):
            # Such as a vision tower, where the inputs are text.
            return graph
        if found.count(_TEMPLATE) > 1 or (direction == "forward" and _TEMPLATE not in found):
            raise NotRegular

        chain = fx.Graph()
        value = chain.placeholder("value")
        for block, computes in runs:
            moves: list[dict[int, int]] = [{_TEMPLATE: after - 1} if block == after else {}]
            if block == _TEMPLATE:
                moves = [
                    {_TEMPLATE - 1: index - 1, _TEMPLATE: index, after: index + 1}
                    for index in range(_TEMPLATE, after)
                ][:: 1 if direction == "forward" else -1]
            for move, compute in itertools.product(moves, computes):
                fields: Any = {n: moved(ir.field(compute, n), move) for n in ir.PARAMETER_FIELDS}
                copy = chain.call_function(Compute, (value,), fields)
                copy.meta["cost"] = compute.meta["cost"]
                if "activations" in compute.meta:
                    copy.meta["activations"] = compute.meta["activations"]._replace(positions=())
                value = chain.call_function(operator.getitem, (copy, 0))
                marker = ir.after(compute)
                while marker.target is ir.reduce:
                    chain.call_function(ir.reduce, (value, *moved(marker.args[1:2], move)))
                    marker = marker.next
        chain.output((value,))
        reduced = [marker.args[1] for marker in ir.calls(chain, ir.reduce)]
        if len(reduced) != len(set(reduced)):
            raise NotRegular
        return chain


def params_of(compute: fx.Node, layout: Layout, *, packed: bool) -> list[int]:
    """List a segment's small parameters, which may be the next block's, or its other ones."""
    params = (param for name in ir.PARAMETER_FIELDS for param in ir.field(compute, name))
    return [p for p in params if layout.units[layout.specs[p].unit].packed == packed]


def find_folds(model: nn.Module, layout: Layout) -> list[Fold]:
    """The long runs of blocks with one type, equal parameters, and their own units."""
    number = {parameter: param for param, parameter in enumerate(model.parameters())}

    def own_params(block: nn.Module) -> tuple[int, ...]:
        return tuple(number[parameter] for parameter in block.parameters())

    def kind(block: nn.Module) -> Any:
        specs = [layout.specs[param] for param in own_params(block)]
        if any(len(s.names) > 1 for s in specs) or all(layout.units[s.unit].packed for s in specs):
            return block
        frozen = [not parameter.requires_grad for parameter in block.parameters()]
        return type(block), [(spec.shape, spec.dtype) for spec in specs], frozen

    folds: list[Fold] = []
    inside: set[nn.Module] = set()
    for stack in model.modules():
        if isinstance(stack, nn.ModuleList | nn.Sequential) and stack not in inside:
            for period, run in _periodic_runs(list(map(kind, stack))):
                blocks = list(stack)[run]
                starts = range(0, len(blocks), period)
                params = [sum(map(own_params, blocks[i : i + period]), ()) for i in starts]
                units = [{layout.specs[param].unit for param in own} for own in params]
                shared = set.intersection(*units[:2])
                if all(layout.units[u].packed for u in shared):
                    folds.append(Fold(layout, blocks, params))
                    inside.update(module for block in blocks for module in block.modules())
    return folds


def _periodic_runs(kinds: list[Any]) -> Iterator[tuple[int, slice]]:
    """Yield the runs in which a pattern repeats often enough, each with the pattern's length."""
    start = 0
    while start < len(kinds):
        for period in range(1, _LONGEST_PERIOD + 1):
            stop = start + period
            while kinds[stop : stop + period] == kinds[start : start + period]:
                stop += period
            if stop - start >= _FEWEST_BLOCKS * period:
                yield period, slice(start, stop)
                start = stop
                break
        else:
            start += 1
