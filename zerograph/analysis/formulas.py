"""The cost model's symbols, and the bytes that follow from the layout alone."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, get_args

import sympy
import torch

from zerograph.config import Config
from zerograph.schedule.nodes import Formula
from zerograph.sharding.backend_traits import GRADIENT_FORMAT, WEIGHT_FORMAT, BackendTraits
from zerograph.sharding.footprint import OptimizerFootprint
from zerograph.sharding.layout import Layout, ParamSpec, Tier, picked_columns
from zerograph.sharding.mesh import MeshDim

RANKS, BATCH, SEQUENCE = sympy.symbols("N B S", positive=True, integer=True)
BANDWIDTH, FLOP_RATE, HOST_BANDWIDTH, DISK_BANDWIDTH = sympy.symbols("W F H D", positive=True)
INTER_NODE_BANDWIDTH, LATENCY = sympy.symbols("X L", positive=True)
MEMORY_BANDWIDTH, EXPERT_LATENCY = sympy.symbols("M K", positive=True)

MEANINGS = {
    RANKS: "world size",
    BATCH: "micro-batch",
    SEQUENCE: "sequence length",
    BANDWIDTH: "bytes a second that a rank sends",
    INTER_NODE_BANDWIDTH: "bytes a second that a rank sends to other nodes",
    LATENCY: "seconds that a collective takes beyond its bytes",
    FLOP_RATE: "FLOPs a second",
    MEMORY_BANDWIDTH: "bytes a second that experts' products move in the device's memory",
    EXPERT_LATENCY: "seconds that each expert adds to a grouped product",
    HOST_BANDWIDTH: "bytes a second to or from the host",
    DISK_BANDWIDTH: "bytes a second to or from the disk",
}

# The ranks of one collective, and the bytes that a rank sends in it.
Stage = tuple[MeshDim, Formula]


class Point:
    """Values for the symbols. A step repeats a few formulas, so each is worked out once."""

    def __init__(self, values: Mapping[Any, float]) -> None:
        self.values = dict(values)
        exact = {symbol: sympy.sympify(value) for symbol, value in values.items()}
        self._monomial = functools.cache(lambda term: _plain(term.xreplace(exact)))
        self._known: dict[Formula, int] = {}

    def __call__(self, formula: Formula) -> int:
        if isinstance(formula, int):
            return formula
        if (value := self._known.get(formula)) is None:
            terms = (factor * self._monomial(term) for term, factor in _terms(formula))
            value = self._known[formula] = int(sum(terms))
        return value


@functools.lru_cache(1 << 14)
def _terms(formula: Formula) -> list[tuple[Formula, Formula]]:
    """Split a formula into its monomials, of which a step has only a few distinct ones."""
    return [(term, _plain(factor)) for term, factor in formula.as_coefficients_dict().items()]


def _plain(number: Formula) -> Formula:
    """Python's integers are much faster than sympy's."""
    return int(number) if number.is_Integer else number


def total(terms: Iterable[Formula]) -> Formula:
    """Add up formulas, with one sympy term for each distinct one."""
    return sympy.Add(*(count * term for term, count in Counter(terms).items()))


class Sent(NamedTuple):
    """The bytes that a rank sends."""

    sent: Formula = 0
    far: Formula = 0  # the part that is for ranks on other nodes
    # The bytes on its own link to other nodes. NCCL's rings carry each byte into a node once, and
    # spread that over the links of the node's ranks.
    crossing: Formula = 0


def shard_elements(layout: Layout, spec: ParamSpec) -> Formula:
    """Count the elements in rank 0's shard, which is the largest."""
    if not spec.travels:
        return spec.numel
    return _share(spec.shape[spec.dim], spec.row_numel, _ranks(layout, spec.sharding.shard_group))


@functools.lru_cache(1024)
def _share(rows: int, row_numel: int, ranks: Formula) -> Formula:
    return sympy.ceiling(rows / ranks) * row_numel


class Traffic:
    """What a rank sends in a layout's collectives. A search asks for each many times."""

    def __init__(self, layout: Layout, traits: BackendTraits) -> None:
        self.gather = functools.cache(functools.partial(_gather_bytes, layout, traits))
        self.reduction = functools.cache(functools.partial(_reduction_bytes, layout, traits))


def _gather_bytes(layout: Layout, traits: BackendTraits, unit: int, from_secondary: bool) -> Sent:
    """What a rank sends to gather a unit, from the masters' shards or from hpZ's."""
    members = layout.units[unit]
    specs = [spec for param in members.params if (spec := layout.specs[param]).travels]
    mesh_dim = members.sharding.secondary_group if from_secondary else members.sharding.shard_group
    if from_secondary:
        piece = members.nbytes // mesh_dim.size
    elif members.sharding.quantized_weights:
        piece = WEIGHT_FORMAT.nbytes(spec.chunk for spec in specs)
    else:
        piece = total(shard_elements(layout, spec) * spec.dtype.itemsize for spec in specs)
    return sent_in(layout, traits, [(mesh_dim, (_ranks(layout, mesh_dim) - 1) * piece)])


def _reduction_bytes(
    layout: Layout, traits: BackendTraits, dtypes: Iterable[tuple[int, torch.dtype]]
) -> Sent:
    """What a rank sends to reduce these gradients of one unit."""

    def all_reduce(mesh_dim: MeshDim, elements: Formula, dtype: torch.dtype) -> Stage:
        ranks = _ranks(layout, mesh_dim)
        return mesh_dim, 2 * (ranks - 1) / ranks * elements * traits.dtype_summed(dtype).itemsize

    stages = []
    for param, dtype in dtypes:
        spec = layout.specs[param]
        sharding, own = spec.sharding, shard_elements(layout, spec)
        if not spec.sharded:
            stages.append(all_reduce(sharding.data_parallel_group, spec.numel, dtype))
        if not spec.travels:
            continue
        if sharding.quantized_gradients:
            rows = sharding.shard_group.size
            for hop in sharding.hops:
                rows //= hop.size
                stages.append((hop, (hop.size - 1) * rows * GRADIENT_FORMAT.nbytes([spec.chunk])))
        else:
            # A gradient that is copied before it is sent travels with its buffer's padding.
            copied = layout.units[spec.unit].single_message or traits.needs_staging(spec, dtype)
            padded = traits.padded or copied
            sent = (_ranks(layout, sharding.shard_group) - 1) * own if padded else spec.numel - own
            stages.append((sharding.shard_group, sent * traits.dtype_sent(dtype).itemsize))
        if sharding.replicate_group.size > 1:
            stages.append(all_reduce(sharding.replicate_group, own, dtype))
    return sent_in(layout, traits, stages)


def _ranks(layout: Layout, mesh_dim: MeshDim) -> Formula:
    return RANKS if mesh_dim.size == layout.world_size else sympy.Integer(mesh_dim.size)


def sent_in(layout: Layout, traits: BackendTraits, stages: Sequence[Stage]) -> Sent:
    """Add up what a rank sends in these stages. Each peer is taken to get an equal part."""
    far, crossing = [], []
    for (mesh_dim, sent), count in Counter(stages).items():
        nearby = min(mesh_dim.size, -(-layout.node_size // mesh_dim.stride))
        if nearby < mesh_dim.size:
            far.append(count * sent * sympy.Rational(mesh_dim.size - nearby, mesh_dim.size - 1))
            crossing.append(count * sent * sympy.Rational(1, nearby) if traits.sums else far[-1])
    return Sent(total(sent for _, sent in stages), total(far), total(crossing))


def exchanging_ranks(layout: Layout, config: Config) -> int:
    """Count the ranks among which the segments' own collectives exchange tokens.

    The bytes of tensor parallelism cannot be told from those, and are taken to stay in the node.
    """
    splits = (spec.model_parallel for spec in layout.specs if spec.model_parallel)
    experts = (split.ep_size for split in splits if split.ep_size == split.mesh.size())
    return max([config.sequence_parallel_size, *experts])


def sent_by_segment(layout: Layout, ranks: int, nbytes: Formula) -> Sent:
    """Describe a segment's own collectives, which leave the node only if it has fewer ranks."""
    if ranks <= layout.node_size:
        return Sent(nbytes)
    far = nbytes * sympy.Rational(ranks - layout.node_size, ranks - 1)
    return Sent(nbytes, far, far)


def postponed_bytes(config: Config, spec: ParamSpec) -> int:
    """Return the bytes of ZenFlow's unpicked columns in a shard, if the picks spread evenly."""
    if not config.zenflow or len(spec.shape) < 2 or not spec.numel:
        return 0
    picked = spec.chunk * picked_columns(config, spec) // math.prod(spec.shape[1:])
    return (spec.chunk - picked) * spec.master_dtype.itemsize


def model_states(
    layout: Layout, config: Config, trainable: frozenset[int], optimizer_states: OptimizerFootprint
) -> dict[Tier, dict[str, Formula]]:
    """Return the bytes of parameters, gradients and optimizer state on each tier."""
    terms: dict[tuple[str, Tier], list[Formula]] = defaultdict(list)

    def add(kind: str, tier: Tier, nbytes: Formula) -> None:
        terms[kind, tier].append(nbytes)

    for param, spec in enumerate(layout.specs):
        placement, elements = spec.placement, shard_elements(layout, spec)
        stored = spec.master_dtype if param in trainable else spec.dtype
        own = elements * stored.itemsize
        add("parameters", placement.master, own)
        if param in trainable:
            postponed = postponed_bytes(config, spec)
            moments = 0 if param in optimizer_states.tensors else optimizer_states.moments
            add("optimizer", placement.state, moments * own)
            for state in optimizer_states.tensors.get(param, ()):
                nbytes = shard_elements(layout, state) * state.master_dtype.itemsize
                add("optimizer", placement.state, nbytes)
            if config.zenflow and placement.state != "device":
                # The picked columns' moments, and an update that waits to be installed.
                waiting = postponed * config.overlap_step
                add("optimizer", "device", moments * (own - postponed) + waiting)
                add("gradients", "cpu", postponed + waiting)
            if config.stage < 2:
                add("gradients", "device", spec.numel * spec.grad_dtype.itemsize)
            if config.stage >= 2 or placement.gradient != "device":
                add("gradients", placement.gradient, elements * spec.grad_dtype.itemsize)
        # At stage 0 a master that needs no cast is its own weight.
        if config.stage in (1, 2) or (config.stage == 0 and stored != spec.dtype):
            add("weights", "device", spec.nbytes)
    add("weights", "device", weight_shard_bytes(layout))
    kinds = "parameters", "optimizer", "gradients", "weights"
    return {tier: {kind: total(terms[kind, tier]) for kind in kinds} for tier in get_args(Tier)}


def weight_shard_bytes(layout: Layout) -> Formula:
    """Return the bytes of hpZ's secondary shards, and the device's mirrors of offloaded masters."""
    groups = ((unit.nbytes, unit.sharding.secondary_group.size) for unit in layout.units)
    mirrored = (spec for spec in layout.specs if spec.placement.mirrored)
    mirrors = total(shard_elements(layout, spec) * spec.dtype.itemsize for spec in mirrored)
    return mirrors + sum(nbytes // ranks for nbytes, ranks in groups if ranks > 1)
