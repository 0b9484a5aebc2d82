"""A rank's peak tensor memory at stage 3, on a stack of equal blocks trained with SGD."""

import gc
from collections.abc import Callable

import torch
from torch import Tensor, nn

import zerograph

MODES = ("one graph", "graph breaks", "no graph")


class Block(nn.Module):
    def __init__(self, width: int, mode: str) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, width), nn.Linear(width, width)
        self.mode = mode

    def forward(self, x: Tensor) -> Tensor:
        if self.mode == "no graph":
            return self.uncaptured(x)
        hidden = self.up(x).tanh()
        if self.mode == "graph breaks":
            torch._dynamo.graph_break()
        return x + self.down(hidden)

    @torch.compiler.disable
    def uncaptured(self, x: Tensor) -> Tensor:
        return x + self.down(self.up(x).tanh())


def peak_bytes(work: Callable[[], None], device: torch.device) -> int:
    """The most that tensors made by `work` take at once, as the allocator reports it."""
    # Garbage from before would be freed on the way, and count against the peak.
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        work()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    peak = total = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        total += event.nbytes()
        peak = max(peak, total)
    return peak


def peak_in_model_sizes(mode: str, device: torch.device, width: int = 512) -> float:
    """Shards, gradients, buffers and activations together, over three steps."""
    model = nn.Sequential(*(Block(width, mode) for _ in range(16))).to(device)
    size = sum(parameter.nbytes for parameter in model.parameters())
    zerograph.compile(model, zerograph.Config(backend="eager", persistence_threshold=0))
    shards = sum(parameter.to_local().nbytes for parameter in model.parameters())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def train() -> None:
        for _ in range(3):
            for _ in range(2):
                model(torch.ones(2, width, device=device)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    return (shards + peak_bytes(train, device)) / size
