"""Searches the settings for the fastest step that fits, and for the longest sequence."""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from zerograph.analysis.assumptions import Assumptions
from zerograph.analysis.formulas import BATCH, SEQUENCE
from zerograph.analysis.memory_planning import MemoryPlanner, Step
from zerograph.analysis.trace import Trace, Traces
from zerograph.errors import UnsupportedError
from zerograph.optim.from_config import offload_problem
from zerograph.planning.planner import Planner
from zerograph.schedule.plan import Level

_LARGEST_MICRO_BATCH = 128
_MOST_RANKS = 1 << 14
_MOST_TOKENS = 1 << 30
# A larger micro-batch or sequence group must be this much faster for the search to go on.
_LEAST_GAIN = 0.02
# A first, a middle and a last micro-step are all the kinds that accumulation has.
_ACCUMULATING = 3


class Settings(NamedTuple):
    """What the search chooses of a config, apart from the batch sizes."""

    stage: int = 3
    hpz_partition_size: int | None = None
    shard_size: int | None = None
    offload_optimizer: bool = False
    offload_param: bool = False
    bf16_reductions: bool = False
    sequence_parallel_size: int = 1

    def __str__(self) -> str:
        parts = [f"stage {self.stage}"]
        parts += [f"hpZ of {self.hpz_partition_size}"] * bool(self.hpz_partition_size)
        parts += [f"hybrid in groups of {self.shard_size}"] * bool(self.shard_size)
        if (size := self.sequence_parallel_size) > 1:
            parts.append(f"sequences split over {size}")
        parts += ["reductions in bf16"] * self.bf16_reductions
        if self.offload_optimizer:
            parts.append(f"optimizer{' and parameters' * self.offload_param} on the host")
        return ", ".join(parts)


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
        return self.samples / max(self.seconds, 1e-12)

    @property
    def samples(self) -> float:
        """A rank's share of a step's samples."""
        return self.micro_batch * self.micro_steps / self.settings.sequence_parallel_size

    @property
    def waits(self) -> bool:
        """Whether it waits for transfers for long enough that fewer would be a gain."""
        return self.step.timeline.exposed > _LEAST_GAIN * self.step.timeline.step

    @property
    def could_use_memory(self) -> bool:
        """Whether it would gain from less recomputation, or from a larger micro-batch."""
        times = self.step.timeline
        return times.exposed + times.recomputation + times.experts > _LEAST_GAIN * times.step

    @property
    def is_cramped(self) -> bool:
        """Whether one sample already has to be recomputed or offloaded."""
        plan = self.step.plan
        is_lean = plan.offloads or any(n is not Level.EVERYTHING for n in plan.levels.values())
        return self.micro_batch == 1 and (is_lean or self.settings.offload_optimizer)


@dataclass(frozen=True)
class Search:
    """One model on one kind of machine."""

    traces: Traces
    planner_for: Callable[[Settings, int], Planner]  # lays the model out on so many ranks
    given: Assumptions
    limit: int  # the bytes that a rank may take on its device
    host_limit: int  # the bytes that it may offload
    report: Callable[[str], None]  # is told what the search turns to
    tokens_per_step: int | None = None  # of all ranks together
    group: int | None = None  # the ranks that split a sequence, unless that is searched
    _known: dict[Planner, MemoryPlanner] = field(default_factory=dict)  # copies share this

    def candidates(self, ranks: int, node_size: int) -> list[Candidate]:
        """List the settings that fit, the fastest first."""
        found: list[Candidate] = []
        for group in self.groups(ranks):
            if (samples := self.samples(ranks, group)) == 0:
                continue
            own, before = replace(self, group=group), found[:1]
            more = filter(None, own._try_settings(ranks, node_size, samples))
            found = sorted([*found, *more], key=lambda each: -each.speed)
            # A larger group only frees memory, and costs all-to-alls.
            has_stalled = before and found[0].speed < (1 + _LEAST_GAIN) * before[0].speed
            if has_stalled or (found and not found[0].is_cramped):
                break
        return found

    def groups(self, ranks: int) -> Iterator[int]:
        """Yield the growing numbers of ranks that can split a sequence."""
        yield self.group or 1
        if self.group is None and ranks > 1 and (length := self.given.sizes.get(SEQUENCE)):
            common = math.gcd(ranks, self._trace(ranks).heads or 1)
            yield from (n for n in range(2, min(common, length // 2) + 1) if not common % n)

    def samples(self, ranks: int, group: int) -> int | None:
        """Return the samples that each group has in a step, if the step's tokens are given."""
        tokens = ranks // group * self.given.sizes.get(SEQUENCE, 1)
        return self.tokens_per_step and round(self.tokens_per_step / tokens)

    def holds_states(self, ranks: int) -> bool:
        """Whether so many ranks have room for the model states, on their devices or hosts."""
        return any(self._memory_planner(s, ranks) for s in [Settings(), *self._offloading()])

    def fewest_ranks(self, ranks: int, node_size: int, ep_size: int) -> int | None:
        """Find the fewest ranks on which any settings fit, given that none do on these."""
        multiple = math.lcm(ep_size, self.group or 1)

        def fits(count: int) -> bool:
            if count % multiple:
                return False
            self.report(f"Trying {count} ranks")
            own = replace(self, group=max(self.groups(count)))
            by_memory = reversed([Settings(), *own._offloading(), *own._rounding(count)])
            leanest = next((s for s in by_memory if own._memory_planner(s, count)), None)
            return leanest is not None and own._fits(leanest, count)

        return fewest_that_fit(fits, ranks, math.lcm(node_size, multiple))

    def longest(self, ranks: int) -> tuple[int, Candidate] | None:
        """Find the longest sequence that fits, with the best plan for it.

        The largest group leaves each rank the fewest tokens. Offloaded model states free the
        device, but take the host's room for activations, so each choice of those is tried.
        """
        if SEQUENCE not in self.given.sizes or SEQUENCE in self._trace(ranks).fixed:
            return None
        self.report("Searching for the longest sequence")
        own = replace(self, group=(group := max(self.groups(ranks))))

        def fits(memory: MemoryPlanner, length: int) -> bool:
            try:
                return memory.leanest(own._at(length)._single(ranks)).peak <= self.limit
            except UnsupportedError:
                # The model itself takes no such length.
                return False

        length, best = 0, None
        # Of settings that reach the same length, the later ones are faster.
        for settings in reversed([Settings(), *self._offloading()]):
            if (memory := own._memory_planner(settings, ranks)) is not None:
                least = max(length, 2 * group)
                # A trace of short slices may not hold for long ones.
                start = length or max(least, group * self.given.sizes[SEQUENCE])
                if found := longest_that_fits(functools.partial(fits, memory), least, start):
                    length, best = found, settings
        if best is None:
            return None
        samples = own._at(length).samples(ranks, group)
        candidate = own._at(length)._best(best, ranks, None if samples is None else samples or 1)
        return candidate and (length, candidate)

    def _at(self, length: int) -> "Search":
        sizes = {**self.given.sizes, SEQUENCE: length}
        return replace(self, given=replace(self.given, sizes=sizes))

    def _trace(self, ranks: int) -> Trace:
        planner = self._planner(Settings(), ranks)
        return self.traces.get(planner, self._sized(1, 1).sizes, Level.EVERYTHING, False)

    def _planner(self, settings: Settings, ranks: int) -> Planner:
        return self.planner_for(settings._replace(sequence_parallel_size=self.group or 1), ranks)

    def _try_settings(
        self, ranks: int, node_size: int, samples: int | None
    ) -> Iterator[Candidate | None]:
        best = functools.partial(self._best, ranks=ranks, samples=samples)
        yield (plain := best(Settings()))
        yield from map(best, map(Settings, (2, 1) if ranks > 1 else ()))
        # hpZ and hybrid sharding spend memory on traffic, which gains nothing where that is hidden.
        if plain is None or plain.waits or plain.step.explanation.job.group_size > 1:
            yield from map(best, self._within_nodes(ranks, node_size))
        offloading, least = self._offloading(), plain.micro_batch if plain else 1
        leaner = offloading[:1] if plain is None or plain.could_use_memory else []
        if not self._fits(Settings(), ranks):
            fits = any(self._fits(settings, ranks) for settings in offloading)
            leaner = offloading if fits else self._rounding(ranks)
        for settings in leaner:
            yield (found := best(settings, least=least))
            # Each of these frees memory and adds to the step, so no smaller micro-batch is better.
            least = found.micro_batch if found else least

    def _within_nodes(self, ranks: int, node_size: int) -> Iterator[Settings]:
        """Yield the settings that keep gathers inside a node, or a few."""
        units = self._planner(Settings(), ranks).layout.units
        # Split experts take no part in either, so they must not be most of the traffic.
        experts = sum(unit.nbytes for unit in units if unit.sharding.expert_group.size > 1)
        can_gain = 2 * experts <= sum(unit.nbytes for unit in units)
        if can_gain and node_size < ranks and not ranks % node_size:
            if node_size > 1:
                yield Settings(hpz_partition_size=node_size)
            groups = (size for size in range(node_size, ranks, node_size) if not ranks % size)
            hybrids = (Settings(shard_size=size) for size in groups if size > 1)
            # The smallest groups that hold the model send least, and the next leave more room.
            holding = (s for s in hybrids if self._memory_planner(s, ranks))
            yield from itertools.islice(holding, 2)

    def _rounding(self, ranks: int) -> list[Settings]:
        """List the last resorts, which spare a unit's gradients their fp32 copy and round more."""
        planner = self._planner(Settings(), ranks)
        is_open = planner.config.precision == "bf16" and not planner.config.communication_data_type
        leanest = [Settings(), *self._offloading()] if is_open and planner.traits.sums else []
        return [settings._replace(bf16_reductions=True) for settings in leanest]

    def _offloading(self) -> list[Settings]:
        both = Settings(offload_optimizer=True, offload_param=True)
        return [Settings(offload_optimizer=True), both] if self.traces.example.on_gpu else []

    def _best(
        self, settings: Settings, ranks: int, samples: int | None, least: int = 1
    ) -> Candidate | None:
        if (memory := self._memory_planner(settings, ranks)) is None:
            return None
        settings = settings._replace(sequence_parallel_size=self.group or 1)
        self.report(f"Trying {settings}")
        # The host's update reads and writes all that it holds.
        update, best = 2 * memory.on_host / self.given.host_bandwidth, None
        for batch in _micro_batches(samples, least) if BATCH in self.given.sizes else [1]:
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
            # A larger micro-batch can spread only these costs over more samples.
            if step.timeline.exposed + step.timeline.experts + update < _LEAST_GAIN * seconds:
                break
        return best

    def _fits(self, settings: Settings, ranks: int) -> bool:
        memory = self._memory_planner(settings, ranks)
        return memory is not None and memory.fits(self._single(ranks))

    def _single(self, ranks: int) -> Assumptions:
        """Describe a step of micro-batches that have one sample each."""
        return self._sized(1, min(self.samples(ranks, self.group or 1) or 1, _ACCUMULATING))

    def _sized(self, batch: int, micro_steps: int) -> Assumptions:
        sizes = {s: batch if s is BATCH else size for s, size in self.given.sizes.items()}
        return replace(self.given, sizes=sizes, micro_steps=micro_steps)

    def _memory_planner(self, settings: Settings, ranks: int) -> MemoryPlanner | None:
        """Return the planner for these settings, if the model states alone fit with them."""
        planner = self._planner(settings, ranks)
        if planner.config.offload_optimizer and offload_problem(planner.config.optimizer):
            return None
        if planner not in self._known:
            self._known[planner] = MemoryPlanner(planner, self.traces, self.limit, self.host_limit)
        return self._known[planner] if self._known[planner].holds_states else None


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


def longest_that_fits(fits: Callable[[int], bool], least: int, start: int) -> int | None:
    """Find the longest length from `least` on that fits, rounded down to three digits."""

    def rounded(length: float) -> int:
        return int(length - length % 10 ** max(0, len(str(int(length))) - 3))

    low, high = (start, 0) if fits(start) else (least, start)
    if high and (least == start or not fits(least)):
        return None
    while not high and low < _MOST_TOKENS:
        longer = rounded(8 * low)
        low, high = (longer, 0) if fits(longer) else (low, longer)
    while low < (middle := rounded((low + high) / 2)):
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


def _micro_batches(samples: int | None, least: int) -> Iterator[int]:
    """Yield growing sizes that divide a step's samples, each at least twice the one before."""
    latest = 0
    for size in range(least, _LARGEST_MICRO_BATCH + 1):
        if size >= 2 * latest and not (samples or 0) % size:
            yield (latest := size)
