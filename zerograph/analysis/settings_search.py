"""Searches the stage, the sharding, offload and the micro-batch for the fastest step that fits."""

import bisect
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from zerograph.analysis import formulas
from zerograph.analysis.assumptions import Assumptions
from zerograph.analysis.formulas import BATCH, RANKS, Point
from zerograph.analysis.memory_planning import MemoryPlanner, Step
from zerograph.analysis.trace import Traces
from zerograph.optim.from_config import footprint_of, offload_problem
from zerograph.planning.planner import Planner
from zerograph.sharding.layout import Tier

_LARGEST_MICRO_BATCH = 128
_MOST_RANKS = 1 << 14
# A larger micro-batch must be this much faster for the search to go on.
_LEAST_GAIN = 0.02


class Settings(NamedTuple):
    """What the search chooses of a config, apart from the batch sizes."""

    stage: int = 3
    hpz_partition_size: int | None = None
    shard_size: int | None = None
    offload_optimizer: bool = False
    offload_param: bool = False
    bf16_reductions: bool = False


@dataclass(frozen=True)
class Candidate:
    """Settings that fit, with their best micro-batch."""

    settings: Settings
    micro_batch: int
    micro_steps: int
    step: Step
    seconds: float
    host_bytes: int

    @property
    def speed(self) -> float:
        """The samples that a rank trains on in a second."""
        return self.micro_batch * self.micro_steps / max(self.seconds, 1e-12)


@dataclass(frozen=True)
class Search:
    """One model on one kind of machine.

    Attributes:
        planner_for: Lays the model out with these settings on so many ranks.
        limit: The bytes that a rank may take on its device.
        host_limit: The bytes that it may offload.
    """

    traces: Traces
    planner_for: Callable[[Settings, int], Planner]
    given: Assumptions
    limit: int
    host_limit: int

    def candidates(self, ranks: int, node_size: int, samples: int | None) -> list[Candidate]:
        """List the settings that fit, the fastest first. A step has `samples` a rank, if given."""
        found = (self._best(s, ranks, samples) for s in self._settings(ranks, node_size))
        return sorted(filter(None, found), key=lambda each: -each.speed)

    def fewest_ranks(self, ranks: int, node_size: int, ep_size: int = 1) -> int | None:
        """Find the fewest ranks on which any settings fit, given that none do on these."""

        def fits(count: int) -> bool:
            if count % ep_size:
                return False
            by_memory = reversed([Settings(), *self._offloading(), *self._rounding(count)])
            planners = (self.planner_for(settings, count) for settings in by_memory)
            leanest = next(filter(self._holds_states, planners), None)
            return leanest is not None and self._fits(leanest)

        return fewest_that_fit(fits, ranks, node_size)

    def _settings(self, ranks: int, node_size: int) -> Iterator[Settings]:
        yield from map(Settings, (3, 2, 1) if ranks > 1 else (3,))
        if node_size < ranks and not ranks % node_size:
            if node_size > 1:
                yield Settings(hpz_partition_size=node_size)
            groups = (size for size in range(node_size, ranks, node_size) if not ranks % size)
            hybrids = (Settings(shard_size=size) for size in groups if size > 1)
            # The smallest groups that hold the model send least, and the next leave more room.
            holding = (s for s in hybrids if self._holds_states(self.planner_for(s, ranks)))
            yield from itertools.islice(holding, 2)
        yield from self._offloading()[:1]
        if not self._fits(self.planner_for(Settings(), ranks)):
            yield from self._offloading()[1:]
            if not any(self._fits(self.planner_for(s, ranks)) for s in self._offloading()):
                yield from self._rounding(ranks)

    def _rounding(self, ranks: int) -> list[Settings]:
        """List the last resorts, which spare a unit's gradients their fp32 copy and round more."""
        planner = self.planner_for(Settings(), ranks)
        is_open = planner.config.precision == "bf16" and not planner.config.communication_data_type
        leanest = [Settings(), *self._offloading()] if is_open and planner.traits.sums else []
        return [settings._replace(bf16_reductions=True) for settings in leanest]

    def _offloading(self) -> list[Settings]:
        both = Settings(offload_optimizer=True, offload_param=True)
        return [Settings(offload_optimizer=True), both] if self.traces.example.on_gpu else []

    def _best(self, settings: Settings, ranks: int, samples: int | None) -> Candidate | None:
        planner = self.planner_for(settings, ranks)
        if not self._holds_states(planner):
            return None
        memory, best = self._memory_planner(planner), None
        on_host = self._states(planner, "cpu")
        # The host's update reads and writes all that it holds.
        update = 2 * on_host / self.given.host_bandwidth
        for batch in _micro_batches(samples) if BATCH in self.given.sizes else [1]:
            steps = samples // batch if samples else 1
            if (step := memory.plan(self._sized(batch, steps), by_layer=True)) is None:
                break
            found = Candidate(settings, batch, steps, step, step.seconds + update, on_host)
            if best is not None and found.speed < (1 + _LEAST_GAIN) * best.speed:
                break
            best = found
        return best

    def _fits(self, planner: Planner) -> bool:
        given = self._sized(1, self.given.micro_steps)
        return self._holds_states(planner) and self._memory_planner(planner).fits(given)

    def _sized(self, batch: int, micro_steps: int) -> Assumptions:
        sizes = {s: batch if s is BATCH else size for s, size in self.given.sizes.items()}
        return replace(self.given, sizes=sizes, micro_steps=micro_steps)

    def _memory_planner(self, planner: Planner) -> MemoryPlanner:
        host_room = self.host_limit - self._states(planner, "cpu")
        return MemoryPlanner(planner, self.traces, self.limit, host_room)

    def _holds_states(self, planner: Planner) -> bool:
        if planner.config.offload_optimizer and offload_problem(planner.config.optimizer):
            return False
        fits_host = self._states(planner, "cpu") <= self.host_limit
        return fits_host and self._states(planner, "device") <= self.limit

    def _states(self, planner: Planner, tier: Tier) -> int:
        config, layout = planner.config, planner.layout
        optimizer_states = footprint_of(config.optimizer, layout, planner.trainable)
        kinds = formulas.model_states(layout, config, planner.trainable, optimizer_states, tier)
        return Point({RANKS: layout.world_size})(formulas.total(kinds.values()))


def fewest_that_fit(fits: Callable[[int], bool], unfit: int, node_size: int) -> int | None:
    """Find the fewest ranks that fit, in whole nodes beyond the first.

    More ranks do not always need less: a unit whose first dimension they do not divide needs
    further buffers. So this tries powers of two, and at last those below the `unfit` number.
    """
    counts = [n for n in range(1, _MOST_RANKS + 1) if n < node_size or not n % node_size]
    nodes = (n for n in counts if (n if n < node_size else n // node_size).bit_count() == 1)
    powers = sorted(set(nodes) - {unfit}, key=lambda n: (n < unfit, n))
    if (enough := next(filter(fits, powers), None)) is None:
        return None
    too_few = max((n for n in (*powers, unfit) if n < enough), default=0)
    between = [n for n in counts if too_few < n <= enough]
    return between[bisect.bisect_left(between, True, hi=len(between) - 1, key=fits)]


def _micro_batches(samples: int | None) -> Iterator[int]:
    """Yield growing sizes that divide a step's samples, each at least twice the one before."""
    latest = 0
    for size in range(1, _LARGEST_MICRO_BATCH + 1):
        if size >= 2 * latest and not (samples or 0) % size:
            yield (latest := size)
