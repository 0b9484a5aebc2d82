"""Lets the blocks of a Hugging Face model share one graph although each has its own cache layer.

A block calls `cache.update(keys, values, self.layer_idx)`. Dynamo guards on an index that is used,
so each block would be traced by itself. While a block runs, the cache's methods therefore go
straight to that block's layer whenever they are given its `layer_idx` attribute, and never look at
the number. Any other index takes the cache's own method, with the usual guard.
"""

import contextlib
import copy
import functools
import inspect
import sys
from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any

from torch import Tensor, nn

from zerograph import _torch

_LIBRARY = "transformers.cache_utils"
_INDEX = "layer_idx"
# The methods that use the index for nothing but finding the layer.
_METHODS = (
    *("update", "get_seq_length", "has_previous_state", "increase_count", "is_recording_past"),
    *("get_conv_state", "update_conv_state", "get_recurrent_state", "update_recurrent_state"),
    "get_recurrent_states_to_keep",
)


def tensors_in(output: Any) -> Iterator[Tensor]:
    """Yield the tensors of a forward's output, with those in the layers of a cache."""
    for leaf in _torch.tree_leaves(output):
        if isinstance(leaf, Tensor):
            yield leaf
        elif _is_cache(leaf):
            layers = vars(leaf).get("layers", ())
            yield from tensors_in([*vars(leaf).values(), *map(vars, layers)])


def _is_cache(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get(_LIBRARY), "Cache", ()))


@contextlib.contextmanager
def bound_to_block(block: nn.Module, arguments: Iterable[Any]) -> Iterator[None]:
    """Bind the caches among a block's arguments to its layer, for the time of its call."""
    with contextlib.ExitStack() as undo:
        for cache in filter(_is_cache, arguments):
            if (index := _layer_index(block)) is not None:
                _bind(cache, index, sys.modules[_LIBRARY], undo)
        yield


def fork_for_block(block: nn.Module, value: Any) -> Any:
    """Return a copy of a cache, which the block can update by itself. Return all else as it is.

    The copy shares all tensors but those that the block would edit in place, as in a static cache.
    """
    if not _is_cache(value):
        return value
    library, index = sys.modules[_LIBRARY], _layer_index(block)
    appending = library.DynamicLayer, library.DynamicSlidingWindowLayer

    def forked(owner: Any, clones: bool) -> Any:
        twin = copy.copy(owner)
        for name, member in vars(owner).items():
            if isinstance(member, _LayerMethod):
                delattr(twin, name)
            elif _is_cache(member):
                vars(twin)[name] = fork_for_block(block, member)
            elif name == "layers":
                twin.layers = [
                    forked(layer, index in (None, place) and type(layer) not in appending)
                    for place, layer in enumerate(member)
                ]
            else:
                member = dict(member) if isinstance(member, _LayerFlags) else member
                take = Tensor.clone if clones else lambda tensor: tensor
                vars(twin)[name] = _torch.tree_map_only(Tensor, take, member)
        return twin

    return forked(value, clones=False)


def _layer_index(block: nn.Module) -> int | None:
    indices = {vars(module)[_INDEX] for module in block.modules() if _INDEX in vars(module)}
    return index if len(indices) == 1 and isinstance(index := indices.pop(), int) else None


def _bind(cache: Any, index: int, library: Any, undo: contextlib.ExitStack) -> None:
    # A subclass may keep state of its own beside the layers.
    if type(cache) is library.EncoderDecoderCache:
        _bind(cache.self_attention_cache, index, library, undo)
        _bind(cache.cross_attention_cache, index, library, undo)
        if type(cache.is_updated) is dict and index in cache.is_updated:
            cache.is_updated = flags = _LayerFlags(cache.is_updated, index)
            undo.callback(lambda: setattr(cache, "is_updated", flags.merged()))
    elif type(cache) in (library.DynamicCache, library.StaticCache):
        is_patched = not vars(cache).keys().isdisjoint(_METHODS)
        if is_patched or cache.offloading or not 0 <= index < len(cache.layers):
            return
        single = object.__new__(type(cache))
        vars(single).update(vars(cache), layers=[cache.layers[index]])
        for name, position in _index_positions(cache.__class__).items():
            vars(cache)[name] = _LayerMethod(getattr(cache, name), getattr(single, name), position)
            undo.callback(delattr, cache, name)


@functools.cache
def _index_positions(kind: type) -> dict[str, int]:
    """Where each method that this version of transformers has takes the index."""
    methods = {name: getattr(kind, name) for name in _METHODS if hasattr(kind, name)}
    names = {name: list(inspect.signature(method).parameters) for name, method in methods.items()}
    return {name: own.index(_INDEX) - 1 for name, own in names.items() if _INDEX in own}


class _LayerMethod:
    """A cache's method, beside that of a cache which has the running block's layer alone."""

    def __init__(self, of_all: Any, of_own: Any, position: int) -> None:
        self.of_all, self.of_own, self.position = of_all, of_own, position

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        place = self.position
        if place < len(args) and _torch.is_unguarded_attribute(_INDEX, args[place]):
            return self.of_own(*args[:place], 0, *args[place + 1 :], **kwargs)
        return self.of_all(*args, **kwargs)


class _LayerFlags(MutableMapping[int, bool]):
    """An encoder-decoder cache's `is_updated`, with the running block's entry kept apart."""

    def __init__(self, flags: dict[int, bool], index: int) -> None:
        self.flags, self.index, self.own = flags, index, flags[index]

    def merged(self) -> dict[int, bool]:
        self.flags[self.index] = self.own
        return self.flags

    def get(self, key: int, default: Any = None) -> Any:
        return self.own if self._is_own(key) else self.flags.get(key, default)

    def __getitem__(self, key: int) -> bool:
        return self.own if self._is_own(key) else self.flags[key]

    def __setitem__(self, key: int, value: bool) -> None:
        if self._is_own(key):
            self.own = value
        else:
            self.flags[key] = value

    def __delitem__(self, key: int) -> None:
        del self.flags[key]

    def __iter__(self) -> Iterator[int]:
        return iter(self.flags)

    def __len__(self) -> int:
        return len(self.flags)

    def _is_own(self, key: int) -> bool:
        return _torch.is_unguarded_attribute(_INDEX, key) or key == self.index


# After a graph break these methods run as plain Python, and are no frames to compile.
for _method in (*vars(_LayerMethod).values(), *vars(_LayerFlags).values()):
    if inspect.isfunction(_method):
        _torch.skip_frame(_method.__code__)
