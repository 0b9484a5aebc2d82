"""Finds a linear head whose result reaches `cross_entropy`, and computes that loss in chunks.

The matcher is `follow`. It takes one call at a time, and follows a head's result through biases,
casts, scales, soft caps, shifts and reshapes. `chunk_loss` feeds it the nodes of a Dynamo graph,
and `capture/loss_chunking.py` the calls of code that has no graph. The plain logits are still made
wherever something else uses them, and stay differentiable.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from zerograph import _torch
from zerograph.kernels.cross_entropy import Transform
from zerograph.passes import ir
from zerograph.passes.loss_op import summed_loss
from zerograph.passes.markers import READ

# With fewer classes or logits than these, the logits are no large part of a step's memory.
FEWEST_CLASSES, FEWEST_LOGITS = 256, 1 << 19

_CASTS = "float", "to", "type_as", "contiguous", "clone"
_MOVES = "view", "reshape", "flatten", "contiguous", "clone", "to"
_POINTWISE = "to", "mul", "div", "tanh"
# Python's operators, as the methods that they call.
_METHODS = {"truediv": "div", "true_divide": "div", "getitem": "__getitem__", "iadd": "add_"}


class Step(NamedTuple):
    """A call of one of the logits' methods."""

    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def replay(steps: tuple[Step, ...], logits: Tensor) -> Tensor:
    """Apply these steps, one after the other."""
    for method, args, kwargs in steps:
        logits = getattr(logits, method)(*args, **kwargs)
    return logits


class Logits(NamedTuple):
    """What a tensor is in terms of a linear head. In a graph, nodes stand for the tensors.

    Attributes:
        operands: The head's input, then its weight and biases unless another graph has read those.
        is_matmul: Whether the weight is given as `matmul` takes it, and not as `linear` does.
        product: The head's result with all biases. It is `None` if that is the tensor itself.
        steps: Make the tensor of the result of `linear` or `matmul`.
        transform: What those steps do to the product's values.
        class_dim: The dimension of the classes, counted from the end.
    """

    operands: tuple[Any, ...]
    is_matmul: bool = False
    product: Any = None
    steps: tuple[Step, ...] = ()
    transform: Transform = Transform()
    class_dim: int = -1

    @property
    def is_pointwise(self) -> bool:
        """Whether the tensor is a pointwise function of the result of `linear`."""
        return not self.is_matmul and all(step.method in _POINTWISE for step in self.steps)


def example(value: Any) -> Any:
    """Return the fake value of a Dynamo or ATen graph's node, and anything else as it is."""
    if not isinstance(value, fx.Node):
        return value
    return value.meta.get("example_value", value.meta.get("val"))


def first_node_of(node: fx.Node) -> fx.Node:
    """Return the node that made a tensor, which ops such as `contiguous` may have handed on."""
    while node.all_input_nodes and example(node.all_input_nodes[0]) is example(node):
        node = node.all_input_nodes[0]
    return node


def name_of(function: Any) -> str:
    """Return one name for a torch function, its method and its Python operator."""
    name = str(getattr(function, "__name__", function))
    return _METHODS.get(name, name)


def head_of(result: Tensor, *operands: Any, is_matmul: bool = False) -> Logits | None:
    """Describe the result of a linear layer, if that may be a head that gains from chunks."""
    if result.dim() < 2 or not result.is_floating_point() or _torch.is_dtensor(result):
        return None
    # fp16 could not make its gradients before the loss scale is known.
    if result.shape[-1] < FEWEST_CLASSES or (result.dtype == torch.float16 and result.grad_fn):
        return None
    is_cut_off = result.grad_fn is None and any(example(each).requires_grad for each in operands)
    return None if is_cut_off else Logits(operands, is_matmul)


def follow(found: Logits | None, name: str, args: Any, kwargs: Any, result: Any) -> Logits | None:
    """Describe a call's result, if it is a function of a head's that a chunk can compute.

    `found` describes the call's first argument.
    """
    if not isinstance(result, Tensor):
        return None
    if name in ("linear", "matmul") and len(args) > 1 and example(args[1]).dim() == 2:
        biases = [bias for bias in (*args[2:], kwargs.get("bias")) if bias is not None]
        if not all(_is_bias(example(bias), result) for bias in biases):
            return None
        return head_of(result, *args[:2], *biases, is_matmul=name == "matmul")
    # Inside a custom autograd function, whose backward may do anything, no op has a `grad_fn`.
    if found is None or (result.grad_fn is None) != (example(args[0]).grad_fn is None):
        return None
    source, others = example(args[0]), tuple(args[1:])
    if name in ("add", "add_") and found.product is None and len(found.operands) > 1:
        if kwargs or result.dtype != source.dtype or not _is_bias(example(args[1]), source):
            return None
        steps = *found.steps, Step("add", others, {})
        return found._replace(operands=(*found.operands, *others), steps=steps)
    if found.product is None:
        found = found._replace(product=args[0])
    if name in _CASTS:
        is_exact = torch.promote_types(source.dtype, result.dtype) == result.dtype
        if not (is_exact and result.is_floating_point() and result.device == source.device):
            return None
        return found if result.dtype == source.dtype else _then(found, "to", result.dtype)
    if name in ("mul", "div", "tanh"):
        return None if kwargs else _follow_arithmetic(found, name, *map(example, others))
    if found.class_dim != -1 or result.dim() < 2 or result.dtype != source.dtype:
        return None
    if name in ("transpose", "permute"):
        probe = torch.empty(*[1] * (source.dim() - 1), 2, device="meta")
        class_dim = getattr(probe, name)(*others, **kwargs).shape.index(2) - source.dim()
        return _then(found, name, *others, **kwargs)._replace(class_dim=class_dim)
    if not _torch.is_known(result.shape[-1] == source.shape[-1]):
        return None
    if name in ("view", "reshape"):
        return _then(found, "reshape", *others, *kwargs.values())
    is_slice = name == "__getitem__" and _is_slice(args[1])
    return _then(found, name, *others, **kwargs) if is_slice or name == "flatten" else None


def _is_slice(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return all(isinstance(part, slice) or part is ... for part in parts)


def _then(found: Logits, method: str, *args: Any, **kwargs: Any) -> Logits:
    return found._replace(steps=(*found.steps, Step(method, args, kwargs)))


def _is_bias(term: Any, logits: Tensor) -> bool:
    if not isinstance(term, Tensor) or not 0 < term.dim() <= logits.dim():
        return False
    return all(_torch.is_known(n == logits.shape[-1]) for n in (term.numel(), term.shape[-1]))


def _follow_arithmetic(found: Logits, name: str, number: Any = None) -> Logits | None:
    scale, cap = found.transform
    if name == "tanh":
        return None if cap else _then(found, name)._replace(transform=Transform(scale, 1.0))
    if not isinstance(number, int | float | torch.SymFloat) or not (number := float(number)):
        return None
    factor = number if name == "mul" else 1 / number
    transform = Transform(scale, cap * factor) if cap else Transform(scale * factor)
    return _then(found, name, number)._replace(transform=transform)


class Loss(NamedTuple):
    """A call of `cross_entropy` that can be computed in chunks."""

    logits: Logits
    dtype: torch.dtype  # the logits' dtype, as the call got them
    target: Any
    ignore_index: int
    reduction: str
    labels: Any = None  # the input that has all counted entries of `target`, if that is known


def match_loss(
    found: Logits,
    logits: Any,
    target: Any,
    weight: Any = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Loss | None:
    """Describe the cross entropy with these arguments, if chunks can compute it and save memory."""
    is_unusual = any(option is not None for option in (weight, size_average, reduce))
    if is_unusual or label_smoothing or reduction not in ("mean", "sum"):
        return None
    if found.product is None:
        found = found._replace(product=logits)
    given, labels, product, hidden = map(
        example, (logits, target, found.product, found.operands[0])
    )
    if found.class_dim + given.dim() != 1 or labels.shape != given.shape[:1] + given.shape[2:]:
        return None
    if labels.dtype != torch.int64 or labels.device != given.device:
        return None
    # The chunks keep the weight's gradient in place of the logits, so few tokens gain nothing.
    if product.numel() < FEWEST_LOGITS or 2 * math.prod(hidden.shape[:-1]) < hidden.shape[-1]:
        return None
    return Loss(found, given.dtype, target, ignore_index, reduction)


def loss_in_chunks(loss: Loss, summed: Callable[..., Tensor] | None = None) -> Tensor:
    """Compute the loss. `summed` is `summed_loss` with its operands, if the loss lacks those."""
    found, (hidden, *weights) = loss.logits, loss.logits.operands
    numbers = torch.arange(math.prod(hidden.shape[:-1]), device=hidden.device)
    # The tokens' numbers go the way of the logits, as if there were one class.
    tokens = numbers.view(*hidden.shape[:-1], 1)
    for step in found.steps:
        if step.method == "reshape":
            shape = step.args[0] if len(step.args) == 1 else step.args
            tokens = tokens.reshape(*shape[:-1], 1)
        elif step.method not in (*_POINTWISE, "add"):
            tokens = replay((step,), tokens)
    # A token that a shift has left out counts as an ignored one.
    ignored = torch.full_like(numbers, loss.ignore_index)
    targets = ignored.scatter(0, tokens.flatten(), loss.target.flatten())
    counted = targets != loss.ignore_index
    if summed is None:
        weight, *biases = weights
        bias = functools.reduce(torch.add, map(torch.flatten, biases)) if biases else None
        weight = weight.t() if found.is_matmul else weight
        summed = functools.partial(summed_loss, hidden, weight, bias)
    result = summed(found.product, targets.where(counted, 0), counted, found.transform, loss.labels)
    if loss.reduction == "mean":
        # As in torch, the mean of no tokens is not a number, and its gradients are zero.
        total = counted.sum()
        result = result / total.clamp(min=1) + torch.where(total > 0, 0, torch.nan)
    return result if torch.is_autocast_enabled(hidden.device.type) else result.to(loss.dtype)


class Head(NamedTuple):
    """How one of a graph's results follows from the head's input, which is returned for it."""

    result: int
    handles: tuple[int, ...]  # where the weight's and the bias's handles are among the inputs
    dtypes: tuple[torch.dtype, torch.dtype]  # the product's dtype, and the result's
    steps: tuple[Step, ...]
    numel: int | torch.SymInt


def chunk_loss(module: fx.GraphModule, *, lazy: bool = False) -> list[Head]:
    """Make a Dynamo graph compute its cross entropies in chunks.

    With `lazy`, the graph returns the input of each such head in place of its logits, and after
    all results the checksums of those heads' weights. Only then is a loss without a gradient
    chunked. Returns those heads.
    """
    graph = module.graph
    # Chunks would pass a gradient hook by.
    has_hook = any(name_of(n.target).lstrip("_").startswith("register_hook") for n in graph.nodes)
    if has_hook or not ir.calls(graph, F.cross_entropy):
        return []
    known, chunked = _match(graph), set()
    for node in ir.calls(graph, F.cross_entropy):
        found = known.get(node.args[0]) if node.args else None
        records = example(node).requires_grad
        if found is None or records != example(node.args[0]).requires_grad or not (records or lazy):
            continue
        if (loss := match_loss(found, *node.args, **node.kwargs)) is not None:  # type: ignore[arg-type]
            _replace_call(node, loss._replace(labels=_labels_of(loss)))
            chunked.add(found.operands)
    logits = {node: found for node, found in known.items() if found.operands in chunked}
    heads = _return_inputs_of_heads(graph, logits) if lazy else []
    module.recompile()
    return heads


def _labels_of(loss: Loss) -> fx.Node | None:
    """Find the graph's input of which the target is a part, perhaps padded with ignored labels."""
    node = loss.target
    while node.op != "placeholder" and node.args and not _torch.version(example(node)):
        name, options = name_of(node.target), (*node.args[2:], *node.kwargs.values())
        is_padded = name == "pad" and loss.ignore_index in options
        is_part = name == "__getitem__" and _is_slice(node.args[1])
        if not (is_padded or is_part or name in _MOVES):
            return None
        node = node.args[0]
    is_intact = node.op == "placeholder" and not _torch.version(example(node))
    return node if is_intact and loss.ignore_index < 0 else None


def _replace_call(node: fx.Node, loss: Loss) -> None:
    sources: list[fx.Node] = []
    fx.map_arg(loss, sources.append)

    def chunked_cross_entropy(*values: Any) -> Tensor:
        return loss_in_chunks(fx.map_arg(loss, dict(zip(sources, values, strict=True)).__getitem__))

    node.target, node.args, node.kwargs = chunked_cross_entropy, tuple(sources), {}


def _match(graph: fx.Graph) -> dict[Any, Logits]:
    """Describe all nodes that are functions of a head's result, and that nothing edits."""
    known: dict[Any, Logits] = {}
    # For each storage, how many of its versions are from biases that were added in place.
    added = Counter[frozenset[int]]()

    def is_intact(node: fx.Node) -> bool:
        return _torch.version(example(node)) == added[frozenset(ir.storages(example(node)))]

    def unedited(operand: fx.Node) -> fx.Node:
        """The loss reads an operand later than the head did, so one that is edited needs a copy."""
        return _copy_of(operand) if _torch.version(example(operand)) else operand

    for node in [node for node in graph.nodes if node.op.startswith("call") and node.args]:
        name, args = name_of(node.target), node.args
        if name == "mul" and not isinstance(example(args[0]), Tensor):
            args = args[::-1]
        source = known.get(args[0]) if isinstance(args[0], fx.Node) else None
        if source is not None and name == "add_":
            added[frozenset(ir.storages(example(node)))] += 1
            del known[args[0]]
        if source is not None and not is_intact(args[0]):
            source = None
        if (found := follow(source, name, args, node.kwargs, example(node))) is None:
            continue
        if found.product is None:
            with graph.inserting_before(node):
                found = found._replace(operands=tuple(map(unedited, found.operands)))
        known[node] = found
    return {node: found for node, found in known.items() if is_intact(node)}


def _copy_of(node: fx.Node) -> fx.Node:
    copy = node.graph.call_method("clone", (node,))
    copy.meta["example_value"] = example(node)
    return copy


def _return_inputs_of_heads(graph: fx.Graph, logits: dict[Any, Logits]) -> list[Head]:
    output, placeholders = graph.output_node(), graph.find_nodes(op="placeholder")
    results, heads = list(_torch.tree_leaves(output.args[0])), []
    for position, result in enumerate(tuple(results)):
        if (found := logits.get(result)) is None or not found.is_pointwise:
            continue
        reads, product = list(map(first_node_of, found.operands[1:])), found.product or result
        if all(read.target is READ for read in reads):
            handles = tuple(placeholders.index(read.args[0]) for read in reads)
            dtypes = example(product).dtype, example(result).dtype
            heads.append(Head(position, handles, dtypes, found.steps, example(result).numel()))
            with graph.inserting_before(product):
                # The script may edit hidden states that it gets too.
                results[position] = _copy_of(found.operands[0])
                results.append(graph.call_function(torch.ops.zerograph_ops.checksum, (reads,)))
    output.args = (tuple(results),)
    return heads


def checksum(weights: list[Tensor]) -> Tensor:
    """Add up the bits of each row in one pass, as integers, whose sums do not depend on order.

    The column sums of a few rows show whether columns have changed places.
    """
    sums: list[Tensor] = []
    for weight in weights:
        word = torch.int16 if weight.shape[-1] * weight.element_size() % 8 else torch.int64
        bits = torch.atleast_2d(weight.detach()).contiguous().view(word)
        sums += bits.sum(1, dtype=word).long(), bits[:64].sum(0, dtype=word).long()
    return torch.cat(sums)


# As an op, it runs torch's own sums, which are faster than those that Inductor generates.
torch.library.custom_op("zerograph_ops::checksum", checksum, mutates_args=()).register_fake(
    checksum
)
