"""Accumulates the gradients whose reductions are postponed, each in its own `p.grad`.

`p.grad` is then an `UnreducedGrad`. So `zero_grad` drops the sum as it would any gradient, and code
that computes with it, such as clipping, gets the finished mean and never a part of it.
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


class UnreducedGrad(Tensor):
    """This rank's unsharded, unreduced sum, together with what `p.grad` held before.

    Attributes:
        local: The sum as a plain tensor, or `None` once it has been reduced.
        reduced: The part that needs no reduction, which in the end is the whole gradient.
    """

    local: Tensor | None
    reduced: Tensor | None
    stands_in = True
    _flush: Callable[[], Callable[[], None] | None]

    @classmethod
    def of(
        cls,
        shape: Sequence[int],
        local: Tensor,
        reduced: Tensor | None,
        flush: weakref.WeakMethod[Callable[[], None]],
    ) -> "UnreducedGrad":
        # It has no values of its own, so that `local` can move to another tier.
        unreduced = _torch.make_subclass(cls, local.new_empty(()).expand(shape))
        unreduced.local, unreduced.reduced, unreduced._flush = local, reduced, flush
        return unreduced

    def finished(self) -> Tensor:
        """Return the mean over the ranks. This is collective while the sum is unreduced."""
        if self.local is not None and (flush := self._flush()) is not None:
            flush()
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
        return f"UnreducedGrad(shape={tuple(self.local.shape)}, dtype={self.local.dtype})"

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
            unreduced, term = args
            earlier = unreduced.reduced
            unreduced.reduced = term.clone() if earlier is None else earlier.add_(term)
            return unreduced
        args, kwargs = _torch.tree_map_only(cls, cls.finished, (args, kwargs or {}))
        return func(*args, **kwargs)


class GradAccumulator:
    """Adds up one model's gradients locally while their reductions are postponed.

    Attributes:
        unannounced: The parameters whose postponement the other ranks do not know of yet.
    """

    def __init__(self, layout: Layout, params: Sequence[Tensor], flush: Callable[[], None]) -> None:
        self._specs = layout.specs
        self.unannounced: set[int] = set()
        self._params = params
        self._ever_added: set[int] = set()
        self._sums: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = (
            weakref.WeakKeyDictionary()
        )
        self._zeros: dict[torch.dtype, Tensor] = {}
        self._flush = weakref.WeakMethod(flush)

    def of(self, param: int) -> UnreducedGrad | None:
        """Return the parameter's gradient if it is unreduced."""
        gradient = self._params[param].grad
        waits = isinstance(gradient, UnreducedGrad) and gradient.local is not None
        return gradient if waits else None  # type: ignore[return-value]

    def among(self, params: Iterable[int]) -> set[int]:
        """Return those of the parameters whose gradients are unreduced."""
        return {
            param for param in self._ever_added.intersection(params) if self.of(param) is not None
        }

    def added_already(self, total: Tensor) -> Tensor:
        """Return zeros without memory, in place of a term that a kernel has added to this sum."""
        if total.dtype not in self._zeros:
            self._zeros[total.dtype] = total.new_zeros(())
        return self._zeros[total.dtype].expand(total.shape)

    def is_placeholder(self, term: Tensor) -> bool:
        """Whether `added_already` has made this."""
        zero = self._zeros.get(term.dtype)
        return zero is not None and term.untyped_storage() is zero.untyped_storage()

    def add(self, gradients: Mapping[int, Tensor]) -> None:
        """Add a term to this rank's sum of each of these parameters."""
        first: list[Pair] = []
        later: list[Pair] = []
        started = {}
        for param, gradient in gradients.items():
            earlier, dtype = self._params[param].grad, self._specs[param].grad_dtype
            if isinstance(earlier, UnreducedGrad):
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
            self._params[param].grad = UnreducedGrad.of(
                self._specs[param].full_shape, total, earlier, self._flush
            )
        self.unannounced.update(started)
        self._ever_added.update(started)
        if totals := [total for total, _ in started.values()]:
            # A unit's sums are reduced or dropped together.
            nbytes = sum(total.nbytes for total in totals)
            self._sums[totals[0].untyped_storage()] = nbytes

    @property
    def nbytes(self) -> int:
        """The bytes of the sums that exist."""
        return sum(self._sums.values())

    def expect(self, param: int) -> UnreducedGrad:
        """Make the gradient unreduced, as it is on another rank. This rank's sum may be zero."""
        master = self._params[param]
        if self.of(param) is None:
            spec = self._specs[param]
            self.add({param: torch.zeros(spec.shape, dtype=spec.grad_dtype, device=master.device)})
        self.unannounced.discard(param)
        return cast(UnreducedGrad, master.grad)

    def close(self, params: Iterable[int], last: Mapping[int, Tensor]) -> dict[int, UnreducedGrad]:
        """Add the `last` terms to these parameters' sums, and return the completed sums."""
        closed = {param: self.expect(param) for param in params}
        terms = []
        for param, unreduced in closed.items():
            assert unreduced.local is not None
            if param in last:
                terms.append((unreduced.local, last[param]))
            if unreduced.reduced is not None and not isinstance(unreduced.reduced, DTensor):
                # On a rank that began to wait later, this is part of the sum.
                unreduced.local.add_(unreduced.reduced)
                unreduced.reduced = None
        self._add_terms(terms)
        return closed

    def _add_terms(self, pairs: Iterable[Pair]) -> None:
        accumulate(pair for pair in pairs if not self.is_placeholder(pair[1]))
