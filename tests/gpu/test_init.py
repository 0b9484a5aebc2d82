"""A model between `Init` and `compile`, with its shards on the device or offloaded."""

from unittest import mock

import pytest
import torch

from tests.init import test_provisional, test_shared_memory
from tests.init.test_provisional import assert_same_weights, built
from tests.models import Stack
from tests.ranks import on_ranks, slow
from tests.world import capture, data, plain_loop


@pytest.mark.parametrize("settings", [{}, {"offload_optimizer": "cpu"}], ids=str)
@on_ranks(2)
def test_it_is_edited_moved_and_run_and_compile_takes_over(world, settings):
    model, reference = built(world, Stack, **settings)
    for each in (model, reference):
        each.blocks[0].up.weight.data[-2:].zero_()
        each.to("cpu", torch.float64).to(world.device).blocks[1].up.bias.data.mul_(2)
        each.extra = torch.nn.Linear(6, 6)
        for parameter in each.extra.parameters():
            torch.nn.init.ones_(parameter)
        each.cuda().float()
    torch.testing.assert_close(model(data(0)), reference(data(0)))
    world.compile(model.cpu(), stage=2)
    with capture(False):
        plain_loop(steps=1)(model, world.own)
    plain_loop(steps=1)(reference, world.mean)
    assert_same_weights(model, reference)


@pytest.mark.parametrize("name", [slow("llama")])
@on_ranks(2)
def test_a_hugging_face_model(world, tmp_path, name):
    test = test_provisional.test_a_hugging_face_model_resizes_generates_saves_and_takes_adapters
    # PEFT would import bitsandbytes, whose kernels need a real card.
    absent = dict.fromkeys(("is_bnb_available", "is_bnb_4bit_available"), lambda: False)
    with mock.patch.multiple("peft.tuners.lora.model", **absent):
        test.body(world, tmp_path, name)


@pytest.mark.parametrize("moment", ["before compile", slow("inside Init"), slow("after Init")])
@on_ranks(2)
def test_tensors_that_share_memory(world, moment):
    test_shared_memory.test_what_sharding_would_untie_is_refused.body(world, moment)
    test_shared_memory.test_whole_ties_hold_and_disjoint_views_train.body(world, moment)
