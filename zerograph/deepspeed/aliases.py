"""Adds DeepSpeed's nested modules, and under `zerograph run` offers this package as `deepspeed`."""

import functools
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from zerograph.deepspeed import accelerate_support

_NAME = "deepspeed"
_OURS = "zerograph.deepspeed"
# Modules of zerograph, each with the nested modules of DeepSpeed whose names it defines.
_NESTED = {
    "deepspeed.checkpointing": "runtime.activation_checkpointing.checkpointing",
    "deepspeed.engine": "runtime.base_optimizer runtime.dataloader runtime.engine",
    "deepspeed.moe": "moe.layer moe.utils",
    "deepspeed.ops": "ops.adagrad ops.adam",
    "deepspeed.tensor_fragment": "utils.tensor_fragment",
    "deepspeed.ulysses": "runtime.sequence_parallel.ulysses_sp utils.groups",
    "deepspeed.utils": """checkpoint.utils runtime.dataloader runtime.utils utils.logging
        utils.z3_leaf_module""",
    "deepspeed.zero": """runtime.zero runtime.zero.offload_config runtime.zero.partition_parameters
        zero.offload_config zero.partition_parameters""",
    "deepspeed.zero_to_fp32": "utils.zero_to_fp32",
    "optim.lr_schedulers": "runtime.lr_schedules",
}


def install() -> None:
    """Give this process `zerograph.deepspeed` as `deepspeed`."""
    sys.modules[_NAME] = sys.modules[_OURS]
    sys.meta_path.insert(0, _Aliases())
    accelerate_support.adapt()


def are_installed() -> bool:
    """Whether this process runs under `zerograph run`, and has imported `deepspeed`."""
    return sys.modules.get(_NAME) is sys.modules[_OURS]


def add_nested_modules() -> None:
    """Create the modules of `_NESTED`, and make all modules explain a name that they lack."""
    for source, paths in _NESTED.items():
        members = vars(importlib.import_module(f"zerograph.{source}")).items()
        # The getters of `utils.groups` have private names, and its clients call them.
        public = ((k, v) for k, v in members if not k.startswith("_") or k.startswith("_get_"))
        names = {k: v for k, v in public if not isinstance(v, ModuleType)}
        for path in paths.split():
            _namespace_of(f"{_OURS}.{path}").update(names)
    for name, module in list(sys.modules.items()):
        if f"{name}.".startswith(f"{_OURS}."):
            vars(module).setdefault("__getattr__", functools.partial(raise_missing, name))


def _namespace_of(name: str) -> dict[str, Any]:
    """Return a module's attributes, after creating the module and its parents if need be."""
    if name not in sys.modules:
        sys.modules[name] = importlib.util.module_from_spec(ModuleSpec(name, None))
        parent, _, child = name.rpartition(".")
        _namespace_of(parent).setdefault("__path__", [])
        _namespace_of(parent).setdefault(child, sys.modules[name])
    return vars(sys.modules[name])


def raise_missing(module: str, name: str) -> NoReturn:
    raise AttributeError(_lacks(f"{module.removeprefix('zerograph.')}.{name}"), name=name)


def _lacks(name: str) -> str:
    return (
        f"zerograph does not offer DeepSpeed's '{name}'. Its migration guide, docs/migration.md, "
        "lists the names that it has."
    )


class _Aliases(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Without this, `import deepspeed.x` would run our module a second time under that name."""

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if not name.startswith(f"{_NAME}."):
            return None
        if importlib.util.find_spec(f"zerograph.{name}") is None:
            raise ModuleNotFoundError(_lacks(name), name=name)
        return ModuleSpec(name, self)

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(f"zerograph.{module.__name__}")
