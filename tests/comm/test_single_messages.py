"""A tiny unit's shards travel as one message each way, with the same results."""

from unittest import mock

import pytest
import torch

import zerograph
from tests.models import Stack
from tests.ranks import on_ranks
from tests.world import Late, data, loss_of, micro_loop, plain_loop, runtime_of
from zerograph.sharding.layout import build_layout

pytestmark = pytest.mark.shares_graphs


def even_stack():
    return Stack(hidden=12)


@pytest.mark.parametrize(
    ("block", "settings"),
    [
        ("plain", {"stage": 3}),
        ("coalesce", {"stage": 3}),
        ("no_sync", {"stage": 1}),
        ("plain", {"stage": 2, "communication_data_type": "fp32"}),
    ],
    ids=str,
)
@pytest.mark.parametrize("captured", [True, False], ids=["graph", "eager"])
@on_ranks(2, 3, seed=5)
def test_results_equal_one_process(world, block, settings, captured):
    model = even_stack()
    model.blocks[1].up.bias.requires_grad_(False)
    world.check(model, micro_loop(block, steps=2), captured, single_messages=True, **settings)
    assert all(unit.single_message for unit in runtime_of(model).layout.units)


@pytest.mark.parametrize("settings", [{"precision": "bf16"}, {"hpz_partition_size": 2}], ids=str)
@on_ranks(4)
def test_results_equal_those_of_a_message_for_each_parameter(world, settings):
    results = []
    for single in (True, False):
        torch.manual_seed(0)
        model = world.compile(Stack(width=8, hidden=12), single_messages=single, **settings)
        plain_loop(lambda m, *key: m(data(*key, shape=(3, 8))).square().mean())(model, world.own)
        results.append(zerograph.full_state_dict(model))
    torch.testing.assert_close(*results, atol=0, rtol=0)


@on_ranks(2)
def test_each_collective_is_one_message_and_explain_has_its_bytes(world):
    model = world.compile(even_stack(), single_messages=True)
    loss_of(model, 0).backward()
    before = zerograph.explain(model).traffic
    with mock.patch.object(Late, "_exchange", autospec=True, side_effect=Late._exchange) as sends:
        loss_of(model, 1).backward()
    step = zerograph.explain(model).to_dict()["traffic"]
    assert sends.call_count == step["all_gathers_per_step"] + step["reductions_per_step"]
    assert step["sent_bytes"] - before["sent_bytes"] == step["sent_bytes_per_step"]


@pytest.mark.parametrize(
    ("sizes", "settings", "expected"),
    [
        ({"hidden": 12}, {}, True),
        ({"hidden": 7}, {}, False),
        ({"hidden": 2048}, {}, False),
        ({"hidden": 12}, {"memory_budget": "1MiB"}, False),
    ],
)
def test_it_adds_no_padding_and_no_large_buffer(sizes, settings, expected):
    config = zerograph.Config(persistence_threshold=0, **settings)
    assert build_layout(Stack(**sizes), config, 2).units[0].single_message == expected
