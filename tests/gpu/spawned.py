"""Starts a `cuda` rank: on the first GPU, or without one in host memory.

`python -m tests.gpu.spawned SCRIPT ...` does so for a script under torchrun. This module must not
import torch, which `hostcuda` has to precede.
"""

import os
import runpy
import sys

from tests import hostcuda

# NCCL refuses two ranks with the same host and card. So each rank claims a host of its own, and
# they talk through sockets on the loopback interface.
ON_ONE_CARD = {
    "LOCAL_RANK": "0",
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_SOCKET_IFNAME": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
    **dict.fromkeys(["NCCL_NVLS_ENABLE", "NCCL_MNNVL_ENABLE", "NCCL_RAS_ENABLE"], "0"),
}


def become_cuda_rank(rank):
    os.environ.update(ON_ONE_CARD, NCCL_HOSTID=f"rank-{rank}")
    if hostcuda.build.why_unavailable() is None:
        hostcuda.install()


if __name__ == "__main__":
    become_cuda_rank(os.environ.get("RANK", 0))
    del sys.argv[0]
    if sys.argv[0] == "-m":
        del sys.argv[0]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")
    if hostcuda.library is not None:
        hostcuda.device.assert_no_race()
