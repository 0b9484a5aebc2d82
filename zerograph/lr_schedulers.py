"""DeepSpeed's three warm-up schedulers, as torch schedulers."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from zerograph.errors import ConfigError, bad_value


class _Warmup(LRScheduler):
    """Moves each group's rate between a low and a high one.

    Update number n, from 1, runs with `last_batch_iteration` n - 2.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        lows: list[float],
        highs: list[float],
        warmup_num_steps: int,
        warmup_type: str,
        last_batch_iteration: int,
    ) -> None:
        if warmup_type not in ("log", "linear"):
            raise ConfigError(bad_value("warmup_type", warmup_type, "'log' or 'linear'"))
        if warmup_num_steps < 0:
            raise ConfigError(bad_value("warmup_num_steps", warmup_num_steps, "0 or more"))
        self.min_lrs, self.max_lrs = lows, highs
        self.warmup_num_steps = max(2, warmup_num_steps)
        self.warmup_type = warmup_type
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

    def get_lr(self) -> list[Any]:
        t, length = self.last_batch_iteration, self.warmup_num_steps
        if t >= length:
            return self._afterwards(t)
        t = max(t, 0)
        return self._between(
            t / length if self.warmup_type == "linear" else math.log(t + 1, length)
        )

    def get_last_lr(self) -> list[Any]:
        return self.get_lr()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes DeepSpeed's as well, which has only `last_batch_iteration`."""
        state = dict(state_dict)
        iteration = state.pop("last_batch_iteration", None)
        super().load_state_dict(state)
        self.step(self.last_batch_iteration if iteration is None else iteration)

    def _between(self, share: float) -> list[float]:
        pairs = zip(self.min_lrs, self.max_lrs, strict=True)
        return [low + (high - low) * share for low, high in pairs]

    def _afterwards(self, t: int) -> list[float]:
        return list(self.max_lrs)


class WarmupLR(_Warmup):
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
        lows = _for_each_group(optimizer, "warmup_min_lr", warmup_min_lr)
        highs = _for_each_group(optimizer, "warmup_max_lr", warmup_max_lr)
        super().__init__(
            optimizer, lows, highs, warmup_num_steps, warmup_type, last_batch_iteration
        )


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


class WarmupCosineLR(_Warmup):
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
        super().__init__(
            optimizer, lows, highs, warmup_num_steps, warmup_type, last_batch_iteration
        )

    def _afterwards(self, t: int) -> list[float]:
        length, floor = max(1, self.total_num_steps - self.warmup_num_steps), self.cos_min_ratio
        progress = min(1, (t - self.warmup_num_steps + 1) / length)
        share = floor + (1 - floor) * (1 + math.cos(math.pi * progress)) / 2
        return [high * share for high in self.max_lrs]


def _for_each_group(
    optimizer: Optimizer, name: str, rates: float | Sequence[float] | None
) -> list[float]:
    groups = optimizer.param_groups
    if rates is None:
        return [float(group["lr"]) for group in groups]
    if not isinstance(rates, Sequence):
        return [rates] * len(groups)
    if len(rates) != len(groups):
        raise ConfigError(
            bad_value(name, rates, f"one rate, or one for each of {len(groups)} groups")
        )
    return list(rates)
