"""Keeps large saved tensors on the host between the forward and the backward."""

import contextlib
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zerograph import _torch
from zerograph.offload.copy_engine import CopyEngine, WaitFunction
from zerograph.schedule.nodes import LEAVING

_OFFLOADED = "_zerograph_offloaded"


@dataclass(eq=False)
class _OffloadedStorage:
    """The offload of one storage. The host's copy refers to it, so it is freed with that copy."""

    job: WaitFunction = lambda: None
    on_device: Tensor | None = None  # its bytes
    views: int = 0
    taken: int = 0
    was_modified: bool = False


class _CopyToHost(NamedTuple):
    """A copy in flight, which keeps its source on the device alive."""

    offloaded: _OffloadedStorage
    source: Tensor
    version: int
    on_host: Tensor


class Saved:
    """What autograd keeps of an offloaded tensor, with a link to the one saved before it."""

    def __init__(self, on_host: Tensor, previous: "Saved | None") -> None:
        self.on_host = on_host
        self.previous = None if previous is None else weakref.ref(previous)


class ActivationOffloader:
    """Offloads one model's activations. A whole storage moves, so its views share one copy."""

    def __init__(self, copy_engine: CopyEngine, threshold: int) -> None:
        self.enabled = False  # whether the running forward offloads
        self.is_used = False  # whether any forward has offloaded
        self._copy_engine, self._threshold = copy_engine, max(1, threshold)
        self._in_flight: deque[dict[int, _CopyToHost]] = deque()
        self._latest: Any = lambda: None

    @contextlib.contextmanager
    def offloading(self, enabled: bool) -> Iterator[None]:
        """Offload what is saved during the block, or do not."""
        before, self.enabled = self.enabled, enabled
        try:
            yield
        finally:
            self.enabled = before

    def offload(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Start copying the large tensors, and return the list with the copies in their places."""
        group: dict[int, _CopyToHost] = {}
        results = [self._add_to_group(t, group) if self._is_large(t) else t for t in tensors]
        if group:
            self.is_used = True
            stream = self._copy_engine.d2h
            copies = [(each.on_host, _bytes_of(each.source)) for each in group.values()]

            def copy() -> None:
                for target, source in copies:
                    stream.to_host(target, source, spent=False)

            job = stream.start(copy)
            for outgoing in group.values():
                outgoing.offloaded.job = job
            self._in_flight.append(group)
            self.finish_offloads(but=LEAVING)
        return results

    def reload(self, tensor: Tensor) -> None:
        """Start copying an offloaded tensor back to the device."""
        offloaded = _offloaded_storage_of(tensor)
        if offloaded is None or offloaded.on_device is not None:
            return
        for group in self._in_flight:
            for key in [key for key, outgoing in group.items() if outgoing.offloaded is offloaded]:
                offloaded.on_device = _bytes_of(_checked_source(group.pop(key)))
                return
        offloaded.job()
        stream, on_host = self._copy_engine.h2d, _bytes_of(tensor)
        offloaded.on_device = target = torch.empty_like(on_host, device=self._copy_engine.device)
        offloaded.job = stream.start(lambda: stream.to_device(target, on_host))

    def wait(self, tensor: Tensor) -> Tensor:
        """Return the tensor on the device, and wait for its reload if it was offloaded."""
        if (offloaded := _offloaded_storage_of(tensor)) is None:
            return tensor
        self.reload(tensor)
        offloaded.job()
        if offloaded.was_modified:
            raise RuntimeError(
                "A tensor needed for gradient computation has been modified by an inplace "
                f"operation: the offloaded one of shape {tuple(tensor.shape)}."
            )
        assert offloaded.on_device is not None
        result, offloaded.taken = _like(tensor, offloaded.on_device), offloaded.taken + 1
        if offloaded.taken >= offloaded.views:
            offloaded.on_device, offloaded.taken = None, 0
        return result

    def finish_offloads(self, but: int = 0) -> None:
        """Wait for all but the latest offloads, and free their sources."""
        while len(self._in_flight) > but:
            for outgoing in self._in_flight.popleft().values():
                outgoing.offloaded.job()
                _checked_source(outgoing)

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
            and _offloaded_storage_of(tensor) is None
        )

    def _add_to_group(self, tensor: Tensor, group: dict[int, _CopyToHost]) -> Tensor:
        storage, version = tensor.untyped_storage(), _torch.version(tensor)
        key = _torch.storage_id(storage)
        known = (each[key] for each in (group, *self._in_flight) if key in each)
        outgoing = next((d for d in known if d.version == version), None)
        if outgoing is None:
            on_host = self._copy_engine.for_activation(storage.nbytes())
            outgoing = _CopyToHost(_OffloadedStorage(), tensor.detach(), version, on_host)
            group[key] = outgoing
            setattr(on_host.untyped_storage(), _OFFLOADED, outgoing.offloaded)
        outgoing.offloaded.views += 1
        return _like(tensor, outgoing.on_host)


def _checked_source(outgoing: _CopyToHost) -> Tensor:
    # Autograd's own check for edits in place is lost with the source.
    outgoing.offloaded.was_modified = _torch.version(outgoing.source) != outgoing.version
    return outgoing.source


def _is_plain(value: Any) -> bool:
    plain = type(value) is Tensor and value.layout == torch.strided
    return plain and not (value.is_conj() or value.is_neg() or value.is_nested)


def _offloaded_storage_of(value: Any) -> _OffloadedStorage | None:
    return getattr(value.untyped_storage(), _OFFLOADED, None) if _is_plain(value) else None


def _bytes_of(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _like(tensor: Tensor, data: Tensor) -> Tensor:
    """Make the same view of another storage."""
    result = torch.empty(0, dtype=tensor.dtype, device=data.device)
    geometry: Any = tensor.storage_offset(), tensor.size(), tensor.stride()
    return result.set_(data.untyped_storage(), *geometry)
