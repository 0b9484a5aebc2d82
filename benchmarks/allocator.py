"""The bytes of a device's live tensors. On a CPU, that is what a GPU would have to hold."""

import torch

from zerograph.memory.meter import SCRIPTS_PEAK, cpu_counter


def live_bytes(device: torch.device) -> int:
    return torch.cuda.memory_allocated() if device.type == "cuda" else cpu_counter().live_bytes()


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    return cpu_counter().peak_bytes(SCRIPTS_PEAK)


def reset_peak(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        cpu_counter().reset_peak(SCRIPTS_PEAK)
