"""Searches the stage, the sharding, offload and the micro-batch for the fastest step that fits."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from zerograph.analysis.assumptions import Assumptions
from zerograph.analysis.formulas import BATCH
from zerograph.analysis.memory_planning import MemoryPlanner, Step
from zerograph.analysis.trace import Traces
from zerograph.optim.from_config import offload_problem
from zerograph.planning.planner import Planner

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


class Candidate(NamedTuple):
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
    """One model on one kind of machine."""

    traces: Traces
    planner_for: Callable[[Settings, int], Planner]  # lays the model out on so many ranks
    given: Assumptions
    limit: int  # the bytes that a rank may take on its device
    host_limit: int  # the bytes that it may offload

    def candidates(self, ranks: int, node_size: int, samples: int | None) -> list[Candidate]:
        """List the settings that fit, the fastest first. A step has `samples` a rank, if given."""
        found = (self._best(s, ranks, samples) for s in self._settings(ranks, node_size))
        return sorted(filter(None, found), key=lambda each: -each.speed)

    def fewest_ranks(self, ranks: int, node_size: int, ep_size: int) -> int | None:
        """Find the fewest ranks on which any settings fit, given that none do on these."""

        def fits(count: int) -> bool:
            if count % ep_size:
                return False
            by_memory = reversed([Settings(), *self._offloading(), *self._rounding(count)])
            leanest = next((s for s in by_memory if self._memory_planner(s, count)), None)
            return leanest is not None and self._fits(leanest, count)

        return fewest_that_fit(fits, ranks, math.lcm(node_size, ep_size))

    def _settings(self, ranks: int, node_size: int) -> Iterator[Settings]:
        yield from map(Settings, (3, 2, 1) if ranks > 1 else (3,))
        if node_size < ranks and not ranks % node_size:
            if node_size > 1:
                yield Settings(hpz_partition_size=node_size)
            groups = (size for size in range(node_size, ranks, node_size) if not ranks % size)
            hybrids = (Settings(shard_size=size) for size in groups if size > 1)
            # The smallest groups that hold the model send least, and the next leave more room.
            holding = (s for s in hybrids if self._memory_planner(s, ranks))
            yield from itertools.islice(holding, 2)
        yield from self._offloading()[:1]
        if not self._fits(Settings(), ranks):
            yield from self._offloading()[1:]
            if not any(self._fits(s, ranks) for s in self._offloading()):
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
        if (memory := self._memory_planner(settings, ranks)) is None:
            return None
        # The host's update reads and writes all that it holds.
        update, best = 2 * memory.on_host / self.given.host_bandwidth, None
        for batch in _micro_batches(samples) if BATCH in self.given.sizes else [1]:
            steps = samples // batch if samples else 1
            if (step := memory.plan(self._sized(batch, steps), by_layer=True)) is None:
                break
            # The simulation fills the last group, which may be a smaller one.
            share = steps / (steps + -steps % step.explanation.job.group_size)
            seconds = share * step.timeline.step + update
            found = Candidate(settings, batch, steps, step, seconds, memory.on_host)
            if best is not None and found.speed < (1 + _LEAST_GAIN) * best.speed:
                break
            best = found
        return best

    def _fits(self, settings: Settings, ranks: int) -> bool:
        memory = self._memory_planner(settings, ranks)
        return memory is not None and memory.fits(self._sized(1, self.given.micro_steps))

    def _sized(self, batch: int, micro_steps: int) -> Assumptions:
        sizes = {s: batch if s is BATCH else size for s, size in self.given.sizes.items()}
        return replace(self.given, sizes=sizes, micro_steps=micro_steps)

    def _memory_planner(self, settings: Settings, ranks: int) -> MemoryPlanner | None:
        """Return the planner for these settings, if the model states alone fit with them."""
        planner = self.planner_for(settings, ranks)
        if planner.config.offload_optimizer and offload_problem(planner.config.optimizer):
            return None
        memory = MemoryPlanner(planner, self.traces, self.limit, self.host_limit)
        return memory if memory.holds_states else None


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
