"""The optimizer's step by itself, and on a GPU its kernels."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils import clip_grad_norm_

import zerograph
from benchmarks.contenders import Setting
from benchmarks.measure import meet, wait_for
from benchmarks.workloads import build_model
from zerograph.kernels import accumulate, adamw, norm


def whole_step(model_name: str | None, setting: Setting, rounds: int) -> dict[str, Any]:
    """Clip and update equal shards in turn, and return median seconds and ratios to ours."""
    model, other = (build_model(model_name).to(setting.device) for _ in range(2))
    zerograph.compile(model, zerograph.Config(backend="eager", gradient_clipping=1.0))
    zerograph.compile(other, zerograph.Config(backend="eager"))
    ours, sharded = list(model.parameters()), list(other.parameters())
    bare = [parameter.to_local().detach().clone() for parameter in sharded]

    def in_torch(parameters: list[Any]) -> Callable[[], Any]:
        optimizer = torch.optim.AdamW(parameters, fused=True)
        return lambda: (clip_grad_norm_(parameters, 1.0), optimizer.step())

    steps = {
        "zerograph": (ours, zerograph.Optimizer(model, torch.optim.AdamW(ours)).step),
        "torch": (sharded, in_torch(sharded)),
        "torch, on plain tensors with no collective": (bare, in_torch(bare)),
    }
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for number in range(-2, 5 * rounds):
        for name in sorted(steps, reverse=bool(number % 2)):
            parameters, step = steps[name]
            for parameter in parameters:
                parameter.grad = torch.full_like(parameter, 0.01)
            meet(setting.device)
            start = time.perf_counter()
            step()
            meet(setting.device)
            seconds[name] += [time.perf_counter() - start] * (number >= 0)
    return {
        name: {
            "seconds": statistics.median(own),
            "ratio": statistics.median(map(float.__truediv__, own, seconds["zerograph"])),
        }
        for name, own in seconds.items()
    }


def kernels(device: torch.device, repeats: int = 10) -> dict[str, Any]:
    """Bytes a second that each kernel must move, and their share of a plain copy's.

    The kernels get the elements as tensors of unequal sizes, as a model's shards are.
    """
    # On a GPU, enough that a launch's time on the host is hidden behind the one before.
    elements = 2**29 if device.type == "cuda" else 2**24
    master, mean, variance, wide = (torch.rand(elements, device=device) for _ in range(4))
    narrow, copy = wide.bfloat16(), wide.bfloat16()
    sizes = [elements // 4, *[elements // 32] * 16, *[elements // 256] * 64]
    masters, means, variances, wides, narrows, copies = (
        tensor.split(sizes) for tensor in (master, mean, variance, wide, narrow, copy)
    )
    for parameter, gradient in zip(masters, wides, strict=True):
        parameter.grad = gradient
    fused = torch.optim.AdamW(masters, fused=True)
    settings = adamw.Settings(1e-3, (0.9, 0.999), 1e-8, 0.01, True)
    steps, scale = torch.full([len(sizes)], 10.0, device=device), adamw.GradScale.known(2, device)

    def update(gradients: Any, copies: Any) -> Callable[[], None]:
        shards = list(map(adamw.Shard, masters, gradients, means, variances, copies))
        return lambda: adamw.update(shards, steps, settings, scale)

    pairs = list(zip(means, narrows, strict=True))
    # With the bytes read and written for each element.
    cases: dict[str, tuple[int, Callable[[], Any]]] = {
        "copy": (8, lambda: mean.copy_(wide)),
        "torch's fused AdamW": (28, fused.step),
        "AdamW": (28, update(wides, [None] * len(sizes))),
        "AdamW, bf16 gradient and copy": (28, update(narrows, copies)),
        "squared norm": (4, lambda: norm.squared_norms(wides, device)),
        "squared norm, bf16": (2, lambda: norm.squared_norms(narrows, device)),
        "accumulate bf16 into fp32": (10, lambda: accumulate.accumulate(pairs, 0.5)),
    }
    rates = {}
    for name, (nbytes, run) in cases.items():
        run()
        meet(device)
        start = time.perf_counter()
        for _ in range(repeats):
            run()
        wait_for(device)
        rates[name] = nbytes * elements * repeats / (time.perf_counter() - start)
    return {n: {"bytes_a_second": r, "share_of_copy": r / rates["copy"]} for n, r in rates.items()}
