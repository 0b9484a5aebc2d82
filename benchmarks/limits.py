"""Speed against `memory_limit`, and the longest sequence that fits, beside the peers' settings."""

import functools
import gc
import itertools
import os
import re
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

import zerograph
from benchmarks import measure
from benchmarks.contenders import Setting
from benchmarks.measure import runner_for
from zerograph.memory.device_limit import DeviceLimit

MIB = 2**20
LIMITS = 700, 500, 380, 260
SEQUENCE_LIMIT, OVERHEAD_LIMIT = 512 * MIB, 500 * MIB
# Each with its contender, and whether the model checkpoints its blocks.
PEERS = {
    "expert": ("fsdp2-expert", False),
    "expert, chunked loss": ("fsdp2-expert-chunked", False),
    "expert, checkpointing": ("fsdp2-expert", True),
    "expert, both": ("fsdp2-expert-chunked", True),
}
_STOCK = {"FSDP2": ("fsdp2", False), "FSDP2, checkpointing": ("fsdp2", True)}
_OURS = {"zerograph": ("zerograph", False), "zerograph, memory_limit": ("zerograph", False)}
SEQUENCE_CASES = _OURS | PEERS | _STOCK
_GRID = 128
_TOO_LONG = 8192  # for the default model, and else the start of a search


def _setting(setting: Setting, checkpointing: bool, limit: int | None = None) -> Setting:
    workload = replace(setting.workload, checkpointing=checkpointing)
    return replace(setting, workload=workload, options={"memory_limit": limit} if limit else {})


def curve(model: str | None, setting: Setting, rounds: int) -> dict[str, Any]:
    """Step zerograph under each limit, and the expert with each of its settings, in turn."""
    ours = {"zerograph": None} | {f"{mib} MiB": mib * MIB for mib in LIMITS}
    runners = {
        n: runner_for("zerograph", model, _setting(setting, False, v)) for n, v in ours.items()
    }
    runners |= {
        n: runner_for(kind, model, _setting(setting, on)) for n, (kind, on) in PEERS.items()
    }
    results = measure.in_turn(runners, rounds)
    for name, limit in ours.items():
        results[name] |= {"limit_bytes": limit, "plan": runners[name].plan()}
    return results


def beside_the_leanest(model: str | None, setting: Setting, rounds: int) -> dict[str, Any]:
    """Step zerograph in 512 MiB and the expert with both of its settings in turn.

    These steps are long, so each contender warms up only until it has compiled.
    """
    ours = runner_for("zerograph", model, _setting(setting, False, SEQUENCE_LIMIT))
    runners = {"zerograph": ours}
    runners["expert, both"] = runner_for("fsdp2-expert-chunked", model, _setting(setting, True))
    for runner in runners.values():
        runner.warm_up(2 if runner is ours else 1)
    results = measure.timed_rounds(runners, rounds)
    results["zerograph"] |= {"limit_bytes": SEQUENCE_LIMIT, "plan": ours.plan()}
    return results


def first_step(model: str | None, setting: Setting, limit: int | None) -> float:
    """The seconds of `compile` and the first step, which must be the first of its process."""
    runner = measure.Runner("zerograph", model, _setting(setting, False, limit))
    runner.step()
    return runner.wrapping_seconds + runner.seconds[0]


def planning(model: str | None, setting: Setting) -> float:
    """The largest share of a step that measuring and planning take at a length that is new."""
    options = {"memory_limit": OVERHEAD_LIMIT, "backend": "eager"}
    runner, spent = measure.Runner("zerograph", model, replace(setting, options=options)), []

    def timed(method: Any) -> Any:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = method(*args, **kwargs)
            spent[-1] += time.perf_counter() - start
            return result

        return wrapper

    names = "measure", "plan", "affordable_pools", "end_run_unless_waiting"
    with mock.patch.multiple(DeviceLimit, **{n: timed(getattr(DeviceLimit, n)) for n in names}):
        # In the first three steps, Dynamo makes the length dynamic and each level is partitioned.
        for share in (1, 0.9, 0.95, 0.8, 0.85, 0.7):
            workload = replace(setting.workload, sequence=int(share * setting.workload.sequence))
            runner.setting = replace(runner.setting, workload=workload)
            spent.append(0.0)
            runner.step()
    return max(own / step for own, step in zip(spent[3:], runner.seconds[3:], strict=True))


def overhead(launch: Callable[..., float]) -> dict[str, float]:
    """What a limit adds to a restart with a full compiler cache, and to a step of a new length."""
    limits = None, OVERHEAD_LIMIT
    # The first round fills the cache, and the least of the three has the least noise.
    rounds = [[launch("limit-start", "long", limit=limit) for limit in limits] for _ in range(3)]
    seconds = dict(zip(limits, map(min, zip(*rounds, strict=True)), strict=True))
    return {
        "first step (s)": seconds[None],
        "first step under a limit (s)": seconds[OVERHEAD_LIMIT],
        "planning, in % of a step": 100 * launch("limit-planning", "long"),
    }


def longest_sequence(case: str, model: str | None, setting: Setting) -> dict[str, int]:
    """Find the longest multiple of 128 tokens whose steps stay inside the limit.

    A peak grows in a line with the length. So two runs give the length, and a third shows that it
    fits. Under `memory_limit` the two are too long, and their errors' minimums stand for the peaks.
    """
    kind, checkpointing = SEQUENCE_CASES[case]
    limit = SEQUENCE_LIMIT if "memory_limit" in case else None

    @functools.cache
    def peak_at(length: int) -> int:
        torch.compiler.reset()
        gc.collect()
        own = replace(setting, workload=replace(setting.workload, sequence=length))
        try:
            runner = runner_for(kind, model, _setting(own, checkpointing, limit))
            return runner.peak_after(3 if limit else 2)
        except zerograph.ConfigError as error:
            if (minimum := re.search(r"minimum [a-z ]+ is (\d+) MiB", str(error))) is None:
                raise
            return max(SEQUENCE_LIMIT + 1, int(minimum[1]) * MIB)

    short, long = (512, 1024) if checkpointing else (256, 384)
    if limit is not None:
        short = next(n for i in itertools.count() if peak_at(n := _TOO_LONG << i) > limit)
        long = short * 5 // 4
    low, high = peak_at(short), peak_at(long)
    length = int(long + (SEQUENCE_LIMIT - high) / (high - low) * (long - short))
    length -= length % _GRID
    while length > 0 and (peak := peak_at(length)) > SEQUENCE_LIMIT:
        length -= _GRID * max(1, int(length * (1 - SEQUENCE_LIMIT / peak) / _GRID))
    if length <= 0:
        raise SystemExit(f"No sequence fits in {SEQUENCE_LIMIT // MIB} MiB with {case}.")
    # An error's minimum has a margin, so a longer sequence may fit too.
    while limit is not None and peak_at(length + _GRID) <= limit:
        length += _GRID
    return {"tokens": length, "peak (MiB)": round(peak_at(length) / MIB)}


def at_one_length(model: str | None, setting: Setting) -> dict[str, Any]:
    """Take two steps in 512 MiB. The second is the first with the optimizer's state.

    Each rank plans its memory alone. So the first has the long rows and all cores, and the others,
    with short rows, only hold their shards and take part in the collectives.
    """
    if dist.get_rank():
        setting = replace(setting, workload=replace(setting.workload, sequence=_GRID))
    else:
        torch.set_num_threads(len(os.sched_getaffinity(0)))
    runner = measure.Runner("zerograph", model, _setting(setting, False, SEQUENCE_LIMIT))
    peak = runner.peak_after(2)
    figures = {"tokens": setting.workload.sequence, "peak (MiB)": -(-peak // MIB)}
    return {"figures": figures, "plan": runner.plan(), "seconds": runner.seconds}


def draw_curve(results: dict[str, Any], path: Path) -> None:
    """Draw each case's speed, as a share of zerograph's without a limit, over its peak."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.2, 4.2), layout="constrained")
    axes = figure.subplots()
    points = {n: (r["peak_tensor_bytes"] / MIB, 100 / r["ratio"]) for n, r in results.items()}
    ours = [point for name, point in points.items() if name not in PEERS]
    axes.plot(*zip(*ours, strict=True), "o-", color="#1f6feb", label="zerograph, by memory_limit")
    theirs = zip(*(points[name] for name in PEERS), strict=True)
    axes.plot(*theirs, "s", color="#57606a", label="FSDP2, as an expert sets it up")
    for name, point in points.items():
        label = "no limit" if name == "zerograph" else name.removeprefix("expert, ")
        above, colour = (-16, "#57606a") if name in PEERS else (9, "#1f6feb")
        style = {"textcoords": "offset points", "ha": "center", "color": colour, "fontsize": 9}
        axes.annotate(label, point, (0, above), **style)
    axes.set(xlabel="Peak of a rank's tensors (MiB)", ylabel="Speed (% of no limit)")
    axes.margins(0.1, 0.2)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=110)
