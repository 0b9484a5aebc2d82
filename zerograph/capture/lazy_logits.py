"""Returns a head's logits as a promise, which takes no memory and no time until it is used.

The graph returns the head's input in their place, and a chunked loss is its only use of the head.
The logits are computed from that input and the masters when the script first uses them. The
promise is an autograd node like any other, whose backward computes the product again.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch
import torch.nn.functional as F
from torch import Tensor, fx

from zerograph import _torch
from zerograph.errors import StaleScheduleError
from zerograph.passes import ir
from zerograph.passes.chunk_loss import Head, checksum, chunk_loss, example, replay
from zerograph.runtime.handles import param_id_of
from zerograph.sharded_param import ShardedParam
from zerograph.state import ZeroState, resolve_param_ids

# These methods need no values. Accelerate calls `float` on all outputs of a forward under autocast.
_WITHOUT_VALUES = (
    *("size", "dim", "numel", "is_floating_point", "element_size", "__len__"),
    *("float", "retain_grad"),
)
# These functions must get the promise itself, which is where its gradient arrives.
_AUTOGRAD = "register_hook", "grad", "backward"


class LazyHeads:
    """The heads of a Dynamo graph for which `chunk_loss` with `lazy` returns no logits."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.heads: list[Head] = []
        if ir.calls(module.graph, F.cross_entropy):
            self.heads = chunk_loss(fx.GraphModule(module, ir.copy_of(module.graph)), lazy=True)
            _torch.set_traceable(LazyLogits, False)
        placeholders = module.graph.find_nodes(op="placeholder")
        self._symbols = _torch.symbolic_inputs(map(example, placeholders))

    def __bool__(self) -> bool:
        return bool(self.heads)

    def nbytes(self, inputs: Sequence[Any], *, fused: bool) -> tuple[int, int]:
        """Return the bytes of a call's real logits, and the most that making them takes."""
        sizes = {symbol: sympy.Integer(inputs[at]) for at, symbol in self._symbols.items()}
        held = peak = 0
        for head in self.heads:
            numel = int(_torch.size_formula(head.numel, sizes))
            product, result = (numel * dtype.itemsize for dtype in head.dtypes)
            # The loss reads the product. Without fusion, a step's input and output lie beside it.
            copies = min(len(head.steps), 1 if fused else 2)
            held, peak = held + result, peak + product + copies * result
        return held, peak

    def promise(self, outputs: list[Any], inputs: Sequence[Any], promises: "Promises") -> list[Any]:
        """Turn what a lazy graph has returned into its original results."""
        results, checksums = outputs[: -len(self.heads)], outputs[-len(self.heads) :]
        for head, expected in zip(self.heads, checksums, strict=True):
            handles = [inputs[position] for position in head.handles]
            zero_state, indices = resolve_param_ids(map(param_id_of, handles))
            recipe = _Recipe(head, [zero_state.sharded_params[i] for i in indices], expected)
            promise = promises.add(recipe, results[head.result])
            results[head.result] = _PromiseFunction.apply(promise, results[head.result], *handles)
        return results


class _Recipe(NamedTuple):
    """How one forward's logits follow from the head's input."""

    head: Head
    params: list[ShardedParam]
    checksum: Tensor  # the weights' checksum, as that forward used them

    def weights(self, kept: list[Tensor] | None = None) -> list[Tensor]:
        """Return the weights of the forward in the product's dtype, or raise if they are gone."""
        weights = kept or [_gather(param) for param in self.params]
        # No version counter sees a fused optimizer, an edit through `data`, or another rank's.
        if not torch.equal(checksum(weights), self.checksum):
            raise StaleScheduleError(
                "With this 'memory_limit', 'padding_free' or 'prefix_sharing', the logits are "
                f"computed at their first use, and '{self.params[0].spec.name}' is not what the "
                "forward had. Use them before the optimizer's step or any other edit."
            )
        return [weight.detach().to(self.head.dtypes[0]) for weight in weights]

    def logits(self, hidden: Tensor, weights: list[Tensor]) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            return replay(self.head.steps, F.linear(hidden.to(weights[0].dtype), *weights))


def _gather(param: ShardedParam, *, copy: bool = False) -> Tensor:
    """Return the whole weight in the compute dtype. Other ranks join only if they must."""
    if (weight := param.current_weight()) is not None:
        return weight.clone() if copy else weight
    if param.spec.travels:
        return param.read(param.spec.dtype)
    return param.zero_state.sharder.unsharded(param.master, param.spec, param.spec.dtype)


@dataclass(eq=False)
class _Promise:
    """Lives for as long as logits that are not computed yet need it."""

    recipe: _Recipe
    hidden: Tensor
    on_use: Callable[[], None]
    kept: list[Tensor] | None = None

    def compute(self, lazy: Tensor) -> Tensor:
        self.on_use()
        with _torch.outside_autograd():
            weights = self.recipe.weights(self.kept)
            logits = self.hidden.new_empty(lazy.shape, dtype=lazy.dtype)
            # In parts, the product and the copies that a cast or a soft cap makes stay small.
            parts = (tensor.flatten(0, -2).chunk(16) for tensor in (logits, self.hidden))
            for part, hidden in zip(*parts, strict=True):
                part.copy_(self.recipe.logits(hidden, weights))
        return logits


class Promises:
    """One model's lazy logits that are alive and not computed. `on_use` precedes a computation."""

    def __init__(self, on_use: Callable[[], None] = lambda: None) -> None:
        self.were_used = False
        self._on_use = on_use
        self._open: weakref.WeakSet[_Promise] = weakref.WeakSet()

    def add(self, recipe: _Recipe, hidden: Tensor) -> _Promise:
        self._open.add(promise := _Promise(recipe, hidden.detach(), self._note_use))
        return promise

    def _note_use(self) -> None:
        self.were_used = True
        self._on_use()

    def bytes_to_keep(self) -> int:
        """Return what `keep_weights` would allocate."""
        params = {p for promise in self._open if not promise.kept for p in promise.recipe.params}
        return sum(param.spec.numel * param.spec.dtype.itemsize for param in params)

    def keep_weights(self) -> None:
        """Keep a copy of the heads' weights, so that the logits outlast an optimizer's step."""
        copy_of = functools.cache(functools.partial(_gather, copy=True))
        with _torch.outside_autograd():
            for promise in self._open:
                promise.kept = promise.kept or [copy_of(param) for param in promise.recipe.params]


_promises: weakref.WeakKeyDictionary[ZeroState, Promises] = weakref.WeakKeyDictionary()


def promises_without_limit(zero_state: ZeroState) -> Promises:
    """Return the promises of a model without a memory limit, which outlast every step."""
    if zero_state not in _promises:
        _promises[zero_state] = Promises()
        zero_state.call_before_update(_promises[zero_state].keep_weights)
    return _promises[zero_state]


class _PromiseFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, promise: _Promise, hidden: Tensor, *handles: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden)
        ctx.recipe = recipe = promise.recipe
        shape = *hidden.shape[:-1], recipe.params[0].spec.shape[0]
        return LazyLogits.of(promise, shape, recipe.head.dtypes[1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:  # type: ignore[override]
        params, of_hidden = ctx.recipe.params, None
        if gradient is not None:
            runtime = params[0].zero_state.runtime
            runtime.enter_backward()
            with torch.enable_grad():
                operands = *ctx.saved_tensors, *ctx.recipe.weights()
                leaves = [operand.detach().requires_grad_() for operand in operands]
                logits = ctx.recipe.logits(leaves[0], leaves[1:])
            of_hidden, *of_weights = torch.autograd.grad(logits, leaves, gradient)
            pairs = zip(params, of_weights, strict=True)
            for param, of_weight in itertools.compress(pairs, ctx.needs_input_grad[2:]):
                runtime.add_gradient(param.index, of_weight)
        return None, of_hidden, *[None] * len(params)


class LazyLogits(Tensor):
    """Logits that have a shape and a dtype, and get their values at their first use."""

    stands_in = True
    _logits: Tensor | _Promise

    @classmethod
    def of(cls, promise: _Promise, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        like = torch.empty(shape, dtype=dtype, device="meta")
        lazy = _torch.make_wrapper(cls, like, promise.hidden.device)
        lazy._logits = promise
        return lazy

    def _computed(self) -> Tensor:
        if isinstance(self._logits, _Promise):
            self._logits = self._logits.compute(self)
        return self._logits

    def _plain(self) -> Tensor:
        """Return the values as a plain tensor that autograd takes for a view of this one."""
        self._computed()
        with _torch.without_torch_function():
            return self[...]

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _use(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # Inference mode skips autograd, which would have done this.
        if func is ir.aten.to.dtype:
            return func.decompose(*args, **kwargs or {})  # type: ignore[attr-defined]
        is_widened = func is ir.aten._to_copy.default and kwargs == {"dtype": torch.float32}
        if is_widened and isinstance(args[0]._logits, _Promise):
            return cls.of(args[0]._logits, args[0].shape, torch.float32)
        args, kwargs = _torch.tree_map_only(cls, cls._computed, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._computed().__reduce_ex__(protocol)


@torch.compiler.disable
def _use(func: Any, args: Any, kwargs: Any) -> Any:
    name = func.__name__
    if name in _AUTOGRAD:
        return _torch.without_override(func)(*args, **kwargs)
    # torch's own attributes take values through the dispatcher. Those in Python want a pointer.
    is_attribute = name in ("__get__", "__set__") and not isinstance(func.__self__, property)
    if is_attribute or name in _WITHOUT_VALUES:
        return _torch.call_without_torch_function(func, (), args, kwargs)
    args, kwargs = _torch.tree_map_only(LazyLogits, LazyLogits._plain, (args, kwargs))
    return func(*args, **kwargs)
