"""`ShardedTensor`, the class of parameters and gradients at stages 1 to 3, and its views.

A `DTensor` answers `item` from its shard, loses edits through slices, and starts collectives that
other ranks know nothing of. So no op reaches `DTensor`'s own rules. Each runs on this rank's shard
where that is all it needs, and otherwise on whole copies, whose edits go back to the shards. See
[Note: whole values outside a forward] in shards.py.
"""

import copy
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from zerograph import _torch
from zerograph.coordination.edits import History
from zerograph.errors import UnsupportedError
from zerograph.state import ZeroState, lookup
from zerograph.tensors import history, local_ops, ops, shards, unsharded
from zerograph.tensors.ops import Kind, Op
from zerograph.tensors.shards import Link, Origin, Shard
from zerograph.tensors.unsharded import Function, NarrowedParameter, WholeTensor, mark_whole

_DATA: Any = Tensor.data
# For a plain parameter that has got a copy where torch would share memory, the master's link.
copied_from = WeakIdKeyDictionary()


def _torch_function(
    cls: type, func: Function, types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return _call_eagerly(func, args, kwargs or {})
    op = ops.classify(func)
    if op.kind is Kind.METADATA or (torch.compiler.is_compiling() and _are_fake(args, kwargs)):
        return _torch.call_without_torch_function(func, types, args, kwargs or {})
    if len(types) > 1 and any(getattr(kind, "stands_in", False) for kind in types):
        return NotImplemented
    return _run(func, op, args, kwargs or {})


def _torch_dispatch(
    cls: type, func: Function, types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    """Run the ops that torch's C++ code calls, such as autograd's sums of gradients."""
    kwargs = kwargs or {}
    operands = _operands(args, kwargs)
    if any(getattr(kind, "stands_in", False) for kind in types):
        return NotImplemented
    if _are_fake(args, kwargs):
        return _as_dtensors(func, args, kwargs)
    op = ops.classify(func)
    with torch.no_grad():
        if op.name in ("add", "add_") and _torch.in_backward() and len(operands) == 2:
            # One term is a sharded gradient, and the other may be this rank's own.
            template = next((t for t in operands if isinstance(t, Shard)), None)
            if template is not None and operands[0].shape == operands[1].shape:
                args = [shards.average(template, term) for term in operands]
        return _run(func, op, args, kwargs)


def _direct(name: str) -> property:
    """Make a property that bypasses `__torch_function__`, for what each step reads many times."""
    get, assign = getattr(Tensor, name).__get__, getattr(Tensor, name).__set__
    call = _torch.call_without_torch_function
    return property(
        lambda self: call(get, (), (self,)), lambda self, value: call(assign, (), (self, value))
    )


_read_grad, _write_grad = Tensor.grad.__get__, Tensor.grad.__set__  # type: ignore[union-attr]


def _get_grad(tensor: "ShardedTensor") -> Any:
    gradient = _torch.call_without_torch_function(_read_grad, (), (tensor,))
    # Autograd makes a plain one for a use of `to_local`.
    if type(gradient) is DTensor:
        tensor.adopt_dtensor(gradient)
    return gradient


def _set_grad(tensor: "ShardedTensor", gradient: Any) -> None:
    """Assign a gradient. A whole one is sharded first."""
    if gradient is not None and type(gradient) is not ShardedTensor:
        if isinstance(gradient, ShardedView):
            gradient = gradient.full_tensor()
        if type(gradient) in (Tensor, WholeTensor) and gradient.shape == tensor.shape:
            whole, gradient = gradient, shards.scatter(tensor, gradient)
            history.set_to(gradient, whole)
    _torch.call_without_torch_function(_write_grad, (), (tensor, gradient))


class _FlattenUnlessMaster:
    """`__tensor_flatten__`, which a master lacks while Dynamo has no use for it.

    A parametrization swaps the identity of a tensor that has this method, and assigns to any other.
    """

    def __call__(self, tensor: Shard) -> Any:
        return DTensor.__tensor_flatten__(tensor)  # type: ignore[no-untyped-call]

    def __get__(self, tensor: Shard | None, _: type) -> Any:
        if tensor is None:
            return self
        if shards.master_of(tensor) is tensor and not _torch.is_traceable(ShardedTensor):
            raise AttributeError("__tensor_flatten__")
        return functools.partial(self, tensor)


class ShardedTensor(Shard):
    """A `DTensor` on which every op gives the plain tensor's result."""

    __slots__ = ()
    is_sharded = True
    grad: Any = property(_get_grad, _set_grad, lambda self: _set_grad(self, None))
    requires_grad: Any = _direct("requires_grad")
    is_sparse: Any = _direct("is_sparse")
    __tensor_flatten__ = _FlattenUnlessMaster()  # type: ignore[assignment]
    __torch_function__: Any = classmethod(_torch_function)
    __torch_dispatch__: Any = classmethod(_torch_dispatch)

    @torch.compiler.disable
    def full_tensor(self, *, grad_placements: Any = None) -> Tensor:
        """Return a whole copy. Its gradient is averaged over the ranks."""
        return shards.whole(self)

    def to_local(self, **options: Any) -> Tensor:
        """Return this rank's shard. A tensor-parallel forward gets its gathered part."""
        is_split = self._origin is not None and self._origin.spec.model_parallel
        weight = shards.weight_in_forward(self) if is_split else None
        if self._link is not None and not (local := shards.local_of(self)).is_cpu:
            # A GPU's foreach and fused kernels would write to it without a trace.
            _torch.count_as_written(local)
        return DTensor.to_local(weight if isinstance(weight, DTensor) else self, **options)

    def redistribute(self, *args: Any, **kwargs: Any) -> Any:
        if not shards.records(self):
            return _torch.plain_dtensor(self).redistribute(*args, **kwargs)
        with torch.no_grad():
            result = self.redistribute(*args, **kwargs)
        if all(placement.is_replicate() for placement in result.placements):
            return mark_whole(shards.whole(self), ())
        return super().redistribute(*args, **kwargs)

    def set_(self, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        """torch offers this method only to `__torch_dispatch__`, which 2.11 does not call."""
        with torch.no_grad():
            return _run(Tensor.set_, ops.classify(Tensor.set_), (self, *args), kwargs)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return super().__repr__()  # type: ignore[no-untyped-call, no-any-return]

    @staticmethod
    def __tensor_unflatten__(*args: Any) -> DTensor:
        tensor: DTensor = DTensor.__tensor_unflatten__(*args)  # type: ignore[no-untyped-call]
        tensor.__class__ = ShardedTensor
        return tensor

    def _stable_hash_for_caching(self) -> str:
        """Keep the compiler's cache from giving this class a graph that asserts `DTensor`'s."""
        return f"zerograph-{super()._stable_hash_for_caching()}"

    def storage(self) -> NoReturn:
        """Raise, for a library such as safetensors that wants to read the memory itself."""
        raise UnsupportedError(
            f"'{self._origin.spec.name}' is sharded, so no one storage has its values. To write a "
            "file, use zerograph.export or zerograph.full_state_dict on all ranks."
        )

    def __copy__(self) -> Tensor:
        return shards.alias(self).requires_grad_(self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        result = shards.like(self, shards.local_of(self).detach().clone())
        history.set_to(result, self)
        vars(result).update(copy.deepcopy(public_attributes(self), memo))
        return result.requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Save the whole tensor if this rank has it, and otherwise a plain `DTensor`.

        Pickling a shard raises unless the other ranks pickle theirs.
        """
        origin = self._origin
        whole = shards.held_whole(self, exact=False) if origin.is_split else None
        saved = _torch.plain_dtensor(self) if whole is None else whole.cpu()
        vars(saved).update(public_attributes(self))
        if (origin.is_split and whole is None) or origin.spec.is_own_expert:
            vars(saved)["_rendezvous"] = shards.rendezvous_of(self)
        return saved.requires_grad_(self.requires_grad).__reduce_ex__(protocol)


# The staging of torch's asynchronous checkpoints copies the slots that the class itself names.
ShardedTensor.__slots__ = DTensor.__slots__  # type: ignore[assignment]


class ShardedView(Tensor):
    """A view of a sharded tensor, such as `p[0]` or `p.T`. It has no values until it is used."""

    source: Shard
    replay: Callable[[Tensor], Tensor]  # takes the same view of a whole tensor

    is_sharded = True
    placements = WholeTensor.placements
    __torch_function__: Any = classmethod(_torch_function)
    __torch_dispatch__: Any = classmethod(_torch_dispatch)

    @classmethod
    def of(cls, source: Shard, replay: Callable[[Tensor], Tensor], meta: Tensor) -> "ShardedView":
        if not shards.records(source):
            source = shards.alias(source)
        template, is_master = shards.template_of(source), shards.master_of(source) is source

        # This runs for a custom autograd function that takes the view as an input.
        def backward(gradient: Tensor) -> Tensor:
            with torch.enable_grad():
                whole = gradient.new_empty(template.shape, dtype=template.dtype, requires_grad=True)
                (gradient,) = torch.autograd.grad(replay(whole), whole, gradient)
            return gradient if is_master else shards.average(template, gradient)

        make = functools.partial(_torch.make_wrapper, cls, meta, source.device)
        view = shards.recorded(source, make, backward)
        view.source, view.replay = source, replay
        return view

    @torch.compiler.disable
    def full_tensor(self, **_: Any) -> Tensor:
        """Return a copy of the view's values."""
        return self.replay(shards.whole(self.source))

    to_local = full_tensor

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.full_tensor().detach().clone().__reduce_ex__(protocol)


def adopt_masters(zero_state: ZeroState) -> None:
    """Give a model's masters their classes."""
    weight = weakref.WeakMethod(zero_state.gradient_weight)
    for sharded in zero_state.sharded_params:
        if isinstance(master := sharded.master, DTensor):
            origin = Origin(sharded.spec, zero_state.sharder, weight)
            cast(Any, master).__class__ = ShardedTensor
            vars(master).update(_origin=origin, _link=Link(master), _shares_version=True)
            # The history begins with which master this is, and with its edits before a compile.
            cell = history.cell_of(master)
            model = zero_state.sharder.all_ranks.model
            cell.restart(hash((model, sharded.index, cell.value)), cell.edits)
            sharded.track(cell)
        else:
            vars(master).pop("_history", None)
            if master.dtype != sharded.spec.master_dtype:
                master.__class__ = NarrowedParameter  # type: ignore[assignment]
    for kind in (ShardedTensor, *unsharded.CLASSES):
        _torch.set_traceable(kind, False)
    if "data" not in vars(nn.Parameter):
        # Reading `data` stays torch's own C function.
        nn.Parameter.data = property(_DATA.__get__, _assign_data)  # type: ignore[assignment]


def _assign_data(parameter: nn.Parameter, value: Any) -> None:
    """Make `plain.data = sharded` gather the value, as in `new.weight.data = old.weight.data`.

    torch offers that assignment to the target's `__torch_function__` only. It would give a plain
    parameter the null pointer of the `DTensor`'s wrapper, and the next use would crash the process.
    So `nn.Parameter` gets this setter, which is the one attribute of torch that is replaced.
    """
    if hasattr(type(value), "stands_in"):
        value = value.detach()
    if _is_ours(value) and not hasattr(parameter, "stands_in"):
        value.__torch_function__(_DATA.__set__, (type(value),), (parameter, value))
    else:
        _DATA.__set__(parameter, value)


def release(tensor: Tensor | None) -> None:
    """Give a parameter torch's own class and memory of its own, for `compile` to take."""
    if isinstance(tensor, NarrowedParameter | WholeTensor) and isinstance(tensor, nn.Parameter):
        tensor.__class__ = nn.Parameter  # type: ignore[assignment]
    if not isinstance(tensor, ShardedTensor):
        return
    local, master = shards.local_of(tensor), shards.master_of(tensor)
    earlier = History(history.value_of(tensor))
    if master is tensor and tensor._link is not None:
        tensor._link.cut()
    for name in shards.PRIVATE_ATTRIBUTES:
        vars(tensor).pop(name, None)
    if isinstance(tensor, nn.Parameter):
        vars(tensor)["_history"] = earlier
    tensor.__class__ = DTensor  # type: ignore[assignment]
    _torch.replace_local(tensor, local if master is tensor or master is None else local.clone())


def public_attributes(tensor: Tensor) -> dict[str, Any]:
    """Return the attributes that a copy of the tensor should have too."""
    return {k: v for k, v in vars(tensor).items() if k not in shards.PRIVATE_ATTRIBUTES}


def trace_as_dtensors(enabled: bool) -> None:
    """Let Dynamo trace these tensors as `DTensor`s, or make it run their ops outside its graphs.

    An optimizer may compile its step as one graph, which is right since it works on the shards.
    """
    _torch.set_traceable(ShardedTensor, enabled)


@torch.compiler.disable
def _call_eagerly(func: Function, args: Any, kwargs: Any) -> Any:
    return func(*args, **kwargs)


def _run(func: Function, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if op.kind is Kind.BACKWARD:
        return unsharded.start_backward(func, args, kwargs)
    if "tensor" in kwargs and func.__module__ == "torch.nn.init":
        with torch.no_grad():
            return _run(func, op, [kwargs.pop("tensor")], kwargs)
    if op.name == "type" and not any((*args[1:], *kwargs.values())):
        return _torch.call_without_torch_function(func, (), args, kwargs)
    # torch finds a leaf's `AccumulateGrad` as the node behind `p.view_as(p)`.
    is_probe = op.name == "view_as" and isinstance(args[0], Shard) and args[-1] is args[0]
    if is_probe and shards.records(args[0]) and not shards.is_in_forward(args[0]):
        return shards.recorded_alias(args[0])
    if op.name in ops.TAKE_A_TEMPLATE and len(args) > 1 and _is_ours(args[1]):
        return func(args[0], _torch.stand_in(args[1], args[1].device), *args[2:], **kwargs)
    if op.kind is Kind.SET_DATA or (op.name == "set_" and len(args) == 2):
        _set_data(args[0], args[1])
        return args[0]
    is_mask = op.name == "__setitem__" and getattr(args[1], "dtype", None) is torch.bool
    if is_mask and args[1].shape == args[0].shape and isinstance(args[2], int | float):
        args[0].masked_fill_(args[1], args[2])
        return None
    handler = _HANDLERS.get(op.kind) if args else None
    result = NotImplemented if handler is None else handler(func, op, args, kwargs)
    return _on_wholes(func, op, args, kwargs) if result is NotImplemented else result


def _alias(func: Function, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tensor, shares_version = args[0], op.name != "data"
    if isinstance(tensor, Shard):
        return shards.alias(tensor, shares_version=shares_version)
    source = shards.alias(tensor.source, shares_version=shares_version)
    return ShardedView.of(source, tensor.replay, tensor.replay(_torch.on_meta(source)))


def _view(func: Function, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tensor, *rest = _torch.tree_map_only(Tensor, _as_index, list(args))
    if not _is_ours(tensor) or (_operands(rest, kwargs) and op.name not in ops.TAKE_A_TEMPLATE):
        return NotImplemented
    source, before = _source_of(tensor)
    rest = _torch.tree_map_only(Tensor, _torch.on_meta, rest)

    def replay(whole: Tensor, position: int | None) -> Any:
        result = func(before(whole), *rest, **kwargs)
        return result if position is None else result[position]

    with torch.inference_mode(False):
        meta = _torch.on_meta(source)
        result = replay(meta, None)
    results = result if isinstance(result, tuple | list) else [result]
    if not all(isinstance(t, Tensor) and _torch.same_storage(t, meta) for t in results):
        return NotImplemented

    def view(part: Tensor, position: int | None) -> Tensor:
        if _geometry(part) == _geometry(meta):
            return source if shards.records(source) else shards.alias(source)
        return ShardedView.of(source, functools.partial(replay, position=position), part)

    if isinstance(result, Tensor):
        return view(result, None)
    return type(result)(view(part, position) for position, part in enumerate(results))


def _factory(func: Function, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tensor = args[0]
    if not _is_ours(tensor):
        return NotImplemented
    result = func(torch.empty(0, dtype=tensor.dtype, device=tensor.device), *args[1:], **kwargs)
    if isinstance(tensor, Shard) and result.shape == tensor.shape:
        result = shards.scatter(tensor, result).requires_grad_(result.requires_grad)
        history.record_fill(result, op.name, args[1:], kwargs)
        return result
    return mark_whole(result, (), is_alike=False)


_HANDLERS = {
    Kind.ALIAS: _alias,
    Kind.VIEW: _view,
    Kind.FACTORY: _factory,
    Kind.POINTWISE: local_ops.pointwise,
    Kind.FOREACH: local_ops.foreach,
    Kind.REDUCTION: local_ops.reduction,
    Kind.RANDOM: local_ops.random,
}


def _on_wholes(func: Function, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run any op on whole copies, and write back those that it changes."""
    operands = _operands(args, kwargs)
    if any(isinstance(t, DTensor) and not isinstance(t, Shard) for t in operands):
        return _as_dtensors(func, args, kwargs)
    # Collectives write without a trace.
    module = getattr(func, "__module__", None) or ""
    is_collective = module == "torch.distributed.distributed_c10d"
    writes = op.in_place or is_collective
    targets = _operands((args[:1] if writes else (), kwargs.get("out")), {})
    dtype = None
    if ops.NEED_ONE_DTYPE.fullmatch(op.name):
        plain = (t.dtype for t in operands if not _is_ours(t))
        dtype = next((kind for kind in plain if kind in (torch.bfloat16, torch.float16)), None)
    values: dict[int, Tensor] = {}
    copies: list[tuple[Shard, Tensor, int]] = []
    for tensor in {id(t): t for t in operands if _is_ours(t)}.values():
        source, replay = _source_of(tensor)
        if (whole := shards.weight_in_forward(source)) is None:
            if is_target := any(tensor is target for target in targets):
                _prepare_edit(source, is_collective)
            if "c10d" in module and source._origin.is_split:
                # A rank with a whole copy would enter the collective while another waits for one.
                source._origin.require_all_ranks(f"runs {op.name} on", source)
            with torch.set_grad_enabled(torch.is_grad_enabled() and not is_target):
                whole = shards.whole(source, dtype, shared=op.kind is Kind.OTHER)
            copies.append((source, whole, -1 if is_target else _torch.version(whole)))
        values[id(tensor)] = replay(whole)
    wholes = _torch.tree_map_only(Tensor, lambda t: values.get(id(t), t), (args, kwargs))
    result = func(*wholes[0], **wholes[1])
    if is_collective and isinstance(result, torch.distributed.Work):
        result.wait()
    for source, whole, version in copies:
        if _torch.version(whole) != version:
            if source._origin.is_split and not is_collective:
                source._origin.require_all_ranks("edits", source)
            if whole.shape != source.shape:
                _set_data(source, whole)
                continue
            shards.write(source, whole)
            if op.kind is Kind.RANDOM and not source._origin.has_replicas:
                history.record(source, op.name, args, kwargs)
            else:
                history.set_to(source, whole)
    if isinstance(result, np.ndarray):
        # An edit of this copy would be lost.
        result.flags.writeable = False
    for tensor in operands:
        if result is not None and values.get(id(tensor)) is result:
            return tensor
    return mark_whole(result, operands, is_alike=op.kind is Kind.REDUCTION) if copies else result


def _prepare_edit(tensor: Shard, is_collective: bool) -> None:
    if shards.records(tensor) and not is_collective:
        local_ops.refuse_leaf(tensor)
        raise UnsupportedError(
            f"Autograd cannot record this in-place op on a tensor that derives from "
            f"'{tensor._origin.spec.name}'. Apply it to the tensor's full_tensor()."
        )
    shards.widen(tensor)


def _set_data(tensor: Tensor, value: Tensor) -> None:
    """`tensor.data = value`. The tensor's earlier aliases keep the earlier values."""
    if isinstance(tensor, ShardedView) or not isinstance(value, Tensor):
        raise UnsupportedError(
            "Only a tensor can become the data of a whole parameter or gradient. To change a "
            "part of one, assign to its slice."
        )
    link = _source_of(value)[0]._link if _is_ours(value) else None
    if not isinstance(tensor, Shard):
        tensor.data = cast(Any, value).full_tensor().detach()
        if link is not None:
            copied_from[tensor] = link
    elif isinstance(value, DTensor) and local_ops.is_aligned(value, tensor):
        shards.rebind(tensor, value)
    else:
        own, other = lookup(tensor), link and lookup(link.master())
        if own and other and own is not other and own.zero_state is other.zero_state:
            raise UnsupportedError(
                f"'{own.spec.name}' and '{other.spec.name}' would share their memory, which "
                "sharded parameters cannot. Assign a clone, or take the transpose or slice in the "
                "forward."
            )
        whole = value.full_tensor() if hasattr(value, "full_tensor") else value
        origin, is_master = tensor._origin, shards.master_of(tensor) is tensor
        if is_master and whole.shape != tensor.shape and not origin.spec.is_own_expert:
            # A resized master's new elements are often random, so all ranks take rank 0's.
            origin.require_all_ranks(f"gives the shape {tuple(whole.shape)} to", of_model=True)
            whole = origin.sharder.from_first(origin.spec.name, whole)
        shards.rebind(tensor, shards.distribute(tensor, whole.detach()))


def _as_dtensors(func: Function, args: Any, kwargs: Any) -> Any:
    """Leave an op to `DTensor`, because an operand is sharded in a way of the script's own."""

    def plain(tensor: Shard) -> Tensor:
        weight = shards.weight_in_forward(tensor) if tensor._origin else None
        return weight if isinstance(weight, DTensor) else _torch.plain_dtensor(tensor)

    if args and isinstance(args[0], Shard) and args[0]._origin and ops.classify(func).in_place:
        history.record(args[0], ops.classify(func).name, args, kwargs)
    args, kwargs = _torch.tree_map_only(Shard, plain, (args, kwargs))
    return func(*args, **kwargs)


def _operands(args: Any, kwargs: Any) -> list[Any]:
    return [leaf for leaf in _torch.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]


def _are_fake(args: Any, kwargs: Any) -> bool:
    """Whether some operand is a compiler's stand-in, which belongs to no parameter."""
    return any(isinstance(t, Shard) and t._origin is None for t in _operands(args, kwargs))


def _is_ours(value: object) -> bool:
    return isinstance(value, Shard | ShardedView)


def _source_of(tensor: Any) -> tuple[Shard, Callable[[Tensor], Tensor]]:
    if isinstance(tensor, ShardedView):
        return tensor.source, tensor.replay
    return tensor, lambda whole: whole


def _as_index(tensor: Tensor) -> Any:
    """Turn an integer tensor without dimensions into a number, which also selects a view."""
    is_index = not _is_ours(tensor) and not tensor.dim() and tensor.dtype == torch.int64
    return int(tensor) if is_index else tensor


def _geometry(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, tensor.is_conj()


_torch.skip_frame_and_callees(_torch_function.__code__)
_torch.skip_frame_and_callees(_torch_dispatch.__code__)
_torch.allow_foreach(ShardedTensor)
