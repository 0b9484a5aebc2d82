"""The private settings of the caching allocators. A build without CUDA lacks some of them."""

import torch


def allocator_backend() -> str:
    """The GPU's allocator: `native` for torch's own caching one."""
    return str(getattr(torch._C, "_cuda_getAllocatorBackend", lambda: "native")())


def allocator_settings() -> str:
    """The latest settings that the allocator was given. torch 2.11 does not tell them."""
    return str(getattr(torch._C, "_accelerator_getAllocatorSettings", str)())


def set_allocator_settings(settings: str) -> None:
    """Configure the allocator as `PYTORCH_ALLOC_CONF` does, for the segments that it makes next."""
    torch._C._accelerator_setAllocatorSettings(settings)


def free_cached_pinned_memory() -> None:
    """Give the idle pinned blocks back to the system. This waits for the GPU."""
    getattr(torch._C, "_host_emptyCache", lambda: None)()
