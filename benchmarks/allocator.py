"""The bytes of a device's live tensors. On a CPU, that is what a GPU would have to hold."""

import ctypes
import functools
import os
import subprocess
import tempfile
from pathlib import Path

import torch


def live_bytes(device: torch.device) -> int:
    """On a CPU, only tensors made after the first call count."""
    return torch.cuda.memory_allocated() if device.type == "cuda" else _counter().live_bytes()


def peak_bytes(device: torch.device) -> int:
    return torch.cuda.max_memory_allocated() if device.type == "cuda" else _counter().peak_bytes()


def reset_peak(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        _counter().reset_peak()


@functools.cache
def _counter() -> ctypes.CDLL:
    """Build allocator.cpp and install it. The profiler would miss what gloo's threads free."""
    root, source = Path(torch.__file__).parent, Path(__file__).with_suffix(".cpp")
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "allocator.so")
        compiler = [os.environ.get("CXX", "g++"), "-std=c++20", "-O2", "-shared", "-fPIC"]
        paths = [f"-I{root / 'include'}", f"-L{root / 'lib'}", "-lc10"]
        subprocess.run([*compiler, source, "-o", built, *paths], check=True)
        library = ctypes.CDLL(str(built))
    library.live_bytes.restype = library.peak_bytes.restype = ctypes.c_int64
    library.install()
    return library
