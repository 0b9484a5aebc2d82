"""How much of the device's and the host's memory a rank can use."""

import os
from pathlib import Path

import torch

from zerograph import _torch
from zerograph.offload.copy_engine import SLAB_FILL

# The share of the free memory that tensors may take. The rest is for NCCL's buffers and for
# fragments, which with changing lengths take up to a fifth of a card unless segments can expand.
SHARE_OF_FREE = 0.9
_SHARE_WITH_FIXED_SEGMENTS = 0.8
# Pinned memory cannot be swapped out, and data loaders and the page cache need some of the host.
_SHARE_PINNED = 0.8

_EXPANDABLE = "expandable_segments:True"
# In the order in which torch reads them.
_VARIABLES = "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF"
# A container's folder, limit and usage, under cgroup v2 and v1.
_CGROUPS = (
    (Path("/sys/fs/cgroup"), "memory.max", "memory.current"),
    (Path("/sys/fs/cgroup/memory"), "memory.limit_in_bytes", "memory.usage_in_bytes"),
)


def request_expandable_segments(device: torch.device) -> bool:
    """Switch them on, unless the user has set the allocator up, and return whether they are on."""
    if device.type != "cuda" or _torch.allocator_backend() != "native":
        return False
    # Setting one option would reset the user's others, such as `max_split_size_mb`.
    chosen = next(filter(None, [_torch.allocator_settings(), *map(os.getenv, _VARIABLES)]), None)
    if chosen is None and torch.version.hip is None:
        _torch.set_allocator_settings(chosen := _EXPANDABLE)
    return _EXPANDABLE in (chosen or "").replace(" ", "")


def auto_limit(device: torch.device, held_bytes: int, node_size: int) -> int:
    """Return the bytes that `memory_limit="auto"` stands for, and request expandable segments.

    Args:
        device: The rank's.
        held_bytes: What this process's tensors hold on it now, which counts as free.
        node_size: The ranks on this node. On CPUs they divide its memory.
    """
    if device.type != "cuda":
        return int(SHARE_OF_FREE * (free_bytes(device) // node_size + held_bytes))
    share = SHARE_OF_FREE if request_expandable_segments(device) else _SHARE_WITH_FIXED_SEGMENTS
    return int(share * (free_bytes(device) + cached_bytes(device) + held_bytes))


def host_room_for_activations(node_size: int, promised_bytes: int = 0) -> int:
    """Return the bytes of activations that this rank may offload. Ask before it offloads any.

    Args:
        node_size: The ranks on this node, which divide its memory.
        promised_bytes: What this rank will yet put on the host, such as its optimizer's state.
    """
    own = free_bytes(torch.device("cpu")) // node_size - promised_bytes
    return max(0, int(_SHARE_PINNED * SLAB_FILL * own))


def free_bytes(device: torch.device) -> int:
    """Return what all processes on the device could still allocate together."""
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


def cached_bytes(device: torch.device) -> int:
    """Return what this process's allocator has reserved and does not use."""
    if device.type == "cuda":
        return torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return 0
