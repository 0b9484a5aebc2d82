"""Turns the segments of a captured graph into kernels."""

import copy
from collections.abc import Sequence
from typing import Any

from torch import fx

from zerograph import _torch
from zerograph.config import Backend
from zerograph.passes.markers import signature
from zerograph.schedule.nodes import Kernel


class KernelCache:
    """Builds one kernel for each distinct segment of a captured graph."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._kernels: dict[tuple[Any, ...], Kernel] = {}

    def __call__(self, segment: fx.GraphModule) -> Kernel:
        inputs = [node.meta["val"] for node in segment.graph.find_nodes(op="placeholder")]
        key = (segment.code, *map(signature, inputs))
        if key not in self._kernels:
            self._kernels[key] = self._build(segment, inputs)
        return self._kernels[key]

    def _build(self, segment: fx.GraphModule, inputs: Sequence[Any]) -> Kernel:
        if self._backend == "inductor":
            # Inductor rewrites its graph, which the cost model may yet read.
            own = fx.GraphModule(segment, copy.deepcopy(segment.graph))
            return _torch.inductor_compile(own, list(inputs))

        def interpret(arguments: list[Any]) -> Any:
            return segment.forward(*arguments)

        return interpret
