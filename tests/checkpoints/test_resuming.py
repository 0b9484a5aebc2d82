"""A job that is saved and loaded goes on as if it had not stopped."""

import copy
import functools
import os
from argparse import Namespace
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import zerograph
from benchmarks import window
from tests.checkpoints.jobs import Everything, Job
from tests.models import Awkward, Block, FewRows, Stack
from tests.offload.test_offload import square
from tests.optim.test_zenflow import Reference, sharded_optimizer
from tests.ranks import on_ranks, slow
from tests.world import World, capture, data
from zerograph import deepspeed
from zerograph.deepspeed import utils

SAMPLES = Path(__file__).parent / "samples"
ZENFLOW = {"offload_optimizer": "cpu", "zenflow": True, "update_interval": 2, "overlap_step": True}
EXTRA = {
    "numbers": (1, 2.5, float("inf"), None, True),
    3: {frozenset("a"): [b"\0", Path("x"), torch.float16, torch.Size([2]), Counter(a=2)]},
}


@pytest.mark.parametrize(
    "settings",
    [
        {"stage": 0, "wrap": False},
        {"stage": 2, "make": Stack, "precision": "fp16", "loss_scale_window": 2},
        {"background": True},
        {"offload_optimizer": "nvme", "offload_param": "nvme", "background": True},
        ZENFLOW,
    ],
    ids=str,
)
@on_ranks(1, 2, 3)
def test_resuming_is_bit_exact(world, tmp_path, settings):
    settings = {"nvme_path": tmp_path / "nvme", **settings}
    background = settings.pop("background", False)
    job, arrays = Job(world, **settings).train(3), [np.arange(3), np.float32(2), torch.ones(2)]
    extra = [Namespace(rank=world.rank, device=torch.device("cpu")), EXTRA, arrays]
    running = zerograph.save(tmp_path / "job", *job.parts, extra, background=background)
    expected = job.train(3).everything()
    if background:
        running.wait()
    for resumed in (Job(world, seed=1, **settings), job):
        loaded = zerograph.load(tmp_path / "job", *resumed.parts)
        assert loaded[:2] == extra[:2] and repr(loaded[2]) == repr(arrays)
        assert resumed.train(3).everything() == expected


@pytest.mark.parametrize(
    ("make", "before", "after"),
    [
        (Everything, (3, {}), (2, {"stage": 1, "offload_optimizer": "nvme"})),
        slow(Everything, (1, {"stage": 0}), (4, {"shard_size": 2})),
        (Everything, (4, {"shard_size": 2, "offload_param": "nvme"}), (1, {"stage": 0})),
        (Everything, (2, ZENFLOW), (3, {**ZENFLOW, "stage": 2})),
        ("experts", (4, {}), (2, {"stage": 0})),
        slow("experts", (1, {}), (2, {})),
    ],
    ids=str,
)
@on_ranks(4)
def test_another_world_size_stage_or_offload(world, tmp_path, make, before, after):
    if make == "experts":
        make = functools.partial(zerograph.MoE, 6, Block(), 4, ep_size=2, k=2)
    groups = [dist.new_group(range(size)) for size, _ in (before, after)]
    common = {"make": make, "exact": False, "nvme_path": tmp_path / "nvme"}
    if world.rank < before[0]:
        job = Job(World(groups[0]), **common, **before[1]).train(3)
        zerograph.save(tmp_path / "job", *job.parts, extra=world.rank)
        weights = job.train(3).weights()
        world.rank or torch.save(weights, tmp_path / "expected")
    dist.barrier(world.group)
    if world.rank < after[0]:
        job = Job(World(groups[1]), seed=1, **common, **after[1])
        assert zerograph.load(tmp_path / "job", *job.parts) == world.rank % before[0]
        torch.testing.assert_close(job.train(3).weights(), torch.load(tmp_path / "expected"))


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        slow(Awkward, {"stage": 0}),
        (FewRows, {}),
        (Awkward, {"stage": 2, "offload_optimizer": "nvme"}),
    ],
    ids=str,
)
@on_ranks(2, 3)
def test_a_job_without_zenflow_finishes_what_that_had_postponed(world, tmp_path, make, settings):
    def train(model, optimizer, over_ranks, steps):
        for step in steps:
            with capture(False):
                over_ranks(lambda rank, step=step: square(model, step, rank)).backward()
            optimizer.step()
            model.zero_grad()

    zenflow = {**ZENFLOW, "select_strategy": "step", "select_interval": 9}
    plain = make()
    model = world.compile(copy.deepcopy(plain), **zenflow)
    optimizer, reference = sharded_optimizer(model), Reference(plain, zerograph.Config(**zenflow))
    # After three steps, one update is pending and one gradient is postponed.
    train(model, optimizer, world.own, range(3))
    train(plain, reference, world.mean, range(3))
    zerograph.save(tmp_path / "job", model, optimizer)
    reference.boundary(overlap=False)
    state_dict = optimizer.state_dict()

    model = world.compile(make(), nvme_path=tmp_path / "nvme", **settings)
    with pytest.raises(zerograph.CheckpointError, match="updates that ZenFlow has postponed"):
        (optimizer := sharded_optimizer(model)).load_state_dict(state_dict)
    zerograph.load(tmp_path / "job", model, optimizer)
    torch.testing.assert_close(zerograph.full_state_dict(model), plain.state_dict())
    masters = dict(zip(plain.parameters(), model.parameters(), strict=True))
    for matrix in (matrix for matrix in reference.matrices if matrix.round):
        # Adam's corrected moments are those that each column had by its own count.
        moments = {"exp_avg": (matrix.mean, 0.9), "exp_avg_sq": (matrix.variance, 0.999)}
        for key, (moment, beta) in moments.items():
            loaded = utils.safe_get_full_optimizer_state(masters[matrix.parameter], key)
            expected = moment / (1 - beta ** matrix.steps.double())
            torch.testing.assert_close(loaded.flatten(1) / (1 - beta**3), expected.to(loaded))
    train(model, optimizer, world.own, [3])
    assert not any("picked" in state for state in optimizer.state.values())


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
@pytest.mark.parametrize("stage", [0, 3])
@on_ranks(2)
def test_a_layer_that_was_unfrozen_resumes_in_full_precision(world, tmp_path, stage, kind):
    def start():
        model = world.compile(Block().requires_grad_(False), stage=stage, precision="bf16")
        return model, kind(model.parameters(), lr=0.01)

    def train(model, optimizer):
        with capture(False):
            square(model.requires_grad_(), 0, world.rank).backward()
        optimizer.step()
        optimizer.zero_grad()
        return zerograph.full_state_dict(model)

    job = start()
    saved = train(*job)
    zerograph.save(tmp_path, *job)
    zerograph.load(tmp_path, *(resumed := start()))
    torch.testing.assert_close(train(*resumed), train(*job), atol=0, rtol=0)

    def copy_in(model):
        with zerograph.GatheredParameters(model.parameters()), torch.no_grad():
            for name, parameter in model.named_parameters():
                parameter.copy_(saved[name])

    for load in (functools.partial(zerograph.load, tmp_path), copy_in):
        load(model := start()[0].requires_grad_())
        torch.testing.assert_close(zerograph.full_state_dict(model), saved, atol=0, rtol=0)
    (model := start()[0].requires_grad_()).load_state_dict(saved)
    torch.testing.assert_close(zerograph.full_state_dict(model), saved, atol=0, rtol=0)
    model, optimizer = start()
    zerograph.Optimizer(model.requires_grad_(), optimizer).load_state_dict(job[1].state_dict())
    assert all(t.dtype == torch.float32 for own in optimizer.state.values() for t in own.values())
    zerograph.load(tmp_path, frozen := start()[0])
    assert {parameter.dtype for parameter in frozen.parameters()} == {torch.bfloat16}


@on_ranks(2)
def test_weights_alone_reach_the_masters_and_torchs_own_reader(world, tmp_path):
    job = Job(world, make=Stack, precision="bf16", stage=2).train(1)
    zerograph.save(tmp_path, job.model, job.optimizer)
    weights, other = job.weights(), Job(world, make=Stack, seed=1, precision="bf16", stage=2)
    zerograph.load(tmp_path, other.train(1).model)
    torch.testing.assert_close(other.weights(), weights, atol=0, rtol=0)
    if world.rank == 0:
        with torch.no_grad(), capture(False):
            assert torch.equal(other.model(data(0)), job.model(data(0)))
        dcp_to_torch_save(tmp_path / "save-000001", tmp_path / "whole.pt")
        whole = torch.load(tmp_path / "whole.pt")
        assert all(torch.equal(whole[f"model.{name}"], value) for name, value in weights.items())


@on_ranks(2)
def test_the_last_saves_are_kept_and_each_can_be_loaded(world, tmp_path):
    model = world.compile(Block())
    for step in range(1, 5):
        zerograph.save(tmp_path, model, extra=step, keep=2, background=step % 2 == 0)
    assert zerograph.load(tmp_path, model) == 4
    assert sorted(os.listdir(tmp_path)) == ["save-000003", "save-000004"]
    assert zerograph.load(tmp_path / "save-000003", model) == 3


@on_ranks(2)
def test_a_model_is_saved_and_exported_between_init_and_compile(world, tmp_path):
    with torch.random.fork_rng():
        expected = Stack().state_dict()
    with zerograph.Init(zerograph.Config(backend="eager"), process_group=world.group):
        model = Stack()
    zerograph.save(tmp_path / "job", model)
    zerograph.export(model, tmp_path / "model")
    torch.testing.assert_close(load_file(tmp_path / "model" / "model.safetensors"), expected)
    other = world.compile(Stack())
    torch.nn.init.zeros_(other.blocks[0].up.weight)
    zerograph.load(tmp_path / "job", other)
    torch.testing.assert_close(zerograph.full_state_dict(other), expected)


@on_ranks(4)
def test_no_rank_holds_the_whole_model(world, tmp_path):
    model = nn.Sequential(*(window.Block(128, "no graph") for _ in range(16)))
    size = sum(parameter.nbytes for parameter in model.parameters())
    world.compile(model, hostile=False)
    for work in (zerograph.save, zerograph.load, lambda path, model: zerograph.export(model, path)):
        peak = window.peak_bytes(functools.partial(work, tmp_path, model), torch.device("cpu"))
        assert peak < 0.1 * size


@on_ranks(2)
def test_the_engines_methods(world, tmp_path):
    def start(seed):
        torch.manual_seed(seed)
        config = {
            "zero_optimization": {"stage": 3},
            "bf16": {"enabled": True},
            "optimizer": {"type": "AdamW", "params": {"lr": 0.01}},
            "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 9}},
            "gradient_accumulation_steps": 2,
            "gradient_clipping": 1,
            "zerograph": {"backend": "eager"},
        }
        return deepspeed.initialize(model=Stack(), config=config, process_group=world.group)[0]

    def train(engine):
        for _ in range(4):
            with capture(False):
                engine.backward(engine(data(engine.micro_steps, world.rank)).sum())
            engine.step()
        return zerograph.full_state_dict(engine), engine.get_lr(), engine.global_steps

    first, second = start(0), start(1)
    with pytest.warns(match="no checkpoint is loaded"):
        assert second.load_checkpoint(tmp_path) == (None, None)
    train(first)
    first.save_checkpoint(tmp_path, "best", save_latest=False)
    with pytest.raises(zerograph.CheckpointError, match=r"which of the tags \['best'\]"):
        second.load_checkpoint(tmp_path)
    first.save_checkpoint(tmp_path, client_state={"epoch": 7})
    path, client = second.load_checkpoint(tmp_path)
    assert (path, client["epoch"], client["global_steps"]) == (f"{tmp_path}/global_step2", 7, 2)
    results = train(first), train(second)
    torch.testing.assert_close(*results, atol=0, rtol=0)
    zerograph.save(tmp_path / "bare", first.module, first.optimizer)
    with pytest.raises(zerograph.CheckpointError, match="load_lr_scheduler_states=False"):
        second.load_checkpoint(tmp_path, "bare")
    second.load_checkpoint(tmp_path, "bare", load_lr_scheduler_states=False)
    second.save_16bit_model(tmp_path / "model")
    narrow = {name: value.bfloat16() for name, value in results[0][0].items()}
    torch.testing.assert_close(torch.load(tmp_path / "model" / "pytorch_model.bin"), narrow)


def sample_job(world, seed=0):
    return Job(world, seed=seed, exact=False, **ZENFLOW)


@pytest.mark.parametrize("version", sorted(os.listdir(SAMPLES)))
@on_ranks(1, 2, 3, seed=5)
def test_the_stored_sample_of_each_version_opens(world, version):
    """Each was saved on two ranks after three steps, with the weights of two steps later."""
    job = sample_job(world, seed=1)
    extra = zerograph.load(SAMPLES / version, *job.parts)
    assert extra["data"] == EXTRA
    torch.testing.assert_close(job.train(2).weights(), extra["two steps later"])
