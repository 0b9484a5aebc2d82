"""`deepspeed.accelerator`: one spelling for a script that runs with or without GPUs."""

import contextlib
import functools
import os
import resource
from typing import Any

import torch
from torch import Tensor


class CpuAccelerator:
    """The host. Its memory figures are the process's resident bytes."""

    def device_name(self, device_index: int | None = None) -> str:
        return "cpu"

    # `Tensor.to` takes the current device, so on the host that is no number.
    current_device = current_device_name = device_name

    def device(self, device_index: int | None = None) -> Any:
        return contextlib.nullcontext()

    def synchronize(self, device_index: int | None = None) -> None:
        """Do nothing: the host is one device with no queue and no cache, and its peak stays."""

    set_device = empty_cache = reset_peak_memory_stats = synchronize

    def device_count(self) -> int:
        return int(os.environ.get("LOCAL_WORLD_SIZE", 1))

    def communication_backend_name(self) -> str:
        return "gloo"

    def is_available(self) -> bool:
        return True

    is_bf16_supported = is_fp16_supported = is_available

    def on_accelerator(self, tensor: Tensor) -> bool:
        return tensor.is_cpu

    def pin_memory(self, tensor: Tensor) -> Tensor:
        return tensor

    manual_seed = manual_seed_all = staticmethod(torch.manual_seed)

    def memory_allocated(self, device_index: int | None = None) -> int:
        import psutil

        return int(psutil.Process().memory_info().rss)

    def max_memory_allocated(self, device_index: int | None = None) -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    memory_reserved, max_memory_reserved = memory_allocated, max_memory_allocated

    def total_memory(self, device_index: int | None = None) -> int:
        import psutil

        return int(psutil.virtual_memory().total)


class CudaAccelerator:
    """A GPU. What is not defined here is `torch.cuda`'s, under the same name."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.cuda, name)

    def device_name(self, device_index: int | None = None) -> str:
        return "cuda" if device_index is None else f"cuda:{device_index}"

    def current_device_name(self) -> str:
        return self.device_name(torch.cuda.current_device())

    def communication_backend_name(self) -> str:
        return "nccl"

    def is_fp16_supported(self) -> bool:
        return True

    def on_accelerator(self, tensor: Tensor) -> bool:
        return tensor.is_cuda

    def pin_memory(self, tensor: Tensor) -> Tensor:
        return tensor.pin_memory()

    def total_memory(self, device_index: int | None = None) -> int:
        return int(torch.cuda.get_device_properties(device_index).total_memory)


@functools.cache
def get_accelerator() -> CpuAccelerator | CudaAccelerator:
    return CudaAccelerator() if torch.cuda.is_available() else CpuAccelerator()
