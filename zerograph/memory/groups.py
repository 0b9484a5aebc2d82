"""Sizes the groups of `accumulate` under a memory limit, from the records of a micro-batch."""

import functools
import math
import sys
from typing import Any

import numpy as np

from zerograph.memory.choose import Traffic, choose_group_size
from zerograph.memory.device_limit import DeviceLimit
from zerograph.memory.history import Program
from zerograph.planning.planner import Planner

# The seconds that a collective takes beyond its bytes.
_LATENCY = 50e-6


def group_size(
    device: DeviceLimit,
    planner: Planner,
    program: Program,
    *,
    floor: int,
    gradients: int,
    size: int,
    micro_batches: int,
) -> int:
    """Choose how many micro-batches of one program pass each block together.

    Args:
        device, planner: The model's.
        program: The records of such a micro-batch alone.
        floor: What is allocated without gradients and pools, once the optimizer has its state.
        gradients: The bytes of the gradients, which every group but the first finds.
        size: That of the largest micro-batch's inputs.
        micro_batches: How many a step has.
    """
    layout, config, rates = planner.layout, planner.config, device.rates
    options: Any = functools.cache(functools.partial(device.options, every=True))
    forecast = program.forecast_next(floor, size, options)
    blocks, intervals = forecast.blocks, np.arange(len(forecast.needed))
    # A backward that found no gradients has made them as it went.
    ends = min((block.backward for block in blocks), default=0), len(intervals)
    early = gradients * np.interp(intervals, ends, (1, bool(program.kind.with_gradients)))
    # Each micro-batch that waits also holds a block's input and its gradient.
    inputs = (min(option.saved or math.inf for option in block.options) for block in blocks)
    each = 2 * max(filter(math.isfinite, inputs), default=0) + program.retained(size)
    each += sum(block.options[0].saved for block in blocks)
    sums = planner.plan_for(None, with_sums=True).shares.waiting

    ranks, rounds = layout.world_size, 3 if config.stage == 3 else 1
    sent = sum(unit.nbytes for unit in layout.units) * (ranks - 1) / ranks
    link = rounds * (sent / rates.bandwidth + len(layout.units) * _LATENCY * (ranks > 1))
    window, whole = (sum(planner.plan_for(budget).shares) for budget in (None, sys.maxsize))
    most = max(0, (config.budget_bytes or sys.maxsize) - window)
    return choose_group_size(
        blocks,
        device.room - forecast.needed - early,
        forecast.overlap,
        micro_batches,
        lambda count: int(sums + (count - 1) * each),
        Traffic(3 * program.flops(size) / rates.flops, link, whole - window, most),
        rates,
    )
