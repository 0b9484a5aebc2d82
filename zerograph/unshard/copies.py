"""Whole copies of parameters that a user may read or edit."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NoReturn

from torch import Tensor, nn

from zerograph import _torch
from zerograph.capture.modules import uninstalled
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
    vars(copy).update({k: v for k, v in public_attributes(master).items() if k != "_is_param"})
    return copy.requires_grad_(master.requires_grad)  # type: ignore[return-value]


@contextlib.contextmanager
def as_plain(model: nn.Module, pairs: Sequence[tuple[Tensor, Tensor]]) -> Iterator[None]:
    """Give the modules their own classes for a while, and each master's copy in its place."""
    tables = [_torch.own_parameters(module) for module in model.modules()]

    def swap(by_id: dict[int, Tensor]) -> None:
        for table in tables:
            table.update({n: by_id[id(p)] for n, p in table.items() if id(p) in by_id})

    with uninstalled(model):
        swap({id(master): copy for master, copy in pairs})
        try:
            yield
        finally:
            swap({id(copy): master for master, copy in pairs})


def fingerprint(tensor: Tensor) -> tuple[object, ...]:
    """Return a hash of the tensor's bits, by which to detect an edit."""
    return tuple(tensor.shape), str(tensor.dtype), checksum(tensor)
