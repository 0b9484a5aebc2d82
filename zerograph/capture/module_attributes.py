"""Finds what code has assigned to a model's modules, so that micro-batches need not share it."""

import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from zerograph import _torch

_ABSENT = object()


class Place(NamedTuple):
    """An attribute of a module, or an entry of a dict or a config that the module holds."""

    table: int
    key: Any


class Change(NamedTuple):
    old: Any
    new: Any


class ModuleAttributes:
    """The attributes of a model's modules, beside their values when they were last looked at."""

    def __init__(self, model: nn.Module) -> None:
        self._tables: list[dict[Any, Any]] = []
        self._owners: list[str] = []
        # For each module, the tables that its own forward may write to.
        self._own: dict[nn.Module, list[int]] = {}
        seen: set[int] = set()

        def add(name: str, tables: Iterable[dict[Any, Any]]) -> list[int]:
            first = len(self._tables)
            for table in (table for table in tables if id(table) not in seen):
                seen.add(id(table))
                self._tables.append(table)
                self._owners.append(name)
            return list(range(first, len(self._tables)))

        for name, module in model.named_modules():
            own = vars(module)
            dicts = {key: value for key, value in own.items() if isinstance(value, dict)}
            held = (value for key, value in dicts.items() if not _is_torchs(key))
            self._own[module] = add(name, [own, *held])
            add(name, (value for key, value in dicts.items() if key.startswith("_forward")))
            add(name, [vars(own["config"])] if hasattr(own.get("config"), "__dict__") else [])
        self._known = list(map(dict, self._tables))
        # These dict views follow their tables, so a table must only be changed in place.
        self._views = [[table.values() for table in side] for side in (self._tables, self._known)]
        self._params = list(model.parameters())

    def tables_of(self, modules: Iterable[nn.Module]) -> list[int]:
        """List the tables of these modules' own attributes."""
        return [table for module in modules for table in self._own[module]]

    def changes(self, tables: Sequence[int] | None = None) -> dict[Place, Change]:
        """Return what has changed in these tables, or in all, since the last look at them."""
        numbers = range(len(self._tables)) if tables is None else tables
        found = {}
        for number in () if self._are_unchanged(numbers) else numbers:
            table, known = self._tables[number], self._known[number]
            if len(table) != len(known) or not all(
                map(operator.is_, table.values(), known.values())
            ):
                for key in table.keys() | known.keys():
                    change = Change(known.get(key, _ABSENT), table.get(key, _ABSENT))
                    if not is_same(*change):
                        found[Place(number, key)] = change
                known.clear()
                known.update(table)
        return found

    def assign(self, values: Mapping[Place, Any]) -> None:
        """Set these attributes, without that counting as a change."""
        for (number, key), value in values.items():
            for table in (self._tables[number], self._known[number]):
                if value is _ABSENT:
                    table.pop(key, None)
                else:
                    table[key] = value

    def swap_trainable(self, flags: list[bool] | None = None) -> list[bool]:
        """Return each parameter's `requires_grad`, and set those given in their place."""
        found = self._requires_grad()
        for parameter, now, flag in zip(self._params, found, flags or found, strict=True):
            if now != flag:
                parameter.requires_grad_(flag)
        return found

    def versions(self) -> int:
        """Count the edits in place that the parameters' version counters have seen."""
        with _torch.without_torch_function():
            return sum(map(_torch.version, self._params))

    def instances(self, kinds: tuple[type, ...]) -> Iterator[Any]:
        """Find the attributes of these classes."""
        found = (value for table in self._tables for value in table.values())
        return (value for value in found if issubclass(type(value), kinds))

    def describe(self, place: Place) -> str:
        return f"'{'.'.join(filter(None, (self._owners[place.table], str(place.key))))}'"

    def _are_unchanged(self, numbers: Sequence[int]) -> bool:
        """Compare many tables at once. This runs at each turn, so it has no loop in Python."""
        now, before = (list(map(views.__getitem__, numbers)) for views in self._views)
        if list(map(len, now)) != list(map(len, before)):
            return False
        values = (itertools.chain.from_iterable(filter(None, side)) for side in (now, before))
        return all(map(operator.is_, *values))

    def _requires_grad(self) -> list[bool]:
        with _torch.without_torch_function():
            return [parameter.requires_grad for parameter in self._params]


def is_same(old: Any, new: Any) -> bool:
    """Whether an assignment has left the value as it was."""
    is_plain = type(old) is type(new) and type(old) in (int, float, str)
    if type(old) is type(new) is list and len(old) == len(new) and old:
        return all(map(is_same, old, new))
    return old is new or (is_plain and old == new)


def _is_torchs(name: str) -> bool:
    """Whether this is one of the tables that every module has, other than that of its buffers."""
    return name in ("_parameters", "_modules") or (name.startswith("_") and "_hooks" in name)
