"""Labels the runtime's work for torch's profiler, with the names of the modules involved."""

import contextlib
from collections.abc import Iterable

from torch.profiler import record_function

from zerograph import _torch
from zerograph.schedule.nodes import Compute, Node
from zerograph.sharding.layout import Layout

_NOTHING = contextlib.nullcontext()


def unit_range(op: str, layout: Layout, unit: int) -> contextlib.AbstractContextManager[object]:
    """Return a profiler range for work on one unit. It costs nothing while no profiler runs."""
    return _named(op, [layout.units[unit].name]) if _torch.is_profiling() else _NOTHING


def node_range(node: Node, layout: Layout) -> contextlib.AbstractContextManager[object]:
    """Return a profiler range for one schedule node."""
    if not _torch.is_profiling():
        return _NOTHING
    if isinstance(node, Compute):
        specs = [layout.specs[param] for param in (*node.weights, *node.gradients)]
        units = [layout.units[spec.unit] for spec in specs]
        modules = [spec.name.rpartition(".")[0] or spec.name for spec in specs]
        return _named(node.op, [unit.name for unit in units if not unit.packed] or modules)
    unit = getattr(node, "unit", None)
    return _named(node.op, [] if unit is None else [layout.units[unit].name])


def _named(op: str, names: Iterable[str]) -> record_function:
    return record_function(f"zerograph::{op} {', '.join(dict.fromkeys(names))}".rstrip())
