"""Chooses the modules that are captured by themselves, so that one graph serves a whole stack.

Tracing takes time for every block that it passes through, however alike they are.
"""

import enum
import math
from collections import Counter
from collections.abc import Iterator

from torch import nn

from zerograph import _torch
from zerograph.capture.adapter import Adapter
from zerograph.config import Capture

_FEWEST_BLOCKS = {"auto": 8, "blocks": 2, "model": math.inf}
_WITHOUT_FORWARD = nn.ModuleList, nn.ModuleDict


class Role(enum.Enum):
    """How a module's forward is captured."""

    INLINE = enum.auto()  # with its caller's
    EAGER_PARENT = enum.auto()  # not at all: its forward loops over a long stack in Python
    REGION = enum.auto()  # by itself, unless its caller is being traced


def choose_roles(model: nn.Module, capture: Capture) -> dict[nn.Module, Role]:
    """Find the eager parents, and the regions: their blocks and other children with parameters."""
    roles: dict[nn.Module, Role] = {}
    if Adapter.registered.needs_regions(model):
        capture = "blocks"

    def visit(module: nn.Module) -> None:
        if _torch.is_never_compiled(type(module).forward):
            return
        containers = list(_containers(module))
        blocks = {b for c in containers for b in _blocks_in(c, _FEWEST_BLOCKS[capture])}
        if blocks:
            roles[module] = Role.EAGER_PARENT
        for member in (child for container in containers for child in container.children()):
            if not isinstance(member, _WITHOUT_FORWARD) and _has_parameters(member):
                if blocks:
                    roles.setdefault(member, Role.REGION)
                if member not in blocks:
                    visit(member)

    visit(model)
    return roles


def find_stacks(roles: dict[nn.Module, Role]) -> list[list[nn.Module]]:
    """List the blocks that are captured by themselves, in a list for each class."""
    regions = [module for module, role in roles.items() if role is Role.REGION and is_block(module)]
    counts = Counter(map(type, regions))
    return [[m for m in regions if type(m) is kind] for kind, n in counts.items() if n > 1]


def find_members(model: nn.Module, roles: dict[nn.Module, Role]) -> dict[str, dict[str, nn.Module]]:
    """Map the name of each eager parent to the members of its lists of blocks, by their names."""
    names = {module: name for name, module in model.named_modules()}
    return {
        names[parent]: {
            names[member]: member
            for container in _containers(parent)
            if _blocks_in(container, _FEWEST_BLOCKS["blocks"])
            for member in container.children()
        }
        for parent, role in roles.items()
        if role is Role.EAGER_PARENT
    }


def _containers(module: nn.Module) -> Iterator[nn.Module]:
    """The module, and the lists and dicts whose members it has to call itself."""
    yield module
    for child in module.children():
        if isinstance(child, _WITHOUT_FORWARD):
            yield from _containers(child)


def _blocks_in(container: nn.Module, fewest: float) -> list[nn.Module]:
    if not isinstance(container, (*_WITHOUT_FORWARD, nn.Sequential)):
        return []
    blocks = list(filter(is_block, container.children()))
    counts = Counter(map(type, blocks))
    return [block for block in blocks if counts[type(block)] >= fewest]


def is_block(module: nn.Module) -> bool:
    """A single layer is quickly traced, and should be fused with what surrounds it."""
    is_container = isinstance(module, _WITHOUT_FORWARD)
    return not is_container and any(map(_has_parameters, module.children()))


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None
