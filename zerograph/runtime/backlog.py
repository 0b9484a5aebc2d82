"""Keeps the sums of the gradients whose reductions are postponed, each in its `p.grad`."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from zerograph import _torch
from zerograph.kernels.accumulate import Pair, accumulate
from zerograph.layout import Layout
from zerograph.runtime.waiting import WaitingGradient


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
