"""Finds the saved tensors of a cut graph that are worth a trip to the host."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import fx

from zerograph import _torch
from zerograph.passes import ir
from zerograph.schedule.nodes import Compute, Formula


class Activations(NamedTuple):
    """Those that a forward's segment is the last to use, or a backward's the first."""

    positions: tuple[int, ...]  # among the forward's results, or the backward's inputs
    nbytes: Formula


def find_activations(
    graph: fx.Graph, outputs: int | None, threshold: int, names: Mapping[Any, Any] | None = None
) -> None:
    """Give the `Compute`s that have some a `meta["activations"]`. Arguments as `measure_costs`."""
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
