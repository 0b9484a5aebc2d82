"""`deepspeed.runtime.utils`."""

import logging

from zerograph.deepspeed.accelerator import get_accelerator
from zerograph.deepspeed.comm import get_rank


def see_memory_usage(message: str, force: bool = False) -> None:
    """With `force`, log the first rank's memory, and start a new peak."""
    if not force or get_rank():
        return
    device = get_accelerator()
    figures = device.memory_allocated(), device.max_memory_allocated(), device.memory_reserved()
    logging.getLogger("zerograph.deepspeed").info(
        "%s: %.2f GiB allocated, %.2f GiB at the peak, %.2f GiB reserved",
        message,
        *(nbytes / 2**30 for nbytes in figures),
    )
    device.reset_peak_memory_stats()
