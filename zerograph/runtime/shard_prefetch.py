"""Brings offloaded masters' rows to the device, in the compute dtype, for their gathers."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from zerograph import _torch
from zerograph.buffer_pool import Pool
from zerograph.errors import OffloadError
from zerograph.offload.copy_engine import Job, Link
from zerograph.runtime.dirty_tracking import EditWatch
from zerograph.sharding.layout import Layout


class _Delivery(NamedTuple):
    rows: dict[int, Tensor]
    job: Job


class Supply:
    """One model's.

    Attributes:
        units: Those that have such masters.
        mirrors: The rows that stay on the device, with the generation of the master they show.
    """

    def __init__(
        self, layout: Layout, params: Sequence[Tensor], link: Link, pool: Pool, edits: EditWatch
    ) -> None:
        tiers = ("cpu", "nvme") if link.separate else ("nvme",)
        self.units: dict[int, list[int]] = {}
        for param, slot in enumerate(layout.slots):
            if slot.home.master in tiers:
                self.units.setdefault(slot.unit, []).append(param)
        self.mirrors: dict[int, tuple[Tensor, int]] = {}
        self._layout, self._params, self._link = layout, params, link
        self._pool, self._edits = pool, edits
        self._under_way: dict[int, _Delivery] = {}
        self._failure: OffloadError | None = None

    def start(self, unit: int) -> None:
        """Start copying what the unit's gather will need."""
        if unit not in self.units or unit in self._under_way:
            return
        slots, lane = self._layout.slots, self._link.inward
        rows, copies, offset = {}, [], 0
        with torch.inference_mode(False):
            staged = self._pool.take(n) if (n := self._layout.staged_bytes(unit)) else None
            for param in self.units[unit]:
                slot, local = slots[param], _torch.local_tensor(self._params[param]).view(-1)
                if slot.home.mirrored:
                    rows[param], is_current = self._mirror(param, len(local))
                else:
                    assert staged is not None
                    rows[param], is_current = staged[offset:].view(slot.dtype)[: len(local)], False
                    offset += slot.staged_bytes
                copies += [] if is_current else [(rows[param], local)]

        def copy() -> None:
            for target, source in copies:
                lane.to_device(target, source)

        self._under_way[unit] = _Delivery(rows, lane.start(copy) if copies else lambda: None)

    def take(self, unit: int) -> dict[int, Tensor]:
        """The unit's rows. The other ranks count on the gather, so a failure waits for `check`."""
        self.start(unit)
        if unit not in self._under_way:
            return {}
        rows, job = self._under_way.pop(unit)
        try:
            job()
        except OffloadError as error:
            self._failure = error
            for own in rows.values():
                own.view(torch.uint8).fill_(0xFF)
        return rows

    def check(self) -> None:
        """Raise if a gather has gone out with NaN in place of rows that could not be read."""
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def drop(self) -> None:
        """End the copies that no gather has taken, since the masters may change from here on."""
        while self._under_way:
            with contextlib.suppress(OffloadError):
                self._under_way.popitem()[1].job()

    def _mirror(self, param: int, length: int) -> tuple[Tensor, bool]:
        rows, shown = self.mirrors.get(param, (None, None))
        if rows is None:
            dtype = self._layout.slots[param].dtype
            rows = torch.empty(length, dtype=dtype, device=self._link.device)
        generation = self._edits.generation(param)
        self.mirrors[param] = rows, generation
        return rows, shown == generation
