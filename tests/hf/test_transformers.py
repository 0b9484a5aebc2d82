"""Hugging Face models train as they do in one process."""

import copy

import pytest
import torch
import transformers as hf

import zerograph
from tests.ranks import on_ranks, slow
from tests.world import PARTLY, capture, data, plain_loop

VOCABULARY = 53
SIZES = {
    "hidden_size": 16,
    "intermediate_size": 22,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
DECODER = {**SIZES, "vocab_size": VOCABULARY, "num_key_value_heads": 1, "use_cache": False}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def build(name):
    if name == "llama":
        return hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER))
    if name == "gpt2":
        dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
        sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 32}
        return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=VOCABULARY, **sizes, **dropout))
    if name.startswith("mixtral"):
        loop = {"experts_implementation": "eager"} if name.endswith("loop") else {}
        sizes = {**DECODER, "intermediate_size": 24}
        return hf.MixtralForCausalLM(hf.MixtralConfig(**sizes, num_local_experts=8, **loop))
    if name == "bert":
        return hf.BertForMaskedLM(hf.BertConfig(vocab_size=VOCABULARY, **SIZES, **NO_DROPOUT))
    if name == "t5":
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 22, "num_layers": 2, "num_heads": 2}
        config = hf.T5Config(
            vocab_size=VOCABULARY, dropout_rate=0.0, decoder_start_token_id=0, **sizes
        )
        return hf.T5ForConditionalGeneration(config)
    return hf.ViTForImageClassification(
        hf.ViTConfig(image_size=8, patch_size=4, **SIZES, **NO_DROPOUT)
    )


def tokens(*key, length=5):
    return (data(*key, shape=(2, length)).abs() * 1000).long() % VOCABULARY


def loss_of(model, *key):
    if isinstance(model, hf.ViTForImageClassification):
        return model(data(*key, shape=(2, 3, 8, 8)), labels=torch.tensor([0, 1])).loss
    return model(input_ids=tokens(*key), labels=tokens(*key)).loss


@pytest.mark.parametrize(
    "name",
    ["llama", *map(slow, ["mixtral", "mixtral loop", "t5"]), "gpt2", *map(slow, ["bert", "vit"])],
)
@on_ranks(1, 2, 3, seed=8)
def test_models(world, name):
    # Each world size takes another mix of packed and released parameters.
    threshold = {1: 10**5, 2: 0, 3: 60}[world.size]
    world.check(build(name), plain_loop(loss_of), persistence_threshold=threshold, window=3)


@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral loop", "bert", "t5", "vit"])
@on_ranks(2)
def test_models_without_capture(world, name):
    world.check(build(name), plain_loop(loss_of), captured=False)


@pytest.mark.parametrize("captured", [True, False], ids=["graph", "eager"])
@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(2)
def test_gradient_checkpointing(world, reentrant, captured):
    model = build("llama")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    # So short a stack is one graph, which breaks at Hugging Face's checkpoints.
    world.check(model, plain_loop(loss_of), captured and PARTLY, persistence_threshold=20)


def matmuls(model, rank):
    """How many run in a forward and its backward."""
    loss_of(model, rank).backward()
    with torch.profiler.profile() as profile:
        loss_of(model, rank).backward()
    return sum(event.name == "aten::mm" for event in profile.events())


@pytest.mark.parametrize(
    ("reentrant", "how"),
    [
        (False, "blocks"),
        (True, "blocks"),
        (False, "model"),
        slow(True, "model"),
        (False, "eager"),
        (True, "eager"),
    ],
)
@on_ranks(2)
def test_gradient_checkpointing_recomputes_each_block_once(world, reentrant, how):
    reference = build("llama")
    model = world.compile(copy.deepcopy(reference), capture="auto" if how == "eager" else how)
    without = matmuls(reference, world.rank)
    # After `compile`, as the Trainer does.
    for each in (reference, model):
        each.gradient_checkpointing_enable({"use_reentrant": reentrant})
    expected = matmuls(reference, world.rank)
    with capture(how != "eager"):
        found = matmuls(model, world.rank)
    # A block's last product may be left out: no derivative needs its result.
    assert without < expected - 2 <= found <= expected + 2


@pytest.mark.exhaustive
@on_ranks(2)
def test_padded_batches_whose_lengths_differ(world):
    def loss(model, step, rank):
        batch = tokens(step, rank, length=4 + 2 * rank * step + (step > 2))
        mask = torch.ones_like(batch)
        mask[0, -1] = rank
        return model(batch, attention_mask=mask, labels=batch).loss

    world.check(build("llama"), plain_loop(loss, steps=5))


@on_ranks(2)
def test_generate_and_the_models_other_methods(world):
    reference = build("llama").eval()
    model = world.compile(copy.deepcopy(reference))
    assert (model.dtype, model.num_parameters()) == (torch.float32, reference.num_parameters())
    assert model.to("cpu") is model
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "use_cache": True}
    prompt = tokens(world.rank)
    expected = reference.generate(prompt, **options)
    assert torch.equal(model.generate(prompt, **options), expected)
    assert zerograph.explain(model).graphs
    with capture(False):
        states = model(prompt, output_hidden_states=True).hidden_states
    torch.testing.assert_close(states, reference(prompt, output_hidden_states=True).hidden_states)
