"""Which tokens a Llama computes of which batches, and what happens around its forward."""

import logging
import random
from unittest import mock

import peft
import pytest
import torch
import torch.nn.functional as F

import zerograph
from tests.memory.steps import Limited, levels
from tests.quantized.formats import quantize
from tests.ranks import on_ranks, slow
from tests.tokens.batches import (
    BOTH,
    LENGTH,
    Pair,
    batch_of,
    llama,
    own_loss,
    padded_on_both_sides,
    right_padded,
    tokens_of,
)
from tests.world import capture, runtime_of
from zerograph.errors import UnsupportedError


def drawn_batch(seed):
    """Draw masks with holes, labels anywhere, and prefixes from a few prompts."""
    draw = random.Random(seed)
    shapes = [(draw.choice([0, 0, 2]), draw.randrange(2), draw.randint(1, 6)) for _ in range(3)]
    batch = batch_of(*((*row, draw.randint(1, 4)) for row in shapes), seed=seed)
    for _ in range(draw.randrange(3)):
        batch["attention_mask"][draw.randrange(3), draw.randrange(1, LENGTH)] = 0
        batch["labels"][draw.randrange(3), draw.randrange(LENGTH)] = 7
    return batch


def distinct_tokens(batch):
    """Count the needed positions' prefixes, in plain Python."""
    prefixes = set()
    for ids, mask, labels in zip(*(tensor.tolist() for tensor in batch.values()), strict=True):
        needed = [bool(mask[t]) or max(labels[t : t + 2]) >= 0 for t in range(LENGTH)]
        keys = list(zip(ids, mask, needed, strict=True))
        prefixes |= {tuple(keys[: t + 1]) for t in range(LENGTH) if needed[t]}
    return len(prefixes)


def products(work):
    """Return the number of rows in each of a forward's products with a weight."""
    with torch.profiler.profile(record_shapes=True) as profile:
        work()
    return [event.input_shapes[0][0] for event in profile.events() if event.name == "aten::mm"]


def masked_loss(model, batch):
    labels = batch.pop("labels")
    return F.cross_entropy(model(**batch).logits[:, :-1].transpose(1, 2), labels[:, 1:])


@on_ranks(2, 3)
def test_drawn_batches_on_ranks_with_different_counts_compile_once(world):
    pair = Pair(world, llama())
    # Right padding alone needs no mask, and the first other batch compiles the masked kernel.
    assert pair.check(right_padded())["computed"] == 21
    with torch.profiler.profile(record_shapes=True) as profile:
        own_loss(pair.model, right_padded(1))
    kernels = [e.concrete_inputs for e in profile.events() if e.name.endswith("attention_for_cpu")]
    assert [inputs[4] for inputs in kernels] == [True, True]
    pair.check(padded_on_both_sides())
    traces = runtime_of(pair.model).compile_log.traces
    for seed in range(12):
        tokens = pair.check(lambda rank, seed=seed: drawn_batch(10 * seed + rank))
        assert tokens["computed"] == distinct_tokens(drawn_batch(10 * seed + world.rank))
    assert runtime_of(pair.model).compile_log.traces == traces
    batch = right_padded()
    assert products(lambda: own_loss(pair.model, batch))[:14] == [21] * 14
    assert "Tokens: 36 given, 21 computed" in zerograph.explain(pair.model).summary()

    # One rank's loss does not ignore the padding.
    before = zerograph.full_state_dict(pair.model)
    optimizer = torch.optim.SGD(pair.model.parameters(), lr=1)
    logits = pair.model(**batch).logits
    assert logits.isfinite().all()
    with pytest.raises(UnsupportedError, match="'padding_free', a gradient arrived"):
        (logits[:, :5] if world.rank else logits).square().mean().backward()
    optimizer.step()
    torch.testing.assert_close(zerograph.full_state_dict(pair.model), before, rtol=0, atol=0)
    assert pair.check(batch)["computed"] == 21


@on_ranks(1)
def test_each_field_alone_and_batches_with_nothing_to_spare(world):
    plain = llama(use_cache=False)
    assert Pair(world, plain, padding_free=True).check(right_padded())["computed"] == 26
    pair = Pair(world, plain, prefix_sharing=True)
    assert pair.check(right_padded(), masked_loss)["computed"] == 31
    # Without padding, transformers gives the blocks no mask.
    assert (
        pair.check(batch_of((0, 0, 5, 7), (0, 0, 5, 7), (0, 1, 5, 7)), masked_loss)["computed"]
        == 31
    )
    full = batch_of((0, 0, 5, 7), (0, 1, 5, 7), (0, 2, 5, 7))
    with mock.patch("zerograph.passes.compact_tokens._sum_copies", side_effect=AssertionError):
        assert pair.check(full, masked_loss) == {"given": 36, "computed": 36, "causes": []}


@on_ranks(1)
def test_equal_embeddings_of_other_ids_and_other_positions_are_not_shared(world):
    plain, batch = llama(), right_padded()
    batch["position_ids"] = torch.arange(LENGTH).repeat(3, 1)
    with torch.no_grad():
        plain.model.embed_tokens.weight[-1] = plain.model.embed_tokens.weight[
            batch["input_ids"][0, 3]
        ]
    pair = Pair(world, plain)
    batch["input_ids"][1, 3] = plain.config.vocab_size - 1
    assert pair.check(batch)["computed"] == 23
    batch["position_ids"][1, 2:] += 5
    assert pair.check(batch)["computed"] == 24


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(1)
def test_checkpoints_recompute_each_forward_on_its_own_tokens(world, reentrant):
    def two_forwards(model, _):
        return own_loss(model, right_padded()) + 2 * own_loss(model, padded_on_both_sides())

    plain = llama(use_cache=False)
    plain.gradient_checkpointing_enable({"use_reentrant": reentrant})
    pair = Pair(world, plain)
    pair.check({}, two_forwards)
    assert {17, 21} <= set(products(two_forwards(pair.model, None).backward))
    for model in (pair.model, plain):
        model.zero_grad()
    batches = [drawn_batch(seed) for seed in range(3)]
    zerograph.accumulate(pair.model, lambda batch: own_loss(pair.model, batch), batches)
    assert zerograph.explain(pair.model).job.group_size == 3
    sum(own_loss(plain, batch) for batch in batches).backward()
    pair.compare_gradients()


@pytest.mark.parametrize("quantized", [slow(False), True], ids=["lora", "qlora"])
@on_ranks(1)
def test_lora_with_dropout_draws_what_a_plain_process_draws(world, quantized):
    plain = llama(use_cache=False, hidden_size=64, intermediate_size=64, mlp_bias=True)
    for layer in plain.model.layers if quantized else ():
        layer.mlp.up_proj = quantize(layer.mlp.up_proj, "bnb")
    settings = {"r": 2, "target_modules": ["v_proj"], "init_lora_weights": False}
    plain = peft.get_peft_model(plain, peft.LoraConfig(**settings, lora_dropout=0.3 * quantized))
    plain.enable_input_require_grads()
    assert Pair(world, plain).check(right_padded())["computed"] == (26 if quantized else 21)


@on_ranks(1)
def test_the_head_multiplies_counted_tokens_alone_and_lazy_logits_outlast_the_step(world):
    plain = llama(vocab_size=4096, use_cache=False)
    batch = batch_of((0, 0, 30, 10), (0, 1, 30, 20), length=64)
    per_product = 2 * 16 * 4096

    def head_flops(model):
        with torch.profiler.profile(record_shapes=True, with_flops=True) as profile:
            own_loss(model, batch).backward()
        model.zero_grad()
        of_head = (e for e in profile.events() if "4096" in str(e.input_shapes))
        shapes = (
            e.input_shapes[e.name == "aten::addmm" :]
            for e in of_head
            if e.name in ("aten::mm", "aten::addmm")
        )
        return sum(2 * left[0] * left[1] * right[1] for left, right, *_ in shapes) / per_product

    by_default = Pair(world, plain, stage=3)
    by_default.check(batch)
    assert head_flops(by_default.model) == 128 + 2 * 30
    pair = Pair(world, plain)
    pair.check(batch)
    assert head_flops(pair.model) == 3 * 30

    output, kept = pair.model(**batch), batch["attention_mask"].bool()
    output.loss.backward()
    torch.optim.SGD(pair.model.parameters(), lr=1).step()
    torch.testing.assert_close(output.logits[kept], plain(**batch).logits[kept])
    assert type(pair.model(**batch).logits) is torch.Tensor


@on_ranks(1)
def test_a_memory_limit_spends_what_the_tokens_save(world):
    source = llama(use_cache=False, num_hidden_layers=4, hidden_size=32, intermediate_size=512)

    def loss(model, step, _):
        rows = ((0, row, 20, 20 + row + 9 * (step % 2)) for row in range(7))
        return own_loss(model, batch_of((0, 7, 60, 68), *rows, length=128, seed=step))

    padded = Limited(world, source, 24).train(loss)
    assert set(levels(padded.model)) != {"everything"}
    del padded
    compact = Limited(world, source, 24, **BOTH).train(loss)
    assert set(levels(compact.model)) == {"everything"}
    del compact
    tight = Limited(world, source, 12, **BOTH).train(loss)
    assert set(levels(tight.model)) not in ({"everything"}, {"input"})


@on_ranks(1)
def test_the_fields_are_recommended_once_if_they_would_spare_a_fifth(world):
    def advice(batch, **settings):
        model = world.compile(llama(), **settings)
        with (
            capture(False),
            mock.patch.object(logging.getLogger("zerograph.compile"), "info") as info,
        ):
            for _ in range(3):
                own_loss(model, batch)
        return [call.args[0] % call.args[1:] for call in info.call_args_list]

    (line,) = advice(right_padded())
    assert "'padding_free' and 'prefix_sharing'" in line and "42% fewer" in line
    assert not advice(batch_of((0, 0, 5, 7), (0, 1, 5, 5)))
    assert not advice(right_padded(), padding_free=True)
    assert tokens_of(world.compile(llama())) is None


@pytest.mark.parametrize("backend", ["eager", slow("inductor")])
@on_ranks(1)
def test_lengths_and_rows_that_change(world, backend):
    pair = Pair(world, llama(use_cache=False), backend=backend, **BOTH)
    rows = (0, 0, 5, 3), (0, 0, 5, 6), (0, 1, 4, 3)
    for length in (12, 17, 14):
        assert pair.check(batch_of(*rows, length=length))["computed"] == 21
    assert pair.check(batch_of(*rows[:2], length=13))["computed"] == 14


@pytest.mark.exhaustive
@on_ranks(1)
def test_an_overflow_in_fp16_skips_the_step_and_raises_nothing(world):
    model = world.compile(llama(use_cache=False), precision="fp16", initial_scale_power=30, **BOTH)
    optimizer = zerograph.Optimizer(model, torch.optim.SGD(model.parameters(), lr=0.1))
    optimizer.scale(own_loss(model, right_padded())).backward()
    optimizer.step()
    assert optimizer.step_was_skipped and tokens_of(model)["computed"] == 21
