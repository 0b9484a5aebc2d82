"""Copies offloaded shards to the device, in the compute dtype, ahead of their all-gather."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from zerograph import _torch
from zerograph.buffer_pool import BufferPool
from zerograph.errors import OffloadError
from zerograph.offload.copy_engine import CopyEngine, WaitFunction
from zerograph.runtime.dirty_tracking import DirtyTracker
from zerograph.sharding.layout import Layout


class _Prefetch(NamedTuple):
    rows: dict[int, Tensor]
    job: WaitFunction


class ShardPrefetcher:
    """Prefetches one model's offloaded shards.

    Attributes:
        units: The parameters with offloaded masters, by unit.
        mirrors: The shards that stay on the device, each with the generation of its master.
    """

    def __init__(
        self,
        layout: Layout,
        params: Sequence[Tensor],
        copy_engine: CopyEngine,
        pool: BufferPool,
        dirty_tracker: DirtyTracker,
    ) -> None:
        tiers = ("cpu", "nvme") if copy_engine.separate else ("nvme",)
        self.units: dict[int, list[int]] = {}
        for param, spec in enumerate(layout.specs):
            if spec.placement.master in tiers:
                self.units.setdefault(spec.unit, []).append(param)
        self.mirrors: dict[int, tuple[Tensor, int]] = {}
        self._layout, self._params, self._copy_engine = layout, params, copy_engine
        self._pool, self._dirty_tracker = pool, dirty_tracker
        self._in_flight: dict[int, _Prefetch] = {}
        self._failure: OffloadError | None = None

    def start(self, unit: int) -> None:
        """Start copying what the unit's gather will need."""
        if unit not in self.units or unit in self._in_flight:
            return
        specs, stream = self._layout.specs, self._copy_engine.h2d
        rows, copies, offset = {}, [], 0
        with torch.inference_mode(False):
            staged = self._pool.take(n) if (n := self._layout.staged_bytes(unit)) else None
            for param in self.units[unit]:
                spec, local = specs[param], _torch.local_tensor(self._params[param]).view(-1)
                if spec.placement.mirrored:
                    rows[param], is_current = self._mirror(param, len(local))
                else:
                    assert staged is not None
                    rows[param], is_current = staged[offset:].view(spec.dtype)[: len(local)], False
                    offset += spec.staged_bytes
                copies += [] if is_current else [(rows[param], local)]

        def copy() -> None:
            for target, source in copies:
                stream.to_device(target, source)

        self._in_flight[unit] = _Prefetch(rows, stream.start(copy) if copies else lambda: None)

    def take(self, unit: int) -> dict[int, Tensor]:
        """Wait for the unit's shards. If they cannot be read, they are NaN and `check` raises.

        The other ranks count on the all-gather, so this must not raise.
        """
        self.start(unit)
        if unit not in self._in_flight:
            return {}
        rows, job = self._in_flight.pop(unit)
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
        while self._in_flight:
            with contextlib.suppress(OffloadError):
                self._in_flight.popitem()[1].job()

    def _mirror(self, param: int, length: int) -> tuple[Tensor, bool]:
        rows, shown = self.mirrors.get(param, (None, None))
        if rows is None:
            dtype = self._layout.specs[param].dtype
            rows = torch.empty(length, dtype=dtype, device=self._copy_engine.device)
        generation = self._dirty_tracker.generation(param)
        self.mirrors[param] = rows, generation
        return rows, shown == generation
