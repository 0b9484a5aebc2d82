"""`memory_limit` keeps the measured peak inside, and changes no result."""

import copy
import re
from unittest import mock

import peft
import pytest
import torch
import transformers as hf
from torch import nn

import zerograph
from benchmarks import window
from tests.deepspeed.test_engine import start
from tests.factories import Branching
from tests.hf.test_transformers import tokens
from tests.models import Block, Checkpointed, Stack, Uncaptured
from tests.ranks import on_ranks, slow
from tests.world import data, plain_loop, postponing
from zerograph.capture import offline

MIB = 2**20


class Wide(Block):
    def __init__(self):
        super().__init__(32, 256)
        self.dropout = nn.Dropout(0.2)

    def forward(self, x):
        return x + self.down(self.dropout(self.up(x).tanh()))


def train(model, batches, loss_of, holds_outputs=False):
    """Return the peak of this rank's tensors, from the first step on."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=0.1, fused=True)
    shards = sum(parameter.to_local().nbytes for parameter in model.parameters())

    def steps():
        torch.manual_seed(0)
        for batch in batches:
            outputs = loss_of(model, batch)
            getattr(outputs, "loss", outputs).backward()
            if not holds_outputs:
                del outputs
            optimizer.step()
            optimizer.zero_grad()

    return shards + window.peak_bytes(steps, torch.device("cpu"))


def levels(model):
    return list(zerograph.explain(model).to_dict()["plan"]["blocks_save"].values())


def minimum_for(world, model, *args, **kwargs):
    model = world.compile(copy.deepcopy(model), memory_limit="1KiB", hostile=False)
    with pytest.raises(zerograph.ConfigError, match="'memory_limit' is 1 KiB") as caught:
        model(*args, **kwargs)
    assert not zerograph.explain(model).graphs
    return int(re.search(r"minimum for these inputs is (\d+) MiB", str(caught.value))[1]) * MIB


@on_ranks(2)
def test_lengths_that_grow_and_differ_stay_inside_with_equal_results(world):
    source, limit = Stack(Wide, depth=6), 16 * MIB
    lengths = [256, 1000 + 900 * world.rank, 1010 + 900 * world.rank, 512]
    batches = [data(step, world.rank, shape=(rows, 32)) for step, rows in enumerate(lengths)]
    models, peaks = [], []
    for settings in ({"capture": "blocks"}, {"memory_limit": limit}):
        models.append(world.compile(copy.deepcopy(source), hostile=False, **settings))
        with mock.patch.object(offline, "capture", wraps=offline.capture) as traces:
            peaks.append(train(models[-1], batches, lambda model, x: model(x).mean()))
    assert peaks[1] <= limit < peaks[0]
    torch.testing.assert_close(*map(zerograph.full_state_dict, models))
    # One trace has the first sizes, and one has a symbol for the length.
    assert traces.call_count == 2
    assert set(levels(models[1])) == {"everything"}
    models[1](batches[1]).mean().backward()
    explanation = zerograph.explain(models[1])
    assert "Recomputed from the saved" in explanation.summary()
    assert "recomputes" in str(explanation)


def parameter_heavy():
    return Stack(lambda: Block(256, 512), depth=6)


@pytest.mark.parametrize("mode", ["no_sync", "coalesce"])
@on_ranks(2)
def test_spare_room_keeps_and_postpones_units_until_one_rank_needs_it(world, mode):
    def run(model, ranks):
        optimizer = torch.optim.AdamW(model.parameters(), eps=0.1, fused=True)
        for step in range(3):
            with postponing(model, mode if mode == "coalesce" else "plain"):
                for micro in range(3):
                    # The long batch comes while reductions wait.
                    rows = [1024 if (step, micro, r) == (2, 1, 1) else 16 for r in ranks]
                    inputs = [
                        data(step, micro, r, shape=(n, 256))
                        for r, n in zip(ranks, rows, strict=True)
                    ]
                    waits = mode == "no_sync" and micro < 2
                    with postponing(model, mode if waits else "plain"):
                        sum(model(x).square().mean() / len(inputs) for x in inputs).backward()
            optimizer.step()
            optimizer.zero_grad()
            if model is not plain:
                plans.append(zerograph.explain(model).plan)

    plain, plans, limit = parameter_heavy(), [], 40 * MIB
    model = world.compile(copy.deepcopy(plain), memory_limit=limit, hostile=False)
    shards = sum(parameter.to_local().nbytes for parameter in model.parameters())
    assert shards + window.peak_bytes(lambda: run(model, [world.rank]), torch.device("cpu")) < limit
    run(plain, range(world.size))
    torch.testing.assert_close(zerograph.full_state_dict(model), plain.state_dict())
    assert len(plans[1].kept) == len(plans[1].postponed) > 5
    assert (plans[2].budget or 0) < plans[1].budget


@on_ranks(2)
def test_a_budget_caps_the_weights_share(world):
    model = world.compile(
        parameter_heavy(), memory_limit="1GiB", memory_budget="8MiB", hostile=False
    )
    model(data(0, shape=(16, 256))).mean().backward()
    plan = zerograph.explain(model).plan
    assert sum(plan.shares) <= 8 * MIB and 1 < len(plan.kept) < 6


def llama():
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=2048, num_hidden_layers=4, **sizes))


@pytest.mark.parametrize(
    ("backend", "mib"), [slow("eager", 30), ("eager", 18), slow("inductor", 24)]
)
@on_ranks(2)
def test_the_plan_predicts_a_language_models_peak(world, backend, mib):
    plain, ids = llama(), tokens(world.rank, length=512)
    model = copy.deepcopy(plain)
    world.compile(model, hostile=False, backend=backend, memory_limit=f"{mib}MiB")
    with torch.no_grad():
        expected = plain(input_ids=ids).logits
    outputs = model(input_ids=ids, labels=ids)
    torch.testing.assert_close(outputs.logits[0, -1].detach(), expected[0, -1])
    outputs.loss.backward()
    model.zero_grad()
    del outputs, expected
    peak = train(model, [ids] * 2, lambda model, ids: model(input_ids=ids, labels=ids))
    plan = zerograph.explain(model).to_dict()["plan"]
    assert peak <= mib * MIB and set(levels(model)) != {"everything"}
    assert peak == pytest.approx(plan["planned_peak_bytes"], rel=0.05)
    assert plan["lazy_logits"] == (mib == 18)


@on_ranks(2)
def test_outputs_that_the_loop_keeps_into_the_next_forward_count(world):
    model, ids = world.compile(llama(), hostile=False, memory_limit="42MiB"), tokens(0, length=512)
    forward = lambda model, ids: model(input_ids=ids, labels=ids)  # noqa: E731
    assert train(model, [ids] * 3, forward, holds_outputs=True) <= 42 * MIB


@pytest.mark.parametrize("kind", [slow("lora"), slow("checkpointed"), slow("reentrant")])
@on_ranks(2)
def test_adapters_and_hugging_faces_checkpoints_are_predicted(world, kind):
    source, ids = llama(), tokens(world.rank, length=512)
    source.config.use_cache = False
    if kind == "lora":
        source = peft.get_peft_model(source, peft.LoraConfig(target_modules="all-linear"))
    else:
        source.gradient_checkpointing_enable({"use_reentrant": kind == "reentrant"})
    least = minimum_for(world, source, input_ids=ids, labels=ids)
    model = world.compile(source, hostile=False, memory_limit=least)
    peak = train(model, [ids] * 2, lambda model, ids: model(input_ids=ids, labels=ids))
    assert peak <= least
    assert peak == pytest.approx(
        zerograph.explain(model).to_dict()["memory"]["peak_bytes"], rel=0.05
    )


@on_ranks(2)
def test_lazy_logits_are_differentiable_and_raise_after_a_step(world):
    def loss(model, step, rank):
        ids = tokens(step, rank, length=512)
        outputs.append(model(input_ids=ids, labels=ids))
        assert outputs[-1].logits.shape == (2, 512, 2048)
        return outputs[-1].loss + (outputs[-1].logits.float().square().mean() if step == 0 else 0)

    outputs = []
    model = world.check(llama(), plain_loop(loss, steps=2), memory_limit="20MiB", window=3)
    stale = pytest.raises(zerograph.StaleScheduleError, match=r"logits.*'lm_head\.weight'")
    with stale:
        outputs[-1].logits.argmax()
    loss(model, 1, world.rank)
    with pytest.raises(zerograph.UnsupportedError, match="register_hook"):
        outputs[-1].logits.register_hook(print)
    model.lm_head.weight.data[-1:].add_(1)
    with stale:
        outputs[-1].logits.argmax()


@pytest.mark.exhaustive
@on_ranks(2)
def test_logits_stay_lazy_when_the_length_changes(world):
    """With its logits, the longer batch would need 20 MiB."""
    model = world.compile(llama(), memory_limit="17MiB", hostile=False)
    batches = [tokens(world.rank, length=length) for length in (448, 512)]
    assert train(model, batches, lambda model, ids: model(input_ids=ids, labels=ids)) <= 17 * MIB
    assert zerograph.explain(model).to_dict()["plan"]["lazy_logits"]


@on_ranks(2)
def test_the_minimum_in_the_error_is_enough_and_room_recomputes_nothing(world):
    source, x = Stack(Wide, depth=6), data(0, shape=(2048, 32))
    least = minimum_for(world, source, x)
    model = world.compile(copy.deepcopy(source), memory_limit=least, hostile=False)
    assert train(model, [x] * 2, lambda model, x: model(x).mean()) <= least
    model = world.compile(source, memory_limit="auto", hostile=False)
    model(x).mean().backward()
    assert levels(model) == ["everything"] * 6


@on_ranks(2)
def test_a_models_own_checkpoints_and_hooks_are_left_alone(world):
    source, calls = Checkpointed(False, lambda: Block(32, 256)), []
    least = minimum_for(world, source, data(0, shape=(2048, 32)))
    source.register_forward_hook(lambda module, *_: calls.append(module))
    loss = lambda model, *key: model(data(*key, shape=(2048, 32))).square().mean()  # noqa: E731
    model = world.check(source, plain_loop(loss, steps=2), memory_limit=least)
    assert calls.count(model) == 2


@on_ranks(2)
def test_a_model_that_cannot_be_predicted_recomputes_all_and_says_so(world):
    loss = lambda model, *key: model(data(*key).abs()).square().mean()  # noqa: E731
    with pytest.warns(UserWarning, match="cannot be predicted.*depends on a tensor's data"):
        model = world.check(Branching(), plain_loop(loss), memory_limit="1GiB")
    assert levels(model) == ["input"] * 4


@on_ranks(2)
def test_blocks_that_run_outside_a_graph_are_named(world):
    model = Stack(lambda: Uncaptured(32, 256), depth=6)
    x = data(0, shape=(2048, 32))
    world.compile(model, hostile=False, memory_limit=minimum_for(world, model, x))
    model(x).mean().backward()
    with pytest.warns(UserWarning, match=r"'blocks\.0' runs outside a graph"):
        model(x).mean().backward()


@on_ranks(2)
def test_the_engine_stays_inside(world):
    batches = [data(micro, world.rank, shape=(2048, 32)) for micro in range(4)]

    def run(**settings):
        torch.manual_seed(0)
        model = Stack(Wide, depth=6)
        sizes = {"gradient_accumulation_steps": 2, "train_micro_batch_size_per_gpu": 1}
        engine, *_ = start(world, model, sizes, own=settings, model_parameters=model.parameters())

        def steps():
            for batch in batches:
                engine.backward(engine(batch).mean())
                engine.step()

        return window.peak_bytes(steps, torch.device("cpu")), zerograph.full_state_dict(engine)

    (free, expected), (limited, weights) = run(), run(memory_limit="16MiB")
    assert limited < 15.5 * MIB < free
    torch.testing.assert_close(weights, expected)
