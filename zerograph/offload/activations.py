"""Keeps large saved tensors on the host between the forward and the backward."""

import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from zerograph import _torch
from zerograph.buffer_pool import view
from zerograph.offload.copy_engine import CopyEngine, WaitFunction
from zerograph.schedule.nodes import LEAVING

_TRIP = "_zerograph_trip"


@dataclass(eq=False)
class _Trip:
    """The offload of one storage. The host's copy refers to it, so it is freed with that copy."""

    job: WaitFunction
    on_device: Tensor | None = None  # its bytes
    views: int = 0
    taken: int = 0
    spoiled: bool = False


@dataclass(eq=False)
class _Departure:
    trip: _Trip
    source: Tensor
    version: int
    on_host: Tensor


class Saved:
    """What autograd keeps of an offloaded tensor, with a link to the one saved before it."""

    def __init__(self, on_host: Tensor, previous: "Saved | None") -> None:
        self.on_host = on_host
        self.previous = None if previous is None else weakref.ref(previous)


class Activations:
    """Offloads one model's activations. A whole storage moves, so its views share one copy.

    Attributes:
        enabled: Whether the running forward offloads.
        is_used: Whether any has.
    """

    def __init__(self, copy_engine: CopyEngine, threshold: int) -> None:
        self.enabled = self.is_used = False
        self._copy_engine, self._threshold = copy_engine, max(1, threshold)
        self._leaving: deque[dict[int, _Departure]] = deque()
        self._latest: Any = lambda: None

    def offload(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Start copying the large tensors, and return the list with the copies in their places."""
        group: dict[int, _Departure] = {}
        results = [self._leave(t, group) if self._is_large(t) else t for t in tensors]
        if group:
            self.is_used = True
            stream = self._copy_engine.d2h
            copies = [(each.on_host, _bytes_of(each.source)) for each in group.values()]

            def copy() -> None:
                for target, source in copies:
                    stream.to_host(target, source, spent=False)

            job = stream.start(copy)
            for departure in group.values():
                departure.trip.job = job
            self._leaving.append(group)
            self.let_go(but=LEAVING)
        return results

    def reload(self, tensor: Tensor) -> None:
        """Start copying an offloaded tensor back to the device."""
        trip = _trip_of(tensor)
        if trip is None or trip.on_device is not None:
            return
        for group in self._leaving:
            for key in [key for key, departure in group.items() if departure.trip is trip]:
                trip.on_device = _bytes_of(_arrived(group.pop(key)))
                return
        trip.job()
        stream, on_host = self._copy_engine.h2d, _bytes_of(tensor)
        trip.on_device = target = torch.empty_like(on_host, device=self._copy_engine.device)
        trip.job = stream.start(lambda: stream.to_device(target, on_host))

    def wait(self, tensor: Tensor) -> Tensor:
        """Return the tensor on the device, and wait for its reload if it was offloaded."""
        if (trip := _trip_of(tensor)) is None:
            return tensor
        self.reload(tensor)
        trip.job()
        if trip.spoiled:
            raise RuntimeError(
                "A tensor needed for gradient computation has been modified by an inplace "
                f"operation: the offloaded one of shape {tuple(tensor.shape)}."
            )
        assert trip.on_device is not None
        result, trip.taken = _like(tensor, trip.on_device), trip.taken + 1
        if trip.taken >= trip.views:
            trip.on_device, trip.taken = None, 0
        return result

    def let_go(self, but: int = 0) -> None:
        """Wait for all but the latest offloads, and free their sources."""
        while len(self._leaving) > but:
            for departure in self._leaving.popleft().values():
                departure.trip.job()
                _arrived(departure)

    def pack(self, tensor: Tensor) -> Saved | None:
        """Offload a tensor that eager code saves, if it is large."""
        if not self._is_large(tensor):
            return None
        saved = Saved(self.offload([tensor])[0], self._latest())
        self._latest = weakref.ref(saved)
        return saved

    def unpack(self, saved: Saved) -> Tensor:
        """Return a saved tensor, and start reloading the one before it, which is needed next."""
        self.reload(saved.on_host)
        if saved.previous is not None and (previous := saved.previous()) is not None:
            self.reload(previous.on_host)
        return self.wait(saved.on_host)

    def _is_large(self, tensor: Any) -> bool:
        return (
            self.enabled
            and _is_plain(tensor)
            and tensor.device == self._copy_engine.device
            and tensor.untyped_storage().nbytes() >= self._threshold
            and _trip_of(tensor) is None
        )

    def _leave(self, tensor: Tensor, group: dict[int, _Departure]) -> Tensor:
        storage, version = tensor.untyped_storage(), _torch.version(tensor)
        key = _torch.storage_id(storage)
        known = (each[key] for each in (group, *self._leaving) if key in each)
        departure = next((d for d in known if d.version == version), None)
        if departure is None:
            on_host = self._copy_engine.pinned(storage.nbytes())
            departure = group[key] = _Departure(
                _Trip(lambda: None), tensor.detach(), version, on_host
            )
            setattr(on_host.untyped_storage(), _TRIP, departure.trip)
        departure.trip.views += 1
        return _like(tensor, departure.on_host)


def _arrived(departure: _Departure) -> Tensor:
    # Autograd's own check of this is lost with the source.
    departure.trip.spoiled = _torch.version(departure.source) != departure.version
    return departure.source


def _is_plain(value: Any) -> bool:
    plain = type(value) is Tensor and value.layout == torch.strided
    return plain and not (value.is_conj() or value.is_neg() or value.is_nested)


def _trip_of(value: Any) -> _Trip | None:
    return getattr(value.untyped_storage(), _TRIP, None) if _is_plain(value) else None


def _bytes_of(tensor: Tensor) -> Tensor:
    storage = tensor.untyped_storage()
    return view(storage, torch.uint8, 0, (storage.nbytes(),))


def _like(tensor: Tensor, data: Tensor) -> Tensor:
    """Make the same view of another storage."""
    result = torch.empty(0, dtype=tensor.dtype, device=data.device)
    geometry: Any = tensor.storage_offset(), tensor.size(), tensor.stride()
    return result.set_(data.untyped_storage(), *geometry)
