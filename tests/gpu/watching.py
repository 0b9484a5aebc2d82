"""What a test can see of the device."""

import gc
import warnings
from collections import Counter
from unittest import mock

import torch

from tests import hostcuda
from tests.world import data
from zerograph.kernels import accumulate, adamw


def host_waits(work):
    """How often `work` makes the host wait for the device."""
    if hostcuda.library is not None:
        before = hostcuda.device.host_waits()
        work()
        return hostcuda.device.host_waits() - before
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


def launches(work):
    """How often `work` runs each operator on the host-memory device.

    The torch version of a Triton kernel counts as the one launch that tests/kernels shows it to be.
    """
    counts = Counter()

    def as_one(module, name):
        def run(*args, **kwargs):
            counts.update(hostcuda.device.take_launches(), **{name: 1})
            with mock.patch.object(module, name, function):
                function(*args, **kwargs)
            hostcuda.device.take_launches()

        function = getattr(module, name)
        return mock.patch.object(module, name, run)

    hostcuda.device.take_launches()
    with as_one(accumulate, "accumulate_in_torch"), as_one(adamw, "update_in_torch"):
        work()
    return counts + hostcuda.device.take_launches()


def allocated():
    """The bytes of all live tensors, without cuBLAS's workspaces."""
    gc.collect()
    if hostcuda.library is None:
        torch._C._cuda_clearCublasWorkspaces()
    return torch.cuda.memory_allocated()


def late_loss(model, *key):
    """With the host far ahead of a GPU, a missing stream wait shows in the numbers."""
    batch = data(*key)
    torch.cuda._sleep(20_000_000)
    return model(batch).float().square().mean()
