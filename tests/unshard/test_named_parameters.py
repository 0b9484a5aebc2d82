"""Whole weights for a rollout engine."""

import copy
import types

import peft
import pytest
import torch

import zerograph
from tests.hf.test_transformers import build
from tests.ranks import on_ranks
from tests.stacks import recipes
from tests.world import runtime_of


@pytest.mark.parametrize("options", [None, {}, {"use_dora": True, "modules_to_save": ["norm"]}])
@on_ranks(2, 3, seed=4)
def test_the_recipe_gives_the_merged_model_and_changes_nothing(world, options):
    model = build("llama")
    if options is not None:
        targets = {"target_modules": ["q_proj", "up_proj"], "init_lora_weights": False}
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, **targets, **options))
    expected = model if options is None else copy.deepcopy(model).merge_and_unload()
    expected, before = copy.deepcopy(expected.state_dict()), copy.deepcopy(model.state_dict())
    world.compile(model)
    received = {}
    engine = types.SimpleNamespace(load_weights=received.update)
    exec(recipes.block("A rollout engine", "python"), {**locals(), "zerograph": zerograph})
    torch.testing.assert_close(received, expected)
    assert not runtime_of(model).gatherer.held
    apart = zerograph.named_full_parameters(model, dtype=torch.float64, merge_adapters=False)
    torch.testing.assert_close(
        dict(apart), {name: value.double() for name, value in before.items()}
    )
