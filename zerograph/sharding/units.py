"""Cuts a module tree into the places whose parameters are needed together."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch import nn

from zerograph import _torch

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_PARAMETER_CONTAINERS = (nn.ParameterList, nn.ParameterDict)
# The attribute by which a module says that it is a leaf, whatever the config lists.
LEAF_MARK = "_zerograph_leaf"
# The attribute by which a list of experts says over how many ranks they are split.
EXPERTS_MARK = "_zerograph_ep_size"
# The attribute by which a module names the codec of each of its packed weights.
CODECS_MARK = "_zerograph_codecs"


class Use(NamedTuple):
    """One name under which a module holds a parameter."""

    name: str
    parameter: nn.Parameter
    module: nn.Module
    place: str


def find_uses(model: nn.Module, leaves: Sequence[type | str] = ()) -> Iterator[Use]:
    """List every use in model order.

    A place is a block of a stack, such as `layers.3`, or a subtree with no stack in it, such
    as `embeddings`. A module that holds more than a third of the model is cut further, unless
    it is a block without a stack of its own, or one of `leaves`.
    """
    total, rename = _size(model), common_names(model)
    uncut = {module for leaf in leaves for module in find_leaves(model, leaf)}

    def is_whole(module: nn.Module, in_stack: bool) -> bool:
        if module in uncut or vars(module).get(LEAF_MARK):
            return True
        large = 3 * _size(module) > total
        if module is model or isinstance(module, _PARAMETER_CONTAINERS):
            return False
        if in_stack:
            return not (_has_stack(module) and (large or isinstance(module, nn.ModuleList)))
        return not (_has_stack(module) or large)

    def visit(module: nn.Module, path: str, place: str | None, in_stack: bool) -> Iterator[Use]:
        if place is None and is_whole(module, in_stack):
            place = path
        for name, parameter in _torch.own_parameters(module).items():
            if parameter is not None:
                full_name = _join(path, name)
                own_place = full_name if isinstance(module, _PARAMETER_CONTAINERS) else path
                where = own_place if place is None else place
                yield Use(rename(full_name), parameter, module, rename(where))
        for name, child in _torch.own_modules(module).items():
            if child is not None:
                yield from visit(child, _join(path, name), place, isinstance(module, _CONTAINERS))

    return visit(model, "", None, in_stack=False)


def find_leaves(model: nn.Module, leaf: type | str) -> Iterator[nn.Module]:
    """The modules of this class, or with this class name, name, or ending of a name."""
    for path, module in model.named_modules(remove_duplicate=False):
        classes = type(module).__mro__
        names = [path, *(f"{kind.__module__}.{kind.__name__}" for kind in classes)]
        if leaf in classes or any(name == leaf or name.endswith(f".{leaf}") for name in names):
            yield module


def find_experts(model: nn.Module) -> Iterator[tuple[str, nn.Module, int]]:
    """The lists of experts that are split between ranks, with their names and over how many."""
    for path, module in model.named_modules():
        if (ep_size := vars(module).get(EXPERTS_MARK, 1)) > 1:
            yield path, module, ep_size


def common_names(model: nn.Module) -> Callable[[str], str]:
    """Renames what lies in this rank's experts so that all ranks agree: `experts.{1,5}.bias`."""
    prefixes = {}
    for path, experts, ep_size in find_experts(model):
        count = len(_torch.own_modules(experts))
        for number in range(count):
            alike = list(map(str, range(number % (count // ep_size), count, count // ep_size)))
            listed = alike if len(alike) <= 4 else [*alike[:2], "..", alike[-1]]
            prefixes[f"{_join(path, str(number))}."] = _join(path, f"{{{','.join(listed)}}}.")

    def rename(name: str) -> str:
        for end in (position for position, letter in enumerate(f"{name}.", 1) if letter == "."):
            if (common := prefixes.get(f"{name}."[:end])) is not None:
                return f"{common}{name[end:]}".removesuffix(".")
        return name

    return rename if prefixes else str


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _has_stack(module: nn.Module) -> bool:
    return any(
        isinstance(inner, _CONTAINERS) and sum(_size(child) > 0 for child in inner.children()) > 1
        for inner in module.modules()
    )
