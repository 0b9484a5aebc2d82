import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import zerograph
from tests.models import Block, Stack
from zerograph.init.preflight import check_leaves
from zerograph.sharding.layout import build_layout


def layout_of(model, world_size=2, threshold=0):
    return build_layout(model, zerograph.Config(persistence_threshold=threshold), world_size)


def names(layout, units=None):
    return [layout.units[unit].name for unit in units or range(len(layout.units))]


@given(st.lists(st.lists(st.integers(0, 9), max_size=3), min_size=1, max_size=5), st.integers(1, 7))
def test_shards_are_dtensors_and_buffers_do_not_overlap(shapes, world_size):
    block = nn.ParameterList(torch.rand(shape) for shape in shapes)
    layout = layout_of(nn.Sequential(block), world_size, threshold=10**9)
    end = 0
    for spec, whole in zip(layout.specs, block, strict=True):
        assert spec.offset >= end and spec.offset % 256 == 0
        end = spec.offset + 4 * max(spec.numel, spec.chunk * world_size)
        if whole.dim() and len(whole):
            shards = [spec.shard_of(whole, rank) for rank in range(world_size)]
            assert [len(s) for s in shards if len(s)] == [len(c) for c in whole.chunk(world_size)]
    assert end <= layout.units[0].nbytes


def test_a_tied_table_is_a_unit_that_backward_needs_once():
    model = nn.ModuleDict({"embed": nn.Embedding(9, 6), "body": Stack(), "head": nn.Linear(6, 9)})
    model.head.weight = model.embed.weight
    layout = layout_of(model, threshold=10)
    blocks = [f"body.blocks.{i}" for i in range(4)]
    assert names(layout) == ["embed = head", blocks[0], "small float32", *blocks[1:]]
    assert names(layout, layout.forward_order) == ["embed = head", *blocks, "embed = head"]
    assert names(layout, layout.backward_order) == ["embed = head", *reversed(blocks)]


def test_large_stages_are_cut_into_their_blocks():
    model = nn.Sequential(Block(), Stack(depth=2), Stack(depth=3))
    assert names(layout_of(model)) == ["0", "1", "2.blocks.0", "2.blocks.1", "2.blocks.2"]


@pytest.mark.parametrize("leaf", [Stack, "Stack", "tests.models.Stack", "body.1", "1"])
def test_a_leaf_is_one_unit(leaf):
    model = nn.ModuleDict({"body": nn.Sequential(Block(), Stack(depth=3)), "head": Block()})
    assert len(layout_of(model).units) == 5
    config = zerograph.Config(persistence_threshold=0, leaf_modules=[leaf])
    assert names(build_layout(model, config, 2)) == ["body.0", "body.1", "head"]


def test_the_model_itself_can_be_a_leaf_and_an_unknown_leaf_is_a_warning():
    config = zerograph.Config(persistence_threshold=0, leaf_modules=[Stack, "lock"])
    assert names(build_layout(Stack(), config, 2)) == ["(root)"]
    with pytest.warns(UserWarning, match="'lock' of 'leaf_modules'"):
        check_leaves(Stack(), config)
