"""A parameter with few rows is sharded on another dimension, and all features follow."""

import copy
import functools
import io
import math

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.tensor import Shard

import zerograph
from tests.checkpoints.jobs import Job
from tests.checkpoints.test_resuming import ZENFLOW
from tests.models import FewRows
from tests.offload.test_offload import check, clipped_loop
from tests.optim.test_zenflow import against_the_reference
from tests.ranks import on_ranks, slow
from tests.world import (
    World,
    capture,
    data,
    loss_of,
    micro_loop,
    on_dimension_0,
    plain_loop,
    use_transport,
)
from zerograph.comm.transports import Transport
from zerograph.deepspeed import utils
from zerograph.sharding import layout

pytestmark = pytest.mark.shares_graphs


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    ("shape", "ranks", "threshold", "dim"),
    [
        ((8, 28672, 4096), 64, 10**5, 1),
        ((8, 28672, 4096), 8, 10**5, 0),
        ((32, 2880, 5760), 128, 10**5, 2),
        ((8, 4096), 64, 10**5, 0),
        ((8, 4096), 64, 8 * 4096, 1),
        ((4, 100), 5, 0, 0),
        ((3, 100), 2, 0, 1),
        ((3, 3), 2, 0, 0),
        ((3,), 2, 0, 0),
        ((1, 0), 2, 0, 0),
    ],
)
def test_dimension_0_stays_up_to_a_quarter_over_an_even_shard(shape, ranks, threshold, dim):
    assert layout.choose_shard_dim(shape, ranks, threshold) == dim


@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.integers(1, 7), st.data())
def test_the_shards_in_rank_order_are_those_of_torch_chunk(shape, ranks, draws):
    dim = draws.draw(st.integers(0, len(shape) - 1))
    whole = torch.arange(float(math.prod(shape))).view(shape)
    spec = layout.ParamSpec.standalone("weight", whole, ranks, dim)
    flat = torch.zeros(ranks * spec.chunk)
    for source, destination in spec.matching_views(whole, flat):
        destination.copy_(source)
    for rank, expected in enumerate(whole.chunk(ranks, dim)):
        assert torch.equal(spec.shard_of(whole, rank), expected)
        assert torch.equal(flat[rank * spec.chunk :][: expected.numel()], expected.flatten())


@pytest.mark.parametrize("captured", [True, False], ids=["graph", "eager"])
@pytest.mark.parametrize("stage", [1, 2, 3])
@on_ranks(2, 3, seed=4)
def test_training_equals_one_process(world, stage, captured):
    model = world.check(FewRows(), plain_loop(), captured, stage=stage)
    dims = {name: p.placements[0].dim for name, p in model.blocks[0].named_parameters()}
    expected = {2: (1, 3, 2, 0), 3: (1, 3, 0, 1)}[world.size]
    assert dims == dict(zip(["up", "mix", "down", "gate"], expected, strict=True))


@pytest.mark.parametrize(
    "settings",
    [
        {"memory_budget": "1MiB", "persistence_threshold": 7},
        {"hpz_partition_size": 2},
        {"shard_size": 2},
    ],
    ids=str,
)
@on_ranks(4)
def test_postponed_reductions_and_smaller_groups(world, settings):
    world.check(FewRows(), micro_loop("no_sync"), captured=False, **settings)


@pytest.mark.parametrize(
    "settings",
    [{"precision": "bf16", "stage": 2}, {"quantized_weights": True, "quantized_gradients": True}],
    ids=str,
)
@on_ranks(2, 3)
def test_narrow_formats_on_a_padded_transport(world, settings):
    reference = FewRows()
    model = world.compile(copy.deepcopy(reference), hostile=False, **settings)
    use_transport(model, Transport)
    optimizer = zerograph.Optimizer(model, torch.optim.AdamW(model.parameters()))
    for step in range(2):
        reference.load_state_dict(zerograph.full_state_dict(model))
        reference.zero_grad()
        with capture(False):
            loss_of(model, step, world.rank).backward()
        world.mean(functools.partial(loss_of, reference, step)).backward()
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            assert (utils.safe_get_full_grad(ours) - theirs.grad).norm() < 0.25 * theirs.grad.norm()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("tier", ["cpu", "nvme"])
@on_ranks(2, 3, seed=2)
def test_offload(world, tier):
    check(world, FewRows(), clipped_loop(world), offload_optimizer=tier, offload_param=tier)


@pytest.mark.parametrize(
    "settings", [{"update_interval": 2, "overlap_step": True, "resume": True}, {}], ids=str
)
@on_ranks(2, 3)
def test_zenflow_picks_the_columns_of_one_process(world, settings):
    against_the_reference(world, FewRows(), **settings)


@pytest.mark.parametrize("settings", [{}, ZENFLOW], ids=["plain", "zenflow"])
@pytest.mark.parametrize(("before", "after"), [(2, 3), (4, 1), (1, 2), slow(3, 4)])
@on_ranks(4)
def test_a_checkpoint_loads_on_other_dimensions(world, tmp_path, before, after, settings):
    groups = [dist.new_group(range(size)) for size in (before, after)]
    if world.rank < before:
        job = Job(World(groups[0]), FewRows, exact=False, **settings).train(3)
        zerograph.save(tmp_path / "job", *job.parts)
        saved, later = job.weights(), job.train(3).weights()
        if world.rank == 0:
            torch.save(later, tmp_path / "expected")
            dcp_to_torch_save(tmp_path / "job" / "save-000001", tmp_path / "whole.pt")
            whole = torch.load(tmp_path / "whole.pt")
            assert all(torch.equal(whole[f"model.{name}"], saved[name]) for name in saved)
    dist.barrier(world.group)
    if world.rank < after:
        job = Job(World(groups[1]), FewRows, seed=1, exact=False, **settings)
        zerograph.load(tmp_path / "job", *job.parts)
        torch.testing.assert_close(job.train(3).weights(), torch.load(tmp_path / "expected"))


@pytest.mark.parametrize(
    "settings", [{"wrap": False}, {}, {"offload_optimizer": "cpu"}, ZENFLOW], ids=str
)
@on_ranks(2, 3, seed=3)
def test_state_dicts_that_each_rank_saved_on_dimension_0(world, settings):
    with on_dimension_0():
        old = Job(world, FewRows, exact=False, **settings).train(3)
    states = [through_a_file(part.state_dict()) for part in old.parts]
    assert states[0]["blocks.0.mix"].placements == (Shard(0),)
    new = Job(world, FewRows, seed=1, exact=False, **settings)
    for part, state in zip(new.parts, states, strict=True):
        part.load_state_dict(state)
    torch.testing.assert_close(new.weights(), old.weights(), atol=0, rtol=0)
    torch.testing.assert_close(new.train(3).weights(), old.train(3).weights())


@on_ranks(2, 3)
def test_building_editing_and_exporting(world, tmp_path):
    from safetensors.torch import load_file

    torch.manual_seed(0)
    reference = FewRows()
    torch.manual_seed(0)
    with zerograph.Init(zerograph.Config(persistence_threshold=0), world.group):
        model = FewRows()
    assert model.blocks[0].mix.placements == (Shard(3),)
    with zerograph.GatheredParameters(model.blocks[0].mix, modifier_rank=0):
        model.blocks[0].mix.data[0, 1, 2] = 7
    world.compile(model)
    with zerograph.unwrap_model_for_generation(model), torch.no_grad():
        model.blocks[1].down[0, 1] = 2
    utils.safe_set_full_fp32_param(model.blocks[2].mix, 3 * reference.blocks[2].mix)
    with torch.no_grad(), capture(False):
        reference.blocks[0].mix[0, 1, 2], reference.blocks[1].down[0, 1] = 7, 2
        reference.blocks[2].mix *= 3
        torch.testing.assert_close(model(data(0)), reference(data(0)))
    zerograph.export(model, tmp_path)
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), reference.state_dict())
    model.load_state_dict((other := FewRows().apply(same_on_all_ranks)).state_dict())
    torch.testing.assert_close(zerograph.full_state_dict(model), other.state_dict())


def same_on_all_ranks(module):
    for parameter in module.parameters(recurse=False):
        parameter.data = data(1, shape=parameter.shape)
