"""Whole copies of parameters that a user may read or edit."""

from typing import NoReturn

import torch
from torch import Tensor, nn

from zerograph.errors import UnsupportedError
from zerograph.tensors.sharded_tensor import public_attributes


def lend(whole: Tensor, master: Tensor, name: str, block: str) -> nn.Parameter:
    """Wrap a whole copy as a plain parameter with the master's attributes. Its backward raises."""

    def refuse(_: Tensor) -> NoReturn:
        raise UnsupportedError(
            f"A backward reached the whole copy of '{name}' from {block}, whose gradient would be "
            "lost. Compute what you train on outside the block."
        )

    can_train = whole.is_floating_point() or whole.is_complex()
    copy = nn.Parameter(whole, requires_grad=can_train)
    if can_train:
        copy.register_hook(refuse)
    vars(copy).update(
        {key: value for key, value in public_attributes(master).items() if key != "_is_param"}
    )
    copy.requires_grad_(master.requires_grad)
    return copy


def fingerprint(tensor: Tensor) -> tuple[object, ...]:
    """Return a hash of the tensor's bits, by which to detect an edit."""
    if not tensor.numel():
        return tuple(tensor.shape), str(tensor.dtype)
    width = min(4, tensor.element_size())
    bits = tensor.detach().reshape(-1).view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[width])
    # Weighted sums by row and by column see a change of order too.
    weights = torch.arange(1, 2 * 4096, 2, device=bits.device) * 2654435761
    total = torch.zeros((), dtype=torch.int64, device=bits.device)
    for run in bits.split(len(weights) ** 2 // 16):
        whole_rows = len(run) // len(weights) * len(weights)
        rows, rest = run[:whole_rows].view(-1, len(weights)), run[whole_rows:]
        for sums in (rows.sum(dim=0), rows.sum(dim=1), rest):
            total = total * 1000003 + (sums * weights[: len(sums)]).sum()
    return tuple(tensor.shape), str(tensor.dtype), int(total)
