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
    peak_flops: float  # the data sheet's, for dense products that add up in fp32
    flops: float
    memory_bandwidth: float
    bandwidth: float
    inter_node_bandwidth: float
    host_bandwidth: float
    # What each expert adds to a grouped product. torch has one kernel for all experts only from
    # Hopper on, and else launches a product for each.
    expert_latency: float = 10e-6
    latency: float = 50e-6


# The rates are estimates: about half the data sheet's FLOPs, and four fifths of its bandwidths.
GPUS = {
    "a100-40gb": Gpu(int(39.5 * _GIB), 312e12, 170e12, 1250e9, 230e9, 20e9, 20e9),
    "a100": Gpu(79 * _GIB, 312e12, 180e12, 1600e9, 230e9, 20e9, 20e9),
    "h100": Gpu(79 * _GIB, 989e12, 500e12, 2700e9, 360e9, 40e9, 45e9, expert_latency=0),
    "h200": Gpu(139 * _GIB, 989e12, 520e12, 3800e9, 360e9, 40e9, 45e9, expert_latency=0),
    "b200": Gpu(178 * _GIB, 2250e12, 1100e12, 6400e9, 720e9, 40e9, 45e9, expert_latency=0),
    "l40s": Gpu(44 * _GIB, 362e12, 170e12, 700e9, 20e9, 2.5e9, 20e9),
    "a10g": Gpu(22 * _GIB, 70e12, 45e12, 480e9, 10e9, 1.25e9, 12e9),
    "rtx4090": Gpu(int(23.5 * _GIB), 165e12, 110e12, 800e9, 10e9, 0.3e9, 20e9),
}
# The data sheets' FLOPs for the slower forms of Hopper, by a word of their names.
_HOPPER_CARDS = {"pcie": 756e12, "nvl": 835e12}
# What a data-centre GPU sustains in 16 bits, a 200 Gbit/s link, and PCIe 4.0 with 16 lanes.
UNKNOWN_GPU = Rates(300e12, 25e9, 25e9)
CPU = Rates(50e9, 1e9, 25e9, transfers_use_cores=True)


def _identify(device: torch.device) -> tuple[Gpu | None, set[str]]:
    """Return a live card's entry in the table, if it has one, and the words of its name."""
    words = set(re.split(r"[\s-]+", torch.cuda.get_device_name(device).lower()))
    # A key's parts are words of the card's name, as in "NVIDIA A100-SXM4-40GB".
    known = (gpu for key, gpu in GPUS.items() if words >= set(key.removeprefix("rtx").split("-")))
    return next(known, None), words


def peak_flops(device: torch.device) -> float | None:
    """Return the data sheet's dense bf16 FLOPs a second, or `None` for a CPU or an unknown card."""
    gpu, words = _identify(device) if device.type == "cuda" else (None, set())
    if gpu is None or "laptop" in words:
        return None
    forms = words & _HOPPER_CARDS.keys() if words & {"h100", "h200"} else ()
    return min((_HOPPER_CARDS[form] for form in forms), default=gpu.peak_flops)


def rates_of(device: torch.device, world_size: int, node_size: int) -> Rates:
    """Return a live device's rates, in a job with `node_size` of its ranks on each node."""
    if device.type != "cuda":
        return CPU
    gpu, words = _identify(device)
    if gpu is None:
        return UNKNOWN_GPU
    links = [gpu.bandwidth]
    if words & {"pcie", "nvl"}:
        # These cards have no NVSwitch, so a ring passes the same bus as a copy to the host.
        links.append(gpu.host_bandwidth)
    if node_size < world_size:
        # NCCL's rings carry each byte into a node once, spread over the links of its ranks.
        links.append(node_size * gpu.inter_node_bandwidth)
    return Rates(gpu.flops, min(links), gpu.host_bandwidth)
