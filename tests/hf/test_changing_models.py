"""What transformers, PEFT and TRL do to a model between and inside its forwards."""

import peft
import pytest
import torch
import torch.nn.functional as F

import zerograph
from tests.hf.test_transformers import VOCABULARY, build, loss_of, tokens
from tests.ranks import on_ranks, slow
from tests.world import capture, plain_loop, whole


def compare(world, make, train, **settings):
    """Run `train(model, over_ranks)` on a plain and a compiled model, and compare the weights."""
    found = []
    for is_plain in (True, False):
        torch.manual_seed(0)
        model = make() if is_plain else world.compile(make(), **settings)
        train(model, world.mean if is_plain else world.own)
        found.append({name: whole(p.detach()) for name, p in model.named_parameters()})
    torch.testing.assert_close(found[1], found[0])
    return model


@pytest.mark.parametrize(("name", "stage"), [("llama", 3), ("gpt2", 3), ("llama", 0), ("gpt2", 1)])
@on_ranks(2)
def test_resize_token_embeddings(world, tmp_path, name, stage):
    def train(model, over_ranks):
        def loss(model, *key):
            ids = tokens(*key) + 4
            return model(input_ids=ids, labels=ids).loss

        with capture(False):
            plain_loop(loss_of, steps=1)(model, over_ranks)
            torch.manual_seed(1)
            model.resize_token_embeddings(VOCABULARY + 4)
            plain_loop(loss, steps=2)(model, over_ranks)

    model = compare(world, lambda: build(name), train, stage=stage)
    zerograph.export(model, tmp_path)
    assert len(type(model).from_pretrained(tmp_path).lm_head.weight) == VOCABULARY + 4


@pytest.mark.parametrize("reentrant", [slow(False), slow(True)])
@on_ranks(2)
def test_dpo_with_lora_and_checkpointing(world, reentrant):
    def make():
        base = build("llama")
        base.activation_checkpointing_enable({"use_reentrant": reentrant})
        lora = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
        return peft.get_peft_model(base, lora).train()

    def loss(model, step, rank):
        def margin():
            ids = tokens(step, rank, length=5 + step)
            chosen, rejected = model(input_ids=ids).logits.log_softmax(-1)[:, :, 0].sum(1)
            return chosen - rejected

        policy = margin()
        with torch.no_grad(), model.disable_adapter():
            reference = margin()
        return -F.logsigmoid(policy - reference)

    model = compare(world, make, plain_loop(loss, lr=1.0))
    assert zerograph.explain(model).graphs


@pytest.mark.parametrize(("stage", "captured"), [slow(3, True), (3, False), slow(0, True)])
@on_ranks(2)
def test_lora_on_packed_experts(world, stage, captured):
    def make():
        targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
        lora = peft.LoraConfig(
            r=2, target_modules=[], target_parameters=targets, init_lora_weights=False
        )
        return peft.get_peft_model(build("mixtral"), lora)

    with capture(captured):
        compare(world, make, plain_loop(loss_of, steps=2, lr=1.0), stage=stage)
