"""`Update`, the interface of everything that takes an optimizer's step.

[Note: an optimizer step]
The user's optimizer keeps its groups, its state and its hooks. The arithmetic of its step is an
`Update`'s, which choose_update.py picks:

    Update
    ├─ TorchUpdate         the optimizer's own loop, on this rank's shards
    │  ├─ AdamUpdate       our fused kernel for Adam and AdamW
    │  └─ ShardedUpdate    Muon, Adafactor and 8-bit optimizers, which need other ranks' elements
    └─ OffloadedUpdate     streams the offloaded parameters, and leaves the rest to a TorchUpdate
       └─ ZenFlowUpdate    takes the matrices out of that stream

A step has two entries. `zerograph.Optimizer.step` takes the gradients' norm and calls
`Update.step`. A plain optimizer's `step` runs the global hooks of step_hooks.py, which clip, and
ask `TorchUpdate.redirect` what to run in the place of its loop. Both entries begin with
`step_hooks.agree` and end with `step_hooks.conclude`.
"""

import inspect
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, TypeVar

from torch import Tensor
from torch.optim import Optimizer

from zerograph import _torch
from zerograph.kernels.adamw import GradScale
from zerograph.sharded_param import ShardedParam
from zerograph.sharding.layout import ParamSpec
from zerograph.state import ZeroState, lookup

T = TypeVar("T")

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


class Update(ABC):
    """One way to take an optimizer's step. See [Note: an optimizer step]."""

    # Whether it holds state between steps that the optimizer's `state` lacks.
    keeps_state: ClassVar[bool] = False

    def __init__(self, optimizer: Optimizer) -> None:
        # An optimizer's state must be freed with it, without the garbage collector.
        self._optimizer = weakref.ref(optimizer)

    @property
    def optimizer(self) -> Any:
        return self._optimizer()

    @abstractmethod
    def step(self, step: Step) -> None:
        """Update the parameters that have gradients. All ranks call this together."""

    def step_on_device(self) -> Callable[[GradScale], None] | None:
        """Return a step that the GPU can clip and skip by itself, if this update has one."""
        return None

    @abstractmethod
    def load(self, state_dict: Mapping[str, Any], zero_states: Sequence[ZeroState]) -> None:
        """Load the optimizer's state dict, which may have shards or whole tensors."""

    def counters(self) -> dict[str, Any]:
        """Return the entries that this update adds to the optimizer's state dict."""
        return {}

    def load_counters(self, state_dict: Mapping[str, Any]) -> None:  # noqa: B027
        """Take those entries back, after the optimizer has loaded its state."""


class Member(NamedTuple):
    """A parameter of an optimizer.

    Attributes:
        place: The number of its group, and its position there.
        sharded: Its `ShardedParam`, if it belongs to a compiled model.
    """

    parameter: Tensor
    group: dict[str, Any]
    place: tuple[int, int]
    spec: ParamSpec
    sharded: ShardedParam | None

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
            members.append(Member(parameter, group, (number, position), spec, sharded))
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


def in_slices(items: Iterable[T], size_of: Callable[[T], int], most: int) -> Iterator[list[T]]:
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
