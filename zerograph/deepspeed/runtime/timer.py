"""The engine's `tput_timer`."""

import time


class ThroughputTimer:
    """Measures the samples a second on the host's clock, from one optimizer step to the next.

    Attributes:
        batch_size: The samples in a step, on all ranks.
        start_step: The first steps, which compile and are not timed.
    """

    start_step = 2

    def __init__(self, batch_size: int | None) -> None:
        self.batch_size = batch_size
        self.epoch_count = self.global_step_count = 0
        self.total_elapsed_time = self._started = 0.0

    def count_step(self) -> None:
        self.global_step_count += 1
        if self.global_step_count <= self.start_step:
            self._started = time.perf_counter()
        else:
            self.total_elapsed_time = time.perf_counter() - self._started

    def update_epoch_count(self) -> None:
        self.epoch_count += 1

    def avg_samples_per_sec(self) -> float:
        """As in DeepSpeed, this is minus infinity until a step was timed."""
        if not (self.total_elapsed_time and self.batch_size):
            return float("-inf")
        timed_steps = self.global_step_count - self.start_step
        return self.batch_size * timed_steps / self.total_elapsed_time
