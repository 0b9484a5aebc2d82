"""Notices parameters that were added, removed or replaced after `compile`."""

import weakref

from torch import nn

from zerograph import _torch
from zerograph.errors import UnsupportedError


class Census:
    """A model's parameters as `compile` left them."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)
        self._expected = self._parameters(model)
        self._tables = self._table_ids(model)

    def check(self) -> None:
        """Raise if the model has other parameters now."""
        model = self._model()
        if model is None or (tables := self._table_ids(model)) == self._tables:
            return
        found = self._parameters(model)
        for name in sorted(found.keys() | self._expected.keys()):
            if found.get(name) is not self._expected.get(name):
                raise UnsupportedError(
                    f"'{name}' was added, removed or replaced after zerograph.compile, so it "
                    "would not be kept in step between ranks. Finish the model before compiling "
                    "it; to change values, use load_state_dict or an in-place edit."
                )
        self._tables = tables

    @staticmethod
    def _parameters(model: nn.Module) -> dict[str, nn.Parameter]:
        return dict(nn.Module.named_parameters(model, remove_duplicate=False))

    @staticmethod
    def _table_ids(model: nn.Module) -> list[int]:
        ids: list[int] = []
        modules = [model]
        for module in modules:
            ids += map(id, _torch.own_parameters(module).values())
            modules += (child for child in _torch.own_modules(module).values() if child is not None)
        return ids
