"""Schedules what an optimizer step does, which has no graph."""

from collections.abc import Sequence

from zerograph.schedule.nodes import (
    AllGather,
    Node,
    Offload,
    Reload,
    Update,
    UpdateSchedule,
    Wait,
    WaitReload,
)
from zerograph.sharding.layout import Layout
from zerograph.sharding.portions import cut_portions


def plan_update(layout: Layout) -> UpdateSchedule:
    """Read each portion while the one before is updated, and write it during the one after."""
    portions = cut_portions(layout)
    nodes: list[Reload | WaitReload | Update | Offload] = []
    for number in range(-1, len(portions)):
        if number + 1 < len(portions):
            nodes.append(Reload("state", portions[number + 1].unit, portion=number + 1))
        if number >= 0:
            unit = portions[number].unit
            nodes.append(WaitReload("state", unit, portion=number))
            nodes += Update(unit, number), Offload("state", unit, portion=number)
    return UpdateSchedule(portions, tuple(nodes))


def plan_gathers(layout: Layout, units: Sequence[int]) -> tuple[Node, ...]:
    """Start all these gathers, as stages 1 and 2 do for the units that a step has changed.

    Offloaded shards cross to the device a few units at a time.
    """
    offloaded = [layout.has_offloaded_shards(unit) for unit in units]
    nodes: list[Node] = []
    for position in range(-1, len(units)):
        if position + 1 < len(units) and offloaded[position + 1]:
            nodes.append(Reload("weights", units[position + 1]))
        if position >= 0:
            sharding = layout.units[units[position]].sharding
            algorithm = sharding.gather_algorithm(has_secondary=False)
            nodes.append(AllGather(units[position], sharding.gather(), algorithm))
        if position > 0 and offloaded[position - 1]:
            nodes.append(Wait(units[position - 1]))
    return tuple(nodes)
