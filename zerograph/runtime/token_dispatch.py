"""Sends tokens to the ranks that hold their experts, and the results back."""

from typing import Any

import torch
from torch import Tensor

from zerograph.coordination.requests import CollectiveRequest
from zerograph.runtime.core import Runtime, refuse_double_backward

# How many rows go to each rank, and how many come from each.
_Splits = list[list[int]]


class TokenDispatcher:
    """Runs the all-to-alls of one forward of one MoE layer."""

    def __init__(self, runtime: Runtime, param: int, counts: Tensor) -> None:
        """`param` is one of the experts', and `counts` has this rank's tokens for all experts."""
        self.runtime, self._param = runtime, param
        self._mesh_dim = mesh_dim = runtime.layout.specs[param].sharding.expert_group
        sent, ones = counts.view(mesh_dim.size, -1), [1] * mesh_dim.size
        received = self.exchange("counts", sent, [ones, ones])
        on_host = torch.stack([sent, received]).cpu()
        self._splits: _Splits = on_host.sum(dim=2).tolist()
        self.tokens_sent = sum(self._splits[0])  # including those for this rank's own experts
        self.tokens_received: list[int] = on_host[1].sum(dim=0).tolist()  # by each of its experts
        # The tokens arrive by rank, and within a rank by expert.
        experts = torch.arange(sent.shape[1], device=counts.device).repeat(mesh_dim.size)
        of_each = experts.repeat_interleave(received.flatten(), output_size=sum(self._splits[1]))
        self._by_expert = of_each.argsort(stable=True)

    def dispatch(self, tokens: Tensor) -> Tensor:
        """Send the tokens, and return those for this rank's experts, in the experts' order."""
        arrived: Tensor = _Exchange.apply(tokens, self, "tokens", self._splits)
        return arrived[self._by_expert]

    def combine(self, results: Tensor) -> Tensor:
        """Send the results back, and return those of this rank's tokens, in their order."""
        by_rank = results[self._by_expert.argsort()]
        return _Exchange.apply(by_rank, self, "results", self._splits[::-1])  # type: ignore[no-any-return]

    def exchange(self, what: str, rows: Tensor, splits: _Splits) -> Tensor:
        communicator = self.runtime.communicator
        # The ranks must be at the same exchange of the same layer.
        which = self._param, ("counts", "tokens", "results").index(what)
        communicator.coordinator.take(CollectiveRequest("exchange", communicator.model, 0, which))
        return communicator.exchange(self._mesh_dim, rows, splits[0], splits[1], "tokens")


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, owner: TokenDispatcher, what: str, splits: _Splits) -> Any:
        ctx.owner, ctx.what, ctx.splits = owner, what, splits
        ctx.versions = owner.runtime.versions(())
        return owner.exchange(what, rows, splits)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:  # type: ignore[override]
        refuse_double_backward()
        ctx.owner.runtime.require_unchanged(ctx.versions)
        ctx.owner.runtime.enter_backward()
        return ctx.owner.exchange(ctx.what, gradient, ctx.splits[::-1]), None, None, None
