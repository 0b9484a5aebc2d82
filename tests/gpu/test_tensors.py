"""Reads, edits and uses outside a forward, with the shards on the device or offloaded."""

from functools import partial

import pytest
import torch

from tests.ranks import on_ranks
from tests.tensors import test_autograd, test_ops
from tests.world import plain_loop


@pytest.mark.parametrize("settings", [{"stage": 2}, {"stage": 3, "offload_param": "cpu"}], ids=str)
@on_ranks(2)
def test_reads_and_edits(world, settings):
    model, plain = test_ops.pair(world, **settings)
    for way_in in (test_ops.WAYS_IN[0], test_ops.WAYS_IN[-1]):
        for op in (*test_ops.READS, *test_ops.EDITS, *test_ops.MATRIX_EDITS[:8]):
            with torch.no_grad():
                found = test_ops.both(model, plain, "blocks.1.up.weight", way_in, op)
            if op in test_ops.READS:
                torch.testing.assert_close(*found, **test_ops.CLOSE)
    test_ops.assert_alike(model, plain)


@pytest.mark.parametrize("stage", [0, 3])
@on_ranks(2)
def test_uses_outside_a_forward(world, stage):
    for use in ("a method", "chunks", "one and a penalty"):
        train = plain_loop(test_autograd.loss_with(use), steps=2)
        world.check(test_autograd.Net(), train, captured=False, stage=stage)


@on_ranks(2)
def test_uses_of_offloaded_masters_under_autograd(world):
    for use in ("a method", "a penalty", "an in-place sum"):
        model, plain = test_ops.pair(world, test_autograd.Net, offload_param="cpu")
        world.own(partial(test_autograd.loss_with(use), model, 1)).backward()
        world.mean(partial(test_autograd.loss_with(use), plain, 1)).backward()
        test_ops.assert_alike(model, plain)
