"""`deepspeed.moe`."""

from typing import Any

from torch import nn

import zerograph
from zerograph.errors import ConfigError


class MoE(zerograph.MoE):
    """`zerograph.MoE` with DeepSpeed's arguments. It drops tokens only with a `capacity_factor`."""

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
        use_residual: bool = False,
        noisy_gate_policy: str | None = None,
        drop_tokens: bool = True,
        use_rts: bool = True,
        use_tutel: bool = False,
        enable_expert_tensor_parallelism: bool = False,
        top2_2nd_expert_sampling: bool = True,
    ) -> None:
        asked = {
            "use_residual": use_residual,
            "noisy_gate_policy": noisy_gate_policy not in (None, "None"),
            "enable_expert_tensor_parallelism": enable_expert_tensor_parallelism,
        }
        if refused := [f"'{key}' is not supported. Leave it out." for key in asked if asked[key]]:
            raise ConfigError.of(refused, "MoE")
        factors = (capacity_factor, eval_capacity_factor) if drop_tokens else (None, None)
        super().__init__(hidden_size, expert, num_experts, ep_size, k, *factors, min_capacity)


def split_params_into_different_moe_groups_for_optimizer(
    param_groups: Any, max_group_size: int | None = None
) -> list[dict[str, Any]]:
    """Return the groups as they are, since experts need none of their own here."""
    return [param_groups] if isinstance(param_groups, dict) else list(param_groups)
