"""`deepspeed.accelerator`: one spelling for a script that runs with or without GPUs."""

import contextlib
import functools
import os
from typing import Any

import torch
from torch import Tensor

from zerograph import free_memory


class CpuAccelerator:
    """The host. Its memory figures are the process's resident bytes."""

    def device_name(self, device_index: int | None = None) -> str:
        return "cpu"

    def current_device_name(self) -> str:
        return "cpu"

    def current_device(self) -> int | str:
        """What `Tensor.to` takes for this rank's device."""
        return "cpu"

    def device(self, device_index: int | None = None) -> Any:
        return contextlib.nullcontext()

    def set_device(self, device_index: int) -> None:
        """There is only one."""

    def device_count(self) -> int:
        return int(os.environ.get("LOCAL_WORLD_SIZE", 1))

    def communication_backend_name(self) -> str:
        return "gloo"

    def is_available(self) -> bool:
        return True

    def is_bf16_supported(self) -> bool:
        return True

    def is_fp16_supported(self) -> bool:
        return True

    def on_accelerator(self, tensor: Tensor) -> bool:
        return tensor.device.type == self.device_name()

    def pin_memory(self, tensor: Tensor) -> Tensor:
        return tensor

    def manual_seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    manual_seed_all = manual_seed

    def synchronize(self, device_index: int | None = None) -> None:
        """Nothing runs behind the caller's back."""

    def empty_cache(self) -> None:
        """torch caches no host memory."""

    def reset_peak_memory_stats(self, device_index: int | None = None) -> None:
        """The peak is the operating system's, and stays."""

    def memory_allocated(self, device_index: int | None = None) -> int:
        return free_memory.in_use(torch.device("cpu"))

    def max_memory_allocated(self, device_index: int | None = None) -> int:
        return free_memory.peak(torch.device("cpu"))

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
