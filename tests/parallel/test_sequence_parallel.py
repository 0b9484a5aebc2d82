"""`sequence_parallel_size` gives an unmodified model one process's loss and gradients."""

import peft
import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import zerograph
from tests.memory.steps import Limited, at_level, levels
from tests.ranks import on_ranks, slow
from tests.standins import flash_attention
from tests.tokens.batches import Pair, llama, own_loss, right_padded
from tests.tokens.test_models import MODELS
from tests.world import data
from zerograph.config.reader import read_config
from zerograph.errors import ConfigError, RankMismatchError
from zerograph.schedule.plan import Level

SPLIT = {"sequence_parallel_size": 2}


def unpadded(*key, length, rows=1):
    ids = (data(*key, shape=(rows, length)).abs() * 1000).long() % 53
    return {"input_ids": ids, "labels": ids}


def packed(*key):
    """One row of two sequences, whose labels all lie in the second rank's half."""
    batch = unpadded(*key, length=13)
    batch["labels"] = batch["labels"].where(torch.arange(13) > 8, -100)
    return {**batch, "position_ids": torch.cat([torch.arange(8), torch.arange(5)])[None]}


def by_group(make):
    return lambda rank: make(rank // 2)


@pytest.mark.parametrize("stage", [slow(1), slow(2), 3])
@on_ranks(2, 4)
def test_lengths_that_do_not_divide_padding_and_packed_rows(world, stage):
    pair = Pair(world, llama(use_cache=False), stage=stage, **SPLIT)
    pair.check(by_group(lambda group: unpadded(group, length=11, rows=3)))
    # Queries and results take 2 heads of 8 floats for each of 3 x 5 or 6 tokens, and so do the one
    # key head and the one value head, which both ranks need. Half of that leaves the rank.
    sent = 4 * 16 * 4 * 3 * (5 + world.rank % 2) // 2
    nodes = zerograph.explain(pair.model).to_dict()["nodes"]
    of_block = [
        n
        for n in nodes
        if n["op"] == "compute" and "model.layers.1" in str(n.get("units", n.get("unit")))
    ]
    assert [node["sent_bytes"] for node in of_block] == pytest.approx([sent] * 2, rel=0.1)
    assert "split each sequence, with all-to-alls of " in zerograph.explain(pair.model).summary()
    pair.check(by_group(right_padded))
    pair.check(by_group(packed))


@on_ranks(4)
def test_two_groups_of_two(world):
    pair = Pair(world, llama(num_hidden_layers=2, use_cache=False), stage=2, **SPLIT)
    pair.check(by_group(lambda group: unpadded(group, length=9 + 4 * group)))
    with pytest.raises(
        RankMismatchError, match="ranks 2 and 3 split one batch, but their 'input_ids'"
    ):
        pair.model(**unpadded(world.rank // 3, length=9))


@pytest.mark.parametrize(
    "name",
    [
        *("flash attention", "hybrid", slow("experts")),
        *map(
            slow, ["sliding window", "two masks", "encoder", "eager attention", "loop of experts"]
        ),
    ],
)
@on_ranks(2)
def test_architectures(world, name):
    pair = Pair(world, MODELS[name][0](), **SPLIT)
    pair.check(right_padded(length=13))
    if name == "flash attention":
        flash_attention.calls.clear()
        pair.check(packed(0), lambda model, batch: model(**batch, use_cache=False).loss)
        assert flash_attention.calls["forward"]


@on_ranks(2)
def test_outputs_have_their_whole_shape_and_their_first_use_gathers_them(world):
    def outside(model, batch):
        output = model(batch["input_ids"], output_hidden_states=True)
        assert output.logits.shape == (2, 9, 53)
        last = output.hidden_states[1][:, -1].square().mean()
        return output.logits.float().log_softmax(-1)[:, :-1, 3].mean() + last

    pair, batch = Pair(world, llama(), **SPLIT), unpadded(0, length=9, rows=2)
    pair.check(batch, outside)
    logits = pair.model(**batch).logits
    with pytest.raises(RankMismatchError, match="use the same outputs"):
        logits.argmax() if world.rank else own_loss(pair.model, batch)
    with torch.no_grad():
        caches = [(m, m(batch["input_ids"]).past_key_values) for m in (pair.model, pair.plain)]
        last = batch["input_ids"][:, :1]
        torch.testing.assert_close(*(m(last, past_key_values=cache).logits for m, cache in caches))
    assert not zerograph.explain(pair.model).read_eagerly
    options = {"max_new_tokens": 2, "min_new_tokens": 2, "do_sample": False}
    prompt = unpadded(world.rank, length=6)["input_ids"]
    assert torch.equal(
        pair.model.generate(prompt, **options), pair.plain.generate(prompt, **options)
    )


@pytest.mark.parametrize("reentrant", [False, slow(True)])
@on_ranks(2)
def test_lora_under_gradient_checkpointing(world, reentrant):
    plain = llama(use_cache=False)
    plain.gradient_checkpointing_enable({"use_reentrant": reentrant})
    settings = {"r": 2, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}
    Pair(world, peft.get_peft_model(plain, peft.LoraConfig(**settings)), **SPLIT).check(
        right_padded()
    )


@on_ranks(2)
def test_a_rank_saves_half_of_the_activations_with_a_chunked_loss(world):
    source = llama(vocab_size=4096, intermediate_size=64, num_key_value_heads=2, use_cache=False)
    batch, saved = unpadded(0, length=1024), []
    for settings in ({}, SPLIT):
        limited, outputs = Limited(world, source, None, **settings), []
        limited.step(lambda model: own_loss(model, batch))
        before = limited.measure(list)
        outputs.append(limited.model(**batch))
        saved.append(limited.measure(list) - before)
        outputs.pop().loss.backward()
        del limited
    assert 0.4 * saved[0] < saved[1] <= 0.55 * saved[0], saved
    Pair(world, source, **SPLIT).check(batch)


@on_ranks(2)
def test_the_ranks_agree_on_a_level_that_repeats_the_all_to_alls(world):
    pair = Pair(world, llama(intermediate_size=256, use_cache=False), memory_limit="1TiB", **SPLIT)
    batch = unpadded(0, length=1030)
    for chosen, expected in (
        ((Level.TILES, Level.EVERYTHING), ("tiles", "input")),
        ((Level.PRODUCTS, Level.EVERYTHING), ("products", "everything")),
    ):
        with at_level(chosen[world.rank]):
            pair.check(batch)
        assert levels(pair.model) == [expected[world.rank]] * 2


@on_ranks(2)
def test_a_third_length_compiles_nothing(world):
    pair, graphs = Pair(world, llama(use_cache=False), **SPLIT), []
    for length in (9, 12, 15):
        pair.check(unpadded(0, length=length, rows=2))
        graphs.append(counters["stats"]["unique_graphs"])
    assert graphs[2] == graphs[1]


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2))

    def forward(self, x):
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False)
        return x.square().mean()


class ThreeStacks(nn.Module):
    def __init__(self):
        super().__init__()
        self.vision_tower, self.encoder, self.decoder = (Checkpointed() for _ in range(3))

    def forward(self, pixel_values, inputs_embeds, decoder_inputs_embeds):
        of_images = self.vision_tower(pixel_values) + self.encoder(inputs_embeds)
        return of_images + self.decoder(decoder_inputs_embeds)


@on_ranks(4)
def test_groups_split_the_same_stacks_whatever_their_lengths(world):
    pair, names = Pair(world, ThreeStacks(), **SPLIT), ("inputs_embeds", "decoder_inputs_embeds")
    # One group has as many tokens as patches, then none has, and then one's decoder has too few.
    for lengths in ([(6, 5), (7, 5)], [(7, 5), (7, 5)], [(7, 5), (7, 2)]):

        def batch(group, lengths=lengths):
            sizes = {"pixel_values": 6, **dict(zip(names, lengths[group], strict=True))}
            return {name: data(group, n, shape=(1, n, 4)) for name, n in sizes.items()}

        pair.check(by_group(batch), lambda model, batch: model(**batch))


@on_ranks(2)
def test_bad_sizes_and_fields_are_named(world):
    with pytest.raises(ConfigError, match="'sequence_parallel_size' is 3"):
        world.compile(llama(), sequence_parallel_size=3)
    with pytest.raises(ConfigError, match="'padding_free'"):
        zerograph.Config(padding_free=True, **SPLIT)
    with pytest.raises(ConfigError, match="'capture' is 'model'"):
        zerograph.Config(capture="model", **SPLIT)
    assert read_config({"sequence_parallel_size": 2}).sequence_parallel_size == 2


@pytest.mark.exhaustive
@on_ranks(2)
def test_a_limit_leaves_room_for_the_messages_of_the_all_to_alls(world):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "use_cache": False}
    source = llama(num_attention_heads=16, num_key_value_heads=16, **sizes)
    ids = torch.ones(1, 2048, dtype=torch.long)
    limited = Limited(world, source, 16, backend="eager", persistence_threshold=200, **SPLIT)
    limited.train(lambda model, *_: model(input_ids=ids, labels=ids).loss, 3)
