"""Creates the process groups inside a model's group, and decides which get a second communicator.

On one NCCL communicator an all-gather waits for the reduction before it. A second one lets the two
overlap, where NCCL keeps their order. See launch_order.py.
"""

import contextlib
import uuid
import weakref
from collections.abc import Sequence
from datetime import timedelta
from typing import Literal, cast

import torch.distributed as dist

from zerograph import _torch
from zerograph.coordination import process_groups
from zerograph.coordination.coordinator import Coordinator
from zerograph.coordination.process_groups import backend_of
from zerograph.coordination.tree import hang_up
from zerograph.coordination.watchdog import LONGEST_COMPILE, Watchdog
from zerograph.sharding.layout import Layout
from zerograph.sharding.mesh import MeshDim

Purpose = Literal["general", "reductions", "whole model"]
# The backend, the members and the purpose.
_Key = tuple[str, tuple[int, ...], Purpose]


class Lease:
    """A process group. Unless it is NCCL's, it is destroyed when its last user lets go of this."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group
        self.watchdogs: set[Watchdog] = set()

    def is_sound(self) -> bool:
        """Whether the group is usable. A failed wait leaves gloo's connections closed or dirty."""
        return _is_alive(self.group) and all(each.failure is None for each in self.watchdogs)

    def hang_up(self) -> None:
        """Close a gloo group's connections, which ends the waits on it."""
        rank, size = self.group.rank(), self.group.size()
        hang_up(self.group, [peer for peer in range(size) if peer != rank])


leases: weakref.WeakValueDictionary[_Key, Lease] = weakref.WeakValueDictionary()
# Destroying an NCCL group waits for its other ranks, and each collects garbage at its own time.
_permanent: dict[_Key, Lease] = {}


def lease_group(
    parent: dist.ProcessGroup,
    mesh_dim: MeshDim,
    coordinator: Coordinator,
    timeout: float,
    purpose: Purpose = "general",
) -> Lease:
    """Return this rank's group along a mesh dimension. All ranks of `parent` call this together."""
    members = tuple(coordinator.ranks[rank] for rank in mesh_dim.members(parent.rank()))
    key = dist.get_backend_config(parent), members, purpose
    lease = leases.get(key)
    # The garbage collector may have freed the lease on some ranks only.
    known = lease.group.group_name if lease and lease.is_sound() else None
    names = coordinator.all_gather_object(known)
    pairs = ({names[rank] for rank in mesh_dim.members(own)} for own in range(len(names)))
    if lease is None or None in names or any(len(found) > 1 for found in pairs):
        token = coordinator.all_gather_object(uuid.uuid4().hex if parent.rank() == 0 else None)[0]
        name, patience = f"zerograph-{token}-{members[0]}", timedelta(seconds=max(timeout, 30))
        on_nccl = backend_of(parent, "cuda") == "nccl"
        options = _torch.urgent_nccl_options(patience) if on_nccl else None
        with contextlib.nullcontext() if on_nccl else process_groups.as_batch():
            group = _torch.new_group(parent, members, name, patience, options)
        lease = leases[key] = Lease(group)
        if on_nccl:
            _permanent[key] = lease
        else:
            # The watchdog ends the group's waits, and has more patience with a rank that compiles.
            _torch.set_timeout(group, patience + timedelta(seconds=LONGEST_COMPILE))
            weakref.finalize(lease, _destroy, lease.group).atexit = False
    if coordinator.channel is not None:
        lease.watchdogs.add(coordinator.channel.watchdog)
    return lease


def group_of(members: Sequence[int], timeout: float) -> dist.ProcessGroup:
    """Return a lasting group of these global ranks. They alone call this, together."""
    world = cast(dist.ProcessGroup, dist.group.WORLD)
    if list(members) == list(range(world.size())):
        return world
    key: _Key = dist.get_backend_config(world), tuple(members), "whole model"
    if key not in _permanent or not _is_alive(_permanent[key].group):
        name = f"zerograph-{uuid.uuid5(uuid.NAMESPACE_OID, str(key)).hex}"
        _permanent[key] = Lease(_torch.new_group(world, members, name, timedelta(seconds=timeout)))
    return _permanent[key].group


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


def contended(layout: Layout) -> set[MeshDim]:
    """Return the mesh dimensions that carry both all-gathers and reductions."""
    gathers: set[MeshDim] = set()
    reductions: set[MeshDim] = set()
    for sharding in {spec.sharding for spec in layout.specs if spec.travels}:
        gathers |= {sharding.shard_group, sharding.secondary_group}
        reductions |= {sharding.data_parallel_group, sharding.replicate_group}
        reductions.update(sharding.hops if sharding.quantized_gradients else [sharding.shard_group])
    return {mesh_dim for mesh_dim in gathers & reductions if mesh_dim.size > 1}
