"""One program on DeepSpeed and on zerograph, with only the module changed."""

from typing import Any

import torch

import zerograph.deepspeed
from benchmarks.contenders import real_deepspeed

STEPS = 50

_WARM_UP = {"warmup_num_steps": 10, "total_num_steps": 45}
SCHEDULERS = {
    0: {"type": "StepLR", "params": {"step_size": 20, "gamma": 0.5}},
    1: {"type": "WarmupLR", "params": {"warmup_num_steps": 10, "warmup_max_lr": 2e-3}},
    2: {"type": "WarmupCosineLR", "params": {**_WARM_UP, "warmup_type": "linear"}},
    3: {"type": "WarmupDecayLR", "params": {**_WARM_UP, "warmup_min_lr": 1e-4}},
}


def executor(deepspeed: Any, config: dict[str, Any]) -> dict[str, list[float]]:
    """Train a small Llama to count, and return each step's figures."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 172, "num_attention_heads": 4}
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=256, num_hidden_layers=2, use_cache=False, **shape)
    )
    starts = torch.randint(256, (config["train_batch_size"] * STEPS, 1))
    dataset = torch.utils.data.TensorDataset((starts + torch.arange(32)) % 256)
    engine, _, loader, _ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), training_data=dataset, config=config
    )
    figures: dict[str, list[float]] = {"loss": [], "norm": [], "lr": []}
    for (batch,) in loader:
        batch = batch.to(engine.device)
        loss = engine(input_ids=batch, labels=batch).loss
        engine.backward(loss)
        engine.step()
        figures["loss"].append(loss.item())
        if engine.was_step_applied() and engine.global_steps > len(figures["lr"]):
            figures["lr"].append(engine.get_lr()[0])
            if (norm := engine.get_global_grad_norm()) is not None:
                figures["norm"].append(float(norm))
    assert engine.global_steps == STEPS
    engine.destroy()
    return figures


def compare(device: torch.device) -> dict[str, dict[str, Any]]:
    """For each stage, the largest relative difference in each figure."""
    results = {}
    for stage, scheduler in SCHEDULERS.items():
        params = {"lr": 2e-3, "weight_decay": 0.01, "torch_adam": True}
        config = {
            "train_batch_size": 4 * torch.distributed.get_world_size(),
            "gradient_accumulation_steps": 2,
            "gradient_clipping": 0.9,
            "optimizer": {"type": "AdamW", "params": params},
            "scheduler": scheduler,
            "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 100},
        }
        ours, theirs = (executor(m, config) for m in (zerograph.deepspeed, real_deepspeed(device)))
        results[f"stage {stage}"] = {
            "scheduler": scheduler["type"],
            "clipped_steps": sum(norm > config["gradient_clipping"] for norm in ours["norm"]),
            "losses": [ours["loss"][0], ours["loss"][-1]],
            # DeepSpeed reports no norm at stage 0 in fp32.
            "gaps": {name: _gap(ours[name], theirs[name]) for name in ours if theirs[name]},
        }
    return results


def _gap(ours: list[float], theirs: list[float]) -> float:
    return max(abs(a - b) / (max(abs(a), abs(b)) or 1) for a, b in zip(ours, theirs, strict=True))
