"""What the engine prints and writes for a config's logging keys, under DeepSpeed's tags."""

import contextlib
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from zerograph import _torch
from zerograph.deepspeed.accelerator import get_accelerator
from zerograph.deepspeed.flops_profile import print_profile
from zerograph.deepspeed.monitor import Monitor, failing_softly
from zerograph.deepspeed.utils import log_dist
from zerograph.state import ZeroState

# Each timer's name in the printed breakdown, and in the monitor's tags.
_TIMERS = {
    "fwd": "forward",
    "bwd": "backward",
    "bwd_inner": "backward_inner",
    "bwd_allreduce": "backward_allreduce",
    "step": "step",
}
_NOTHING = contextlib.nullcontext()


class EngineLog:
    """Follows an engine's forwards, backwards and steps. Without a logging key, it does nothing.

    Args:
        logs: The config's logging keys that are on.
        batch_size: The samples in a step, on all ranks.
        device: The rank's. With `wall_clock_breakdown`, each timer waits for it.
    """

    def __init__(
        self, logs: Mapping[str, Any], batch_size: int | None, device: torch.device
    ) -> None:
        self.monitor, self.throughput = Monitor(logs), ThroughputTimer(batch_size)
        self.steps_per_print: float | None = logs.get("steps_per_print")
        self._profiler, self._device = logs.get("flops_profiler"), device
        self.is_timed = "wall_clock_breakdown" in logs or self._profiler is not None
        self.latest_times: dict[str, float] = {}
        # The timers' milliseconds in the running micro-step, and in the running step.
        self._micro_times, self._times = dict.fromkeys(_TIMERS, 0.0), dict.fromkeys(_TIMERS, 0.0)
        self._started: dict[str, float] = {}
        self._losses: list[Tensor] = []
        # The FLOPs of the profiled step's forwards, and how many those are.
        self._flops, self._forwards = Counter[tuple[int, ...]](), 0

    def forward(self, zero_state: ZeroState, step: int) -> contextlib.AbstractContextManager[None]:
        """Wrap a forward, after so many steps."""
        if not (self.is_timed and torch.is_grad_enabled()):
            return _NOTHING
        if self._profiler is not None and step == self._profiler.get("profile_step", 1):
            zero_state.monitor.profile_into(self._flops)
            self._forwards += 1
        return self.timing("fwd")

    @contextlib.contextmanager
    def timing(self, name: str) -> Iterator[None]:
        self._start(name)
        try:
            yield
        finally:
            self._stop(name)

    def before_backward(self, loss: Tensor, scaled: Tensor) -> None:
        """Note a micro-batch's share of the step's loss, and time the backward of `scaled`."""
        if self.monitor.is_writing:
            self._losses.append(loss.detach().float().mean())

        def begin(_: Tensor) -> None:
            self._start("bwd", "bwd_inner")
            _torch.after_backward(end_compute)

        def end_compute() -> None:
            self._stop("bwd_inner")
            self._start("bwd_allreduce")
            # This callback comes after the runtime's, which finishes the reductions.
            _torch.after_backward(lambda: self._stop("bwd_allreduce", "bwd"))

        if self.is_timed and scaled.requires_grad:
            scaled.register_hook(begin)

    def end_micro_step(self) -> None:
        if self.is_timed:
            micro = {f"{name}_microstep": ms for name, ms in self._micro_times.items()}
            self.latest_times = micro | self._times
            self._micro_times = dict.fromkeys(_TIMERS, 0.0)
            _print_times(micro)

    def end_step(self, engine: Any, samples_before: int) -> None:
        """Log a step that the engine has taken and counted."""
        self.throughput.count_step()
        if self.monitor.is_writing:
            self._write_events(engine, samples_before)
        if engine.global_rank == 0 and (self.steps_per_print or 0) > 0:
            self._print_progress(engine)
        if self._forwards:
            engine._zero_state.monitor.profile_into(None)
            if engine.global_rank == 0:
                with failing_softly("flops_profiler"):
                    print_profile(
                        engine, self._flops, self._forwards, self._times, **self._profiler or {}
                    )
            self._forwards = 0
            self._flops.clear()
        if self.is_timed:
            _print_times(self._times)
            self._times = dict.fromkeys(_TIMERS, 0.0)

    def _write_events(self, engine: Any, samples_before: int) -> None:
        scalars = {"lr": engine.get_lr()[0]}
        if engine.fp16_enabled():
            scalars["loss_scale"] = engine.optimizer.loss_scale
        if self.is_timed:
            scalars |= {f"elapsed_time_ms_{_TIMERS[name]}": ms for name, ms in self._times.items()}
        # A config without a batch size counts no samples.
        before, now = (samples_before, engine.global_samples)
        if not now:
            before, now = engine.global_steps - 1, engine.global_steps
        events = [(f"Train/Samples/{name}", float(value), now) for name, value in scalars.items()]
        if losses := self._losses:
            events.insert(0, ("Train/Samples/train_loss", float(sum(losses)), before))
        self._losses = []
        self.monitor.write_events(events)

    def _print_progress(self, engine: Any) -> None:
        if engine.global_steps % self.steps_per_print:
            return
        groups, timer = engine.optimizer.param_groups, self.throughput
        momentum = [group.get("betas", group.get("momentum", 0.0)) for group in groups]
        step, skipped = engine.global_steps, engine.skipped_steps
        log_dist(f"step={step}, skipped={skipped}, lr={engine.get_lr()}, mom={momentum}", [0])
        if timer.avg_samples_per_sec() > 0:
            device = get_accelerator()
            log_dist(
                f"epoch={timer.epoch_count}/micro_step={engine.micro_steps}/global_step={step}, "
                f"RunningAvgSamplesPerSec={timer.avg_samples_per_sec():.6g}, "
                f"CurrSamplesPerSec={(timer.batch_size or 0) / timer.step_elapsed_time:.6g}, "
                f"MemAllocated={device.memory_allocated() / 2**30:.2f}GB, "
                f"MaxMemAllocated={device.max_memory_allocated() / 2**30:.2f}GB",
                [0],
            )

    def _start(self, *names: str) -> None:
        """Start timers. Micro-batches that run by layer overlap, and count once."""
        if self.is_timed:
            self._started = dict.fromkeys(names, self._now()) | self._started

    def _stop(self, *names: str) -> None:
        for name in self._started.keys() & names:
            milliseconds = 1000 * (self._now() - self._started.pop(name))
            self._micro_times[name] += milliseconds
            self._times[name] += milliseconds

    def _now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        return time.perf_counter()


def _print_times(times: Mapping[str, float]) -> None:
    log_dist(" | ".join(["time (ms)", *(f"{name}: {ms:.2f}" for name, ms in times.items())]), [0])


class ThroughputTimer:
    """Measures the samples a second on the host's clock, from one optimizer step to the next."""

    start_step = 2  # the first steps compile, and are not timed

    def __init__(self, batch_size: int | None) -> None:
        self.batch_size = batch_size  # the samples in a step, on all ranks
        self.epoch_count = self.global_step_count = 0
        self.total_elapsed_time = self.step_elapsed_time = self._latest = 0.0

    def count_step(self) -> None:
        self.global_step_count += 1
        before, self._latest = self._latest, time.perf_counter()
        if self.global_step_count > self.start_step:
            self.step_elapsed_time = self._latest - before
            self.total_elapsed_time += self.step_elapsed_time

    def update_epoch_count(self) -> None:
        self.epoch_count += 1

    def avg_samples_per_sec(self) -> float:
        """As in DeepSpeed, this is minus infinity until a step was timed."""
        if not (self.total_elapsed_time and self.batch_size):
            return float("-inf")
        timed_steps = self.global_step_count - self.start_step
        return self.batch_size * timed_steps / self.total_elapsed_time
