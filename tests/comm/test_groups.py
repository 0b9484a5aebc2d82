"""How groups are made: for gloo, and for NCCL as far as gloo ranks can show it."""

import contextlib
import gc
import os
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from tests.models import Awkward, Stack
from tests.ranks import on_ranks
from tests.sharding.test_hierarchical import HPZ, HYBRID
from tests.world import Late, capture, micro_loop, plain_loop, runtime_of
from zerograph import _torch
from zerograph.comm import launch_order, subgroups
from zerograph.comm.transports import Coalesced, FlatBuffer, Pairwise
from zerograph.coordination import control_channel, process_groups, tree
from zerograph.coordination.control_channel import ControlChannel
from zerograph.sharding.mesh import MeshDim


def ordered(answer=True):
    return mock.patch.object(launch_order, "keeps_order", return_value=answer)


def general(model, world):
    return runtime_of(model).communicator.over(MeshDim(world.size)).group


def groups_used(model, world):
    """The names of those that gather and of those that scatter in a step."""
    used = {"all_gather": set(), "reduce_scatter": set(), "all_to_all": set()}

    def noting(name, method):
        def note(transport, *arguments):
            used[name].add(transport.group.group_name)
            return method(transport, *arguments)

        return note

    spies = {name: noting(name, getattr(Late, name)) for name in used}
    with mock.patch.multiple(Late, **spies), capture(False):
        plain_loop(steps=1)(model, world.own)
    return used["all_gather"], used["reduce_scatter"] | used["all_to_all"]


@pytest.mark.parametrize("settings", [{}, {"stage": 1}, HPZ, HYBRID], ids=str)
@on_ranks(4)
def test_reductions_in_a_group_of_their_own_change_no_result(world, settings):
    with ordered():
        loop = micro_loop("no_sync", steps=2, clip=0.1)
        model = world.check(Awkward(), loop, False, window=5, **settings)
    gathers, reductions = groups_used(model, world)
    assert gathers and reductions and gathers.isdisjoint(reductions)
    assert (general(model, world).group_name in gathers) == (settings != HYBRID)


@on_ranks(4)
def test_a_hop_inside_a_node_stays_out_of_hpzs_group(world):
    with ordered():
        model = world.compile(Stack(), quantized_gradients=True, ranks_per_node=2, **HPZ)
    gathers, reductions = groups_used(model, world)
    assert len(gathers) == len(reductions) == 2 and gathers.isdisjoint(reductions)


@on_ranks(2)
def test_one_rank_without_the_order_keeps_all_in_one_group(world):
    with ordered(world.rank == 0):
        model = world.compile(Stack())
    assert groups_used(model, world) == ({general(model, world).group_name},) * 2


@on_ranks(2)
def test_models_share_the_second_group_and_stage_0_takes_none(world):
    with ordered():
        models = [world.compile(Stack(), stage=stage) for stage in (0, 2, 3)]
    whole, first, second = (
        runtime_of(m).communicator.reducing_over(MeshDim(2)).group for m in models
    )
    assert whole is general(models[2], world) and first is second is not whole


@pytest.mark.parametrize(
    ("started", "given", "backend", "version", "expected"),
    [
        (False, None, "nccl", (2, 26, 2), True),
        (False, None, "nccl", (2, 25, 1), False),
        (False, None, "gloo", (2, 28, 9), False),
        (False, "0", "nccl", (2, 28, 9), False),
        (True, None, "nccl", (2, 28, 9), False),
        (True, "1", "nccl", (2, 28, 9), True),
    ],
)
def test_the_order_is_counted_on_only_where_nccl_has_heard_of_it(
    started, given, backend, version, expected
):
    with (
        mock.patch.dict(os.environ, {launch_order.VARIABLE: given} if given else {}, clear=True),
        mock.patch.multiple(dist, is_nccl_available=lambda: True, is_initialized=lambda: started),
        mock.patch.object(launch_order, "backend_of", return_value=backend),
        mock.patch("torch.cuda.nccl.version", return_value=version),
    ):
        launch_order.ask_for_order()
        assert launch_order.keeps_order(None, torch.device("cuda", 0)) == expected


@on_ranks(4)
def test_garbage_collection_leaves_nccls_groups_alone(world):
    subgroups.leases.clear()
    with (
        mock.patch.object(subgroups, "backend_of", return_value="nccl"),
        mock.patch.object(_torch, "urgent_nccl_options", return_value=None),
        mock.patch.dict(subgroups._permanent),
    ):
        group = runtime_of(world.compile(Stack(), **HPZ)).communicator.over(MeshDim(2)).group
        gc.collect()
        assert (
            runtime_of(world.compile(Stack(), **HPZ)).communicator.over(MeshDim(2)).group is group
        )
    gc.collect()
    dist.destroy_process_group(group)


@on_ranks(2)
def test_a_part_of_the_world_splits_no_communicator_of_all(world):
    default, device = dist.group.WORLD, torch.device("cuda", 0)
    default.bound_device_id = device
    try:
        with ordered(), mock.patch.object(distributed_c10d, "_get_split_source") as split:
            subgroups.leases.clear()
            model = world.compile(Stack())
        second = runtime_of(model).communicator.reducing_over(MeshDim(2)).group
        assert second is not general(model, world)
        assert not split.called and default.bound_device_id == device
    finally:
        default.bound_device_id = None


def policies():
    """Of each thread of this process."""
    return {int(task): os.sched_getscheduler(int(task)) for task in os.listdir("/proc/self/task")}


@contextlib.contextmanager
def policy(chosen):
    """The tests themselves run as a batch."""
    before = os.sched_getscheduler(0)
    os.sched_setscheduler(0, chosen, os.sched_param(0))
    try:
        yield
    finally:
        os.sched_setscheduler(0, before, os.sched_param(0))


@on_ranks(2)
def test_only_the_threads_of_our_own_groups_become_batch_threads(world):
    coordinator = runtime_of(model := world.compile(Stack())).communicator.coordinator
    subgroups.leases.clear()
    with policy(os.SCHED_OTHER):
        before = policies()
        lease = subgroups.lease_group(world.group, MeshDim(2), coordinator, 30)
        after = policies()
    # A rank that drops the group early would close it while the other is still connecting.
    dist.barrier(world.group)
    assert lease.group is not general(model, world)
    assert {after[task] for task in after.keys() - before.keys()} == {os.SCHED_BATCH}
    assert all(after[task] == before[task] for task in after.keys() & before.keys())


def test_a_policy_that_the_user_chose_stays():
    with policy(os.SCHED_BATCH):
        with process_groups.as_batch():
            pass
        assert os.sched_getscheduler(0) == os.SCHED_BATCH


@on_ranks(2)
def test_a_group_is_not_lent_again_after_a_failed_wait_on_one_rank(world):
    first = world.compile(Stack())
    lease, _ = runtime_of(first).communicator._leased[MeshDim(2)]
    if world.rank == 0:
        lease.watchdogs.add(mock.Mock(failure="rank 1 has died"))
    second = world.check(Stack(), plain_loop(steps=1), False)
    assert general(second, world) is not general(first, world)


@on_ranks(2)
def test_complex_numbers_travel_point_to_point(world):
    data = torch.zeros(4, dtype=torch.complex64)
    whole = torch.complex(torch.arange(4.0), -torch.arange(4.0))
    flat = FlatBuffer(data, 2, 0)
    flat.piece(world.rank).copy_(whole.chunk(2)[world.rank])
    for work in Pairwise(world.group).all_gather([flat]):
        work.wait()
    assert torch.equal(data, whole)


@pytest.mark.parametrize(
    ("variables", "on_nccl", "expected"),
    [
        ({}, False, None),
        ({"NCCL_SOCKET_IFNAME": "eth1"}, False, None),
        ({}, True, "ib0"),
        ({"NCCL_SOCKET_IFNAME": "bond,eth"}, True, "eth10"),
        ({"NCCL_SOCKET_IFNAME": "=eth1"}, True, "eth1"),
        ({"NCCL_SOCKET_IFNAME": "^lo,docker"}, True, "eth10"),
        ({"NCCL_SOCKET_IFNAME": "^=lo,docker0,eth10"}, True, "eth1"),
        ({"NCCL_SOCKET_IFNAME": "eth1", "GLOO_SOCKET_IFNAME": "lo,ib0"}, True, "lo"),
    ],
    ids=str,
)
def test_an_nccl_job_agrees_over_nccls_interface(variables, on_nccl, expected):
    names = ["lo", "docker0", "eth10", "eth1", "ib0"]
    with (
        mock.patch.dict(os.environ, variables, clear=True),
        mock.patch.object(control_channel, "_usable_interfaces", return_value=names),
    ):
        assert control_channel.choose_interface(on_nccl) == expected


def test_the_loopback_interface_counts_as_usable():
    with mock.patch.dict(os.environ, {"NCCL_SOCKET_IFNAME": "=lo"}, clear=True):
        assert control_channel.choose_interface(on_nccl=True) == "lo"


@on_ranks(4)
def test_a_rank_connects_only_to_its_neighbours_in_the_tree(world):
    def connections():
        return {c.fd for c in psutil.Process().net_connections() if c.status == "ESTABLISHED"}

    dist.barrier(world.group)
    before, line = connections(), ControlChannel(world.group, 30)
    assert line.all_gather_object("a test", world.rank) == [0, 1, 2, 3]
    assert len(connections() - before) == [2, 1, 2, 1][world.rank]
    dist.barrier(world.group)
    assert max(len(tree.neighbours(rank, 1024)[1]) for rank in range(1024)) == 9


@pytest.mark.parametrize(
    ("bound", "chosen", "variables", "expected"),
    [
        (2, 0, {"LOCAL_RANK": "1"}, 2),
        (None, 3, {"LOCAL_RANK": "1"}, 3),
        (None, None, {"LOCAL_RANK": "1"}, 1),
        (None, None, {}, 6 % 4),
        # The script has chosen the first GPU.
        (None, 0, {}, 0),
    ],
)
def test_the_choice_of_a_ranks_gpu(bound, chosen, variables, expected):
    group = mock.Mock(bound_device_id=bound and torch.device("cuda", bound))
    cuda = {"is_available": True, "device_count": 4, "current_device": chosen}
    cuda["is_initialized"] = chosen is not None
    with (
        mock.patch.dict(os.environ, variables, clear=True),
        mock.patch.multiple(dist, is_initialized=lambda: True, get_rank=lambda group=None: 6),
        mock.patch.multiple(torch.cuda, **{k: mock.Mock(return_value=v) for k, v in cuda.items()}),
        mock.patch.object(process_groups, "backend_of", return_value="nccl"),
    ):
        assert process_groups.pick_device(group, torch.device("cpu")) == torch.device(
            "cuda", expected
        )


@pytest.mark.parametrize("name", ["nccl", "nccl2", "nccl-lazy", "nccl-legacy"])
def test_each_of_torchs_nccl_backends_is_nccl(name):
    with mock.patch.object(dist, "get_backend_config", return_value=f"cpu:gloo,cuda:{name}"):
        found = [process_groups.backend_of(None, kind) for kind in ("cuda", "cpu", "xpu")]
    assert found == ["nccl", "gloo", None]


@pytest.mark.parametrize("binds", [False, True])
def test_an_nccl_that_takes_a_gpu_at_its_start_is_given_the_models(binds):
    device, start = torch.device("cuda", 3), mock.Mock()
    with (
        mock.patch.dict(os.environ, clear=True),
        mock.patch.multiple(dist, is_initialized=lambda: False, init_process_group=start),
        mock.patch.object(_torch, "nccl_binds_at_start", return_value=binds),
        mock.patch("torch.cuda.set_device"),
        mock.patch("weakref.finalize"),
    ):
        process_groups.join_group(mock.Mock(), device, 5)
    assert start.call_args.kwargs["device_id"] == (device if binds else None)


@on_ranks(2)
def test_an_interrupt_in_a_coalesced_call_leaves_the_group_usable(world):
    transport, data = Coalesced(world.group), torch.full([4], float(world.rank))
    interrupted = mock.Mock(data=data, piece=mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        transport.all_gather([FlatBuffer(data, 2, 0), interrupted])
    # A group that is left coalescing would queue this call, and return at once.
    dist.all_reduce(data, group=world.group)
    assert data.tolist() == [1] * 4
