"""What `p.grad` is while its reduction is postponed.

It holds all that waits. So `zero_grad` drops it as it would any gradient, and code that
computes with it, such as clipping, gets the finished mean and never a part of it.
"""

import re
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from zerograph import _torch
from zerograph.errors import UnsupportedError
from zerograph.kernels.accumulate import Pair, accumulate
from zerograph.sharding.layout import Layout

# What can be answered without the values.
_METADATA = re.compile(
    r"is_\w+|shape|size|stride|dim|ndim|ndimension|numel|nelement|nbytes|element_size|itemsize"
    r"|dtype|device|layout|untyped_storage|storage_offset|data_ptr|requires_grad_?|grad_fn|grad"
    r"|names|_base|_version|__len__|__hash__"
)


class WaitingGradient(Tensor):
    """This rank's whole, unreduced sum, beside what `p.grad` held before.

    Attributes:
        local: The sum as a plain tensor, or `None` once the wait is over.
        reduced: The part that needs no reduction, which in the end is all of the gradient.
    """

    local: Tensor | None
    reduced: Tensor | None
    _settle: Callable[[], Callable[[], None] | None]

    @classmethod
    def of(
        cls, local: Tensor, reduced: Tensor | None, settle: weakref.WeakMethod[Callable[[], None]]
    ) -> "WaitingGradient":
        # It has no values of its own, so that `local` can move to another tier.
        waiting = _torch.make_subclass(cls, _torch.stand_in(local, local.device))
        waiting.local, waiting.reduced, waiting._settle = local, reduced, settle
        return waiting

    def finished(self) -> Tensor:
        """The mean over the ranks. If it still waits, all ranks must ask for it."""
        if self.local is not None and (settle := self._settle()) is not None:
            settle()
        if self.local is not None or self.reduced is None:
            raise UnsupportedError(
                "This gradient was taken from its parameter while its reduction was postponed. "
                "Read p.grad after a backward outside no_sync, or after the coalescing block."
            )
        return self.reduced

    def __getattr__(self, name: str) -> Any:
        if name in ("full_tensor", "to_local", "redistribute", "placements", "device_mesh"):
            return getattr(self.finished(), name)
        raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        if self.local is None:
            return repr(self.reduced)
        return f"WaitingGradient(shape={tuple(self.local.shape)}, dtype={self.local.dtype})"

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = func.__name__
        if name == "__get__":
            name = func.__self__.__name__  # type: ignore[attr-defined]
        if _METADATA.fullmatch(name):
            with _torch.without_torch_function():
                return func(*args, **(kwargs or {}))
        if name in ("zero_", "_foreach_zero_"):
            for tensor in _torch.tree_leaves(args):
                for part in (tensor.local, tensor.reduced) if isinstance(tensor, cls) else [tensor]:
                    if part is not None:
                        part.zero_()
            return args[0]
        args, kwargs = _torch.tree_map_only(cls, cls.finished, (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # Autograd adds the gradient of a use outside the model, such as a weight penalty.
        if func is torch.ops.aten.add_.Tensor and isinstance(args[0], cls) and not kwargs:
            waiting, term = args
            earlier = waiting.reduced
            waiting.reduced = term.clone() if earlier is None else earlier.add_(term)
            return waiting
        args, kwargs = _torch.tree_map_only(cls, cls.finished, (args, kwargs or {}))
        return func(*args, **kwargs)


class Backlog:
    """One model's waiting gradients.

    Attributes:
        unannounced: The parameters that have begun to wait without the other ranks knowing.
    """

    def __init__(
        self, layout: Layout, params: Sequence[Tensor], settle: Callable[[], None]
    ) -> None:
        self._dtypes = [slot.grad_dtype for slot in layout.slots]
        self.unannounced: set[int] = set()
        self._params = params
        self._zeros: dict[torch.dtype, Tensor] = {}
        self._settle = weakref.WeakMethod(settle)

    def of(self, param: int) -> WaitingGradient | None:
        """The parameter's gradient, if it waits."""
        gradient = self._params[param].grad
        waits = isinstance(gradient, WaitingGradient) and gradient.local is not None
        return gradient if waits else None  # type: ignore[return-value]

    def added_already(self, total: Tensor) -> Tensor:
        """What stands for a term that its kernel has added to this sum: zeros without memory."""
        if total.dtype not in self._zeros:
            self._zeros[total.dtype] = total.new_zeros(())
        return self._zeros[total.dtype].expand(total.shape)

    def add(self, gradients: Mapping[int, Tensor]) -> None:
        """Add a term to this rank's sum of each of these parameters."""
        first: list[Pair] = []
        later: list[Pair] = []
        started = {}
        for param, gradient in gradients.items():
            earlier, dtype = self._params[param].grad, self._dtypes[param]
            if isinstance(earlier, WaitingGradient):
                if earlier.local is not None:
                    later.append((earlier.local, gradient))
                    continue
                earlier = earlier.reduced
            total = gradient
            if earlier is not None and not isinstance(earlier, DTensor):
                # All ranks hold this whole, so it can go through the mean again.
                total, earlier = earlier, None
                later.append((total, gradient))
            elif gradient.dtype != dtype or not _torch.is_sole_owner(gradient):
                total = gradient.new_empty(gradient.shape, dtype=dtype)
                first.append((total, gradient))
            started[param] = total, earlier
        accumulate(first, overwrite=True)
        self._add_terms(later)
        for param, (total, earlier) in started.items():
            self._params[param].grad = WaitingGradient.of(total, earlier, self._settle)
        self.unannounced.update(started)

    def expect(self, param: int) -> WaitingGradient:
        """Make the gradient wait, as it does on another rank. This rank's sum may be zero."""
        master = self._params[param]
        if self.of(param) is None:
            dtype = self._dtypes[param]
            self.add({param: torch.zeros(master.shape, dtype=dtype, device=master.device)})
        self.unannounced.discard(param)
        return cast(WaitingGradient, master.grad)

    def close(
        self, params: Iterable[int], last: Mapping[int, Tensor]
    ) -> dict[int, WaitingGradient]:
        """Complete this rank's sums for their reduction, with the last terms that there are."""
        closed = {param: self.expect(param) for param in params}
        terms = []
        for param, waiting in closed.items():
            assert waiting.local is not None
            if param in last:
                terms.append((waiting.local, last[param]))
            if waiting.reduced is not None and not isinstance(waiting.reduced, DTensor):
                # On a rank that began to wait later, this is part of the sum.
                waiting.local.add_(waiting.reduced)
                waiting.reduced = None
        self._add_terms(terms)
        return closed

    def _add_terms(self, pairs: Iterable[Pair]) -> None:
        placeholders = {id(zero.untyped_storage()) for zero in self._zeros.values()}
        accumulate(pair for pair in pairs if id(pair[1].untyped_storage()) not in placeholders)
