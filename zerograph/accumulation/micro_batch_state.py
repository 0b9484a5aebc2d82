"""The state that interleaved micro-batches must not share.

That is the attributes that code assigns to modules, the buffers and inputs that it edits in place,
and the random generators. See [Note: accumulation by layer] in interleaving.py.
"""

import hashlib
import itertools
import math
import operator
import pickle
import random
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from zerograph import _torch
from zerograph.capture.blocks import running_statistics
from zerograph.capture.libraries import script_code_in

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
            has_same_length = len(table) == len(known)
            if not (has_same_length and all(map(operator.is_, table.values(), known.values()))):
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
        with _torch.without_torch_function():
            found = [parameter.requires_grad for parameter in self._params]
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


def is_same(old: Any, new: Any) -> bool:
    """Whether an assignment has left the value as it was."""
    is_plain = type(old) is type(new) and type(old) in (int, float, str)
    if type(old) is type(new) is list and len(old) == len(new) and old:
        return all(map(is_same, old, new))
    return old is new or (is_plain and old == new)


def _is_torchs(name: str) -> bool:
    """Whether this is one of the tables that every module has, other than that of its buffers."""
    return name in ("_parameters", "_modules") or (name.startswith("_") and "_hooks" in name)


class Watched(NamedTuple):
    """A tensor, with its version and its values at one time."""

    name: str
    tensor: Tensor
    version: int
    values: Tensor | None


class TensorWatch:
    """Tensors that are watched for edits, also for those through `.data`."""

    def __init__(self) -> None:
        self._watched: dict[int, Watched] = {}

    def add(self, tensors: Iterable[tuple[str, Any]], most_copied: float = math.inf) -> None:
        """Watch the plain tensors among these from now on."""
        for name, tensor in tensors:
            if _is_plain(tensor) and id(tensor) not in self._watched:
                values = tensor.detach().clone() if tensor.numel() <= most_copied else None
                if values is not None and not tensor.is_cpu:
                    _torch.watch_for_writes(tensor)
                self._watched[id(tensor)] = Watched(name, tensor, _torch.version(tensor), values)

    def edited(self, ignored: Collection[int] = (), read: set[int] | None = None) -> list[Watched]:
        """List the edited tensors, apart from those with the `ignored` ids.

        A kernel that takes a tensor's address may have written to it, and to compare the values
        waits for the GPU. `read` collects the ids for which that found no edit, to spare the wait.
        """
        found = []
        for key, each in self._watched.items():
            if key in ignored:
                continue
            tensor, is_read = each.tensor, key in (read or ())
            is_suspect = tensor.is_cpu or (not is_read and _torch.may_be_written(tensor))
            if _torch.version(tensor) != each.version:
                found.append(each)
            elif is_suspect and each.values is not None:
                if not _has_same_bytes(tensor, each.values):
                    found.append(each)
                elif read is not None:
                    read.add(key)
        return found

    def undo(self) -> None:
        """Give the edited tensors their earlier values back, where those were kept."""
        for each in self.edited():
            if each.values is not None and each.values.shape == each.tensor.shape:
                each.tensor.data.copy_(each.values)


def tensors_of(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Find the buffers, and the attributes that are tensors outside any graph."""
    for prefix, module in model.named_modules():
        for table in (_torch.own_buffers(module), vars(module)):
            for name, value in table.items():
                if type(value) is Tensor and not value.requires_grad:
                    yield f"'{prefix}.{name}'" if prefix else f"'{name}'", value


def may_edit_buffers(model: nn.Module) -> bool:
    """Whether the model has buffers other than statistics and a library's constants.

    A library leaves its constants, such as rotary frequencies, out of the state dict.
    """
    buffers = {id(tensor) for _, tensor in tensors_of(model)} - running_statistics(model)
    constants = {
        id(_torch.own_buffers(module).get(name))
        for module in model.modules()
        for name in vars(module)["_non_persistent_buffers_set"]
    }
    return bool(buffers) and not (buffers <= constants and script_code_in(model) is None)


def _is_plain(value: Any) -> bool:
    if type(value) is not Tensor or value.layout != torch.strided:
        return False
    return not (value.is_inference() or value.is_meta or value.is_nested or value.is_quantized)


def _has_same_bytes(first: Tensor, second: Tensor) -> bool:
    """Unlike `torch.equal`, this takes a NaN for equal to itself."""
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return False
    flat = (tensor.detach().resolve_conj().contiguous().view(-1) for tensor in (first, second))
    return torch.equal(*(part.as_strided(part.shape, [1]).view(torch.uint8) for part in flat))


# One state for each generator.
Stream = list[Any]


class _Generator(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    seed: Callable[[int], object]


class Generators:
    """Random generators of torch, NumPy and Python. The modules stand for their global ones."""

    KINDS = torch.Generator, random.Random, np.random.RandomState, np.random.Generator

    def __init__(self, generators: Iterable[Any]) -> None:
        distinct = {id(each): each for each in generators}.values()
        self._members = [_adapt(each) for each in distinct if type(each) is not random.SystemRandom]

    def current(self) -> Stream:
        return [member.get_state() for member in self._members]

    def swap(self, stream: Stream | None) -> Stream | None:
        """Set the generators' states, and return the former. `None` stands for the script's own."""
        if stream is None:
            return None
        before = self.current()
        for member, state in zip(self._members, stream, strict=True):
            member.set_state(state)
        return before

    def seeded_from(self, *sources: Stream) -> Stream:
        """Make a new stream that depends on these, without drawing from any."""
        digest = hashlib.sha256(b"".join(map(_as_bytes, sources))).digest()
        before = self.current()
        for number, member in enumerate(self._members):
            member.seed(int.from_bytes(digest[:7]) + number)
        return self.swap(before) or []


def is_same_stream(first: Stream, second: Stream) -> bool:
    return _as_bytes(first) == _as_bytes(second)


def _as_bytes(stream: Stream) -> bytes:
    parts = (s.numpy().tobytes() if isinstance(s, Tensor) else pickle.dumps(s) for s in stream)
    return b"".join(parts)


def _adapt(generator: Any) -> _Generator:
    if isinstance(generator, torch.Generator):
        return _Generator(generator.get_state, generator.set_state, generator.manual_seed)
    if isinstance(generator, np.random.Generator):
        bits: Any = generator.bit_generator
        return _Generator(
            lambda: bits.state,
            lambda state: setattr(bits, "state", state),
            lambda seed: setattr(bits, "state", type(bits)(seed).state),
        )
    if hasattr(generator, "getstate"):
        return _Generator(generator.getstate, generator.setstate, generator.seed)
    return _Generator(
        lambda: generator.get_state(legacy=False),
        generator.set_state,
        lambda seed: generator.seed(seed % 2**32),
    )
