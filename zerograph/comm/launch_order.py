"""Keeps the collectives of different NCCL communicators in one order on all GPUs.

NCCL's kernels wait for their peers while they occupy the GPU. So two communicators deadlock if one
GPU starts the first's kernel, and another GPU the second's. Negotiation gives the hosts one order.
NCCL 2.26 and later pass it on to the GPU if a variable asks for that, and then let the kernels
overlap. Elsewhere `LaunchOrder` does, by starting each collective when the one before has ended.
"""

import functools
import os
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from zerograph.coordination.process_groups import backend_of

VARIABLE = "NCCL_LAUNCH_ORDER_IMPLICIT"
_FIRST_NCCL = 2, 26


def ask_for_order() -> None:
    """Ask NCCL to keep the launch order, unless it may have read its variables already."""
    if dist.is_nccl_available() and not dist.is_initialized():
        os.environ.setdefault(VARIABLE, "1")


def keeps_order(group: dist.ProcessGroup, device: torch.device) -> bool:
    """Whether this is NCCL, and it launches the kernels of all communicators in their order."""
    if backend_of(group, device.type) != "nccl" or os.environ.get(VARIABLE) != "1":
        return False
    return bool(torch.cuda.nccl.version() >= _FIRST_NCCL)  # type: ignore[attr-defined]


class LaunchOrder:
    """The order of all models' collectives on one device, where NCCL keeps none."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._groups: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()
        # This stream runs nothing, and waits for each collective. One communicator needs none.
        self._stream: torch.cuda.Stream | None = None

    def add(self, group: dist.ProcessGroup) -> None:
        """Note a group whose collectives will be launched here."""
        is_nccl = backend_of(group, self._device.type) == "nccl"
        if is_nccl and group.size() > 1 and not keeps_order(group, self._device):
            self._groups.add(group)
        if self._stream is None and len(self._groups) > 1:
            # The first group's collectives so far are not in the chain.
            torch.cuda.synchronize(self._device)
            self._stream = torch.cuda.Stream(self._device)

    def launch(self, start: Callable[[], list[Any]]) -> list[Any]:
        """Start collectives of one group behind all earlier ones, and return their works.

        Only streams wait for that, and never the host.
        """
        if self._stream is None:
            return start()
        torch.cuda.current_stream(self._device).wait_stream(self._stream)
        works = start()
        with torch.cuda.stream(self._stream):
            for work in works:
                work.wait()
        return works


launch_order_of = functools.cache(LaunchOrder)  # one for each device


# Scripts, and accelerate, start their process group long before `compile`.
ask_for_order()
