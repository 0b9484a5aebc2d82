"""Keeps a block of transformers one graph while its router's logits are collected.

transformers collects inner outputs with hooks that read a context variable, at which Dynamo breaks
the graph. While a block runs, they get an empty collector of its own through the global that
transformers uses under `torch.compile`. So all blocks, and their recomputations, share one graph.
"""

import contextlib
import inspect
import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

_LIBRARY = "transformers.utils.output_capturing"


@contextlib.contextmanager
def collected_apart(block: nn.Module) -> Iterator[None]:
    """Collect all inner outputs of one call, and then hand on those that were asked for."""
    own: dict[str, list[Any]] = {key: [] for key in _inner_keys(block)}
    # A hook for hidden states looks at what the blocks before have collected.
    if not own or "hidden_states" in own:
        yield
        return
    collector = sys.modules[_LIBRARY]._active_collector
    wanted, before = collector.get() or {}, (collector.global_var, collector.compiling)
    collector.global_var, collector.compiling = own, True
    try:
        yield
    finally:
        collector.global_var, collector.compiling = before
    for key in own.keys() & wanted.keys():
        wanted[key] += own[key]


def _inner_keys(block: nn.Module) -> list[str]:
    """List what hooks collect inside a block, unless it holds a model with its own collector."""
    # transformers installs all its hooks at once, and a block gets one itself.
    modules = list(block.modules()) if block._forward_hooks else []
    if any(hasattr(module, "_can_record_outputs") for module in modules):
        return []
    hooks = (hook for module in modules[1:] for hook in module._forward_hooks.values())
    ours = (hook for hook in hooks if getattr(hook, "__module__", None) == _LIBRARY)
    return sorted({inspect.getclosurevars(hook).nonlocals["key"] for hook in ours})
