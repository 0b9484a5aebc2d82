"""Splits the joint graph into forward and backward, such that no weight is saved."""

import itertools
from collections.abc import Iterator
from typing import Any, cast

import torch
from functorch.compile import min_cut_rematerialization_partition
from torch import Tensor, fx
from torch.utils.checkpoint import CheckpointPolicy

from zerograph import _torch
from zerograph.config import Backend
from zerograph.errors import ScheduleError
from zerograph.passes import ir
from zerograph.passes.loss_op import CHUNKED_LOSS, LOGITS_ARGUMENT
from zerograph.passes.make_repeatable import make_repeatable
from zerograph.passes.markers import READ, REDUCE, add_term

aten = torch.ops.aten


def optimize(
    module: fx.GraphModule, backend: Backend, outputs: int | None = None
) -> fx.GraphModule:
    """Run the rewrites that a graph for inference gets too. A joint graph has `outputs`."""
    _drop_unused_logits(module.graph, outputs)
    if backend != "inductor":
        return module
    # `torch.compile` runs Inductor's joint-graph passes at this point too.
    before = _results_in_weights(module.graph)
    module = _torch.joint_graph_passes(module)
    # The passes drop a copy of what is no input. A caller may write to a weight's copy, though.
    output = module.graph.output_node()
    results = list(cast(Any, output.args[0]))
    for position in _results_in_weights(module.graph) - before:
        view = results[position]
        with module.graph.inserting_before(output), view.meta["val"].fake_mode:
            results[position] = module.graph.call_function(aten.clone.default, (view,))
            results[position].meta = {**view.meta, "val": view.meta["val"].clone()}
    output.args = (tuple(results),)
    module.recompile()
    return module


def _results_in_weights(graph: fx.Graph) -> set[int]:
    """The positions of the graph's results that are weights, or views of them."""
    views: set[fx.Node] = set()
    for node in graph.nodes:
        if node.target is READ or (ir.is_view(node) and node.all_input_nodes[0] in views):
            views.add(node)
    results: Any = graph.output_node().args[0]
    return {position for position, result in enumerate(results) if result in views}


def partition(
    backend: Backend, joint: fx.GraphModule, inputs: Any, *, num_fwd_outputs: int, **options: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """Run the min-cut partitioner with the markers' constraints."""
    joint = optimize(joint, backend, num_fwd_outputs)
    _sum_before_reducing(joint.graph)
    make_repeatable(joint.graph)
    weights = ir.weight_nodes(joint.graph, READ)
    for node in weights:
        node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
        # With these, the partitioner would save what one checkpointed region hands the next.
        node.meta.pop("ac_graph_id", None)
        node.meta.pop("has_backward_hook", None)
        for user in node.users:
            # What the partitioner chooses to recompute depends on the sizes of activations,
            # which differ between ranks. The weights that backward gathers must not.
            if user not in weights:
                user.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
    joint.recompile()
    with _torch.inductor_settings():
        forward, backward = min_cut_rematerialization_partition(
            joint, inputs, num_fwd_outputs=num_fwd_outputs, **options
        )
    outputs: Any = forward.graph.output_node().args[0]
    if not ir.weight_nodes(forward.graph, READ).keys().isdisjoint(outputs[num_fwd_outputs:]):
        raise ScheduleError(
            "The partitioner saved a gathered weight for backward. Please report this with the "
            "model; torch.compiler.disable on the module's forward avoids it."
        )
    return forward, backward


def _sum_before_reducing(graph: fx.Graph) -> None:
    """Turn `reduce(a) + reduce(b)` into `reduce(a + b)`, for a weight that is read twice.

    The partitioner merges equal calls, and two reads of one weight can have equal gradients.
    """

    def markers_under(node: fx.Node) -> Iterator[fx.Node]:
        pending = [node]
        while pending:
            node = pending.pop()
            if node.target is REDUCE:
                yield node
            else:
                pending += [term for term in node.args if isinstance(term, fx.Node)]

    from_markers = ir.descendants(graph, ir.calls(graph, REDUCE))
    order = {node: position for position, node in enumerate(graph.nodes)}
    output = graph.output_node()
    for result in output.all_input_nodes:
        if result not in from_markers or result.target is REDUCE:
            continue
        markers = sorted(markers_under(result), key=order.__getitem__)
        for earlier, marker in itertools.pairwise(markers):
            add_term(marker, earlier.args[0])
        output.replace_input_with(result, markers[-1])
    graph.eliminate_dead_code()


def _drop_unused_logits(joint: fx.Graph, outputs: int | None) -> None:
    """Let the chunks compute their own logits if nothing else needs them, and else save none."""
    for loss in ir.calls(joint, CHUNKED_LOSS):
        logits: Any = loss.args[LOGITS_ARGUMENT]
        loss.update_arg(LOGITS_ARGUMENT, None)
        product = logits
        while product.op == "call_function" and ir.is_view(product):
            product = product.all_input_nodes[0]
        _read_sizes_elsewhere(joint, ir.descendants(joint, [product]))
        made = ir.descendants(joint, [product])
        results: Any = joint.output_node().args[0]
        if product.op == "placeholder" or any(
            r in made for r in _torch.tree_leaves(results)[:outputs]
        ):
            loss.update_arg(LOGITS_ARGUMENT, logits)
        # A backward through the logits themselves is rare, so it computes them again.
        for node in made:
            if (node is product or ir.is_cheap(node)) and _is_as_large(node, product):
                node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
    joint.eliminate_dead_code()


def _read_sizes_elsewhere(graph: fx.Graph, nodes: set[fx.Node]) -> None:
    """Take these nodes' dynamic sizes from earlier nodes, since a size is no use of a value."""
    first: dict[str, fx.Node] = {}
    for node in list(graph.nodes):
        if isinstance(size := node.meta.get("val"), torch.SymInt):
            earlier = first.setdefault(str(size), node)
            if earlier is not node and node in nodes:
                node.replace_all_uses_with(earlier)
                graph.erase_node(node)


def _is_as_large(node: fx.Node, product: fx.Node) -> bool:
    value = node.meta.get("val")
    is_tensor = node.op == "call_function" and isinstance(value, Tensor)
    return is_tensor and _torch.is_known(value.numel() == product.meta["val"].numel())  # type: ignore[union-attr]
