"""Process groups, their collectives, and distributed checkpoints."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d

all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
# Later releases of torch say "single" where earlier ones say "tensor".
_ALL_GATHER, _REDUCE_SCATTER = (
    ("all_gather_single_coalesced", "reduce_scatter_single_coalesced")
    if hasattr(dist.ProcessGroup, "all_gather_single_coalesced")
    else ("allgather_into_tensor_coalesced", "reduce_scatter_tensor_coalesced")
)


# torch's coalescing manager keeps state on the group. An interrupt inside it would leave the group
# queueing all later collectives, so these two call the group directly.


def all_gather_coalesced(group: Any, outputs: list[Tensor], inputs: list[Tensor]) -> Any:
    """Start several all-gathers as one call, and return its work."""
    options = distributed_c10d.AllgatherOptions()
    options.asyncOp = True
    return getattr(group, _ALL_GATHER)(outputs, inputs, options)


def reduce_scatter_coalesced(group: Any, outputs: list[Tensor], inputs: list[Tensor]) -> Any:
    """Start several summing reduce-scatters as one call, and return its work."""
    options = distributed_c10d.ReduceScatterOptions()
    options.reduceOp, options.asyncOp = dist.ReduceOp.SUM, True  # type: ignore[assignment]
    return getattr(group, _REDUCE_SCATTER)(outputs, inputs, options)


def abort_process_groups() -> None:
    """End all groups without waiting for the other ranks."""
    distributed_c10d._abort_process_group()


def lazy_gloo(
    store: dist.Store, rank: int, size: int, interface: str | None, timeout: timedelta
) -> Any:
    """A gloo backend that connects two ranks when they first send to each other."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    if interface is None:
        options._devices = [gloo.create_default_device(lazy_init=True)]
    else:
        options._devices = [gloo.create_device(interface=interface, lazy_init=True)]
    options._timeout = timeout
    return gloo(store, rank, size, options)


def urgent_nccl_options(timeout: timedelta) -> Any:
    """Return the options of a group whose kernels go ahead of the compute that is queued."""
    options = cast(Any, dist).ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options._timeout = timeout
    return options


def set_timeout(group: dist.ProcessGroup, timeout: timedelta) -> None:
    (getattr(dist, "set_timeout", None) or distributed_c10d._set_pg_timeout)(timeout, group)


def collectives_issued(group: Any) -> int:
    """How many collectives this rank has issued in the group, or 0 if its backend cannot say."""
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:
        return 0


def nccl_binds_at_start() -> bool:
    """Whether a new NCCL group takes a GPU at once, as from torch 2.15 on, and not at first use."""
    return hasattr(distributed_c10d, "ProcessGroupNCCL2")


def new_group(
    parent: dist.ProcessGroup,
    members: Sequence[int],
    name: str,
    timeout: timedelta,
    options: Any = None,
) -> dist.ProcessGroup:
    """A group of these global ranks, which only they need to make.

    `dist.new_group` takes all ranks, or else picks a name that differs with their other groups.
    """
    members, device = list(members), parent.bound_device_id
    # From a default group with a device, torch splits the communicator, which takes all its ranks.
    default = distributed_c10d._get_default_group()
    bound, default.bound_device_id = default.bound_device_id, None
    try:
        group, _ = distributed_c10d._new_process_group_helper(
            len(members),
            members.index(dist.get_rank()),
            members,
            distributed_c10d._world.pg_map[parent][0],
            distributed_c10d._get_default_store(),
            cast(Any, name),
            backend_options=options,
            timeout=timeout,
            device_id=device,
        )
    finally:
        default.bound_device_id = bound
    distributed_c10d._world.pg_group_ranks[group] = {rank: i for i, rank in enumerate(members)}
    return cast(dist.ProcessGroup, group)


def size_of_group(group: Any) -> int:
    """The number of ranks in the group that a traced collective names."""
    group = group.meta["val"] if isinstance(group, torch.fx.Node) else group
    group = getattr(group, "real_obj", group)
    if not isinstance(group, dist.ProcessGroup):
        group = distributed_c10d._resolve_process_group(group)
    return int(group.size())


def init_fake_group(size: int) -> None:
    """Start a default group in which this is the first rank, and collectives do nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)


def all_to_all(rows: Tensor, group: dist.ProcessGroup, shares: list[int] | None = None) -> Tensor:
    """Exchange these or equal shares of the rows, under autograd and so that it can be traced."""
    from torch.distributed import _functional_collectives as collectives

    return collectives.all_to_all_single_autograd(rows, shares, shares, group)  # type: ignore[no-any-return]


def checkpoint_place(file_name: str, offset: int, length: int) -> Any:
    """Where a chunk lies, as `torch.distributed.checkpoint` notes it in its metadata."""
    from torch.distributed.checkpoint import filesystem

    return filesystem._StorageInfo(file_name, offset, length)
