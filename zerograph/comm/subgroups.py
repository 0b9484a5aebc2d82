"""The one place where process groups are made inside a model's group."""

import contextlib
import os
import uuid
import weakref
from datetime import timedelta
from typing import Literal

import torch
import torch.distributed as dist

from zerograph import _torch, process_groups
from zerograph.coordination.coordinator import Roll
from zerograph.coordination.watchdog import Lookout
from zerograph.process_groups import backend_of
from zerograph.sharding.layout import Layout
from zerograph.sharding.mesh import Span

Purpose = Literal["general", "reductions"]
# The backend, the members and the purpose.
_Key = tuple[str, tuple[int, ...], Purpose]


class Lease:
    """A process group. Unless it is NCCL's, it is destroyed when its last user lets go of this."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group
        self.lookouts: set[Lookout] = set()

    def is_sound(self) -> bool:
        """A failed wait leaves gloo's connections closed, or with messages in them."""
        return _is_alive(self.group) and all(each.verdict is None for each in self.lookouts)

    def keep_for(self, user: object) -> None:
        """Stay for as long as this object lives."""
        weakref.finalize(user, lambda _: None, self).atexit = False


leases: weakref.WeakValueDictionary[_Key, Lease] = weakref.WeakValueDictionary()
# Destroying an NCCL group waits for its other ranks, and each collects garbage at its own time.
_permanent: dict[_Key, Lease] = {}


def lease_group(
    parent: dist.ProcessGroup, span: Span, roll: Roll, timeout: float, purpose: Purpose = "general"
) -> Lease:
    """The group of this rank's fellows in the span. All ranks of the parent call this together."""
    members = tuple(roll.ranks[rank] for rank in span.members(parent.rank()))
    key = dist.get_backend_config(parent), members, purpose
    lease = leases.get(key)
    # The garbage collector may have come by on some ranks only.
    names = roll.share(lease.group.group_name if lease and lease.is_sound() else None)
    pairs = ({names[rank] for rank in span.members(own)} for own in range(len(names)))
    if lease is None or None in names or any(len(found) > 1 for found in pairs):
        token = roll.share(uuid.uuid4().hex if parent.rank() == 0 else None)[0]
        name, patience = f"zerograph-{token}-{members[0]}", timedelta(seconds=max(timeout, 30))
        on_nccl = backend_of(parent, "cuda") == "nccl"
        options = _torch.urgent_nccl_options(patience) if on_nccl else None
        with contextlib.nullcontext() if on_nccl else process_groups.as_batch():
            group = _torch.new_group(parent, members, name, patience, options)
        lease = leases[key] = Lease(group)
        if on_nccl:
            _permanent[key] = lease
        else:
            weakref.finalize(lease, _destroy, lease.group).atexit = False
    if roll.line is not None:
        lease.lookouts.add(roll.line.lookout)
    return lease


def _is_alive(group: dist.ProcessGroup) -> bool:
    """Destroying the default group destroys all."""
    try:
        dist.get_backend(group)
    except (ValueError, RuntimeError):
        return False
    return True


def _destroy(group: dist.ProcessGroup) -> None:
    with contextlib.suppress(ValueError, RuntimeError):
        if _is_alive(group):
            dist.destroy_process_group(group)


VARIABLE = "NCCL_LAUNCH_ORDER_IMPLICIT"
_FIRST_NCCL = 2, 26


def ask_for_order() -> None:
    """NCCL reads the variable once, so with a process group there it may be too late."""
    if dist.is_nccl_available() and not dist.is_initialized():
        os.environ.setdefault(VARIABLE, "1")


def keeps_order(group: dist.ProcessGroup, device: torch.device) -> bool:
    """Whether this is NCCL, and it launches the kernels of all communicators in their order."""
    if backend_of(group, device.type) != "nccl" or os.environ.get(VARIABLE) != "1":
        return False
    return bool(torch.cuda.nccl.version() >= _FIRST_NCCL)  # type: ignore[attr-defined]


def contended(layout: Layout) -> set[Span]:
    """The spans over which both gathers and reductions travel."""
    gathers: set[Span] = set()
    reductions: set[Span] = set()
    for spread in {slot.spread for slot in layout.slots if slot.travels}:
        gathers |= {spread.shards, spread.near}
        reductions |= {spread.holders, spread.copies}
        reductions.update(spread.hops if spread.quantized_gradients else [spread.shards])
    return {span for span in gathers & reductions if span.size > 1}


# Scripts, and accelerate, start their process group long before `compile`.
ask_for_order()
