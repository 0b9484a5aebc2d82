"""What `zerograph.explain` returns."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from zerograph.config import Config
from zerograph.layout import Layout
from zerograph.schedule.nodes import (
    AllGather,
    Compute,
    HandOver,
    Node,
    ReduceScatter,
    Release,
    Schedule,
    Wait,
)


@dataclass(frozen=True, repr=False)
class Explanation:
    """A model's schedule. Print it, or take `summary()` or `to_dict()`."""

    config: Config
    layout: Layout
    epoch: int
    graphs: tuple[Schedule, ...]
    fallbacks: tuple[Schedule, ...]
    read_eagerly: tuple[int, ...]
    traffic: Mapping[str, int]

    def to_dict(self) -> dict[str, Any]:
        """The same as plain data, ready for JSON."""
        slots = self.layout.slots
        return {
            "epoch": self.epoch,
            "world_size": self.layout.world_size,
            "config": dataclasses.asdict(self.config),
            "units": [
                {
                    "name": unit.name,
                    "params": [slots[param].name for param in unit.params],
                    "bytes": unit.nbytes,
                    "resident": unit.resident,
                }
                for unit in self.layout.units
            ],
            "nodes": [
                {"op": node.op, "graph": graph, "direction": schedule.direction}
                | self._fields(node)
                for graph, schedule in self._schedules()
                for node in schedule.nodes
            ],
            "outside_graphs": [slots[param].name for param in self.read_eagerly],
            "traffic": dict(self.traffic),
        }

    def summary(self) -> str:
        """A few lines: the units, the graphs, and what ran outside them."""
        config, units = self.config, self.layout.units
        ranks = _count(self.layout.world_size, "rank")
        precision = config.precision or "the model's dtypes"
        largest = max((unit.nbytes for unit in units), default=0)
        lines = [
            f"Stage {config.stage} on {ranks}, {precision}, {config.backend}, epoch {self.epoch}",
            f"{_count(len(units), 'unit')}, {sum(unit.resident for unit in units)} resident, "
            f"the largest {largest / 2**20:.1f} MiB",
        ]
        for direction in ("forward", "backward"):
            graphs = [graph for graph in self.graphs if graph.direction == direction]
            nodes = [node for graph in graphs for node in graph.nodes]
            kernels = {id(node.kernel) for node in nodes if isinstance(node, Compute)}
            ops = Counter(node.op for node in nodes)
            if graphs:
                lines.append(
                    f"{direction}: {_count(len(graphs), 'graph')}, "
                    f"{_count(ops['compute'], 'segment')} ({len(kernels)} distinct), "
                    f"{ops['all_gather']} all_gather, {ops['reduce_scatter']} reduce_scatter"
                )
        if self.graphs or self.read_eagerly:
            outside = ", ".join(self._units_of(self.read_eagerly)) or "nothing"
            lines.append(f"Outside a graph: {outside}")
        else:
            lines.append("Nothing is captured until the next forward")
        return "\n".join(lines)

    def __repr__(self) -> str:
        lines = [self.summary()]
        for graph, schedule in self._schedules():
            title = "code outside a graph" if graph is None else f"graph {graph}"
            lines += ["", f"{schedule.direction} of {title}"]
            lines += [f"  {node.op:<16}{self._subject(node)}".rstrip() for node in schedule.nodes]
        return "\n".join(lines)

    def _schedules(self) -> Iterator[tuple[int | None, Schedule]]:
        yield from enumerate(self.graphs)
        if self.read_eagerly or not self.graphs:
            yield from ((None, fallback) for fallback in self.fallbacks)

    def _units_of(self, params: tuple[int, ...]) -> list[str]:
        units = dict.fromkeys(self.layout.slots[param].unit for param in params)
        return [self.layout.units[unit].name for unit in units]

    def _fields(self, node: Node) -> dict[str, Any]:
        slots, units = self.layout.slots, self.layout.units
        match node:
            case AllGather(unit) | Wait(unit) | Release(unit):
                return {"unit": units[unit].name}
            case Compute(weights):
                return {
                    "units": self._units_of(weights),
                    "params": [slots[p].name for p in weights],
                }
            case ReduceScatter(unit, params):
                names = [slots[param].name for param in params]
                return {"unit": units[unit].name, "params": names, "partial": node.partial}
            case HandOver(held, reductions):
                return {
                    "units": [units[unit].name for unit in held],
                    "reductions": [units[unit].name for unit in reductions],
                }
        return {}

    def _subject(self, node: Node) -> str:
        fields = self._fields(node)
        names = [fields["unit"]] if "unit" in fields else fields.get("units", [])
        names += [f"the reduction of {name}" for name in fields.get("reductions", [])]
        return ", ".join(names) + (" (partial)" if fields.get("partial") else "")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
