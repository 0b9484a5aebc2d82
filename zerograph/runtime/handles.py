"""Handles: the tiny tensors that stand for parameters in graphs and in autograd.

A handle holds a ticket, which names its model and its parameter. Since that is a value and not
a constant, one compiled graph serves every block, and every model, of the same shape.
"""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from zerograph import _torch
from zerograph.runtime.reducer import Reducer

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
    def forward(ctx: Any, parameter: Tensor, ticket: Tensor, param: int, reducer: Any) -> Any:
        ctx.set_materialize_grads(False)
        ctx.param, ctx.reducer = param, reducer
        # The second output puts this node on the device's autograd thread, behind the model's.
        return ticket.clone(), torch.empty(0, device=parameter.device)

    @staticmethod
    def backward(ctx: Any, *_: Tensor | None) -> Any:
        reducer, gradient = ctx.reducer(), None
        if reducer is not None and ctx.param in reducer.diverted:
            reducer.finish()
            gradient = reducer.diverted.pop(ctx.param)
        return gradient, None, None, None


class Handles:
    """One model's handles."""

    def __init__(self, model_number: int, params: Sequence[Tensor], reducer: Reducer) -> None:
        first = model_number * TICKETS_PER_MODEL
        self._params = params
        self._reducer = reducer
        self._frozen = [
            _mark(torch.tensor([first + param], dtype=torch.float64, device="cpu"))
            for param in range(len(params))
        ]
        self._linked: dict[int, Tensor] = {}
        self._accumulators: dict[int, Any] = {}

    def of(self, param: int) -> Tensor:
        """The parameter's handle, which requires a gradient if the parameter does."""
        parameter = self._params[param]
        if not parameter.requires_grad:
            return self._frozen[param]
        if param not in self._linked:
            with torch.inference_mode(False), torch.enable_grad():
                handle, _ = _Link.apply(
                    parameter, self._frozen[param], param, weakref.ref(self._reducer)
                )
                self._linked[param] = _mark(handle)
                self._accumulators[param] = handle.grad_fn.next_functions[0][0]
        return self._linked[param]

    def wanted(self, gradients: Mapping[int, Tensor]) -> dict[int, Tensor]:
        """Keep the gradients that the running backward asks for.

        They normally go straight into `p.grad`. For `autograd.grad`, and for a parameter with
        hooks, they are diverted to the link, which hands them to autograd.
        """
        kept = {}
        for param, gradient in gradients.items():
            parameter = self._params[param]
            try:
                asked = _torch.will_execute(self._accumulators[param])
                divert = any(_torch.gradient_hooks(parameter))
            except RuntimeError:
                asked = divert = True
            if asked and parameter.requires_grad:
                kept[param] = gradient.detach().to_dense()
                if divert:
                    self._reducer.diverted.setdefault(param, None)
        return kept
