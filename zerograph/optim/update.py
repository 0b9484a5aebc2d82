"""`Update`, which takes an optimizer's step on shards, and shards its state.

[Note: an optimizer step]
The user's optimizer keeps its groups, its state and its hooks. The arithmetic of its step is an
`Update`'s, which choose_update.py picks:

    Update                 the optimizer's own loop, on this rank's shards
    ├─ AdamUpdate          our fused kernel for Adam and AdamW
    ├─ ShardedUpdate       Muon, Adafactor and 8-bit optimizers, which need other ranks' elements
    └─ OffloadedUpdate     streams the offloaded parameters, and leaves the rest to one of those
       └─ ZenFlowUpdate    takes the matrices out of that stream

A step has two entries. `zerograph.Optimizer.step` takes the gradients' norm and calls
`Update.step`. A plain optimizer's `step` runs the global hooks of step_hooks.py, which clip, and
ask `Update.redirect` what to run in the place of its loop. Both entries begin with
`step_hooks.agree` and end with `step_hooks.conclude`.
"""

import contextlib
import inspect
import weakref
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer

from zerograph import _torch
from zerograph.capture.lookup import RetiredParameter, current
from zerograph.coordination.requests import Phase
from zerograph.errors import CheckpointError
from zerograph.kernels.adamw import GradScale
from zerograph.sharded_param import ShardedParam
from zerograph.sharding.footprint import OptimizerFootprint
from zerograph.sharding.layout import ParamSpec
from zerograph.state import ZeroState, lookup, zero_states
from zerograph.tensors.local_ops import is_aligned
from zerograph.tensors.sharded_tensor import ShardedTensor

T = TypeVar("T")
Closure = Callable[[], Any] | None

# What messages call a step.
STEP = "an optimizer step"
_NEED_WHOLE_TENSORS = "LBFGS", "SparseAdam"
# Another library's class of this name, or a subclass with its own step, may compute anything.
_KNOWN_STEPS_ONLY = "Muon", "Adafactor", "Optimizer8bit"
# The attribute of an optimizer whose step `zerograph.Optimizer` has prepared and will conclude.
MANAGED = "_zerograph_managed"
# A GPU takes longer for a foreach op on so many elements than the host takes to launch it.
_SLICE_ELEMENTS = 64 << 20
# Under a memory limit, a step has at least so many slices. The ranks' limits may differ.
_FEWEST_SLICES = 16


class Step(NamedTuple):
    """A step that `zerograph.Optimizer` has decided to take."""

    zero_states: Sequence[ZeroState]
    divisor: float  # of the gradients: the loss scale, times what clipping asks for
    steps_per_epoch: int | None


class Member(NamedTuple):
    """A parameter of an optimizer."""

    name: str
    parameter: Tensor
    group: dict[str, Any]
    number: int  # of its group
    position: int  # in its group
    spec: ParamSpec
    sharded: ShardedParam | None  # if it belongs to a compiled model

    @property
    def master(self) -> Tensor:
        """This rank's shard of the parameter."""
        return _torch.local_tensor(self.parameter)

    @property
    def gradient(self) -> Tensor:
        """This rank's shard of the gradient."""
        assert self.parameter.grad is not None
        return _torch.local_tensor(self.parameter.grad)

    @property
    def is_split(self) -> bool:
        """Whether other ranks hold some of the elements."""
        return self.spec.travels and self.spec.sharding.shard_group.size > 1


class Update:
    """The step of any elementwise optimizer, and the base of the other updates."""

    # Whether it can update parameters that tensor or expert parallelism has split.
    takes_model_parallel = True
    # Whether the optimizer can step any run of a shard's elements by itself.
    can_be_offloaded = True
    # Whether the step may take collectives, for which all ranks need the same gradients.
    may_communicate = False

    def __init__(self, optimizer: Optimizer) -> None:
        # An optimizer's state must be freed with it, without the garbage collector.
        self._optimizer = weakref.ref(optimizer)
        self.stepped: weakref.WeakSet[ZeroState] = weakref.WeakSet()  # the models it has stepped

    @property
    def optimizer(self) -> Any:
        return self._optimizer()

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

    # The step

    def step(self, step: Step) -> None:
        """Update the parameters that have gradients. All ranks call this together."""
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

    def step_on_device(self) -> Callable[[GradScale], None] | None:
        """Return a step that the GPU can clip and skip by itself, if this update has one."""
        return None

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
            group = groups.setdefault(member.number, {**member.group, "params": []})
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
        is_torchs = type(self.optimizer).step.__module__.startswith("torch.optim.")
        return is_torchs and "foreach" in self.optimizer.defaults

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
        """Load the optimizer's state dict, which may have shards or whole tensors."""
        self.optimizer.load_state_dict(state_dict)
        for parameter in self.optimizer.state:
            if isinstance(parameter, DTensor):
                self._shard_moments(parameter)
        self.adopt()

    def counters(self) -> dict[str, Any]:
        """Return the entries that this update adds to the optimizer's state dict."""
        return {}

    def load_counters(self, state_dict: Mapping[str, Any]) -> None:
        """Take those entries back, after the optimizer has loaded its state."""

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
        for key, value in moments_in(state, parameter).items():
            if isinstance(value, DTensor):
                continue
            whole = state[key] = value.detach().to(parameter.device, parameter.dtype)
            if isinstance(parameter, DTensor) and sharded is not None:
                state[key] = sharded.zero_state.sharder.distribute(whole, sharded.spec)
            elif isinstance(parameter, DTensor):
                mesh, placements = parameter.device_mesh, parameter.placements
                state[key] = distribute_tensor(whole, mesh, placements, src_data_rank=None)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def members_of(optimizer: Optimizer) -> list[Member]:
    """List the parameters in their models' order, which is the same on all ranks."""
    members = []
    for number, group in enumerate(optimizer.param_groups):
        for position, parameter in enumerate(group["params"]):
            if (sharded := lookup(parameter)) is None:
                name = f"parameter {position} of group {number}"
                spec = replace(ParamSpec.standalone(name, parameter, 1, 0), sharded=False)
            else:
                spec = sharded.spec
            members.append(Member(spec.name, parameter, group, number, position, spec, sharded))
    return sorted(members, key=_model_order)


def _model_order(member: Member) -> tuple[int, int]:
    if member.sharded is None:
        return -1, 0
    return member.sharded.zero_state.communicator.model, member.sharded.index


def slice_elements(parameters: Iterable[Tensor]) -> int:
    """Return how many elements of these parameters a step may have temporaries for at once."""
    sharded = next(filter(None, map(lookup, parameters)), None)
    if sharded is None or sharded.zero_state.memory_limit is None:
        return _SLICE_ELEMENTS
    elements = sum(spec.chunk or spec.numel for spec in sharded.zero_state.layout.specs)
    return min(_SLICE_ELEMENTS, elements // _FEWEST_SLICES)


def in_slices(items: Iterable[T], size_of: Callable[[T], int], most: float) -> Iterator[list[T]]:
    """Cut the items into runs whose sizes add up to `most` at most, or that are one larger item."""
    run: list[T] = []
    total = 0
    for item in items:
        size = size_of(item)
        if run and total + size > most:
            yield run
            run, total = [], 0
        run.append(item)
        total += size
    if run:
        yield run


def member_slices(members: Sequence[Member], most: int = _SLICE_ELEMENTS) -> Iterator[list[Member]]:
    """Cut the members into slices with small temporaries, which are the same on all ranks."""
    most = min(most, slice_elements(member.parameter for member in members))
    return in_slices(members, lambda member: member.spec.chunk or member.spec.numel, most)


def is_elementwise(key: str, value: Any, parameter: Tensor) -> bool:
    """Whether this entry of a parameter's state has a value for each of its elements."""
    counter = key in ("step", "eta", "mu", "mu_product")
    return isinstance(value, Tensor) and value.shape == parameter.shape and not counter


def moments_in(state: Mapping[str, Any], parameter: Tensor) -> dict[str, Tensor]:
    """Return the entries of a parameter's state that are elementwise."""
    return {key: value for key, value in state.items() if is_elementwise(key, value, parameter)}


def inherits(kind: type, package: str, name: str, *methods: str) -> bool:
    """Whether `kind` has these methods of a library's class unchanged. Nothing is imported."""
    return any(
        (base.__module__.partition(".")[0], base.__name__) == (package, name)
        and all(
            inspect.unwrap(getattr(kind, method)) is inspect.unwrap(getattr(base, method))
            for method in methods
        )
        for base in kind.__mro__
    )


def twin_of(optimizer: Optimizer, **attributes: Any) -> Any:
    """Return a shallow copy of the optimizer with other attributes, such as groups and state."""
    twin: Any = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), **attributes)
    # A scheduler puts a `step` on the instance, which calls the original.
    vars(twin).pop("step", None)
    return twin


def managed_step(optimizer: Optimizer) -> None:
    """Call the optimizer's own `step`, as a part of `zerograph.Optimizer`'s."""
    vars(optimizer)[MANAGED] = True
    try:
        optimizer.step()
    finally:
        del vars(optimizer)[MANAGED]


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
