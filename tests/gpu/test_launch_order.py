"""Where NCCL keeps no order among its communicators, our streams do."""

import contextlib
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests import hostcuda
from tests.gpu.watching import host_waits, late_loss
from tests.models import Awkward
from tests.moe.test_moe import Mixture, training
from tests.ranks import on_ranks
from tests.world import capture, data, plain_loop
from zerograph.comm import launch_order

COLLECTIVES = "allreduce", "allgather", "all_gather", "reduce_scatter", "alltoall", "all_to_all"
QGZ = {"quantized_gradients": True, "ranks_per_node": 2}


@contextlib.contextmanager
def nccl_without_order():
    launch_order.launch_order_of.cache_clear()
    try:
        with mock.patch.dict(os.environ, {launch_order.VARIABLE: "0"}):
            yield
    finally:
        launch_order.launch_order_of.cache_clear()


def overlaps(work):
    """Return whether two collectives of `work` could run at once, and the groups that it uses.

    Each writes to one tensor on its group's stream, so the race detector sees any such pair.
    """
    shared, used = torch.zeros(1, device="cuda"), set()

    def marking(collective):
        def call(group, *args, **kwargs):
            stream = hostcuda.nccl._streams.setdefault(group.group_name, torch.cuda.Stream())
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                shared.add_(1)
            used.add(group.group_name)
            return collective(group, *args, **kwargs)

        return call

    names = [name for name in dir(dist.ProcessGroup) if any(word in name for word in COLLECTIVES)]
    marked = {name: marking(getattr(dist.ProcessGroup, name)) for name in names}
    with mock.patch.multiple(dist.ProcessGroup, **marked), capture(False):
        work()
    torch.cuda.synchronize()
    return bool(hostcuda.device.take_races()), len(used)


def experts_loss(model, *key):
    return model(data(*key))


@pytest.mark.hostcuda
@on_ranks(4)
def test_no_two_communicators_run_at_once(world):
    for make, loop, settings in (
        (Awkward, plain_loop(steps=2), {"hpz_partition_size": 2}),
        (Awkward, plain_loop(steps=2), {"shard_size": 2}),
        (Awkward, plain_loop(steps=2), QGZ),
        (lambda: Mixture(2), training(experts_loss), {}),
    ):
        with nccl_without_order():
            model = world.compile(make(), **settings)
        overlap, groups = overlaps(lambda model=model, loop=loop: loop(model, world.own))
        assert groups > 1 and not overlap, settings
    # Where NCCL keeps the order, the collectives overlap, and this test can see that.
    model = world.compile(Awkward(), hpz_partition_size=2)
    assert overlaps(lambda: plain_loop(steps=2)(model, world.own))[0]


@on_ranks(4)
def test_the_order_changes_no_result_and_makes_no_host_wait(world):
    with nccl_without_order():
        model = world.check(
            Awkward(), plain_loop(late_loss), False, window=3, tolerance=1e-4, shard_size=2
        )
    batch = data(0)
    with capture(False):
        assert host_waits(lambda: model(batch).sum().backward()) == 0
