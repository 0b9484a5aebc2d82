"""Decides, for the whole step, what the memory budget buys.

A byte goes where it saves most. Overlap comes first, since without it every transfer is
exposed. A kept unit then saves up to two gathers a micro-step, and a postponed one saves one
reduction, at up to twice the size. What is left deepens the prefetch.
"""

import heapq
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from zerograph.config import Config
from zerograph.errors import ConfigError
from zerograph.quantities import format_bytes
from zerograph.schedule.plan import BudgetBreakdown, GraphRequirements, Plan, widening
from zerograph.sharding.backend_traits import BackendTraits, gather_buffers
from zerograph.sharding.layout import Layout, aligned

# By this depth the link is always busy, and further gathers only queue.
_DEEPEST_PREFETCH = 4


class MemoryModel:
    """What plans cost, for one model with one set of trainable parameters."""

    def __init__(
        self,
        config: Config,
        layout: Layout,
        traits: BackendTraits,
        trainable: frozenset[int],
        requirements: GraphRequirements,
    ) -> None:
        self.config, self.layout = config, layout
        units, specs = layout.units, layout.specs
        # Each unit's trainable parameters, with their specs.
        trained = [{p: specs[p] for p in unit.params if p in trainable} for unit in units]
        self.packed = layout.packed_units
        self.trained = frozenset(u for u, own in enumerate(trained) if own)
        self._stops = {frozenset([u]) for u in range(len(units))} | requirements.stops
        self._waiting = [sum(s.numel * s.grad_dtype.itemsize for s in t.values()) for t in trained]
        gradients = [sum(spec.nbytes for spec in own.values()) for own in trained]
        self._open = max([requirements.gradients, *gradients])
        self._lingering = sum(size for size, u in zip(gradients, units, strict=True) if u.scattered)
        self._widening = widening(layout) * requirements.sums
        messages = [sum(gather_buffers(layout, unit)) for unit in range(len(units))]
        self._messages = sum(messages[unit] for unit in self.packed)
        self._arrivals = [size for unit, size in enumerate(messages) if unit not in self.packed]
        self._staged = [layout.staged_bytes(unit) for unit in range(len(units))]
        reduction = outgoing = 0
        for own in trained:
            # Fresh gradients may need a cast, and those that were postponed are wider.
            fresh, summed = {p: specs[p].dtype for p in own}, {p: specs[p].grad_dtype for p in own}
            buffers = (traits.reduction_buffers(layout, dtypes) for dtypes in (fresh, summed))
            reduction = max(reduction, *map(sum, buffers))
            offloaded = [spec for spec in own.values() if spec.placement.gradient != "device"]
            sizes = (aligned(spec.chunk * max(4, spec.grad_dtype.itemsize)) for spec in offloaded)
            outgoing = max(outgoing, sum(sizes))
        # Two units' gradients may be on their way to the host, and are formed in at least fp32.
        self._transfers = reduction + 2 * outgoing

    def priced(self, plan: Plan) -> Plan:
        """The plan with its resident units and its shares filled in."""
        units, stage, packed = self.layout.units, self.config.stage, self.packed
        resident = plan.kept | packed
        stops = (sum(units[u].nbytes for u in stop - resident) for stop in self._stops)
        arriving = (plan.prefetch + 1) * max(map(len, self._stops), default=1)
        # Stages 1 and 2 start all their gathers at once, and have three units in staging buffers.
        arriving, staging = (len(units), 3) if stage < 3 else (arriving, arriving + 1 + len(packed))
        staged = sum(heapq.nlargest(staging, self._staged))
        gradients = self._open * (2 if plan.overlap else 1)
        sums = int(self._widening * (gradients + self._lingering))
        shares = BudgetBreakdown(
            resident=sum(units[u].nbytes for u in resident) if stage == 3 else 0,
            window=sum(heapq.nlargest(plan.prefetch + 1, stops)),
            messages=self._messages + sum(heapq.nlargest(arriving, self._arrivals)) + staged,
            waiting=sums + sum(self._waiting[u] for u in plan.postponed) if stage >= 2 else 0,
            gradients=gradients,
            lingering=self._lingering,
            transfers=self._transfers,
        )
        return replace(plan, resident=resident, shares=shares)

    def smallest(self) -> Plan:
        """The plan that takes least: nothing overlaps, and only the stage's own stays."""
        stage, nothing = self.config.stage, frozenset[int]()
        kept = frozenset(range(len(self.layout.units))) if stage < 3 else nothing
        postponed = self.trained if stage < 2 else nothing
        unpriced = BudgetBreakdown(*[0] * len(BudgetBreakdown._fields))
        return self.priced(Plan(None, 0, False, kept, nothing, postponed, unpriced))

    def default(self) -> Plan:
        """The plan without a budget."""
        return self.priced(replace(self.smallest(), prefetch=self.config.prefetch, overlap=True))


def spend_budget(memory_model: MemoryModel, budget: int | None, coalescing: bool) -> Plan:
    """The best plan within the budget. In a coalescing block, postponing comes before keeping."""
    if budget is None:
        plan = memory_model.default()
        postponed = memory_model.trained if coalescing else plan.postponed
        return memory_model.priced(replace(plan, postponed=postponed))

    plan = memory_model.smallest()
    least = sum(plan.shares)
    if least > budget:
        raise ConfigError(
            f"'memory_budget' is too small: the minimum is {least} bytes ({format_bytes(least)}), "
            f"which one unit takes with its gradients and buffers, and it is {budget}. "
            "Raise it, or set it to None."
        )
    # Small parameters are resident in any case, so keeping them is free.
    plan = replace(plan, budget=budget, kept=plan.kept | memory_model.packed)

    def buy(**changes: Any) -> bool:
        nonlocal plan
        wanted = memory_model.priced(replace(plan, **changes))
        if sum(wanted.shares) <= budget:
            plan = wanted
        return plan is wanted

    def deepen(depths: Iterable[int]) -> bool:
        return all(buy(prefetch=depth) for depth in depths)

    # Spending what overlap cannot use would make a larger budget send more than a smaller one.
    if deepen(range(1, memory_model.config.prefetch + 1)) and buy(overlap=True):
        keep = [("kept", unit) for unit in _by_gathers_saved(memory_model, plan)]
        postpone = [("postponed", unit) for unit in sorted(memory_model.trained - plan.postponed)]
        for choice, unit in postpone + keep if coalescing else keep + postpone:
            buy(**{choice: getattr(plan, choice) | {unit}})
        deepen(range(plan.prefetch + 1, _DEEPEST_PREFETCH + 1))
    return plan


def _by_gathers_saved(memory_model: MemoryModel, plan: Plan) -> list[int]:
    """The units that are not kept, with those first that a micro-step gathers most often."""
    layout = memory_model.layout
    gathers = Counter(layout.forward_order + layout.backward_order)
    turn = plan.prefetch + 1
    gathers.subtract(set(layout.forward_order[-turn:]) & set(layout.backward_order[:turn]))
    units = set(range(len(layout.units))) - plan.kept
    # A frozen unit that is kept is never gathered again.
    return sorted(units, key=lambda unit: (-gathers[unit], unit in memory_model.trained, unit))
