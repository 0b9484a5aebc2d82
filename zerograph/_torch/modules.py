"""The private interfaces of modules: their tables, hooks and classes."""

import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed import _composable_state
from torch.nn.utils import parametrize, stateless


def has_global_module_hooks() -> bool:
    return bool(nn.modules.module._has_any_global_hook())  # type: ignore[no-untyped-call]


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's live table of parameters."""
    return module._parameters


def set_own_parameters(module: nn.Module, table: dict[str, Any]) -> None:
    vars(module)["_parameters"] = table


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """The module's live table of buffers."""
    return module._buffers


def own_modules(module: nn.Module) -> dict[str, Any]:
    """The module's live table of children, repeated ones included."""
    return module._modules


def reset_method(module: nn.Module) -> Callable[[], None] | None:
    """The method that gives a module's own tensors their first values."""
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def is_compiled_wrapper(module: nn.Module) -> bool:
    """Whether `torch.compile` returned this module."""
    return isinstance(module, torch._dynamo.OptimizedModule)


def in_functional_call() -> bool:
    """Whether `torch.func.functional_call` has put other tensors into some module."""
    code = stateless._functional_call.__code__
    return any(frame.f_code is code for frame, _ in traceback.walk_stack(None))


def module_class_under_parametrizations(module: nn.Module) -> type:
    """The module's class, without the subclass that torch adds for its parametrizations."""
    kind = type(module)
    return kind.__bases__[0] if kind.__module__ == parametrize.__name__ else kind


def set_class_under_parametrizations(module: nn.Module, base: type) -> None:
    """Change the module's class. The one for its parametrizations stays on top, as torch needs."""
    kind = type(module)
    if module_class_under_parametrizations(module) is not kind:
        base = type(kind.__name__, (base,), dict(vars(kind)))
    module.__class__ = base


def hook_tables(module: nn.Module) -> tuple[dict[int, Any], ...]:
    """The module's live tables of the hooks around its forward and backward."""
    forward = module._forward_pre_hooks, module._forward_hooks
    return *forward, module._backward_hooks, module._backward_pre_hooks


def forward_hooks(module: nn.Module) -> list[Any]:
    """The hooks around the module's forward and backward."""
    return [hook for table in hook_tables(module) for hook in table.values()]


def forward_pre_hooks(module: nn.Module) -> dict[int, Any]:
    """The module's live table of forward pre-hooks."""
    return module._forward_pre_hooks


def is_hook_of_plan(hook: Any) -> bool:
    """Whether `parallelize_module` has registered it, to lay out a module's inputs or outputs."""
    return (getattr(hook, "__module__", None) or "").startswith("torch.distributed.tensor.")


def remove_fsdp(module: nn.Module) -> None:
    """Undo `fully_shard` on one module that has not run. Its parameters stay as they are."""
    for name, hooks in vars(module).items():
        if name.endswith("_hooks") and isinstance(hooks, dict):
            for key, hook in list(hooks.items()):
                function = getattr(hook, "hook", hook)
                if getattr(function, "__module__", "").startswith("torch.distributed.fsdp"):
                    del hooks[key]
    if type(module).__bases__[0].__name__ == "FSDPModule":
        module.__class__ = type(module).__bases__[1]
        _composable_state._module_state_mapping.pop(module, None)
        for name in [name for name in vars(module) if name.startswith("__composable_api_")]:
            del vars(module)[name]
    for name in ("_is_fsdp_managed_module", "_fsdp_use_orig_params"):
        vars(module).pop(name, None)
