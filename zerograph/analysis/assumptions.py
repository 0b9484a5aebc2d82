"""What the cost model assumes of the machine and the step, which the schedules do not contain."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from zerograph.errors import ConfigError
from zerograph.memory.rates import UNKNOWN_GPU
from zerograph.quantities import parse_bandwidth, parse_bytes, parse_flops, parse_seconds

DEFAULTS = {
    "bandwidth": f"{UNKNOWN_GPU.bandwidth / 1e9:g}GB/s",
    "flops": f"{UNKNOWN_GPU.flops / 1e12:g}TFLOP/s",
    "host_bandwidth": f"{UNKNOWN_GPU.host_bandwidth / 1e9:g}GB/s",
    "disk_bandwidth": "5GB/s",  # of one NVMe drive
}
# These amounts have no default. An error message gives the example.
_OPTIONAL = {
    "device_memory": "80GiB",
    "memory_bandwidth": "2.7TB/s",
    "inter_node_bandwidth": "400Gbit/s",
    "latency": "50us",
    "expert_latency": "10us",
}
_LATENCIES = dict.fromkeys(("latency", "expert_latency"), parse_seconds)
_PARSERS = {"flops": parse_flops, "device_memory": parse_bytes, **_LATENCIES}


@dataclass(frozen=True)
class Assumptions:
    """The machine's rates, as `zerograph.explain` describes them, and the step's sizes."""

    micro_steps: int
    bandwidth: float
    flops: float
    host_bandwidth: float
    disk_bandwidth: float
    device_memory: int | None = None
    inter_node_bandwidth: float | None = None
    latency: float = 0.0
    # Without these two, experts' products take only the time of their FLOPs.
    memory_bandwidth: float | None = None
    expert_latency: float = 0.0
    transfers_use_cores: bool = False  # whether a transfer takes its time from the compute
    sizes: Mapping[Any, int] = field(default_factory=dict)  # of the symbols in the inputs' shapes


def read_assumptions(micro_steps: int, **options: Any) -> Assumptions:
    """Check and parse those of the user's options that describe the machine."""
    if type(micro_steps) is not int or micro_steps < 1:
        raise ConfigError(f"'micro_steps' is {micro_steps!r}. Set it to an integer, 1 or more.")
    amounts: dict[str, Any] = {}
    for name, example in (DEFAULTS | _OPTIONAL).items():
        if (value := DEFAULTS.get(name) if options.get(name) is None else options[name]) is None:
            continue
        amount = amounts[name] = _PARSERS.get(name, parse_bandwidth)(str(value))
        if amount is None or not math.isfinite(amount) or not (amount or name in _LATENCIES):
            raise ConfigError(f"'{name}' is {value!r}. Set it to an amount such as '{example}'.")
    uses_cores = options.get("transfers_use_cores", False)
    return Assumptions(micro_steps, **amounts, transfers_use_cores=uses_cores)
