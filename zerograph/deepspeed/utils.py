"""`deepspeed.utils`: logging, leaf modules, and the getters and setters of tensor_fragment.py."""

import operator
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from logging import INFO, StreamHandler, getLogger
from typing import Any

import torch
from torch import Tensor, nn

from zerograph import _torch
from zerograph.capture.lookup import unwrapped
from zerograph.capture.modules import module_state_of
from zerograph.deepspeed.accelerator import get_accelerator
from zerograph.deepspeed.comm import get_rank
from zerograph.deepspeed.tensor_fragment import *  # noqa: F403
from zerograph.errors import ConfigError
from zerograph.sharding.units import LEAF_MARK, find_leaves
from zerograph.tensors import shards

logger = getLogger("zerograph.deepspeed")
logger.addHandler(StreamHandler(sys.stdout))
logger.setLevel(INFO)
logger.propagate = False


def log_dist(message: str, ranks: Collection[int] | None = None, level: int = INFO) -> None:
    """Log on the listed ranks. -1 stands for all."""
    if {get_rank(), -1} & {*(ranks or ())}:
        logger.log(level, "[Rank %d] %s", get_rank(), message)


def see_memory_usage(message: str, force: bool = False) -> None:
    """With `force`, log the first rank's memory, and start a new peak."""
    if not force or get_rank():
        return
    device = get_accelerator()
    figures = device.memory_allocated(), device.max_memory_allocated(), device.memory_reserved()
    now, peak, reserved = (f"{nbytes / 2**30:.2f} GiB" for nbytes in figures)
    logger.info(f"{message}: {now} allocated, {peak} at the peak, {reserved} reserved")
    device.reset_peak_memory_stats()


class RepeatingLoader(Iterator[Any]):
    """Starts a loader again whenever it ends."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader = loader
        self._batches = iter(loader)

    def __next__(self) -> Any:
        for batch in self._batches:
            return batch
        self._batches = iter(self.loader)
        return next(self._batches)


def clone_tensors_for_torch_save(item: Any, device: torch.device | str = "cpu") -> Any:
    """Copy the tensors of a state dict as whole ones. Tied weights stay one tensor.

    At stages 1 and 2 one rank may call this alone. It gets the weights in the compute dtype.
    """
    copies: dict[int, Tensor] = {}

    def clone(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, shards.Shard):
            return tensor.detach().to(device, copy=True)
        master = shards.master_of(tensor)
        key = id(tensor if master is None else master)
        if key not in copies:
            whole = shards.held_whole(tensor, exact=False)
            whole = shards.whole(tensor) if whole is None else whole
            sharded = shards.sharded_param_of(tensor)
            copies[key] = whole.to(device, whole.dtype if sharded is None else sharded.spec.dtype)
        return copies[key]

    with torch.no_grad():
        return _torch.tree_map_only(Tensor, clone, item)


def set_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Sequence[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    """Make each module of these classes one unit, as `leaf_modules` does, and return them."""
    return _mark(model, leaf_module_classes, True, raise_if_not_found)


def unset_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Sequence[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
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
