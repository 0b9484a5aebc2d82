"""A logger for scripts, under the names that DeepSpeed gives it."""

import logging
import sys
from collections.abc import Collection

from zerograph.deepspeed.comm import get_rank

logger = logging.getLogger("zerograph.deepspeed")
logger.addHandler(logging.StreamHandler(sys.stdout))
logger.setLevel(logging.INFO)
logger.propagate = False


def log_dist(message: str, ranks: Collection[int] | None = None, level: int = logging.INFO) -> None:
    """Log on the listed ranks. -1 stands for all."""
    if {get_rank(), -1} & {*(ranks or ())}:
        logger.log(level, "[Rank %d] %s", get_rank(), message)
