"""Metrics and the limit on skipped steps, while the host runs ahead of the device."""

from unittest import mock

import pytest
import torch
from torch import nn

import zerograph
from tests.gpu.watching import host_waits
from tests.ranks import on_ranks
from tests.test_monitoring import skipping, totals


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(5, 8), nn.Linear(8, 64)

    def forward(self, ids, attention_mask):
        return (self.head(self.embedding(ids)).sum(-1) * attention_mask).mean()


@on_ranks(2)
def test_metrics_wait_for_no_gpu_and_know_its_peak_rate(world):
    model = world.compile(Tagger())
    optimizer = zerograph.Optimizer(model, torch.optim.AdamW(model.parameters()))
    ids = torch.arange(12, device=world.device).view(2, 6) % 5
    mask = (ids > 0).long()

    def step():
        torch.cuda._sleep(20_000_000)
        model(ids, mask).backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    assert host_waits(lambda: (step(), zerograph.metrics(model))) == 0
    torch.cuda.synchronize()
    zerograph.metrics(model)
    step()
    torch.cuda.synchronize()
    with mock.patch.object(torch.cuda, "get_device_name", lambda _: "NVIDIA H100 80GB HBM3"):
        tokens, flops, found = totals(model)
    assert (tokens, flops) == (9, 6 * 12 * 8 * 64)
    assert found["mfu"] == pytest.approx(found["flops_per_second"] / 989e12, rel=1e-3)
    assert found["peak_bytes"] == torch.cuda.max_memory_allocated()


@on_ranks(2)
def test_all_ranks_raise_in_the_step_that_reaches_the_limit(world):
    assert skipping(world, "xx.xx.xxx.", max_skipped_steps=3)[0] == 8
    _, _, model, _optimizer = skipping(world, ".x.x")
    torch.cuda.synchronize()
    assert zerograph.metrics(model)["skipped_steps"] == 2
