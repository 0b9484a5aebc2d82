"""Lets equal models in one test module share their captured graphs, as equal blocks do.

Tracing takes most of a small test's time. A captured graph belongs to no model and Dynamo guards
it, so a test of what happens around the graphs may run those that an earlier model has traced.
Each model still cuts, plans and schedules them by its own config.
"""

import contextlib
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

from zerograph.capture.backend import Frames

_own_copy = Frames.compiled
# For each test module, the compiled functions by what they were first called with.
_tables = {}


@contextlib.contextmanager
def within(module):
    """Share graphs with the earlier tests of this test module, and drop those of any other."""
    table = _tables.get(module, {})
    _tables.clear()
    _tables[module] = table

    def compiled(frames, function, *more, **options):
        own = _own_copy(frames, function, *more, **options)
        if own is function:
            return own
        # `more` starts with the user of the graphs, which the module in the call stands for.
        identity = function, frames._backend, more[1:], tuple(options.items())
        return lambda *arguments: _choose(table, own, identity, arguments)(*arguments)

    with mock.patch.object(Frames, "compiled", compiled):
        yield


def _choose(table, own, identity, arguments):
    """Return the function that the first equal call has compiled."""
    leaves = tree_leaves(arguments)
    sizes = tuple(map(_size, leaves))
    if "shared" not in vars(own):
        modules = (_structure(leaf) for leaf in leaves if isinstance(leaf, torch.nn.Module))
        key = identity, sizes, *modules
        own.shared = key, table.setdefault(key, own)
    key, function = own.shared
    if sizes != key[1] and table.get(key) is function:
        # Dynamo now makes these sizes dynamic, which a later model would not start with.
        del table[key]
    return function


def _structure(model):
    """The classes and shapes in a model. `repr` would read its biases, and so gather them."""
    with torch._C.DisableTorchFunction():
        return tuple(
            (name, type(module), *map(_size, module._parameters.values()))
            for name, module in model.named_modules()
        )


def _size(value):
    if isinstance(value, torch.Tensor):
        return value.shape
    return value if isinstance(value, int | float) else type(value)
