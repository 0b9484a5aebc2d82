"""Chooses the network interface on which ranks agree about their collectives."""

import os
import socket
from collections.abc import Sequence

# The order in which NCCL looks for its own sockets' interface, written as its variable is.
_NCCL_DEFAULTS = "ib", "^docker,lo,virbr", "docker", "lo"


def choose_interface(on_nccl: bool) -> str | None:
    """gloo's variable wins. Otherwise an NCCL job uses NCCL's interface, which is known to work.

    `None` leaves the choice to gloo, which binds to the address of the host's name.
    """
    if names := os.environ.get("GLOO_SOCKET_IFNAME"):
        return names.partition(",")[0]
    if not on_nccl:
        return None
    asked, usable = os.environ.get("NCCL_SOCKET_IFNAME"), _usable_interfaces()
    found = (
        name for rule in ([asked] if asked else _NCCL_DEFAULTS) for name in _match(rule, usable)
    )
    return next(found, None)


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
