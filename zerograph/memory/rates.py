"""How fast a device computes and transfers, for weighing recomputation against communication."""

import re
from typing import NamedTuple

import torch

_GIB = 2**30


class Rates(NamedTuple):
    """What one rank does in a second."""

    flops: float
    bandwidth: float  # the bytes that it sends in a collective over all ranks
    host_bandwidth: float  # the bytes that it copies to or from the host
    transfers_use_cores: bool = False  # whether a transfer takes its time from the compute


class Gpu(NamedTuple):
    """A GPU in its usual server, with the rates that training sustains in bf16."""

    device_memory: int
    flops: float
    bandwidth: float
    inter_node_bandwidth: float
    host_bandwidth: float
    latency: float = 50e-6


# The rates are estimates: about half the data sheet's dense FLOPs, and four fifths of its links.
GPUS = {
    "a100-40gb": Gpu(int(39.5 * _GIB), 170e12, 230e9, 20e9, 20e9),
    "a100": Gpu(79 * _GIB, 180e12, 230e9, 20e9, 20e9),
    "h100": Gpu(79 * _GIB, 500e12, 360e9, 40e9, 45e9),
    "h200": Gpu(139 * _GIB, 520e12, 360e9, 40e9, 45e9),
    "b200": Gpu(178 * _GIB, 1100e12, 720e9, 40e9, 45e9),
    "l40s": Gpu(44 * _GIB, 170e12, 20e9, 2.5e9, 20e9),
    "a10g": Gpu(22 * _GIB, 45e12, 10e9, 1.25e9, 12e9),
    "rtx4090": Gpu(int(23.5 * _GIB), 110e12, 10e9, 0.3e9, 20e9),
}
# What a data-centre GPU sustains in 16 bits, a 200 Gbit/s link, and PCIe 4.0 with 16 lanes.
UNKNOWN_GPU = Rates(300e12, 25e9, 25e9)
CPU = Rates(50e9, 1e9, 25e9, transfers_use_cores=True)


def rates_of(device: torch.device, world_size: int, node_size: int) -> Rates:
    """Return a live device's rates, in a job with `node_size` of its ranks on each node."""
    if device.type != "cuda":
        return CPU
    words = set(re.split(r"[\s-]+", torch.cuda.get_device_name(device).lower()))
    # A key's parts are words of the card's name, as in "NVIDIA A100-SXM4-40GB".
    known = (gpu for key, gpu in GPUS.items() if words >= set(key.removeprefix("rtx").split("-")))
    if (gpu := next(known, None)) is None:
        return UNKNOWN_GPU
    links = [gpu.bandwidth]
    if words & {"pcie", "nvl"}:
        # These cards have no NVSwitch, so a ring passes the same bus as a copy to the host.
        links.append(gpu.host_bandwidth)
    if node_size < world_size:
        # NCCL's rings carry each byte into a node once, spread over the links of its ranks.
        links.append(node_size * gpu.inter_node_bandwidth)
    return Rates(gpu.flops, min(links), gpu.host_bandwidth)
