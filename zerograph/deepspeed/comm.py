"""`deepspeed.comm`. The collectives are `torch.distributed`'s own."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from zerograph.config import Config
from zerograph.coordination.process_groups import join_group, pick_device
from zerograph.deepspeed import accelerate_support, aliases
from zerograph.errors import UnsupportedError


def __getattr__(name: str) -> Any:
    if name.startswith("_") or not hasattr(dist, name):
        aliases.raise_missing(__name__, name)
    return getattr(dist, name)


def is_initialized() -> bool:
    """Whether the default process group has started."""
    accelerate_support.adapt()
    return dist.is_initialized()


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int | None = None,
    verbose: bool = True,
    timeout: timedelta | None = None,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    config: Any = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Start the default process group from torchrun's variables, unless there is one."""
    if dist.is_initialized() or dist_init_required is False:
        return
    cpu = torch.device("cpu")
    device = cpu if dist_backend == "gloo" else pick_device(None, cpu)
    seconds = timeout.total_seconds() if timeout else Config.timeout
    if init_method not in (None, "env://"):
        backend = dist_backend or ("nccl" if device.type == "cuda" else "gloo")
        dist.init_process_group(backend, init_method, timedelta(seconds=seconds), world_size, rank)
    join_group(None, device, seconds, dist_backend)


def get_rank(group: dist.ProcessGroup | None = None) -> int:
    """Before the process group has started, this is the rank that it will have."""
    return dist.get_rank(group) if dist.is_initialized() else int(os.environ.get("RANK", 0))


def get_world_size(group: dist.ProcessGroup | None = None) -> int:
    """Before the process group has started, this is the size that it will have."""
    if dist.is_initialized():
        return dist.get_world_size(group)
    return int(os.environ.get("WORLD_SIZE", 1))


def get_local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def get_world_group() -> dist.ProcessGroup | None:
    return dist.group.WORLD


def data_parallel_group(mpu: Any, given: dist.ProcessGroup | None) -> dist.ProcessGroup | None:
    """Return the given group, or else that of a model-parallel unit that splits nothing."""
    if mpu is None:
        return given
    kinds = "model", "tensor_model", "pipeline_model", "sequence"
    sizes = (getattr(mpu, f"get_{kind}_parallel_world_size", lambda: 1)() for kind in kinds)
    if any(size > 1 for size in sizes):
        raise UnsupportedError(
            "'mpu' splits the model into plain tensors, whose parts zerograph cannot tell apart. "
            "Split it with parallelize_module, and pass 'process_group' in place of 'mpu'."
        )
    return given or mpu.get_data_parallel_group()
