"""Makes `deepspeed` and each module in it another name of ours, under `zerograph run`."""

import functools
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import sys
from types import ModuleType
from typing import Any, NoReturn

from zerograph.deepspeed import accelerate_support

_NAME = "deepspeed"
_OURS = "zerograph.deepspeed"


def install() -> None:
    """Give this process `zerograph.deepspeed` as `deepspeed`."""
    sys.modules[_NAME] = sys.modules[_OURS]
    sys.meta_path.insert(0, _Aliases())
    accelerate_support.adapt()


def are_installed() -> bool:
    """Whether this process runs under `zerograph run`, and has imported `deepspeed`."""
    return sys.modules.get(_NAME) is sys.modules[_OURS]


def explain_missing_names() -> None:
    """Make each module of `zerograph.deepspeed` say that a name is one that zerograph lacks."""
    for name, module in list(sys.modules.items()):
        if f"{name}.".startswith(f"{_OURS}."):
            vars(module).setdefault("__getattr__", functools.partial(raise_missing, name))


def raise_missing(module: str, name: str) -> NoReturn:
    raise AttributeError(_lacks(f"{module.removeprefix('zerograph.')}.{name}"), name=name)


def _lacks(name: str) -> str:
    return (
        f"zerograph does not offer DeepSpeed's '{name}'. Its migration guide, docs/migration.md, "
        "lists the names that it has."
    )


class _Aliases(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Without this, `import deepspeed.x` would run our module a second time under that name."""

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        if not name.startswith(f"{_NAME}."):
            return None
        if importlib.util.find_spec(f"zerograph.{name}") is None:
            raise ModuleNotFoundError(_lacks(name), name=name)
        return importlib.machinery.ModuleSpec(name, self)

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(f"zerograph.{module.__name__}")
