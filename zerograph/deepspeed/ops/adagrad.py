"""DeepSpeed's Adagrad, which Accelerate builds in place of torch's when state is offloaded."""

from typing import Any

import torch


class DeepSpeedCPUAdagrad(torch.optim.Adagrad):
    """torch's Adagrad with DeepSpeed's arguments."""

    def __init__(
        self,
        model_params: Any,
        lr: float = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        **implementation: Any,
    ) -> None:
        super().__init__(model_params, lr, weight_decay=weight_decay, eps=eps)
