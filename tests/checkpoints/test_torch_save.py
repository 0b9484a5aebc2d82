"""State dicts that scripts write with `torch.save`, on one rank or on each."""

import contextlib
import copy
import io
import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.tensor import DTensor

import zerograph
from tests.models import Stack
from tests.ranks import on_ranks
from tests.world import capture, loss_of, plain_loop, runtime_of
from zerograph.coordination import rank_files

pytestmark = pytest.mark.shares_graphs


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(("stage", "precision"), [(0, None), (1, None), (2, "bf16")])
@on_ranks(2)
def test_one_rank_saves_the_whole_model_at_stages_0_to_2(world, stage, precision):
    model, plain = world.compile(Stack(), stage=stage, precision=precision), Stack()
    plain_loop(steps=1)(model, world.own)
    expected = zerograph.full_state_dict(model)
    if world.rank == 0:
        for state in (
            model.state_dict(),
            {k: v.cpu().clone() for k, v in model.state_dict().items()},
        ):
            plain.load_state_dict(through_a_file(state))
            rtol = 2**-8 if precision else 0
            torch.testing.assert_close(plain.state_dict(), expected, rtol=rtol, atol=0)
    dist.barrier(world.group)


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks(2)
def test_each_ranks_own_file_keeps_its_exact_values(world, stage):
    model = world.compile(Stack(), stage=stage, precision="bf16")
    expected, state = zerograph.full_state_dict(model), through_a_file(model.state_dict())
    plain_loop(steps=1)(model, world.own)
    model.load_state_dict(state)
    torch.testing.assert_close(zerograph.full_state_dict(model), expected, rtol=0, atol=0)


def stepped(world, kind=torch.optim.AdamW, wrapped=False, **settings):
    model = world.compile(Stack(), **settings)
    optimizer = kind(model.parameters())
    optimizer = zerograph.Optimizer(model, optimizer) if wrapped else optimizer
    with capture(False):
        loss_of(model, world.rank).backward()
    optimizer.step()
    return model, optimizer


@contextlib.contextmanager
def waiting_briefly(model, seconds=0.2):
    """Shorten the timeout of saves alone. A model takes it at its first save."""
    with mock.patch.object(runtime_of(model).communicator, "timeout", seconds):
        yield


ALONE = r"Rank 0 is saving only its own shards, and rank 1 .*full_state_dict.*zerograph\.save"


@on_ranks(2)
def test_one_rank_that_saves_shards_raises_and_all_train_on(world, tmp_path):
    for stage, wrapped in ((3, False), (1, False), (1, True)):
        model, optimizer = stepped(world, wrapped=wrapped, stage=stage)
        zerograph.save(tmp_path / f"{stage}{wrapped}", model, optimizer)
        zerograph.load(tmp_path / f"{stage}{wrapped}", model, optimizer)
        states = [optimizer.state_dict(), [p.grad for p in model.parameters()]]
        if stage == 3:
            states += [model.state_dict(), copy.deepcopy(model.state_dict())]
        with waiting_briefly(model):
            for state in states if world.rank == 0 else []:
                with pytest.raises(zerograph.CheckpointError, match=ALONE):
                    through_a_file(state) if wrapped else pickle.dumps(state)
        dist.barrier(world.group)
        optimizer.step()


@on_ranks(2)
def test_a_save_alone_ends_soon_beside_a_barrier_and_waits_for_a_busy_rank(world):
    # Heartbeats come five times in a timeout.
    model, optimizer = stepped(world, timeout=2)
    expected = optimizer.state_dict()["state"][0]["exp_avg"].to_local()
    with waiting_briefly(model, 600), mock.patch.object(rank_files, "PATIENCE", 2):
        if world.rank == 0:
            with pytest.raises(zerograph.CheckpointError, match=ALONE):
                through_a_file(optimizer.state_dict())
        dist.barrier(world.group)
        time.sleep(3 * world.rank)
        found = through_a_file(optimizer.state_dict())["state"][0]["exp_avg"]
    assert torch.equal(found.to_local(), expected)


@on_ranks(3)
def test_ranks_save_their_own_files_on_other_threads_while_they_train(world):
    model, _ = stepped(world)
    expected, state = zerograph.full_state_dict(model), copy.deepcopy(model.state_dict())
    with ThreadPoolExecutor(1) as pool, capture(False):
        pool.submit(time.sleep, world.rank / 10)
        saved = pool.submit(through_a_file, state)
        plain_loop(steps=1)(model, world.own)
    model.load_state_dict(saved.result())
    torch.testing.assert_close(zerograph.full_state_dict(model), expected, rtol=0, atol=0)


@pytest.mark.parametrize("wrapped", [False, True])
@on_ranks(2)
def test_shards_raise_on_another_rank(world, tmp_path, wrapped):
    model, optimizer = stepped(world, wrapped=wrapped)
    for name, source in (("model", model), ("optimizer", optimizer)):
        torch.save(source.state_dict(), io.BytesIO() if world.rank else tmp_path / name)
    dist.barrier(world.group)
    if world.rank == 1:
        with pytest.raises(zerograph.CheckpointError, match=r"'blocks\.0\.up\.weight' is shard 0"):
            model.load_state_dict(torch.load(tmp_path / "model"))
    with pytest.raises(zerograph.UnsupportedError, match=r"zerograph\.export"):
        save_file(model.state_dict(), tmp_path / "model.safetensors")
    before = zerograph.full_state_dict(model)
    with pytest.raises(zerograph.ZerographError, match=r"'blocks\.0\.up\.weight' is shard 0"):
        optimizer.load_state_dict(torch.load(tmp_path / "optimizer"))
        optimizer.step()
    torch.testing.assert_close(zerograph.full_state_dict(model), before)


@on_ranks(2)
def test_torchs_asynchronous_staging_copies_the_shards(world):
    model = world.compile(Stack())
    stager = DefaultStager(StagingOptions(False, False, False, False))
    expected, staged = zerograph.full_state_dict(model), stager.stage(model.state_dict())
    plain_loop(steps=1)(model, world.own)
    torch.testing.assert_close(
        {key: value.full_tensor() for key, value in staged.items()}, expected
    )


class Quantized(torch.Tensor):
    """Stores its values in a tensor of its own, as the state of an 8-bit optimizer does."""

    @staticmethod
    def __new__(cls, values):
        return torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=values.dtype)

    def __init__(self, values):
        self.values_inside = values

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return cls(func(args[0].values_inside, *args[1:], **(kwargs or {})))


class Dequantizable(Quantized):
    def dequantize(self):
        return self.values_inside


@on_ranks(2)
def test_save_restores_or_refuses_state_of_another_class(world, tmp_path):
    model = world.compile(Stack())
    optimizer = torch.optim.AdamW(model.parameters())
    loss_of(model, world.rank).backward()
    optimizer.step()
    expected = copy.deepcopy(list(optimizer.state.values()))
    state = next(iter(optimizer.state.values()))
    mean = state["exp_avg"]

    def store_as(kind):
        layout = {"shape": mean.shape, "stride": mean.stride()}
        local = kind(mean.to_local())
        state["exp_avg"] = DTensor.from_local(local, mean.device_mesh, mean.placements, **layout)

    store_as(Quantized)
    with pytest.raises(zerograph.CheckpointError, match=r"exp_avg' is a Quantized"):
        zerograph.save(tmp_path, model, optimizer)
    store_as(Dequantizable)
    # A script may also have put a whole tensor there.
    state["exp_avg_sq"] = state["exp_avg_sq"].full_tensor()
    zerograph.save(tmp_path, model, optimizer)
    resumed = torch.optim.AdamW(model.parameters())
    zerograph.load(tmp_path, model, resumed)
    torch.testing.assert_close(list(resumed.state.values()), expected, rtol=0, atol=0)
