"""Tells the script's own code from that of libraries whose forwards share no global."""

import functools
import inspect
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from zerograph.capture.adapter import Adapter

_LIBRARIES = sys.stdlib_module_names | {
    *("torch", "torchao", "bitsandbytes", "flash_attn", "liger_kernel", "zerograph"),
    "typing_extensions",
}
# The hub's kernels are imported from such a folder under a new name. The hub wants them pure.
_KERNEL_FOLDER = "/build/torch"


def is_script_code(value: Any) -> bool:
    """Whether to call this may run a function of the script's, also from behind a decorator."""
    if isinstance(value, property):
        return is_script_code(value.fget)
    if isinstance(value, functools.partial | functools.partialmethod):
        return any(map(is_script_code, (value.func, *value.args, *value.keywords.values())))
    if isinstance(value, staticmethod | classmethod) or inspect.ismethod(value):
        return is_script_code(value.__func__)
    if inspect.isfunction(value):
        # `functools.wraps` copies `__module__`, so a patch would pass for what it replaces.
        is_known = _is_library(value.__globals__.get("__name__"))
        is_known |= _KERNEL_FOLDER in value.__code__.co_filename
        return not is_known or is_script_code(getattr(value, "__wrapped__", None))
    if isinstance(value, type):
        return not _is_library(value.__module__)
    return callable(value) and not isinstance(value, nn.Module) and is_script_code(type(value))


def script_code_in(model: nn.Module) -> str | None:
    """Name a class or a function of the script's that the model's forward may run."""
    modules = list(model.modules())
    kinds = dict.fromkeys(base for module in modules for base in type(module).__mro__)
    if own := next(filter(is_script_code, kinds), None):
        return own.__name__
    return next(script_methods([*kinds, *modules]), None)


def script_methods(owners: Iterable[Any]) -> Iterator[str]:
    """Name the attributes of these classes and instances that are the script's code, once built."""
    for owner in owners:
        label = (owner if isinstance(owner, type) else type(owner)).__name__
        for name, value in vars(owner).items():
            if name != "__init__" and is_script_code(value):
                yield f"{label}.{name}"


def _is_library(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    return package in _LIBRARIES or package in Adapter.registered.packages
