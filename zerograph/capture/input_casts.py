"""Lets floating inputs of another dtype into a model, and rounds them as late as possible.

A cast at the forward's entry would round targets, timesteps and counts too. So a function mode
casts a tensor only where it meets an operand in the compute dtype, in an op that wants one dtype.
A model whose inputs are all integers or in the compute dtype never runs under that mode.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from zerograph import _torch

# Products, convolutions and attention take all their operands in the compute dtype.
_PRODUCTS = (
    *("linear", "bilinear", "matmul", "__matmul__", "__rmatmul__", "linalg_matmul", "einsum"),
    *("mm", "bmm", "mv", "dot", "vdot", "inner", "tensordot", "linalg_multi_dot", "linalg_vecdot"),
    *("addmm", "addmv", "addbmm", "baddbmm", "_grouped_mm", "grouped_mm", "prelu", "embedding_bag"),
    *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)),
    *("convolution", "conv_tbc", "scaled_dot_product_attention", "multi_head_attention_forward"),
    *(
        f"{kind}{cell}"
        for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu")
        for cell in ("", "_cell")
    ),
)
# A norm takes its input in the dtype of its weights or statistics.
_NORMS = "layer_norm", "group_norm", "rms_norm", "batch_norm", "instance_norm"
# These ops write into their first operand or a copy of it, and want their source in its dtype.
_WRITES = tuple(
    f"{name}{suffix}"
    for name in (
        *("index_put", "index_add", "index_copy", "masked_scatter"),
        *("scatter", "scatter_add", "scatter_reduce"),
    )
    for suffix in ("", "_")
)
# torch lacks type promotion for these ops.
_PROMOTED = (
    *("huber_loss", "binary_cross_entropy", "cross_entropy", "nll_loss"),
    *("lerp", "cdist", "cross", "linalg_cross", "grid_sample"),
)
_CASTING = frozenset((*_PRODUCTS, *_NORMS, *_WRITES, *_PROMOTED, "__setitem__"))


class InputCasts(TorchFunctionMode):
    """Casts the operands of the ops that join the compute dtype with another floating one."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.dtype = dtype

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _CASTING and "out" not in kwargs and "out_dtype" not in kwargs:
            args, kwargs = _joined(name, self.dtype, args, kwargs)
        elif name == "tag_activation_checkpoint":
            args = _torch.traced_under_mode(self, args[0]), *args[1:]
        return func(*args, **kwargs)


def _joined(name: str, compute_dtype: torch.dtype, args: Any, kwargs: Any) -> Any:
    """Return the arguments of an op in the one dtype in which it runs."""
    operands = _floating((*args, *kwargs.values()))
    dtypes = [operand.dtype for operand in operands]
    if len(set(dtypes)) < 2:
        return args, kwargs
    if name in _PRODUCTS or name in _NORMS:
        # Autocast on a GPU has rules of its own for these, and keeps some norms in fp32.
        if operands[0].is_cuda and torch.is_autocast_enabled("cuda"):
            return args, kwargs
        if name in _NORMS and dtypes[0] != compute_dtype:
            return (args[0].to(dtypes[1]), *args[1:]), kwargs
    if compute_dtype not in dtypes or name in _NORMS:
        return args, kwargs
    dtype = compute_dtype if name in _PRODUCTS else dtypes[0]
    if name in _PROMOTED:
        dtype = functools.reduce(torch.promote_types, dtypes)
    return _cast(args, dtype), {key: _cast(value, dtype) for key, value in kwargs.items()}


def _floating(value: Any) -> list[Tensor]:
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in _floating(item)]
    return [value] if isinstance(value, Tensor) and value.is_floating_point() else []


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if type(value) in (list, tuple):
        return type(value)([_cast(item, dtype) for item in value])
    return value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() else value


# In code that Dynamo has given up on, these run as plain Python and are no frames to compile.
_torch.skip_frame_and_callees(InputCasts.__torch_function__.__code__)


def cast_assigned_values(module: fx.GraphModule) -> None:
    """Add the casts of `x[index] = value` to a Dynamo graph. torch 2.15 shows those to no mode."""
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=operator.setitem):
        examples: Any = fx.map_arg(node.args, lambda source: source.meta.get("example_value"))
        target, _, value = examples
        if len(_floating([target, value])) == 2 and target.dtype != value.dtype:
            with graph.inserting_before(node):
                node.update_arg(2, graph.call_method("to", (node.args[2], target.dtype)))
            module.recompile()


def casts_for(inputs: Any, dtype: torch.dtype | None) -> InputCasts | None:
    """Return the mode for a forward with these inputs, if one is of another floating dtype."""

    def differs(tensor: Tensor) -> bool:
        return tensor.is_floating_point() and tensor.dtype != dtype

    if dtype is None or not _torch.tree_any_only(Tensor, differs, inputs):
        return None
    return InputCasts(dtype)


@contextlib.contextmanager
def casting_inputs_of(model: nn.Module, dtype: torch.dtype | None) -> Iterator[None]:
    """Give the forwards of a model that is not compiled the same casts, for a while."""
    modes: list[contextlib.ExitStack] = []

    def enter(_: nn.Module, *inputs: Any) -> None:
        modes.append(contextlib.ExitStack())
        modes[-1].enter_context(casts_for(inputs, dtype) or contextlib.nullcontext())

    with (
        model.register_forward_pre_hook(enter, prepend=True, with_kwargs=True),
        model.register_forward_hook(lambda *_: modes.pop().close(), always_call=True),
    ):
        yield
