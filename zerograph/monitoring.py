"""`StepMonitor`, which measures a model's steps for `zerograph.metrics` and the loggers.

It runs no collective and never waits for a GPU. The graphs report their FLOPs as they are called,
the negotiations tell who came last, and the tokens of a mask on a GPU are counted there, and
added once the number has reached the host.
"""

import logging
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from zerograph import _torch
from zerograph.comm.communicator import Communicator
from zerograph.config import Config
from zerograph.coordination import stragglers
from zerograph.memory.meter import Peak
from zerograph.memory.rates import peak_flops
from zerograph.offload.readback import Readback
from zerograph.passes.count_flops import GraphFlops
from zerograph.runtime.handles import PARAM_IDS_PER_MODEL, param_id_of
from zerograph.tokens.batch import MASK, is_per_token

# A rank is logged if it keeps the others waiting for this share of so many steps.
_SLOW_SHARE, _SLOW_STEPS = 0.1, 50
_ID_DTYPES = torch.int64, torch.int32
_MOST_FORWARDS = 2**14

_logger = logging.getLogger("zerograph")


class Window:
    """The steps since one reader's latest reading."""

    def __init__(self, delays: Counter[int], peak: Peak) -> None:
        self.sums: Counter[str] = Counter()
        self.delays = delays.copy()  # as they stood at its start
        self.peak = peak


class StepMonitor:
    """Measures the steps of one model on this rank."""

    def __init__(self, communicator: Communicator, config: Config) -> None:
        self._by_param: Counter[tuple[int, ...]] | None = None
        self._device, self._group_state = communicator.device, communicator.group_state
        self._sequence_ranks, self._scales_loss = config.sequence_parallel_size, config.scales_loss
        self._coordinator = communicator.coordinator
        self._channel = channel = communicator.coordinator.channel
        self._arrivals = stragglers.Arrivals(0) if channel is None else channel.arrivals
        # Without this around a library's collective, the ranks that wait there would seem busy.
        self.waiting = self._arrivals.waiting
        self._windows: dict[Hashable, Window] = {None: self._new_window()}
        self._steps, self._skip_finders = 0, set[weakref.WeakMethod[Any]]()
        # The steps in which rank 0 looks for a slow rank, and the ranks that it has logged.
        self._watched, self._named = self._new_window(), set[int]()
        # The running step.
        self._start: float | None = None
        self._clocks = self._read_clocks()
        self._flops, self._tokens = 0.0, list[int | Readback]()
        # The group's forwards by the latest step, and the optimizers that have taken part in it.
        self._forwards, self._optimizers = -1, weakref.WeakSet[Any]()
        # The finished steps' seconds and tokens, where those are still on their way.
        self._uncounted: deque[tuple[float, list[int | Readback]]] = deque()

    def take_slices(self) -> None:
        """Note that the script gives each rank only its own slice of the sequences."""
        self._sequence_ranks = 1

    def count_batch(self, arguments: Mapping[str, Any]) -> None:
        """Note a training forward with these arguments."""
        if self._start is None:
            self._restart()
        # A model that no optimizer steps must not pile these up.
        if len(self._tokens) < _MOST_FORWARDS:
            self._tokens += _tokens_in(arguments)

    def count_graph(self, flops: GraphFlops, inputs: Sequence[Any], params: Sequence[int]) -> None:
        """Note the call of a graph that reads these parameters."""
        self._flops += flops.total(inputs)
        if self._by_param is not None and not _torch.in_backward():
            for at, count in flops.by_handle(inputs).items():
                own = params if at is None else [param_id_of(inputs[at]) % PARAM_IDS_PER_MODEL]
                self._by_param[tuple(own)] += count  # type: ignore[assignment]

    def profile_into(self, by_param: Counter[tuple[int, ...]] | None) -> None:
        """From now on, add the forwards' FLOPs to this counter by the parameters involved."""
        self._by_param = by_param

    def watch_skips(self, read_norms: Callable[..., None]) -> None:
        """Take the method with which an optimizer finds the steps that the GPU has skipped."""
        self._skip_finders.add(weakref.WeakMethod(read_norms))

    def count_skip(self) -> None:
        """Note that a step has turned out to be skipped."""
        self._add({"skipped": 1})

    def count_step(self, optimizer: object) -> None:
        """Note an optimizer's step. Those of several optimizers after one backward are one."""
        if self._forwards != self._group_state.forwards or optimizer in self._optimizers:
            self._forwards = self._group_state.forwards
            self._optimizers.clear()
            self._end_step()
        self._optimizers.add(optimizer)

    def read(self, reader: Hashable = None, *, knows_flops: bool = True) -> dict[str, Any]:
        """Return the metrics of the steps since this reader's latest call, and start anew."""
        self._count_arrived()
        for read_norms in filter(None, (finder() for finder in self._skip_finders)):
            read_norms(wait=False)
        window = self._windows.get(reader) or self._new_window()
        self._windows[reader], sums = Window(self._arrivals.delays, window.peak), window.sums
        found: dict[str, Any] = {"steps": sums["steps"]}
        if sums["timed"]:
            found["step_seconds"] = sums["seconds"] / sums["timed"]
        if sums["token_seconds"]:
            found["tokens_per_second"] = sums["tokens"] / sums["token_seconds"]
        if sums["flops"] and sums["seconds"] and knows_flops:
            found["flops_per_second"] = sums["flops"] / sums["seconds"]
            if (most := peak_flops(self._device)) is not None:
                found["mfu"] = found["flops_per_second"] / most
        if (nbytes := window.peak.take()) is not None:
            found["peak_bytes"] = nbytes
        found |= {"compile_seconds": float(sums["compile"]), "wait_seconds": float(sums["wait"])}
        if sums["steps"] and (slowest := self._slowest(window)):
            found["slowest_rank"] = self._coordinator.ranks[slowest[0]]
        # A GPU may still be working on the latest step, whose end the next one's time must cover.
        if self._device.type == "cpu" and self._forwards == self._group_state.forwards:
            self._restart()
        # A GradScaler skips a step without a trace.
        if self._skip_finders or not self._scales_loss:
            found["skipped_steps"] = sums["skipped"]
        return found

    def _new_window(self) -> Window:
        return Window(self._arrivals.delays, Peak(self._device))

    def _restart(self) -> None:
        self._start, self._clocks = time.monotonic(), self._read_clocks()

    def _read_clocks(self) -> tuple[float, float]:
        return _torch.compile_clock.seconds, self.waiting.seconds

    def _end_step(self) -> None:
        start, (compiled, waited) = self._start, self._clocks
        self._restart()
        self._steps += 1
        sums: dict[str, float] = {"steps": 1}
        if start is not None and self._start is not None:
            sums |= {"timed": 1, "seconds": self._start - start, "flops": self._flops}
            sums |= {"compile": self._clocks[0] - compiled, "wait": self._clocks[1] - waited}
            if self._tokens:
                self._uncounted.append((sums["seconds"], self._tokens))
        self._flops, self._tokens = 0.0, []
        self._add(sums)
        self._count_arrived()
        if self._steps == 1:
            # The ranks' starts are apart for reasons that do not last.
            self._watched = self._new_window()
            self._windows[None].delays = self._watched.delays
        elif self._steps % _SLOW_STEPS == 0:
            self._name_slow_rank()

    def _name_slow_rank(self) -> None:
        window, self._watched = self._watched, self._new_window()
        if self._channel is None or self._channel.rank or not (slowest := self._slowest(window)):
            return
        (position, delay), seconds = slowest, window.sums["seconds"] - window.sums["compile"]
        if 0 < _SLOW_SHARE * seconds < delay and position not in self._named:
            self._named.add(position)
            _logger.warning(
                f"Rank {self._coordinator.ranks[position]} on host "
                f"{self._channel.watchdog.host_of(position)} has kept the others waiting for "
                f"{delay:.3g} s of the last {window.sums['steps']} steps' {seconds:.3g} s. Look at "
                "its data loading, its share of the work, and its host's other processes."
            )

    def _slowest(self, window: Window) -> tuple[int, float] | None:
        delays = self._arrivals.delays - window.delays
        return stragglers.slowest(delays, len(self._coordinator.ranks)) if delays else None

    def _add(self, sums: Mapping[str, float]) -> None:
        for window in (self._watched, *self._windows.values()):
            window.sums.update(sums)

    def _count_arrived(self) -> None:
        while self._uncounted:
            seconds, counts = self._uncounted[0]
            if not all(isinstance(count, int) or count.is_ready for count in counts):
                return
            tokens = sum(count if isinstance(count, int) else count.read() for count in counts)
            self._add({"tokens": tokens / self._sequence_ranks, "token_seconds": seconds})
            self._uncounted.popleft()


def _tokens_in(arguments: Mapping[str, Any]) -> Iterator[int | Readback]:
    """Count the tokens of each sequence among a forward's arguments, without its padding."""
    tensors = {n: v for n, v in arguments.items() if type(v) is Tensor and v.dim() > 1}
    sequences = {
        name.removesuffix(kind): tensor
        for name, tensor in tensors.items()
        for kind in ("input_ids", "inputs_embeds")
        if name.endswith(kind)
    }
    # A model of the script's own may have any name for its ids.
    first = next(iter(tensors.values()), None)
    if not sequences and first is not None and first.dim() == 2 and first.dtype in _ID_DTYPES:
        sequences = {"": first}
    for prefix, sequence in sequences.items():
        if not is_per_token(mask := tensors.get(prefix + MASK), sequence):
            yield sequence.shape[:2].numel()
        else:
            yield Readback(mask.count_nonzero()) if mask.is_cuda else int(mask.count_nonzero())
