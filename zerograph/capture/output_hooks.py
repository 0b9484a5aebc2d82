"""Gives a hook on an output the gradient that it gets in eager PyTorch.

A graph computes its loss from its logits inside one autograd node, and a chunked loss does not use
the logits at all. Either way the loss's gradient passes by a hook that the script adds after the
forward. So the loss leaves through a node of its own. If the logits have got a hook by the
backward, that node computes the plain loss from them, and sends the gradient that way.
"""

import contextlib
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from zerograph import _torch
from zerograph.capture.lazy_logits import LazyLogits
from zerograph.errors import UnsupportedError
from zerograph.passes import ir
from zerograph.passes.chunk_loss import example, first_node_of
from zerograph.passes.markers import READ


class HookWatch:
    """Notices a tensor's gradient hooks. It keeps the tensor's values only once there is one."""

    def __init__(self, tensor: Tensor) -> None:
        reference, kept = weakref.ref(tensor), list[Tensor]()
        self._tensor, self._kept, self._version = reference, kept, _torch.version(tensor)

        def keep() -> None:
            if not kept and (hooked := reference()) is not None:
                kept.append(hooked.detach().clone())

        _torch.before_gradient_hook(tensor, keep)

    @property
    def is_hooked(self) -> bool:
        """Whether the tensor has got a hook, or retains its gradient."""
        tensor = self._unedited()
        return bool(self._kept) or (tensor is not None and tensor.retains_grad)

    @property
    def is_edited(self) -> bool:
        """Whether the tensor has been written to."""
        return self._tensor() is not None and self._unedited() is None

    def values(self) -> Tensor | None:
        """Return the values that the tensor had, unless they are gone."""
        return self._kept[0] if self._kept else self._unedited()

    def _unedited(self) -> Tensor | None:
        tensor = self._tensor()
        return tensor if tensor is not None and _torch.version(tensor) == self._version else None


def versions_of(values: Iterable[Any]) -> tuple[int, ...]:
    """Return the version counters of the tensors among these values that have one."""
    tensors = (value for value in values if isinstance(value, Tensor))
    return tuple(_torch.version(tensor) for tensor in tensors if not tensor.is_inference())


def reroutable(
    losses: Sequence[Tensor],
    sources: Sequence[Tensor],
    watches: Collection[HookWatch],
    values: Callable[[], Sequence[Tensor | None]],
    plain_losses: Callable[..., Sequence[Tensor]],
) -> tuple[Tensor, ...]:
    """Return losses whose gradients go through `sources` if a watched tensor gets a hook.

    Args:
        losses: The losses as they were computed, whose gradients bypass the sources.
        sources: The tensors of which they are functions.
        watches: The watches on the tensors that the losses' gradients pass by.
        values: Returns the values of the sources, with `None` for those that are gone.
        plain_losses: Computes the losses from those values.
    """
    device, shortcut = sources[0].device, losses[0].grad_fn
    autocast = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)

    def plain_gradients(factors: Sequence[Tensor | None]) -> Sequence[Tensor | None] | None:
        # `autograd.grad` for a source alone does not reach the losses' own node.
        is_wanted = shortcut is not None and not _torch.will_execute(shortcut)
        if not (is_wanted or any(watch.is_hooked for watch in watches)):
            return None
        found = values()
        leaves = [value.detach().requires_grad_() for value in found if value is not None]
        if len(leaves) < len(found):
            return None
        with torch.enable_grad(), torch.autocast(device.type, *autocast):
            pairs = zip(plain_losses(*leaves), factors, strict=True)
            terms = [loss * factor for loss, factor in pairs if factor is not None]
        return torch.autograd.grad(terms, leaves, allow_unused=True) if terms else None

    rerouted: tuple[Tensor, ...] = _Reroute.apply(plain_gradients, len(losses), *losses, *sources)
    return rerouted


class _Reroute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plain_gradients: Any, count: int, *tensors: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.plain_gradients, ctx.sources = plain_gradients, len(tensors) - count
        return tuple(loss.detach() for loss in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *factors: Tensor | None) -> Any:
        if (gradients := ctx.plain_gradients(factors)) is None:
            return None, None, *factors, *[None] * ctx.sources
        return None, None, *[None] * len(factors), *gradients


class InnerOutputs:
    """The outputs of a Dynamo graph from which it computes other outputs.

    Attributes:
        feeds: For each of them, the positions of the outputs that its gradient comes from.
    """

    def __init__(self, module: fx.GraphModule) -> None:
        # Passes go on to rewrite the module's own graph.
        graph = ir.copy_of(module.graph)
        results = {
            position: first_node_of(result)
            for position, result in enumerate(_torch.tree_leaves(graph.output_node().args[0]))
            if _is_differentiable(result) and _is_plain_tensor(result)
        }
        self.feeds: dict[int, list[int]] = {}
        for position, result in results.items():
            after, own = _differentiable_descendants(result), ir.storages(example(result))
            # Autograd itself connects an output with its views.
            fed = [p for p, r in results.items() if r in after and ir.storages(example(r)) != own]
            if fed and result.op != "placeholder" and result.target is not READ:
                self.feeds[position] = fed
        sources = {results[p]: p for p in self.feeds if example(results[p]).dim()}
        scalars = {
            p for at in sources.values() for p in self.feeds[at] if not example(results[p]).dim()
        }
        needs = {p: nodes for p in sorted(scalars) if (nodes := _replayable(results[p], sources))}
        self._losses = list(needs)
        # The nodes that compute those losses again, from these outputs and inputs of the graph.
        self._nodes = [n for n in graph.nodes if any(n in nodes for nodes in needs.values())]
        self._sources = {node: sources[node] for node in self._nodes if node in sources}
        placeholders = enumerate(graph.find_nodes(op="placeholder"))
        self._inputs = {node: position for position, node in placeholders if node in self._nodes}
        self._results, self._interpreter = results, fx.Interpreter(module)

    def watch(self, outputs: list[Any], inputs: Sequence[Any], node: Any) -> None:
        """Make a call's losses reroutable, and its backward raise if it passes by another hook."""
        edges = {p: _edge_of(outputs[p]) for fed in self.feeds.values() for p in fed}
        places = {
            position: [edges[p][1] for p in fed if edges[p][0] is node]
            for position, fed in self.feeds.items()
            if outputs[position].grad_fn is not None
        }
        for position in self._sources.values():
            if not isinstance(outputs[position], LazyLogits):
                outputs[position] = outputs[position].view_as(outputs[position])
        watches = {position: HookWatch(outputs[position]) for position in places}

        def refuse_bypassed_hooks(gradients: Sequence[Tensor | None]) -> None:
            for position, watch in watches.items():
                if watch.is_hooked and any(gradients[p] is not None for p in places[position]):
                    raise _bypassed_hook()

        node.register_prehook(refuse_bypassed_hooks)
        if self._losses and watches.keys() >= set(self._sources.values()):
            self._reroute(outputs, inputs, [watches[p] for p in self._sources.values()])

    def _reroute(self, outputs: list[Any], inputs: Sequence[Any], watches: list[HookWatch]) -> None:
        given = {node: inputs[position] for node, position in self._inputs.items()}
        trained = [node for node in given if _is_differentiable(node)]
        versions = versions_of(given.values())

        def values() -> list[Tensor | None]:
            if versions != versions_of(given.values()):
                return [None]
            return [*(watch.values() for watch in watches), *(given[node] for node in trained)]

        def plain_losses(*leaves: Tensor) -> list[Tensor]:
            known = given | dict(zip((*self._sources, *trained), leaves, strict=True))
            with _drawing_nothing(leaves[0].device):
                for node in (node for node in self._nodes if node not in known):
                    args, kwargs = fx.map_arg((node.args, node.kwargs), known.__getitem__)
                    with torch.set_grad_enabled(_is_differentiable(node)):
                        known[node] = getattr(self._interpreter, node.op)(node.target, args, kwargs)
            return [known[self._results[position]] for position in self._losses]

        losses = [outputs[position] for position in self._losses]
        sources = [*(outputs[p] for p in self._sources.values()), *(given[n] for n in trained)]
        rerouted = reroutable(losses, sources, watches, values, plain_losses)
        for position, loss in zip(self._losses, rerouted, strict=True):
            outputs[position] = loss


def _edge_of(output: Tensor) -> tuple[Any, int]:
    """Return the autograd node that an output's gradient goes to, and its place there."""
    # Lazy logits are no output of the graph's node, but the head's input is.
    if isinstance(output, LazyLogits) and output.grad_fn is not None:
        return output.grad_fn.next_functions[0]
    return output.grad_fn, output.output_nr


def _is_plain_tensor(node: fx.Node) -> bool:
    return isinstance(example(node), Tensor) and not _torch.is_dtensor(example(node))


def _is_differentiable(node: Any) -> bool:
    return bool(_torch.tree_any_only(Tensor, lambda t: t.requires_grad, example(node)))


def _differentiable_descendants(root: fx.Node) -> set[fx.Node]:
    found, pending = set[fx.Node](), [root]
    while pending:
        users = [u for u in pending.pop().users if u not in found and _is_differentiable(u)]
        found.update(users)
        pending += users
    return found


def _replayable(loss: fx.Node, sources: Collection[fx.Node]) -> set[fx.Node]:
    """Return the nodes that make a loss of the sources and the graph's inputs, if these suffice."""
    found, pending = {loss}, [loss]
    while pending:
        node = pending.pop()
        is_edited = _torch.tree_any_only(Tensor, lambda t: _torch.version(t) > 0, example(node))
        if node.target is READ or node.op == "get_attr" or (is_edited and node.op != "placeholder"):
            return set()
        if node not in sources:
            pending += (source for source in node.all_input_nodes if source not in found)
            found.update(node.all_input_nodes)
    return found


@contextlib.contextmanager
def _drawing_nothing(device: torch.device) -> Any:
    before = _torch.rng_state(device)
    yield
    if not torch.equal(_torch.rng_state(device), before):
        raise _bypassed_hook()


def _bypassed_hook() -> UnsupportedError:
    return UnsupportedError(
        "An output of the forward has a gradient hook or retain_grad, but a captured graph has "
        "computed other outputs from it, whose gradients would pass the hook by. Add the hook "
        "inside the forward, or for a block's output compile with capture='blocks'."
    )
