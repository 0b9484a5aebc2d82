"""The host's threads: how those of our gloo groups are scheduled, and how many offload gets."""

import contextlib
import os
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def as_batch() -> Iterator[None]:
    """Threads that the caller starts in here are batch threads, where the system has those.

    gloo's socket thread spins while another thread holds a connection's lock. Woken by a message,
    it often takes the core from the very thread that holds it, and then spins for its whole time
    slice. A batch thread gets its usual share of the cores, but preempts nobody as it wakes.
    """
    changed = False
    with contextlib.suppress(AttributeError, OSError):
        # On Linux, 0 is the calling thread alone. A policy that the user chose stays.
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            changed = True
    try:
        yield
    finally:
        if changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def use_share_of_cores() -> None:
    """Give torch's CPU kernels this rank's share of the node's cores.

    torchrun sets OMP_NUM_THREADS to 1 for several ranks, which would leave an offloaded optimizer
    step and its staging copies one thread. Any other number is the user's choice, and stays.
    """
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    if os.environ.get("OMP_NUM_THREADS") != "1" or not ranks.isdecimal() or int(ranks) < 2:
        return
    if torch.get_num_threads() == 1:
        torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // int(ranks)))
