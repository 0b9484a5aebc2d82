"""Whole copies of parameters that a user may read or edit."""

from typing import NoReturn

from torch import Tensor, nn

from zerograph.coordination.edits import checksum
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
    return tuple(tensor.shape), str(tensor.dtype), checksum(tensor)
