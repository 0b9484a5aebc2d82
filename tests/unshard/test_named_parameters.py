"""Whole weights for a rollout engine."""

import copy
import types

import peft
import pytest
import torch

import zerograph
from tests.hf.test_transformers import build
from tests.quantized import formats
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


@on_ranks(2)
def test_a_quantized_layer_merges_the_bias_of_its_adapter_and_no_inactive_one(world):
    def adapter(target, **options):
        return peft.LoraConfig(r=2, target_modules=[target], init_lora_weights=False, **options)

    torch.manual_seed(0)
    bases = torch.nn.Sequential(*(block.base for block in formats.build("bnb")))
    model = peft.get_peft_model(bases, adapter("0", lora_bias=True))
    model.add_adapter("inactive", adapter("1"))
    x = torch.randn(3, 128)
    expected = [bases[number](x) for number in (0, 1)]
    merged = dict(zerograph.named_full_parameters(world.compile(model)))
    found = [x @ merged[f"{number}.weight"].T + merged[f"{number}.bias"] for number in (0, 1)]
    torch.testing.assert_close(found, expected)
