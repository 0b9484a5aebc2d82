"""Copies tensors between the device, the host and files, on background threads."""

import contextlib
import functools
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zerograph import _torch
from zerograph.offload import files

# Waits for background work, and raises what that raised.
WaitFunction = Callable[[], Any]

_STAGE_BYTES = 2**24
_THREADS = "zerograph offload"
# A slab has room for at least four activations, and so is filled to three quarters or more.
_LEAST_IN_SLAB = 4
SLAB_FILL = 1 - 1 / _LEAST_IN_SLAB
_ALIGNMENT = 512


class CopyEngine:
    """The copy engine of a rank whose device is the host, where only files take time."""

    # Whether the device's memory is apart from the host's.
    separate = False

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # For copies toward the device, for copies away from it, and for long work on the host.
        self.streams = CopyStream(self), CopyStream(self), CopyStream(self)
        self.h2d, self.d2h, self.background = self.streams

    def fetch(self, source: Tensor) -> Tensor:
        """Copy a tensor from the host or a file to the device, and wait for it."""
        target = torch.empty(source.shape, dtype=source.dtype, device=self.device)
        self.h2d.start(lambda: self.h2d.to_device(target.view(-1), source.reshape(-1)))()
        return target

    def put(self, target: Tensor, source: Tensor) -> None:
        """Copy a tensor from the device to the host or a file, and wait for it."""
        stream, flat = self.d2h, source.reshape(-1)
        stream.start(lambda: stream.to_host(target.view(-1), flat, spent=False))()

    def pinned(self, nbytes: int) -> Tensor:
        """Allocate host bytes that the device can copy without staging."""
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu")

    def for_activation(self, nbytes: int) -> Tensor:
        """Allocate pinned bytes that are freed in the backward, in a storage of their own."""
        return self.pinned(nbytes)

    def new_worker(self) -> Callable[[Callable[[], Any]], WaitFunction]:
        """A function that starts work in the background, after all that it started before."""
        thread = ThreadPoolExecutor(1, _THREADS)
        return lambda work: thread.submit(work).result

    def cross(self, target: Tensor, source: Tensor, *, spent: bool) -> WaitFunction:
        """Start a copy between the device and the host. A `spent` source is not read again."""
        target.copy_(source)
        return lambda: None

    def behind_compute(self, stream: "CopyStream") -> contextlib.AbstractContextManager[None]:
        """Return a context that orders a job after the compute issued so far.

        It is made on the training thread, and entered on the copy stream's thread.
        """
        return contextlib.nullcontext()


class CudaCopyEngine(CopyEngine):
    """A GPU's copy engine. A job ends when its CUDA stream is idle, so compute need not wait."""

    separate = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._cuda_streams = [torch.cuda.Stream(device) for _ in self.streams]
        self._slab: Callable[[], torch.UntypedStorage | None] = lambda: None
        self._slab_bytes = self._slab_used = 0

    def pinned(self, nbytes: int) -> Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def for_activation(self, nbytes: int) -> Tensor:
        # torch rounds each pinned block up to a power of two, and caches the blocks of each size.
        # So activations share slabs of one such size. A slab is freed with its last activation.
        slab = self._slab()
        if slab is None or self._slab_used + nbytes > slab.nbytes():
            if _LEAST_IN_SLAB * nbytes > self._slab_bytes:
                self._slab_bytes = 1 << (_LEAST_IN_SLAB * nbytes - 1).bit_length()
                _torch.free_cached_pinned_memory()
            slab = self.pinned(self._slab_bytes).untyped_storage()
            self._slab, self._slab_used = weakref.ref(slab), 0
        start = self._slab_used
        self._slab_used += nbytes + -nbytes % _ALIGNMENT
        return torch.empty(0, dtype=torch.uint8, device="cpu").set_(slab[start : start + nbytes])

    def cross(self, target: Tensor, source: Tensor, *, spent: bool) -> WaitFunction:
        target.copy_(source, non_blocking=True)
        done = torch.cuda.Event(blocking=True)
        done.record()
        return done.synchronize

    def behind_compute(self, stream: "CopyStream") -> contextlib.AbstractContextManager[None]:
        # The event covers both the job's inputs and the last use of a reused buffer.
        ready = torch.cuda.current_stream(self.device).record_event()
        return self._on(self._cuda_streams[self.streams.index(stream)], ready)

    @contextlib.contextmanager
    def _on(self, stream: torch.cuda.Stream, ready: Any) -> Iterator[None]:
        with torch.cuda.device(self.device), torch.cuda.stream(stream):
            stream.wait_event(ready)
            try:
                yield
            finally:
                stream.synchronize()


class CopyStream:
    """One thread with two staging buffers. Only its jobs call `to_device` and `to_host`.

    Both take flat tensors. The side that is not the device's may lie in a file.
    """

    def __init__(self, copy_engine: CopyEngine) -> None:
        self.moved_bytes = 0
        self.waited_seconds = 0.0
        self._copy_engine = copy_engine
        self._stages: list[Tensor] = []

    @functools.cached_property
    def _worker(self) -> Callable[[Callable[[], Any]], WaitFunction]:
        return self._copy_engine.new_worker()

    def start(self, work: Callable[[], Any]) -> WaitFunction:
        """Run the work in the background, after the compute that has been issued so far."""
        # The list lets go of the work's tensors before anyone hears that it is done.
        pending = [(self._copy_engine.behind_compute(self), work)]

        def run() -> None:
            order, work = pending.pop()
            with order, torch.inference_mode(False), torch.no_grad():
                work()

        job = self._worker(run)

        def wait() -> None:
            start = time.perf_counter()
            job()
            if not threading.current_thread().name.startswith(_THREADS):
                self.waited_seconds += time.perf_counter() - start

        return wait

    def to_device(self, target: Tensor, source: Tensor) -> None:
        """Copy to the device. Any cast happens on the host."""
        if not self._copy_engine.separate:
            files.load(target, source)
        elif source.dtype == target.dtype and source.is_pinned():
            self._cross(target, source, spent=False)()
        else:
            crossing: list[WaitFunction] = []
            for stage, part, run in self._runs(target, source):
                if len(crossing) > 1:
                    crossing.pop(0)()
                files.load(stage, run)
                crossing.append(self._cross(part, stage, spent=True))
            for done in crossing:
                done()

    def to_host(
        self, target: Tensor, source: Tensor, *, add: bool = False, spent: bool = True
    ) -> None:
        """Copy to the host or a file. With `add`, the target is in memory and gets the sum."""
        deliver: Any = Tensor.add_ if add else files.store
        if not self._copy_engine.separate:
            deliver(target, source)
        elif source.dtype == target.dtype and not add and target.is_pinned():
            self._cross(target, source, spent=spent)()
        else:
            crossing: list[tuple[WaitFunction, Tensor, Tensor]] = []

            def finish() -> None:
                done, run, stage = crossing.pop(0)
                done()
                deliver(run, stage)

            for stage, part, run in self._runs(source, target):
                crossing.append((self._cross(stage, part, spent=spent), run, stage))
                if len(crossing) > 1:
                    finish()
            while crossing:
                finish()

    def _cross(self, target: Tensor, source: Tensor, *, spent: bool) -> WaitFunction:
        self.moved_bytes += source.nbytes
        return self._copy_engine.cross(target, source, spent=spent)

    def _runs(self, on_device: Tensor, on_host: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield a staging buffer with the matching parts of the two tensors, part by part."""
        self._stages = self._stages or [self._copy_engine.pinned(_STAGE_BYTES) for _ in range(2)]
        length = _STAGE_BYTES // on_device.element_size()
        for number, start in enumerate(range(0, len(on_device), length)):
            part, run = on_device[start : start + length], on_host[start : start + length]
            yield self._stages[number % 2][: part.nbytes].view(part.dtype), part, run


def choose_copy_engine(device: torch.device) -> CopyEngine:
    return CudaCopyEngine(device) if device.type == "cuda" else CopyEngine(device)


class CopyRequest(NamedTuple):
    """A gradient on the device, to be added or written to a host tensor of the same size."""

    total: Tensor  # on the host
    term: Tensor  # on the device, and given up
    overwrite: bool


class DeviceToHostQueue:
    """Moves gradients to the host, for plain offload and for ZenFlow."""

    def __init__(self, copy_engine: CopyEngine) -> None:
        self._stream = copy_engine.d2h
        self._jobs: deque[WaitFunction] = deque()

    def send(self, copies: Sequence[CopyRequest]) -> None:
        """Start adding each term to its total. A term is freed as soon as it has arrived."""
        stream, queue = self._stream, deque(copies)

        def deliver() -> None:
            while queue:
                total, term, overwrite = queue.popleft()
                stream.to_host(total.view(-1), term.view(-1), add=not overwrite)

        self._jobs.append(stream.start(deliver))

    def hand_over(self) -> list[WaitFunction]:
        """Remove the copies in flight and return them, for another stream to wait for."""
        jobs, self._jobs = self._jobs, deque()
        return list(jobs)

    def wait(self, but: int = 0) -> None:
        """Wait for all but the latest few sends."""
        while len(self._jobs) > but:
            self._jobs.popleft()()
