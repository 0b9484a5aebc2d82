"""What the cost model assumes of the machine and the step, which the schedules do not contain."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from zerograph.errors import ConfigError
from zerograph.memory.rates import UNKNOWN_GPU
from zerograph.quantities import parse_bandwidth, parse_bytes, parse_flops, parse_seconds

DEFAULT_BANDWIDTH = f"{UNKNOWN_GPU.bandwidth / 1e9:g}GB/s"
DEFAULT_FLOPS = f"{UNKNOWN_GPU.flops / 1e12:g}TFLOP/s"
DEFAULT_HOST_BANDWIDTH = f"{UNKNOWN_GPU.host_bandwidth / 1e9:g}GB/s"
DEFAULT_DISK_BANDWIDTH = "5GB/s"  # of one NVMe drive


@dataclass(frozen=True)
class Assumptions:
    """The machine's rates, and the step's sizes.

    Attributes:
        inter_node_bandwidth: The rate of a rank's link to other nodes, if that is a further limit.
        latency: The seconds that a collective takes beyond its bytes.
        transfers_use_cores: Whether a transfer takes its time at `bandwidth` from the compute, as
            on CPUs whose cores all compute.
        sizes: The values of the symbols in the inputs' shapes.
    """

    micro_steps: int
    bandwidth: float
    flops: float
    device_memory: int | None
    host_bandwidth: float
    disk_bandwidth: float
    inter_node_bandwidth: float | None = None
    latency: float = 0.0
    transfers_use_cores: bool = False
    sizes: Mapping[Any, int] = field(default_factory=dict)


def read_assumptions(
    micro_steps: int,
    bandwidth: float | str = DEFAULT_BANDWIDTH,
    flops: float | str = DEFAULT_FLOPS,
    device_memory: int | str | None = None,
    host_bandwidth: float | str = DEFAULT_HOST_BANDWIDTH,
    disk_bandwidth: float | str = DEFAULT_DISK_BANDWIDTH,
    inter_node_bandwidth: float | str | None = None,
    latency: float | str | None = None,
) -> Assumptions:
    """Check and parse what the user says about the step and the machine."""

    def read(name: str, value: Any, parse: Callable[[str], Any], example: str) -> Any:
        amount = parse(str(value))
        if amount is None or not math.isfinite(amount) or not (amount or name == "latency"):
            raise ConfigError(f"'{name}' is {value!r}. Set it to an amount such as '{example}'.")
        return amount

    def optional(name: str, value: Any, parse: Callable[[str], Any], example: str) -> Any:
        return None if value is None else read(name, value, parse, example)

    if type(micro_steps) is not int or micro_steps < 1:
        raise ConfigError(f"'micro_steps' is {micro_steps!r}. Set it to an integer, 1 or more.")
    return Assumptions(
        micro_steps,
        read("bandwidth", bandwidth, parse_bandwidth, DEFAULT_BANDWIDTH),
        read("flops", flops, parse_flops, DEFAULT_FLOPS),
        optional("device_memory", device_memory, parse_bytes, "80GiB"),
        read("host_bandwidth", host_bandwidth, parse_bandwidth, DEFAULT_HOST_BANDWIDTH),
        read("disk_bandwidth", disk_bandwidth, parse_bandwidth, DEFAULT_DISK_BANDWIDTH),
        optional("inter_node_bandwidth", inter_node_bandwidth, parse_bandwidth, "400Gbit/s"),
        optional("latency", latency, parse_seconds, "50us") or 0.0,
    )
