"""An all-reduce of byte strings over a binomial tree, and the closing of gloo's connections.

It takes 2(N - 1) messages and under 2 log2(N) hops. gloo's own goes round a ring, in 2(N - 1)
hops, and on a thread whose wait cannot be ended from outside.
"""

import contextlib
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

# The watchdog keeps the timeout, since it can tell a rank that is absent from one that compiles.
_FOREVER = timedelta(days=365)
_HEADER = 4
# No rank sends with this tag, so a receive with it never ends.
_UNUSED_TAG = 720720
_NEVER_FILLED = torch.empty(1, device="cpu")


def neighbours(rank: int, size: int) -> tuple[int, list[int]]:
    """A rank's parent and children. The two roots are each other's parents, which saves a hop."""
    top = 1 << (size - 1).bit_length() - 1
    span = rank & -rank or top
    children = [rank + (1 << k) for k in range(span.bit_length() - 1)]
    return rank ^ span, [child for child in children if child < size]


class Tree:
    """One rank's place in the tree over a gloo group of two or more, connected as it is made."""

    def __init__(self, gloo: Any) -> None:
        self.gloo = gloo
        rank, size = gloo.rank(), gloo.size()
        self._parent, self._children = neighbours(rank, size)
        self._is_root = neighbours(self._parent, size)[0] == rank
        self.peers = [*self._children, self._parent]
        # The connections open from the leaves up. Both ends must ask for each.
        for peer in self.peers:
            sending = self.gloo.send([_tensor(bytearray(1))], peer, 0)
            self.gloo.recv([_tensor(bytearray(1))], peer, 0).wait()
            sending.wait()

    def all_reduce(
        self, data: bytes, combine: Callable[[bytes, bytes], bytes], usual: int
    ) -> bytes:
        """Combine all ranks' data. Up to the `usual` length, a hop is one message."""
        *from_children, from_parent = (self._start_receiving(peer, usual) for peer in self.peers)
        for receive in from_children:
            data = combine(data, receive())
        sending = self._send(self._parent, data, usual)
        data = combine(data, from_parent()) if self._is_root else from_parent()
        for child in reversed(self._children):
            sending += self._send(child, data, usual)
        for work in sending:
            work.wait(_FOREVER)
        return data

    def _send(self, peer: int, data: bytes, usual: int) -> list[Any]:
        first = len(data).to_bytes(_HEADER, "little") + data[:usual].ljust(usual, b"\0")
        messages = filter(None, (first, data[usual:]))
        return [self.gloo.send([_tensor(bytearray(message))], peer, 0) for message in messages]

    def _start_receiving(self, peer: int, usual: int) -> Callable[[], bytes]:
        """Start receiving, and return the function that waits for the data."""
        first = bytearray(_HEADER + usual)
        work = self.gloo.recv([_tensor(first)], peer, 0)

        def receive() -> bytes:
            work.wait(_FOREVER)
            length = int.from_bytes(first[:_HEADER], "little")
            if rest := bytearray(max(0, length - usual)):
                self.gloo.recv([_tensor(rest)], peer, 0).wait(_FOREVER)
            return bytes(first[_HEADER : _HEADER + length] + rest)

        return receive


def departed_among(gloo: Any, peers: Sequence[int]) -> list[int]:
    """List the peers whose connections are closed."""
    departed = []
    for peer in peers:
        try:
            gloo.recv([_NEVER_FILLED], peer, _UNUSED_TAG)
        except RuntimeError:
            departed.append(peer)
    return sorted(departed)


def hang_up(gloo: Any, peers: Sequence[int]) -> None:
    """Close all connections, which ends the waits on them at both ends. A timeout does that.

    A neighbour whose wait ends hangs up in turn.
    """
    for peer in peers:
        with contextlib.suppress(RuntimeError):
            gloo.recv([_NEVER_FILLED], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def _tensor(buffer: bytearray) -> Tensor:
    return torch.frombuffer(buffer, dtype=torch.uint8)
