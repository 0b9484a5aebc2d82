"""Finds or starts the process group, and picks the rank's device."""

import contextlib
import functools
import os
import sys
import time
import weakref
from collections.abc import Iterator
from datetime import timedelta
from typing import cast

import torch
import torch.distributed as dist

from zerograph import _torch
from zerograph.errors import ConfigError

_TORCHRUN_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
# How long an exiting rank lets its GPU finish the collectives that other ranks may need.
_DRAIN_SECONDS = 10


def backend_of(group: dist.ProcessGroup | None, device_type: str) -> str | None:
    """The backend that serves a type of device in the group, if any does.

    torch's "nccl2", "nccl-lazy" and "nccl-legacy" are all "nccl".
    """
    pairs = (pair.partition(":") for pair in dist.get_backend_config(group).split(","))
    name = next((backend for kind, _, backend in pairs if kind == device_type), None)
    return "nccl" if name and name.startswith("nccl") else name


def pick_device(group: dist.ProcessGroup | None, current: torch.device) -> torch.device:
    """This rank's GPU under NCCL. Under gloo, the device that the model is on."""
    if dist.is_initialized():
        if dist.get_rank(group) < 0:
            raise ConfigError(
                f"'process_group' does not include rank {dist.get_rank()}. "
                "Call zerograph.compile on its members only."
            )
        if backend_of(group, "cuda") != "nccl":
            return current
        if (bound := (group or dist.group.WORLD).bound_device_id) is not None:  # type: ignore[union-attr]
            return bound
    if not torch.cuda.is_available():
        return current
    if current.type == "cuda" and current.index > 0:
        return current
    # Asking for the current device would initialize CUDA, as `set_device` does.
    chosen = torch.cuda.current_device() if torch.cuda.is_initialized() else None
    if not chosen:
        if "LOCAL_RANK" in os.environ:
            chosen = int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()
        elif chosen is None:
            # Launchers number the ranks node by node.
            rank = dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))
            chosen = rank % torch.cuda.device_count()
    return torch.device("cuda", chosen)


def join_group(
    group: dist.ProcessGroup | None,
    device: torch.device,
    timeout: float,
    backend: str | None = None,
) -> dist.ProcessGroup:
    """The given group, else the default one, else one from torchrun, else one of one rank."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        backend = backend or ("nccl" if device.type == "cuda" else "gloo")
        missing = [name for name in _TORCHRUN_VARIABLES if name not in os.environ]
        # Without `device_id`, that NCCL takes the GPU with the rank's number, not the current one.
        binds = "nccl" in backend and device.type == "cuda" and _torch.nccl_binds_at_start()
        bound = device if binds else None
        start = functools.partial(dist.init_process_group, backend, device_id=bound)
        if not missing:
            start(timeout=timedelta(seconds=timeout))
        elif os.environ.get("WORLD_SIZE", "1") == "1":
            start(store=dist.HashStore(), rank=0, world_size=1)
        else:
            raise ConfigError(
                f"WORLD_SIZE is set, but {missing[0]} is not. Start the script with torchrun."
            )
        # Finalizers run newest first at exit, so the models' run before the group is ended.
        weakref.finalize(dist, _leave, device)
    return group or cast(dist.ProcessGroup, dist.group.WORLD)


def node_size_in(group: dist.ProcessGroup) -> int | None:
    """How many of the group's ranks in a row share a node, if torchrun's variables tell."""
    known = os.environ.get("LOCAL_WORLD_SIZE", "")
    return int(known) if known.isdecimal() and group.size() == dist.get_world_size() else None


def _leave(device: torch.device) -> None:
    """End the process group that zerograph started, as the process exits.

    Destroying an NCCL group waits for the node's other ranks. If this rank exits alone, the
    launcher would then see no exit, and the job would stand until the timeout.
    """
    if not dist.is_initialized():
        return
    if backend_of(None, "cuda") != "nccl":
        dist.destroy_process_group()
        return
    if getattr(sys, "last_value", None) is None:
        done = torch.cuda.current_stream(device).record_event()
        deadline = time.monotonic() + _DRAIN_SECONDS
        while not done.query() and time.monotonic() < deadline:
            time.sleep(0.01)
    _torch.abort_process_groups()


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
