"""Traces two blocks of each kind in a long stack, and its last, and repeats their segments.

The first block of a kind makes and frees what all of them share, such as a mask, and the stack's
last one hands on to other code. So the second of a kind is the *template* for those that are
skipped. A segment may hold some small parameters of a neighbour, which are matched by their names.
"""

import contextlib
import itertools
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx, nn

from zerograph import _torch
from zerograph.analysis.formulas import Point
from zerograph.passes import ir
from zerograph.schedule.nodes import Compute, Direction
from zerograph.sharding.layout import Layout

_FEWEST_BLOCKS = 8
# A skipped block's buffers count as freed but not as saved, and are as small as this share.
_MOST_DRIFT = 1e-3


class NotRegular(Exception):
    """The blocks are not used as a plain chain, so all of them must be traced."""


@dataclass(frozen=True)
class Fold:
    """A run of blocks, of which some are skipped. Blocks are known by their positions in it."""

    layout: Layout
    blocks: Sequence[nn.Module]
    params: Sequence[Mapping[str, int]]  # each block's, by name
    templates: Mapping[int, int]  # for each block that is skipped, the one that stands for it
    is_mixed: bool  # whether the blocks are of several kinds

    @property
    def skipped_params(self) -> list[int]:
        return [param for block in self.templates for param in self.params[block].values()]

    @contextlib.contextmanager
    def skipping(self) -> Iterator[None]:
        """Make each skipped block return the output before it, and check that the blocks chain."""
        latest: list[Any] = [None]
        handed: list[Any] = []  # for each call, what the block before has handed it

        def call(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
            index, template = indices[block], self.templates.get(indices[block])
            first = next((t for t in _torch.tree_leaves(latest[0]) if isinstance(t, Tensor)), None)
            is_taken = any(first is leaf for leaf in _torch.tree_leaves((args, kwargs)))
            if index != len(handed) or (index and (first is None or not is_taken)):
                raise NotRegular
            handed.append(None if first is None else (str(first.shape), first.requires_grad))
            if template is None:
                latest[0] = bases[index].__call__(block, *args, **kwargs)
            elif not handed[index] == handed[template] == handed[template + 1]:
                raise NotRegular
            return latest[0]

        indices = {block: index for index, block in enumerate(self.blocks)}
        bases = list(map(type, self.blocks))
        watched = {base: type(base.__name__, (base,), {"__call__": call}) for base in set(bases)}
        with contextlib.ExitStack() as undo:
            for block, base in zip(self.blocks, bases, strict=True):
                undo.callback(setattr, block, "__class__", base)
                block.__class__ = watched[base]
            yield
        if len(handed) not in (0, len(self.blocks)):
            raise NotRegular

    def unfold(self, graph: fx.Graph, direction: Direction) -> fx.Graph:
        """The cut graph with segments for the skipped blocks. Its values are a plain chain."""
        place = {p: (b, name) for b, own in enumerate(self.params) for name, p in own.items()}
        traced = [block for block in range(len(self.blocks)) if block not in self.templates]
        before, after = dict(itertools.pairwise(traced[::-1])), dict(itertools.pairwise(traced))

        def block_of(compute: fx.Node) -> int | None:
            large = params_of(compute, self.layout, packed=False)
            return next((place[param][0] for param in large if param in place), None)

        def moved(params: Any, move: Mapping[Any, int]) -> tuple[int, ...]:
            places = ((param, *place.get(param, (-1, ""))) for param in params)
            try:
                return tuple(self.params[move[b]][n] if b in move else p for p, b, n in places)
            except KeyError:
                raise NotRegular from None

        runs = [(b, list(run)) for b, run in itertools.groupby(ir.calls(graph, Compute), block_of)]
        found = {block: computes for block, computes in runs if block is not None}
        if not found:
            # Such as a vision tower, where the inputs are text.
            return graph
        is_interrupted = len(found) < sum(block is not None for block, _ in runs)
        if is_interrupted or (direction == "forward" and len(found) < len(traced)):
            raise NotRegular

        moves: list[tuple[fx.Node, dict[int | None, int]]] = []
        for block, computes in runs:
            if block is None:
                moves += [(compute, {}) for compute in computes]
                continue
            # A traced block is followed by the skipped ones up to the next.
            for own in range(block, after.get(block, block + 1))[
                :: 1 if direction == "forward" else -1
            ]:
                source = self.templates.get(own, own)
                move = {before.get(source): own - 1, source: own, after.get(source): own + 1}
                moves += [(compute, move) for compute in found.get(source, ())]

        chain = fx.Graph()
        value = chain.placeholder("value")
        for compute, move in moves:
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


def check_growth(traced: Sequence[fx.Graph], unfolded: Sequence[fx.Graph], point: Point) -> None:
    """Raise unless the skipped blocks' backwards free what their forwards have saved.

    They may not where a template's neighbours begin or end otherwise than a skipped block's.
    """
    before, after = (
        [point(node.meta["cost"]().growth) for graph in graphs for node in ir.calls(graph, Compute)]
        for graphs in (traced, unfolded)
    )
    if abs(sum(after) - sum(before)) > _MOST_DRIFT * sum(map(abs, after)):
        raise NotRegular


def params_of(compute: fx.Node, layout: Layout, *, packed: bool) -> list[int]:
    """List a segment's small parameters, which may be the next block's, or its other ones."""
    params = (param for name in ir.PARAMETER_FIELDS for param in ir.field(compute, name))
    return [p for p in params if layout.units[layout.specs[p].unit].packed == packed]


def find_folds(model: nn.Module, layout: Layout) -> list[Fold]:
    """Find the long runs of blocks that have their own units, and of which many are alike."""
    number = {parameter: param for param, parameter in enumerate(model.parameters())}

    def own_params(block: nn.Module) -> dict[str, int]:
        return {name: number[parameter] for name, parameter in block.named_parameters()}

    def has_own_units(block: nn.Module) -> bool:
        params = set(own_params(block).values())
        units = {layout.specs[param].unit for param in params} - layout.packed_units
        is_tied = any(len(layout.specs[param].names) > 1 for param in params)
        is_shared = not all(params.issuperset(layout.units[unit].params) for unit in units)
        return bool(units) and not is_tied and not is_shared

    def kind(block: nn.Module) -> Hashable:
        specs = ((n, layout.specs[number[p]], p.requires_grad) for n, p in block.named_parameters())
        return type(block), *((name, s.shape, s.dtype, trains) for name, s, trains in specs)

    folds: list[Fold] = []
    inside: set[nn.Module] = set()
    for stack in model.modules():
        if not isinstance(stack, nn.ModuleList | nn.Sequential) or stack in inside:
            continue
        for blocks in (list(run) for can, run in itertools.groupby(stack, has_own_units) if can):
            alike = defaultdict(list)
            for position, block in enumerate(blocks):
                alike[kind(block)].append(position)
            templates = {block: own[1] for own in alike.values() for block in own[2:]}
            templates.pop(len(blocks) - 1, None)
            if templates and len(blocks) >= _FEWEST_BLOCKS:
                params = list(map(own_params, blocks))
                folds.append(Fold(layout, blocks, params, templates, is_mixed=len(alike) > 1))
                inside.update(module for block in blocks for module in block.modules())
    return folds
