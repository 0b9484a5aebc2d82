"""Reads the blocks' costs off a trace, and mixes the traces of several levels block by block."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import fx

from zerograph.analysis.formulas import Point
from zerograph.memory.choose import LevelCosts
from zerograph.passes import ir
from zerograph.passes.offload import Activations
from zerograph.planning.planner import SegmentedGraph
from zerograph.schedule.nodes import Compute, Cost, Direction
from zerograph.sharding.layout import Layout


class Call(NamedTuple):
    """The forward or the backward of one call of a block, or of the code between two blocks."""

    direction: Direction
    block: str  # empty for code outside the blocks
    number: int  # among that block's calls, in the forward's order

    @property
    def backward(self) -> "Call":
        return self._replace(direction="backward")


# Each call's segments, in the order in which they run.
Calls = Mapping[Call, Sequence[fx.Node]]


def find_calls(
    graphs: Sequence[SegmentedGraph], layout: Layout, blocks: Mapping[int, str]
) -> Calls:
    """Group the segments by block, given the block of each parameter that has one."""

    def block_of(compute: fx.Node) -> str:
        params = [param for name in ir.PARAMETER_FIELDS for param in ir.field(compute, name)]
        # A segment may also read small parameters of the next block.
        large = [param for param in params if not layout.units[layout.specs[param].unit].packed]
        return next((blocks.get(param, "") for param in large or params), "")

    calls, counts = {}, Counter[str]()
    for cut in graphs:
        for block, computes in itertools.groupby(ir.calls(cut.graph, Compute), block_of):
            counts[block] += cut.direction == "forward"
            calls[Call(cut.direction, block, counts[block])] = list(computes)
            counts[block] -= cut.direction == "backward"
    return calls


def costs_of(calls: Calls, point: Point, group_size: int) -> dict[Call, LevelCosts]:
    """Return the costs of each block's forward that has a backward, for a group of this size."""
    costs = {}
    for call in calls:
        if call.block and call.direction == "forward" and call.backward in calls:
            forward, backward = _joined(calls[call]), _joined(calls[call.backward])
            saved = point(forward.growth)
            costs[call] = LevelCosts(
                group_size * saved,
                max(map(point, forward.peaks)) - saved,
                max(map(point, backward.peaks)),
                group_size * point(forward.flops),
                group_size * point(backward.recomputed or 0),
            )
    return costs


def with_options(
    graphs: Sequence[SegmentedGraph],
    calls: Calls,
    chosen: Mapping[Call, tuple[Calls, bool]],
    offloads_all: bool,
) -> Iterator[SegmentedGraph]:
    """Copy a trace's graphs, with each chosen block's costs from the trace of its own level.

    A level changes no collective, so the segments themselves stay. Only the blocks that are chosen
    to offload keep their list of activations, unless all code offloads.
    """
    metas: list[dict[str, Any]] = []
    for call, computes in calls.items():
        source, offloads = chosen.get(call._replace(direction="forward"), (calls, False))
        parts: list[Sequence[fx.Node]] = [[compute] for compute in source[call]]
        if len(parts) != len(computes):
            parts = [source[call], *[()] * (len(computes) - 1)]
        for part in parts:
            metas.append({"cost": functools.cache(functools.partial(_joined, part))})
            sizes = [c.meta["activations"].nbytes for c in part if "activations" in c.meta]
            if sizes and (offloads or offloads_all):
                metas[-1]["activations"] = Activations((), sum(sizes))
    remaining = iter(metas)
    for cut in graphs:
        for compute in ir.calls(graph := ir.copy_of(cut.graph), Compute):
            compute.meta = next(remaining)
        yield SegmentedGraph(graph, cut.direction)


def _joined(computes: Sequence[fx.Node]) -> Cost:
    """Return the cost of segments that run one after the other."""
    costs: list[Cost] = [compute.meta["cost"]() for compute in computes]
    cost, *others = costs or [Cost()]
    for own in others:
        cost = cost._replace(
            flops=cost.flops + own.flops,
            peaks=(*cost.peaks, *(cost.growth + peak for peak in own.peaks)),
            growth=cost.growth + own.growth,
            recomputed=(cost.recomputed or 0) + (own.recomputed or 0) or None,
            sent=cost.sent + own.sent,
        )
    return cost
