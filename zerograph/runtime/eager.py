"""Weights for the code that Dynamo cannot capture.

A read gathers the whole unit and ties it into autograd as one node, so its gradients arrive
as one bucket. What autograd would save of a weight is replaced by a note of where to find it.
"""

import contextlib
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from zerograph import _torch
from zerograph.offload.activations import Saved
from zerograph.runtime.all_gather import Weight
from zerograph.runtime.core import Runtime, refuse_double_backward
from zerograph.runtime.masters import Versions

_READ = "zerograph_weights"


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, runtime: Runtime, weights: Mapping[int, Tensor], *_: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.zerograph_runtime, ctx.params = runtime, list(weights)
        ctx.versions = runtime.versions(())
        outputs = tuple(weight.detach() for weight in weights.values())
        if _torch.can_hook_saved_tensors():
            ctx.save_for_backward(*outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        runtime: Runtime = ctx.zerograph_runtime
        refuse_double_backward()
        runtime.require_unchanged(ctx.versions)
        runtime.enter_backward()
        present = {p: g for p, g in zip(ctx.params, gradients, strict=True) if g is not None}
        if present:
            runtime.executor.add_gradients(runtime.layout.specs[ctx.params[0]].unit, present)
        return (None,) * (2 + len(gradients))


class _Relink(torch.autograd.Function):
    """Gives the values of a later all-gather the place that an earlier weight has in autograd."""

    @staticmethod
    def forward(ctx: Any, earlier: Tensor, weight: Tensor) -> Tensor:
        return weight.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:  # type: ignore[override]
        return gradient, None


def attach(runtime: Runtime, weights: Mapping[int, Tensor]) -> dict[int, Tensor]:
    """Tie weights of one unit into autograd, as one node.

    That node saves its outputs without their values, so that `_input_of` can find them again.
    """
    hooks: Any = contextlib.nullcontext()
    if _torch.can_hook_saved_tensors():
        hooks = torch.autograd.graph.saved_tensors_hooks(_pack_metadata, _unpack_metadata)
    with hooks:
        attached = _Attach.apply(runtime, weights, *map(runtime.handles.of, weights))
    return dict(zip(weights, attached, strict=True))


def read_weight(runtime: Runtime, param: int) -> Tensor:
    """Return the parameter's unsharded weight, tied into autograd if it trains."""
    unit = runtime.layout.specs[param].unit
    held = runtime.need(unit)
    if not torch.is_grad_enabled() or param not in runtime.trainable:
        return held.weights[param].as_subclass(Weight)
    if held.attached is None:
        params = [p for p in runtime.layout.units[unit].params if p in runtime.trainable]
        held.attached = attach(runtime, {param: held.weights[param] for param in params})
        for weight in held.attached.values():
            weight.__class__ = Weight
    if (function := _torch.running_custom_function()) is None:
        return held.attached[param]
    # A tiled MLP or a hand-written checkpoint runs its module again in its backward, and asks
    # `autograd.grad` for the weights that it was given, or has just read.
    read = function.metadata.setdefault(_READ, weakref.WeakValueDictionary())
    if (weight := read.get((runtime, param))) is None:
        weight = held.attached[param]
        if (earlier := _input_of(function, runtime, param)) is not None:
            weight = _Relink.apply(earlier, held.weights[param])
            weight.__class__ = Weight
        read[runtime, param] = weight
    return weight  # type: ignore[no-any-return]


def _input_of(function: Any, runtime: Runtime, param: int) -> Tensor | None:
    """Return a tensor without values in the place of the weight that the function took, if any."""
    for node, position in function.next_functions:
        if getattr(node, "zerograph_runtime", None) is runtime and node.params[position] == param:
            # A backward inside the function's own may have run the node, and freed its outputs.
            with contextlib.suppress(RuntimeError, IndexError):
                return node.saved_tensors[position]  # type: ignore[no-any-return]
    return None


class _AttachCopy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, runtime: Runtime, param: int, whole: Tensor, handle: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.runtime, ctx.param = runtime, param
        return whole.data

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:  # type: ignore[override]
        if gradient is not None:
            ctx.runtime.add_gradient(ctx.param, gradient)
        return None, None, None, None


def attach_copy(runtime: Runtime, param: int, whole: Tensor) -> Tensor:
    """Tie a whole copy of a master into autograd, for a use outside the model's forward."""
    return cast(Tensor, _AttachCopy.apply(runtime, param, whole, runtime.handles.of(param)))


class _WeightNote(NamedTuple):
    """A view of a unit's buffer, or of one weight's cast."""

    unit: int
    cast_of: int | None
    dtype: torch.dtype
    geometry: tuple[Any, Any, Any]
    versions: Versions
    spec: Any  # the spec of the DTensor around the view, if any


class SavedWeights(torch.autograd.graph.saved_tensors_hooks):
    """Keeps gathered weights out of what autograd saves. Others go to the host, or outer hooks."""

    def __init__(self, runtime: Runtime, releases: bool) -> None:
        outer, hands_on = _torch.saved_tensor_hooks(), user_hooks_saved_tensors()
        pack_other, unpack_other = outer or (_pack_plain, _unpack_plain)

        # Code that Dynamo has given up on saves tensors too, and Dynamo would trace the hooks.
        @torch.compiler.disable
        def pack(tensor: Tensor) -> Any:
            if (note := _note(runtime, tensor)) is None:
                return runtime.activations.pack(tensor) or pack_other(tensor)
            return note if releases else pack_other(tensor)

        @torch.compiler.disable
        def unpack(saved: Any) -> Tensor:
            if isinstance(saved, Saved):
                return runtime.activations.unpack(saved)
            return _find(runtime, saved) if isinstance(saved, _WeightNote) else unpack_other(saved)

        vars(pack).update(hands_on=hands_on, zerograph_runtime=runtime, outer_hooks=outer)
        super().__init__(pack, unpack)


def around_graph(inputs: Iterable[Any]) -> contextlib.AbstractContextManager[None]:
    """Spare what a captured graph saves from `SavedWeights`, which costs Python calls for each.

    A graph saves no weight that it reads itself, so only its inputs can be one.
    """
    hooks = _torch.saved_tensor_hooks()
    runtime: Runtime | None = hooks and getattr(hooks[0], "zerograph_runtime", None)  # type: ignore[assignment]
    if runtime is None or runtime.activations.enabled or any(_note(runtime, x) for x in inputs):
        return contextlib.nullcontext()
    return _torch.outer_saved_tensor_hooks()


def user_hooks_saved_tensors() -> bool:
    """Whether what autograd saves now goes to hooks other than ours, such as a checkpoint's."""
    hooks = _torch.saved_tensor_hooks()
    return hooks is not None and bool(getattr(hooks[0], "hands_on", True))


def _note(runtime: Runtime, tensor: Tensor) -> _WeightNote | None:
    spec = None
    if type(tensor) is DTensor:
        spec, tensor = _torch.dtensor_spec(tensor), _torch.local_tensor(tensor)
    if type(tensor) not in (Tensor, Weight) or tensor.layout != torch.strided or tensor.is_conj():
        return None
    unit, cast_of = runtime.gatherer.unit_under(tensor), None
    if unit is None:
        cast_of = _cast_source(runtime, _torch.view_base(tensor))
        if cast_of is None:
            return None
        unit, params = runtime.layout.specs[cast_of].unit, [cast_of]
    else:
        start = tensor.storage_offset() * tensor.element_size()
        specs = runtime.layout.specs
        params = [p for p in runtime.layout.units[unit].params if specs[p].offset <= start][-1:]
    geometry = tensor.size(), tensor.stride(), tensor.storage_offset()
    return _WeightNote(unit, cast_of, tensor.dtype, geometry, runtime.versions(params), spec)


def _cast_source(runtime: Runtime, tensor: Tensor) -> int | None:
    """The parameter that the tensor is a cast of, as autocast makes one for every matmul."""
    node: Any = tensor.grad_fn
    if node is None or node.name() != "ToCopyBackward0" or not tensor.is_contiguous():
        return None
    source, position = node.next_functions[0]
    ours = getattr(source, "zerograph_runtime", None) is runtime
    here = tensor.device == runtime.communicator.device
    return source.params[position] if ours and here else None


def _find(runtime: Runtime, note: _WeightNote) -> Tensor:
    runtime.require_unchanged(note.versions)
    if _torch.in_backward():
        refuse_double_backward()
        runtime.enter_backward()
    weights = runtime.need(note.unit).weights
    if note.cast_of is None:
        source = next(iter(weights.values()))
    else:
        source = weights[note.cast_of].to(note.dtype, copy=True)
    size, stride, offset = note.geometry
    found = torch.empty(0, dtype=note.dtype, device=source.device)
    found.set_(source.untyped_storage(), offset, size, stride)
    return found if note.spec is None else _torch.dtensor_of(note.spec, found)


def _pack_metadata(tensor: Tensor) -> Any:
    return tensor.shape, tensor.dtype, tensor.device


def _unpack_metadata(metadata: Any) -> Tensor:
    shape, dtype, device = metadata
    return torch.empty((), dtype=dtype, device=device).expand(shape)


def _pack_plain(tensor: Tensor) -> Any:
    return tensor.detach(), _torch.version(tensor)


def _unpack_plain(saved: tuple[Tensor, int]) -> Tensor:
    # Autograd skips its own version check for a tensor that went through hooks.
    tensor, version = saved
    if _torch.version(tensor) != version:
        raise RuntimeError(
            "A tensor needed for gradient computation has been modified by an inplace operation: "
            f"the one of shape {tuple(tensor.shape)} was saved at version {version} and is at "
            f"{_torch.version(tensor)}. torch.autograd.set_detect_anomaly(True) shows its use."
        )
    return tensor
