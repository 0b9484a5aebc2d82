"""Offload over a real link: pinned buffers, copy streams, and tensors that are on the host."""

import copy
import os
from unittest import mock

import pytest
import torch

import zerograph
from tests.gpu.test_optimizer import clipped_adamw
from tests.gpu.watching import allocated
from tests.models import Stack
from tests.ranks import on_ranks
from tests.world import capture, data

pytestmark = pytest.mark.shares_graphs

ACTIVATIONS = {"offload_activations": True, "activation_threshold": 1}


@pytest.mark.parametrize(
    ("captured", "settings"),
    [
        (False, {"offload_optimizer": "cpu", "stage": 2}),
        (True, {"offload_optimizer": "cpu", **ACTIVATIONS}),
        (False, {"offload_optimizer": "nvme", "offload_update": "device", **ACTIVATIONS}),
        (False, {"offload_optimizer": "nvme", "offload_param": "nvme"}),
        (False, {"offload_optimizer": "cpu", "zenflow": True, "update_interval": 1}),
    ],
    ids=str,
)
@on_ranks(2)
def test_training_and_moving_states(world, tmp_path, captured, settings):
    settings = {"gradient_clipping": 0.5, "nvme_path": tmp_path, "tolerance": 1e-4, **settings}
    model = world.check(Stack(), clipped_adamw(world), captured, **settings)
    before = zerograph.full_state_dict(model)
    for tier in ("cpu", "nvme"):
        zerograph.offload_states(model, device=tier)
    zerograph.reload_states(model)
    torch.testing.assert_close(zerograph.full_state_dict(model), before, atol=0, rtol=0)


@on_ranks(2)
def test_offloaded_states_leave_the_device(world):
    before = allocated()
    model = world.compile(Stack(width=256, hidden=512))
    shards = allocated() - before
    zerograph.offload_states(model)
    assert allocated() - before < 0.02 * shards


@pytest.mark.parametrize(
    "settings", [{"offload_optimizer": "cpu"}, {"offload_param": "cpu"}, {"stage": 0}], ids=str
)
@on_ranks(2)
def test_offloaded_parameters_behave_as_the_devices(world, settings):
    reference, batch = Stack().to(world.device), data(0)
    model = world.compile(copy.deepcopy(reference), **settings)
    zerograph.offload_states(model)
    model.load_state_dict(model.state_dict())
    model.load_state_dict(reference.state_dict())
    with zerograph.GatheredParameters(model.parameters()):
        assert torch.equal(next(model.parameters()).cpu(), next(reference.parameters()).cpu())
    results = []
    for each in (model, reference):
        parameters = list(each.parameters())
        with capture(False):
            answers = torch.autograd.grad(each(batch).sum(), parameters)
            parameters[0].register_hook(lambda gradient: None if gradient is None else 2 * gradient)
            for _ in range(2):
                each(batch).sum().backward()
        assert all(p.grad.device == p.device == world.device for p in parameters)
        results.append([*answers, *(p.grad.detach() for p in parameters)])
    for ours, theirs in zip(*results, strict=True):
        if hasattr(ours, "to_local"):
            ours, theirs = ours.to_local(), theirs.chunk(world.size)[world.rank]
        torch.testing.assert_close(ours.cpu(), theirs.cpu(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("offload", "threads_asked", "expected"), [("cpu", "1", 4), ("cpu", "2", 1), (None, "1", 1)]
)
@on_ranks(1)
def test_offload_gets_the_ranks_share_of_the_cores(world, offload, threads_asked, expected):
    with (
        mock.patch.dict(os.environ, LOCAL_WORLD_SIZE="8", OMP_NUM_THREADS=threads_asked),
        mock.patch.object(os, "sched_getaffinity", return_value=set(range(32))),
    ):
        try:
            world.compile(Stack(), **({"offload_optimizer": offload} if offload else {}))
            assert torch.get_num_threads() == expected
        finally:
            torch.set_num_threads(1)
