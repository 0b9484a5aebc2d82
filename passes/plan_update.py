"""Schedules the update of offloaded parameters, which has no graph."""

from zerograph.schedule.nodes import Offload, Reload, Update, UpdateSchedule, WaitReload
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
