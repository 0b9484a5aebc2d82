"""Says whether a model needs expert parallelism, and over how many ranks.

Split experts need another trace, which would double the search's time. So this estimates the
traffic from sizes alone, and a search with `--ep` then gives the plan.
"""

import math
from typing import Literal, NamedTuple

from zerograph.analysis.assumptions import Assumptions
from zerograph.analysis.formulas import SEQUENCE
from zerograph.analysis.settings_search import Candidate
from zerograph.sharding.layout import Layout

# A weight takes so many times its bytes with its gradient and that gradient's copy in fp32. It
# travels as often too, in two gathers and an fp32 reduction.
_WEIGHT_SIZES = 4
# Tokens go to their experts and back, in the forward, its recomputation, and the backward.
_EXCHANGES = 6
_LEAST_GAIN = 0.1


class Experts(NamedTuple):
    """A model's routed experts."""

    number: int  # in each layer
    params: list[list[int]]  # those of each layer
    routed: int  # the elements that a token sends to the experts of one layer

    def layer_bytes(self, layout: Layout) -> list[int]:
        return [sum(layout.specs[param].nbytes for param in own) for own in self.params]

    def crowd(self, layout: Layout, limit: int, ep_size: int = 1) -> bool:
        """Whether a rank's experts of one layer take most of the limit while they are gathered."""
        return _WEIGHT_SIZES * max(self.layer_bytes(layout)) / ep_size > limit / 2


class Advice(NamedTuple):
    """How many of so many ranks should split the experts, and what is short without that."""

    world_size: int
    ep_size: int
    lacks: Literal["memory", "bandwidth"]


def advise(
    experts: Experts, layout: Layout, given: Assumptions, limit: int, best: Candidate | None = None
) -> Advice | None:
    """Compare the best plan without expert parallelism, if any fits, with an estimate for it."""
    ranks, node, far_rate = layout.world_size, layout.node_size, given.inter_node_bandwidth
    layers = experts.layer_bytes(layout)
    itemsize = layout.specs[experts.params[0][0]].dtype.itemsize
    tokens = given.sizes.get(SEQUENCE, 1) * (best.samples if best else 1)
    routed = _EXCHANGES * tokens * len(layers) * experts.routed * itemsize
    passes = -(-best.micro_steps // best.step.explanation.job.group_size) if best else 1
    # Under a limit, a block with split experts always repeats its forward.
    compute = 4 / 3 * (best.step.timeline.compute - best.step.timeline.recomputation) if best else 0

    def seconds(size: int) -> float:
        """Estimate a step. Blocks wait for their tokens, and their weights travel beside them."""
        near = routed * (size - 1) / size / given.bandwidth
        far = routed * max(0, size - node) / size / (far_rate or math.inf)
        holders, nearby = ranks // size, -(-node // size)
        rate = min(
            given.bandwidth, nearby * far_rate if far_rate and nearby < holders else math.inf
        )
        weights = passes * _WEIGHT_SIZES * sum(layers) / size * (holders - 1) / holders / rate
        return max(compute + max(near, far), weights)

    sizes = [size for size in range(2, ranks + 1) if not ranks % size and not experts.number % size]
    if not sizes:
        return None
    roomy = [size for size in sizes if not experts.crowd(layout, limit, size)] or sizes[-1:]
    # Of sizes that are about as fast, the largest leaves most memory.
    size = max(n for n in roomy if (1 - _LEAST_GAIN) * seconds(n) <= min(map(seconds, roomy)))
    if experts.crowd(layout, limit):
        return Advice(ranks, size, "memory")
    if best and seconds(size) < (1 - _LEAST_GAIN) * best.step.timeline.step:
        return Advice(ranks, size, "bandwidth")
    return None
