"""Ranks that run different things get what one process gets from the mean of their losses."""

import copy
import io
import time

import pytest
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import clip_grad_norm_

import zerograph
from tests.hf.test_transformers import build, loss_of, tokens
from tests.models import Block, BreakInside, Experts, Routed, Stack
from tests.ranks import on_ranks, slow
from tests.world import (
    PARTLY,
    REFUSED,
    capture,
    data,
    micro_loop,
    plain_loop,
    postponing,
    runtime_of,
    whole,
)

both_ways = pytest.mark.parametrize("captured", [True, False], ids=["graph", "eager"])

# For each step, each rank's route.
ROUTES = [
    [(0, 1, 2), (0, 1, 2), (0, 1, 2)],
    [(0, 1, 2), (3, 4), (0, 1, 2)],
    [(3, 4), (2, 1, 1, 0), ()],
]


def routed_loss(model, step, rank, **options):
    return model(data(step, rank), ROUTES[step % 3][rank], **options).square().mean()


@pytest.mark.parametrize("stage", range(4))
@on_ranks(2, 3, seed=1)
def test_towers_heads_orders_and_repeats(world, stage):
    world.check(Routed(), plain_loop(routed_loss), captured=False, stage=stage, window=3)


@pytest.mark.parametrize(("block", "stage"), [(Block, 3), slow(Block, 1), (BreakInside, 3)])
@on_ranks(2)
def test_ranks_that_capture_different_graphs(world, block, stage):
    options = {"stage": stage, "persistence_threshold": 7}
    captured = PARTLY if block is BreakInside else True
    world.check(Routed(block), plain_loop(routed_loss), captured, window=3, **options)


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(3)
def test_layer_drop_under_checkpointing(world, reentrant):
    loop = plain_loop(lambda *key: routed_loss(*key, reentrant=reentrant))
    world.check(Routed(), loop, captured=False, window=3)


class Dropping(Stack):
    def forward(self, x, route):
        for index in route:
            x = self.blocks[index](x)
        return x


@both_ways
@on_ranks(2)
def test_layer_drop_sends_no_more_than_all_layers_do(world, captured):
    def train(model, over_ranks):
        routes = [(0, 2, 3, 5), (1, 2, 4, 5)]
        plain_loop(lambda m, *key: m(data(*key), routes[key[1]]).square().mean(), 1)(
            model, over_ranks
        )
        if over_ranks == world.own:
            traffic = zerograph.explain(model).traffic
            assert traffic["reductions"] == 6 and traffic["all_gathers"] <= 2 * 6, traffic
            # The window, and the unit that is being shadowed.
            assert runtime_of(model).most_buffers <= 3

    world.check(Dropping(depth=6), train, captured)


@pytest.mark.parametrize(
    ("stage", "captured", "leaves"),
    [(0, False, ()), (2, False, ()), (3, False, ()), (3, True, ()), (3, False, [Experts])],
)
@on_ranks(2)
def test_experts_without_tokens_on_some_ranks_or_all(world, stage, captured, leaves):
    def loss(model, step, rank):
        x = data(step, rank)
        x[:, 0] = torch.tensor([[0, 0, 1], [1, 2, 2], [0, 0, 0]][(step + rank) % 3])
        return model(x).square().mean()

    model = nn.Sequential(Experts(), Block())
    world.check(model, plain_loop(loss, lr=0.02), captured, stage=stage, leaf_modules=leaves)
    assert len(runtime_of(model).layout.units) == (2 if leaves else 5)


@on_ranks(2)
def test_one_rank_runs_eagerly_while_the_other_runs_a_graph(world):
    def loss(model, step, rank):
        with capture(rank == step % 2):
            return model(data(step, rank)).square().mean()

    # In the last of the three steps, rank 0 runs the graph.
    world.check(Stack(), plain_loop(loss), captured=True if world.rank == 0 else REFUSED)


@on_ranks(2)
def test_a_rank_that_recompiles_alone_may_take_longer_than_the_timeout(world):
    def loss(model, step, rank):
        return model(data(step, rank, shape=(3 + rank * step, 6))).square().mean()

    def slowly(_):
        time.sleep(4.5 if world.rank == 1 and stepped else 0)

    stepped, loop = [], plain_loop(loss, steps=2)

    def train(model, over_ranks):
        if over_ranks == world.own:
            next(model.parameters()).register_hook(stepped.append)
        return loop(model, over_ranks)

    model = Stack()
    dist.barrier(world.group)
    torch._dynamo.on_compile_start(slowly)
    try:
        world.check(model, train, timeout=3)
    finally:
        torch._dynamo.callback_handler.remove_start_callback(slowly)


def another_submodule_on_each_rank(model, over_ranks, step):
    def loss(rank):
        x = data(step, rank)
        for index in [(1,), (3, 2, 3)][rank]:
            x = model.blocks[index](x)
        return x.square().mean()

    over_ranks(loss).backward()


def uneven_evaluation(model, over_ranks, step):
    def loss(rank):
        x = data(step, rank)
        with torch.no_grad():
            for _ in range(2 * rank):
                x = model(x)
        value = model(x).square().mean()
        if runtime := getattr(model, "_zerograph", None):
            dist.barrier(runtime.zero_state.runtime.communicator.group)
        return value

    over_ranks(loss).backward()


def a_sample_on_one_rank_after_an_evaluation_and_a_checkpoint(model, over_ranks, step):
    with torch.no_grad():
        outputs = [model(data(0))]
        torch.save(model.state_dict(), io.BytesIO())
        outputs += [model(data(1)) for _ in range(dist.get_rank())]
    over_ranks(lambda rank: routed_loss(model, 0, rank)).backward()
    return outputs


def uneven_micro_steps(block):
    def work(model, over_ranks, step):
        compiled = hasattr(model, "no_sync")
        for rank in [dist.get_rank()] if compiled else range(2):
            scale = 1 if compiled else 1 / 2
            with postponing(model, block):
                for micro in range(1 + 2 * rank):
                    (scale * routed_loss(model, step + micro, rank)).backward()
            if block == "no_sync":
                (scale * routed_loss(model, step + 1, rank)).backward()

    work.__name__ = f"uneven_micro_steps_under_{block}"
    return work


def a_gradient_from_before_the_wait(model, over_ranks, step):
    over_ranks(lambda rank: routed_loss(model, 0, rank)).backward()
    with postponing(model, "no_sync"):
        over_ranks(lambda rank: routed_loss(model, 1, rank)).backward()
    over_ranks(lambda rank: routed_loss(model, 2, rank)).backward()


def clipping_what_waits_on_one_rank(model, over_ranks, step):
    with postponing(model, "no_sync"):
        over_ranks(lambda rank: routed_loss(model, 1, rank)).backward()
    return whole(clip_grad_norm_(model.parameters(), 0.1))


def hooks_on_what_one_rank_skips(model, over_ranks, step):
    seen = []
    with (
        model.blocks[1].up.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01)),
        model.blocks[3].up.bias.register_post_accumulate_grad_hook(
            lambda p: seen.append(p.grad + 0)
        ),
    ):
        over_ranks(lambda rank: routed_loss(model, 1 + step % 2, rank)).backward()
    return [whole(gradient) for gradient in seen]


def a_logging_hook_on_one_rank(model, over_ranks, step):
    weight = model.blocks[1].up.weight
    hook = weight.register_hook(lambda g: g * 1) if dist.get_rank() == 0 else None
    for block in ("no_sync", "no_sync", "plain"):
        with postponing(model, block):
            over_ranks(lambda rank: routed_loss(model, 0, rank)).backward()
    if hook:
        hook.remove()


def autograd_grad_in_another_order(model, over_ranks, step):
    loss = over_ranks(lambda rank: model(data(step, rank), [(0, 1), (1, 0)][rank]).square().mean())
    parameters = list(model.blocks[:2].parameters())
    for p, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
        assert p.grad is None or not whole(p.grad).any()
        p.grad = gradient


def a_forward_that_raises_at_different_points(model, over_ranks, step):
    with postponing(model, "no_sync"):
        over_ranks(lambda rank: routed_loss(model, 1, rank)).backward()
    with pytest.raises(IndexError):
        model(data(0), [(9,), (0, 1, 2, 9)][dist.get_rank()])
    if step % 2:
        over_ranks(lambda rank: routed_loss(model, 2, rank)).backward()


LOOPS = {
    work.__name__: work
    for work in (
        another_submodule_on_each_rank,
        uneven_evaluation,
        a_sample_on_one_rank_after_an_evaluation_and_a_checkpoint,
        uneven_micro_steps("no_sync"),
        uneven_micro_steps("coalesce"),
        a_gradient_from_before_the_wait,
        clipping_what_waits_on_one_rank,
        hooks_on_what_one_rank_skips,
        a_logging_hook_on_one_rank,
        autograd_grad_in_another_order,
        a_forward_that_raises_at_different_points,
    )
}


@pytest.mark.parametrize("name", LOOPS)
@on_ranks(2)
def test_loops(world, name):
    def train(model, over_ranks):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.01)
        observed = []
        for step in range(3):
            observed.append(LOOPS[name](model, over_ranks, step))
            optimizer.step()
            optimizer.zero_grad(set_to_none=step != 1)
        return observed

    for options in (
        {"stage": 0},
        {"stage": 1, "persistence_threshold": 7},
        {"stage": 3, "memory_budget": "auto"},
    ):
        world.check(Routed(), train, captured=False, window=3, **options)


class Lookups(Stack):
    def forward(self, x, picks):
        for block, pick in zip(self.blocks, picks, strict=True):
            x = block(x).index_select(0, pick)
        return x


@on_ranks(2)
def test_a_kernel_that_raises_at_different_points_of_one_graph(world):
    def loss(model, step, rank):
        picks = torch.arange(3).repeat(4, 1)
        value = model(data(step, rank), picks.clone()).square().mean()
        picks[3 * rank, 0] = 9
        with pytest.raises((IndexError, RuntimeError), match="out of range"):
            model(data(step, rank), picks)
        return value

    world.check(Lookups(), plain_loop(loss))


@on_ranks(2)
def test_ranks_that_run_different_models(world):
    orders = [(0,), (1,), (1, 0), (0, 1)]
    world.check_two_models(lambda step, rank: orders[step + rank], captured=False)


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks(2)
def test_generate_that_ends_earlier_on_one_rank(world, stage):
    def loss(model, step, rank):
        length = 1 + 3 * ((rank + step) % 2)
        options = {"max_new_tokens": length, "min_new_tokens": length, "do_sample": False}
        text = model.generate(tokens(step, rank), use_cache=True, **options)
        if hasattr(model, "no_sync"):
            dist.barrier(world.group)
        return model(text, labels=text).loss + loss_of(model, step, rank)

    world.check(build("llama"), plain_loop(loss, steps=2), captured=False, stage=stage)


@pytest.mark.parametrize("stage", [0, 1, 2])
@on_ranks(2)
def test_one_rank_evaluates_alone_while_the_other_is_in_a_barrier(world, stage):
    def train(model, over_ranks):
        outputs = []
        for step in range(3):
            if step == 2:
                # Saving takes writable pointers to the shards, and changes nothing.
                torch.save(model.state_dict(), io.BytesIO())
            if world.rank == step % 2:
                with torch.no_grad():
                    outputs += [model(data(0)), model(data(1))]
            dist.barrier(world.group)
            plain_loop(routed_loss, steps=1)(model, over_ranks)
        return outputs

    world.check(Routed(), train, captured=False, stage=stage, persistence_threshold=7)


@on_ranks(3)
def test_an_edit_reaches_an_evaluation_on_a_rank_without_rows_of_it(world):
    reference = Routed()
    reference.first.bias = nn.Parameter(torch.ones(1))
    model = world.compile(copy.deepcopy(reference), stage=2)
    with torch.no_grad(), capture(False):
        for edit in (lambda p: p.data.mul_(2), lambda p: p.fill_(3)):
            edit(model.first.bias), edit(reference.first.bias)
            torch.testing.assert_close(model(data(0)), reference(data(0)))
            dist.barrier(world.group)


@on_ranks(2)
def test_a_local_edit_that_an_evaluation_cannot_know_of_raises_and_reaches_training(world):
    reference = Stack()
    model = world.compile(copy.deepcopy(reference), stage=2)
    match = r"On rank 1, .* old weights.*'blocks\.1\.up\.weight'.*invalidate"
    with capture(False):
        with pytest.raises(zerograph.RankMismatchError, match=match):
            with torch.no_grad():
                reference.blocks[1].up.weight[0] = 3
                if world.rank == 0:
                    model.blocks[1].up.weight.to_local()[0] = 3
                model(data(0))
            model(data(0))
        torch.testing.assert_close(model(data(0)), reference(data(0)))


def drawn_routes(world, routes, block, settings):
    def loss(model, step, micro, rank):
        return model(data(step, micro, rank), routes[step][micro][rank]).square().mean()

    loop = micro_loop(block, loss, steps=2, micro_steps=2, lr=0.1)
    world.check(Routed(), loop, captured=False, window=5, **settings)


drawn_routes.body = drawn_routes


def of_length(length, elements):
    return st.lists(elements, min_size=length, max_size=length)


@settings(max_examples=15, suppress_health_check=list(HealthCheck))
@given(
    routes=of_length(2, of_length(2, of_length(3, st.lists(st.integers(0, 4), max_size=4)))),
    block=st.sampled_from(["plain", "no_sync", "coalesce"]),
    options=st.fixed_dictionaries(
        {
            "stage": st.sampled_from([3, 0, 1, 2]),
            "persistence_threshold": st.sampled_from([0, 7]),
            "memory_budget": st.sampled_from([None, 8000, "1MiB"]),
            "prefetch": st.integers(0, 2),
        }
    ),
)
def test_drawn_sequences_on_real_ranks(ranks, routes, block, options):
    ranks.run(__name__, "drawn_routes", 3, {"routes": routes, "block": block, "settings": options})


@pytest.mark.parametrize("stage", [0, 1, 3])
@on_ranks(2)
def test_bf16_ranks_that_differ(world, stage):
    reference = Routed()
    options = {"stage": stage, "precision": "bf16", "persistence_threshold": 7}
    model = world.compile(copy.deepcopy(reference), **options)
    for trained, over_ranks in ((reference, world.mean), (model, world.own)):
        for step, block in ((1, "no_sync"), (2, "plain")):
            with capture(False), postponing(trained, block):
                over_ranks(lambda rank, m=trained, s=step: routed_loss(m, s, rank)).backward()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None)
        if ours.grad is not None:
            torch.testing.assert_close(whole(ours.grad), theirs.grad, atol=0.01, rtol=0.03)
