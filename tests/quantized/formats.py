"""The quantized formats of bitsandbytes and torchao, and one with only FSDP2's hooks."""

import bitsandbytes
import torch
from torch import nn
from torch.nn import functional
from torchao import quantization
from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import to_nf4

from tests import world

WIDTH = 128


class Hooked(torch.Tensor):
    """int8 with one scale, which its hook dequantizes."""

    @staticmethod
    def __new__(cls, codes, scale):
        return cls._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype, device=codes.device)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is functional.linear:
            return func(args[0], args[1].codes * args[1].scale, *args[2:])
        return torch._C._disabled_torch_function_impl(func, types, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        return cls(func(args[0].codes), args[0].scale)

    def fsdp_pre_all_gather(self, mesh, outer_size, outer_stride, module, mp_policy):
        return (self.codes,), self.scale

    def fsdp_post_all_gather(self, outputs, metadata, param_dtype, *, out=None):
        return outputs[0] * metadata.to(param_dtype), outputs


def quantize(layer, kind):
    """Return a frozen layer with the same values in this format."""
    weight = layer.requires_grad_(False).to(world.DEVICE).weight.data
    if kind.startswith("bnb"):
        settings = {"quant_type": "nf4"} if kind == "bnb nested" else {"compress_statistics": False}
        packed = bitsandbytes.nn.Linear4bit(layer.in_features, layer.out_features, **settings)
        packed.load_state_dict(layer.state_dict())
        return packed.to(world.DEVICE).requires_grad_(False)
    if kind == "int8":
        quantization.quantize_(layer, quantization.Int8WeightOnlyConfig())
    elif kind == "nf4":
        layer.weight = nn.Parameter(to_nf4(weight), requires_grad=False)
    elif kind == "hooks":
        scale = weight.abs().max() / 127
        layer.weight = nn.Parameter(Hooked((weight / scale).to(torch.int8), scale), False)
    return layer


class Adapted(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.base = quantize(nn.Linear(WIDTH, WIDTH), kind)
        self.down, self.up = nn.Linear(WIDTH, 1, bias=False), nn.Linear(1, WIDTH, bias=False)

    def forward(self, x):
        return (self.base(x) + self.up(self.down(x))).tanh()


def build(kind, blocks=4):
    torch.manual_seed(0)
    return nn.Sequential(*(Adapted(kind) for _ in range(blocks))).to(world.DEVICE)
