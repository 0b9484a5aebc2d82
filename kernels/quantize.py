"""Symmetric quantization in blocks. A block that is not finite stays so.

Values are flat, and cut into rows of `chunk`, of which the last may be short or missing. Each row
has its own blocks. A code is stored with half its range added, and with 4 bits a byte holds one of
the block's first half and one of its second.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from zerograph.kernels.dispatch import suits_triton

# A block below this is stored as zeros, since the inverse of its scale could overflow.
SMALLEST = 1e-36


class Packets(NamedTuple):
    """Quantized blocks. Within a row, the codes and the scales are each contiguous."""

    codes: Tensor  # uint8, [..., rows, blocks, bytes]
    scales: Tensor  # fp32, [..., rows, blocks]
    bits: int

    @property
    def block(self) -> int:
        return self.codes.shape[-1] * 8 // self.bits


def quantize(values: Tensor, chunk: int, packets: Packets) -> None:
    """Fill the packets."""
    if suits_triton(values):
        from zerograph.kernels import quantize_triton

        quantize_triton.quantize(values, chunk, packets)
    else:
        quantize_in_torch(values, chunk, packets)


def dequantize(values: Tensor, chunk: int, packets: Packets) -> None:
    """Fill the values with the sum, in fp32, over the packets' first dimension."""
    if suits_triton(values):
        from zerograph.kernels import quantize_triton

        quantize_triton.dequantize(values, chunk, packets)
    else:
        dequantize_in_torch(values, chunk, packets)


def quantize_in_torch(values: Tensor, chunk: int, packets: Packets) -> None:
    middle = 2 ** (packets.bits - 1)
    for row, (codes, scales) in enumerate(zip(packets.codes, packets.scales, strict=True)):
        own = values[row * chunk : (row + 1) * chunk]
        blocks = values.new_empty(len(scales), packets.block, dtype=torch.float32)
        blocks.view(-1)[: len(own)] = own
        blocks.view(-1)[len(own) :] = 0
        largest = torch.maximum(blocks.amax(dim=1), -blocks.amin(dim=1))
        torch.div(largest, middle - 1, out=scales)
        gains = torch.where(largest > SMALLEST, (middle - 1) / largest, 0)
        # The cast cuts off the fraction. It is far quicker by way of int32.
        levels = blocks.mul_(gains[:, None]).add_(middle + 0.5).to(torch.int32)
        if packets.bits == 4:
            low, high = levels.chunk(2, dim=1)
            levels = low.add(high, alpha=16)
        codes.copy_(levels)


def dequantize_in_torch(values: Tensor, chunk: int, packets: Packets) -> None:
    middle = 2 ** (packets.bits - 1)
    for row in range(packets.codes.shape[1]):
        total = None
        for codes, scales in zip(packets.codes[:, row], packets.scales[:, row], strict=True):
            levels = torch.cat([codes & 15, codes >> 4], dim=1) if packets.bits == 4 else codes
            term = levels.float().sub_(middle)
            if total is None:
                total = term.mul_(scales[:, None])
            else:
                total.addcmul_(term, scales[:, None])
        assert total is not None
        own = values[row * chunk : (row + 1) * chunk]
        own.copy_(total.view(-1)[: len(own)])
