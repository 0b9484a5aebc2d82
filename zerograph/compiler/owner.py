"""The owner of one model's shards, runtime and schedules."""

import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NoReturn

from torch import Tensor, fx, nn

from zerograph.compiler.markers import describe
from zerograph.config import Config
from zerograph.errors import UnsupportedError
from zerograph.layout import Layout
from zerograph.passes.ir import Context
from zerograph.passes.pipeline import plan, plan_fallback
from zerograph.runtime.communicator import Communicator
from zerograph.runtime.core import Runtime
from zerograph.runtime.handles import TICKETS_PER_MODEL
from zerograph.runtime.program import Program
from zerograph.runtime.shards import Sharder
from zerograph.schedule.nodes import Direction, Kernel, Schedule

_numbers = itertools.count()
_owners: weakref.WeakValueDictionary[int, "Owner"] = weakref.WeakValueDictionary()


class Tap:
    """What Dynamo sees of a parameter."""

    def __init__(self, param: int, handle: Tensor, description: str) -> None:
        self.param = param
        self.handle = handle
        self.description = description


class Owner:
    """Everything that zerograph keeps for one model. It dies with the model."""

    def __init__(
        self,
        config: Config,
        layout: Layout,
        params: Sequence[nn.Parameter],
        communicator: Communicator,
        sharder: Sharder,
    ) -> None:
        number = next(_numbers)
        _owners[number] = self
        self.config = config
        self.params = params
        self.sharder = sharder
        self.runtime = Runtime(number, layout, params, communicator, config.prefetch + 1)
        self.taps = [
            Tap(param, self.runtime.handles.of(param), describe(slot, communicator.device))
            for param, slot in enumerate(layout.slots)
        ]
        self.epoch = 0
        self.in_forward = False
        self.read_eagerly: set[int] = set()
        self._programs: dict[Hashable, Program] = {}
        self._fallbacks: dict[frozenset[int], dict[Direction, Schedule]] = {}
        self.refresh()

    def refresh(self) -> None:
        """Catch up with changes of `requires_grad`."""
        runtime = self.runtime
        trainable = frozenset(p for p, master in enumerate(self.params) if master.requires_grad)
        for param in trainable ^ runtime.trainable:
            if param in trainable:
                self.sharder.widen(self.params[param], runtime.layout.slots[param])
            self.taps[param].handle = runtime.handles.of(param)
        runtime.trainable = trainable
        if trainable not in self._fallbacks:
            self._fallbacks[trainable] = {
                direction: plan_fallback(self._context(direction))
                for direction in ("forward", "backward")
            }
        runtime.fallbacks = self._fallbacks[trainable]

    def program(
        self,
        key: Hashable,
        direction: Direction,
        bind: Callable[[], fx.Graph],
        build_kernel: Callable[[fx.GraphModule], Kernel],
    ) -> Program:
        """The program for one graph with one set of parameters, planned on first use."""
        key = key, self.runtime.trainable
        if key not in self._programs:
            schedule = plan(bind(), self._context(direction), build_kernel)
            self._programs[key] = Program(schedule, self.runtime.layout)
        return self._programs[key]

    def invalidate(self) -> None:
        """Drop every schedule and every gathered weight."""
        self.epoch += 1
        self._programs.clear()
        self._fallbacks.clear()
        self.read_eagerly.clear()
        self.runtime.reset()
        self.refresh()

    def _context(self, direction: Direction) -> Context:
        return Context(self.runtime.layout, direction, self.config.prefetch, self.runtime.trainable)

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise UnsupportedError(
            "A compiled model cannot be copied or pickled. Copy it before zerograph.compile, "
            "or save zerograph.full_state_dict(model)."
        )


def owners() -> list[Owner]:
    """The owners of all living models."""
    return list(_owners.values())


def owner_of(tickets: Iterable[int]) -> tuple[Owner, tuple[int, ...]]:
    """The owner and the parameters that these tickets name."""
    numbers, params = zip(*(divmod(ticket, TICKETS_PER_MODEL) for ticket in tickets), strict=True)
    if len(set(numbers)) > 1:
        raise UnsupportedError(
            "Two compiled models call into each other. Put both in one nn.Module and compile that."
        )
    return _owners[numbers[0]], params
