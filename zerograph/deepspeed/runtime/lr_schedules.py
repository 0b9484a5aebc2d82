"""`deepspeed.runtime.lr_schedules`."""

from zerograph.lr_schedulers import WarmupCosineLR, WarmupDecayLR, WarmupLR

__all__ = ["WarmupCosineLR", "WarmupDecayLR", "WarmupLR"]
