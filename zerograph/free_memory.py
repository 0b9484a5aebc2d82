"""Measures the memory that `memory_budget="auto"` may spend."""

import resource
import socket
from pathlib import Path

import torch

from zerograph.coordination.coordinator import Coordinator

# A container's folder, limit and usage, under cgroup v2 and v1.
_CGROUPS = (
    (Path("/sys/fs/cgroup"), "memory.max", "memory.current"),
    (Path("/sys/fs/cgroup/memory"), "memory.limit_in_bytes", "memory.usage_in_bytes"),
)


class FreeMemory:
    """Made before the first step, and asked after it."""

    def __init__(self, device: torch.device, coordinator: Coordinator) -> None:
        self._device, self._coordinator = device, coordinator
        self._before = in_use(device)

    def agree(self, promised: int) -> int:
        """The bytes that every rank can spare. All ranks call this together.

        Args:
            promised: What other models of this process may yet allocate.
        """
        device = self._device
        # The first step ran without the optimizer's state, so its rise comes on top of that.
        rise = max(0, peak(device) - self._before)
        place = socket.gethostname(), _identity(device)
        report = place, free_bytes(device), cached(device) - rise - promised
        reports = self._coordinator.all_gather_object(report)
        places = [place for place, _, _ in reports]
        sharers = {place: places.count(place) for place in set(places)}
        return int(min(free // sharers[place] + own for place, free, own in reports))


def free_bytes(device: torch.device) -> int:
    """What all processes on the device could still allocate together."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    import psutil

    free = [psutil.virtual_memory().available]
    for folder, *files in _CGROUPS:
        try:
            limit, used = (int((folder / file).read_text()) for file in files)
            counters = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
        except (OSError, ValueError):
            continue
        # The usage includes cached files, which the kernel gives up when asked.
        free.append(limit - used + int(counters.get("inactive_file", 0)))
    return int(min(free))


def _identity(device: torch.device) -> str:
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else "cpu"


def in_use(device: torch.device) -> int:
    """What this process has allocated on the device."""
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    import psutil

    return int(psutil.Process().memory_info().rss)


def peak(device: torch.device) -> int:
    """The most that it has had."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def cached(device: torch.device) -> int:
    """What this process's allocator holds and does not use."""
    if device.type == "cuda":
        return torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return 0
