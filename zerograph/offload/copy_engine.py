"""The link between the device and the host, and the threads that keep it and the disk busy."""

import contextlib
import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zerograph.offload import files

# A job is the function that waits for its work, and raises what that raised.
Job = Callable[[], Any]

_STAGE_BYTES = 2**24
_THREADS = "zerograph offload"


class Link:
    """A rank whose device is the host. There is nothing to cross, and only files take time.

    Attributes:
        inward: The lane for what goes toward the device.
        outward: The lane for what leaves it.
        aside: The lane for long work on the host.
    """

    # Whether the device's memory is apart from the host's.
    separate = False

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.inward, self.outward, self.aside = Lane(self), Lane(self), Lane(self)

    @property
    def lanes(self) -> tuple["Lane", ...]:
        return self.inward, self.outward, self.aside

    def fetch(self, source: Tensor) -> Tensor:
        """A copy on the device of a tensor on the host or in a file, at once."""
        target, lane = (
            torch.empty(source.shape, dtype=source.dtype, device=self.device),
            self.inward,
        )
        lane.start(lambda: lane.to_device(target.view(-1), source.reshape(-1)))()
        return target

    def put(self, target: Tensor, source: Tensor) -> None:
        """The way back, at once."""
        lane, flat = self.outward, source.reshape(-1)
        lane.start(lambda: lane.to_host(target.view(-1), flat, spent=False))()

    def pinned(self, nbytes: int) -> Tensor:
        """Host bytes that the link reaches without staging."""
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu")

    def new_worker(self) -> Callable[[Callable[[], Any]], Job]:
        """A function that starts work in the background, after all that it started before."""
        thread = ThreadPoolExecutor(1, _THREADS)
        return lambda work: thread.submit(work).result

    def cross(self, target: Tensor, source: Tensor, *, spent: bool) -> Job:
        """Start a copy over the link. A `spent` source is not read again."""
        target.copy_(source)
        return lambda: None

    def behind_compute(self, lane: "Lane") -> contextlib.AbstractContextManager[None]:
        """Made on the training thread, and entered around a job of the lane."""
        return contextlib.nullcontext()


class CudaLink(Link):
    """Each lane has a stream. A job ends when that is done, so compute needs no further wait."""

    separate = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._streams = [torch.cuda.Stream(device) for _ in self.lanes]

    def pinned(self, nbytes: int) -> Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def cross(self, target: Tensor, source: Tensor, *, spent: bool) -> Job:
        target.copy_(source, non_blocking=True)
        done = torch.cuda.Event(blocking=True)
        done.record()
        return done.synchronize

    def behind_compute(self, lane: "Lane") -> contextlib.AbstractContextManager[None]:
        # This covers both the job's inputs and the last use of a reused buffer.
        ready = torch.cuda.current_stream(self.device).record_event()
        return self._on(self._streams[self.lanes.index(lane)], ready)

    @contextlib.contextmanager
    def _on(self, stream: torch.cuda.Stream, ready: Any) -> Iterator[None]:
        with torch.cuda.device(self.device), torch.cuda.stream(stream):
            stream.wait_event(ready)
            try:
                yield
            finally:
                stream.synchronize()


class Lane:
    """One thread with two staging buffers. Only its jobs call `to_device` and `to_host`.

    Both take flat tensors. The side that is not the device's may lie in a file.
    """

    def __init__(self, link: Link) -> None:
        self.moved_bytes = 0
        self.waited_seconds = 0.0
        self._link = link
        self._stages: list[Tensor] = []

    @functools.cached_property
    def _worker(self) -> Callable[[Callable[[], Any]], Job]:
        return self._link.new_worker()

    def start(self, work: Callable[[], Any]) -> Job:
        """Run it in the background, after the compute that has been issued so far."""
        # The list lets go of the work's tensors before anyone hears that it is done.
        pending = [(self._link.behind_compute(self), work)]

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
        """A cast happens on the host."""
        if not self._link.separate:
            files.load(target, source)
        elif source.dtype == target.dtype and source.is_pinned():
            self._cross(target, source, spent=False)()
        else:
            crossing: list[Job] = []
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
        """With `add`, the target is in memory and gets the sum."""
        deliver: Any = Tensor.add_ if add else files.store
        if not self._link.separate:
            deliver(target, source)
        elif source.dtype == target.dtype and not add and target.is_pinned():
            self._cross(target, source, spent=spent)()
        else:
            crossing: list[tuple[Job, Tensor, Tensor]] = []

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

    def _cross(self, target: Tensor, source: Tensor, *, spent: bool) -> Job:
        self.moved_bytes += source.nbytes
        return self._link.cross(target, source, spent=spent)

    def _runs(self, on_device: Tensor, on_host: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """The two in parts, each with the staging buffer whose turn it is."""
        self._stages = self._stages or [self._link.pinned(_STAGE_BYTES) for _ in range(2)]
        length = _STAGE_BYTES // on_device.element_size()
        for number, start in enumerate(range(0, len(on_device), length)):
            part, run = on_device[start : start + length], on_host[start : start + length]
            yield self._stages[number % 2][: part.nbytes].view(part.dtype), part, run


def choose_link(device: torch.device) -> Link:
    return CudaLink(device) if device.type == "cuda" else Link(device)


class Consignment(NamedTuple):
    """Contiguous tensors of one size."""

    total: Tensor  # on the host
    term: Tensor  # on the device, and given up
    overwrite: bool


class Outbox:
    """Gradients on their way."""

    def __init__(self, link: Link) -> None:
        self._lane = link.outward
        self._jobs: deque[Job] = deque()

    def send(self, consignments: Sequence[Consignment]) -> None:
        """Start adding each term to its total. A term is freed as soon as it has arrived."""
        lane, queue = self._lane, deque(consignments)

        def deliver() -> None:
            while queue:
                total, term, overwrite = queue.popleft()
                lane.to_host(total.view(-1), term.view(-1), add=not overwrite)

        self._jobs.append(lane.start(deliver))

    def hand_over(self) -> list[Job]:
        """The sends under way, for another lane to wait for."""
        jobs, self._jobs = self._jobs, deque()
        return list(jobs)

    def wait(self, but: int = 0) -> None:
        """Wait for all but the latest few sends."""
        while len(self._jobs) > but:
            self._jobs.popleft()()
