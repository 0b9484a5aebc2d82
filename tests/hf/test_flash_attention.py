"""Under flash attention a block is one graph, and trains as in one process."""

import copy
from unittest import mock

import peft
import pytest
import torch
import transformers as hf
from torch._dynamo.utils import counters

from tests.hf.test_transformers import DECODER, VOCABULARY, tokens
from tests.memory.steps import Limited, at_level
from tests.ranks import on_ranks, slow
from tests.standins import by_address
from tests.standins import flash_attention as flash
from tests.world import by_layer_loop, capture, plain_loop, whole
from zerograph.hf import flash_attention
from zerograph.schedule.plan import Level

BATCHES = "whole", "padded", "packed", "one row"


def build(name="llama", **sizes):
    if name == "bart":
        sizes = {"encoder_layers": 2, "decoder_layers": 2, "d_model": 16, "dropout": 0.0}
        config = hf.BartConfig(VOCABULARY, 32, encoder_ffn_dim=8, decoder_ffn_dim=8, **sizes)
        return flash.use(hf.BartForConditionalGeneration(config))
    sizes = DECODER | {"num_hidden_layers": 3, "head_dim": 8, "pad_token_id": 0, **sizes}
    return flash.use(hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(name, **sizes)))


def batch(kind, step, rank, length=8):
    """The counts of tokens and of sequences change in each step. Labels also fall on padding."""
    ids = tokens(step, rank, length=length)
    places = torch.arange(length, device=ids.device)
    inputs = {"input_ids": ids if kind in ("whole", "padded") else ids[:1]}
    if kind == "padded":
        inputs["attention_mask"] = torch.stack([places > step + rank, places < 6]).long()
    if kind == "packed":
        inputs["position_ids"] = (places % (2 + step + rank))[None]
    return {**inputs, "labels": inputs["input_ids"]}


def loss_on(kind):
    return lambda model, step, *key: model(**batch(kind, step, key[-1])).loss


def graphs_of_blocks(model):
    """Count the distinct graphs that have run for the model's blocks."""
    frames = model._zerograph._frames._compiled
    codes = [f.__wrapped__.__code__ for (_, user, *_), f in frames.items() if "Layer" in str(user)]
    return sum(len(torch._dynamo.eval_frame._debug_get_cache_entry_list(code)) for code in codes)


def breaks_in_attention():
    return [reason for reason in counters["graph_break"] if "item" in reason or "nonzero" in reason]


@pytest.mark.parametrize("kind", BATCHES)
@on_ranks(1, 2, seed=23)
def test_a_block_is_one_graph_and_reads_its_mask_once(world, kind):
    model, finder = build(), "_rows_of_mask" if kind == "padded" else "_rows_of_positions"
    find = mock.patch.object(flash_attention, finder, side_effect=getattr(flash_attention, finder))
    counters.clear()
    flash.calls.clear()
    with find as found:
        world.check(model, plain_loop(loss_on(kind)), window=3)
    assert graphs_of_blocks(model) == 1 and not breaks_in_attention()
    assert found.call_count == (0 if kind == "whole" else 3)
    # That is for three blocks in three steps, on this rank and for all ranks in the oracle.
    assert flash.calls["forward"] == 9 * (1 + world.size)


@pytest.mark.parametrize("name", ["gemma2", slow("gpt2"), slow("bart")])
@on_ranks(1)
def test_sliding_windows_positional_masks_and_cross_attention(world, name):
    def loss(model, step, rank):
        inputs = batch("padded", step, rank)
        return model(**inputs | {"labels": inputs["labels"][:, : 5 if name == "bart" else 8]}).loss

    sizes = {
        "gemma2": {"sliding_window": 3, "attn_logit_softcapping": None, "num_hidden_layers": 4},
        "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    }
    counters.clear()
    world.check(build(name, **sizes.get(name, {})), plain_loop(loss, steps=2), window=4)
    assert not breaks_in_attention()


def step_with_dropout(model, inputs):
    """Return the gradients, and the random number that follows."""
    torch.manual_seed(1)
    model.zero_grad()
    model(**inputs).loss.backward()
    return [whole(p.grad) for p in model.parameters()], torch.rand(1)


@pytest.mark.parametrize("backend", ["eager", slow("inductor")])
@on_ranks(1)
def test_attention_is_saved_or_repeated_with_its_dropout(world, backend):
    reference, inputs = build(attention_dropout=0.3), batch("padded", 0, 0)
    expected = step_with_dropout(reference, inputs)
    for level, calls in ((Level.ATTENTION, 3), (Level.INPUT, 6)):
        model = world.compile(copy.deepcopy(reference), backend=backend, memory_limit="1GiB")
        flash.calls.clear()
        with at_level(level):
            torch.testing.assert_close(step_with_dropout(model, inputs), expected)
        assert flash.calls["forward"] == calls


@pytest.mark.exhaustive
@on_ranks(1)
def test_the_smallest_limit_holds_with_padding_and_changes_no_gradient(world):
    reference = build(attention_dropout=0.3, num_hidden_layers=4, intermediate_size=1024)
    inputs = batch("padded", 0, 0, length=256)
    inputs["attention_mask"][1, :200] = 1
    expected = step_with_dropout(reference, inputs)
    loss = lambda model, *_: model(**inputs).loss  # noqa: E731
    limited = Limited(world, reference, Limited(world, reference, 1).minimum(loss))
    limited.train(loss, steps=1)
    limited.model.load_state_dict(reference.state_dict())
    torch.testing.assert_close(step_with_dropout(limited.model, inputs), expected)


@pytest.mark.parametrize("feature", ["checkpointing", "lora by layer", "by address", "generate"])
@on_ranks(1, 2, seed=6)
def test_features(world, feature):
    model, loop = build(), plain_loop(loss_on("padded"), steps=2)
    if feature == "checkpointing":
        model.gradient_checkpointing_enable()
    if feature == "lora by layer":
        config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        model = peft.get_peft_model(model, config)
        loop = by_layer_loop(loss_on("padded"), steps=2, micro_steps=2, lr=0.2)
    if feature == "by address":
        by_address.use(model)
        model.gradient_checkpointing_enable()
    if feature == "generate":

        def loop(model, over_ranks, train=loop):
            prompts = batch("padded", 1, world.rank)
            prompts["attention_mask"][1] = 1
            del prompts["labels"]
            with capture(False):
                generated = model.generate(**prompts, max_new_tokens=2, use_cache=True)
            return generated, train(model, over_ranks)

    world.check(model, loop, window=4)
