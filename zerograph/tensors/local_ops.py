"""The ops that run on each rank's shard. Each returns `NotImplemented` if it needs whole ones."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from zerograph import _torch
from zerograph.comm.sharder import Sharder, require_own_shard
from zerograph.kernels.dispatch import upload
from zerograph.sharding.mesh import MeshDim
from zerograph.state import zero_states
from zerograph.tensors import history, ops, shards
from zerograph.tensors.ops import Op
from zerograph.tensors.shards import Shard
from zerograph.tensors.unsharded import Function, mark_whole


def is_aligned(tensor: DTensor, reference: Shard) -> bool:
    """Whether this rank holds the same elements of both. Another rank's shard raises."""
    if not _torch.is_sharded_alike(tensor, reference):
        return False
    if not isinstance(tensor, Shard):
        require_own_shard(reference._origin.spec.name, tensor, reference)
    return True


def refuse_leaf(tensor: Tensor) -> None:
    """Raise torch's error for an in-place op on a leaf that requires a gradient."""
    if tensor.is_leaf and shards.records(tensor):
        raise RuntimeError(
            "a leaf Variable that requires grad is being used in an in-place operation."
        )


def pointwise(func: Function, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run an op that works element by element."""
    values = [*args, *kwargs.values()]
    operands = [value for value in values if isinstance(value, Tensor)]
    target = args[0] if op.in_place else kwargs.get("out")
    reference = _reference(operands, target)
    if reference is None or (op.name == "where" and len(values) == 1):
        return NotImplemented
    is_recorded = torch.is_grad_enabled() and any(operand.requires_grad for operand in operands)
    if isinstance(target, Shard):
        refuse_leaf(target)
        is_copy = op.name == "copy_" and isinstance(args[1], Tensor)
        if op.name != "zero_":
            shards.widen(target, args[1].dtype if is_copy else None)
        # As in `p.data.add_(q)`, an edit through an alias of a master is outside autograd.
        is_recorded &= target._link is None
    elif is_recorded and not all(map(_differentiates_locally, operands)):
        return NotImplemented
    with torch.set_grad_enabled(is_recorded):
        parts = [_part(v, reference) if isinstance(v, Tensor) else v for v in values]
        if is_recorded and op.in_place:
            parts[0] = parts[0].clone()
        result = func(*parts[: len(args)], **dict(zip(kwargs, parts[len(args) :], strict=True)))
    # Sums of gradients leave no history, since each rank's autograd may have other terms.
    is_sum_of_gradients = op.name in ("add", "add_") and _torch.in_backward()
    if target is not None:
        if is_recorded:
            shards.Assign.apply(target, result)
        elif isinstance(target, Shard):
            shards.note_edit(target)
        if isinstance(target, Shard) and (target._link is not None or not is_sum_of_gradients):
            history.record(target, op.name, args, kwargs)
        return target
    device = None
    if op.name in ops.MAY_MOVE and reference.device != shards.local_of(reference).device:
        probe = torch.empty(0, dtype=reference.dtype, device=reference.device)
        device = func(probe, *args[1:], **kwargs).device
        if device == reference.device and result.device == device and result.dtype == probe.dtype:
            # An offloaded tensor is on its own device already.
            result = result if kwargs.get("copy") else parts[0]
    if result is parts[0] and device in (None, reference.device):
        return args[0]
    if not isinstance(result, Tensor):
        results = [shards.like(reference, part) for part in result]
        for each in results:
            history.record(each, op.name, args, kwargs)
        return type(result)(results)
    wrapped = shards.like(reference, result, device)
    if not is_sum_of_gradients:
        history.record(wrapped, op.name, args, kwargs)
    if len(operands) == 1 and operands[0] is args[0]:
        rest = args[1:]
        shards.extend_recipe(reference, wrapped, lambda whole: func(whole, *rest, **kwargs))
    return wrapped


def foreach(func: Function, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run a foreach op or a fused optimizer's, in one call for all shards."""
    lists = {
        position: list(value)
        for position, value in enumerate(args)
        if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor)
    }
    targets = _take_alike_shards(list(lists.values()))
    references: list[Shard | None] = list(targets)
    for index, operands in enumerate(() if references else zip(*lists.values(), strict=True)):
        first = operands[0]
        if torch.is_grad_enabled() and any(operand.requires_grad for operand in operands):
            return NotImplemented
        reference = _reference(operands, first if op.in_place else None)
        if reference is None and op.in_place and getattr(first, "is_sharded", False):
            return NotImplemented
        if reference is not None and op.in_place and isinstance(first, Shard):
            shards.widen(first, operands[1].dtype if op.name == "_foreach_copy_" else None)
            targets.append(first)
        references.append(reference)
        for parts, operand in zip(lists.values(), operands, strict=True):
            parts[index] = _plain(operand) if reference is None else _part(operand, reference)
    plain_args = [lists.get(position) or _plain(value) for position, value in enumerate(args)]
    result = func(*plain_args, **{key: _plain(value) for key, value in kwargs.items()})
    if targets and op.in_place:
        shards.note_edit(*targets)
        pairs = zip(references, args[0], strict=True)
        edited = [t if like is not None and isinstance(t, Shard) else None for like, t in pairs]
        history.record_each(edited, op.name, args, kwargs)
    if op.name.startswith("_amp_") and targets:
        # Each rank has looked for infinities in its own shards only.
        origin, found = targets[0]._origin, args[1]
        origin.require_all_ranks("unscales", of_model=True)
        origin.sharder.all_ranks.add_up("the flags of overflow", found)
        found.clamp_(max=1)
    if op.in_place:
        return result and args[0]
    pairs = zip(references, result, strict=True)
    results = tuple(part if like is None else shards.like(like, part) for like, part in pairs)
    made = [each if isinstance(each, Shard) else None for each in results]
    history.record_each(made, op.name, args, kwargs)
    return results


def _take_alike_shards(lists: list[list[Any]]) -> list[Shard]:
    """Replace the tensors with their shards if nothing else is needed, as in an optimizer's step.

    Return the tensors of the first list if so, and else none.
    """
    if not lists or torch.is_grad_enabled() or any(s.in_forward for s in zero_states()):
        return []
    kind, tensors = type(lists[0][0]), list(lists[0])
    if not issubclass(kind, Shard) or any(type(tensor) is not kind for tensor in tensors):
        return []
    origins = [tensor._origin for tensor in tensors]
    replaced = []
    for operands in lists:
        if all(type(operand) is Tensor and not operand.dim() for operand in operands):
            replaced.append(operands)
        elif [getattr(operand, "_origin", None) for operand in operands] == origins:
            replaced.append(list(map(shards.local_of, operands)))
        else:
            return []
    # Offloaded shards may have to move, and frozen 16-bit ones to widen.
    devices = {part.device for parts in replaced for part in parts if part.dim()}
    dtypes = zip(replaced[0], origins, strict=True)
    if len(devices) > 1 or any(part.dtype != origin.spec.master_dtype for part, origin in dtypes):
        return []
    for operands, parts in zip(lists, replaced, strict=True):
        operands[:] = parts
    return tensors


def random(func: Function, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Draw the whole tensor's values, as a plain tensor would, and keep this rank's."""
    tensor = args[0]
    if not isinstance(tensor, Shard) or (shards.records(tensor) and op.in_place):
        return NotImplemented
    if op.in_place:
        shards.widen(tensor)
    whole = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    result = func(whole, *args[1:], **kwargs)
    if op.in_place:
        shards.write(tensor, result)
    else:
        tensor = shards.scatter(tensor, result).requires_grad_(result.requires_grad)
    # Under different seeds each rank's rows are still fair draws, but replicas would differ.
    if tensor._origin.has_replicas:
        history.set_to(tensor, result)
    else:
        history.record_fill(tensor, op.name, args[1:], kwargs)
    return tensor


def reduction(func: Function, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Reduce all elements: each rank its shard, and then all ranks the partial results."""
    tensor, is_norm = args[0], op.name.endswith("norm")
    options = {k: v for k, v in kwargs.items() if v is not None and v is not False}
    options.pop("dtype", None)
    order = [*args[1:], *options.values(), 2][0] if is_norm else None
    if len(args) - 1 + len(options) > is_norm or not options.keys() <= {"p", "ord"}:
        return NotImplemented
    order = 2 if order == "fro" else order
    if is_norm and not (isinstance(order, int | float) and order > 0):
        return NotImplemented
    if op.name == "_foreach_norm":
        return _norms(tensor, cast(float, order), kwargs.get("dtype"))
    # With an order, `linalg.norm` is a matrix's norm.
    if not isinstance(tensor, Shard) or (op.name == "linalg_norm" and (args[1:] or options)):
        return NotImplemented
    if not (tensor._origin.is_split and _differentiates_locally(tensor)):
        return NotImplemented
    if tensor._origin.spec.model_parallel:
        return _norms([tensor], order, kwargs.get("dtype"))[0] if order else NotImplemented

    def reduce(part: Tensor) -> Tensor:
        value: Tensor = func(part, *args[1:], **kwargs)
        return value * (part.numel() / tensor.numel()) if op.name == "mean" else value

    partials = shards.partial_results(tensor, reduce)
    if is_norm:
        return mark_whole(torch.linalg.vector_norm(partials, order), ())
    adds_up = op.name in ("sum", "mean", "count_nonzero")
    return mark_whole(partials.sum() if adds_up else func(partials), ())


def _norms(tensors: Sequence[Tensor], order: float, dtype: torch.dtype | None) -> Any:
    """Compute the norms of many tensors, with one collective for those that are sharded alike."""
    norms: dict[int, Tensor] = {}
    groups: dict[Any, dict[int, Shard]] = defaultdict(dict)
    for index, tensor in enumerate(tensors):
        if isinstance(tensor, Shard) and tensor._origin.is_split and not shards.records(tensor):
            local, origin = shards.local_of(tensor), tensor._origin
            mesh_dim = None if origin.spec.model_parallel else origin.spec.sharding.shard_group
            key = origin.sharder, mesh_dim, local.dtype, local.device
            groups[key][index] = tensor
        else:
            norms[index] = torch.linalg.vector_norm(tensor, order, dtype=dtype)
    for (sharder, mesh_dim, *_), members in groups.items():
        origin = next(iter(members.values()))._origin
        parts = [shards.local_of(tensor) for tensor in members.values()]
        parts = [part if part.numel() else part.new_zeros(1) for part in parts]
        own = torch.stack(_torch.foreach_norm(parts, order, dtype=dtype))
        origin.require_all_ranks("takes the norm of", *members.values())
        if mesh_dim is None:
            sharder = Sharder(sharder.all_ranks, sharder.config)
            mesh_dim = MeshDim(sharder.communicator.size)
            # Ranks with the same elements each count for a share of them.
            shares = [t._origin.spec.distinct_shards / mesh_dim.size for t in members.values()]
            own *= upload([share ** (1 / order) for share in shares], own.dtype, own.device)
        partials = sharder.join(own, len(own), mesh_dim, origin.spec.name).view(-1, len(own))
        found = torch.linalg.vector_norm(partials, order, dim=0).unbind()
        norms.update(zip(members, mark_whole(found, ()), strict=True))
    return tuple(norms[index] for index in range(len(tensors)))


def _reference(operands: Sequence[Tensor], target: Tensor | None) -> Shard | None:
    """Return the sharded operand whose layout the result can have, if there is one.

    A plain operand may differ between ranks, as an activation does. So it is cut into shards only
    to edit a sharded tensor, which all ranks do alike.
    """
    sharded = [operand for operand in operands if isinstance(operand, Shard)]
    if not sharded or not isinstance(target, DTensor | None):
        return None
    reference = target if isinstance(target, Shard) else max(sharded, key=_torch.dtensor_dims)
    for operand in operands:
        if isinstance(operand, Shard) and shards.is_in_forward(operand):
            return None
        is_dtensor = isinstance(operand, DTensor)
        if operand is reference or (is_dtensor and is_aligned(cast(DTensor, operand), reference)):
            continue
        if is_dtensor and not isinstance(operand, Shard):
            return None
        if operand.dim() and not (target is reference and _broadcasts(operand, reference)):
            return None
    return reference


def _broadcasts(tensor: Tensor, reference: Tensor) -> bool:
    pairs = zip(reversed(tensor.shape), reversed(reference.shape), strict=False)
    extra = math.prod(tensor.shape[: max(0, tensor.dim() - reference.dim())])
    return extra == 1 and all(size in (1, wanted) for size, wanted in pairs)


def _differentiates_locally(tensor: Tensor) -> bool:
    """Whether the gradient of this operand is the same function of its shard on all ranks."""
    if not isinstance(tensor, Shard):
        return isinstance(tensor, DTensor) and not tensor.requires_grad
    spec = tensor._origin.spec
    is_plain = spec.sharded and not (spec.is_own_expert or spec.model_parallel)
    return is_plain or not shards.records(tensor)


def _part(operand: Tensor, reference: Shard) -> Tensor:
    """Return the elements of an operand that meet this rank's shard of the reference."""
    if operand is reference:
        return shards.local_with_autograd(reference)
    if isinstance(operand, DTensor) and _torch.is_sharded_alike(operand, reference):
        is_ours = isinstance(operand, Shard)
        part = shards.local_with_autograd(cast(Shard, operand)) if is_ours else operand.to_local()
    else:
        part = cast(Tensor, _plain(operand))
        if not part.dim() and part.device.type == "cpu":
            return part
        if part.dim():
            shape = reference.shape
            part = reference._origin.own_part(part.reshape(part.shape[-len(shape) :]).expand(shape))
    return part.to(shards.local_of(reference).device)


def _plain(value: Any) -> Any:
    """Return a whole copy of a sharded tensor or of its view, and anything else as it is."""
    return value.full_tensor() if getattr(type(value), "is_sharded", False) else value
