"""PEFT's methods that learn a prompt train as in one process."""

import copy

import peft
import pytest
import torch

import zerograph
from tests.hf.test_transformers import build, loss_of
from tests.ranks import on_ranks, slow
from tests.world import plain_loop

METHODS = {
    "prefix": peft.PrefixTuningConfig,
    "prompt": peft.PromptTuningConfig,
    "encoder": peft.PromptEncoderConfig,
}


@pytest.mark.parametrize("method", ["prefix", slow("prompt"), slow("encoder")])
@on_ranks(2)
def test_a_learnt_prompt(world, method):
    config = METHODS[method](task_type="CAUSAL_LM", num_virtual_tokens=3)
    reference = peft.get_peft_model(build("llama"), config)
    before = copy.deepcopy(reference.prompt_encoder.state_dict())
    model = world.compile(copy.deepcopy(reference))
    train = plain_loop(loss_of, steps=2, lr=10)
    assert train(reference, world.mean) == train(model, world.own)
    torch.testing.assert_close(zerograph.full_state_dict(model), reference.state_dict())
    trained = reference.prompt_encoder.state_dict()
    assert max((trained[name] - value).abs().max() for name, value in before.items()) > 1e-3
    assert zerograph.explain(model).graphs
