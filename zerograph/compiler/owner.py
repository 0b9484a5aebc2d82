"""The owner of one model's shards, runtime and schedules."""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from zerograph.compiler.cuts import Cuts
from zerograph.compiler.markers import describe
from zerograph.compiler.progress import CompileLog
from zerograph.errors import OffloadError, UnsupportedError
from zerograph.passes.planner import Cut, Planner
from zerograph.runtime.communicator import Communicator
from zerograph.runtime.core import Runtime
from zerograph.runtime.handles import TICKETS_PER_MODEL
from zerograph.runtime.headroom import Headroom
from zerograph.runtime.lockstep import Lockstep
from zerograph.runtime.offload import housing
from zerograph.runtime.program import Program
from zerograph.runtime.shards import Sharder, as_sharded
from zerograph.schedule.agenda import Errand
from zerograph.schedule.nodes import Direction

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
        planner: Planner,
        params: Sequence[nn.Parameter],
        communicator: Communicator,
        lockstep: Lockstep,
        sharder: Sharder,
    ) -> None:
        number = next(_numbers)
        _owners[number] = self
        self.config = planner.config
        self.planner = planner
        self.layout = planner.layout
        self.params = params
        self.sharder = sharder
        self.runtime = Runtime(
            number,
            planner.layout,
            params,
            communicator,
            lockstep,
            self.config,
            planner.fallback,
            functools.partial(Owner._measure, weakref.proxy(self)),
        )
        self.taps = [
            Tap(param, self.runtime.handles.of(param), describe(slot, communicator.device))
            for param, slot in enumerate(planner.layout.slots)
        ]
        self.compile_log = CompileLog(communicator.rank)
        self.epoch = 0
        self.in_forward = False
        # Where the units come from that follow a forward graph. A recomputed block's go backward.
        self.heading: Direction = "forward"
        # The whole copies that the user has at present, by parameter.
        self.lent: dict[int, nn.Parameter] = {}
        # Each raises if a forward must not run now. One that returns true has done its job.
        self.guards: list[Callable[[], bool]] = []
        self.read_eagerly: set[int] = set()
        # How many tensors of a master's size the optimizer keeps, once it has stepped.
        self.optimizer_states: int | None = None
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        # Those that keep some of an optimizer's state to themselves, until they `fold` it back.
        self.keepers: weakref.WeakSet[Any] = weakref.WeakSet()
        # Why the masters and the optimizer's state no longer belong together.
        self.damage: str | None = None
        self._headroom = Headroom(communicator) if self.config.memory_budget == "auto" else None
        self.cuts = Cuts(planner.layout)
        self._programs: dict[Cut, Program] = {}
        self.refresh()

    def refresh(self) -> None:
        """Catch up with changes of `requires_grad`."""
        runtime = self.runtime
        trainable = frozenset(p for p, master in enumerate(self.params) if master.requires_grad)
        for param in trainable ^ runtime.trainable:
            if param in trainable:
                master, slot = self.params[param], runtime.layout.slots[param]
                self.sharder.widen(master, slot)
                housing.move(
                    [master], slot.home.master, housing.folder_of(self.config, masters=True)
                )
            self.taps[param].handle = runtime.handles.of(param)
        if trainable != runtime.trainable:
            runtime.reducer.trainable = self.planner.trainable = trainable

    def together(self, doing: str, facts: Mapping[str, str] | None = None) -> None:
        """Wait until all ranks are doing this. Raise on all if they differ in one of the facts."""
        self.runtime.lockstep.together(doing, self.config.timeout, facts)

    def reshard(self, param: int, tensor: Any) -> Any:
        """Shard a DTensor of the parameter's shape as the parameter is. Return all else as it is.

        That is collective for one that is sharded on another dimension, as in a state dict that
        each rank saved under another persistence threshold or an earlier release.
        """
        slot = self.layout.slots[param]
        if not isinstance(tensor, DTensor) or as_sharded(slot, tensor) is slot or not slot.sharded:
            return tensor
        if (tensor.shape, tensor.device_mesh.shape) != (slot.shape, (slot.spread.shards.size,)):
            return tensor
        self.together("loading shards of another dimension", {"The parameter": f"'{slot.name}'"})
        return self.sharder.distribute(self.sharder.whole(tensor, slot), slot)

    def run_guards(self) -> None:
        """Raise if the weights must not be used now."""
        self.guards = [guard for guard in self.guards if not guard()]

    def require_sound(self) -> None:
        """Raise if an optimizer step has failed half-way."""
        if self.damage is not None:
            raise OffloadError(self.damage)

    def fold_states(self) -> None:
        """Make each optimizer's `state` show all that there is."""
        for keeper in self.keepers:
            keeper.fold()

    def measure_budget(self) -> None:
        """Under `"auto"`, set the budget once an optimizer has stepped."""
        if self._headroom is not None and self.optimizer_states is not None:
            communicator = self.runtime.communicator
            communicator.roll.take(Errand("measure", communicator.model))
            self._measure()

    def _measure(self) -> None:
        # This rank may have served another's measurement while it waited for its own.
        if self._headroom is None:
            return
        headroom, self._headroom = self._headroom, None
        # Other models' plans have claims on memory that they may not have allocated yet.
        plans = [owner.planner.plan() for owner in owners()]
        promised = sum(sum(plan.shares) for plan in plans if plan.budget is not None)
        self.planner.spend_headroom(headroom.agree(promised))

    def program(self, cut: Cut) -> Program:
        """The program for one graph with one set of parameters, under the plan in force."""
        schedule = self.planner.schedule(cut, self.runtime.coalescing)
        if cut not in self._programs or self._programs[cut].schedule is not schedule:
            self._programs[cut] = Program(schedule)
        return self._programs[cut]

    def invalidate(self) -> None:
        """Drop every schedule and every gathered weight."""
        self.epoch += 1
        self.planner.forget()
        self._programs.clear()
        self.read_eagerly.clear()
        self.runtime.reset()
        self.refresh()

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
