"""The functions that Dynamo compiles for one model."""

import itertools
import types
from collections.abc import Callable, Hashable
from typing import Any

import torch

from zerograph.compiler.backend import dynamo_backend
from zerograph.config import Backend

_serials = itertools.count()


class Frames:
    """Dynamo keeps graphs, and counts recompiles, by code object. These die with the model.

    Attributes:
        most_graphs: How many one piece of code may need. Library code, such as a decorator's
            wrapper, is shared by many modules and models, and a region that computes with its
            own number shares no graph with the others.
    """

    def __init__(self, backend: Backend, regions: int) -> None:
        self.most_graphs = max(64, 8 * regions)
        self._backend = backend
        self._compiled: dict[Hashable, Callable[..., Any]] = {}

    def compiled(self, function: Any, user: Hashable) -> Callable[..., Any]:
        """A compiled copy of the function, whose graphs are for this user alone."""
        if (function, user) not in self._compiled:
            name = f"{function.__name__}_{next(_serials)}"
            code = function.__code__.replace(co_name=name)
            self._compiled[function, user] = torch.compile(
                types.FunctionType(code, function.__globals__, name),
                backend=dynamo_backend(self._backend),
            )
        return self._compiled[function, user]
