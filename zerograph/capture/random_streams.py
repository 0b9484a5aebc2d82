"""Saves, seeds and swaps random generators, so that each micro-batch can have its own stream."""

import hashlib
import pickle
import random
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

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
        """Return the generators' states."""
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
    """Whether nothing was drawn or seeded between these two."""
    return _as_bytes(first) == _as_bytes(second)


def _as_bytes(stream: Stream) -> bytes:
    return b"".join(
        s.numpy().tobytes() if isinstance(s, Tensor) else pickle.dumps(s) for s in stream
    )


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
