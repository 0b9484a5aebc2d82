"""Makes an op that may draw random numbers give the same results when a backward repeats it.

torch restores the random state only for ops with its tag for randomness, which a library's own
kernels, such as flash attention's, do not carry. So any op that is not known to be pure takes a
*ticket*: a small tensor that its first run fills with the random state, for later runs to start
from. An op that cannot take one is saved, and never repeated.
"""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import CheckpointPolicy

from zerograph import _torch
from zerograph.passes import ir

_PURE_NAMESPACES = "aten", "prims", "zerograph", "zerograph_ops", "inductor", "debugprims"
# A Triton kernel takes its seed as an argument.
_PURE_HIGHER_ORDER_OPS = "flex_attention", "triton_kernel_wrapper_functional"
_RECOMPUTED = CheckpointPolicy.PREFER_RECOMPUTE, CheckpointPolicy.MUST_RECOMPUTE


class _Call(NamedTuple):
    """An op with its constant arguments. `Tensor` and `int` stand for those that a run gives."""

    op: Any
    arguments: list[Any]
    structure: Any

    def __call__(self, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
        given: dict[Any, Any] = {Tensor: iter(tensors), int: iter(sizes)}
        leaves = [next(given[each]) if isinstance(each, type) else each for each in self.arguments]
        args, kwargs = self.structure.unflatten(leaves)
        results = self.op(*args, **kwargs)
        return [results] if isinstance(results, Tensor) else list(results)


# The wrapped calls, by descriptions that are equal in every process, as Inductor's cache needs.
_calls: dict[str, _Call] = {}


@torch.library.custom_op("zerograph_ops::new_ticket", mutates_args=())
def _new_ticket(device: torch.device, number: int) -> Tensor:
    """Return a ticket whose first byte says that it is empty. Equal calls would be merged."""
    return torch.zeros(_ticket_size(device), dtype=torch.uint8, device="cpu")


@torch.library.custom_op("zerograph_ops::repeatable", mutates_args=())
def _repeatable(
    tensors: list[Tensor], sizes: list[int], call: str, ticket: Tensor, device: torch.device
) -> list[Tensor]:
    # The array shares the ticket's memory, and autograd sees no write to it.
    stored, state = ticket.numpy(), _torch.rng_state(device)
    if not stored[0]:
        stored[0], stored[1:] = 1, state.numpy()
        return _calls[call](tensors, sizes)
    _torch.set_rng_state(ticket[1:], device)
    try:
        return _calls[call](tensors, sizes)
    finally:
        _torch.set_rng_state(state, device)


def _ticket_size(device: torch.device) -> int:
    with _torch.outside_tracing():
        return 1 + len(_torch.rng_state(device))


_new_ticket.register_fake(
    lambda device, _: torch.empty(_ticket_size(device), dtype=torch.uint8, device="cpu")
)
_repeatable.register_fake(lambda tensors, sizes, call, *_: _calls[call](tensors, sizes))


def make_repeatable(joint: fx.Graph) -> None:
    """Give a ticket to each op that is tagged for recomputation and is not known to be pure."""
    for number, node in enumerate(list(joint.nodes)):
        if node.meta.get("recompute") not in _RECOMPUTED or _is_pure(node):
            continue
        leaves, structure = _torch.tree_flatten((tuple(node.args), dict(node.kwargs)))
        values = [leaf.meta["val"] for leaf in leaves if isinstance(leaf, fx.Node)]
        results = (
            node.meta["val"] if isinstance(node.meta["val"], list | tuple) else [node.meta["val"]]
        )
        is_plain = all(isinstance(value, Tensor | torch.SymInt) for value in values)
        is_plain &= bool(results) and all(isinstance(result, Tensor) for result in results)
        if is_plain and hasattr(node.target, "overloadpacket"):
            _add_ticket(node, leaves, structure, list(results), number)
        else:
            for saved in (node, *(user for user in node.users if user.target is operator.getitem)):
                saved.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _is_pure(node: fx.Node) -> bool:
    """Whether the node draws no random numbers, or only such that torch restores."""
    op, arguments = ir.operator_call(node)
    if op is None or ir.is_collective(node) or ir.op_name(node) in _PURE_HIGHER_ORDER_OPS:
        return True
    if op.namespace in _PURE_NAMESPACES or ir.is_product(node):
        return True
    rates = [value for name, value in arguments.items() if "dropout" in name]
    return ir.is_attention(node) and bool(rates) and all(rate == 0 for rate in rates)


def _add_ticket(
    node: fx.Node, leaves: list[Any], structure: Any, results: list[Tensor], number: int
) -> None:
    graph, device = node.graph, results[0].device
    sources = [leaf for leaf in leaves if isinstance(leaf, fx.Node)]
    tensors = [source for source in sources if not ir.is_symbolic(source)]
    arguments = [
        (Tensor if leaf in tensors else int) if leaf in sources else leaf for leaf in leaves
    ]
    description = f"{node.target}{structure.unflatten(arguments)}"
    _calls[description] = _Call(node.target, arguments, structure)
    with graph.inserting_before(node):
        ticket = graph.call_function(torch.ops.zerograph_ops.new_ticket.default, (device, number))
        inputs = tensors, list(filter(ir.is_symbolic, sources)), description, ticket, device
        repeatable = graph.call_function(torch.ops.zerograph_ops.repeatable.default, inputs)
    # These describe the original call's result and arguments.
    for key in ("tensor_meta", "eager_input_vals"):
        node.meta.pop(key, None)
    with results[0].fake_mode:  # type: ignore[attr-defined]
        empty = _new_ticket(device, number)
    ticket.meta = {**node.meta, "val": empty, "recompute": CheckpointPolicy.MUST_SAVE}
    op, named = ir.operator_call(node)
    repeatable.meta = {**node.meta, "val": results, ir.WRAPPED_CALL: (op, ir.values_of(named))}
    if isinstance(node.meta["val"], Tensor):
        node.target, node.args, node.kwargs = operator.getitem, (repeatable, 0), {}
    else:
        node.replace_all_uses_with(repeatable)
        graph.erase_node(node)
