"""`zerograph.MoE`."""

import copy
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from zerograph.capture.modules import module_state_of
from zerograph.errors import ConfigError, bad_value


class MoE(nn.Module):
    """Sends each token to its `k` best experts, and adds their results by the gate's weights.

    Before `zerograph.compile` it is a plain module that holds all experts. Results do not depend
    on `ep_size`.

    Args:
        hidden_size: The width of a token.
        expert: Maps `[tokens, hidden_size]` to `[tokens, width]`. Each expert starts as a copy.
        num_experts: How many copies of `expert` the layer has.
        ep_size: Runs of this many ranks split the experts, and send each other their tokens.
        k: How many experts a token goes to. With more than one, their weights add up to 1.
        capacity_factor: If given, an expert takes at most this many times its even share of a
            rank's tokens. First choices go first, then earlier tokens.
        eval_capacity_factor: The capacity factor in evaluation mode.
        min_capacity: The fewest tokens that a capacity lets through.
    """

    def __init__(
        self,
        hidden_size: int,
        expert: nn.Module,
        num_experts: int = 1,
        ep_size: int = 1,
        k: int = 1,
        capacity_factor: float | None = None,
        eval_capacity_factor: float | None = None,
        min_capacity: int = 4,
    ) -> None:
        super().__init__()
        if type(num_experts) is not int or num_experts < 1:
            raise ConfigError(bad_value("num_experts", num_experts, "an integer, 1 or more"))
        if type(ep_size) is not int or ep_size < 1 or num_experts % ep_size:
            raise ConfigError(bad_value("ep_size", ep_size, f"a divisor of {num_experts} experts"))
        if type(k) is not int or not 1 <= k <= num_experts:
            raise ConfigError(bad_value("k", k, f"an integer from 1 to {num_experts}"))
        self.num_experts, self.ep_size, self.k = num_experts, ep_size, k
        self.capacity_factor, self.eval_capacity_factor = capacity_factor, eval_capacity_factor
        self.min_capacity = min_capacity
        self.gate = nn.Linear(hidden_size, num_experts, bias=False)
        self.experts = nn.ModuleList(copy.deepcopy(expert) for _ in range(num_experts))

    # The shapes depend on the data, and would recompile without end.
    @torch.compiler.disable
    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the output, the load-balancing loss, and this rank's tokens for each expert."""
        tokens = torch.atleast_2d(hidden_states).flatten(end_dim=-2)
        logits = self.gate(tokens)
        shares = logits.softmax(dim=1, dtype=torch.promote_types(logits.dtype, torch.float32))
        weights, choices = shares.topk(self.k, dim=1)
        if self.k > 1:
            weights = weights / weights.sum(dim=1, keepdim=True)
        firsts = self._count(choices[:, 0])
        balance = (shares.sum(dim=0) * firsts).sum() * (self.num_experts / max(1, len(tokens)) ** 2)

        # An assignment pairs one token with one expert. All first choices come first.
        destinations, assignments = choices.t().flatten().sort(stable=True)
        counts = taken = self._count(destinations)
        if (capacity := self._capacity(len(assignments))) is not None:
            starts = (counts.cumsum(0) - counts)[destinations]
            dropped = torch.arange(len(assignments), device=assignments.device) - starts >= capacity
            # Dropped assignments go last, and are cut off below. A mask would wait for the GPU.
            assignments = assignments[dropped.byte().argsort(stable=True)]
            taken = counts.clamp(max=capacity)
        sent, run = self._arrange(taken)
        assignments = assignments[:sent]
        senders = assignments % max(1, len(tokens))
        results = run(tokens[senders])
        weighted = results * weights.t().flatten()[assignments, None].to(results.dtype)
        output = weighted.new_zeros(len(tokens), weighted.shape[1]).index_add(0, senders, weighted)
        return output.view(*hidden_states.shape[:-1], output.shape[1]), balance, counts

    def _capacity(self, assignments: int) -> int | None:
        factor = self.capacity_factor if self.training else self.eval_capacity_factor
        if factor is None:
            return None
        return max(self.min_capacity, math.ceil(factor * assignments / self.num_experts))

    def _count(self, experts: Tensor) -> Tensor:
        """`bincount`, which on a GPU would wait for the largest value."""
        zeros = experts.new_zeros(self.num_experts)
        return zeros.scatter_add_(0, experts, torch.ones_like(experts))

    def _arrange(self, counts: Tensor) -> tuple[int, Callable[[Tensor], Tensor]]:
        """The sum of the counts, and what runs that many tokens, in the order of their experts.

        This is the layer's one wait for the GPU.
        """
        here = [expert for expert in self.experts if expert is not None]
        if len(here) == self.num_experts:
            sizes = counts.tolist()
            return sum(sizes), lambda tokens: _run_experts(here, tokens, sizes)
        # The index of an expert's first parameter is the same on all ranks.
        states = filter(None, map(module_state_of, here[0].modules()))
        first = next(sharded for state in states for sharded in state.sharded_params.values())
        dispatcher = first.token_dispatcher(counts)

        def run(tokens: Tensor) -> Tensor:
            arrived = dispatcher.dispatch(tokens)
            return dispatcher.combine(_run_experts(here, arrived, dispatcher.tokens_received))

        return dispatcher.tokens_sent, run


def _run_experts(experts: list[nn.Module], tokens: Tensor, counts: list[int]) -> Tensor:
    # An expert without tokens runs too, so its gradient is zero and not None at any `ep_size`.
    results = [expert(own) for expert, own in zip(experts, tokens.split(counts), strict=True)]
    return torch.cat([result[0] if isinstance(result, tuple) else result for result in results])
