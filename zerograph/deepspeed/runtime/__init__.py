"""`deepspeed.runtime`."""

from zerograph.deepspeed.runtime import (
    base_optimizer,
    dataloader,
    engine,
    lr_schedules,
    utils,
    zero,
)

__all__ = ["base_optimizer", "dataloader", "engine", "lr_schedules", "utils", "zero"]
