"""`deepspeed.ops`: DeepSpeed's optimizers, as torch's with their arguments."""

from typing import Any

import torch

from zerograph.errors import ConfigError, bad_value


class FusedAdam(torch.optim.Adam):
    """AdamW, or without `adam_w_mode` Adam. Our kernel steps both."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        if not bias_correction:
            raise ConfigError(bad_value("bias_correction", bias_correction, "True"))
        betas = float(betas[0]), float(betas[1])
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=adam_w_mode
        )


class DeepSpeedCPUAdam(FusedAdam):
    """`FusedAdam` with other arguments. It runs wherever the parameters are."""

    def __init__(
        self,
        model_params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> None:
        common = model_params, lr, bias_correction, betas, eps
        super().__init__(*common, adamw_mode, weight_decay, amsgrad)


class DeepSpeedCPUAdagrad(torch.optim.Adagrad):
    """Accelerate builds this in place of torch's Adagrad when state is offloaded."""

    def __init__(
        self,
        model_params: Any,
        lr: float = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        **implementation: Any,
    ) -> None:
        super().__init__(model_params, lr, weight_decay=weight_decay, eps=eps)
