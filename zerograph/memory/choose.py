"""`choose`, which decides what spare memory buys, for a limit, a budget and `zerograph plan`.

It starts from the leanest plan, and buys in an order that does not depend on how much is free:

1. prefetch, and reductions that run beside compute;
2. richer levels for the blocks, those first that save most time for each byte;
3. logits that are computed in the forward;
4. kept and postponed units, with all that is left.

So more memory never takes more time to recompute, and never sends more.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from zerograph.memory.rates import Rates
from zerograph.schedule.nodes import LEAVING
from zerograph.schedule.plan import Level

# The share of a limit that is spent. The costs do not count every temporary of a kernel.
SHARE_SPENT = 0.98
_UNUSED = 0.06
# Repeating a pointwise op takes about as long as so many FLOPs, for each byte of its result.
_FLOPS_PER_BYTE = 4
# A transfer slows the compute that it hides behind by about this share of its own time.
_COPY_OVERHEAD = 0.05
# A block of fewer tokens gets no tiles, which add about this share of its forward to its time.
FEWEST_TILED, _TILE_OVERHEAD = 1024, 0.1
# Nor does one whose step is sure to stay under this share of the limit.
_ROOMY = 0.75
# Tiles must bring a block's own peak down to this share.
_TILED_SHARE = 0.9
# The rates are assumed, so groups of micro-batches must be predicted to gain at least this.
_LEAST_GAIN = 0.02


class LevelCosts(NamedTuple):
    """What one call of a block takes at one level, in bytes and FLOPs."""

    saved: int  # from its forward to its backward, with its input
    forward: int  # the most that its forward takes on top of that
    backward: int  # the same for its backward, with its weights' gradients
    flops: int = 0  # of its forward
    recomputed: int = 0  # the FLOPs that its backward repeats


BlockCosts = Mapping[Level, LevelCosts]


class Option(NamedTuple):
    """One way to run a block, with its bytes on the device."""

    level: Level
    offloads: bool
    saved: int
    forward: int
    backward: int
    seconds: float  # that it adds to the step


class Block(NamedTuple):
    """One call of a block. Its saved tensors live from its forward's interval to its backward's."""

    options: Sequence[Option]
    forward: int
    backward: int


class Choice(NamedTuple):
    """What the free memory has bought."""

    overlaps: bool
    options: list[Option]  # one for each block
    lazy_logits: bool
    free: np.ndarray  # the bytes that are left in each interval
    bought: np.ndarray  # and those that were spent
    binds: bool  # whether something was too dear. If not, `free` may buy kept and postponed units.


def needs_tiles(costs: LevelCosts, blocks: int, floor: int, limit: int) -> bool:
    """Whether so many blocks that save their inputs might not fit above this floor.

    Only then are tiles among their options, since the first step compiles the leanest of those.
    """
    return floor + blocks * costs.saved + 2 * costs.backward > _ROOMY * limit


def options_of(
    costs: BlockCosts, rates: Rates, may_offload: bool, offloads_anyway: bool = False
) -> list[Option]:
    """List a block's options from the leanest on. No later one recomputes more."""
    richest, plain = costs[min(costs)], costs.get(Level.INPUT)
    options: list[Option] = []
    for level in sorted(costs, reverse=True):
        own = costs[level]
        # A level that saves as much as another would only be one more graph to compile.
        is_between = level not in (min(costs), max(costs), Level.INPUT)
        if level is Level.TILES and plain is not None:
            # In a narrow block, the regions' whole results take more than the tiles spare.
            most = _TILED_SHARE * max(plain.forward, plain.backward)
            if max(own.forward, own.backward) > most:
                continue
        if is_between and own.saved in (options[-1].saved, richest.saved):
            continue
        if level < Level.INPUT and plain is not None:
            # A lower peak than that of the measured level may lie at a kernel's hidden temporaries.
            own = own._replace(backward=max(own.backward, plain.saved + plain.backward - own.saved))
        flops = own.recomputed + _FLOPS_PER_BYTE * max(0, richest.saved - own.saved)
        flops += int(_TILE_OVERHEAD * own.flops) * (level is Level.TILES)
        options.append(Option(level, False, *own[:3], flops / rates.flops))

    def offloaded(option: Option) -> Option:
        copying = option.saved / rates.host_bandwidth
        exposed = max(0, copying - richest.flops / rates.flops) + _COPY_OVERHEAD * copying
        # The copies of the blocks before are still in flight, and the next reload has begun.
        forward = option.forward + (1 + LEAVING) * option.saved
        backward = option.backward + 2 * option.saved
        return Option(option.level, True, 0, forward, backward, option.seconds + 2 * exposed)

    if offloads_anyway or not may_offload:
        return list(map(offloaded, options)) if offloads_anyway else options
    leanest, *richer = options
    # The results of matrix products would take too much of the host and its link.
    second = [offloaded(option) for option in richer if option.level is Level.ATTENTION]
    return [offloaded(leanest), min([leanest, *second], key=lambda o: o.seconds), *richer]


def choose(
    blocks: Sequence[Block],
    free: ArrayLike,
    overlap: ArrayLike = 0,
    logits: ArrayLike = 0,
    limit: float = math.inf,
) -> Choice:
    """Spend the free memory of one forward and backward, which is cut into intervals.

    Args:
        blocks: In the order of their forwards.
        free: The bytes that the leanest plan leaves free at the peak of each interval.
        overlap: What prefetch and overlapping reductions would add in each.
        logits: What logits that are not lazy would add in each.
        limit: The memory limit, of which little should go unused.
    """
    left = np.array(free, dtype=float, ndmin=1)
    chosen = [block.options[0] for block in blocks]
    # An interval that has been too small for one purchase pays for no smaller ones, which a larger
    # limit would take back, unless much of it would then go unused.
    is_full = np.zeros(len(left), dtype=bool)

    def buy(nbytes: ArrayLike, during: slice = slice(None)) -> bool:
        wanted = np.asarray(nbytes)
        is_closed = is_full[during] & (left[during] <= _UNUSED * limit)
        too_small = (wanted > 0) & (is_closed | (wanted > left[during]))
        if too_small.any():
            is_full[during] |= too_small
            return False
        left[during] -= wanted
        return True

    overlaps = buy(overlap)
    steps = sorted(
        (-gain, -position, step)
        for position, block in enumerate(blocks)
        for step, gain in enumerate(_gains(block.options), 1)
    )
    for _, position, step in steps:
        block, old = blocks[-position], chosen[-position]
        if old is block.options[step - 1]:
            new = block.options[step]
            nbytes = np.full(block.backward + 1 - block.forward, new.saved - old.saved)
            nbytes[0] += new.forward - old.forward
            nbytes[-1] += new.backward - old.backward
            if buy(nbytes, slice(block.forward, block.backward + 1)):
                chosen[-position] = new
    has_logits = not is_full.any() and buy(logits)
    return Choice(overlaps, chosen, not has_logits, left, free - left, not has_logits)


class Traffic(NamedTuple):
    """What one micro-batch takes when it runs alone and no unit is kept."""

    compute_seconds: float
    link_seconds: float
    kept_bytes: int  # what it would take beyond the window to keep and postpone all units
    most_budget: float = math.inf


def choose_group_size(
    blocks: Sequence[Block],
    free: ArrayLike,
    overlap: ArrayLike,
    micro_batches: int,
    bytes_of_group: Callable[[int], int],
    traffic: Traffic,
    rates: Rates,
) -> int:
    """Choose how many of a step's micro-batches pass each block together.

    Args:
        blocks, free, overlap: Those of one micro-batch, as for `choose`.
        micro_batches: How many there are.
        bytes_of_group: What a group of a size takes beyond one micro-batch, at the leanest plan.
        traffic: That of one micro-batch.
        rates: The device's.
    """

    def seconds(size: int) -> float:
        left = np.asarray(free) - (bytes_of_group(size) if size > 1 else 0)
        if size > 1 and left.min() < 0:
            return math.inf
        grown = [
            block._replace(options=[o._replace(saved=size * o.saved) for o in block.options])
            for block in blocks
        ]
        choice = choose(grown, left, overlap)
        budget = 0 if choice.binds else min(traffic.most_budget, choice.free.min())
        # A unit that is kept and postponed is gathered and reduced once in a step.
        share = min(1, budget / max(1, traffic.kept_bytes))
        rounds = (1 - share) * -(-micro_batches // size) + share * 2 / 3
        link = traffic.link_seconds * rounds / micro_batches
        compute = traffic.compute_seconds + sum(option.seconds for option in choice.options)
        is_hidden = choice.overlaps and not rates.transfers_use_cores
        return max(compute, link) + _COPY_OVERHEAD * link if is_hidden else compute + link

    sizes = {-(-micro_batches // groups) for groups in range(1, micro_batches + 1)}
    times = {size: seconds(size) for size in sizes}
    best = min(times, key=times.__getitem__)
    return best if times[best] < (1 - _LEAST_GAIN) * times[1] else 1


def _gains(options: Sequence[Option]) -> Iterator[float]:
    """Yield the seconds that each step to the next option saves for each byte.

    A poor step counts with the better ones that it leads to, so the gains never rise.
    """

    def gain(start: Option, end: Option) -> float:
        nbytes = end.saved - start.saved
        return (start.seconds - end.seconds) / nbytes if nbytes > 0 else math.inf

    start, bound = 0, math.inf
    while start < len(options) - 1:
        best, end = max(
            (gain(options[start], options[i]), i) for i in range(start + 1, len(options))
        )
        bound = min(bound, best)
        yield from [bound] * (end - start)
        start = end
