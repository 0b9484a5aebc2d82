"""Handles, the one-element tensors that stand for parameters in graphs and in autograd.

A handle holds a parameter id, which names its model and its parameter. Since that is a value and
not a constant, one compiled graph can run every block, and every model, of the same shape.
"""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from zerograph import _torch
from zerograph.coordination.requests import Phase
from zerograph.errors import RankMismatchError
from zerograph.offload import storage_tiers
from zerograph.runtime.masters import Masters
from zerograph.runtime.reduce_scatter import Reducer
from zerograph.sharding.layout import ON_DEVICE

PARAM_IDS_PER_MODEL = 1 << 24


def is_handle(value: object) -> bool:
    """Whether this is a handle itself. A copy that autograd saved has only the parameter id."""
    return hasattr(value, "zerograph_param_id")


def param_id_of(handle: Tensor) -> int:
    known: int | None = vars(handle).get("zerograph_param_id")
    return int(handle.item()) if known is None else known


def _mark(handle: Tensor) -> Tensor:
    vars(handle)["zerograph_param_id"] = int(handle.item())
    return handle


class _HandleFunction(torch.autograd.Function):
    """Makes a handle descend from its parameter, so that autograd knows what is asked for."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor, param_id: Tensor, param: int, handles: Any) -> Any:
        ctx.set_materialize_grads(False)
        ctx.param, ctx.handles = param, handles
        # The second output puts this node on the device's autograd thread, behind the model's.
        return param_id.clone(), torch.empty(0, device=parameter.device)

    @staticmethod
    def backward(ctx: Any, *_: Tensor | None) -> Any:
        handles = ctx.handles()
        return None if handles is None else handles.collect(ctx.param), None, None, None


def _on_gradient(alive: Callable[[], "Handles | None"], param: int, gradient: Any) -> Tensor | None:
    handles = None if gradient is None else alive()
    return None if handles is None else handles.divert(param, gradient)


class Handles:
    """Makes one model's handles, and finds out which gradients a backward asks for."""

    def __init__(
        self,
        model_number: int,
        masters: Masters,
        reducer: Reducer,
        finish_reductions: Callable[[], None],
        add_gradient: Callable[[int, Tensor], None],
    ) -> None:
        self._specs, self._params = masters.layout.specs, masters.params
        self._reducer, self._group_state = reducer, masters.communicator.group_state
        self._finish_reductions = weakref.WeakMethod(finish_reductions)
        self._add_gradient = weakref.WeakMethod(add_gradient)
        # The means that are on their way through autograd to their parameters.
        self._returned: dict[int, Tensor] = {}
        # A weak reference to the engine's method that returns the factor which the loss lacks.
        self._missing_scale: Callable[[], Callable[[], float] | None] = lambda: None
        # Whether other ranks may yet add to the gradients that are kept for autograd.
        self._incomplete = False
        ids = [model_number * PARAM_IDS_PER_MODEL + param for param in range(len(self._params))]
        self._frozen = [_mark(torch.tensor([n], dtype=torch.float64, device="cpu")) for n in ids]
        self._attached: dict[int, Tensor] = {}
        self._accumulators: dict[int, Any] = {}
        # The autograd nodes from before `relink`, for as long as some forward's graph holds them.
        self._former: dict[int, weakref.WeakSet[Any]] = defaultdict(weakref.WeakSet)

    def of(self, param: int) -> Tensor:
        """Return the parameter's handle, which requires a gradient if the parameter does."""
        parameter = self._params[param]
        if not parameter.requires_grad:
            return self._frozen[param]
        if param not in self._attached:
            alive = weakref.ref(self)
            with torch.inference_mode(False), torch.enable_grad():
                handle, _ = _HandleFunction.apply(parameter, self._frozen[param], param, alive)
                self._attached[param] = _mark(handle)
                accumulator = self._accumulators[param] = handle.grad_fn.next_functions[0][0]
            _torch.accumulate_locally(parameter, accumulator)
            _torch.set_first_gradient_hook(parameter, functools.partial(_on_gradient, alive, param))
            if (spec := self._specs[param]).placement != ON_DEVICE:
                accumulator.register_hook(lambda *_: storage_tiers.place_gradient(parameter, spec))
        return self._attached[param]

    def relink(self, param: int) -> Tensor:
        """Make a new handle. A plain parameter's `AccumulateGrad` changes with its device."""
        if param in self._attached:
            self._former[param].add(self._attached.pop(param).grad_fn)
        return self.of(param)

    def close(self) -> None:
        """Let go of the parameters' autograd nodes, which remember their shapes."""
        for param in self._attached:
            _torch.set_first_gradient_hook(self._params[param], None)
            _torch.forget_accumulator(self._params[param])
        self._attached.clear()
        self._accumulators.clear()

    def sent(self, params: Iterable[int]) -> list[int]:
        """List those of the parameters whose gradients the running backward asks of this rank.

        Gradients normally go straight into `p.grad`. For `autograd.grad`, and for a parameter with
        hooks, the handle's autograd node returns them instead.
        """
        kept = []
        for param in params:
            parameter = self._params[param]
            try:
                asked, for_autograd_grad = self._is_reached(param), False
            except RuntimeError:
                asked = for_autograd_grad = self._reducer.in_autograd_grad = True
            if asked and parameter.requires_grad:
                kept.append(param)
                if for_autograd_grad or any(_torch.gradient_hooks(parameter)):
                    self._reducer.return_through_autograd(param, is_asked=for_autograd_grad)
                    self._incomplete = True
        return kept if self._group_state.weight else []

    def scale_by(self, factor: Callable[[], float]) -> None:
        """Multiply each backward's gradients by what this method returns then."""
        self._missing_scale = weakref.WeakMethod(factor)

    def weight(self) -> float:
        """Return the factor on the running backward's gradients, from `join` and from an engine."""
        factor = None if self._reducer.in_autograd_grad else self._missing_scale()
        return self._group_state.weight * (1.0 if factor is None else factor())

    def wanted(self, gradients: Mapping[int, Tensor]) -> dict[int, Tensor]:
        """Return the gradients to reduce, times their `weight`."""
        dense = {param: gradients[param].detach().to_dense() for param in self.sent(gradients)}
        weight = self.weight()
        return dense if weight == 1 else {param: g * weight for param, g in dense.items()}

    def collect(self, param: int) -> Tensor | None:
        """Return the parameter's mean gradient for autograd, once every rank has contributed."""
        reducer, coordinator = self._reducer, self._group_state.coordinator
        if param in reducer.for_autograd and self._incomplete:
            self._incomplete = False
            with coordinator.at(Phase.DELIVERY):
                if finish_reductions := self._finish_reductions():
                    finish_reductions()
                coordinator.barrier()
        reducer.autograd_grad_params.discard(param)
        gradient = reducer.for_autograd.pop(param, None)
        # Autograd takes a view of the gradient, which no tensor subclass can intercept.
        if gradient is not None:
            gradient = self._returned[param] = _torch.at_its_rows(gradient)
        return gradient

    def divert(self, param: int, gradient: Tensor) -> Tensor | None:
        """Send a gradient that reaches the parameter past its handle to the reducer.

        It comes from a use of a plain parameter outside the forward, or from a custom autograd
        function. The result is what autograd should go on with.
        """
        mean = self._returned.pop(param, None)
        add_gradient = self._add_gradient()
        if isinstance(gradient, DTensor) or gradient is mean or add_gradient is None:
            return None
        add_gradient(param, gradient if mean is None else gradient.to_dense() - mean)
        if param not in self._reducer.for_autograd:

            def drop(_: Any) -> tuple[None]:
                hook.remove()
                return (None,)

            hook = self._accumulators[param].register_prehook(drop)
            return None
        own = self.collect(param)
        self._returned.pop(param, None)
        if own is None:
            return torch.zeros_like(self._params[param]) if mean is None else mean
        return own.to(gradient.dtype) if mean is None else mean + own

    def deliver_leftovers(self) -> None:
        """Run the hooks of parameters that only other ranks' backwards reached."""
        reducer = self._reducer
        left = {param: g for param, g in sorted(reducer.for_autograd.items()) if g is not None}
        unreachable = sorted(reducer.autograd_grad_params & left.keys())
        self._returned.clear()
        reducer.for_autograd.clear()
        reducer.autograd_grad_params.clear()
        if unreachable:
            raise RankMismatchError(
                "On another rank, autograd.grad asks for the gradient of "
                f"'{self._specs[unreachable[0]].name}', which the loss of rank {dist.get_rank()} "
                "does not reach, so its shard would be lost. Use backward(inputs=...)."
            )
        for param, gradient in left.items():
            mean = self._returned[param] = _torch.at_its_rows(gradient)
            self._params[param].backward(mean)

    def _is_reached(self, param: int) -> bool:
        if _torch.will_execute(self._accumulators[param]):
            return True
        former = self._former.get(param, ())
        return any(_torch.will_execute(node.next_functions[0][0]) for node in former)
