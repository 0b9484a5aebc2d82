"""How the ranks agree on a model's budget for kept and postponed units, when it is not given."""

import socket
from typing import Any

import torch

from zerograph.coordination.requests import CollectiveRequest
from zerograph.memory import device as devices
from zerograph.memory.choose import choose
from zerograph.memory.meter import MemoryMeter
from zerograph.planning.planner import Planner
from zerograph.runtime.core import MemoryHooks, Runtime

# The rest of what `"auto"` finds free is for fragments, longer sequences, and other processes.
_SHARE_SPENT = 0.8


class MeasuredBudget(MemoryHooks):
    """A budget that each rank proposes from its own memory. All take the smallest."""

    def __init__(self, planner: Planner, runtime: Runtime) -> None:
        self.planner, self.runtime = planner, runtime
        self.coordinator = runtime.group_state.coordinator
        self.has_stepped = False
        runtime.attach_memory(self)

    def request_exchange(self) -> None:
        """Make all ranks call `exchange`. Those that do not ask for it shadow the request."""
        self.coordinator.take(CollectiveRequest("measure", self.runtime.communicator.model))
        self.exchange()

    def begin_forward(self, module: Any, inputs: Any, *, training: bool) -> None:
        """Note that an outermost forward begins, before its schedule does."""

    def end_forward(self) -> None:
        """Note that the forward's schedule has ended."""

    def before_update(self) -> None:
        """Note that an optimizer step is about to change the masters."""

    def after_update(self, *, has_state: bool) -> None:
        """Note that the step has ended, and whether any step has made the optimizer's state."""
        self.has_stepped = has_state


class AutoBudget(MeasuredBudget):
    """`memory_budget="auto"` without a limit: what the first step has left free, measured once."""

    def __init__(self, planner: Planner, runtime: Runtime) -> None:
        super().__init__(planner, runtime)
        self._meter: MemoryMeter | None = MemoryMeter(runtime.communicator.device)
        self._before = self._meter.allocated()

    def begin_forward(self, module: Any, inputs: Any, *, training: bool) -> None:
        if training and self.has_stepped and self._meter is not None:
            self.request_exchange()

    def exchange(self) -> None:
        # This rank may have shadowed another's request while it waited for its own.
        if (meter := self._meter) is None:
            return
        self._meter, device = None, self.runtime.communicator.device
        # The first step ran without the optimizer's state, so its rise comes on top of that.
        rise = max(0, meter.read().peak - self._before)
        card = torch.cuda.get_device_properties(device).uuid if device.type == "cuda" else None
        own = devices.cached_bytes(device) - rise - self._promised()
        report = (socket.gethostname(), str(card)), devices.free_bytes(device), own
        reports = self.coordinator.all_gather_object(report)
        places = [place for place, _, _ in reports]
        free = [shared // places.count(place) + own for place, shared, own in reports]
        self.planner.set_budget(auto_budget(self.planner, min(free)))

    def _promised(self) -> int:
        """Return the budgets of the group's other models, which may not be allocated yet."""
        plans = (runtime.planned for runtime in self.coordinator.models.values())
        return sum(sum(plan.shares) for plan in plans if plan.budget is not None)


def auto_budget(planner: Planner, free: int) -> int:
    """Return the budget that `"auto"` stands for, if a step without one leaves so much free."""
    spare = choose([], _SHARE_SPENT * free).free.min()
    return sum(planner.plan().shares) + max(0, int(spare))
