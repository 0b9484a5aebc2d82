"""Brings a few numbers to the host without emptying the GPU's queue."""

from typing import Any

import torch
from torch import Tensor


class Readback:
    """A copy to the host that starts now. Reading it waits only for the kernels before it."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy, self._event = tensor, None
        if tensor.is_cuda:
            self._copy, self._event = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
            self._event.record()

    @property
    def is_ready(self) -> bool:
        return self._event is None or self._event.query()

    def read(self) -> Any:
        """Return the values, as `tolist` does."""
        if self._event is not None and not self.is_ready:
            self._event.synchronize()
        return self._copy.tolist()
