"""`offload_states` frees what it moves, and all of it comes back bit for bit."""

import copy
import gc
import os
import tempfile
from unittest import mock

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import zerograph
from tests.models import Awkward, Stack
from tests.offload.test_offload import square
from tests.ranks import on_ranks
from tests.world import capture, data, runtime_of
from zerograph import _torch, deepspeed
from zerograph.deepspeed.runtime.zero.offload_config import OffloadDeviceEnum, OffloadStateTypeEnum
from zerograph.offload import files
from zerograph.offload.storage_tiers import KINDS

COUNT = len(list(Awkward().parameters()))
moves = st.lists(
    st.none()
    | st.tuples(st.none() | st.lists(st.sampled_from(KINDS)), st.sampled_from(["cpu", "nvme"])),
    max_size=3,
)
setups = st.sampled_from(
    [
        {"stage": 0},
        {"stage": 1, "precision": "bf16"},
        {"stage": 2},
        {"memory_budget": "1MiB"},
        {"offload_optimizer": "cpu"},
        {"offload_optimizer": "cpu", "zenflow": True, "update_interval": 2, "overlap_step": True},
    ]
)


@on_ranks(2)
def drawn_case(world, setup, groups, plan):
    """The plan has the moves after each forward, backward and step. `None` is a reload."""
    original, results = Stack() if "precision" in setup else Awkward(), []
    for own in (iter(list, None), iter(plan * 3)):
        with tempfile.TemporaryDirectory() as folder, capture(False):
            model = world.compile(copy.deepcopy(original), **setup)
            members = [
                [p for p, group in zip(model.parameters(), groups, strict=False) if group == number]
                for number in range(3)
            ]
            parts = [{"params": own[::-1], "lr": 0.01 * (1 + i)} for i, own in enumerate(members)]
            optimizer = zerograph.Optimizer(model, torch.optim.AdamW(parts))

            def move(model=model, own=own, folder=folder):
                for each in next(own):
                    if each is None:
                        zerograph.reload_states(model)
                    else:
                        zerograph.offload_states(model, *each, nvme_path=folder)

            for step in range(3):
                loss = square(model, step, world.rank)
                move()
                with model.no_sync():
                    loss.backward()
                move()
                optimizer.step()
                optimizer.zero_grad()
                move()
            zerograph.reload_states(model)
            state = [optimizer.state_dict()["state"], model.state_dict()]
            results.append(
                torch.utils._pytree.tree_map(lambda t: getattr(t, "_local_tensor", t), state)
            )
            del loss
            gc.collect()
            assert not os.listdir(folder)
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_any_kinds_in_any_order_with_any_groups(request, ranks):
    @settings(max_examples=10, phases=[Phase.generate])
    @given(
        setups,
        st.lists(st.integers(0, 2), min_size=COUNT, max_size=COUNT),
        st.tuples(moves, moves, moves),
    )
    def run(setup, groups, plan):
        drawn_case(request, ranks, 2, setup=setup, groups=groups, plan=plan)

    run()


@pytest.mark.parametrize("captured", [True, False], ids=["graph", "eager"])
@on_ranks(2)
def test_stage_0_differentiates_masters_that_have_been_on_another_device(world, captured):
    def replace_local(tensor, local):
        # A change of dtype drops a parameter's accumulator, as a change of device does.
        tensor.data = local.double()
        tensor.data = local

    reference = Stack()
    model = world.compile(copy.deepcopy(reference), stage=0)
    ours, theirs = list(model.parameters()), list(reference.parameters())
    with capture(captured), mock.patch.object(_torch, "replace_local", replace_local):
        earlier = square(model, 0)
        zerograph.offload_states(model)
        gradients = torch.autograd.grad(square(model, 1), ours)
        torch.testing.assert_close(gradients, torch.autograd.grad(square(reference, 1), theirs))
        earlier.backward()
        square(model, 2).backward(inputs=ours)
    (square(reference, 0) + square(reference, 2)).backward()
    torch.testing.assert_close([p.grad for p in ours], [p.grad for p in theirs])
    del earlier
    gc.collect()
    assert not any(runtime_of(model).handles._former.values())


def resident_bytes(model):
    gc.collect()
    plain = (t for t in gc.get_objects() if type(t) in (torch.Tensor, torch.nn.Parameter))
    storages = [
        t.untyped_storage() for t in plain if t.layout == torch.strided and not files.is_in_file(t)
    ]
    runtime = runtime_of(model)
    for pool in (*runtime.gatherer.pools, runtime.reducer.pool):
        storages += pool.storages
    return sum({s._cdata: s.nbytes() for s in storages}.values())


@pytest.mark.parametrize(("stage", "budget"), [(1, "1GiB"), (2, None)])
@on_ranks(2)
def test_each_kind_frees_its_memory(world, stage, budget):
    model = Stack(depth=2, width=64, hidden=256)
    shard = sum(parameter.nbytes for parameter in model.parameters()) // 2
    world.compile(model, hostile=False, stage=stage, memory_budget=budget)
    optimizer = torch.optim.AdamW(model.parameters())
    with capture(False):
        for _ in range(2):
            optimizer.step()
            optimizer.zero_grad()
            model(data(0, shape=(1, 64))).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        with model.no_sync():
            model(data(0, shape=(1, 64))).sum().backward()
    # At stage 1 the gradients wait, and are whole. Only a budget keeps a reduction's idle buffer.
    sizes = 2 * shard, shard, 2 * shard, shard * (3 - stage), shard // 2 if budget else 0
    with tempfile.TemporaryDirectory() as folder:
        for kind, size in zip(OffloadStateTypeEnum, sizes, strict=True):
            before = resident_bytes(model)
            zerograph.offload_states(model, [kind], OffloadDeviceEnum.nvme, folder)
            assert before - resident_bytes(model) == pytest.approx(size, rel=0.02), kind


@on_ranks(2)
def test_offloaded_state_is_right_for_whatever_reads_it(world):
    reference = Stack()
    config = {
        "zero_optimization": {"stage": 2},
        "optimizer": {"type": "AdamW"},
        "gradient_clipping": 0,
        "zerograph": {"backend": "eager"},
    }
    model = copy.deepcopy(reference)
    engine, *_ = deepspeed.initialize(model=model, config=config, process_group=world.group)
    with tempfile.TemporaryDirectory() as folder, capture(False):
        engine.backward(square(engine, 0))
        square(reference, 0).backward()
        engine.offload_states(device="nvme", nvme_path=folder)
        torch.testing.assert_close(zerograph.full_state_dict(engine), reference.state_dict())
        norms = [torch.nn.utils.clip_grad_norm_(m.parameters(), 0.1) for m in (model, reference)]
        torch.testing.assert_close(norms[0].full_tensor(), norms[1])
        engine.reload_states()
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            torch.testing.assert_close(ours.grad.full_tensor(), theirs.grad)
        if world.rank == 0:
            engine.offload_states(device="nvme", nvme_path=folder)
            with torch.no_grad():
                torch.testing.assert_close(engine(data(0)), reference(data(0)))


@pytest.mark.parametrize(
    ("arguments", "match"),
    [
        ({"include": ["optimizer"]}, "'include' is 'optimizer'. Set it to any of optim_states"),
        ({"device": "disk"}, "'device' is 'disk'"),
        ({"device": "nvme"}, "'nvme_path' is None"),
        ({"device": "nvme", "nvme_path": "/dev/null/x"}, "Cannot make /dev/null/x"),
    ],
)
@on_ranks(1)
def test_bad_arguments(world, arguments, match):
    with pytest.raises(zerograph.ZerographError, match=match):
        zerograph.offload_states(world.compile(Stack()), **arguments)
