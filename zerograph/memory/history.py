"""Records the memory of each forward with its backward, and forecasts that of the next.

A *run* lasts from a forward with gradients until the backwards have freed what it and any further
forwards saved. Each graph's start cuts it into *intervals*. An interval's peak is recorded without
what the plan itself has put there, which is the blocks' saved tensors and the buffer pools. So the
rest, such as a loss outside the forward or a reference model, is known for any other plan.
"""

import dataclasses
import math
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from zerograph.memory.block_costs import CostSource
from zerograph.memory.choose import Block, Option
from zerograph.schedule.plan import Level

NOTHING = Option(Level.EVERYTHING, False, 0, 0, 0, 0.0)
_MOST_RECORDS, _MOST_PROGRAMS = 24, 12
# Two calls' sizes are taken to be proportional if their ratio has varied by less than this.
_PROPORTIONAL = 0.05
# A rise that differs by less than the first share is steady. Any other may grow by the second.
_STEADY, _VARIATION = 0.002, 0.12


class Kind(NamedTuple):
    """What else than its calls decides a run's memory. Models are given by their numbers."""

    group_size: int
    trainable: frozenset[int]  # the parameters of the model that begins it
    with_gradients: frozenset[int]
    postponing: frozenset[int]


class BlockCall(NamedTuple):
    """All that decides a block's options."""

    costs: CostSource
    sizes: tuple[int, ...]
    may_offload: bool = False
    offloads_anyway: bool = False
    is_last: bool = False  # of its stack, whose input would be needed again at once
    may_tile: bool = False
    is_fused: bool = False  # by Inductor, whose kernels take more than the costs say


@dataclasses.dataclass(eq=False)
class Call:
    """One call of a block, of another graph, or of the outermost module.

    Attributes:
        key: Its name, and how many calls of that name came before it in the run.
        size: The bytes of its input.
        entry: What was allocated as it began, without the plan's own bytes.
        anchor: The least that this would have been under any plan, from which rises are recorded.
        forward: The number of its forward's interval.
        backward: That of the last interval in which its saved tensors lived, once they are freed.
        hook: Returns `None` once its part of autograd's graph is gone.
    """

    key: tuple[Hashable, int]
    size: int
    block: BlockCall | None
    entry: int
    anchor: int
    forward: int
    option: Option = NOTHING
    backward: int | None = None
    hook: Callable[[], Any] = lambda: True

    def watch(self, hook: Any) -> None:
        """Take the block's backward to be possible for as long as its nodes hold this hook."""
        self.hook = weakref.ref(hook)


@dataclasses.dataclass
class Interval:
    """The peak between two marks."""

    key: Hashable
    planned: int = 0  # the bytes that the blocks' options account for
    net: float = -math.inf  # the peak without those and the pools, at most
    least: float = -math.inf  # and at least
    pooled: int = 0
    gathered: list[int] = dataclasses.field(default_factory=list)  # each unit's bytes
    reduced: list[int] = dataclasses.field(default_factory=list)


class Run:
    """The run that is being recorded.

    Attributes:
        above_floor: What was allocated as it began, beyond what the start of a step has.
        saved: The bytes that its blocks have saved and not yet freed.
        logits: From which interval on, and by how many bytes, real logits exceed lazy ones.
        retained: What else than those its forwards have left for the backward.
    """

    def __init__(self, kind: Kind, above_floor: int) -> None:
        self.kind, self.above_floor = kind, above_floor
        self.calls: dict[Hashable, Call] = {}
        self.intervals: list[Interval] = []
        self.saved = 0
        self.logits: list[tuple[int, int]] = []
        self.retained = 0
        self._has_offloaded = False
        self._overlaps: list[int | None] = []
        self.has_real_logits = self.has_backward = self.has_passed_limit = self.has_compiled = False
        self._names: Counter[Hashable] = Counter()

    def add(self, name: Hashable, size: int, block: BlockCall | None, allocated: int) -> Call:
        """Begin a call's forward, with so many bytes allocated outside the pools."""
        key, entry = (name, self._names[name]), allocated - self.saved
        self._names[name] += 1
        anchor, last = entry, next(reversed(self.calls.values()), None)
        if last is not None and last.option.offloads:
            # What is on its way to the host is the plan's own.
            entry = anchor = min(entry, last.entry)
        self._has_offloaded |= last is not None and last.option.offloads
        if self._has_offloaded and block is not None and last is not None and last.block:
            # The stack's caller may hold an offloaded input for as long as the stack runs.
            anchor = min(anchor, last.anchor)
        self.calls[key] = Call(key, max(1, size), block, entry, anchor, len(self.intervals))
        self.begin(key)
        return self.calls[key]

    def settle(self, call: Call, option: Option) -> None:
        """Note the option with which the latest call runs."""
        call.option = option
        self.saved += option.saved
        self.intervals[-1].planned = self.saved + option.forward

    def begin(self, key: Hashable, transient: int = 0) -> None:
        """Begin an interval."""
        self.intervals.append(Interval(key, self.saved + transient))

    def free(self, call: Call) -> None:
        """Note that a block's saved tensors are gone."""
        if call.backward is None:
            call.backward = len(self.intervals) - 1
            self.saved -= call.option.saved

    def waiting(self) -> Iterator[Call]:
        """Yield the blocks whose backwards may yet come, and free those whose graphs are gone."""
        for call in self.calls.values():
            if call.block is not None and call.backward is None:
                if call.hook() is None:
                    self.free(call)
                else:
                    yield call

    def is_repeated_by(self, name: Hashable) -> bool:
        """Whether a forward of this name begins the next run, though some blocks still wait.

        They may wait for good, if no loss uses them or the script evaluates with gradients.
        """
        has_freed = any(call.backward is not None for call in self.calls.values())
        return has_freed and next(iter(self.calls)) == (name, 0)

    def begin_backward(self, call: Call, *, frees: bool, allocated: int) -> None:
        """Begin a block's backward. If the graph is retained, it is one of several."""
        if not self.has_backward:
            self.note_retained(allocated)
        self.has_backward = True
        self.begin((call.key, "backward"), call.option.backward * frees)

    def note_retained(self, allocated: int) -> None:
        """Note what is allocated between a forward and the backward."""
        first = next(iter(self.calls.values()))
        self.retained = max(self.retained, allocated - self.saved - first.entry)

    def note_logits(self, call: Call, held: int, peak: int, *, is_lazy: bool) -> None:
        self.logits += [(call.forward, peak), (call.forward + 1, held - peak)]
        self.has_real_logits |= not is_lazy

    def note_overlap(self, nbytes: int | None) -> None:
        """Note what the plan's overlap adds at most, or `None` if it has none."""
        self._overlaps.append(nbytes)

    @property
    def overlap(self) -> int | None:
        """The bytes that overlap adds at most, if the whole run has had it."""
        return None if None in self._overlaps else max(self._overlaps, default=0)  # type: ignore[type-var]


class _Record(NamedTuple):
    """A run that has ended, with an array over its intervals for each quantity."""

    run: Run
    sizes: np.ndarray  # over its calls
    net: np.ndarray
    pooled: np.ndarray
    least: np.ndarray
    overlap: np.ndarray  # what overlap adds
    logits: np.ndarray  # what real logits add


class Forecast(NamedTuple):
    """The rest of a run at the leanest plan, from one call's interval on.

    Attributes:
        calls: For each of the `blocks`, by its key, what it will be called with if that is known.
        needed: The bytes in each interval, at most.
        pooled: Those of them that are in the pools.
        variation: What other data has been seen to add to them, or may after a single record.
        doubt: What it may add where too few records show that it does not.
        overlap, logits: What overlap adds to them, and what logits that are not lazy do.
        least: The bytes at the peak, at least.
        entries: For each call, the most that is expected beside the plan's own bytes.
    """

    calls: dict[Hashable, BlockCall | None]
    blocks: list[Block]
    needed: np.ndarray
    pooled: np.ndarray
    variation: np.ndarray
    doubt: np.ndarray
    overlap: np.ndarray
    logits: np.ndarray
    least: int
    entries: dict[Hashable, int]


Options = Callable[[BlockCall], Sequence[Option]]


class Program:
    """The records of runs that made the same calls in the same order, at any sizes."""

    def __init__(self, first: Run) -> None:
        self.kind = first.kind
        self.positions = {key: position for position, key in enumerate(first.calls)}
        self.records: list[_Record] = []
        # The intervals that are no block's, in which the script's code may run.
        blocks = [call for call in first.calls.values() if call.block is not None]
        self.has_blocks = bool(blocks)
        self._is_scripts = np.ones(len(first.intervals), dtype=bool)
        for call in blocks:
            self._is_scripts[[call.forward, call.backward or call.forward]] = False

    def add(self, run: Run) -> None:
        """Keep a run. Of the two whose sizes are closest, the lower one makes room."""
        intervals = run.intervals
        for interval in intervals if run.has_passed_limit else ():
            interval.least = interval.net if interval.least > -math.inf else interval.least
        sizes = np.array([call.size for call in run.calls.values()], dtype=float)
        for old in self.records:
            # What the compiler took beside a block is not needed again.
            if old.run.has_compiled and not run.has_compiled and (sizes >= old.sizes).all():
                old.least[~self._is_scripts] = -np.inf
        logits = np.zeros(len(intervals))
        for start, nbytes in run.logits:
            logits[start:] += nbytes
        net = np.array([each.net for each in intervals], dtype=float)
        pooled = np.array([each.pooled for each in intervals], dtype=float)
        least = np.array([each.least for each in intervals], dtype=float)
        overlap = _overlap_of(intervals) if run.overlap is None else np.full(len(net), run.overlap)
        self.records.append(_Record(run, sizes, net, pooled, least, overlap, logits))
        if len(self.records) > _MOST_RECORDS:
            records = sorted(self.records, key=lambda record: record.sizes.sum())
            first = int(np.diff(np.log([record.sizes.sum() for record in records])).argmin())
            lower = min(records[first : first + 2], key=_highest_rise)
            self.records = [record for record in self.records if record is not lower]

    def forecast(self, run: Run, call: Call, options: Options) -> Forecast:
        """Forecast the run from this call on, which has just begun."""
        known = {self.positions[k]: c.size for k, c in run.calls.items() if k in self.positions}
        return self._forecast(call.key, call.entry, self._sizes(known), options, run)

    def forecast_largest(self, floor: int, options: Options) -> Forecast:
        """Forecast a run with the largest sizes so far, in a step that begins at this floor."""
        entry = floor + max(record.run.above_floor for record in self.records)
        sizes = np.max([record.sizes for record in self.records], axis=0)
        return self._forecast(next(iter(self.positions)), entry, sizes, options, None)

    def forecast_next(self, entry: int, size: int, options: Options) -> Forecast:
        """Forecast a run that would begin now, with inputs of this size."""
        sizes = self._sizes({0: size})
        return self._forecast(next(iter(self.positions)), entry, sizes, options, None)

    def has_run_near(self, call: Call) -> bool:
        """Whether a record has about this call's size."""
        sizes = (record.run.calls[call.key].size for record in self.records)
        return any(abs(np.log(size / call.size)) < _PROPORTIONAL for size in sizes)

    def retained(self, size: int) -> int:
        """Return the most that a run with inputs of this size holds beside its blocks' tensors."""
        return int(min(r.run.retained * max(1, size / r.sizes[0]) for r in self.records))

    def flops(self, size: int) -> float:
        """Estimate those of the blocks' forwards, for inputs of this size."""
        record = self.records[-1]
        blocks = filter(None, (call.block for call in record.run.calls.values()))
        flops = sum(block.costs.at(block.sizes, Level.INPUT).flops for block in blocks)
        return float(flops * size / record.sizes[0])

    def _sizes(self, known: dict[int, int]) -> np.ndarray:
        """Guess each call's size: in proportion to a known one if it has been, else its largest."""
        logs = np.log([record.sizes for record in self.records])
        growth = max(0, *(np.log(size) - logs[:, at].max() for at, size in known.items()))
        guessed = np.full(logs.shape[1], -np.inf)
        distinct = {(size, logs[0, at], logs[-1, at]): at for at, size in known.items()}
        for (size, *_), at in distinct.items():
            ratios = logs - logs[:, [at]]
            follows = np.ptp(ratios, axis=0) < _PROPORTIONAL
            own = np.where(follows, np.log(size) + ratios.max(axis=0), -np.inf)
            guessed = np.maximum(guessed, own)
        sizes = np.exp(np.where(np.isfinite(guessed), guessed, logs.max(axis=0) + growth)).round()
        sizes[list(known)] = list(known.values())
        return sizes  # type: ignore[no-any-return]

    def _forecast(
        self, key: Hashable, entry: int, sizes: np.ndarray, options: Options, run: Run | None
    ) -> Forecast:
        nearest = min(reversed(self.records), key=lambda r: np.abs(np.log(sizes / r.sizes)).max())
        then, start = nearest.run.calls, nearest.run.calls[key].forward
        count = len(nearest.net) - start
        now = run.calls if run is not None else {}
        current = now[key].block if now else None
        calls: dict[Hashable, BlockCall | None] = {}
        blocks, saved, transient, guessed = [], np.zeros(count), np.zeros(count), np.zeros(count)
        # Blocks that this program lacks stay to its end.
        saved += sum(c.option.saved for c in now.values() if c.key not in then and not c.backward)
        for old, size in zip(then.values(), sizes, strict=True):
            first = old.forward - start
            last = count - 1 if old.backward is None else old.backward - start
            if old.block is None or last < 0 or (first < 0 and old.key not in now):
                continue
            into = transient
            if first < 0:
                option = now[old.key].option
            else:
                # Blocks that had the current call's costs then have its costs now.
                is_alike = current is not None and old.block[:2] == (then[key].block or ())[:2]
                block = old.block if size == old.size else None
                block = current._replace(is_last=old.block.is_last) if is_alike else block  # type: ignore[union-attr]
                ladder = options(block or old.block)
                if block is None:
                    ladder, into = [_scaled(each, size / old.size) for each in ladder], guessed
                calls[old.key], option = block, ladder[0]
                blocks.append(Block(ladder, first, last))
                into[first] += option.forward
            saved[max(0, first) : last + 1] += option.saved
            into[last] += option.backward * (old.backward is not None)

        lean, overlapping, real, least, pooled, variation, doubt = self._envelopes(
            key, start, sizes
        )
        later = {k: c.forward - start for k, c in then.items() if c.forward >= start}
        return Forecast(
            calls,
            blocks,
            entry + saved + transient + guessed + lean,
            pooled,
            variation,
            doubt,
            overlapping - lean,
            real - overlapping,
            int(entry + (saved + transient + least).max(initial=0)),
            {k: entry + int(lean[at]) for k, at in later.items()},
        )

    def _envelopes(self, key: Hashable, start: int, sizes: np.ndarray) -> list[np.ndarray]:
        """Bound each interval's rise from the call's entry, for the leanest plan and richer ones.

        A rise grows with the sizes, and at most in proportion to them. So each record bounds it
        from both sides. Where the script's work varies, the highest lower bound holds.
        """
        records = self.records

        def matrix(field: str) -> np.ndarray:
            return np.array([getattr(record, field)[start:] for record in records])

        def column(values: Sequence[Any]) -> np.ndarray:
            return np.array(values, dtype=float)[:, None]

        entries = column([record.run.calls[key].anchor for record in records])
        rise, least_rise = matrix("net") - entries, matrix("least") - entries
        ratios = sizes / np.array([record.sizes for record in records])
        most, least = np.maximum(1, ratios.max(1))[:, None], np.minimum(1, ratios.min(1))[:, None]
        had_overlap = column([record.run.overlap is not None for record in records])
        had_logits = column([record.run.has_real_logits for record in records])
        overlap, logits, pooled = matrix("overlap"), matrix("logits"), matrix("pooled")

        def bounds(has_overlap: int, has_logits: int) -> tuple[np.ndarray, np.ndarray]:
            more = (has_overlap - had_overlap) * overlap, (has_logits - had_logits) * logits
            upper = np.maximum(rise, rise * most) + np.maximum(0, more[0])
            lower = np.minimum(least_rise, least_rise * least) + np.minimum(0, more[0])
            return upper + np.maximum(0, more[1]) * most, lower + np.minimum(0, more[1])

        def envelope(has_overlap: int, has_logits: int) -> np.ndarray:
            upper, lower = bounds(has_overlap, has_logits)
            return np.maximum((upper + pooled).min(0), (lower + pooled).max(0))  # type: ignore[no-any-return]

        lean, overlapping, real = envelope(0, 0), envelope(1, 0), envelope(1, 1)
        upper, lower = bounds(1, 1)
        without_pools = np.maximum(upper.min(0), lower.max(0))
        # Where the bounds cross, the script's tensors depend on data. One record cannot show that.
        # The first may have had work that is done once, so it shows only how low they can be.
        spread = np.maximum(0, lower[1:].max(0, initial=-np.inf) - upper.min(0))
        variation = spread * min(2, 4 / len(records)) if len(records) > 1 else without_pools
        has_evidence = (ratios == 1).all(1).sum() > 1 or len(records) > 3
        is_steady = has_evidence & (spread <= _STEADY * np.abs(lean))
        doubt = np.where(is_steady, 0, _VARIATION * without_pools)
        variation, doubt = (np.maximum(0, n) * self._is_scripts[start:] for n in (variation, doubt))
        lowest = bounds(0, 0)[1].max(0)
        return [lean, overlapping, real, lowest, real - without_pools, variation, doubt]


class History:
    """The programs that have run on one device."""

    def __init__(self) -> None:
        self.programs: dict[Hashable, Program] = {}

    def add(self, run: Run) -> None:
        """Keep a run that has ended. One that has passed the limit outweighs all others."""
        key = run.kind, tuple(interval.key for interval in run.intervals)
        program = self.programs.pop(key, None)
        if program is None or run.has_passed_limit:
            program = Program(run)
        program.add(run)
        self.programs[key] = program
        if len(self.programs) > _MOST_PROGRAMS:
            # The earlier half is the longest unused, and its lowest makes room.
            old = list(self.programs.items())[: _MOST_PROGRAMS // 2]
            del self.programs[min(old, key=lambda o: max(map(_highest_rise, o[1].records)))[0]]

    def with_call(self, kind: Kind, key: Hashable) -> list[Program]:
        """List the programs that a run of this kind may be following, at this call."""
        return [p for p in self.programs.values() if p.kind == kind and key in p.positions]


def _highest_rise(record: _Record) -> float:
    entry = next(iter(record.run.calls.values())).entry
    return float((record.least - entry).max(initial=0))


def _scaled(option: Option, ratio: float) -> Option:
    nbytes = (int(n * ratio) for n in (option.saved, option.forward, option.backward))
    return Option(option.level, option.offloads, *nbytes, option.seconds * ratio)  # type: ignore[arg-type, call-arg]


def _overlap_of(intervals: Sequence[Interval]) -> np.ndarray:
    """Return what each interval would hold beside its own units: the next, and the last one."""

    def neighbours(lists: Sequence[list[int]]) -> list[int]:
        found, before = [], 0
        for own in lists:
            found.append(max([before, *own[:-1]]))
            before = own[-1] if own else before
        return found

    gathered = neighbours([each.gathered[::-1] for each in reversed(intervals)])[::-1]
    return np.add(gathered, neighbours([each.reduced for each in intervals]), dtype=float)
