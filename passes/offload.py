"""The passes that move shards, activations and optimizer state between the host and the device."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import fx

from zerograph import _torch
from zerograph.passes import ir
from zerograph.schedule.nodes import (
    AllGather,
    Compute,
    Direction,
    Formula,
    Offload,
    Reload,
    Update,
    UpdateSchedule,
    WaitReload,
)
from zerograph.sharding.layout import Layout
from zerograph.sharding.portions import cut_portions


def offload(graph: fx.Graph, context: ir.Context) -> fx.Graph:
    """Start reloading a unit's offloaded shards one `Compute` before its gather."""
    previous = None
    for node in ir.calls(graph, AllGather, Compute):
        if node.target is Compute:
            previous = node
        elif context.layout.has_offloaded_shards(unit := ir.field(node, "unit")):
            ir.insert_before(previous or node, Reload, what="weights", unit=unit)
    return graph


def offload_activations(graph: fx.Graph, direction: Direction) -> None:
    """Offload a captured graph's activations after their last use, and reload them early."""
    inputs = graph.find_nodes(op="placeholder")
    results: Any = graph.output_node().args[0]
    computes = ir.calls(graph, Compute)
    for early, node in zip([*computes[:1], *computes], computes, strict=False):
        if "activations" not in node.meta:
            continue
        positions, nbytes = node.meta["activations"]
        fields = {"what": "activations", "nbytes": nbytes}
        if direction == "forward":
            ir.insert_before(ir.after(node), Offload, *(results[p] for p in positions), **fields)
        else:
            ir.insert_before(early, Reload, *(inputs[p] for p in positions), **fields)
            ir.insert_before(node, WaitReload, *(inputs[p] for p in positions), **fields)


class Activations(NamedTuple):
    """The saved tensors that a forward's segment is the last to use, or a backward's the first."""

    positions: tuple[int, ...]  # among the forward's results, or the backward's inputs
    nbytes: Formula


def find_activations(
    graph: fx.Graph, outputs: int | None, threshold: int, names: Mapping[Any, Any] | None = None
) -> None:
    """List the saved tensors that are worth offloading, in each `Compute`'s `meta["activations"]`.

    The arguments are those of `measure_costs`.
    """
    computes = ir.calls(graph, Compute)
    values: Any = graph.find_nodes(op="placeholder")
    staying = [node for node in values if outputs is not None or ir.is_tangent(node)]
    if outputs is not None:
        values = graph.output_node().args[0]
        staying += values[:outputs]
    taken = {storage for node in staying for storage in _storages(node)}

    user: dict[Any, fx.Node] = {}
    for compute in computes if outputs is not None else reversed(computes):
        for node in (*compute.all_input_nodes, *compute.users):
            user.update(dict.fromkeys([node, *_storages(node)], compute))

    positions: dict[fx.Node, list[int]] = defaultdict(list)
    sizes: dict[fx.Node, dict[int, Formula]] = defaultdict(dict)
    for position, node in enumerate(values):
        if not _storages(node) - taken or node not in user:
            continue
        (storage,), nbytes = _storages(node), node.meta["val"].untyped_storage().nbytes()
        if _torch.size_formula(nbytes, {}) >= threshold:
            # A backward may need one view of a storage long before another.
            positions[user[storage if outputs is not None else node]].append(position)
            sizes[user[storage]][storage] = _torch.size_formula(nbytes, names or {})
    for compute, own in positions.items():
        compute.meta["activations"] = Activations(tuple(own), sum(sizes[compute].values()))


def _storages(node: Any) -> set[int]:
    value = node.meta.get("val") if isinstance(node, fx.Node) else None
    return ir.storages(value) if isinstance(value, torch.Tensor) else set()


def plan_update(layout: Layout) -> UpdateSchedule:
    """Read each portion of an optimizer step during the update before, and write it after."""
    portions = cut_portions(layout)
    reloads = [Reload("state", each.unit, portion=number) for number, each in enumerate(portions)]
    nodes: list[Reload | WaitReload | Update | Offload] = [*reloads[:1]]
    for number, (unit, _, _) in enumerate(portions):
        nodes += *reloads[number + 1 : number + 2], WaitReload("state", unit, portion=number)
        nodes += Update(unit, number), Offload("state", unit, portion=number)
    return UpdateSchedule(portions, tuple(nodes))
