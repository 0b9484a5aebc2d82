"""A rank's bandwidth and latency, from stacks of plain blocks that have next to no compute."""

import statistics
import time

import torch
from torch import nn

import zerograph
from benchmarks.measure import meet
from benchmarks.window import Block


def link(device: torch.device, rounds: int) -> dict[str, float]:
    """Solve for the two rates from what sharding adds to a wide stack and to a narrow one."""
    (wide, sent, count), (narrow, _, few) = (_added(width, device, rounds) for width in (1024, 16))
    latency = narrow / few
    return {"bandwidth": sent / (wide - count * latency), "latency": latency}


def _added(width: int, device: torch.device, rounds: int) -> tuple[float, int, int]:
    """Return the seconds that sharding adds to a step, with its bytes and its collectives."""
    plain, sharded = (
        nn.Sequential(*(Block(width, "one graph") for _ in range(16))).to(device) for _ in range(2)
    )
    zerograph.compile(sharded, zerograph.Config(persistence_threshold=0))

    def seconds(model: nn.Module) -> float:
        meet(device)
        start = time.perf_counter()
        model(torch.ones(2, width, device=device)).sum().backward()
        model.zero_grad()
        meet(device)
        return time.perf_counter() - start

    added = [seconds(sharded) - seconds(plain) for _ in range(2 + 2 * rounds)][2:]
    traffic = zerograph.explain(sharded).to_dict()["traffic"]
    collectives = traffic["all_gathers_per_step"] + traffic["reductions_per_step"]
    return statistics.median(added), traffic["sent_bytes_per_step"], collectives
