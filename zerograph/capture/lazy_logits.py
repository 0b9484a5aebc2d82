"""Returns a head's logits as a promise, for a memory limit that has no room for them.

The graph returns the head's input in their place, so that a chunked loss is the only use of the
head. The logits are computed from that input and the masters when the script first uses them.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from zerograph import _torch
from zerograph.capture import loss_chunking
from zerograph.errors import StaleScheduleError, UnsupportedError
from zerograph.passes.markers import READ
from zerograph.runtime.handles import param_id_of
from zerograph.state import resolve_param_ids

Step = Callable[[Tensor], Tensor]

_POINTWISE = "float", "to", "contiguous", "mul", "div", "truediv", "tanh"
_METADATA = "size", "dim", "numel", "is_floating_point", "element_size", "__len__"
_ATTRIBUTES = "shape", "dtype", "device", "ndim", "requires_grad", "grad_fn", "layout", "is_cuda"


class Head(NamedTuple):
    """How one of a graph's results follows from what the graph returns in its place."""

    result: int
    handles: tuple[int, ...]  # the positions of the weight's and the bias's among the inputs
    dtypes: tuple[torch.dtype, torch.dtype]  # of the product, and of the result
    steps: tuple[Step, ...]

    def promise(self, hidden: Tensor, checksum: Tensor, inputs: Sequence[Any]) -> Tensor:
        """Wrap the head's input as the logits. The checksum is that of the forward's weights."""
        zero_state, params = resolve_param_ids(param_id_of(inputs[p]) for p in self.handles)
        masters = [zero_state.params[param] for param in params]
        watched, spec = [hidden, *masters], zero_state.layout.specs[params[0]]
        versions, records = list(map(_torch.version, watched)), torch.is_grad_enabled()

        def require(is_unchanged: bool) -> None:
            if not is_unchanged:
                raise StaleScheduleError(
                    f"Under this 'memory_limit' the logits are computed at their first use, and "
                    f"'{spec.name}' or its input is not what the forward had. Use them before the "
                    "optimizer's step or any other edit, or raise the limit."
                )

        def compute() -> Tensor:
            require(list(map(_torch.version, watched)) == versions)
            with torch.set_grad_enabled(records), torch.autocast(hidden.device.type, enabled=False):
                wholes = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in masters]
                weights = [whole.to(spec.dtype) for whole in wholes]
                # No version counter sees an edit through `data`, or one of another rank's rows.
                require(torch.equal(_checksum(*weights), checksum))
                logits = F.linear(*(tensor.to(self.dtypes[0]) for tensor in (hidden, *weights)))
                for step in self.steps:
                    logits = step(logits)
            return logits

        shape = *hidden.shape[:-1], spec.shape[0]
        return LazyLogits.of(
            compute, hidden, torch.empty(shape, dtype=self.dtypes[1], device="meta")
        )


def with_promises(heads: Sequence[Head], outputs: list[Any], inputs: Sequence[Any]) -> list[Any]:
    """Turn what a graph has returned into its original results, with promises for the logits."""
    results, checksums = outputs[: -len(heads)], outputs[-len(heads) :]
    for head, checksum in zip(heads, checksums, strict=True):
        results[head.result] = head.promise(results[head.result], checksum, inputs)
    return results


def _checksum(*weights: Tensor) -> Tensor:
    """Add up the bits of each row and column, as integers, whose sums do not depend on order."""
    sums: list[Tensor] = []
    for weight in weights:
        bits = torch.atleast_2d(weight.detach()).contiguous().view(torch.int16)
        sums += (bits.sum(dim, dtype=torch.int16) for dim in (0, 1))
    return torch.cat(sums)


def return_inputs_of_heads(module: fx.GraphModule) -> list[Head]:
    """Make a Dynamo graph with a cross entropy return each head's input in place of its logits.

    The checksums of the heads' weights follow its results.
    """
    graph, heads, checksums = module.graph, [], []
    if not loss_chunking.has_chunkable_loss(graph):
        return []
    output, placeholders = graph.output_node(), graph.find_nodes(op="placeholder")
    results: list[Any] = list(_torch.tree_leaves(output.args[0]))
    for position, result in enumerate(results):
        node, steps = result, list[Step]()
        while isinstance(node, fx.Node) and _name(node) in _POINTWISE:
            if node.all_input_nodes != [node.args[0]]:
                break
            steps.insert(0, _as_step(node))
            node = node.args[0]
        if getattr(node, "target", None) is not F.linear or node.kwargs:
            continue
        hidden, *reads = (argument for argument in node.args if argument is not None)
        product, value = node.meta["example_value"], result.meta["example_value"]
        is_edited = _torch.version(product) or _torch.version(value)
        if is_edited or product.shape[-1] < loss_chunking.FEWEST_CLASSES:
            continue
        if all(read.target is READ for read in reads):
            handles = tuple(placeholders.index(read.args[0]) for read in reads)
            heads.append(Head(position, handles, (product.dtype, value.dtype), tuple(steps)))
            results[position] = hidden
            with graph.inserting_before(node):
                checksums.append(graph.call_function(_checksum, tuple(reads)))
    output.args = ((*results, *checksums),)
    module.recompile()
    return heads


def _name(node: fx.Node) -> str:
    return "" if node.op == "placeholder" else str(getattr(node.target, "__name__", node.target))


def _as_step(node: fx.Node) -> Step:
    function: Any = getattr(Tensor, node.target) if isinstance(node.target, str) else node.target
    args, kwargs = node.args[1:], dict(node.kwargs)
    return lambda logits: function(logits, *args, **kwargs)


class LazyLogits(Tensor):
    """Logits that have a shape and a dtype, and get their values at their first use."""

    stands_in = True
    _compute: Callable[[], Tensor]
    _hidden: Tensor
    _logits: Tensor | None = None

    @classmethod
    def of(cls, compute: Callable[[], Tensor], hidden: Tensor, meta: Tensor) -> Tensor:
        lazy: LazyLogits = _Promise.apply(hidden, meta)
        lazy._compute, lazy._hidden = compute, hidden
        return lazy

    def computed(self) -> Tensor:
        """Return the values, which are computed once."""
        if self._logits is None:
            self._logits = self._compute()
        return self._logits

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _use(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = _torch.tree_map_only(cls, cls.computed, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.computed().detach().__reduce_ex__(protocol)


@torch.compiler.disable
def _use(func: Any, args: Any, kwargs: Any) -> Any:
    name = func.__name__
    if name in _METADATA or (name == "__get__" and func.__self__.__name__ in _ATTRIBUTES):
        return _torch.call_without_torch_function(func, (), args, kwargs)
    if name in ("register_hook", "retain_grad"):
        raise UnsupportedError(
            f"Under this 'memory_limit' the loss is computed without the logits, so their {name} "
            "would miss its gradient. Call it inside the forward, or raise the limit."
        )
    if name == "float" and args[0]._logits is None:
        # Accelerate does this to all outputs of a forward under autocast.
        lazy, meta = args[0], torch.empty(args[0].shape, dtype=torch.float32, device="meta")
        return LazyLogits.of(lambda: lazy.computed().float(), lazy._hidden, meta)
    args, kwargs = _torch.tree_map_only(LazyLogits, LazyLogits.computed, (args, kwargs))
    return func(*args, **kwargs)


class _Promise(torch.autograd.Function):
    """Only a custom autograd function can take the promise itself, and not its values."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, meta: Tensor) -> Tensor:
        return _torch.make_wrapper(LazyLogits, meta, hidden.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:  # type: ignore[override]
        raise UnsupportedError(
            "Under this 'memory_limit' the logits are computed at their first use, which a custom "
            "autograd function is not. Pass it logits.contiguous(), or raise the limit."
        )
