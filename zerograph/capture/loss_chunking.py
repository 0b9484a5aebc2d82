"""Finds a linear head whose result reaches `cross_entropy`, and computes that loss in chunks.

A `LossChunking` mode follows the head's result through casts, scales, soft caps, shifts and
reshapes. It runs while AOTAutograd traces a graph, and in the eager code of a model that loops
over its blocks in its own forward. The plain logits are still made wherever something else uses
them, and stay differentiable.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from zerograph import _torch
from zerograph.capture.output_hooks import HookWatch, reroutable
from zerograph.kernels.cross_entropy import Transform
from zerograph.passes.loss_op import summed_loss
from zerograph.runtime.eager import user_hooks_saved_tensors

# Below these, the logits are no large part of a step's memory.
FEWEST_CLASSES, FEWEST_LOGITS = 256, 1 << 19

_CASTS = "float", "to", "type_as", "contiguous", "clone"
_RESHAPES = "view", "reshape", "flatten"

# The sum of the losses for a head's plain result, targets, counted tokens and transform.
SummedLoss = Callable[[Tensor, Tensor, Tensor, Transform], Tensor]


Step = Callable[[Tensor], Tensor]


def _in_order(numbers: Tensor) -> Tensor:
    return numbers


@dataclass(frozen=True)
class _Logits:
    """What a tensor is, in terms of a head's plain result.

    Attributes:
        width: The number of the head's inputs.
        operands: The head's input, weight and bias, unless a captured graph has read them.
        plain: Returns that result.
        tokens: Makes a tensor of this one's shape, without the classes, that numbers its tokens.
        class_dim: The dimension of the classes, counted from the end.
        is_linear: Whether the head is one call of `linear`.
        watches: In eager code, one for each tensor from the head's result to this one, with the
            function that makes this one's values of that one's.
    """

    summed_loss: SummedLoss
    width: int
    operands: tuple[Tensor, Tensor, Tensor | None] | None
    plain: Callable[[], Any]
    tokens: Callable[[Tensor], Tensor] = _in_order
    transform: Transform = Transform()  # noqa: RUF009, it is immutable
    class_dim: int = -1
    is_linear: bool = False
    watches: tuple[tuple[HookWatch, Step], ...] = ()


class LossChunking(TorchFunctionMode):
    """Follows the results of linear layers, and replaces a cross entropy of one."""

    def __init__(self, *, is_eager: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._is_eager = is_eager
        self._known: dict[int, tuple[weakref.ref[Tensor], _Logits]] = {}

    def follow(self, result: Tensor, width: int, loss: SummedLoss, operands: Any = None) -> None:
        """Follow the result of a head with `width` inputs, if chunks would save memory.

        They keep the weight's gradient in place of the logits, so few tokens gain nothing. fp16
        could not make its gradients before the loss scale is known.
        """
        if result.grad_fn is None or result.dim() < 2 or result.dtype == torch.float16:
            return
        if not result.is_floating_point() or result.shape[-1] < FEWEST_CLASSES:
            return
        if isinstance(result, DTensor):
            return
        watches = ((HookWatch(result), _in_order),) if self._is_eager else ()
        self._note(result, _Logits(loss, width, operands, weakref.ref(result), watches=watches))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        found = self._find(args[0]) if args else None
        if func is F.cross_entropy and found and self._applies(found):
            if (loss := _chunked(found, *args, **kwargs)) is None:
                return func(*args, **kwargs)
            return _reroutable(found, loss, args, kwargs) if self._is_eager else loss
        result = func(*args, **kwargs)
        if _writes(name, args, kwargs):
            self._known.clear()
            if found is not None and name == "add_" and not kwargs:
                self._follow_sum(found, result, *args)
        elif name in ("linear", "matmul") and len(args) > 1 and args[1].dim() == 2:
            weight = args[1] if name == "linear" else args[1].t()
            self._follow_product(result, args[0], weight, [*args[2:], kwargs.get("bias")][0])
            if name == "linear" and (head := self._find(result)) is not None:
                self._note(result, replace(head, is_linear=True))
        elif found is not None and isinstance(result, Tensor) and result is not args[0]:
            if name == "add" and not kwargs:
                self._follow_sum(found, result, *args)
            elif (derived := _derive(found, name, result, args, kwargs)) is not None:
                plain = found.plain()
                watches = self._watches_of(result, found, func, args[1:], kwargs)
                self._note(result, replace(derived, plain=lambda: plain, watches=watches))
        return result

    def _applies(self, found: _Logits) -> bool:
        """Whether a loss may pass these logits by.

        A hook on them or an edit needs the loss's gradient, and a checkpoint's recomputation has
        no mode.
        """
        is_needed = any(watch.is_hooked or watch.is_edited for watch, _ in found.watches)
        return not (self._is_eager and (is_needed or user_hooks_saved_tensors()))

    def _watches_of(
        self, result: Tensor, source: _Logits, func: Any, others: Any, kwargs: Any
    ) -> tuple[tuple[HookWatch, Step], ...]:
        if not self._is_eager:
            return ()

        def then(step: Step) -> Step:
            return lambda values: func(step(values), *others, **kwargs)

        earlier = ((watch, then(step)) for watch, step in source.watches)
        return *earlier, (HookWatch(result), _in_order)

    def can_be_lazy(self, tensor: Tensor) -> bool:
        """Whether the tensor is a pointwise function of a linear layer's result."""
        found = self._find(tensor)
        return found is not None and found.is_linear and found.tokens is _in_order

    def _follow_product(self, result: Tensor, hidden: Tensor, weight: Tensor, bias: Any) -> None:
        if bias is None or bias.shape == weight.shape[:1]:
            loss = functools.partial(summed_loss, hidden, weight, bias)
            self.follow(result, weight.shape[1], loss, (hidden, weight, bias))

    def _follow_sum(self, found: _Logits, result: Tensor, logits: Tensor, term: Any) -> None:
        """Follow a bias that is added after the product."""
        if found.operands is None or found.plain() is not logits or not isinstance(term, Tensor):
            return
        if any(watch.is_hooked for watch, _ in found.watches):
            return
        if result.dtype != logits.dtype or not 0 < term.dim() <= logits.dim():
            return
        if all(_torch.is_known(n == logits.shape[-1]) for n in (term.numel(), term.shape[-1])):
            hidden, weight, bias = found.operands
            total = term.flatten() if bias is None else bias + term.flatten()
            self._follow_product(result, hidden, weight, total)
            if (head := self._find(result)) is not None and result is not logits:
                watches = self._watches_of(result, found, torch.add, (term,), {})
                self._note(result, replace(head, watches=watches))

    def _note(self, tensor: Tensor, logits: _Logits) -> None:
        # An entry must not outlive its tensor, since it keeps the head's input and result alive.
        known, key = self._known, id(tensor)
        known[key] = weakref.ref(tensor, lambda _: known.pop(key, None)), logits

    def _find(self, value: Any) -> _Logits | None:
        entry = self._known.get(id(value))
        return None if entry is None else entry[1]

    def __exit__(self, *error: Any) -> None:
        self._known.clear()
        super().__exit__(*error)  # type: ignore[no-untyped-call]


def _writes(name: str, args: Any, kwargs: Any) -> bool:
    """Whether an op may change a floating tensor, which a head may have read or made."""
    in_place = name.endswith("_") and not name.endswith("__")
    in_place |= name.startswith("__set") or (name.startswith("__i") and not name.startswith("__in"))
    target = kwargs.get("out", args[0] if args and (in_place or kwargs.get("inplace")) else None)
    return target is not None and not (
        isinstance(target, Tensor) and not target.is_floating_point()
    )


def _derive(found: _Logits, name: str, result: Tensor, args: Any, kwargs: Any) -> _Logits | None:
    """Describe the result of an op on logits, if it still is a function of the head's result."""
    source, (scale, cap) = args[0], found.transform
    # Inside a custom autograd function, whose backward may do anything, no op has a node.
    if result.grad_fn is None:
        return None
    if name in _CASTS:
        is_wider = torch.promote_types(source.dtype, result.dtype) == result.dtype
        is_exact = is_wider and result.is_floating_point()
        return found if is_exact and result.device == source.device else None
    if name in ("mul", "div", "true_divide") and not kwargs:
        if not isinstance(args[1], int | float | torch.SymFloat) or not float(args[1]):
            return None
        factor = float(args[1]) if name == "mul" else 1 / float(args[1])
        transform = Transform(scale, cap * factor) if cap else Transform(scale * factor)
        return replace(found, transform=transform)
    if name == "tanh":
        return None if cap else replace(found, transform=Transform(scale, 1.0))
    if found.class_dim != -1 or result.dim() < 2 or result.dtype != source.dtype:
        return None
    before, shape = found.tokens, result.shape
    if name in ("transpose", "permute") and not kwargs:
        order = list(range(source.dim()))
        if name == "transpose":
            order[args[1]], order[args[2]] = order[args[2]], order[args[1]]
        else:
            order = [order[dim] for dim in _torch.tree_leaves(args[1:])]
        class_dim = order.index(source.dim() - 1)
        del order[class_dim]
        return replace(
            found, tokens=lambda t: before(t).permute(order), class_dim=class_dim - source.dim()
        )
    if not _torch.is_known(shape[-1] == source.shape[-1]):
        return None
    if name in _RESHAPES:
        return replace(found, tokens=lambda t: before(t).reshape(shape[:-1]))
    if name == "__getitem__":
        index = args[1] if isinstance(args[1], tuple) else (args[1],)
        if all(isinstance(part, slice) or part is ... for part in index):
            whole = source.shape
            return replace(
                found, tokens=lambda t: before(t)[..., None].expand(whole)[index][..., 0]
            )
    return None


def _chunked(
    found: _Logits,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    """Return the cross entropy with these arguments, or `None` if it cannot go in chunks."""
    is_unusual = any(option is not None for option in (weight, size_average, reduce))
    if is_unusual or label_smoothing or reduction not in ("mean", "sum"):
        return None
    if found.class_dim + logits.dim() != 1 or target.dtype != torch.int64:
        return None
    plain = found.plain()
    count = plain.numel() // plain.shape[-1]
    if not torch.is_grad_enabled() or plain.numel() < FEWEST_LOGITS or 2 * count < found.width:
        return None
    numbers = torch.arange(count, device=plain.device)
    tokens = found.tokens(numbers.view(plain.shape[:-1]))
    if tokens.shape != target.shape or target.device != plain.device:
        return None
    # A token that a shift has left out counts as an ignored one.
    targets = torch.full_like(numbers, ignore_index).scatter(0, tokens.flatten(), target.flatten())
    counted = targets != ignore_index
    loss = found.summed_loss(plain, targets.where(counted, 0), counted, found.transform)
    if reduction == "mean":
        # As in torch, the mean of no tokens is not a number, and its gradients are zero.
        total = counted.sum()
        loss = loss / total.clamp(min=1) + torch.where(total > 0, 0, torch.nan)
    is_widened = torch.is_autocast_enabled(plain.device.type)
    return loss if is_widened else loss.to(logits.dtype)


def _reroutable(found: _Logits, loss: Tensor, args: Any, kwargs: Any) -> Tensor:
    """Let a hook that the logits get later have the plain loss's gradient."""
    watches, others = found.watches, [_own_copy(argument) for argument in args[1:]]

    def values() -> list[Tensor | None]:
        known = ((watch.values(), step) for watch, step in reversed(watches))
        return [next((step(tensor) for tensor, step in known if tensor is not None), None)]

    def plain_loss(logits: Tensor) -> list[Tensor]:
        return [F.cross_entropy(logits, *others, **kwargs)]

    return reroutable([loss], args[:1], [watch for watch, _ in watches], values, plain_loss)[0]


def _own_copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def name_default_loss(module: Any) -> None:
    """Spare a transformers model the log message that would break its graph before the loss."""
    if hasattr(type(module), "loss_function") and vars(module).get("loss_type", "") is None:
        module.loss_type = "ForCausalLM"


def has_chunkable_loss(graph: fx.Graph) -> bool:
    """Whether a Dynamo graph has a cross entropy, and no gradient hook for chunks to pass by."""
    names = {getattr(node.target, "__name__", node.target) for node in graph.nodes}
    has_hook = any(str(name).lstrip("_").startswith("register_hook") for name in names)
    return not has_hook and any(node.target is F.cross_entropy for node in graph.nodes)


@contextlib.contextmanager
def chunking_losses_of(module: fx.GraphModule) -> Iterator[None]:
    """Make a Dynamo graph that has a cross entropy run under the mode, while it is traced."""
    with contextlib.ExitStack() as stack:
        graph = module.graph
        if has_chunkable_loss(graph):

            def begin() -> None:
                stack.enter_context(LossChunking())

            def end() -> None:
                stack.close()

            first = next(node for node in graph.nodes if node.op != "placeholder")
            for anchor, function in ((first, begin), (graph.output_node(), end)):
                with graph.inserting_before(anchor):
                    graph.call_function(function)
            module.recompile()
        yield
