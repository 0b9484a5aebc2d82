"""Under a tight limit, a block's per-token regions run a tile at a time."""

import copy

import pytest
import torch
import transformers as hf

import zerograph
from tests.memory.steps import Limited, Wide, at_level, check, levels
from tests.ranks import on_ranks, slow
from tests.tokens.batches import BOTH, Pair, batch_of, llama, own_loss
from tests.world import data, whole
from zerograph.schedule.plan import Level

WIDE = {"intermediate_size": 512, "use_cache": False}


def tokens(*key, shape):
    return (data(*key, shape=shape).abs() * 1000).long() % 53


def loss_at(*lengths):
    def loss(model, step, rank):
        torch.manual_seed(step + 7 * rank)
        ids = tokens(step, rank, shape=(2, lengths[step % len(lengths)]))
        return model(input_ids=ids, labels=ids).loss

    return loss


@pytest.mark.parametrize("backend", ["eager", slow("inductor")])
@on_ranks(1, 2)
def test_a_limit_that_only_tiles_can_hold(world, backend):
    source, loss = llama(**WIDE), loss_at(1024, 1001, 977)
    # The MLP's activations and their gradients alone take 20 MiB.
    limited = check(world, source, loss, 6, steps=2, backend=backend).train(loss, 3)
    assert levels(limited.model) == ["tiles"] * 2
    explanation = zerograph.explain(limited.model)
    assert "Recomputed from the saved input, in tiles: 2 blocks" in explanation.summary()
    assert explanation.memory_plan.peak - limited.before == pytest.approx(
        limited.peaks[-1], rel=0.2
    )


@pytest.mark.parametrize("backend", [slow("inductor")])
@on_ranks(1)
def test_the_limit_holds_in_the_step_after_tiles(world, backend):
    # By its graph's costs a whole block fits, but Inductor's backward takes more.
    check(world, llama(**WIDE), loss_at(1024), 24, steps=2, backend=backend)


@on_ranks(1)
def test_dropout_draws_the_same_numbers_in_tiles(world):
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_inner": 1024, "attn_pdrop": 0.0}
    config = hf.GPT2Config(vocab_size=53, bos_token_id=1, eos_token_id=1, use_cache=False, **sizes)
    limited = check(world, hf.GPT2LMHeadModel(config), loss_at(600), 14, steps=2)
    assert levels(limited.model) == ["tiles"] * 2


class WithOnes(Wide):
    """Has a wide constant, as SiLU's derivative does once Inductor has decomposed it."""

    def forward(self, x):
        inner = self.up(x)
        return x + self.down((torch.full(inner.shape, 1.0, device=x.device) - inner).tanh())


@on_ranks(1)
def test_a_wide_constant_is_never_whole(world):
    def loss(model, step, rank):
        return model(data(step, shape=(2, 2048, 32))).square().mean()

    # The constant alone would take 4 MiB.
    limited = check(world, torch.nn.Sequential(WithOnes(), WithOnes()), loss, 5, steps=2)
    assert levels(limited.model) == ["tiles"] * 2


@on_ranks(1)
def test_a_list_of_tokens_runs_in_tiles_too(world):
    pair = Pair(world, llama(**WIDE), memory_limit="1TiB", **BOTH)
    batch = batch_of((0, 0, 200, 100), (0, 0, 200, 250), (3, 1, 100, 100), length=512)
    with at_level(Level.TILES):
        assert pair.check(batch)["computed"] == 750
        with torch.profiler.profile(record_shapes=True) as profile:
            own_loss(pair.model, batch).backward()
    products = (event for event in profile.events() if event.name == "aten::mm")
    assert {e.input_shapes[0][0] for e in products if e.input_shapes[1] == [16, 512]} == {250}


@on_ranks(1)
def test_sums_over_tiles_lose_no_precision_in_bf16(world):
    source, loss = llama(**WIDE), loss_at(1024)
    exact = copy.deepcopy(source).bfloat16().float()
    loss(exact, 0, 0).backward()
    errors = {}
    limited = Limited(world, source, 1024, precision="bf16")
    for level in (Level.INPUT, Level.TILES):
        with at_level(level):
            loss(limited.model, 0, 0).backward()
        assert levels(limited.model) == [level.name.lower()] * 2
        pairs = zip(limited.model.parameters(), exact.parameters(), strict=True)
        errors[level] = torch.stack(
            [(whole(p.grad) - q.grad).norm() / q.grad.norm() for p, q in pairs]
        )
        limited.model.zero_grad()
    assert (errors[Level.TILES] <= 1.05 * errors[Level.INPUT]).all(), errors
