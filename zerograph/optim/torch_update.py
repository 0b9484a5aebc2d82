"""`TorchUpdate`, which runs an optimizer's own loop on the shards, and shards its state."""

import contextlib
import inspect
import weakref
from collections import ChainMap
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer

from zerograph import _torch
from zerograph.capture.lookup import RetiredParameter, current
from zerograph.coordination.requests import Phase
from zerograph.errors import CheckpointError
from zerograph.optim.update import (
    Member,
    Step,
    Update,
    in_slices,
    is_elementwise,
    managed_step,
    member_slices,
    members_of,
    parameters_of,
    slice_elements,
    twin_of,
)
from zerograph.sharding.footprint import OptimizerFootprint
from zerograph.sharding.layout import ParamSpec
from zerograph.state import ZeroState, lookup, zero_states
from zerograph.tensors.local_ops import is_aligned
from zerograph.tensors.sharded_tensor import ShardedTensor

Closure = Callable[[], Any] | None

# What messages call a step.
STEP = "an optimizer step"
_NEED_WHOLE_TENSORS = "LBFGS", "SparseAdam"
# Another library's class of this name, or a subclass with its own step, may compute anything.
_KNOWN_STEPS_ONLY = "Muon", "Adafactor", "Optimizer8bit"


class TorchUpdate(Update):
    """The step of any elementwise optimizer. Subclasses replace the loops of certain classes.

    Attributes:
        stepped: The models whose parameters the optimizer has stepped.
    """

    # Whether it can update parameters that tensor or expert parallelism has split.
    takes_model_parallel: ClassVar[bool] = True

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        self.stepped: weakref.WeakSet[ZeroState] = weakref.WeakSet()

    @classmethod
    def replaces(cls, kind: type) -> bool:
        """Whether this does all that the step of that class of optimizer does."""
        return True

    def problem(self) -> str | None:
        """Return why the optimizer cannot step shards, or `None` if it can."""
        kind = type(self.optimizer)
        names = {base.__name__ for base in kind.__mro__}
        start = f"{kind.__name__} needs whole tensors, and each rank holds only a shard."
        if not names.isdisjoint(_NEED_WHOLE_TENSORS):
            return f"{start} Use an elementwise optimizer such as AdamW, or stage 0."
        if names.isdisjoint(_KNOWN_STEPS_ONLY):
            return None
        return (
            f"{start} zerograph shards the steps of torch's Muon and Adafactor, transformers' "
            "Adafactor and bitsandbytes' optimizers, and this class has another. Use one of those, "
            "or stage 0."
        )

    def can_be_offloaded(self) -> bool:
        """Whether the optimizer can step any run of a shard's elements by itself."""
        return True

    def may_communicate(self) -> bool:
        """Whether the step may take collectives, for which all ranks need the same gradients."""
        return False

    # The step

    def step(self, step: Step) -> None:
        optimizer = self.optimizer
        stepped = [p for p in parameters_of(optimizer) if p.grad is not None]
        widens = any(p.grad is not None and p.grad.dtype != p.dtype for p in stepped)
        if widens and self.runs_in_slices() and not _torch.has_step_hooks(optimizer):
            # fp32 copies of all 16-bit gradients would undo their saving.
            for members in member_slices(self.members_with_gradients()):
                with _unscaled([member.parameter for member in members], step.divisor):
                    self.run(members)
        else:
            with _unscaled(stepped, step.divisor):
                managed_step(optimizer)
        self.count_edits()

    def redirect(self, closure: Closure, is_compiled: bool) -> tuple[Optimizer, Closure]:
        """Return the optimizer and the closure with which the optimizer's `step` is to go on.

        torch's foreach loops have temporaries for all parameters of a group at once. So they get
        a twin whose groups are slices, and read their settings from the optimizer's groups.
        A step under `torch.compile` would be compiled again for each new twin.
        """
        optimizer = self.optimizer
        if is_compiled or not self._has_torchs_loop():
            return optimizer, closure
        most, groups = slice_elements(parameters_of(optimizer)), []
        for group in optimizer.param_groups:
            slices = in_slices(group["params"], _own_elements, most) if _is_foreach(group) else ()
            groups += [ChainMap({"params": params}, group) for params in slices] or [group]
        if len(groups) == len(optimizer.param_groups):
            return optimizer, closure
        return twin_of(optimizer, param_groups=groups), closure

    def runs_in_slices(self) -> bool:
        """Whether `run` can take some of the parameters at a time."""
        return self._has_torchs_loop()

    def run(self, members: Sequence[Member]) -> None:
        """Update these parameters, which all have unscaled gradients. No hook runs."""
        groups: dict[int, dict[str, Any]] = {}
        for member in members:
            group = groups.setdefault(member.place[0], {**member.group, "params": []})
            group["params"].append(member.parameter)
        twin = twin_of(self.optimizer, param_groups=list(groups.values()))
        inspect.unwrap(type(twin).step)(twin)

    def members_with_gradients(self) -> list[Member]:
        return [m for m in members_of(self.optimizer) if m.parameter.grad is not None]

    def count_edits(self) -> None:
        """Raise the stepped masters' version counters, which a fused step does not do."""
        masters = filter(lookup, parameters_of(self.optimizer))
        torch.autograd.graph.increment_version([p for p in masters if p.grad is not None])

    def _has_torchs_loop(self) -> bool:
        """Whether the step is one of torch's that treats each parameter by itself."""
        optimizer = self.optimizer
        is_torchs = type(optimizer).step.__module__.startswith("torch.optim.")
        return is_torchs and "foreach" in optimizer.defaults

    # The state

    def adopt(self) -> None:
        """Point an optimizer from before `compile` at the masters, and shard its state likewise."""
        optimizer = self.optimizer
        for group in optimizer.param_groups:
            for position, old in enumerate(group["params"]):
                if isinstance(old, RetiredParameter):
                    new = group["params"][position] = current(old)
                    self._move_state(old, new)
        for zero_state in zero_states():
            for param in zero_state.layout.uneven_params:
                state = optimizer.state.get(zero_state.params[param], {})
                state.update({key: zero_state.reshard(param, v) for key, v in state.items()})
        for parameter, state in optimizer.state.items():
            if isinstance(parameter, ShardedTensor):
                for value in state.values():
                    if type(value) is DTensor:
                        _adopt_loaded(parameter, value)

    def load(self, state_dict: Mapping[str, Any], zero_states: Sequence[ZeroState]) -> None:
        self.optimizer.load_state_dict(state_dict)
        for parameter in self.optimizer.state:
            if isinstance(parameter, DTensor):
                self._shard_moments(parameter)
        self.adopt()

    def state_specs(self, spec: ParamSpec, keys: Collection[str]) -> dict[str, ParamSpec]:
        """Give the shape, dtype and sharding of those tensors that the update lays out itself."""
        return {}

    def plain_state(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Return a parameter's state with no tensor of the optimizer's own classes."""
        return dict(state)

    def own_state(self, state: Mapping[str, Any], parameter: Tensor) -> dict[str, Any]:
        """Undo `plain_state`, for the optimizer's own step on a whole parameter."""
        return dict(state)

    def add_to(
        self, footprint: OptimizerFootprint, members: Mapping[int, Member]
    ) -> OptimizerFootprint:
        """Add what the update itself keeps and sends for these parameters, by their indices."""
        return footprint

    def _move_state(self, old: Tensor, new: Tensor) -> None:
        """Give a master what the optimizer keeps for the parameter that it replaces."""
        if old in (states := self.optimizer.state):
            states[new] = states.pop(old)
            self._shard_moments(new)

    def _shard_moments(self, parameter: Tensor) -> None:
        """Replace whole tensors in a parameter's state with this rank's shards."""
        state, sharded = self.optimizer.state[parameter], lookup(parameter)
        for key, value in state.items():
            if not is_elementwise(key, value, parameter) or isinstance(value, DTensor):
                continue
            whole = state[key] = value.detach().to(parameter.device, parameter.dtype)
            if isinstance(parameter, DTensor) and sharded is not None:
                state[key] = sharded.zero_state.sharder.distribute(whole, sharded.spec)
            elif isinstance(parameter, DTensor):
                mesh, placements = parameter.device_mesh, parameter.placements
                state[key] = distribute_tensor(whole, mesh, placements, src_data_rank=None)


def _is_foreach(group: Mapping[str, Any]) -> bool:
    """Whether torch may take a foreach loop for a group of a compiled model's parameters."""
    sharded = next(filter(None, map(lookup, group["params"])), None)
    if sharded is None or group.get("fused"):
        return False
    by_default = sharded.zero_state.device.type != "cpu"
    return bool(by_default if group.get("foreach") is None else group["foreach"])


def _own_elements(parameter: Tensor) -> int:
    return _torch.local_tensor(parameter).numel() if parameter.requires_grad else 0


@contextlib.contextmanager
def _unscaled(parameters: Sequence[Any], divisor: float) -> Iterator[None]:
    """Divide the gradients, and give 16-bit ones their masters' dtype inside the block."""
    narrow = {p: p.grad for p in parameters if p.grad.dtype != p.dtype}
    try:
        for parameter, gradient in narrow.items():
            parameter.grad, parameter.grad_dtype = None, parameter.dtype
            parameter.grad = gradient.to(parameter.dtype)
        if divisor != 1:
            for parameter in parameters:
                _torch.local_tensor(parameter.grad).div_(divisor)
        yield
    finally:
        for parameter, gradient in narrow.items():
            parameter.grad, parameter.grad_dtype = None, gradient.dtype
            parameter.grad = gradient


def _adopt_loaded(parameter: ShardedTensor, value: DTensor) -> None:
    """Make a tensor from a file a `ShardedTensor`, or raise on all ranks if it is another's."""
    sharded = lookup(parameter)
    try:
        if is_aligned(value, parameter) and type(_torch.local_tensor(value)) is Tensor:
            parameter.adopt_dtensor(value)
    except CheckpointError:
        if sharded is None:
            raise
        # The other ranks are about to complete their gradients, and get the error there.
        zero_state = sharded.zero_state
        with zero_state.group_state.activity(Phase.FLUSH, STEP, zero_state.config.timeout):
            raise
