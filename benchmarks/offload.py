"""What offload costs in time, and saves in memory. On a CPU the link to the host is simulated."""

import functools
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

import zerograph
from benchmarks import measure
from benchmarks.contenders import Setting, available
from zerograph.capture.modules import module_state_of
from zerograph.offload import copy_engine, files

HOST, NVME = {"offload_optimizer": "cpu"}, {"offload_optimizer": "nvme"}
RESIDENT = {"no offload": {}, "NVMe": NVME, "NVMe, direct": {**NVME, "direct_io": True}}
THROTTLE = 100e6


class Copying(copy_engine.CopyEngine):
    """Copies all that would cross a GPU's link."""

    separate = True


class Throttled(Copying):
    """And takes a slow link's time for it, in each direction."""

    def cross(
        self, target: torch.Tensor, source: torch.Tensor, *, spent: bool
    ) -> copy_engine.WaitFunction:
        time.sleep(source.nbytes / THROTTLE)
        return super().cross(target, source, spent=spent)


def speed(model: str | None, setting: Setting, rounds: int, folder: str) -> dict[str, Any]:
    """The contenders in turn, and how long the disk alone takes for a step's bytes."""
    runners = {
        label: _runner(model, setting, {**options, "nvme_path": folder})
        for label, options in (RESIDENT | {"host": HOST}).items()
    }
    if setting.device.type == "cpu":
        runners["host, with copies"] = _runner(model, setting, HOST, Copying)
    if available("deepspeed"):
        runners["deepspeed"] = measure.Runner("deepspeed", model, replace(setting, options=HOST))
    updates = _timing_updates()
    results = measure.in_turn(runners, rounds)
    moments = 2 * runners["host"].model_bytes // dist.get_world_size()
    # Nothing but the update touches the disk, and a whole step's noise is larger than the growth.
    own = (
        updates[module_state_of(runners[name].model).zero_state]
        for name in ("NVMe, direct", "no offload")
    )
    growth = list(map(float.__sub__, *own))[measure.WARM_UP_STEPS :]
    figures = {
        "bytes read and written in a step": 2 * moments,
        "seconds that the disk takes for them": _disk_seconds(folder, moments),
        "seconds by which direct I/O lengthens the update": statistics.median(growth),
    }
    return {"contenders": results, "figures": figures}


def resident(model: str | None, setting: Setting, case: str, folder: str) -> dict[str, int]:
    """A rank's resident bytes between steps, and at their peak within one."""
    runner = _runner(model, setting, {**RESIDENT[case], "nvme_path": folder})
    runner.warm_up()
    between = measure.restart_peak()
    runner.step()
    moments = 2 * runner.model_bytes // dist.get_world_size()
    return {"between steps": between, "peak": measure.resident_peak(), "moments": moments}


def zenflow(model: str | None, setting: Setting) -> dict[str, dict[str, float]]:
    """Means over eight steps between two selections."""
    settings = {**HOST, "zenflow": True, "update_interval": 4}
    cases = {
        "plain offload": HOST,
        "ZenFlow": settings,
        "ZenFlow, overlapped": {**settings, "overlap_step": True},
    }
    results = {}
    for label, options in cases.items():
        runner = _runner(
            model, setting, options, Throttled if setting.device.type == "cpu" else None
        )
        streams, marks = module_state_of(runner.model).zero_state.runtime.copy_engine.streams, []
        for steps in (6, 8):
            for _ in range(steps):
                runner.step()
            marks.append([(stream.moved_bytes, stream.waited_seconds) for stream in streams])
        moved, waited = (
            torch.tensor(marks, dtype=torch.float64).sum(1).diff(dim=0)[0] / 8
        ).tolist()
        step = statistics.mean(runner.seconds[-8:])
        results[label] = {"MiB moved": moved / 2**20, "seconds waited": waited, "seconds": step}
    return results


def _runner(
    model: str | None, setting: Setting, options: Mapping[str, Any], kind: Any = None
) -> measure.Runner:
    with mock.patch.object(
        copy_engine, "choose_copy_engine", kind or copy_engine.choose_copy_engine
    ):
        return measure.Runner("zerograph", model, replace(setting, options=options, wraps=True))


def _timing_updates() -> dict[Any, list[float]]:
    """From now on, the seconds of each optimizer step, by its model's state."""
    seconds: dict[Any, list[float]] = defaultdict(list)

    def mark(optimizer: Any, *_: Any, ends: bool) -> None:
        if isinstance(optimizer, zerograph.Optimizer):
            dist.barrier()
            own = seconds[optimizer._zero_state]
            own.append(time.perf_counter() - (own.pop() if ends else 0))

    register_optimizer_step_pre_hook(functools.partial(mark, ends=False))
    register_optimizer_step_post_hook(functools.partial(mark, ends=True))
    return seconds


def _disk_seconds(folder: str, nbytes: int) -> float:
    """All ranks write and read at once, in runs of 4 MiB."""
    with tempfile.TemporaryDirectory(dir=folder) as own:
        (mapped,) = files.Folder(Path(own), direct=True).reserve([((nbytes,), torch.uint8)])
        buffer = files.page_aligned(torch.ones(2**22 + files.PAGE, dtype=torch.uint8))
        seconds = []
        for _ in range(5):
            dist.barrier()
            start = time.perf_counter()
            for run in mapped.split(2**22):
                files.store(run, buffer[: len(run)])
            for run in mapped.split(2**22):
                files.load(buffer[: len(run)], run)
            dist.barrier()
            seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)
