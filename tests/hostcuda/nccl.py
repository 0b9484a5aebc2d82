"""An "nccl" backend over gloo, which waits as NCCL does.

Each group has a stream. Waiting for a collective only orders streams, and destroying the group
blocks until all ranks do so.
"""

import types
from datetime import timedelta

import torch
import torch.cuda.nccl
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

_COLLECTIVES = (
    *("allreduce", "allgather", "all_gather", "reduce_scatter"),
    *("alltoall", "all_to_all", "broadcast"),
)
_PATIENCE = timedelta(minutes=10)

_gloo = types.SimpleNamespace(**vars(dist))
_streams = {}
_is_nccl = False


class _Work:
    """Holds a collective's tensors until a stream has waited for it, as torch's does for NCCL."""

    def __init__(self, event, tensors):
        self._event, self._tensors = event, tensors

    def wait(self, timeout=None):
        torch.cuda.current_stream().wait_event(self._event)
        self._tensors = None
        return True


def _on_the_groups_stream(collective):
    def call(group, *args, **kwargs):
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        if not all(tensor.is_cuda for tensor in tensors):
            if _is_nccl:
                raise RuntimeError("No backend type associated with device type cpu")
            return collective(group, *args, **kwargs)
        if group.group_name not in _streams:
            _streams[group.group_name] = torch.cuda.Stream()
        stream = _streams[group.group_name]
        stream.wait_stream(torch.cuda.current_stream())
        # NCCL gathers a tensor of any shape into a flat one, as Accelerate has it do.
        if collective.__name__ in ("all_gather_single", "_allgather_base"):
            args = (*(tensor.view(-1) for tensor in args[:2]), *args[2:])
        with torch.cuda.stream(stream):
            collective(group, *args, **kwargs)
        return _Work(stream.record_event(), tensors)

    return call


def _init_process_group(backend=None, *args, device_id=None, **kwargs):
    global _is_nccl
    _is_nccl = backend == "nccl"
    _gloo.init_process_group("gloo" if _is_nccl else backend, *args, **kwargs)


def _destroy_process_group(group=None):
    if _is_nccl and group is None:
        store = dist.group.WORLD.get_group_store()
        store.set(f"destroying/{dist.get_rank()}", "yes")
        store.wait([f"destroying/{rank}" for rank in range(dist.get_world_size())], _PATIENCE)
    _gloo.destroy_process_group(group)


def _get_backend(group=None):
    backend = _gloo.get_backend(group)
    return "nccl" if _is_nccl else backend


def _get_backend_config(group=None):
    return "cuda:nccl" if _is_nccl else _gloo.get_backend_config(group)


def _device_for_objects(group=None):
    return "cuda" if _is_nccl else "cpu"


def install():
    # DDP's statistics need a timer for cuda, which the CPU build lacks.
    dist.Logger.set_runtime_stats_and_log = lambda self: None
    dist.distributed_c10d._get_object_coll_device = _device_for_objects
    for name in dir(dist.ProcessGroup):
        if any(word in name for word in _COLLECTIVES):
            method = getattr(dist.ProcessGroup, name)
            setattr(dist.ProcessGroup, name, _on_the_groups_stream(method))
    vars(dist).update(
        init_process_group=_init_process_group,
        destroy_process_group=_destroy_process_group,
        get_backend=_get_backend,
        get_backend_config=_get_backend_config,
        is_nccl_available=lambda: True,
        ProcessGroupNCCL=type("ProcessGroupNCCL", (), {"Options": types.SimpleNamespace}),
    )
    torch.cuda.nccl.version = lambda: (2, 28, 9)
