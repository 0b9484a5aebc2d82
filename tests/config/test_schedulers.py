"""DeepSpeed's schedulers, against rates worked out from their definitions."""

import math

import pytest
import torch

from tests.launching import python
from zerograph.optim.from_config import build_scheduler

LOG = [0, 0, 0.5, math.log(3, 4), 1]
LINEAR = [0, 0, 0.25, 0.5, 0.75]
CYCLE = {"cycle_min_lr": 1, "cycle_max_lr": 5, "cycle_first_step_size": 2}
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
        (
            "LRRangeTest",
            {"lr_range_test_min_lr": 1, "lr_range_test_step_size": 2, "lr_range_test_step_rate": 3},
            [1, 2.5, 4, 5.5],
        ),
        (
            "LRRangeTest",
            {"lr_range_test_step_size": 2, "lr_range_test_staircase": True},
            [0.001, 0.001, 0.002, 0.002, 0.003],
        ),
        (
            "OneCycle",
            {**CYCLE, "cycle_second_step_size": 4, "decay_lr_rate": 1, "decay_step_size": 1},
            [1, 3, 5, 4, 3, 2, 1, 1 / 2, 1 / 3],
        ),
        ("OneCycle", {**CYCLE, "cycle_first_stair_count": 1}, [1, 1, 5, 1, 1, 1]),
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


def test_one_cycle_moves_adams_momentum_against_the_rate():
    optimizer, seen = torch.optim.Adam([torch.zeros(1)]), []
    scheduler = build_scheduler({"type": "OneCycle", "params": CYCLE}, optimizer)
    for _ in range(6):
        seen.append(optimizer.param_groups[0]["betas"][0])
        scheduler.step()
    assert seen == pytest.approx([0.8, 0.85, 0.8, 0.85, 0.9, 0.9])


@pytest.mark.processes
def test_deepspeeds_schedulers_are_types_in_a_script_that_imports_only_zerograph():
    script = """
import zerograph
from zerograph.config.reader import read_config
print(read_config({"scheduler": {"type": "warmuplr"}}).scheduler["type"])
"""
    assert python("-c", script) == "WarmupLR\n"
