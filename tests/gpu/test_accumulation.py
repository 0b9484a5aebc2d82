"""Accumulation by layer on the device, where comparing a buffer's values is a wait."""

import copy
from functools import partial

import torch

import zerograph
from tests.gpu.watching import host_waits
from tests.models import Stack
from tests.ranks import on_ranks
from tests.runtime.test_accumulate import Gated, group_size, ragged, squared
from tests.world import capture


@on_ranks(2)
def test_watching_buffers_and_inputs_takes_no_wait_and_sees_an_edit_through_data(world):
    def editing(model, batch):
        model.blocks[1].gate.data.fill_(1 / len(batch))
        return squared(model, batch)

    plain, batches = Stack(Gated, depth=2).to(world.device), ragged(world.rank)
    model = world.compile(copy.deepcopy(plain))
    step = partial(zerograph.accumulate, model, partial(squared, model), batches)
    with capture(False):
        step()
        assert host_waits(step) == 0 and group_size(model) == 3
        losses = zerograph.accumulate(model, partial(editing, model), batches)
    torch.testing.assert_close(losses, [editing(plain, batch) for batch in batches])
