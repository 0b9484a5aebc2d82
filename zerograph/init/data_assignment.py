"""Makes `plain.data = sharded` gather the value, as in `new.weight.data = old.weight.data.clone()`.

torch offers that assignment to the target's `__torch_function__` only. It would give a plain
parameter the null pointer of the `DTensor`'s wrapper, and the next use would crash the process. No
hook sees it, so `nn.Parameter` gets a setter. This is the one attribute of torch that is replaced.
"""

import functools
from typing import Any

from torch import Tensor, nn

from zerograph.tensors.sharded_tensor import ShardedTensor, ShardedView

_DATA: Any = Tensor.data


@functools.cache
def watch_data_assignments() -> None:
    """Install the setter, once for the process. Reading `data` stays torch's own C function."""
    nn.Parameter.data = property(_DATA.__get__, _assign)  # type: ignore[assignment]


def _assign(parameter: nn.Parameter, value: Any) -> None:
    if hasattr(type(value), "stands_in"):
        value = value.detach()
    if isinstance(value, ShardedTensor | ShardedView) and not hasattr(parameter, "stands_in"):
        value.__torch_function__(_DATA.__set__, (type(value),), (parameter, value))
    else:
        _DATA.__set__(parameter, value)
