"""`memory_limit` keeps the measured peak inside, is spent, and changes no result."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from accelerate.utils import find_executable_batch_size
from torch import nn

import zerograph
from benchmarks import allocator, window
from tests.deepspeed.test_engine import start
from tests.hf.test_transformers import tokens
from tests.memory.steps import MIB, Limited, Wide, check, levels, llama
from tests.models import Block, Checkpointed, Stack
from tests.ranks import on_ranks, slow
from tests.world import data, postponing

pytestmark = pytest.mark.shares_graphs


def of_rows(rows):
    """A loss on batches with `rows(step, rank)` rows."""
    return lambda model, step, rank: (
        model(data(step, rank, shape=(rows(step, rank), 32))).square().mean()
    )


steady = of_rows(lambda *_: 2048)


def with_labels(model, step, rank, length=512):
    ids = tokens(step, rank, length=length)
    return model(input_ids=ids, labels=ids).loss


def log_probabilities(model, ids):
    return model(input_ids=ids).logits.log_softmax(-1).gather(-1, ids[..., None]).mean()


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.01, eps=0.1, foreach=True)


@pytest.mark.traces_anew
@on_ranks(2)
def test_lengths_that_change_and_differ_cost_no_trace_and_change_no_dropout(world):
    source = Stack(lambda: Wide(dropout=0.2), depth=6)
    lengths = [1024, 1500, 2000, 1100, 2600, 1900, 2300, 256]
    loss = of_rows(lambda step, rank: lengths[step] - 100 * rank)
    runs = []
    for mib in (None, 20):
        torch.manual_seed(world.rank)
        runs.append(Limited(world, source, mib).train(loss, steps=len(lengths)))
    free, limited = runs
    torch.testing.assert_close(*(zerograph.full_state_dict(run.model) for run in runs))
    assert min(limited.peaks[2:-1]) > 0.85 * limited.nbytes and max(free.peaks) > 2 * limited.nbytes
    assert set(levels(limited.model)) == {"everything"}
    frames = torch._dynamo.utils.counters["frames"]["total"]
    limited.step(lambda model: of_rows(lambda *_: 1950)(model, 0, 0))
    assert 0.85 * limited.nbytes < limited.peaks[-1] <= limited.nbytes, limited.report()
    assert torch._dynamo.utils.counters["frames"]["total"] == frames > 0
    explanation = zerograph.explain(limited.model)
    assert "Recomputed from the saved" in explanation.summary() and "recomputes" in str(explanation)


@pytest.mark.parametrize(("backend", "mib"), [("eager", 18), slow("inductor", 18)])
@on_ranks(2)
def test_a_language_model_with_labels(world, backend, mib):
    limited = check(
        world, llama(), with_labels, mib, backend=backend, optimizer=adamw, tolerance=1e-4
    )
    plan = zerograph.explain(limited.model).to_dict()["plan"]
    assert plan["lazy_logits"] and plan["overlap"]
    assert plan["planned_peak_bytes"] - limited.before == pytest.approx(limited.peaks[-1], rel=0.03)
    # The profiler counts the same bytes as the meter.
    held = allocator.live_bytes(world.device) - limited.before
    rise = window.peak_bytes(lambda: limited.step(lambda m: with_labels(m, 0, 0)), world.device)
    assert held + rise == pytest.approx(limited.peaks[-1], rel=0.03)

    def evaluate():
        with torch.no_grad():
            losses.append(with_labels(limited.model, 9, world.rank))

    losses = []
    assert limited.measure(evaluate) <= limited.nbytes
    torch.testing.assert_close(losses[0], with_labels(limited.model, 9, world.rank).detach())


@on_ranks(1, slow(2))
def test_preferences_from_the_logits_with_two_forwards_and_a_reference_model(world):
    source, reference = llama(vocabulary=512), llama(vocabulary=512).requires_grad_(False)

    def loss(model, step, rank):
        pair = tokens(step, rank, length=384) % 512, tokens(step, rank, 1, length=256) % 512
        chosen, rejected = (log_probabilities(model, ids) for ids in pair)
        with torch.no_grad():
            margin = log_probabilities(reference, pair[0]) - log_probabilities(reference, pair[1])
        return -F.logsigmoid(chosen - rejected - margin)

    check(world, source, loss, 24)


@on_ranks(1)
def test_a_base_model_with_the_scripts_own_head_on_tokens_that_depend_on_data(world):
    def loss(model, step, rank):
        ids = tokens(step, rank, length=512)
        hidden, mask = model.model(input_ids=ids).last_hidden_state, ids % 2 == 0
        return F.cross_entropy(F.linear(hidden[mask], model.lm_head.weight), ids[mask])

    check(world, llama(), loss, 26)


@on_ranks(2)
def test_logits_that_the_loop_keeps_outlast_the_step_and_turn_real_once_used(world):
    outputs = []

    def loss(model, step, rank):
        ids = tokens(step, rank, length=512)
        outputs[:] = [model(input_ids=ids, labels=ids)]
        return outputs[0].loss

    source = llama()
    limited = Limited(world, source, 29).train(loss, steps=3)
    assert zerograph.explain(limited.model).memory_plan.lazy_logits
    with torch.no_grad():
        expected = limited.model(input_ids=tokens(3, world.rank, length=512)).logits[:, -1].clone()
    limited.step(lambda model: loss(model, 3, world.rank))
    torch.testing.assert_close(outputs[0].logits[:, -1].detach(), expected)
    limited.train(loss, steps=2)
    assert not zerograph.explain(limited.model).memory_plan.lazy_logits


class Checking(Wide):
    """Its graph breaks, and its forward leaves traces."""

    def __init__(self):
        super().__init__(dropout=0.2)
        self.norm, self.seen = nn.BatchNorm1d(32), []
        self.calls = nn.Buffer(torch.zeros(()))

    def forward(self, x):
        if x.isnan().any():
            raise ValueError("not a number")
        self.seen.append(len(x))
        self.count()
        return super().forward(self.norm(x))

    @torch.compiler.disable
    def count(self):
        self.calls.data.add_(1)


class Calling(Checking):
    def forward(self, x):
        return self.uncaptured(x)

    @torch.compiler.disable
    def uncaptured(self, x):
        return super().forward(x)


@pytest.mark.parametrize("block", [Checking, slow(Calling)])
@on_ranks(2)
def test_blocks_that_are_no_single_graph_are_checkpointed_without_a_trace(world, block):
    source, runs = Stack(block, depth=6), []
    for mib in (None, 30):
        torch.manual_seed(world.rank)
        runs.append(Limited(world, source, mib).train(steady))
    free, limited = runs
    assert set(levels(limited.model)) == {"input", "everything"}
    assert min(limited.peaks[2:]) > limited.nbytes - max(free.peaks) / 6
    torch.testing.assert_close(*(run.model.state_dict() for run in runs))
    assert [block.seen for block in limited.model.blocks] == [[2048] * 4] * 6


@on_ranks(2)
def test_a_larger_limit_never_recomputes_or_sends_more(world):
    source, found = Stack(lambda: Block(128, 512), depth=6), []
    loss = lambda model, *key: model(data(*key, shape=(512, 128))).square().mean()  # noqa: E731
    for mib in (11, 14, 17, 22, 40):
        limited = Limited(world, source, mib).train(loss, steps=3)
        explanation = zerograph.explain(limited.model)
        gathers = sum(node["op"] == "all_gather" for node in explanation.to_dict()["nodes"])
        found.append((sum(explanation.memory_plan.levels.values()), gathers))
        del limited, explanation
    for column in zip(*found, strict=True):
        assert list(column) == sorted(column, reverse=True) and column[0] > column[-1], found


def parameter_heavy():
    return Stack(lambda: Block(256, 512), depth=6)


@pytest.mark.parametrize("mode", ["no_sync", "coalesce"])
@on_ranks(2)
def test_spare_room_keeps_and_postpones_units_until_one_rank_needs_it(world, mode):
    def step(model, optimizer, ranks, number):
        with postponing(model, mode if mode == "coalesce" else "plain"):
            for micro in range(3):
                # The long batch comes while reductions wait.
                rows = {r: 1024 if (number, micro, r) == (2, 1, 1) else 16 for r in ranks}
                inputs = [data(number, micro, r, shape=(n, 256)) for r, n in rows.items()]
                with postponing(model, mode if mode == "no_sync" and micro < 2 else "plain"):
                    sum(model(x).square().mean() / len(inputs) for x in inputs).backward()
        optimizer.step()
        optimizer.zero_grad()

    source, plans = parameter_heavy(), []
    optimizer = adamw((plain := copy.deepcopy(source)).parameters())
    for number in range(4):
        step(plain, optimizer, range(world.size), number)
    limited = Limited(world, source, 38, adamw)
    for number in range(4):
        limited.measure(lambda n=number: step(limited.model, limited.optimizer, [world.rank], n))
        plans.append(zerograph.explain(limited.model).plan)
    assert max(limited.peaks) <= limited.nbytes, limited.report()
    torch.testing.assert_close(zerograph.full_state_dict(limited.model), plain.state_dict())
    assert not plans[0].kept and len(plans[1].kept) == len(plans[1].postponed) > 5
    assert (plans[3].budget or 0) < plans[1].budget


class Embedded(Stack):
    def __init__(self):
        super().__init__(Wide, depth=24)
        self.table = nn.Embedding(40_000, 32)

    def forward(self, ids):
        return super().forward(self.table(ids))


@on_ranks(2)
def test_a_large_embeddings_backward_does_not_count_beside_what_the_blocks_have_saved(world):
    def loss(model, step, rank):
        return model(tokens(step, rank, length=512)).square().mean()

    check(world, Embedded(), loss, 26, steps=3)


@on_ranks(2)
def test_a_budget_caps_the_weights_share(world):
    limited = Limited(world, parameter_heavy(), None, memory_limit="auto", memory_budget="8MiB")
    limited.train(lambda model, *key: model(data(*key, shape=(16, 256))).mean(), steps=2)
    plan = zerograph.explain(limited.model).plan
    assert sum(plan.shares) <= 8 * MIB and 1 < len(plan.kept) < 6
    assert set(levels(limited.model)) == {"everything"}


@on_ranks(1)
def test_the_minimum_is_that_of_the_models_own_checkpoints_which_the_plan_takes_over(world):
    source = llama(layers=8, vocabulary=256)
    loss = lambda model, *key: log_probabilities(model, tokens(*key, length=512) % 256)  # noqa: E731
    flagged = copy.deepcopy(source)
    flagged.gradient_checkpointing_enable()
    own = max(Limited(world, flagged, None, adamw).train(loss, steps=2).peaks) / MIB
    least = Limited(world, source, 1, adamw).minimum(loss)
    assert least <= 1.05 * own + 1, "it is rounded up to a MiB"
    for mib in (least, 1.05 * own):
        Limited(world, source, mib, adamw).train(loss, steps=3)
    assert "input" not in levels(check(world, flagged, loss, 2.5 * own).model)


@on_ranks(2)
def test_a_limit_that_cannot_hold_raises_on_all_ranks_and_accelerate_tries_a_smaller_batch(world):
    source, tried = Stack(Wide, depth=6), []
    limited = Limited(world, source, 6)

    @find_executable_batch_size(starting_batch_size=8192, reduce_batch_size_fn=None)
    def train(rows):
        tried.append(rows)
        limited.model.zero_grad()
        # Only one rank's batch is too large.
        limited.peaks.clear()
        limited.train(of_rows(lambda _, rank: 64 if rank else rows), steps=2)

    train()
    assert len(tried) > 2 and limited.peaks[-1] <= limited.nbytes
    assert world.rank or limited.peaks[-1] > 0.8 * limited.nbytes
    with pytest.raises(zerograph.ConfigError, match="minimum for these inputs"):
        limited.measure(lambda: limited.model(data(0, shape=(16384 if world.rank else 64, 32))))
    # The records have shown that before the batch took any memory.
    assert allocator.peak_bytes(world.device) - limited.before <= limited.nbytes


@on_ranks(2)
def test_unseen_work_passes_the_limit_once_and_never_in_silence(world):
    def loss(model, step, rank, mib=0):
        result = steady(model, step, rank)
        torch.ones(mib * MIB * (rank == 1), dtype=torch.uint8)
        return result

    limited = Limited(world, Stack(Wide, depth=6), 20).train(loss, steps=3)
    with mock.patch("warnings.warn") as warn:
        passed = limited.step(lambda model: loss(model, 0, world.rank, mib=10)) > limited.nbytes
    assert passed == warn.called == (world.rank == 1)
    limited.peaks.clear()
    limited.train(lambda model, step, rank: loss(model, step, rank, mib=10 * (step == 2)), steps=3)
    # No plan has room for this.
    torch.ones(30 * MIB * (world.rank == 1), dtype=torch.uint8)
    with pytest.raises(zerograph.ConfigError, match=r"outside the forward.* took (29|30)\.\d MiB"):
        limited.step(lambda model: loss(model, 0, world.rank))


@on_ranks(1)
def test_the_scripts_work_may_vary_with_its_data(world):
    """TRL's head takes memory for each token that has a label."""

    def loss(model, step, rank):
        result = steady(model, step, rank)
        torch.ones(int((6, 8, 7, 9, 5, 10, 8)[step] * MIB), dtype=torch.uint8)
        return result

    limited = Limited(world, Stack(Wide, depth=6), 24).train(loss, steps=7)
    assert max(limited.peaks) > 0.85 * limited.nbytes


@on_ranks(1)
def test_two_models_share_the_smaller_limit(world):
    first, second = Stack(Wide, depth=6), Stack(Wide, depth=6)
    limited = Limited(world, first, 24)
    other = world.compile(second, hostile=False, memory_limit="1GiB")
    limited.train(lambda model, *key: other(model(data(*key, shape=(2048, 32)))).mean())
    limited.assert_spent()
    assert set(levels(other)) != {"everything"}


@on_ranks(2)
def test_a_models_own_checkpoints_and_hooks_are_left_alone(world):
    source, calls = Checkpointed(False, lambda: Block(32, 256)), []
    source.register_forward_hook(lambda module, *_: calls.append(module))
    limited = check(world, source, steady, 16, steps=2)
    assert calls.count(limited.model) == 2


@on_ranks(2)
def test_the_engine_stays_inside(world):
    batches = [data(micro, world.rank, shape=(2048, 32)) for micro in range(4)]

    def run(mib):
        torch.manual_seed(0)
        model, before = Stack(Wide, depth=6), allocator.live_bytes(world.device)
        sizes = {"gradient_accumulation_steps": 2, "train_micro_batch_size_per_gpu": 1}
        own = {"memory_limit": before + mib * MIB} if mib else {}
        engine, *_ = start(world, model, sizes, own=own, model_parameters=model.parameters())
        allocator.reset_peak(world.device)
        for batch in batches:
            engine.backward(engine(batch).mean())
            engine.step()
        return allocator.peak_bytes(world.device) - before, zerograph.full_state_dict(engine)

    (free, expected), (limited, weights) = run(None), run(16)
    assert 0.85 * 16 * MIB < limited <= 16 * MIB < free
    torch.testing.assert_close(weights, expected)
