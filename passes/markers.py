"""The ops that stand for a weight and its gradient while Dynamo and AOTAutograd trace.

`bind` then replaces the handles that they take with the parameters of one call.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx

from zerograph.errors import UnsupportedError
from zerograph.passes import ir


def _never_runs() -> UnsupportedError:
    return UnsupportedError(
        "A parameter is read where zerograph cannot schedule its gather: in a function with a "
        "torch.compile of its own, or in the body of an op such as torch.cond or flex_attention. "
        "Remove that torch.compile, or read the parameter outside and pass it in."
    )


def _metadata(description: str) -> tuple[list[int], dict[str, Any]]:
    device, dtype, *shape = description.split()
    return list(map(int, shape)), {"dtype": getattr(torch, dtype), "device": device}


@torch.library.custom_op("zerograph::read", mutates_args=())
def _read(handle: Tensor, description: str) -> Tensor:
    if not torch.compiler.is_compiling():
        raise _never_runs()
    # To guard on `hasattr(model, "dtype")`, Dynamo runs that property, which looks at a weight.
    shape, options = _metadata(description)
    return torch.zeros((), **options).expand(shape)


@torch.library.custom_op("zerograph::reduce", mutates_args=())
def _reduce(gradient: Tensor, handle: Tensor) -> Tensor:
    raise _never_runs()


@_read.register_fake
def _(handle: Tensor, description: str) -> Tensor:
    shape, options = _metadata(description)
    return handle.new_empty(shape, **options)


@_reduce.register_fake
def _(gradient: Tensor, handle: Tensor) -> Tensor:
    return torch.empty_like(handle)


def _save_handle(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0])


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
    return REDUCE(gradient, *ctx.saved_tensors), None


_read.register_autograd(_differentiate, setup_context=_save_handle)

READ = torch.ops.zerograph.read.default
REDUCE = torch.ops.zerograph.reduce.default


def add_term(marker: fx.Node, term: Any) -> None:
    """Make a `reduce` marker take the sum of this term and its own gradient."""
    terms = term, marker.args[0]
    first, second = (each.meta["val"] for each in terms)  # type: ignore[union-attr]
    with marker.graph.inserting_before(marker), first.fake_mode:
        total = marker.graph.call_function(torch.ops.aten.add.Tensor, terms)
        total.meta = {**marker.meta, "val": first + second}
    total.meta.pop("tensor_meta", None)
    marker.update_arg(0, total)


def handle_positions(graph: fx.Graph) -> list[int]:
    return [
        position
        for position, node in enumerate(graph.find_nodes(op="placeholder"))
        if any(_handle_of(user) is node for user in node.users)
    ]


def _handle_of(node: fx.Node) -> Any:
    return node.args[0] if node.target is READ else node.args[1] if node.target is REDUCE else None


def bind(module: fx.GraphModule, params: Mapping[int, int], dead: frozenset[str]) -> fx.Graph:
    """Copy the graph, with markers that name parameters in place of those that take handles.

    Args:
        module: A forward or backward graph.
        params: For each position of a handle, its parameter.
        dead: The tangents of outputs that the loss does not depend on. A gradient that only they
            feed must be None, as in eager PyTorch, and a sum need not read them.
    """
    graph = fx.Graph(owning_module=module)
    copies: dict[fx.Node, fx.Node] = {}
    graph.output(graph.graph_copy(module.graph, copies))
    placeholders = graph.find_nodes(op="placeholder")
    param_of = {placeholders[position]: param for position, param in params.items()}

    tangents = set(filter(ir.is_tangent, placeholders))
    from_live = ir.descendants(graph, {node for node in tangents if node.name not in dead})
    unused = ir.descendants(graph, tangents) - from_live
    _drop_terms(graph, unused)

    output = graph.output_node()
    results: Any = output.args[0]
    reduced = [r for r in results if r is not None and getattr(r, "target", None) is REDUCE]
    output.args = (tuple(None if r in reduced or r in unused else r for r in results),)
    for node in ir.calls(graph, READ):
        node.target, node.args = ir.read, (param_of[_handle_of(node)],)
    for node in reduced:
        if node not in unused:
            node.target, node.args = ir.reduce, (node.args[0], param_of[_handle_of(node)])
    _sum_tied_gradients(graph)
    graph.eliminate_dead_code(lambda node: node.target is ir.reduce or node.is_impure())
    return graph


def _sum_tied_gradients(graph: fx.Graph) -> None:
    """Reduce each parameter once, also where two of the graph's handles name the same one.

    Dynamo has no guard against that, so a block with tied weights may run an untied block's graph.
    """
    latest: dict[Any, fx.Node] = {}
    for node in ir.calls(graph, ir.reduce):
        if (earlier := latest.get(node.args[1])) is not None:
            add_term(node, earlier.args[0])
            graph.erase_node(earlier)
        latest[node.args[1]] = node


def _drop_terms(graph: fx.Graph, zeros: set[fx.Node]) -> None:
    """Make `x + zero` read only `x`, where that changes no shape or layout that is relied on."""
    for total in graph.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor):
        rest = [term for term in total.args if term not in zeros]
        if len(rest) != 1 or not isinstance(rest[0], fx.Node) or total.kwargs:
            continue
        term, value = rest[0].meta["val"], total.meta["val"]
        is_same = signature(term) == signature(value)
        is_result = [user.op == "output" or user.target is REDUCE for user in total.users]
        if is_same and not any(is_result):
            total.replace_all_uses_with(rest[0])
        elif is_same or (
            all(is_result) and str((term.shape, term.dtype)) == str((value.shape, value.dtype))
        ):
            # A result or a gradient must not come to share its memory with another.
            total.target, total.args = torch.ops.aten.clone.default, (rest[0],)
            with term.fake_mode:
                total.meta = {**total.meta, "val": term.clone()}
            total.meta.pop("tensor_meta", None)


def reads_any(module: fx.GraphModule, dead: frozenset[str]) -> bool:
    """Whether the backward graph reads one of these tangents, and so needs zeros for it."""
    graph = bind(module, {position: position for position in handle_positions(module.graph)}, dead)
    return any(node.users for node in graph.find_nodes(op="placeholder") if node.name in dead)


def signature(value: Any) -> str:
    """Describe all that a kernel may assume of a fake value."""
    if isinstance(value, torch.Tensor):
        return str((value.shape, value.stride(), value.storage_offset(), value.dtype, value.device))
    return str(value)
