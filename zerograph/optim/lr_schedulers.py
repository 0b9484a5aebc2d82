"""DeepSpeed's five schedulers, as torch schedulers."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from zerograph.errors import ConfigError, bad_value


class _Scheduler(LRScheduler):
    """Computes the rates from `last_batch_iteration`, which is n - 2 in update number n, from 1."""

    def __init__(self, optimizer: Optimizer, last_batch_iteration: int) -> None:
        super().__init__(optimizer)
        self.step(last_batch_iteration)

    @property
    def last_batch_iteration(self) -> int:
        return int(self.last_epoch) - 1

    @last_batch_iteration.setter
    def last_batch_iteration(self, iteration: int) -> None:
        self.last_epoch = iteration + 1

    def step(self, last_batch_iteration: int | None = None) -> None:  # type: ignore[override]
        """Go on to the next update's rates, or to those of the given iteration."""
        given = last_batch_iteration
        self.last_batch_iteration = self.last_batch_iteration + 1 if given is None else given
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=False):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate)
            else:
                group["lr"] = rate

    def get_last_lr(self) -> list[Any]:
        return self.get_lr()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state dict, or DeepSpeed's, which has only `last_batch_iteration`."""
        state = dict(state_dict)
        iteration = state.pop("last_batch_iteration", None)
        super().load_state_dict(state)
        self.step(self.last_batch_iteration if iteration is None else iteration)


class WarmupLR(_Scheduler):
    """Warms up, and stays at the highest rate, which by default is the optimizer's."""

    def __init__(
        self,
        optimizer: Optimizer,
        warmup_min_lr: float | Sequence[float] = 0.0,
        warmup_max_lr: float | Sequence[float] | None = None,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self.min_lrs = _for_each_group(optimizer, "warmup_min_lr", warmup_min_lr)
        self.max_lrs = _for_each_group(optimizer, "warmup_max_lr", warmup_max_lr)
        if warmup_type not in ("log", "linear"):
            raise ConfigError(bad_value("warmup_type", warmup_type, "'log' or 'linear'"))
        self.warmup_num_steps = max(2, _at_least(0, "warmup_num_steps", warmup_num_steps))
        self.warmup_type = warmup_type
        super().__init__(optimizer, last_batch_iteration)

    def get_lr(self) -> list[Any]:
        t, length = self.last_batch_iteration, self.warmup_num_steps
        if t >= length:
            return self._afterwards(t)
        t = max(t, 0)
        is_linear = self.warmup_type == "linear"
        return self._between(t / length if is_linear else math.log(t + 1, length))

    def _between(self, share: float) -> list[float]:
        pairs = zip(self.min_lrs, self.max_lrs, strict=True)
        return [low + (high - low) * share for low, high in pairs]

    def _afterwards(self, t: int) -> list[float]:
        return list(self.max_lrs)


class WarmupDecayLR(WarmupLR):
    """Warms up, and falls in a straight line to the lowest rate."""

    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_lr: float | Sequence[float] = 0.0,
        warmup_max_lr: float | Sequence[float] = 0.001,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self.total_num_steps = total_num_steps
        rest = warmup_num_steps, warmup_type, last_batch_iteration
        super().__init__(optimizer, warmup_min_lr, warmup_max_lr, *rest)

    def _afterwards(self, t: int) -> list[float]:
        length = max(1, self.total_num_steps - self.warmup_num_steps)
        return self._between(max(0, (self.total_num_steps - t) / length))


class WarmupCosineLR(WarmupLR):
    """Warms up to the optimizer's rate, and falls along a cosine to a share of it."""

    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_ratio: float = 0.0,
        warmup_num_steps: int = 1000,
        cos_min_ratio: float = 0.0001,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self.total_num_steps, self.cos_min_ratio = total_num_steps, cos_min_ratio
        highs = _for_each_group(optimizer, "lr", None)
        lows = [warmup_min_ratio * high for high in highs]
        rest = warmup_num_steps, warmup_type, last_batch_iteration
        super().__init__(optimizer, lows, highs, *rest)

    def _afterwards(self, t: int) -> list[float]:
        length, floor = max(1, self.total_num_steps - self.warmup_num_steps), self.cos_min_ratio
        progress = min(1, (t - self.warmup_num_steps + 1) / length)
        share = floor + (1 - floor) * (1 + math.cos(math.pi * progress)) / 2
        return [high * share for high in self.max_lrs]


class LRRangeTest(_Scheduler):
    """Raises the rate by `step_rate` times the first one, in each `step_size` updates."""

    def __init__(
        self,
        optimizer: Optimizer,
        lr_range_test_min_lr: float | Sequence[float] = 1e-3,
        lr_range_test_step_size: int = 2000,
        lr_range_test_step_rate: float = 1.0,
        lr_range_test_staircase: bool = False,
        last_batch_iteration: int = -1,
    ) -> None:
        self.min_lr = _for_each_group(optimizer, "lr_range_test_min_lr", lr_range_test_min_lr)
        self.step_size = _at_least(1, "lr_range_test_step_size", lr_range_test_step_size)
        self.step_rate, self.staircase = lr_range_test_step_rate, lr_range_test_staircase
        super().__init__(optimizer, last_batch_iteration)

    def get_lr(self) -> list[Any]:
        intervals = self.last_epoch / self.step_size
        growth = self.step_rate * (math.floor(intervals) if self.staircase else intervals)
        return [rate * (1 + growth) for rate in self.min_lr]


class OneCycle(_Scheduler):
    """Goes up to the highest rate and down again, and then decays. Adam's beta1 does the opposite.

    As in DeepSpeed, `cycle_momentum` also sets beta2 to 0.99.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        cycle_min_lr: float | Sequence[float],
        cycle_max_lr: float | Sequence[float],
        decay_lr_rate: float = 0.0,
        cycle_first_step_size: int = 2000,
        cycle_second_step_size: int | None = None,
        cycle_first_stair_count: int = 0,
        cycle_second_stair_count: int | None = None,
        decay_step_size: int = 0,
        cycle_momentum: bool = True,
        cycle_min_mom: float | Sequence[float] = 0.8,
        cycle_max_mom: float | Sequence[float] = 0.9,
        decay_mom_rate: float = 0.0,
        last_batch_iteration: int = -1,
    ) -> None:
        self.min_lrs = _for_each_group(optimizer, "cycle_min_lr", cycle_min_lr)
        self.max_lrs = _for_each_group(optimizer, "cycle_max_lr", cycle_max_lr)
        self.min_moms = _for_each_group(optimizer, "cycle_min_mom", cycle_min_mom)
        self.max_moms = _for_each_group(optimizer, "cycle_max_mom", cycle_max_mom)
        self.first_step_size = up = _at_least(1, "cycle_first_step_size", cycle_first_step_size)
        down = up if cycle_second_step_size is None else cycle_second_step_size
        self.total_size = up + _at_least(0, "cycle_second_step_size", down)
        first, second = cycle_first_stair_count, cycle_second_stair_count
        self.stair_counts = first, first if second is None else second
        self.decay_step_size = decay_step_size
        self.decay_lr_rate, self.decay_mom_rate = decay_lr_rate, decay_mom_rate
        self.cycle_momentum = cycle_momentum and "betas" in optimizer.defaults
        super().__init__(optimizer, last_batch_iteration)

    def step(self, batch_iteration: int | None = None) -> None:  # type: ignore[override]
        super().step(batch_iteration)
        for group, betas in zip(self.optimizer.param_groups, self.get_mom() or (), strict=False):
            group["betas"] = betas

    def get_lr(self) -> list[Any]:
        height, slowing = self._height(), 1 + self.decay_lr_rate * self._decay_intervals()
        pairs = zip(self.min_lrs, self.max_lrs, strict=True)
        return [(low + (high - low) * height) / slowing for low, high in pairs]

    def get_mom(self) -> list[tuple[float, float]] | None:
        """Return each group's betas."""
        if not self.cycle_momentum:
            return None
        # DeepSpeed takes the first update with the lowest momentum.
        height = self._height() if self.last_epoch else 1
        growth = 1 + self.decay_mom_rate * self._decay_intervals()
        pairs = zip(self.min_moms, self.max_moms, strict=True)
        return [((high - (high - low) * height) * growth, 0.99) for low, high in pairs]

    def _height(self) -> float:
        """Return how far the rate is from its lowest, 0, to its highest, 1."""
        updates, up = self.last_epoch, self.first_step_size
        if updates >= self.total_size:
            return 0
        falls = updates > up
        distance = self.total_size - updates if falls else updates
        length = self.total_size - up if falls else up
        stairs = self.stair_counts[falls]
        return distance * stairs // length / stairs if stairs > 0 else distance / length

    def _decay_intervals(self) -> float:
        past = max(0, self.last_epoch - self.total_size)
        return past / self.decay_step_size if self.decay_step_size else 0


VALID_LR_SCHEDULES = ["LRRangeTest", "OneCycle", "WarmupCosineLR", "WarmupDecayLR", "WarmupLR"]


def _at_least(least: int, name: str, count: int) -> int:
    if count < least:
        raise ConfigError(bad_value(name, count, f"{least} or more"))
    return count


def _for_each_group(
    optimizer: Optimizer, name: str, rates: float | Sequence[float] | None
) -> list[float]:
    groups = optimizer.param_groups
    if rates is None:
        return [float(group["lr"]) for group in groups]
    if not isinstance(rates, Sequence):
        return [rates] * len(groups)
    if len(rates) != len(groups):
        expected = f"one rate, or one for each of {len(groups)} groups"
        raise ConfigError(bad_value(name, rates, expected))
    return list(rates)
