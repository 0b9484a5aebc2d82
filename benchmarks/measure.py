"""The measurements. Each runs on every rank, and returns plain data."""

import contextlib
import ctypes
import gc
import multiprocessing
import os
import resource
import shutil
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch._dynamo.utils import counters

from benchmarks import allocator, contenders
from benchmarks.contenders import Setting, Step
from benchmarks.workloads import Batch, build_model, draw_batches

# The first step compiles, and the second makes the optimizer's state and settles the buffers.
WARM_UP_STEPS = 2
# The plan for a `memory_limit` settles in the third step, which may compile once more. With padded
# rows, the second step may compile for the changing counts, so the third settles the buffers.
_LONGER_WARM_UP = 3


class Runner:
    """One contender, and what its steps took."""

    def __init__(
        self,
        name: str,
        model_name: str | None,
        setting: Setting,
        link: str | None = None,
        build: Callable[[str, Any, Setting], Step] = contenders.build,
    ) -> None:
        """`link` is a network device that is ours alone, on which to count the bytes."""
        self.setting = setting
        self.link = link
        self.has_limit = _has_limit(name, setting)
        self.seconds: list[float] = []
        self.losses: list[float] = []
        self.sent_bytes: list[float] = []
        self.tokens: list[int] = []
        self.compiled_graphs: list[int] = []
        # Other contenders share the process, so each counts what its own calls leave and need.
        self._held_bytes = self._step_bytes = self._most_bytes = self._warm_steps = 0
        self._bytes_before = before = self._live_bytes()
        self.model = model = build_model(model_name, setting.workload, setting.device)
        self.vocabulary = model.config.vocab_size
        self.model_bytes = sum(parameter.nbytes for parameter in model.parameters())
        meet(setting.device)
        start = time.perf_counter()
        self._step: Step = build(name, model, setting)
        meet(setting.device)
        self.wrapping_seconds = time.perf_counter() - start
        self._held_bytes += self._live_bytes() - before

    def warm_up(self, steps: int = WARM_UP_STEPS) -> None:
        before = self._live_bytes()
        for _ in range(steps):
            self.step()
        self._held_bytes += self._live_bytes() - before
        self._step_bytes, self._warm_steps = 0, len(self.seconds)

    def step(self) -> None:
        device, workload = self.setting.device, self.setting.workload
        replica = dist.get_rank() // (workload.tp_size * workload.sp_size)
        batches = draw_batches(workload, self.vocabulary, len(self.losses), replica, device)
        self.tokens.append(sum(map(_real_tokens, batches)) // workload.sp_size)
        graphs = counters["stats"]["unique_graphs"]
        allocator.reset_peak(device)
        allocated = allocator.live_bytes(device)
        meet(device)
        sent = self._sent()
        meet(device)
        start = time.perf_counter()
        loss = self._step(batches)
        meet(device)
        self.seconds.append(time.perf_counter() - start)
        self.sent_bytes.append((self._sent() - sent) / dist.get_world_size())
        self.losses.append(loss.item())
        self.compiled_graphs.append(counters["stats"]["unique_graphs"] - graphs)
        self._step_bytes = max(self._step_bytes, allocator.peak_bytes(device) - allocated)
        self._most_bytes = max(self._most_bytes, allocator.peak_bytes(device) - self._bytes_before)

    @property
    def peak_bytes(self) -> int:
        """That of a steady step. A limit has the process to itself, and must hold in all steps."""
        return self._most_bytes if self.has_limit else self._held_bytes + self._step_bytes

    def result(self) -> dict[str, Any]:
        result: dict[str, Any] = {
            "first_step_seconds": self.seconds[0],
            "seconds": self.seconds[self._warm_steps :],
            "losses": self.losses,
            "tokens_a_rank": statistics.median(self.tokens[self._warm_steps :]),
            "peak_tensor_bytes": self.peak_bytes,
        }
        if self.setting.workload.padded:
            # The ranks' counts differ, and with them what each holds and compiles.
            result["peak_tensor_bytes"] = largest(self.peak_bytes)
            result["graphs_while_timed"] = largest(sum(self.compiled_graphs[self._warm_steps :]))
        if self.link:
            result["sent_bytes"] = statistics.median(self.sent_bytes[self._warm_steps :])
            result["model_sizes_sent"] = result["sent_bytes"] / self.model_bytes
        if self.setting.device.type == "cuda":
            result["peak_gpu_bytes"] = result["peak_tensor_bytes"]
        return result

    def peak_after(self, steps: int) -> int:
        """Take so many steps, and return the largest rank's peak."""
        self.warm_up(steps - 1)
        self.step()
        return largest(self.peak_bytes)

    def plan(self) -> dict[str, Any]:
        """What zerograph has chosen for the latest step."""
        import zerograph

        return zerograph.explain(self.model).to_dict()["plan"]

    def _live_bytes(self) -> int:
        gc.collect()
        return allocator.live_bytes(self.setting.device)

    def _sent(self) -> int:
        if not self.link:
            return 0
        lines = Path("/proc/net/dev").read_text().splitlines()
        line = next(line for line in lines if line.strip().startswith(f"{self.link}:"))
        return int(line.partition(":")[2].split()[8])


def _real_tokens(batch: Batch) -> int:
    mask = batch.get("attention_mask")
    return batch["input_ids"].numel() if mask is None else int(mask.sum())


class RunnerApart:
    """A `Runner` in a child process of each rank, which has a process group of its own.

    A `memory_limit` counts all tensors of its process, and holds for all of that process's models.
    DeepSpeed's Ulysses replaces the attention of all of them.
    """

    _in_child: Runner

    def __init__(self, name: str, model_name: str | None, setting: Setting, *more: Any) -> None:
        prefixes = [f"runner {time.time_ns()}"]
        dist.broadcast_object_list(prefixes)
        group = prefixes[0], dist.get_backend(), dist.get_rank(), dist.get_world_size()
        self._child = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._child.submit(self._start, *group, name, model_name, setting, *more).result()

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return lambda *args: self._child.submit(self._call, method, *args).result()

    @classmethod
    def _start(cls, prefix: str, backend: str, rank: int, size: int, *arguments: Any) -> None:
        if (device := arguments[2].device).type == "cuda":
            torch.cuda.set_device(device)
        parents = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        store = dist.PrefixStore(prefix, parents)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size)
        cls._in_child = Runner(*arguments)

    @classmethod
    def _call(cls, method: str, *args: Any) -> Any:
        return getattr(cls._in_child, method)(*args)


def _has_limit(name: str, setting: Setting) -> bool:
    return name == "zerograph" and bool(contenders.zerograph_config(setting).get("memory_limit"))


def runner_for(name: str, model: str | None, setting: Setting, *more: Any) -> Runner | RunnerApart:
    """Start a contender that is to be stepped in turn with others. The arguments are `Runner`'s."""
    is_apart = _has_limit(name, setting) or (name == "deepspeed" and setting.workload.sp_size > 1)
    return (RunnerApart if is_apart else Runner)(name, model, setting, *more)


def speed(
    names: Sequence[str], model: str | None, setting: Setting, rounds: int, isolated: bool
) -> dict[str, Any]:
    link = "lo" if isolated else None
    return in_turn({name: runner_for(name, model, setting, link) for name in names}, rounds)


def in_turn(runners: Mapping[str, Runner | RunnerApart], rounds: int) -> dict[str, Any]:
    """Keep all contenders alive and step them in turn, so that drift hits them alike."""
    order = list(runners.values())
    if any(isinstance(runner, Runner) and runner.has_limit for runner in order):
        raise ValueError("A limit would count the other contenders' tensors. Use `runner_for`.")
    # Only once all are built: starting one peer changes globals that Dynamo guards on.
    is_longer = any(isinstance(r, RunnerApart) or r.setting.workload.padded for r in order)
    for runner in order:
        runner.warm_up(_LONGER_WARM_UP if is_longer else WARM_UP_STEPS)
    return timed_rounds(runners, rounds)


def timed_rounds(runners: Mapping[str, Runner | RunnerApart], rounds: int) -> dict[str, Any]:
    order = list(runners.values())
    for number in range(rounds):
        first = number % len(order)
        for runner in order[first:] + order[:first]:
            runner.step()
    return {name: runner.result() for name, runner in runners.items()}


def traffic(model: str | None, setting: Setting) -> dict[str, float]:
    """The model sizes that zerograph sends in a step at each stage."""
    settings = {f"stage {stage}": replace(setting, stage=stage) for stage in range(4)}
    return {
        label: speed(["zerograph"], model, own, 1, isolated=True)["zerograph"]["model_sizes_sent"]
        for label, own in settings.items()
    }


def resident_memory(name: str, model: str | None, setting: Setting, steps: int) -> int:
    """The largest rank's peak resident bytes, from its start through compiling and training."""
    runner = Runner(name, model, setting)
    runner.warm_up()
    for _ in range(steps):
        runner.step()
    return largest(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)


def restart_peak() -> int:
    """Give freed memory back, and return the resident bytes, which are the peak from now."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return resident_peak()


def resident_peak() -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))


def largest(value: int) -> int:
    values = [0] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return max(values)


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()


def meet(device: torch.device) -> None:
    """Wait until all ranks' devices are idle."""
    wait_for(device)
    if dist.is_initialized() and dist.get_backend() != "fake":
        dist.barrier()


@contextlib.contextmanager
def shared_folder(parent: str) -> Iterator[Path]:
    """A new name that all ranks agree on. Whatever is there at the end is removed."""
    names = [str(Path(parent, f"zerograph-benchmark-{time.time_ns()}"))]
    dist.broadcast_object_list(names)
    try:
        yield Path(names[0])
    finally:
        shutil.rmtree(names[0], ignore_errors=True)
