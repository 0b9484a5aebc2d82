"""Keeps the sums of the gradients whose reductions are postponed, each in its `p.grad`."""

import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from zerograph import _torch
from zerograph.runtime.waiting import WaitingGradient


class Backlog:
    """One model's waiting gradients.

    Attributes:
        unannounced: The parameters that have begun to wait without the other ranks knowing.
    """

    def __init__(self, params: Sequence[Tensor], settle: Callable[[], None]) -> None:
        self.unannounced: set[int] = set()
        self._params = params
        self._settle = weakref.WeakMethod(settle)

    def of(self, param: int) -> WaitingGradient | None:
        """The parameter's gradient, if it waits."""
        gradient = self._params[param].grad
        waits = isinstance(gradient, WaitingGradient) and gradient.local is not None
        return gradient if waits else None  # type: ignore[return-value]

    def add(self, param: int, gradient: Tensor) -> WaitingGradient:
        """Add a term to this rank's sum."""
        master = self._params[param]
        earlier = master.grad
        if isinstance(earlier, WaitingGradient):
            if earlier.local is not None:
                earlier.local.add_(gradient)
                return earlier
            earlier = earlier.reduced
        if earlier is not None and not isinstance(earlier, DTensor):
            # All ranks hold this whole, so it can go through the mean again.
            gradient, earlier = earlier.add_(gradient), None
        elif gradient.dtype != master.dtype or not _torch.is_sole_owner(gradient):
            gradient = gradient.to(master.dtype, copy=True, memory_format=torch.contiguous_format)
        self.unannounced.add(param)
        master.grad = waiting = WaitingGradient.of(gradient, earlier, self._settle)
        return waiting

    def expect(self, param: int) -> WaitingGradient:
        """Make the gradient wait, as it does on another rank. This rank's sum may be zero."""
        master, waiting = self._params[param], self.of(param)
        if waiting is None:
            zeros = torch.zeros(master.shape, dtype=master.dtype, device=master.device)
            waiting = self.add(param, zeros)
        self.unannounced.discard(param)
        return waiting

    def close(self, param: int, last: Tensor | None) -> tuple[WaitingGradient, Tensor]:
        """The gradient, and this rank's sum for its reduction, with a last term if there is one."""
        waiting = self.expect(param)
        assert waiting.local is not None
        if last is not None:
            waiting.local.add_(last)
        if waiting.reduced is not None and not isinstance(waiting.reduced, DTensor):
            # On a rank that began to wait later, this is part of the sum.
            waiting.local.add_(waiting.reduced)
            waiting.reduced = None
        return waiting, waiting.local
