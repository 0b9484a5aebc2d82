"""A `cuda:0` in host memory, for the CPU build of torch. It is no GPU; docs/gpu.md has its limits.

Call `install` before torch is imported, as tests/gpu/spawned.py does.
"""

import ctypes
import importlib
import sys

from tests.hostcuda import build

library = None


def install():
    """Give this process the device, an "nccl" backend, and Inductor's CUDA code generation."""
    global library
    assert "torch" not in sys.modules, "torch looks for CUDA once, as it is imported"
    library = ctypes.CDLL(str(build.library_path()))

    # Inductor keeps references to the functions of `torch.cuda`, so it is imported after them.
    for part in ("device", "operators", "nccl", "inductor"):
        importlib.import_module(f"{__name__}.{part}").install()
    # Triton has no driver here, so the torch versions of our kernels run.
    importlib.import_module("zerograph.kernels.dispatch")._can_build = lambda: False
