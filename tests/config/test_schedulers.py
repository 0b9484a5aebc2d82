"""The warm-up schedulers, against rates worked out from their definitions."""

import math

import pytest
import torch

from zerograph.optim.from_config import build_scheduler

LOG = [0, 0, 0.5, math.log(3, 4), 1]
LINEAR = [0, 0, 0.25, 0.5, 0.75]
COSINE = [(1 + math.cos(math.pi * p / 4)) / 2 for p in (1, 2, 3, 4, 4, 4)]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("kind", "params", "rates"),
    [
        ("WarmupLR", {}, [2 * share for share in (*LOG, 1, 1)]),
        ("WarmupLR", {"warmup_num_steps": 0, "warmup_max_lr": [3]}, [0, 0, 3, 3]),
        (
            "WarmupDecayLR",
            {"warmup_min_lr": 1, "warmup_max_lr": 5, "warmup_type": "linear", "total_num_steps": 8},
            [1 + 4 * share for share in (*LINEAR, 1, 0.75, 0.5, 0.25, 0, 0)],
        ),
        ("WarmupDecayLR", {"total_num_steps": 8}, [0.001 * share for share in LOG]),
        (
            "WarmupCosineLR",
            {"warmup_min_ratio": 0.5, "cos_min_ratio": 0.1, "total_num_steps": 8},
            [1 + share for share in LOG] + [0.2 + 1.8 * share for share in COSINE],
        ),
        ("steplr", {"step_size": "2", "gamma": "0.5"}, [2, 2, 1, 1, 0.5]),
    ],
)
def test_rates_also_across_a_restart(kind, params, rates):
    def start():
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=2.0)
        warm_up = {"warmup_num_steps": 4} if kind.startswith("Warmup") else {}
        return optimizer, build_scheduler({"type": kind, "params": warm_up | params}, optimizer)

    pair, seen = start(), []
    for _ in rates:
        optimizer, scheduler = pair
        seen.append(optimizer.param_groups[0]["lr"])
        assert scheduler.get_last_lr() == seen[-1:]
        optimizer.step()
        scheduler.step()
        states, pair = [each.state_dict() for each in pair], start()
        for each, state in zip(pair, states, strict=True):
            each.load_state_dict(state)
    assert seen == pytest.approx(rates)
