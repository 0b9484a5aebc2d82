"""The matrix product that makes a weight's gradient, and can add it to a sum as it goes.

That saves writing the gradient and reading it back. The sums reach the op past its graph, so one
compiled segment serves the first micro-step and the later ones.
"""

import contextlib
import contextvars
import functools
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

_sums: contextvars.ContextVar[Mapping[int, Tensor] | None] = contextvars.ContextVar(
    "sums", default=None
)


@contextlib.contextmanager
def adding_to(sums: Mapping[int, Tensor]) -> Iterator[None]:
    """Make the products of these places add to their sums. Their results are then undefined."""
    token = _sums.set(sums)
    try:
        yield
    finally:
        _sums.reset(token)


def can_add_to(total: torch.dtype, factors: torch.dtype, device: torch.device) -> bool:
    """Whether a product of factors in one dtype can be added to a sum in the other."""
    if total == factors:
        return True
    if device.type != "cuda" or total != torch.float32 or torch.version.hip:
        return False
    return factors in (torch.bfloat16, torch.float16) and _has_mixed_products(device)


@functools.cache
def _has_mixed_products(device: torch.device) -> bool:
    """cuBLAS writes fp32 results of 16-bit factors from sm_80 on."""
    return torch.cuda.get_device_capability(device) >= (8, 0)


def add_product(total: Tensor, left: Tensor, right: Tensor, beta: int = 1) -> None:
    """Add a product to a sum, without rounding it to the factors' dtype first."""
    wider = {} if total.dtype == left.dtype else {"out_dtype": total.dtype}
    torch.addmm(total, left, right, beta=beta, out=total, **wider)  # type: ignore[call-overload]


def _allocate(left: Tensor, right: Tensor, *_: object) -> Tensor:
    return left.new_empty(left.shape[0], right.shape[1])


def _product(left: Tensor, right: Tensor, place: int, transposed: bool) -> Tensor:
    result, total = _allocate(left, right), (_sums.get() or {}).get(place)
    if total is None:
        return torch.mm(left, right, out=result)
    add_product(total.t() if transposed else total, left, right)
    return result


# `custom_op` would put several Python frames around each call. In a profile, names that start with
# `zerograph::` are the schedule's nodes.
_library = torch.library.Library("zerograph_ops", "FRAGMENT")
_library.define("product(Tensor left, Tensor right, int place, bool transposed) -> Tensor")
_library.impl("product", _product, "CompositeExplicitAutograd")
torch.library.register_fake("zerograph_ops::product", _allocate, lib=_library)

PRODUCT = torch.ops.zerograph_ops.product.default
