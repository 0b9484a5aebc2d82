"""A gloo group of zerograph's own, on which ranks exchange a few bytes about their next steps.

It carries host tensors only, so a negotiation never waits for a GPU. It can be closed to end a
wait, without harm to the user's group. A rank connects only to its neighbours in a tree, so it has
about log2(N) sockets.
"""

import contextlib
import hashlib
import os
import pickle
import socket
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from zerograph import _torch
from zerograph.coordination import desync, process_groups, stragglers
from zerograph.coordination.process_groups import backend_of
from zerograph.coordination.tree import Tree
from zerograph.coordination.watchdog import Watchdog
from zerograph.errors import RankMismatchError

# How long a rank whose transfer has failed waits for a dead rank's neighbours to post its name.
_NAMING_SECONDS = 12
# The two parts of a negotiation's first message.
_ARRIVALS, _DIGEST = slice(stragglers.NBYTES), slice(stragglers.NBYTES, None)


class ControlChannel:
    """Exchanges small Python values among all ranks of a process group.

    A channel that another thread than the script's uses is made without `follows_script`.
    """

    def __init__(
        self, group: dist.ProcessGroup, timeout: float, follows_script: bool = True
    ) -> None:
        self.rank, self._size, self._global_rank = group.rank(), group.size(), dist.get_rank()
        store = _check_in(group, timeout)
        interface = choose_interface(backend_of(group, "cuda") == "nccl")
        patience = timedelta(seconds=max(timeout, 30))
        try:
            with process_groups.as_batch():
                gloo = _torch.lazy_gloo(store, self.rank, self._size, interface, patience)
            self._tree = Tree(gloo)
        except RuntimeError as error:
            raise RankMismatchError(
                f"All ranks have called zerograph.compile, but rank {dist.get_rank()} cannot reach "
                "the others over gloo. Set GLOO_SOCKET_IFNAME to the network interface that the "
                "nodes share."
            ) from error
        ranks = dist.get_process_group_ranks(group)
        self.watchdog = Watchdog(store, ranks, self._tree, timeout, follows_script)
        self.arrivals = stragglers.Arrivals(self.rank)
        weakref.finalize(self, self.watchdog.stop)

    def all_gather_object(self, what: str, value: Any) -> list[Any]:
        """Return every rank's plain-data value. If all are equal, only a digest travels."""
        digest = hashlib.blake2b(repr(value).encode(), digest_size=12).digest()
        message = self.arrivals.arrive() + digest
        with self.waiting(what):
            common = self._tree.all_reduce(message, _compare, usual=len(message))
            values = [value] * self._size if common[_DIGEST] else self._all_values(value)
        self.arrivals.leave(common[_ARRIVALS])
        self.watchdog.exchanges += 1
        return values

    @contextlib.contextmanager
    def waiting(self, what: str, interrupt: Callable[[], None] | None = None) -> Iterator[None]:
        """Wrap a wait for other ranks, and turn a timeout or a lost connection into its cause."""
        watchdog = self.watchdog
        watchdog.interrupt = interrupt
        if watchdog.failure is not None:
            watchdog.interrupt = None
            raise RankMismatchError(watchdog.failure)
        start = time.monotonic()
        watchdog.wait = what, start
        try:
            yield
        except RuntimeError as error:
            signs = "timed out", "timeout", "connection", "closed", "broken pipe"
            if not any(sign in str(error).lower() for sign in signs):
                raise
            watchdog.interrupt = None
            raise RankMismatchError(self._cause(what, error, time.monotonic() - start)) from None
        finally:
            watchdog.wait = watchdog.interrupt = None
            self.arrivals.waiting.seconds += time.monotonic() - start

    def _all_values(self, value: Any) -> list[Any]:
        # Each distinct value travels once, with a bit for each rank that has it.
        own = pickle.dumps({pickle.dumps(value): 1 << self.rank})
        holders = pickle.loads(self._tree.all_reduce(own, _unite, usual=2048))
        distinct = [(pickle.loads(data), bits) for data, bits in holders.items()]
        return [next(v for v, bits in distinct if bits >> rank & 1) for rank in range(self._size)]

    def _cause(self, what: str, error: RuntimeError, seconds: float) -> str:
        watchdog, departed = self.watchdog, []
        is_early = seconds < watchdog.timeout
        # A rank that is no neighbour of a dead one learns its name from those that are.
        sees_all = len(self._tree.peers) == self._size - 1
        patience = min(_NAMING_SECONDS, watchdog.timeout) if is_early and not sees_all else 0
        deadline = time.monotonic() + patience
        while not watchdog.is_closed():
            # A process closes its sockets one after the other.
            time.sleep(0.1)
            if (departed := watchdog.departed()) or time.monotonic() > deadline:
                break
        if is_early and not departed:
            watchdog.close(
                f"While rank {self._global_rank} waited in {what}, its process group failed with "
                f"{desync.summary(error)}. Check the network, and the other ranks' logs for an "
                "earlier timeout."
            )
        failure = watchdog.give_up(what, departed)
        # This process may host the store, from which the others are about to read the failure.
        time.sleep(0.3)
        return failure


def _compare(first: bytes, second: bytes) -> bytes:
    """Combine the arrivals of two messages, and keep their digest if they have the same."""
    digest = first[_DIGEST] if first[_DIGEST] == second[_DIGEST] else b""
    return stragglers.combine(first[_ARRIVALS], second[_ARRIVALS]) + digest


def _unite(first: bytes, second: bytes) -> bytes:
    holders = pickle.loads(first)
    for data, bits in pickle.loads(second).items():
        holders[data] = holders.get(data, 0) | bits
    return pickle.dumps(holders)


def _check_in(group: dist.ProcessGroup, timeout: float) -> dist.Store:
    """Wait until all ranks have come, and return a part of the group's store for them alone."""
    attempts = dist.PrefixStore("zerograph", group.get_group_store())
    attempt = attempts.compare_set("attempt", "", "0").decode()
    store = dist.PrefixStore(attempt, attempts)
    store.set(f"here/{group.rank()}", socket.gethostname())
    store.add("arrivals", 1)
    start = time.monotonic()
    while store.add("arrivals", 0) < group.size() and time.monotonic() - start < timeout:
        time.sleep(min(0.5, 0.005 + (time.monotonic() - start) / 10))
    attempts.compare_set("attempt", attempt, str(int(attempt) + 1))
    if store.add("arrivals", 0) < group.size():
        ranks = dist.get_process_group_ranks(group)
        if absent := [rank for i, rank in enumerate(ranks) if not store.check([f"here/{i}"])]:
            raise RankMismatchError(
                f"After {timeout:g} s, {desync.listed(absent)} did not come, while rank "
                f"{dist.get_rank()} waited in zerograph.compile. Call it on every rank, or raise "
                "'timeout' if one is only slow."
            )
    return store


# The order in which NCCL looks for its own sockets' interface, written as its variable is.
_NCCL_DEFAULTS = "ib", "^docker,lo,virbr", "docker", "lo"


def choose_interface(on_nccl: bool) -> str | None:
    """Choose the network interface: the one in gloo's variable, or in an NCCL job NCCL's.

    `None` leaves the choice to gloo, which binds to the address of the host's name.
    """
    if names := os.environ.get("GLOO_SOCKET_IFNAME"):
        return names.partition(",")[0]
    if not on_nccl:
        return None
    asked, usable = os.environ.get("NCCL_SOCKET_IFNAME"), _usable_interfaces()
    rules = [asked] if asked else _NCCL_DEFAULTS
    return next((name for rule in rules for name in _match(rule, usable)), None)


def _match(rule: str, names: Sequence[str]) -> list[str]:
    """A rule lists prefixes. A leading `^` excludes them, and a leading `=` makes them names."""
    excludes, rule = rule.startswith("^"), rule.removeprefix("^")
    exact, entries = rule.startswith("="), tuple(filter(None, rule.removeprefix("=").split(",")))
    return [n for n in names if (n in entries if exact else n.startswith(entries)) != excludes]


def _usable_interfaces() -> list[str]:
    import psutil

    states, families = psutil.net_if_stats(), (socket.AF_INET, socket.AF_INET6)
    return [
        name
        for name, addresses in psutil.net_if_addrs().items()
        if name in states and states[name].isup and any(a.family in families for a in addresses)
    ]
