"""Feeds the chunked loss's matcher the calls of code that has no Dynamo graph.

That is the forward of a model that has both the loop over its blocks and the loss, and the
offline trace. A graph shows its edits and hooks beforehand. Here they are watched for.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from zerograph import _torch
from zerograph.capture.output_hooks import HookWatch, reroutable, versions_of
from zerograph.passes import chunk_loss
from zerograph.runtime.eager import user_hooks_saved_tensors


class _Followed(NamedTuple):
    logits: chunk_loss.Logits
    summed_loss: Callable[..., Tensor] | None = None  # if a captured graph has read the weight
    versions: tuple[int, ...] = ()  # the version counters of the head's operands
    # A watch for each tensor from the head's result to this one, with the number of its steps.
    watches: tuple[tuple[HookWatch, int], ...] = ()


class LossChunking(TorchFunctionMode):
    """Follows the results of linear layers, and replaces a cross entropy of one."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._known: dict[int, tuple[weakref.ref[Tensor], _Followed]] = {}
        self._chunked: set[HookWatch] = set()  # the first watch of each head whose loss is chunked

    def follow(self, result: Tensor, hidden: Tensor, loss: Callable[..., Tensor]) -> None:
        """Follow the result of a captured head, for which `loss` calls `summed_loss`."""
        if (logits := chunk_loss.head_of(result, hidden)) is not None:
            self._note(result, _Followed(logits, loss))

    def can_be_lazy(self, tensor: Tensor) -> bool:
        """Whether a captured graph could return a promise for this tensor."""
        found = self._find(tensor)
        return bool(found and found.logits.is_pointwise and found.watches[0][0] in self._chunked)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling() or not args:
            return func(*args, **kwargs)
        found = self._find(args[0])
        if func is F.cross_entropy and not torch.is_grad_enabled():
            return _without_gradient(*args, **kwargs)
        # A checkpoint's recomputation has no mode.
        may_chunk = func is F.cross_entropy and not user_hooks_saved_tensors()
        if found and may_chunk and (loss := chunk_loss.match_loss(found.logits, *args, **kwargs)):
            self._chunked.add(found.watches[0][0])
            return _reroutable(found, loss, args, kwargs)
        result, name = func(*args, **kwargs), chunk_loss.name_of(func)
        if result is args[0] and name != "add_":
            return result
        if logits := chunk_loss.follow(found.logits if found else None, name, args, kwargs, result):
            if found is None or found.logits.operands[0] is not logits.operands[0]:
                found = _Followed(logits)
            self._note(result, found._replace(logits=logits))
        return result

    def _note(self, tensor: Tensor, found: _Followed) -> None:
        if tensor.grad_fn is None:
            return
        # A bias that is added in place has edited the tensor before.
        watches = [each for each in found.watches if not each[0].is_edited]
        found = found._replace(
            versions=versions_of(found.logits.operands),
            watches=(*watches, (HookWatch(tensor), len(found.logits.steps))),
        )
        # An entry must not outlive its tensor, since it keeps the head's input and result alive.
        known, key = self._known, id(tensor)
        known[key] = weakref.ref(tensor, lambda _: known.pop(key, None)), found

    def _find(self, value: Any) -> _Followed | None:
        """Describe a value, unless an edit or a hook since the head needs the plain loss."""
        if (entry := self._known.get(id(value))) is None:
            return None
        found = entry[1]
        if any(watch.is_hooked or watch.is_edited for watch, _ in found.watches):
            return None
        return found if found.versions == versions_of(found.logits.operands) else None

    def __exit__(self, *error: Any) -> None:
        self._known.clear()
        super().__exit__(*error)  # type: ignore[no-untyped-call]


def _without_gradient(logits: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Compute a cross entropy in chunks that read only the logits, so that any head will do."""
    found = chunk_loss.head_of(logits, logits[..., :1], logits.new_empty(0, 1))
    if found and (loss := chunk_loss.match_loss(found, logits, *args, **kwargs)):
        return chunk_loss.loss_in_chunks(loss)
    return F.cross_entropy(logits, *args, **kwargs)


def _reroutable(found: _Followed, loss: chunk_loss.Loss, args: Any, kwargs: Any) -> Tensor:
    """Compute the loss, such that a hook that the logits get later has its plain gradient."""
    watches, steps = found.watches, found.logits.steps
    others, options = _torch.tree_map_only(Tensor, torch.clone, (args[1:], kwargs))

    def values() -> list[Tensor | None]:
        for watch, done in reversed(watches):
            if (tensor := watch.values()) is not None:
                return [chunk_loss.replay(steps[done:], tensor)]
        return [None]

    def plain_loss(logits: Tensor) -> list[Tensor]:
        return [F.cross_entropy(logits, *others, **options)]

    chunked = chunk_loss.loss_in_chunks(loss, found.summed_loss)
    return reroutable([chunked], args[:1], [watch for watch, _ in watches], values, plain_loss)[0]
