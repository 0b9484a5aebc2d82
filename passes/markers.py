"""The ops that stand for a weight and its gradient while Dynamo and AOTAutograd trace."""

from typing import Any

import torch
from torch import Tensor, fx

from zerograph.errors import UnsupportedError


def _never_runs() -> UnsupportedError:
    return UnsupportedError(
        "A parameter is read where zerograph cannot schedule its gather: in a function with a "
        "torch.compile of its own, or in the body of an op such as torch.cond or flex_attention. "
        "Remove that torch.compile, or read the parameter outside and pass it in."
    )


def _metadata(description: str) -> tuple[list[int], dict[str, Any]]:
    device, dtype, *shape = description.split()
    return list(map(int, shape)), {"dtype": getattr(torch, dtype), "device": device}


@torch.library.custom_op("zerograph::read", mutates_args=())
def _read(handle: Tensor, description: str) -> Tensor:
    if not torch.compiler.is_compiling():
        raise _never_runs()
    # To guard on `hasattr(model, "dtype")`, Dynamo runs that property, which looks at a weight.
    shape, options = _metadata(description)
    return torch.zeros((), **options).expand(shape)


@torch.library.custom_op("zerograph::reduce", mutates_args=())
def _reduce(gradient: Tensor, handle: Tensor) -> Tensor:
    raise _never_runs()


@_read.register_fake
def _(handle: Tensor, description: str) -> Tensor:
    shape, options = _metadata(description)
    return handle.new_empty(shape, **options)


@_reduce.register_fake
def _(gradient: Tensor, handle: Tensor) -> Tensor:
    return torch.empty_like(handle)


def _save_handle(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0])


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
    return REDUCE(gradient, *ctx.saved_tensors), None


_read.register_autograd(_differentiate, setup_context=_save_handle)

READ = torch.ops.zerograph.read.default
REDUCE = torch.ops.zerograph.reduce.default


def add_term(marker: fx.Node, term: Any) -> None:
    """Make a `reduce` marker take the sum of this term and its own gradient."""
    terms = term, marker.args[0]
    first, second = (each.meta["val"] for each in terms)  # type: ignore[union-attr]
    with marker.graph.inserting_before(marker), first.fake_mode:
        total = marker.graph.call_function(torch.ops.aten.add.Tensor, terms)
        total.meta = {**marker.meta, "val": first + second}
    total.meta.pop("tensor_meta", None)
    marker.update_arg(0, total)
