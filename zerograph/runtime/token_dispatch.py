"""Sends tokens to the ranks that hold their experts, and the results back."""

from typing import Any

import torch
from torch import Tensor

from zerograph.coordination.requests import CollectiveRequest
from zerograph.runtime.core import Runtime, refuse_double_backward


class TokenDispatcher:
    """Runs the all-to-alls of one forward of one MoE layer.

    Attributes:
        tokens_sent: How many tokens this rank sends, including those for its own experts.
        tokens_received: How many tokens each of this rank's experts gets.
    """

    def __init__(self, runtime: Runtime, param: int, counts: Tensor) -> None:
        """`param` is one of the experts', and `counts` has this rank's tokens for all experts."""
        self.runtime, self._param = runtime, param
        self._mesh_dim = mesh_dim = runtime.layout.specs[param].sharding.expert_group
        sent, ones = counts.view(mesh_dim.size, -1), [1] * mesh_dim.size
        received = self.exchange("counts", sent, ones, ones)
        on_host = torch.stack([sent, received]).cpu()
        self._sent, self._received = on_host.sum(dim=2).tolist()
        self.tokens_sent: int = sum(self._sent)
        self.tokens_received: list[int] = on_host[1].sum(dim=0).tolist()
        # They arrive by rank, and within a rank by expert.
        experts = torch.arange(sent.shape[1], device=counts.device).repeat(mesh_dim.size)
        of_each = experts.repeat_interleave(
            received.flatten(), output_size=sum(self.tokens_received)
        )
        self._by_expert = of_each.argsort(stable=True)

    def dispatch(self, tokens: Tensor) -> Tensor:
        """Send the tokens, and return those for this rank's experts, in the experts' order."""
        arrived: Tensor = _Exchange.apply(tokens, self, "tokens", self._sent, self._received)
        return arrived[self._by_expert]

    def combine(self, results: Tensor) -> Tensor:
        """Send the results back, and return those of this rank's tokens, in their order."""
        by_rank = results[self._by_expert.argsort()]
        return _Exchange.apply(by_rank, self, "results", self._received, self._sent)  # type: ignore[no-any-return]

    def exchange(self, what: str, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        communicator = self.runtime.communicator
        # The ranks must be at the same exchange of the same layer.
        which = self._param, ("counts", "tokens", "results").index(what)
        communicator.coordinator.take(
            CollectiveRequest("exchange", communicator.model, params=which)
        )
        return communicator.exchange(self._mesh_dim, rows, sent, received)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        dispatcher: TokenDispatcher,
        what: str,
        sent: list[int],
        received: list[int],
    ) -> Tensor:
        ctx.dispatcher, ctx.reverse = dispatcher, (what, received, sent)
        ctx.versions = dispatcher.runtime.versions(())
        return dispatcher.exchange(what, rows, sent, received)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:  # type: ignore[override]
        dispatcher, (what, sent, received) = ctx.dispatcher, ctx.reverse
        refuse_double_backward()
        dispatcher.runtime.require_unchanged(ctx.versions)
        dispatcher.runtime.enter_backward()
        return dispatcher.exchange(what, gradient, sent, received), None, None, None, None
