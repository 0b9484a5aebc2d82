"""A job that begins under DeepSpeed or FSDP2 and goes on under zerograph. It imports neither."""

import dataclasses
from pathlib import Path

import torch
from torch import nn

SAMPLES = Path(__file__).parent / "deepspeed_samples"
STEPS = 3  # before the save, and again after it
MICRO_STEPS = 2


class Net(nn.Module):
    """It has tied and frozen weights, a buffer, and sizes that need padding on any ranks."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.last = nn.Linear(5, 5), nn.Linear(5, 5, bias=False)
        self.last.weight = self.first.weight
        self.base = nn.Linear(5, 7, bias=False)
        self.base.weight.requires_grad_(False)
        # Its second dimension alone divides among two or three ranks.
        self.mix = nn.Parameter(0.3 * torch.randn(7, 6, 5))
        self.gain = nn.Parameter(torch.ones(1))
        self.register_buffer("calls", torch.zeros((), dtype=torch.long))

    def forward(self, x):
        self.calls += 1
        hidden = self.base(self.first(x.to(self.gain.dtype)).tanh())
        output = self.last(hidden @ self.mix.sum(1) * self.gain)
        return (output.float() - 1).square().mean()


def batch(number):
    """All ranks get the same, so that their number does not matter."""
    return torch.randn(4, 5, generator=torch.Generator().manual_seed(number))


def groups_of(model):
    """One group has a frozen weight, and one is empty."""
    matrices = [p for p in model.parameters() if p.dim() > 1]
    vectors = [p for p in model.parameters() if p.dim() == 1]
    return [{"params": matrices}, {"params": []}, {"params": vectors, "weight_decay": 0.0}]


@dataclasses.dataclass
class Case:
    """How DeepSpeed has run. `optimizer` is torch's AdamW or SGD, its "own" Adam, or Muon."""

    ranks: int
    stage: int
    precision: str = "fp32"
    optimizer: str = "AdamW"
    zero: dict = dataclasses.field(default_factory=dict)
    others: dict = dataclasses.field(default_factory=dict)
    exclude_frozen: bool = False

    def start(self, deepspeed, model, stage=None, config=None, **arguments):
        """Start either library's engine. A `stage` replaces the case's own ZeRO settings."""
        zero = {"stage": self.stage, **self.zero} if stage is None else {"stage": stage}
        config = {
            "train_micro_batch_size_per_gpu": 4,
            "gradient_accumulation_steps": MICRO_STEPS,
            "gradient_clipping": 1.0,
            "zero_optimization": zero,
            "zero_allow_untested_optimizer": True,
            "bf16": {"enabled": self.precision == "bf16"},
            # `train` makes two steps overflow. The scale grows only after the weights are compared,
            # since DeepSpeed unscales that step's gradients by the new one.
            "fp16": {
                "enabled": self.precision == "fp16",
                "initial_scale_power": 8,
                "loss_scale_window": STEPS + 1,
            },
            **self.others,
            **(config or {}),
        }
        settings = {"lr": 0.05, "weight_decay": 0.3}
        if self.optimizer == "SGD":
            optimizer = torch.optim.SGD(groups_of(model), momentum=0.9, **settings)
            arguments["optimizer"] = optimizer
            arguments["lr_scheduler"] = lambda o: torch.optim.lr_scheduler.MultiStepLR(o, [2, 4])
        elif self.optimizer == "Muon":
            settings |= {"eps": 0.01, "torch_adam": True, "ns_method": "standard"}
            # DeepSpeed would clip Muon's update, and not the gradients.
            config |= {"optimizer": {"type": "Muon", "params": settings}, "gradient_clipping": 0}
            # In this order, the matrices are not sorted by their shapes.
            arguments["model_parameters"] = list(model.parameters())[::-1]
        else:
            # With a large eps, Adam shows a wrongly scaled moment, and does not magnify rounding.
            settings |= {"eps": 0.01, "torch_adam": self.optimizer == "AdamW"}
            config["optimizer"] = {"type": "AdamW", "params": settings}
            warmup = {"warmup_min_lr": 0.01, "warmup_max_lr": 0.05, "warmup_num_steps": 9}
            config["scheduler"] = {"type": "WarmupLR", "params": warmup}
            arguments["model_parameters"] = groups_of(model)
        return deepspeed.initialize(model=model, config=config, **arguments)[0]

    def train(self, engine, steps=STEPS):
        for _ in range(steps):
            for micro in range(MICRO_STEPS):
                loss = engine(batch(MICRO_STEPS * engine.global_steps + micro))
                overflows = self.precision == "fp16" and engine.global_steps < 2
                engine.backward(loss * 1e9 if overflows else loss)
                engine.step()


OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
CASES = {
    "stage0-sgd": Case(2, 0, optimizer="SGD"),
    "stage0-bf16": Case(2, 0, "bf16"),
    "stage0-bf16-fused": Case(2, 0, "bf16", "own"),
    "stage1-bf16-fp32-gradients": Case(
        3, 1, "bf16", others={"data_types": {"grad_accum_dtype": "fp32"}}
    ),
    "stage1-sgd-elastic": Case(2, 1, optimizer="SGD", zero={"elastic_checkpoint": True}),
    "stage2-round-robin": Case(3, 2, zero={"round_robin_gradients": True}),
    "stage2-fp16-offload": Case(2, 2, "fp16", "own", OFFLOAD),
    "stage3-sub-groups": Case(3, 3, optimizer="own", zero={"sub_group_size": 5}),
    "stage3-bf16-without-frozen": Case(2, 3, "bf16", exclude_frozen=True),
    "stage0-muon": Case(2, 0, optimizer="Muon"),
    "stage2-fp16-muon": Case(3, 2, "fp16", "Muon"),
    "stage3-muon": Case(2, 3, optimizer="Muon", zero={"reduce_scatter": False}),
}
