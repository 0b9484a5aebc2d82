"""Registers the device's operators, and writes those that only CUDA has."""

import warnings

import torch
from torch.nn import functional

from tests import hostcuda

aten = torch.ops.aten

# Their composite kernels would call other operators than CUDA's own do.
_WHOLE = (
    *("native_layer_norm", "native_group_norm", "convolution", "convolution_backward"),
    *("_chunk_cat.out", "split_with_sizes_copy.out"),
)
_plain_attention = functional.scaled_dot_product_attention
_library = torch.library.Library("aten", "IMPL")


def _flash_attention(
    query, key, value, dropout_p=0.0, is_causal=False, return_debug_mask=False, *, scale=None
):
    result, logsumexp = aten._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, dropout_p, is_causal, scale=scale
    )
    random_state = [query.new_zeros(shape, dtype=torch.uint64) for shape in ([2], [])]
    lengths = None, None, query.shape[2], key.shape[2]
    result = torch.empty_like(query).copy_(result)
    return result, logsumexp.contiguous(), *lengths, *random_state, query.new_zeros(0)


def _flash_attention_backward(gradient, query, key, value, result, logsumexp, *rest, scale=None):
    *_lengths, dropout_p, is_causal, _seed, _offset = rest
    gradients = aten._scaled_dot_product_flash_attention_for_cpu_backward(
        gradient, query, key, value, result, logsumexp, dropout_p, is_causal, scale=scale
    )
    pairs = zip((query, key, value), gradients, strict=True)
    return tuple(torch.empty_like(tensor).copy_(own) for tensor, own in pairs)


def _attention(
    query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False
):
    """Takes flash attention where CUDA would and the CPU's kernel can stand in for it."""
    if attn_mask is not None or dropout_p or not query.is_cuda or query.shape[-1] % 8:
        arguments = query, key, value, attn_mask, dropout_p, is_causal
        return _plain_attention(*arguments, scale=scale, enable_gqa=enable_gqa)
    flash = aten._scaled_dot_product_flash_attention.default
    return flash(query, key, value, dropout_p, is_causal, scale=scale)[0]


def _addmm_into_fp32(total, left, right, out_dtype, *, beta=1, alpha=1, out):
    assert left.dtype == right.dtype and out.dtype == out_dtype == torch.float32
    return torch.addmm(total, left.float(), right.float(), beta=beta, alpha=alpha, out=out)


def _runs_whole(space, name):
    if space == "c10d":
        return torch._C._dispatch_has_kernel_for_dispatch_key(f"{space}::{name}", "CPU")
    return space == "aten" and (name in _WHOLE or name.startswith("_foreach_"))


def install():
    hostcuda.library.register_kernels()
    for operator in torch._C._dispatch_get_all_op_names():
        space, _, name = operator.partition("::")
        if _runs_whole(space, name):
            hostcuda.library.register_cpu_kernel(space.encode(), name.encode())
    with warnings.catch_warnings(action="ignore"):
        _library.impl("_scaled_dot_product_flash_attention", _flash_attention, "CUDA")
        backward = "_scaled_dot_product_flash_attention_backward"
        _library.impl(backward, _flash_attention_backward, "CUDA")
        _library.impl("addmm.dtype_out", _addmm_into_fp32, "CUDA")
    # On a GPU too, a Dynamo graph has one call of this name, whichever kernel that takes.
    _attention.__name__ = _plain_attention.__name__
    functional.scaled_dot_product_attention = torch.compiler.allow_in_graph(_attention)
