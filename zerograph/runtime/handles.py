"""Handles: the tiny tensors that stand for parameters in graphs and in autograd.

A handle holds a ticket, which names its model and its parameter. Since that is a value and not
a constant, one compiled graph serves every block, and every model, of the same shape.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from zerograph import _torch
from zerograph.coordination import desync
from zerograph.coordination.group_state import Lockstep
from zerograph.coordination.requests import Phase
from zerograph.errors import RankMismatchError
from zerograph.offload import storage_tiers
from zerograph.runtime.reduce_scatter import Reducer
from zerograph.sharding.layout import Layout
from zerograph.sharding.placement import ON_DEVICE

TICKETS_PER_MODEL = 1 << 24


def is_handle(value: object) -> bool:
    """Whether this is a handle itself. A copy that autograd saved has only the ticket."""
    return hasattr(value, "is_zerograph_handle")


def ticket_of(handle: Tensor) -> int:
    """The ticket in a handle."""
    return int(handle.item())


def _mark(handle: Tensor) -> Tensor:
    vars(handle)["is_zerograph_handle"] = True
    return handle


class _Link(torch.autograd.Function):
    """Makes a handle descend from its parameter, so that autograd knows what is asked for."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor, ticket: Tensor, param: int, handles: Any) -> Any:
        ctx.set_materialize_grads(False)
        ctx.param, ctx.handles = param, handles
        # The second output puts this node on the device's autograd thread, behind the model's.
        return ticket.clone(), torch.empty(0, device=parameter.device)

    @staticmethod
    def backward(ctx: Any, *_: Tensor | None) -> Any:
        handles = ctx.handles()
        return None if handles is None else handles.collect(ctx.param), None, None, None


class Handles:
    """One model's handles."""

    def __init__(
        self,
        model_number: int,
        layout: Layout,
        params: Sequence[Tensor],
        reducer: Reducer,
        lockstep: Lockstep,
    ) -> None:
        first = model_number * TICKETS_PER_MODEL
        self._params = params
        self._slots = layout.slots
        self._reducer = reducer
        self._lockstep = lockstep
        # Whether other ranks may yet add to the diverted gradients.
        self._incomplete = False
        self._frozen = [
            _mark(torch.tensor([first + param], dtype=torch.float64, device="cpu"))
            for param in range(len(params))
        ]
        self._linked: dict[int, Tensor] = {}
        self._accumulators: dict[int, Any] = {}
        # The links from before `relink`, for as long as some forward's graph holds them.
        self._former: dict[int, weakref.WeakSet[Any]] = defaultdict(weakref.WeakSet)

    def of(self, param: int) -> Tensor:
        """The parameter's handle, which requires a gradient if the parameter does."""
        parameter = self._params[param]
        if not parameter.requires_grad:
            return self._frozen[param]
        if param not in self._linked:
            with torch.inference_mode(False), torch.enable_grad():
                handle, _ = _Link.apply(parameter, self._frozen[param], param, weakref.ref(self))
                self._linked[param] = _mark(handle)
                accumulator = self._accumulators[param] = handle.grad_fn.next_functions[0][0]
            _torch.accumulate_locally(parameter, accumulator)
            if (slot := self._slots[param]).home != ON_DEVICE:
                accumulator.register_hook(lambda *_: storage_tiers.house_gradient(parameter, slot))
        return self._linked[param]

    def relink(self, param: int) -> Tensor:
        """A new handle. A plain parameter gets a new accumulator when its data changes device."""
        if param in self._linked:
            self._former[param].add(self._linked.pop(param).grad_fn)
        return self.of(param)

    def sent(self, params: Iterable[int]) -> list[int]:
        """Of these gradients, those that the running backward asks of this rank.

        They normally go straight into `p.grad`. For `autograd.grad`, and for a parameter with
        hooks, they are diverted to the link, which hands them to autograd.
        """
        kept = []
        for param in params:
            parameter = self._params[param]
            try:
                asked, answer = self._is_reached(param), False
            except RuntimeError:
                asked = answer = self._reducer.answering = True
            if asked and parameter.requires_grad:
                kept.append(param)
                if answer or any(_torch.gradient_hooks(parameter)):
                    self._reducer.divert(param, answer=answer)
                    self._incomplete = True
        return kept if self._lockstep.weight else []

    def wanted(self, gradients: Mapping[int, Tensor]) -> dict[int, Tensor]:
        """The gradients to send, with the weight of this rank's batch."""
        weight = self._lockstep.weight
        dense = {param: gradients[param].detach().to_dense() for param in self.sent(gradients)}
        return dense if weight == 1 else {param: g * weight for param, g in dense.items()}

    def collect(self, param: int) -> Tensor | None:
        """The parameter's diverted gradient, with every rank's part in it."""
        reducer, roll = self._reducer, self._lockstep.roll
        if param in reducer.diverted and self._incomplete:
            self._incomplete = False
            with roll.at(Phase.DELIVERY):
                reducer.finish()
                roll.meet()
        reducer.answers.discard(param)
        gradient = reducer.diverted.pop(param, None)
        # Autograd takes a view of it, out of any subclass's sight.
        return None if gradient is None else _torch.at_its_rows(gradient)

    def deliver_leftovers(self) -> None:
        """Run the hooks of parameters that only other ranks' backwards reached."""
        reducer = self._reducer
        left = {param: g for param, g in sorted(reducer.diverted.items()) if g is not None}
        unanswered = sorted(reducer.answers & left.keys())
        reducer.diverted.clear()
        reducer.answers.clear()
        if unanswered:
            name = self._slots[unanswered[0]].name
            raise RankMismatchError(desync.unanswered(name, dist.get_rank()))
        for param, gradient in left.items():
            self._params[param].backward(_torch.at_its_rows(gradient))

    def _is_reached(self, param: int) -> bool:
        if _torch.will_execute(self._accumulators[param]):
            return True
        former = self._former.get(param, ())
        return any(_torch.will_execute(link.next_functions[0][0]) for link in former)
