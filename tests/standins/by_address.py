"""A stand-in for Liger's and the hub's kernels, which take their tensors by address.

No compiler can trace such a launch, since a fake tensor has no address.
"""

import types

import torch


@torch.compiler.disable
def _launch(*tensors):
    assert all(tensor.data_ptr() for tensor in tensors)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, epsilon):
        _launch(x, weight)
        scale = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
        ctx.save_for_backward(x, weight, scale)
        return weight * (x * scale).to(x.dtype)

    @staticmethod
    def backward(ctx, gradient):
        x, weight, scale = ctx.saved_tensors
        _launch(gradient, x, weight)
        normed, weighted = x * scale, gradient.float() * weight
        of_x = scale * (weighted - normed * (weighted * normed).mean(-1, keepdim=True))
        of_weight = (gradient * normed).flatten(0, -2).sum(0)
        return of_x.to(x.dtype), of_weight.to(weight.dtype), None


def forward(norm, x):
    return _RMSNorm.apply(x, norm.weight, norm.variance_epsilon)


def use(model):
    """Set the kernel's `forward` on each RMS norm of a transformers model, as the libraries do."""
    for module in model.modules():
        if hasattr(module, "variance_epsilon"):
            module.forward = types.MethodType(forward, module)
    return model
