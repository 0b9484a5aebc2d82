"""What a sharded tensor knows of its parameter, and how it becomes whole and sharded again.

[Note: whole values outside a forward]
There are four ways to the whole value of a sharded tensor. They are tried in this order.

- Inside a forward, a master's value is its gathered weight.
- At stages 1 and 2, each rank holds the weight. If that is current and has the master's dtype, the
  rank needs no other, also for a tensor that a `Recipe` derives from the master.
- A master is all-gathered on a `read` request, which ranks that do not need it shadow.
- Any other tensor exists only on ranks that have run the same code, so all must ask for it.

The gradient of a whole value is this rank's own, as a weight's is. A master's goes to the reducer.
Any other tensor's is averaged at once, and continues as a sharded gradient.
"""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from zerograph import _torch
from zerograph.capture.module_state import eager_view, sees_weights
from zerograph.comm.communicator import Communicator
from zerograph.comm.sharder import Sharder
from zerograph.coordination.edits import History
from zerograph.coordination.rank_files import Rendezvous
from zerograph.errors import UnsupportedError
from zerograph.offload import files
from zerograph.sharded_param import ShardedParam
from zerograph.sharding.layout import ParamSpec
from zerograph.state import lookup
from zerograph.tensors import history

T = TypeVar("T", bound=Tensor)

_LONGEST_RECIPE = 8
_rendezvous = weakref.WeakKeyDictionary[Communicator, dict[str, Rendezvous]]()


@dataclass(frozen=True, eq=False)
class Origin:
    """The parameter from which a tensor derives, and the ranks that hold its other shards."""

    spec: ParamSpec
    sharder: Sharder
    gradient_weight: Callable[[], Callable[[], float] | None]  # a weak reference

    @property
    def is_split(self) -> bool:
        """Whether other ranks hold some of the elements."""
        spec = self.spec
        return bool(spec.model_parallel) or (spec.travels and spec.sharding.shard_group.size > 1)

    @functools.cached_property
    def has_peers(self) -> bool:
        """Whether there are other ranks to compare edits with."""
        return self.sharder.all_ranks.coordinator.channel is not None

    @property
    def has_replicas(self) -> bool:
        """Whether other ranks hold some of this rank's elements too."""
        return self.spec.distinct_shards < self.sharder.all_ranks.size

    def __deepcopy__(self, memo: dict[int, Any]) -> "Origin":
        return self

    def reshaped(self, shape: tuple[int, ...], dim: int) -> "Origin":
        """Return the origin of a tensor of another shape, which is sharded over the same ranks."""
        spec = replace(self.spec, shape=shape, dim=dim, sharded=bool(shape), model_parallel=None)
        return replace(self, spec=spec)

    def own_part(self, whole: Tensor) -> Tensor:
        return self.spec.shard_of(whole, self.sharder.communicator.rank)

    def require_all_ranks(self, verb: str, *tensors: Tensor, of_model: bool = False) -> None:
        """Wait until all ranks have come to the same use of this parameter, or raise on all.

        Those are the ranks that hold it, or with `of_model` also those that hold copies of it. They
        must have computed the `tensors` alike.
        """
        name = "an expert's parameter" if self.spec.is_own_expert else f"'{self.spec.name}'"
        doing = f"a call that {verb} {name} or its gradient"
        facts = {"The shape": str(self.spec.full_shape), "The number of tensors": str(len(tensors))}
        facts |= history.as_facts(tensors)
        own, everyone = self.sharder.communicator, self.sharder.all_ranks
        own.assert_same_across_ranks(doing, facts)
        if everyone is not own and (of_model or self.spec.model_parallel):
            everyone.assert_same_across_ranks(doing, facts)


class Link:
    """Ties a master's aliases to it, until `p.data = x` gives the master other memory."""

    def __init__(self, master: Tensor) -> None:
        self.master: Callable[[], Any] = weakref.ref(master)
        # The whole copy that some autograd graph still holds, and what it was a copy of.
        self.attached: Callable[[], Tensor | None] = lambda: None
        self.attached_key: object = None

    def cut(self) -> None:
        self.master = lambda: None

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        """A copy of a tensor has memory of its own, so it gets no link."""


class Recipe(NamedTuple):
    """The pointwise steps that derive a tensor from a master, while neither has been edited."""

    link: Link
    master_versions: tuple[int, int]
    own_version: int
    steps: tuple[Callable[[Tensor], Tensor], ...]

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        """A copy of a tensor has another version counter, so it gets no recipe."""


class Shard(DTensor):
    """A `DTensor` that knows its parameter. `ShardedTensor` adds the behaviour."""

    __slots__ = ()
    _origin: Origin = cast(Origin, None)
    _link: Link | None = None
    _recipe: Recipe | None = None
    _history: History | None = None
    # `detach` shares the master's version counter, and `data` does not.
    _shares_version = False

    def adopt_dtensor(self, tensor: DTensor) -> None:
        """Give a DTensor that is sharded like this one the same class and origin."""
        tensor.__class__ = type(self)
        vars(tensor)["_origin"] = self._origin


PRIVATE_ATTRIBUTES = frozenset(
    {"_origin", "_link", "_recipe", "_history", "_shares_version", "_rendezvous"}
)


def master_of(tensor: Shard) -> Shard | None:
    """Return the master whose memory this tensor is, if any."""
    return None if tensor._link is None else tensor._link.master()


def sharded_param_of(tensor: Shard) -> ShardedParam | None:
    """Return the parameter whose memory this tensor is, if its model still exists."""
    return lookup(master_of(tensor))


def local_of(tensor: Shard) -> Tensor:
    """Return this rank's part. An alias follows its master from one storage tier to another."""
    master = None if tensor._link is None else tensor._link.master()
    return _torch.local_tensor(tensor if master is None else master)


def like(template: Shard, local: Tensor, device: torch.device | None = None) -> Shard:
    """Wrap a local result as a tensor that is sharded like the template.

    A result that lies where an offloaded template does names the template's device too.
    """
    if device is None:
        device = template.device if local.device == local_of(template).device else local.device
    if local.requires_grad and not local.is_leaf:
        to_local = functools.partial(_local_gradient, template_of(template), local.device)
        return recorded(local, lambda: like(template, local.detach(), device), to_local)
    result = cast(Shard, _torch.dtensor_like(template, local.detach(), device))
    return cast(Shard, result.requires_grad_()) if local.requires_grad else result


def alias(tensor: Shard, *, shares_version: bool = True) -> Shard:
    """Return a tensor with the same shard, outside autograd."""
    with torch.inference_mode(False):
        result = cast(Shard, _torch.dtensor_like(tensor, local_of(tensor).detach()))
    shares_version &= tensor._shares_version
    vars(result).update(_link=tensor._link, _recipe=tensor._recipe, _shares_version=shares_version)
    result._history = history.cell_of(tensor)
    return result


def recorded_alias(tensor: Shard) -> Shard:
    """Return a tensor with the same shard, one autograd node away from this one."""
    result = _averaging(tensor, lambda: like(tensor, local_of(tensor)))
    result._history = history.cell_of(tensor)
    return result


def note_edit(*tensors: Shard) -> None:
    """Raise the version counters that an edit of a plain tensor would, on every rank alike."""
    edited: list[Tensor] = []
    for tensor in tensors:
        master = master_of(tensor) if tensor._shares_version else None
        edited += tensor if master is None else master, local_of(tensor)
    torch.autograd.graph.increment_version(edited)


def widen(tensor: Shard, dtype: torch.dtype | None = None) -> None:
    """Give a frozen 16-bit weight an fp32 master before an edit, unless that writes `dtype`."""
    if tensor._link is None or local_of(tensor).dtype in (dtype, tensor._origin.spec.master_dtype):
        return
    if (sharded := sharded_param_of(tensor)) is not None:
        sharded.widen()
        if master_of(tensor) is not tensor:
            _torch.replace_data(tensor, alias(cast(Shard, sharded.master)))


def records(tensor: Tensor) -> bool:
    """Whether autograd records an op on this tensor."""
    return torch.is_grad_enabled() and tensor.requires_grad


def local_with_autograd(tensor: Shard) -> Tensor:
    """Return this rank's part, whose gradient becomes a shard of the tensor's."""
    if not records(tensor):
        return local_of(tensor)
    template = template_of(tensor)

    def to_shard(gradient: Tensor) -> Tensor:
        return like(template, gradient.to(template.device).contiguous())

    return recorded(tensor, local_of(tensor).detach, to_shard)


def extend_recipe(source: Shard, result: Shard, step: Callable[[Tensor], Tensor]) -> None:
    """Record how `result` derives from a weight that this rank holds whole, if it does."""
    recipe = _recipe_of(source)
    local = _torch.local_tensor(result)
    if recipe is not None and len(recipe.steps) < _LONGEST_RECIPE and not local.is_inference():
        steps = (*recipe.steps, step)
        result._recipe = recipe._replace(own_version=_torch.version(local), steps=steps)


def held_whole(tensor: Shard, *, exact: bool = True) -> Tensor | None:
    """Return a copy of the whole tensor if that takes no other rank.

    Unless `exact`, other ranks' rows may have been rounded to the compute dtype.
    """
    local, origin = local_of(tensor), tensor._origin
    if not origin.is_split:
        return files.resident(local).reshape(tensor.shape).to(tensor.device, copy=True)
    recipe = _recipe_of(tensor)
    sharded = recipe and lookup(recipe.link.master())
    if not (recipe and sharded) or (exact and sharded.master.dtype != sharded.spec.dtype):
        return None
    if (whole := sharded.current_weight()) is None:
        return None
    whole = whole.to(sharded.master.dtype, copy=True)
    for step in recipe.steps:
        whole = step(whole)
    origin.own_part(whole).copy_(files.resident(local))
    return whole.to(tensor.device)


def is_in_forward(tensor: Shard) -> bool:
    """Whether this is a master, and the calling code is part of its model's forward."""
    sharded = None if tensor._link is None else sharded_param_of(tensor)
    return sharded is not None and sees_weights(sharded.zero_state)


def weight_in_forward(tensor: Shard) -> Tensor | None:
    """Return a master's gathered weight, if the calling code is part of its model's forward."""
    if (sharded := sharded_param_of(tensor)) is None or not is_in_forward(tensor):
        return None
    weight = eager_view(sharded.zero_state, sharded.index, tensor)
    return weight if master_of(tensor) is tensor else weight.detach()


def whole(tensor: Shard, dtype: torch.dtype | None = None, *, shared: bool = False) -> Tensor:
    """Return a whole copy, under autograd. With `shared`, it may be one that is in use already."""
    if (weight := weight_in_forward(tensor)) is not None:
        return weight.to(dtype or weight.dtype)
    if not records(tensor):
        return _gather(tensor, dtype)
    sharded, link = sharded_param_of(tensor), tensor._link
    if sharded is None or link is None or master_of(tensor) is not tensor or sharded.model_parallel:
        return _averaging(tensor, lambda: _gather(tensor).data).to(dtype or tensor.dtype)
    # The chunks of a loss share one copy of the output layer, and so one reduction.
    key = dtype, _versions(tensor)
    if shared and link.attached_key == key and (copy := link.attached()) is not None:
        sharded.shadow_reads()
        return copy
    copy = sharded.attach(_gather(tensor, dtype))
    if shared:
        link.attached, link.attached_key = weakref.ref(copy), key
    return copy


def rendezvous_of(tensor: Shard) -> Rendezvous | None:
    """Return what waits for the ranks with the tensor's other parts, as it is pickled."""
    origin, sharded = tensor._origin, sharded_param_of(tensor)
    spec, sharder = origin.spec, origin.sharder
    communicator = sharder.all_ranks if spec.model_parallel else sharder.communicator
    if (channel := communicator.coordinator.channel) is None:
        return None
    members = tuple(range(communicator.size))
    if not (spec.model_parallel or spec.is_own_expert):
        members = tuple(spec.sharding.shard_group.members(communicator.rank))
    kind = f"{communicator.model}/{len(members)}/{'weights' if sharded else 'others'}"
    known = _rendezvous.setdefault(communicator, {})
    if kind not in known:
        digest: Callable[[], int] = int
        if sharded is not None and not sharded.zero_state.splits_experts:
            digest = functools.partial(getattr, weakref.proxy(sharded.zero_state), "edit_digest")
        watchdog, timeout = channel.watchdog, communicator.timeout
        known[kind] = Rendezvous(communicator.group, members, watchdog, timeout, kind, digest)
    return known[kind]


def partial_results(tensor: Shard, reduce: Callable[[Tensor], Tensor]) -> Tensor:
    """Return the number that `reduce` makes of each rank's shard, if that is not empty."""
    origin, spec = tensor._origin, tensor._origin.spec
    local = local_with_autograd(tensor)
    # An empty shard gives no number, and yet stays in the autograd graph.
    part = local if local.numel() else torch.cat([local.flatten(), local.new_ones(1)])
    own = reduce(part)[None][: min(1, local.numel())].to(origin.sharder.communicator.device)
    with torch.no_grad():
        if (known := held_whole(tensor)) is not None:
            known = torch.stack([reduce(part) for part in known.split(spec.rows, spec.dim)])
    count = -(-spec.shape[spec.dim] // spec.rows)
    template = _wrap(type(tensor), origin.reshaped((count,), 0), own.detach())
    partials = like(template, own)
    partials._history = tensor._history
    found = _averaging(partials, lambda: (_gather(partials) if known is None else known).data)
    return found.to(tensor.device)


def distribute(template: Shard, whole: Tensor) -> Shard:
    """Shard a whole tensor of any shape over the template's ranks."""
    origin = template._origin
    if whole.shape != template.shape:
        origin = origin.reshaped(tuple(whole.shape), 0)
    part = origin.own_part(whole).to(origin.sharder.communicator.device)
    result = _wrap(type(template), origin, part.clone(memory_format=torch.contiguous_format))
    history.set_to(result, whole)
    return result


def rebind(tensor: Shard, value: DTensor) -> None:
    """Give the tensor the value's memory. Its aliases keep the memory that it had."""
    local = local_of(value) if isinstance(value, Shard) else _torch.local_tensor(value)
    if local.dtype == tensor.dtype and _torch.same_storage(local, local_of(tensor)):
        return
    sharded = lookup(tensor)
    if tensor._link is not None and master_of(tensor) is tensor:
        tensor._link.cut()
    tensor._link, tensor._recipe = None if sharded is None else Link(tensor), None
    origin, tensor._origin = tensor._origin, getattr(value, "_origin", tensor._origin)
    tensor._history = History(edits=history.cell_of(tensor).edits)
    history.set_to(tensor, value)
    if sharded is not None:
        sharded.track(tensor._history)
    data = _torch.dtensor_like(value, local.detach(), tensor.device)
    if sharded is None:
        _torch.replace_data(tensor, data)
    elif sharded.set_data(data):
        tensor._origin = origin
        if sharded.shares_memory or getattr(value, "_link", None) is not None:
            sharded.zero_state.find_shared_memory()
    else:
        # Until its model is compiled again, it is a sharded tensor like any other.
        tensor._link = None


def _wrap(kind: type[Shard], origin: Origin, local: Tensor) -> Shard:
    result = cast(Shard, origin.sharder.wrap(local, origin.spec))
    result.__class__, result._origin = kind, origin
    return result


def write(tensor: Shard, whole: Tensor) -> None:
    """Keep this rank's part of a whole value."""
    with torch.no_grad():
        local_of(tensor).copy_(tensor._origin.own_part(whole))
    note_edit(tensor)


def scatter(template: Shard, whole: Tensor) -> Shard:
    """Copy this rank's part of a whole value into a tensor that is sharded like the template."""
    part = template._origin.own_part(whole.detach())
    return like(template, part.clone(memory_format=torch.contiguous_format))


def average(template: Shard, gradient: Tensor) -> Shard:
    """Return the sharded mean of the ranks' own gradients of a whole tensor."""
    if isinstance(gradient, DTensor):
        return cast(Shard, gradient)
    origin = template._origin
    if torch.is_grad_enabled():
        raise UnsupportedError(
            f"Double backward (create_graph=True) cannot pass through '{origin.spec.name}', whose "
            "gradient is averaged over the ranks. Differentiate with respect to the inputs only."
        )
    communicator = origin.sharder.communicator
    origin.require_all_ranks("differentiates")
    weight = method() if (method := origin.gradient_weight()) else communicator.group_state.weight
    total = (gradient.to(communicator.device) * (weight / communicator.size)).contiguous()
    ranks = None if origin.spec.model_parallel else origin.spec.sharding.data_parallel_group
    communicator.add_up(f"'{origin.spec.name}'", total, ranks)
    return scatter(template, total.to(gradient.device))


def _gather(tensor: Shard, dtype: torch.dtype | None = None) -> Tensor:
    origin, sharded = tensor._origin, sharded_param_of(tensor)
    with _torch.outside_autograd():
        as_computed = sharded is not None and dtype == sharded.spec.dtype
        if (value := held_whole(tensor, exact=not as_computed)) is not None:
            return value.to(dtype or value.dtype)
        if sharded is not None and not sharded.model_parallel:
            value = sharded.read(dtype)
        else:
            origin.require_all_ranks("reads", tensor)
            value = origin.sharder.whole(tensor, origin.spec, dtype)
        return value.to(tensor.device)


def _versions(master: Tensor) -> tuple[int, int]:
    return _torch.version(master), _torch.version(_torch.local_tensor(master))


def _recipe_of(tensor: Shard) -> Recipe | None:
    if tensor._link is not None:
        sharded = sharded_param_of(tensor)
        if sharded is None or sharded.zero_state.config.stage == 3 or sharded.model_parallel:
            return None
        return Recipe(tensor._link, _versions(sharded.master), 0, ())
    recipe = tensor._recipe
    if recipe is None or (master := recipe.link.master()) is None:
        return None
    found = _versions(master), _torch.version(_torch.local_tensor(tensor))
    return recipe if found == (recipe.master_versions, recipe.own_version) else None


def template_of(tensor: Shard) -> Shard:
    """Return a tensor that is sharded alike and holds no memory, for autograd to keep."""
    local = _torch.local_tensor(tensor)
    return cast(Shard, _torch.dtensor_like(tensor, _torch.stand_in(local, local.device)))


def recorded(tensor: Tensor, forward: Callable[[], T], backward: Callable[[Tensor], Tensor]) -> T:
    """Call `forward`, and record its result as one autograd step away from `tensor`."""
    return cast(T, _Recorded.apply(tensor, forward, backward))


def _averaging(tensor: Shard, forward: Callable[[], T]) -> T:
    return recorded(tensor, forward, functools.partial(average, template_of(tensor)))


def _local_gradient(template: Shard, device: torch.device, gradient: Tensor) -> Tensor:
    return local_with_autograd(average(template, gradient)).to(device)


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, forward: Any, backward: Any) -> Any:
        ctx.differentiate = backward
        return forward()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:  # type: ignore[override]
        return ctx.differentiate(gradient), None, None


class Assign(torch.autograd.Function):
    """Writes a local result into a sharded tensor, and continues that result's autograd graph."""

    @staticmethod
    def forward(ctx: Any, tensor: Shard, local: Tensor) -> Tensor:
        ctx.template, ctx.device = template_of(tensor), local.device
        ctx.mark_dirty(tensor)
        local_of(tensor).copy_(local)
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:  # type: ignore[override]
        return None, _local_gradient(ctx.template, ctx.device, gradient)
