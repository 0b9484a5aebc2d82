"""What negotiation costs ranks that agree."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.contenders import Setting
from benchmarks.measure import Runner
from zerograph.coordination.group_state import group_state_of

_TIMEOUT = 600


def cost(model: str | None, setting: Setting, rounds: int) -> dict[str, Any]:
    """Step one model with and without negotiations in turn. That is safe, as its ranks agree."""
    runner = Runner("zerograph", model, setting)
    runner.warm_up()
    coordinator = group_state_of(dist.group.WORLD, _TIMEOUT).coordinator
    channel, durations = coordinator.channel, []
    channel.all_gather_object = _timed(channel.all_gather_object, durations)
    ratios, shares, waits, counts, gaps = [], [], [], [], []
    for number in range(rounds):
        seconds = {}
        for negotiates in (True, False) if number % 2 else (False, True):
            coordinator.channel = channel if negotiates else None
            runner.step()
            seconds[negotiates] = runner.seconds[-1]
        ratios.append(seconds[True] / seconds[False])
        # The rank that comes last waits for nobody, so its time is the negotiation's own.
        everyone: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, durations)
        shares.append(sum(map(min, zip(*everyone, strict=True))) / seconds[True])
        waits.append(statistics.mean(map(sum, everyone)) / seconds[True] - shares[-1])
        gaps.append([max(each) - min(each) for each in zip(*everyone, strict=True)])
        counts.append(len(durations))
        durations.clear()
    coordinator.channel = channel
    del channel.all_gather_object
    # A normal distribution's median has this standard error, given its quartiles.
    low, _, high = statistics.quantiles(ratios * (2 if rounds == 1 else 1))
    return {
        "negotiations": statistics.median(counts),
        "share_of_step": statistics.median(shares),
        "share_waiting": statistics.median(waits),
        # For each negotiation of a step, the seconds from the first rank's arrival to the last's.
        "arrival_gaps": [statistics.mean(each) for each in zip(*gaps, strict=False)],
        "slowdown": statistics.median(ratios) - 1,
        "slowdown_error": 0.93 * (high - low) / rounds**0.5,
    }


def latency(repeats: int = 300) -> dict[str, float]:
    """Median seconds of one negotiation's exchange, and of an all-reduce of 16 bytes."""
    coordinator = group_state_of(dist.group.WORLD, _TIMEOUT).coordinator
    tensor = torch.zeros(2, dtype=torch.int64)
    work = {
        "negotiation": lambda: coordinator.all_gather_object(0),
        "all-reduce": lambda: dist.all_reduce(tensor),
    }
    durations: dict[str, list[float]] = {name: [] for name in work}
    for _ in range(repeats // 10):
        for name, exchange in work.items():
            _timed(lambda exchange=exchange: [exchange() for _ in range(10)], durations[name])()
    return {name: statistics.median(seconds) / 10 for name, seconds in durations.items()}


def _timed(function: Callable[..., Any], durations: list[float]) -> Callable[..., Any]:
    def timed(*arguments: Any) -> Any:
        start = time.perf_counter()
        result = function(*arguments)
        durations.append(time.perf_counter() - start)
        return result

    return timed
