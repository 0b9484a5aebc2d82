"""The cost model's symbols, and the bytes that follow from the layout alone."""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch

from zerograph.config import Config
from zerograph.schedule.nodes import Formula
from zerograph.sharding.backend_traits import GRADIENT_CODE, WEIGHT_CODE, Wire
from zerograph.sharding.layout import Layout, Slot, picked_columns
from zerograph.sharding.mesh import Span
from zerograph.sharding.placement import Tier

RANKS, BATCH, SEQUENCE = sympy.symbols("N B S", positive=True, integer=True)
BANDWIDTH, FLOP_RATE, HOST_BANDWIDTH, DISK_BANDWIDTH = sympy.symbols("W F H D", positive=True)

MEANINGS = {
    RANKS: "world size",
    BATCH: "micro-batch",
    SEQUENCE: "sequence length",
    BANDWIDTH: "bytes a second that a rank sends",
    FLOP_RATE: "FLOPs a second",
    HOST_BANDWIDTH: "bytes a second to or from the host",
    DISK_BANDWIDTH: "bytes a second to or from the disk",
}


class Point:
    """Values for the symbols. A step repeats a few formulas, so each is worked out once."""

    def __init__(self, values: Mapping[Any, float]) -> None:
        self.values = dict(values)
        self._exact = {symbol: sympy.sympify(value) for symbol, value in values.items()}
        self._known: dict[Formula, int] = {}

    def __call__(self, formula: Formula) -> int:
        if isinstance(formula, int):
            return formula
        if formula not in self._known:
            self._known[formula] = int(formula.xreplace(self._exact))
        return self._known[formula]


def total(terms: Iterable[Formula]) -> Formula:
    """The sum, at the cost of its distinct terms."""
    return sympy.Add(*(count * term for term, count in Counter(terms).items()))


class Sent(NamedTuple):
    """The bytes that a rank sends, and those of them that leave its node."""

    all: Formula = 0
    far: Formula = 0


def shard_elements(layout: Layout, slot: Slot) -> Formula:
    """Of rank 0, whose shard is the largest."""
    if not slot.travels:
        return slot.numel
    rows = sympy.ceiling(sympy.Integer(slot.shape[slot.dim]) / _ranks(layout, slot.spread.shards))
    return rows * slot.row_numel


def gather_bytes(layout: Layout, unit: int, near: bool) -> Sent:
    """What a rank sends to gather a unit, or with `near` to gather it from hpZ's shards."""
    members = layout.units[unit]
    slots = [slot for param in members.params if (slot := layout.slots[param]).travels]
    span = members.spread.near if near else members.spread.shards
    if near:
        piece = members.nbytes // span.size
    elif members.spread.quantized_weights:
        piece = WEIGHT_CODE.nbytes(slot.chunk for slot in slots)
    else:
        piece = total(shard_elements(layout, slot) * slot.dtype.itemsize for slot in slots)
    return _sum_up(layout, [(span, (_ranks(layout, span) - 1) * piece)])


def reduction_bytes(layout: Layout, wire: Wire, dtypes: Mapping[int, torch.dtype]) -> Sent:
    """What a rank sends to reduce these gradients of one unit."""

    def all_reduce(span: Span, elements: Formula, dtype: torch.dtype) -> tuple[Span, Formula]:
        ranks = _ranks(layout, span)
        return span, 2 * (ranks - 1) / ranks * elements * wire.dtype_summed(dtype).itemsize

    legs = []
    for param, dtype in dtypes.items():
        slot = layout.slots[param]
        spread, own = slot.spread, shard_elements(layout, slot)
        if not slot.sharded:
            legs.append(all_reduce(spread.holders, slot.numel, dtype))
        if not slot.travels:
            continue
        if spread.quantized_gradients:
            rows = spread.shards.size
            for hop in spread.hops:
                rows //= hop.size
                legs.append((hop, (hop.size - 1) * rows * GRADIENT_CODE.nbytes([slot.chunk])))
        else:
            padded = wire.padded or layout.units[slot.unit].packed
            sent = (_ranks(layout, spread.shards) - 1) * own if padded else slot.numel - own
            legs.append((spread.shards, sent * wire.dtype_sent(dtype).itemsize))
        if spread.copies.size > 1:
            legs.append(all_reduce(spread.copies, own, dtype))
    return _sum_up(layout, legs)


def secondary_bytes(layout: Layout) -> int:
    """What hpZ's shards take."""
    return sum(u.nbytes // u.spread.near.size for u in layout.units if u.spread.near.size > 1)


def _ranks(layout: Layout, span: Span) -> Formula:
    return RANKS if span.size == layout.world_size else sympy.Integer(span.size)


def _sum_up(layout: Layout, legs: Sequence[tuple[Span, Formula]]) -> Sent:
    """Each peer is taken to get an equal part."""

    @functools.cache
    def share_far(span: Span) -> Formula:
        nearby = min(span.size, -(-layout.node_size // span.stride))
        return sympy.Rational(span.size - nearby, max(1, span.size - 1))

    far = total(share_far(span) * sent for span, sent in legs if share_far(span))
    return Sent(total(sent for _, sent in legs), far)


def postponed_bytes(config: Config, slot: Slot) -> int:
    """The bytes of the other columns in a full shard, if the picked ones spread evenly."""
    if not config.zenflow or len(slot.shape) < 2 or not slot.numel:
        return 0
    picked = slot.chunk * picked_columns(config, slot) // math.prod(slot.shape[1:])
    return (slot.chunk - picked) * slot.master_dtype.itemsize


def model_states(
    layout: Layout,
    config: Config,
    trainable: frozenset[int],
    optimizer_states: int,
    tier: Tier = "device",
) -> dict[str, Formula]:
    """What the stage holds by definition on one tier, by kind."""
    kinds: dict[str, list[Formula]] = {
        kind: [] for kind in ("parameters", "optimizer", "gradients", "weights")
    }

    def add(kind: str, where: Tier, nbytes: Formula) -> None:
        kinds[kind] += [nbytes] if where == tier else []

    for param, slot in enumerate(layout.slots):
        home, elements = slot.home, shard_elements(layout, slot)
        stored = slot.master_dtype if param in trainable else slot.dtype
        own = elements * stored.itemsize
        add("parameters", home.master, own)
        if param in trainable:
            postponed = postponed_bytes(config, slot)
            add("optimizer", home.state, optimizer_states * own)
            if config.zenflow and home.state != "device":
                # The picked columns' moments, and an update that waits to be installed.
                waiting = postponed * config.overlap_step
                add("optimizer", "device", optimizer_states * (own - postponed) + waiting)
                add("gradients", "cpu", postponed + waiting)
            if config.stage < 2:
                add("gradients", "device", slot.numel * slot.grad_dtype.itemsize)
            if config.stage >= 2 or home.gradient != "device":
                add("gradients", home.gradient, elements * slot.grad_dtype.itemsize)
        # At stage 0 a master that needs no cast is its own weight.
        if config.stage in (1, 2) or (config.stage == 0 and stored != slot.dtype):
            add("weights", "device", slot.nbytes)
    add("weights", "device", secondary_bytes(layout) + mirror_bytes(layout))
    return {kind: total(terms) for kind, terms in kinds.items()}


def mirror_bytes(layout: Layout) -> Formula:
    """What the device keeps of the masters that went to the host with their optimizer."""
    mirrored = (slot for slot in layout.slots if slot.home.mirrored)
    return total(shard_elements(layout, slot) * slot.dtype.itemsize for slot in mirrored)
