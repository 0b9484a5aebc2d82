"""Marks modules as leaves before `initialize`, as `leaf_modules` does in a config."""

import operator
import warnings
from collections.abc import Callable, Sequence

from torch import nn

from zerograph.capture.lookup import unwrapped
from zerograph.capture.modules import module_state_of
from zerograph.errors import ConfigError
from zerograph.sharding.units import LEAF_MARK, find_leaves


def set_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Sequence[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    """Make each module of these classes travel as one unit, and return those modules."""
    return _mark(model, leaf_module_classes, True, raise_if_not_found)


def unset_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Sequence[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    """Undo `set_z3_leaf_modules`."""
    return _mark(model, leaf_module_classes, False, raise_if_not_found)


def set_z3_leaf_modules_by_name(
    model: nn.Module,
    module_names: Sequence[str],
    flag: bool = True,
    raise_if_not_found: bool = True,
) -> tuple[list[nn.Module], list[str]]:
    """Mark the modules with these names. Return them, and the names that the model lacks."""
    return _mark_named(model, module_names, operator.eq, flag, raise_if_not_found)


def set_z3_leaf_modules_by_suffix(
    model: nn.Module,
    module_name_suffixes: Sequence[str],
    flag: bool = True,
    raise_if_not_found: bool = True,
) -> tuple[list[nn.Module], list[str]]:
    """Mark the modules whose names end so. Return them, and the suffixes that match none."""
    return _mark_named(model, module_name_suffixes, str.endswith, flag, raise_if_not_found)


def z3_leaf_module(model: nn.Module) -> bool:
    return bool(vars(unwrapped(model)).get(LEAF_MARK))


def get_z3_leaf_modules(model: nn.Module) -> list[nn.Module]:
    return [module for module in unwrapped(model).modules() if z3_leaf_module(module)]


def _mark(
    model: nn.Module, classes: Sequence[type | str], is_leaf: bool, must_match: bool
) -> list[nn.Module]:
    model, classes = unwrapped(model), [classes] if isinstance(classes, type | str) else classes
    if not all(isinstance(kind, type | str) for kind in classes):
        raise ConfigError(f"'leaf_module_classes' is {classes!r}. Pass classes or their names.")
    found = list(dict.fromkeys(module for kind in classes for module in find_leaves(model, kind)))
    if must_match and not found:
        raise ConfigError(f"The model has no module of {classes!r}. Check the classes.")
    return _set_marks(model, found, is_leaf)


def _mark_named(
    model: nn.Module,
    names: Sequence[str],
    matches: Callable[[str, str], bool],
    is_leaf: bool,
    must_match: bool,
) -> tuple[list[nn.Module], list[str]]:
    model, names = unwrapped(model), [names] if isinstance(names, str) else names
    found = {n: [m for path, m in model.named_modules() if matches(path, n)] for n in names}
    missing = [name for name in names if not found[name]]
    if must_match and missing:
        raise ConfigError(f"The model has no module for {missing!r}. Check the names.")
    modules = list(dict.fromkeys(module for own in found.values() for module in own))
    return _set_marks(model, modules, is_leaf), missing


def _set_marks(model: nn.Module, found: list[nn.Module], is_leaf: bool) -> list[nn.Module]:
    if module_state_of(model) is not None:
        message = "The model's units are fixed by now, so leaves change nothing. Set them earlier."
        warnings.warn(message, stacklevel=4)
    for module in found:
        vars(module)[LEAF_MARK] = is_leaf
    return found
