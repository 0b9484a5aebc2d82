"""A linear layer on a packed weight, as ops that neither a compiler nor autograd looks into.

So the backward saves only the packed weight, which is gathered again, and dequantizes it itself.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx

from zerograph import _torch
from zerograph.passes.measure_costs import OP_COSTS
from zerograph.quantized.codecs import CODECS


@contextlib.contextmanager
def _as_the_library_expects(tensor: Tensor) -> Iterator[None]:
    with _torch.with_torch_function(), torch.autocast(tensor.device.type, enabled=False):
        yield


@torch.library.custom_op("zerograph::quantized_linear", mutates_args=())
def _linear(x: Tensor, packed: Tensor, bias: Tensor | None, codec: str) -> Tensor:
    with _as_the_library_expects(x), torch.no_grad():
        return CODECS[codec].linear(x.contiguous(), packed, bias).to(x.dtype).contiguous()


@torch.library.custom_op("zerograph::dequantize", mutates_args=())
def _dequantize(packed: Tensor, gradient: Tensor, codec: str) -> Tensor:
    """Reading the gradient keeps the partitioner from moving this into the forward."""
    with _as_the_library_expects(packed), torch.no_grad():
        values = CODECS[codec].dequantize(packed, gradient.dtype)
    return values.clone() if _torch.same_storage(values, packed) else values


@_linear.register_fake
def _(x: Tensor, packed: Tensor, bias: Tensor | None, codec: str) -> Tensor:
    return x.new_empty(*x.shape[:-1], CODECS[codec].shape[0])


@_dequantize.register_fake
def _(packed: Tensor, gradient: Tensor, codec: str) -> Tensor:
    return gradient.new_empty(CODECS[codec].shape)


def _save_packed(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.codec = inputs[3]
    ctx.save_for_backward(*[inputs[1]] * ctx.needs_input_grad[0])


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    for_input = for_bias = None
    if ctx.needs_input_grad[0]:
        for_input = gradient @ _dequantize(*ctx.saved_tensors, gradient.detach(), ctx.codec)
    if ctx.needs_input_grad[2:3] == (True,):
        for_bias = gradient.reshape(-1, gradient.shape[-1]).sum(0)
    return for_input, None, for_bias, None


def _cost(node: fx.Node, shape_of: Callable[[Tensor], list[Any]]) -> tuple[Any, Any]:
    """Return the FLOPs, and the bytes of the dequantized weight that the kernel may make."""
    x: Any = node.all_input_nodes[0].meta["val"]
    shape = CODECS[str(node.args[3])].shape
    return 2 * math.prod(shape_of(x)) * shape[0], math.prod(shape) * x.itemsize


_linear.register_autograd(_differentiate, setup_context=_save_packed)

QUANTIZED_LINEAR = torch.ops.zerograph.quantized_linear.default
OP_COSTS[QUANTIZED_LINEAR] = _cost
