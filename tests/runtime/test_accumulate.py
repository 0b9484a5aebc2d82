"""`zerograph.accumulate` leaves the plain loop's gradients, and sends what one micro-batch does."""

import contextlib
import copy
import gc
import random
from functools import partial
from unittest import mock

import numpy as np
import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from torch import nn

import zerograph
from benchmarks import window
from tests.analysis.test_predictions import counted, offline
from tests.factories import wide
from tests.hf.test_transformers import DECODER, tokens
from tests.models import Block, Checkpointed, Stack
from tests.ranks import on_ranks, slow
from tests.world import by_layer_loop, capture, data, whole
from zerograph import RankMismatchError, UnsupportedError
from zerograph.memory.limit import MemoryLimit
from zerograph.memory.meter import cpu_counter
from zerograph.offload.copy_engine import CopyStream
from zerograph.quantities import parse_bytes

pytestmark = pytest.mark.shares_graphs


def squared(model, batch):
    return model(batch).float().square().mean()


def ragged(rank, count=3):
    return [data(rank, micro, shape=(2 + micro, 6)) for micro in range(count)]


def assert_as_plain(world, plain, loss_fn, batches_of, steps=2, tolerance=1e-5, **settings):
    """Compare losses and gradients with one process. Return the model and its last traffic."""
    model = world.compile(copy.deepcopy(plain), **settings)
    for _ in range(steps):
        expected, losses = {}, []
        plain.zero_grad()
        model.zero_grad()
        for rank in range(world.size):
            for batch in batches_of(rank):
                loss = loss_fn(plain, batch)
                (loss / world.size).backward()
                expected.setdefault(rank, []).append(loss.detach())

        def run(losses=losses):
            losses += zerograph.accumulate(
                model, partial(loss_fn, model), iter(batches_of(world.rank))
            )

        traffic = counted(model, run)
        close = {"atol": tolerance, "rtol": tolerance}
        torch.testing.assert_close(losses, expected.get(world.rank, []), **close)
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            assert (ours.grad is None) == (theirs.grad is None)
            if theirs.grad is not None:
                torch.testing.assert_close(whole(ours.grad), theirs.grad, **close)
    return model, traffic


def assert_sends_as_one(model, traffic, loss_fn, batch):
    one = counted(model, lambda: loss_fn(model, batch).backward())
    for key in ("all_gathers_per_step", "reductions_per_step"):
        assert traffic[key] == one[key], (traffic, one)


@pytest.mark.parametrize(
    ("build", "settings"),
    [
        (Stack, {}),
        (Stack, {"stage": 2, "persistence_threshold": 7}),
        (Stack, {"memory_budget": 6000}),
        (Stack, {"precision": "bf16", "tolerance": 0.1}),
        slow(Stack, {"backend": "inductor"}),
        (partial(Checkpointed, False), {}),
        (partial(Checkpointed, True), {}),
    ],
    ids=["plain", "stage-2", "budget", "bf16", "inductor", "checkpointed", "reentrant"],
)
@on_ranks(2)
def test_ragged_micro_batches_share_each_collective(world, build, settings):
    model, traffic = assert_as_plain(world, build(), squared, ragged, steps=3, **settings)
    explanation = zerograph.explain(model, micro_steps=3)
    assert "Groups of 3 micro-batches" in explanation.summary() and explanation.graphs
    assert not explanation.to_dict()["left_schedule"]
    if world.rank == 0 and not settings.keys() & {"stage", "memory_budget"}:
        assert explanation.to_dict()["traffic"].items() >= traffic.items()
    assert_sends_as_one(model, traffic, squared, data(0))


@pytest.mark.parametrize("counts", [(1, 4, 2), (0, 3, 3)], ids=str)
@pytest.mark.parametrize("settings", [{}, {"stage": 1}, {"capture": "model"}], ids=str)
@on_ranks(3)
def test_ranks_may_have_any_number(world, counts, settings):
    with capture(False):
        assert_as_plain(world, Stack(), squared, lambda r: ragged(r, counts[r]), **settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"precision": "fp16", "loss_scale": 64.0, "tolerance": 2e-3},
        {"hpz_partition_size": 2},
        {"shard_size": 2},
        {"offload_activations": True, "activation_threshold": 1},
    ],
    ids=str,
)
@on_ranks(4)
def test_training_with_a_loss_scale_a_second_mesh_dimension_or_offload(world, settings):
    loss = lambda model, *key: squared(model, data(*key))  # noqa: E731
    world.check(Stack(), by_layer_loop(loss), window=3, **settings)


@on_ranks(2)
def test_offloaded_weights_are_fetched_as_for_one_micro_batch(world):
    model = world.compile(Stack(), offload_param="cpu", capture="blocks")

    def fetches(count):
        counting = {"autospec": True, "side_effect": CopyStream.to_device}
        with mock.patch.object(CopyStream, "to_device", **counting) as spy:
            zerograph.accumulate(model, partial(squared, model), [data(0)] * count)
        model.zero_grad()
        return spy.call_count

    fetches(1), fetches(4)
    assert fetches(4) == fetches(1) > 0


@pytest.mark.parametrize("lora", [False, True])
@on_ranks(2)
def test_a_tied_llama_with_checkpointing_and_a_reference_pass(world, lora):
    plain = hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER, tie_word_embeddings=True))
    plain.gradient_checkpointing_enable({"use_reentrant": False})
    if lora:
        adapter = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
        plain = peft.get_peft_model(plain, adapter)

    def loss(model, ids):
        outputs = model(input_ids=ids, labels=ids, use_cache=False)
        if not lora:
            return outputs.loss
        with torch.no_grad(), model.disable_adapter(), capture(False):
            reference = model(input_ids=ids, use_cache=False).logits
        return outputs.loss + (outputs.logits - reference).square().mean()

    batches_of = lambda rank: [tokens(rank, micro) for micro in range(3)]  # noqa: E731
    model, traffic = assert_as_plain(world, plain, loss, batches_of)
    assert zerograph.explain(model).job.group_size == 3
    if not lora:
        assert_sends_as_one(model, traffic, loss, tokens(0))


@on_ranks(2)
def test_each_micro_batch_has_its_own_autocast_beside_a_second_model(world):
    teacher = world.compile(Stack())

    def loss(model, batch):
        with torch.no_grad():
            target = (
                teacher(torch.ones(len(batch), 6)) if model is not plain else targets[len(batch)]
            )
        with torch.autocast("cpu", torch.bfloat16, enabled=len(batch) == 3):
            output = model(batch)
            assert torch.is_autocast_enabled("cpu") == (len(batch) == 3)
        return (output - target).square().mean()

    with capture(False):
        with torch.no_grad():
            targets = {rows: teacher(torch.ones(rows, 6)) for rows in (2, 3, 4)}
        assert_as_plain(world, plain := Stack(), loss, ragged, tolerance=0.02)
    assert not torch.is_autocast_enabled("cpu")


class Dropping(Block):
    def forward(self, x):
        return x + self.down(nn.functional.dropout(self.up(x).tanh(), 0.5))


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(2)
def test_dropout_replays_under_a_checkpoint_and_differs_between_micro_batches(world, reentrant):
    def seeded(model, batch):
        torch.manual_seed(len(batch))
        return squared(model, batch)

    with capture(False):
        model, _ = assert_as_plain(world, Checkpointed(reentrant, Dropping), seeded, ragged)
        unseeded = lambda batch: squared(model, batch)  # noqa: E731
        losses = [x for _ in range(2) for x in zerograph.accumulate(model, unseeded, [data(0)] * 3)]
    assert len({loss.item() for loss in losses}) == 6


class Noting(Block):
    scale, calls = 1.0, 0

    def forward(self, x):
        x = super().forward(x) * self.scale
        self.auxiliary, self.calls = x.square().mean(), self.calls + 1
        return x


@on_ranks(2)
def test_a_loss_left_on_a_module_and_a_switch_that_loss_fn_turns_stay_apart(world):
    def loss(model, batch):
        block = model.blocks[1]
        block.scale = 0.5 if len(batch) == 4 else 1.0
        total = squared(model, batch) + sum(block.auxiliary for block in model.blocks)
        block.scale = 1.0
        return total

    plain = Stack(Noting)
    plain.blocks[1].scale = 1.0
    with capture(False):
        model, _ = assert_as_plain(world, plain, loss, lambda rank: ragged(rank, 5))
    assert zerograph.explain(model).job.group_size == 2
    assert [block.calls for block in model.blocks] == [10] * 4


LOSSES = []


class Reporting(Block):
    def forward(self, x):
        LOSSES.append(x.mean())
        return super().forward(x)


class Remembering(Stack):
    memory = 0

    def forward(self, x):
        x = super().forward(x + self.memory)
        self.memory = x.detach().mean()
        return x


@pytest.mark.parametrize(
    ("build", "what"), [(partial(Stack, Reporting), "a tensor"), (Remembering, "'memory'")]
)
@on_ranks(2)
def test_state_that_cannot_be_kept_apart_raises(world, build, what):
    def loss(batch):
        LOSSES.clear()
        return squared(model, batch) + sum(LOSSES)

    model = world.compile(build())
    with capture(False):
        with pytest.raises(UnsupportedError, match=f"share .*{what}.*group_size=1"):
            zerograph.accumulate(model, loss, ragged(0))
        assert all(parameter.grad is None for parameter in model.parameters())
        assert len(zerograph.accumulate(model, loss, ragged(0), group_size=1)) == 3


def group_size(model):
    return zerograph.explain(model).job.group_size


@on_ranks(2)
def test_a_tensor_that_an_iterator_or_loss_fn_refills_keeps_each_batchs_values(world):
    def refilling(wrap):
        def batches_of(rank):
            static = torch.empty(3, 6)
            batch = wrap(static)
            for micro in range(3):
                static.copy_(data(rank, micro))
                yield batch

        return batches_of

    def staging(model, key, static=torch.empty(3, 6)):  # noqa: B008
        static.numpy()[:] = data(*key).numpy()
        return squared(model, static)

    with capture(False):
        for wrap, unwrap in (
            (lambda x: x, lambda x: x),
            (lambda x: hf.BatchEncoding({"x": [x]}), lambda batch: batch["x"][0]),
            (lambda x: {"x": x.numpy()}, lambda batch: torch.from_numpy(batch["x"])),
        ):
            loss = lambda model, batch, unwrap=unwrap: squared(model, unwrap(batch))  # noqa: E731
            model, _ = assert_as_plain(world, Stack(), loss, refilling(wrap), steps=1)
            assert group_size(model) == 3
        assert_as_plain(world, Stack(), staging, lambda rank: [(rank, i) for i in range(3)], 1)


class Gated(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("gate", torch.ones(()), persistent=False)

    def forward(self, x):
        return super().forward(x) * self.gate


class Gating(Stack):
    """Edits its blocks' buffers in place, with values that depend on the micro-batch."""

    def __init__(self, edit):
        super().__init__(Gated)
        self.edit = edit

    def forward(self, x):
        for block in self.blocks:
            self.edit(block.gate, len(x))
        return super().forward(x)


@on_ranks(2)
def test_buffers_that_are_edited_in_place_stay_apart(world):
    def before(edit):
        def loss(model, batch):
            edit(model.blocks[2].gate, len(batch))
            return squared(model, batch)

        return loss

    def fill(gate, rows):
        gate.fill_(1 / rows)

    def fill_unseen(gate, rows):
        gate.data.fill_(1 / rows)

    def only_for_one(gate, rows):
        if rows == 4:
            gate.data.neg_()

    batches = lambda _: ragged(0, 5)  # noqa: E731
    with capture(False):
        for edit in (fill, fill_unseen):
            assert_as_plain(world, Stack(Gated), before(edit), ragged)
            assert_as_plain(world, Gating(edit), squared, ragged)
        model, _ = assert_as_plain(world, Stack(Gated), squared, batches)
        assert group_size(model) == 5

        plain = Gating(only_for_one)
        model = world.compile(copy.deepcopy(plain))
        with pytest.raises(UnsupportedError, match=r"share the buffer 'blocks\.0\.gate'"):
            zerograph.accumulate(model, partial(squared, model), batches(0))
        assert all(block.gate == 1 for block in model.blocks)
        model.zero_grad()
        losses = zerograph.accumulate(model, partial(squared, model), batches(0))
    torch.testing.assert_close(losses, [squared(plain, batch) for batch in batches(0)])


@on_ranks(2)
def test_batch_norms_statistics_are_the_plain_loops(world):
    plain = nn.Sequential(*(nn.Sequential(Block(), nn.BatchNorm1d(6)) for _ in range(2)))
    model = world.compile(copy.deepcopy(plain))
    with capture(False):
        zerograph.accumulate(model, partial(squared, model), ragged(0))
    for batch in ragged(0):
        plain(batch)
    assert group_size(model) == 3
    torch.testing.assert_close(list(model.buffers()), list(plain.buffers()))


class Noisy(Block):
    def forward(self, x):
        own = torch.rand((), generator=self.generator)
        return super().forward(x) * (np.random.rand() + random.random() + own)


class Seeding(Stack):
    def __init__(self):
        super().__init__(Noisy, depth=2)
        self.generator = torch.Generator()
        for block in self.blocks:
            block.generator = self.generator

    def seed(self, seed):
        np.random.seed(seed)
        random.seed(seed)
        self.generator.manual_seed(seed)

    def forward(self, x, seeds=False):
        if seeds:
            self.seed(len(x))
        return super().forward(x)


@on_ranks(2)
def test_generators_other_than_torchs_default_stay_apart(world):
    def seeded_before(model, batch):
        model.seed(len(batch))
        return squared(model, batch)

    def seeded_inside(model, batch):
        return model(batch, seeds=True).square().mean()

    with capture(False):
        assert_as_plain(world, Seeding(), seeded_before, ragged, tolerance=1e-4)
        model, _ = assert_as_plain(world, Seeding(), seeded_inside, ragged, tolerance=1e-4)
        assert group_size(model) == 3
        losses = zerograph.accumulate(model, partial(squared, model), [data(0)] * 3)
    assert len({loss.item() for loss in losses}) == 3


class Scaling(Checkpointed):
    def forward(self, x):
        for block in self.blocks:
            block.scale = 1 / len(x)
        return super().forward(x)


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(2)
def test_an_attribute_that_the_forward_gives_its_blocks_holds_in_their_recomputation(
    world, reentrant
):
    with capture(False):
        model, _ = assert_as_plain(world, Scaling(reentrant, Noting), squared, ragged)
    assert group_size(model) == 3 and model.blocks[3].scale == 1 / 4


@pytest.mark.parametrize("cause", ["limit", "hook", "alone", "group_size"])
@on_ranks(2)
def test_ranks_agree_on_the_groups_around_the_collectives_of_loss_fn(world, cause):
    def total(rows):
        dist.all_reduce(rows := torch.tensor(rows), group=world.group)
        return rows.item()

    def loss(batch):
        assert total(len(batch)) == 2 * len(batch)
        if cause == "alone" and world.rank and len(batch) == 3:
            model.blocks[0].note = None
        own = squared(model, batch)
        assert total(-len(batch)) == -2 * len(batch)
        return own

    plain = Stack(depth=2)
    limit = "1GiB" if cause == "limit" else None
    model = world.compile(copy.deepcopy(plain), memory_limit=limit, timeout=30)
    if cause == "hook" and world.rank:
        model.register_forward_hook(lambda *_: None)
    most = 2 + world.rank if cause == "group_size" else None
    with capture(False), mock.patch.object(MemoryLimit, "group_size", lambda *_: 2 + world.rank):
        batches = ragged(world.rank, 4)
        zerograph.accumulate(model, loss, batches, group_size=most)
    assert group_size(model) == (1 if cause == "hook" else 2)
    world.mean(lambda rank: sum(squared(plain, batch) for batch in ragged(rank, 4))).backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(whole(ours.grad), theirs.grad)


@pytest.mark.parametrize("settings", [{}, {"stage": 1}], ids=str)
@on_ranks(2)
def test_an_exception_on_one_rank_raises_on_all_in_that_step(world, settings):
    def fail_at(point, batch):
        if (point, len(batch), world.rank) == (where, rows, 1):
            raise KeyError("only here")
        return batch

    def loss(batch):
        own = squared(model, fail_at("before", batch))
        fail_at("after", batch)
        return own

    plain = Stack(depth=2)
    model = world.compile(copy.deepcopy(plain), timeout=30, **settings)
    kind = KeyError if world.rank else RankMismatchError
    with capture(False):
        for where in ("iterator", "before", "after"):  # noqa: B007
            for rows, most in ((2, None), (4, None), (3, 1), (4, 2)):  # noqa: B007
                batches = (fail_at("iterator", batch) for batch in ragged(world.rank))
                with pytest.raises(kind, match="only here"):
                    zerograph.accumulate(model, loss, batches, group_size=most)
                model.zero_grad()
        zerograph.accumulate(model, partial(squared, model), ragged(world.rank))
    world.mean(lambda rank: sum(squared(plain, batch) for batch in ragged(rank))).backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(whole(ours.grad), theirs.grad)


@on_ranks(2)
def test_hooks_see_the_plain_loop(world):
    seen = []
    model = world.compile(Stack())
    model.blocks[0].register_forward_hook(lambda _, inputs, output: seen.append(len(output)))
    model.blocks[3].register_forward_hook(lambda _, inputs, output: seen.append(-len(output)))
    with capture(False):
        zerograph.accumulate(model, lambda batch: squared(model, batch), ragged(0))
    assert seen == [2, -2, 3, -3, 4, -4]


class Failing(Block):
    def forward(self, x):
        if len(x) == 7:
            raise KeyError("seven")
        return super().forward(x)


@pytest.mark.parametrize("where", ["before", "inside", "after"])
@on_ranks(2)
def test_an_exception_reaches_the_caller_and_leaves_the_model_usable(world, where):
    def loss(batch):
        is_failing = len(batch) == 7
        with torch.autocast("cpu"), torch.autograd.graph.save_on_cpu():
            if is_failing and where == "before":
                raise KeyError("seven")
            output = model(batch[: 7 if where == "inside" else 3])
            if is_failing:
                raise KeyError("seven")
        return output.sum()

    plain = Stack()
    plain.blocks[2] = Failing()
    plain.blocks.append(Failing())
    model = world.compile(copy.deepcopy(plain))
    with capture(False):
        with pytest.raises(KeyError, match="seven"):
            zerograph.accumulate(model, loss, [data(0, shape=(n, 6)) for n in (2, 7, 3)])
        assert not torch.is_autocast_enabled("cpu") and torch.is_grad_enabled()
        zerograph.accumulate(model, lambda batch: squared(model, batch), ragged(world.rank))
    world.mean(lambda rank: sum(squared(plain, batch) for batch in ragged(rank))).backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(whole(ours.grad), theirs.grad)


@on_ranks(1)
def test_bad_arguments_are_named(world):
    model = world.compile(Stack())
    with capture(False), pytest.raises(UnsupportedError, match=r"returned shape \(2, 6\)"):
        zerograph.accumulate(model, model, ragged(0))
    with pytest.raises(zerograph.ConfigError, match="group_size"):
        zerograph.accumulate(model, model, [], group_size=0)


@pytest.mark.traces_anew
@pytest.mark.parametrize(
    ("limit", "sizes"), [(None, [8]), ("4.5MiB", range(2, 8)), ("6MiB", [1]), slow("1GiB", [1])]
)
@on_ranks(2)
def test_the_peak_and_the_traffic_are_predicted_and_a_limit_sizes_the_groups(world, limit, sizes):
    settings = {"backend": "eager", "persistence_threshold": 200, "memory_limit": limit}
    model, x = wide()
    with alone_in_the_process(model):
        check_predictions(world, model, x, settings, sizes)


@contextlib.contextmanager
def alone_in_the_process(model):
    """Hide the tensors that earlier tests have left. A limit's margins would grow with them."""
    gc.collect()
    others = cpu_counter().live_bytes() - sum(p.nbytes for p in model.parameters())
    cpu_counter().add_bytes(-others)
    try:
        yield
    finally:
        cpu_counter().add_bytes(others)


def check_predictions(world, model, x, settings, sizes):
    limit = settings["memory_limit"]
    world.compile(model, hostile=False, single_messages=True, **settings)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    shards, traffic = sum(p.to_local().nbytes for p in model.parameters()), {}

    def step():
        zerograph.accumulate(model, lambda x: model(x).sum(), [x] * 8)
        optimizer.step()
        optimizer.zero_grad()

    work = lambda: (step(), step(), traffic.update(counted(model, step)))  # noqa: E731
    peak = shards + window.peak_bytes(work, torch.device("cpu"))
    assert zerograph.explain(model).job.group_size in sizes
    assert limit is None or peak <= parse_bytes(limit)
    rates = "--by-layer --bandwidth 1GB/s --flops 50G --transfers-use-cores"
    predicted = offline(world, "wide", 8, settings, rates)
    assert predicted["memory"]["peak_bytes"] == pytest.approx(peak, rel=0.1)
    if limit == "4.5MiB":
        # Groups and kept units are about equally fast here, so the dump may choose otherwise.
        predicted = zerograph.explain(model, micro_steps=8).to_dict()
    assert predicted["traffic"].items() >= traffic.items()
