"""Where a parameter's master, gradient and optimizer state live between their uses."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from zerograph.config import Config

Tier = Literal["device", "cpu", "nvme"]


class OffloadPlacement(NamedTuple):
    """The storage tiers of one parameter. Its update runs where its gradient is."""

    master: Tier = "device"
    gradient: Tier = "device"
    state: Tier = "device"
    mirrored: bool = False  # whether the device keeps this rank's rows in the compute dtype


ON_DEVICE = OffloadPlacement()


def choose_placements(
    config: Config, sizes: Sequence[int], trained: Sequence[bool]
) -> list[OffloadPlacement]:
    """Place parameters of these sizes, in model order. Those of size 0 stay on the device."""
    master: Tier = (config.stage == 3 and config.offload_param) or "device"
    state: Tier = (config.stage > 0 and config.offload_optimizer) or "device"
    moved = OffloadPlacement(master, "device", state)
    if state != "device" and config.offload_update == "host" and not config.zenflow:
        stays = master == "device"
        moved = OffloadPlacement(
            "cpu" if stays else master, "cpu", state, stays and config.stage == 3
        )

    left = config.offload_ratio * sum(s for s, trains in zip(sizes, trained, strict=True) if trains)
    placements = []
    for size, trains in zip(sizes, trained, strict=True):
        moves = trains and size <= 2 * left
        left -= size * moves
        placements.append(ON_DEVICE if not size else moved if moves else OffloadPlacement(master))
    return placements
