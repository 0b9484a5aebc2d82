"""Keeps all tensors on one device inside the smallest `memory_limit` of its models.

[Note: the memory limit]
Nothing is predicted that can be measured.

- The `MemoryMeter` is read as each captured graph begins, and as each block's backward does.
  `History` keeps those peaks for each kind of run, without the bytes that the plan put there.
- As a block is called, its graph gives its costs at the real sizes, and the meter gives all that is
  allocated now. `History` forecasts the rest of the run from there, and `choose` spends what that
  leaves. Levels change no collective, so no other rank is asked.
- A run of a kind that has not been seen takes the leanest plan.
- A peak above the limit is reported, and recorded for all later plans. If the leanest plan would
  have passed the limit too, all ranks raise.
"""

import functools
import sys
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch

from zerograph.memory.choose import SHARE_SPENT, Choice, Option, choose, options_of
from zerograph.memory.history import (
    NOTHING,
    BlockCall,
    Call,
    Forecast,
    History,
    Interval,
    Kind,
    Run,
)
from zerograph.memory.meter import MemoryMeter
from zerograph.memory.rates import Rates
from zerograph.quantities import format_bytes
from zerograph.runtime.core import Runtime
from zerograph.schedule.plan import Level

# A forecast is made again once a call finds this share of the limit more than it expected.
_TOLERANCE = 0.005
# At most this share of the limit is kept free for a variation that has not been seen.
_MOST_DOUBT = 0.05
# Inductor keeps more tensors alive than a graph's own order does: a third more in the backward of a
# Llama's block. A first step in tiles has not measured that, so the other levels get this share.
_UNMEASURED = 0.5
_limits: weakref.WeakValueDictionary[torch.device, "DeviceLimit"] = weakref.WeakValueDictionary()


class Model(Protocol):
    """What the device needs of each model's `MemoryLimit`."""

    nbytes: int
    runtime: Runtime
    is_trained: bool
    prefers_lazy_logits: bool

    def budgeted_bytes(self) -> int: ...

    def window_bytes(self) -> int: ...

    def lower_budget(self, pools: int, *, overlaps: bool) -> None: ...


class Excess(NamedTuple):
    """A peak that even the leanest plan has above the limit."""

    nbytes: int
    work: int | None = None  # what of that was the script's own, outside any run


class _Expected(NamedTuple):
    """What the latest forecast has planned for a call."""

    block: BlockCall | None
    option: Option
    entry: int


class DeviceLimit:
    """Measures and plans for all models on one device that have a limit.

    Attributes:
        run: The one that is being recorded, if any.
        is_known: Whether a run has begun like the latest one before.
        excess: Why the limit cannot hold, until the ranks have been told.
        error: The message that the ranks have then exchanged, until it is raised.
        planned_peak: That of the latest forecast, or else the measured one.
        slack: What the leanest plan leaves free.
        uses_logits: Whether the script has been seen to need logits that were lazy.
    """

    def __init__(self, device: torch.device, rates: Rates) -> None:
        self.meter, self.rates, self.history = MemoryMeter(device), rates, History()
        self.models: weakref.WeakSet[Model] = weakref.WeakSet()
        self.run: Run | None = None
        self.excess: Excess | None = None
        self.error: str | None = None
        self.planned_peak = self.slack = 0
        self.uses_logits = self.is_measuring = self.is_known = False
        self.passes = self._count = 0
        self._expected: dict[Hashable, _Expected] = {}
        self._lazy_logits = self._binds = self._has_reset = self._is_evaluating = False
        # The block whose backward runs, and whether its graph's costs describe all of that.
        self._in_backward: Call | None = None
        self._is_predicted = False
        # The pools' bytes at the latest reading, and the real logits' in this run.
        self._pooled = self._logits = 0
        # What a step begins with, the peak between runs since then, and its highest rise over that.
        self._floor = self._between = self._rise_between = 0
        self._passed = self._allocated = 0

    @classmethod
    def of(cls, device: torch.device, rates: Rates) -> "DeviceLimit":
        """Return the one for this device, which lives as long as any of its models."""
        return _limits.get(device) or _limits.setdefault(device, cls(device, rates))

    def add(self, model: Model) -> None:
        self.uses_logits &= bool(self.models)
        self.models.add(model)
        self.forget()

    def remove(self, model: Model) -> None:
        self.models.discard(model)
        self.forget()

    @property
    def limit(self) -> int:
        return min((model.nbytes for model in self.models), default=sys.maxsize)

    @property
    def is_grouped(self) -> bool:
        """Whether micro-batches run together, which smaller groups would make leaner."""
        return any(model.runtime.micro_batches > 1 for model in self.models)

    @property
    def room(self) -> int:
        """The bytes up to which plans spend."""
        return int(SHARE_SPENT * self.limit)

    @property
    def is_planned(self) -> bool:
        """Whether the run has a forecast. If not, it takes the leanest plan."""
        return bool(self._expected)

    # Measuring

    def measure(self) -> int:
        """Add a reading to the running interval, and return the bytes outside the pools."""
        reading, run = self.meter.read(), self.run
        runtimes = [model.runtime for model in self.models]
        before, self._pooled = self._pooled, sum(runtime.pooled_bytes() for runtime in runtimes)
        pooled = min(before, self._pooled)
        is_exact = reading.is_exact and self.is_measuring
        interval = run.intervals[-1] if run is not None else Interval(None)
        for runtime in runtimes:
            runtime.report_traffic(interval.gathered, interval.reduced)
        net = reading.peak - pooled - interval.planned
        if not reading.is_exact and self._is_predicted:
            # A block's backward runs no code of the script's, so its costs say more than a bound.
            grown = max(0, self._pooled - before) + sum(interval.reduced)
            net = min(net, self._allocated + grown - run.saved)  # type: ignore[union-attr]
        if is_exact or self._is_predicted:
            # The pools had one of their two sizes at the peak, or one in between.
            interval.least = max(interval.least, net - abs(self._pooled - before))
        if net > interval.net:
            interval.net = net
            interval.pooled = min(pooled, sum(model.window_bytes() for model in self.models))
        if run is None and is_exact:
            self._between = max(self._between, net)
        if is_exact and reading.peak > self.limit:
            self._note_passing(reading.peak, pooled - interval.pooled)
        self.meter.reset_above(self.limit if self.is_measuring else self.limit / 2)
        self._allocated, self.is_measuring = reading.allocated - self._pooled, True
        return self._allocated

    def _note_passing(self, peak: int, budgeted: int) -> None:
        run, spared = self.run, max(0, budgeted)
        if run is not None:
            run.has_passed_limit = True
            waiting = (call for call in run.calls.values() if call.backward is None)
            for call in (call for call in waiting if call.block is not None):
                leanest = self.options(call.block, lean=True)[0]  # type: ignore[arg-type]
                spared += call.option.saved - leanest.saved
                if leanest.level is Level.TILES and call.option.level is not Level.TILES:
                    # Tiles would have made this block's own peak another one.
                    spared += peak * (call is self._in_backward)
            spared += peak * self.is_grouped + self._logits * (not self.uses_logits)
        if peak - spared <= self.limit:
            self._passed = max(self._passed, peak)
        elif self.excess is None or peak - spared > self.excess.nbytes:
            self.excess = Excess(peak - spared, None if run else peak - self._allocated_between())

    def _allocated_between(self) -> int:
        return min(self._allocated + self._pooled, self.meter.allocated())

    def report_passing(self) -> None:
        """Warn of a peak above the limit that a leaner plan avoids, and give up the budgets."""
        if passed := self._passed:
            self._passed, self.passes = 0, self.passes + 1
            self.lower_budgets(0, overlaps=True)
            if self.excess is None:
                warnings.warn(
                    f"Work that no earlier step had took the peak to {format_bytes(passed)}, above "
                    f"'memory_limit' ({format_bytes(self.limit)}). Plans now leave room for it.",
                    stacklevel=2,
                )

    def note_use_of_logits(self) -> None:
        """Note that the latest logits are needed, unless they are an evaluation's."""
        self.uses_logits |= not self._is_evaluating

    def note_compiling(self) -> None:
        """Note that the compiler has run, whose own tensors must not count for later runs."""
        if self.run is not None:
            self.run.has_compiled = True

    def note_error(self, message: str) -> None:
        self.error = self.error or message

    def forget(self) -> None:
        """Start again from the leanest plan, since a script that goes on will have changed."""
        self.history, self.run, self.excess, self.error = History(), None, None, None
        self._end_block()
        self._between = self._rise_between = self._passed = 0
        self.is_measuring = False

    # Runs

    def begin_step(self, floor: int) -> None:
        """Note what a step begins with, beside gradients and pools."""
        self._rise_between = max(self._rise_between, self._between - floor)
        self._floor, self._between = floor, 0

    def begin_run(self, kind: Kind, name: Hashable) -> None:
        """Begin a run with a forward of this name."""
        if len(self.models) != self._count:
            # The records are those of other models.
            self.history, self._count = History(), len(self.models)
        self.is_known = bool(self.history.with_call(kind, (name, 0)))
        self.run = Run(kind, self._allocated - self._floor)
        self._expected, self._logits, self._has_reset = {}, 0, False

    def end_run_unless_waiting(self, *, forced: bool = False) -> None:
        """End the run if no block waits for its backward. Take a reading first."""
        if (run := self.run) is None:
            return
        self._end_block()
        if list(run.waiting()) and not forced:
            return
        self.run = None
        self.history.add(run)
        if not self._expected:
            self.planned_peak = int(max(i.net + i.planned + i.pooled for i in run.intervals))
            self.slack = self.limit - self.planned_peak

    def begin_call(
        self,
        name: Hashable,
        size: int,
        block: BlockCall | None = None,
        agree: Callable[[Level], Level] | None = None,
    ) -> Call:
        """Begin an interval, and choose the option of the block whose call this is."""
        assert self.run is not None
        allocated = self.measure() if self.run.intervals else self._allocated
        call, option = self.run.add(name, size, block, allocated), NOTHING
        if block is not None:
            expected = self._expected.get(call.key)
            if expected is None or expected.block != block or self._is_above(call, expected):
                self.plan(call)
            expected = self._expected.get(call.key)
            option = self.options(block, lean=True)[0] if expected is None else expected.option
            if agree is not None and (level := agree(option.level)) is not option.level:
                costs = {level: block.costs.at(block.sizes, level)}
                option = options_of(costs, self.rates, False, option.offloads)[0]
        self.run.settle(call, option)
        return call

    def _is_above(self, call: Call, expected: _Expected) -> bool:
        return call.entry > expected.entry + _TOLERANCE * self.limit

    def begin_gap(self, call: Call, direction: str) -> None:
        """Begin the interval after a stack, in which the script's own code may run."""
        if self.run is not None and self.run.calls.get(call.key) is call:
            self.measure()
            self._end_block()
            self.run.begin((call.key, "after", direction))

    def begin_backward(self, call: Call, *, frees: bool, is_graph: bool) -> None:
        """Begin a block's backward, which `frees` its saved tensors unless they are retained."""
        run = self.run
        if run is None or run.calls.get(call.key) is not call or call is self._in_backward:
            return
        self.measure()
        self._end_block()
        run.begin_backward(call, frees=frees, allocated=self._allocated)
        self._in_backward, self._is_predicted = call if frees else None, frees and is_graph

    def _end_block(self) -> None:
        if self._in_backward is not None and self.run is not None:
            self.run.free(self._in_backward)
        self._in_backward, self._is_predicted = None, False

    # Planning

    def options(
        self, block: BlockCall, *, lean: bool = False, every: bool = False
    ) -> Sequence[Option]:
        """List a block's options. Levels between the ends are partitioned once a limit binds."""
        leanest = Level.TILES if block.may_tile else Level.INPUT
        levels = {level for level in block.costs.levels if level <= leanest}
        if lean or not (every or self._binds):
            levels = {Level.INPUT if lean else min(levels), Level.INPUT, leanest}
        costs = {level: block.costs.at(block.sizes, level) for level in levels}
        options = options_of(
            costs, self.rates, block.may_offload and not block.is_last, block.offloads_anyway
        )
        if not (block.is_fused and options[0].level is Level.TILES):
            return options
        more = int(_UNMEASURED * costs[Level.INPUT].backward)
        return [
            option._replace(backward=option.backward + more * (option.level is not Level.TILES))
            for option in options
        ]

    def _choose(self, forecast_with: Callable[..., Forecast]) -> tuple[Forecast, Choice, int]:
        """Return a forecast, the choice for it, and the bytes that the pools may then take."""
        forecast = forecast_with(functools.cache(self.options))
        free, overlap, logits = self.room - forecast.needed, forecast.overlap, forecast.logits
        doubt = np.minimum(forecast.doubt, _MOST_DOUBT * self.limit)
        free -= np.clip(free - overlap, 0, np.maximum(forecast.variation, doubt))
        # Overlap stays for as long as it fits at all, so that the ranks need not agree anew.
        overlaps = all(model.runtime.planned.overlap for model in self.models if model.is_trained)
        paid = np.zeros(len(free))
        if overlaps and (forecast.needed + overlap <= self.limit).all():
            paid, overlap = overlap, 0 * overlap
        has_logits = self.uses_logits and (paid + overlap + logits <= free).all()
        if has_logits:
            paid, logits = paid + logits, 0 * logits
        choice = choose(forecast.blocks, free - paid, overlap, logits, self.limit)
        is_lazy = choice.lazy_logits and not has_logits
        choice = choice._replace(lazy_logits=is_lazy, bought=choice.bought + paid)
        if choice.binds and not self._binds:
            self._binds = True
            return self._choose(forecast_with)
        return forecast, choice, 0 if choice.binds else int((choice.free + forecast.pooled).min())

    def plan(self, call: Call) -> None:
        """Plan the rest of the run, for every program that it may be following."""
        run = self.run
        assert run is not None
        self._expected, plans = {}, []
        for program in self.history.with_call(run.kind, call.key):
            plans.append(self._choose(functools.partial(program.forecast, run, call)))
        for forecast, choice, _ in plans:
            for (key, block), option in zip(forecast.calls.items(), choice.options, strict=True):
                known = self._expected.get(key)
                if known is None or (option.level, option.offloads) > known.option[:2]:
                    self._expected[key] = _Expected(block, option, forecast.entries[key])
        if not plans:
            return
        self._expected.setdefault(call.key, _Expected(None, NOTHING, call.entry))
        forecasts, choices, pools = zip(*plans, strict=True)
        self._lazy_logits = any(choice.lazy_logits for choice in choices)
        leeway = int(_TOLERANCE * self.limit) * (min(pools) > 0)
        self.lower_budgets(min(pools) + leeway, overlaps=all(each.overlaps for each in choices))
        budgeted = sum(model.budgeted_bytes() for model in self.models)
        peaks = (
            f.needed + c.bought + (budgeted - f.pooled if budgeted else 0) for f, c, _ in plans
        )
        self.planned_peak = int(max(peak.max() for peak in peaks))
        needed = max(int(forecast.needed.max()) for forecast in forecasts)
        self.slack = self.limit - needed
        if min(forecast.least for forecast in forecasts) > self.limit and not self.is_grouped:
            self.excess = Excess(needed)
        sizes = (p.has_run_near(call) for p in self.history.with_call(run.kind, call.key))
        if any(choice.binds for choice in choices) and not (all(sizes) or self._has_reset):
            # These sizes have to be measured, and the peaks of others would hide theirs.
            self._has_reset = True
            self.meter.reset_above(self.limit / 2)

    def wants_lazy_logits(self, call: Call, held: int, peak: int) -> bool:
        """Decide on logits of which `held` bytes would stay, and `peak` be there at once."""
        if not self.is_planned:
            self.plan(call)
        is_lazy = self.expects_lazy_logits(peak)
        self.run.note_logits(call, held, peak, is_lazy=is_lazy)  # type: ignore[union-attr]
        self._logits += 0 if is_lazy else held
        return is_lazy

    def expects_lazy_logits(self, peak: int) -> bool:
        """Whether logits that take so many bytes would be lazy now."""
        allocated = self.meter.allocated()
        self._is_evaluating = not torch.is_grad_enabled()
        if self._is_evaluating:
            # The plain loss makes two copies of them in fp32.
            return allocated + 5 * peak > self.room
        if not self.uses_logits and any(model.prefers_lazy_logits for model in self.models):
            return True
        if self.is_planned:
            return self._lazy_logits
        if self.uses_logits:
            return allocated + peak > self.room
        # In a first run, it is unknown what follows them.
        return allocated + 3 * peak > self.room / 2

    def affordable_pools(self, reserved: int) -> int | None:
        """Return what the pools of all models may take in any step so far, beside so many bytes.

        That is 0 if the blocks need it all, and `None` if not even overlap fits.
        """
        floor = self._floor + reserved
        pools = [self.room - floor - self._rise_between]
        for program in self.history.programs.values():
            _, choice, own = self._choose(functools.partial(program.forecast_largest, floor))
            if not choice.overlaps:
                return None
            pools.append(own)
        # Few distinct budgets make few plans.
        step = max(1, int(_TOLERANCE * self.limit))
        return max(0, min(pools)) // step * step

    def lower_budgets(self, pools: int, *, overlaps: bool) -> None:
        """Make the models' budgets fit in so many bytes, on this rank and at once."""
        for model in self.models:
            model.lower_budget(pools, overlaps=overlaps)
            pools = max(0, pools - model.budgeted_bytes())
