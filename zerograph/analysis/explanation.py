"""What `zerograph.explain` returns and `zerograph schedule` prints."""

import copy
import functools
import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import fx, nn

from zerograph.analysis.assumptions import Assumptions
from zerograph.analysis.prediction import names_in, predict
from zerograph.analysis.render import text
from zerograph.analysis.render.html import render_html
from zerograph.analysis.render.trace import render_trace
from zerograph.analysis.simulation import Job
from zerograph.config import Config
from zerograph.errors import ConfigError
from zerograph.passes import ir
from zerograph.planning.planner import Planner
from zerograph.quantities import format_bytes
from zerograph.schedule.nodes import (
    Compute,
    Direction,
    EagerGradients,
    EagerRead,
    HandOver,
    Piece,
    Schedule,
    Segments,
)
from zerograph.schedule.order import ExecutionOrder, order_of
from zerograph.schedule.plan import Level, MemoryPlan, Plan
from zerograph.sharding.footprint import OptimizerFootprint
from zerograph.sharding.layout import Layout

# Keys may be added within a version. It grows when one is removed or changes its meaning.
JSON_VERSION = 1
FORMATS = ("text", "json", "html", "trace")


@dataclass(frozen=True, repr=False)
class Explanation:
    """A model's schedule, and what a step of it costs. Print it, or take another rendering."""

    job: Job
    assumptions: Assumptions
    nodes_after: Callable[[str], list[dict[str, Any]]]
    epoch: int = 0
    has_run: bool = True  # if not, the job follows the expected execution order
    read_eagerly: Sequence[int] = ()
    traffic: Mapping[str, int] = field(default_factory=dict)
    memory_plan: MemoryPlan | None = None
    tokens: dict[str, Any] | None = None  # those of the latest forward, if blocks may spare any
    subject: str = ""  # the model, and the sizes of its inputs if they are known

    @property
    def config(self) -> Config:
        return self.job.config

    @property
    def layout(self) -> Layout:
        return self.job.layout

    @property
    def plan(self) -> Plan:
        """What the memory budget was spent on."""
        return self.job.plan

    @property
    def schedules(self) -> dict[Direction, Schedule]:
        """The forward's and the backward's schedule, as the passes have left them."""
        return {way: self.job.schedules.planned(order) for way, order in self.job.orders.items()}

    @property
    def graphs(self) -> tuple[Segments, ...]:
        """The captured graphs, in the order in which they run."""
        pieces = (piece for pieces in self.job.pieces.values() for piece in pieces)
        return tuple(piece for piece in pieces if isinstance(piece, Segments))

    def to_dict(self) -> dict[str, Any]:
        """Everything as plain data, ready for JSON."""
        return copy.deepcopy(self._data)

    def render(self, format: str = "text", *, after_pass: str | None = None) -> str:
        """The step as `text`, `json`, `html` or a Perfetto `trace`.

        With `after_pass`, the graphs as that pass left them, as `text` or `json`.
        """
        known = FORMATS if after_pass is None else FORMATS[:2]
        if format not in known:
            subject = "a step" if after_pass is None else "the graph after a pass"
            raise ConfigError(f"'{format}' is no format for {subject}. Use {', '.join(known)}.")
        if after_pass is not None:
            nodes = self.nodes_after(after_pass)
            if format == "json":
                return json.dumps(
                    {"version": JSON_VERSION, "after_pass": after_pass, "nodes": nodes}
                )
            return text.printable("\n".join([f"After {after_pass}", *text.render_nodes(nodes)]))
        if format == "json":
            return json.dumps(self._data)
        if format == "trace":
            return json.dumps(render_trace(self._data))
        if format == "html":
            return render_html(self.subject, self.summary(), self._data)
        return text.render_step(self.summary(), self._data)

    def formulas(self) -> str:
        """The figures as formulas, and the values of their symbols."""
        return text.render_formulas(self._data)

    def summary(self) -> str:
        """A few lines: the units, the plan, the graphs, and what ran outside them."""
        config, units, plan = self.config, self.layout.units, self.plan
        ranks = text.count(self.layout.world_size, "rank")
        precision = config.precision or "the model's dtypes"
        parameters = sum(spec.model_numel for spec in self.layout.specs)
        largest = max((unit.nbytes for unit in units), default=0)
        budget = "No budget"
        if plan.budget is not None:
            budget = f"Budget {format_bytes(plan.budget)}, {format_bytes(sum(plan.shares))} spent"
        lines = [
            f"Stage {config.stage} on {ranks}, {precision}, {config.backend}, epoch {self.epoch}",
            f"{parameters:,} parameters in {text.count(len(units), 'unit')}, "
            f"the largest {format_bytes(largest)}, over {self.job.traits.name}",
            f"{budget}: {len(plan.kept)} kept, {len(plan.postponed)} postponed, "
            f"prefetch {plan.prefetch}" + ("" if plan.overlap else ", reductions not overlapped"),
        ]
        if packed := [spec for spec in self.layout.specs if spec.quantized]:
            formats = ", ".join(dict.fromkeys(str(spec.quantized).split()[0] for spec in packed))
            count, nbytes = sum(s.model_numel for s in packed), sum(s.nbytes for s in packed)
            lines.append(f"{count:,} of them are quantized as {formats}, in {format_bytes(nbytes)}")
        if split := [spec for spec in self.layout.specs if spec.full_shape != spec.shape]:
            count, part = sum(s.model_numel for s in split), sum(s.numel for s in split)
            lines.append(f"Tensor or expert parallelism splits {count:,}, in parts of {part:,}")
        if (size := config.sequence_parallel_size) > 1:
            line, sent = f"Groups of {size} ranks split each sequence", self._sent_by_compute()
            lines.append(f"{line}, with all-to-alls of {format_bytes(sent)} in a micro-step")
        if self.job.group_size > 1:
            lines.append(f"Groups of {self.job.group_size} micro-batches pass each block together")
        if (memory := self.memory_plan) is not None:
            peak = "unknown" if memory.peak is None else format_bytes(memory.peak)
            lines.append(f"Memory limit {format_bytes(memory.limit)}, planned peak {peak}")
            for level, count in sorted(Counter(memory.levels.values()).items()):
                saved = "input, in tiles" if level is Level.TILES else level.name.lower()
                if level is not Level.EVERYTHING:
                    lines.append(f"Recomputed from the saved {saved}: {text.count(count, 'block')}")
            lines += ["The saved tensors wait on the host"] * memory.offloads
            lines += ["The logits are computed at their first use"] * memory.lazy_logits
        if (tokens := self.tokens) is not None:
            lines.append(f"Tokens: {tokens['given']:,} given, {tokens['computed']:,} computed")
            lines += tokens["causes"]
        for direction in ("forward", "backward"):
            graphs = [graph for graph in self.graphs if graph.direction == direction]
            segments = [n for graph in graphs for n in graph.nodes if isinstance(n, Compute)]
            kernels = {id(segment.kernel) for segment in segments if segment.kernel}
            own = [node for node in self._data["nodes"] if node["direction"] == direction]
            ops = Counter(n["op"] for n in own if n["micro_step"] == own[-1]["micro_step"])
            if graphs:
                distinct = f" ({len(kernels)} distinct)" if kernels else ""
                when = " in the last micro-step" if own and own[-1]["micro_step"] else ""
                lines.append(
                    f"{direction}: 1 schedule over {text.count(len(graphs), 'graph')}, "
                    f"{text.count(len(segments), 'segment')}{distinct}, "
                    f"{ops['all_gather']} all_gather, {ops['reduce_scatter']} reduce_scatter{when}"
                )
            if departure := self._data["left_schedule"].get(direction):
                lines.append(f"The {direction} left its schedule: it {departure}")
        outside = dict.fromkeys(units[self.layout.specs[p].unit].name for p in self.read_eagerly)
        if not self.has_run:
            lines.append("Nothing is captured until the next forward")
        else:
            lines.append(f"Outside a graph: {', '.join(outside) or 'nothing'}")
        return "\n".join(lines)

    def _sent_by_compute(self) -> int:
        """Return the bytes of the collectives inside the graphs, for the last micro-step."""
        computes = [node for node in self._data["nodes"] if node["op"] == Compute.op]
        last = [node for node in computes if node["micro_step"] == computes[-1]["micro_step"]]
        return sum(node.get("sent_bytes", 0) for node in last)

    def __repr__(self) -> str:
        return self.render()

    @functools.cached_property
    def _data(self) -> dict[str, Any]:
        specs, plan, memory = self.layout.specs, self.plan, self.memory_plan
        levels = memory.levels if memory else {}
        step = predict(self.job, self.assumptions)
        step["traffic"] |= self.traffic
        return {
            "version": JSON_VERSION,
            "epoch": self.epoch,
            "world_size": self.layout.world_size,
            "config": self.config.to_dict(),
            "plan": {
                "budget_bytes": plan.budget,
                "spent_bytes": sum(plan.shares),
                "shares": plan.shares._asdict(),
                "prefetch": plan.prefetch,
                "overlap": plan.overlap,
                "group_size": self.job.group_size,
                "memory_limit_bytes": memory and memory.limit,
                "planned_peak_bytes": memory and memory.peak,
                "lazy_logits": bool(memory and memory.lazy_logits),
                "offloads_activations": bool(memory and memory.offloads)
                or self.config.offload_activations,
                "blocks_save": {block: level.name.lower() for block, level in levels.items()},
            },
            "units": [
                {
                    "name": members.name,
                    "params": [specs[param].name for param in members.params],
                    "bytes": members.nbytes,
                    "resident": unit in plan.resident,
                    "kept": unit in plan.kept,
                    "postponed": unit in plan.postponed,
                }
                for unit, members in enumerate(self.layout.units)
            ],
            "tokens": self.tokens,
            "outside_graphs": [specs[param].name for param in self.read_eagerly],
            **step,
        }


def explain_pieces(
    model: nn.Module,
    planner: Planner,
    pieces: Mapping[Direction, Sequence[Piece]],
    assumptions: Assumptions,
    optimizer_states: OptimizerFootprint,
    coalescing: bool = False,
    orders: Mapping[Direction, ExecutionOrder | None] | None = None,
    group_size: int = 1,
    **facts: Any,
) -> Explanation:
    """Explain a micro-step that runs these pieces, by the schedules for these orders.

    Without an order, the schedule is that for the pieces. What has not run is predicted. With
    orders, the pieces are those of a whole group of micro-batches, and else those of one.
    """
    has_run, layout, update = any(pieces.values()), planner.layout, planner.update
    # The orders may need room that the plan in force does not have yet.
    planner = copy.copy(planner)
    ran: dict[Direction, Sequence[Piece]] = {}
    planned: dict[Direction, ExecutionOrder] = {}
    for direction, own in pieces.items():
        if not own:
            planned[direction] = planner.scheduler(coalescing).guess(direction)
            ran[direction] = list(_as_eager_code(planned[direction], layout))
            if direction == "forward" or planner.trainable:
                continue
        ran[direction] = list(own)
        order = orders[direction] if orders and own else None
        planned[direction] = order or order_of(layout, direction, own)
        planner.make_room_for(planned[direction])
    if group_size > 1:
        planner.make_room_for_sums()
    scheduler = planner.scheduler(coalescing)
    job = Job(
        planner.config,
        layout,
        planner.traits,
        planner.trainable,
        ran,
        planned,
        scheduler,
        optimizer_states,
        sum(buffer.nbytes for buffer in model.buffers()),
        update,
        group_size,
        1 if orders else group_size,
    )

    def nodes_after(name: str) -> list[dict[str, Any]]:
        planner.require_pass(name)
        return [
            {**fields, "graph": number if has_run else None, "direction": order.direction}
            for number, order in enumerate(planned.values())
            for fields in _list_graph(
                next(graph for stage, graph in scheduler.stages(order) if stage == name), layout
            )
        ]

    return Explanation(job, assumptions, nodes_after, has_run=has_run, **facts)


def _list_graph(graph: fx.Graph, layout: Layout) -> Iterator[dict[str, Any]]:
    """Yield the schedule nodes and gradient markers of a graph between two passes."""
    node: Any
    for node in graph.nodes:
        if node.target is ir.reduce:
            name = layout.specs[node.args[1]].name
            yield {"op": "gradient", "units": [name], "params": [name]}
        elif node.target is HandOver:
            yield {"op": HandOver.op, "units": [layout.units[u].name for u in node.kwargs["units"]]}
        elif hasattr(node.target, "op"):
            params = node.kwargs.get("weights") or node.kwargs.get("params", ())
            via = {key: node.kwargs[key] for key in ("via", "what") if node.kwargs.get(key)}
            yield {"op": node.target.op, **names_in(layout, node.kwargs.get("unit"), params), **via}


def _as_eager_code(order: ExecutionOrder, layout: Layout) -> Iterator[Piece]:
    """Yield the reads and the gradients of code that has this order."""
    yield from map(EagerRead, sorted(order.small_reads))
    for gradients, reads in [
        *((use.finished, use.reads) for use in order.uses),
        (order.small_gradients, ()),
    ]:
        yield from map(EagerRead, sorted(reads))
        for unit in sorted({layout.specs[param].unit for param in gradients}):
            params = gradients.intersection(layout.units[unit].params)
            yield EagerGradients(unit, tuple(sorted(params)))
