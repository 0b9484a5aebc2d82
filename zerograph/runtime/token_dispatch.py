"""Carries tokens to the ranks that hold their experts, and the results back."""

from typing import Any

import torch
from torch import Tensor

from zerograph.coordination.requests import Errand
from zerograph.runtime.core import Runtime
from zerograph.runtime.eager import refuse_double_backward


class Courier:
    """For one forward of one layer.

    Attributes:
        departures: How many tokens this rank sends, its own experts' included.
        arrivals: How many tokens each of this rank's experts gets.
    """

    def __init__(self, runtime: Runtime, param: int, counts: Tensor) -> None:
        """`param` is one of the experts', and `counts` has this rank's tokens for all experts."""
        self.runtime, self._param = runtime, param
        self._span = span = runtime.layout.slots[param].spread.experts
        sent, ones = counts.view(span.size, -1), [1] * span.size
        received = self.exchange("counts", sent, ones, ones)
        on_host = torch.stack([sent, received]).cpu()
        self._sent, self._received = on_host.sum(dim=2).tolist()
        self.departures: int = sum(self._sent)
        self.arrivals: list[int] = on_host[1].sum(dim=0).tolist()
        # They arrive by rank, and within a rank by expert.
        experts = torch.arange(sent.shape[1], device=counts.device).repeat(span.size)
        of_each = experts.repeat_interleave(received.flatten(), output_size=sum(self.arrivals))
        self._by_expert = of_each.argsort(stable=True)

    def there(self, tokens: Tensor) -> Tensor:
        """This rank's experts' tokens, in the order of the experts."""
        arrived: Tensor = _Exchange.apply(tokens, self, "tokens", self._sent, self._received)
        return arrived[self._by_expert]

    def back(self, results: Tensor) -> Tensor:
        """The results of this rank's tokens, in their order."""
        by_rank = results[self._by_expert.argsort()]
        return _Exchange.apply(by_rank, self, "results", self._received, self._sent)  # type: ignore[no-any-return]

    def exchange(self, what: str, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        communicator = self.runtime.communicator
        # The ranks must be at the same exchange of the same layer.
        which = self._param, ("counts", "tokens", "results").index(what)
        communicator.roll.take(Errand("exchange", communicator.model, params=which))
        return communicator.exchange(self._span, rows, sent, received)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, courier: Courier, what: str, sent: list[int], received: list[int]
    ) -> Tensor:
        ctx.courier, ctx.way_back = courier, (what, received, sent)
        ctx.versions = courier.runtime.versions(())
        return courier.exchange(what, rows, sent, received)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:  # type: ignore[override]
        courier, (what, sent, received) = ctx.courier, ctx.way_back
        refuse_double_backward()
        courier.runtime.require_unchanged(ctx.versions)
        courier.runtime.enter_backward()
        return courier.exchange(what, gradient, sent, received), None, None, None, None
