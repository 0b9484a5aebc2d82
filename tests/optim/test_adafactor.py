"""Adafactor on shards against torch's and transformers' in one process."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.optim.sharded_updates import (
    TENSORS,
    assert_explained,
    assert_same_weights,
    backward,
    named,
    state_bytes,
    train_both,
    whole_state,
)
from tests.ranks import on_ranks, slow
from tests.world import runtime_of

TORCH, TRANSFORMERS = "torch.optim.Adafactor", "transformers.optimization.Adafactor"
# The Trainer's, with a first moment and weight decay.
MANUAL = {"lr": 0.02, "relative_step": False, "scale_parameter": False, "beta1": 0.8}


@pytest.mark.parametrize(
    "settings", [{"stage": 3}, slow({"stage": 1}), slow({"stage": 0})], ids=str
)
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (TORCH, {"lr": 0.1, "weight_decay": 0.1}),
        (TRANSFORMERS, {"clip_threshold": 0.5, "weight_decay": 0.3}),
        (TRANSFORMERS, {**MANUAL, "weight_decay": 0.1}),
        slow(TORCH, {"lr": 0.9, "maximize": True, "d": 1.1, "eps": (1e-3, 2.0)}),
        slow(TRANSFORMERS, {"eps": (1e-3, 1e3), "warmup_init": True}),
    ],
    ids=str,
)
@on_ranks(3, slow(1), slow(2), slow(4))
def test_statistics_are_those_of_whole_tensors(world, kind, options, settings):
    model, ours, reference, theirs = train_both(
        world, TENSORS, lambda params: named(kind)(params, **options), **settings
    )
    assert_same_weights(model, reference, 1e-5)
    torch.testing.assert_close(
        whole_state(ours, model), whole_state(theirs, reference), atol=1e-5, rtol=1e-5
    )
    if settings["stage"] and world.size == 3:
        assert {spec.dim for spec in runtime_of(model).layout.specs} == {0, 1, 2}
        assert state_bytes(ours) < 0.7 * state_bytes(theirs)
    assert_explained(world, model, ours)


@on_ranks(4)
def test_a_step_takes_two_all_reduces_inside_the_shard_group(world):
    model, ours, reference, _ = train_both(world, TENSORS, named(TORCH), shard_size=2)
    assert_same_weights(model, reference, 1e-5)
    backward(model, world.own, 0)
    traffic = runtime_of(model).communicator.traffic
    before = traffic.sent_bytes
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        ours.step()
    assert [call.kwargs["group"].size() for call in all_reduce.call_args_list] == [2, 2]
    assert traffic.sent_bytes == before
