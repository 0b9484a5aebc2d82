"""`no_sync` and `coalesce_grad_reduction`: fewer reductions, and the results of one process."""

import contextlib
import copy

import pytest
import torch
from torch._dynamo.utils import counters
from torch.nn.utils import clip_grad_norm_

import zerograph
from tests.models import Awkward, BreakInside, Checkpointed, Stack
from tests.ranks import on_ranks, slow
from tests.world import PARTLY, capture, data, micro_loop, postponing, runtime_of, whole
from zerograph.capture.lowering import KernelCache
from zerograph.tensors.sharded_tensor import ShardedTensor

pytestmark = pytest.mark.shares_graphs

BLOCKS = ["no_sync", "coalesce"]
ROOM = {"memory_budget": "1MiB"}


def reductions(model):
    return runtime_of(model).communicator.traffic.reductions


def backward(model, over_ranks, *key):
    over_ranks(lambda rank: model(data(*key, rank)).square().mean()).backward()


@pytest.mark.parametrize("captured", [True, False], ids=["graph", "eager"])
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@on_ranks(1, 2, 3, seed=2)
def test_a_block_reduces_each_unit_once_however_many_backwards(world, stage, captured):
    for micro_steps in (1, 4):
        loop = micro_loop("coalesce", micro_steps=micro_steps, clip=0.5)
        model = world.check(Stack(), loop, captured, stage=stage, persistence_threshold=7)
        assert reductions(model) == 3 * 5


@pytest.mark.parametrize(
    ("stage", "budget", "per_step"),
    [(0, None, 4), (1, None, 4), (2, None, 12), (3, None, 12), (2, "1MiB", 4)],
)
@on_ranks(2)
def test_no_sync_waits_as_far_as_stage_and_budget_allow(world, stage, budget, per_step):
    loop = micro_loop("no_sync", clip=0.5)
    model = world.check(Stack(), loop, stage=stage, memory_budget=budget)
    assert reductions(model) == 3 * per_step


@on_ranks(2)
def test_with_a_budget_as_many_wait_as_fit(world):
    default = zerograph.explain(world.compile(Stack())).plan
    block = sum(parameter.nbytes for parameter in Stack(depth=1).parameters())
    budget = sum(default.shares) + 2 * block
    model = world.check(Stack(), micro_loop("coalesce", micro_steps=4), memory_budget=budget)
    assert reductions(model) == 3 * (2 + 2 * 4)


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("stage", [1, 2, 3])
@on_ranks(2)
def test_reentrant_checkpointing(world, stage, block):
    model = Checkpointed(reentrant=True, block=BreakInside)
    model = world.check(model, micro_loop(block, clip=0.5), PARTLY, stage=stage, **ROOM)
    assert reductions(model) == 3 * 4


@pytest.mark.parametrize("threshold", [slow(0), 7])
@on_ranks(3)
def test_awkward_parameters(world, threshold):
    loop = micro_loop("coalesce", lr=0.1)
    world.check(Awkward(), loop, window=3, persistence_threshold=threshold)


@pytest.mark.parametrize("stage", [0, 1, 3])
@on_ranks(2)
def test_bf16_gradients_add_up_in_fp32_as_they_do_unfused(world, stage):
    settings = {"stage": stage, "precision": "bf16", "persistence_threshold": 7}
    original, weights = Stack(), []
    for block in ("plain", "coalesce"):
        model = world.compile(copy.deepcopy(original), **settings)
        with capture(False):
            micro_loop(block, steps=1, micro_steps=6)(model, world.own)
        weights.append(zerograph.full_state_dict(model))
    torch.testing.assert_close(*weights, atol=1e-7, rtol=1e-6)


@pytest.mark.traces_anew
@on_ranks(2)
def test_all_ways_to_step_share_their_graphs_and_kernels(world):
    model = world.compile(Stack(), memory_budget=7000)
    micro_loop("plain", steps=1)(model, world.own)
    graphs = counters["stats"]["unique_graphs"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(KernelCache, "_build", lambda *_: pytest.fail("a kernel is built"))
        for block in (*BLOCKS, "plain"):
            micro_loop(block, steps=1)(model, world.own)
    assert counters["stats"]["unique_graphs"] == graphs


def two_blocks(model, over_ranks, optimizer):
    for block in range(2):
        with postponing(model, "coalesce"):
            backward(model, over_ranks, block, 0)
            backward(model, over_ranks, block, 1)


def an_empty_block(model, over_ranks, optimizer):
    backward(model, over_ranks, 0)
    with postponing(model, "coalesce"):
        pass


def an_exception_between_backwards(model, over_ranks, optimizer):
    with pytest.raises(ArithmeticError), postponing(model, "coalesce"):
        backward(model, over_ranks, 0)
        backward(model, over_ranks, 1)
        raise ArithmeticError
    assert {type(p.grad) for p in model.parameters()} <= {ShardedTensor, torch.Tensor}


def an_exception_in_a_backward(model, over_ranks, optimizer):
    def fail(_):
        raise ArithmeticError

    def failing_loss(rank):
        output = model(data(rank))
        output.register_hook(fail)
        return output.sum()

    with pytest.raises(ArithmeticError), postponing(model, "coalesce"):
        backward(model, over_ranks, 0)
        over_ranks(failing_loss).backward()
    backward(model, over_ranks, 1)


def no_backward_outside(model, over_ranks, optimizer):
    with postponing(model, "no_sync"), postponing(model, "no_sync"):
        backward(model, over_ranks, 0)
        backward(model, over_ranks, 1)


def clipping_what_still_waits(model, over_ranks, optimizer):
    no_backward_outside(model, over_ranks, optimizer)
    return whole(clip_grad_norm_(model.parameters(), 0.5))


def reading_what_still_waits(model, over_ranks, optimizer):
    no_backward_outside(model, over_ranks, optimizer)
    gradient = model.blocks[1].up.weight.grad
    assert (gradient.shape, gradient.dtype) == ((7, 6), torch.float32)
    return whole(gradient) + 0


def dropping_a_bad_batch(model, over_ranks, optimizer):
    for clear in (
        optimizer.zero_grad,
        lambda: model.zero_grad(set_to_none=False),
        lambda: torch.optim.SGD(model.parameters(), foreach=True).zero_grad(set_to_none=False),
    ):
        backward(model, over_ranks, 5)
        no_backward_outside(model, over_ranks, optimizer)
        clear()
        backward(model, over_ranks, 2)
        optimizer.step()


def a_penalty_on_the_weights(model, over_ranks, optimizer):
    def penalty():
        return 0.1 * whole(model.blocks[1].up.weight.square().sum())

    with postponing(model, "coalesce"):
        for micro in range(2):
            loss = over_ranks(lambda rank, micro=micro: model(data(micro, rank)).square().mean())
            (loss + penalty()).backward()
        penalty().backward()


def hooks_and_autograd_grad(model, over_ranks, optimizer):
    with postponing(model, "coalesce"):
        backward(model, over_ranks, 0)
        with model.blocks[1].up.weight.register_hook(lambda gradient: 2 * gradient):
            backward(model, over_ranks, 1)
        loss = over_ranks(lambda rank: model(data(2, rank)).square().mean())
        return whole(*torch.autograd.grad(loss, [model.blocks[2].down.weight]))


def the_last_backward_uses_less(model, over_ranks, optimizer):
    no_backward_outside(model, over_ranks, optimizer)
    backward(model.blocks[2], over_ranks, 2)
    assert {type(p.grad) for p in model.parameters()} <= {ShardedTensor, torch.Tensor}


def forward_and_backward_on_either_side(model, over_ranks, optimizer):
    before = over_ranks(lambda rank: model(data(0, rank)).square().mean())
    with postponing(model, "coalesce"):
        before.backward()
        inside = over_ranks(lambda rank: model(data(1, rank)).square().mean())
    inside.backward()


def a_gradient_that_is_the_users_tensor(model, over_ranks, optimizer):
    seed = torch.ones(6)
    with postponing(model, "coalesce"):
        for _ in range(3):
            model(data(0, shape=(6,))).backward(seed)
            seed /= 2
    return seed


@pytest.mark.parametrize(
    "work",
    [
        two_blocks,
        an_empty_block,
        an_exception_between_backwards,
        an_exception_in_a_backward,
        no_backward_outside,
        clipping_what_still_waits,
        reading_what_still_waits,
        dropping_a_bad_batch,
        a_penalty_on_the_weights,
        hooks_and_autograd_grad,
        the_last_backward_uses_less,
        forward_and_backward_on_either_side,
        a_gradient_that_is_the_users_tensor,
    ],
)
@pytest.mark.parametrize("captured", [True, False], ids=["graph", "eager"])
@on_ranks(2)
def test_loops(world, work, captured):
    def train(model, over_ranks):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        observed = []
        for step in range(3):
            observed.append(work(model, over_ranks, optimizer))
            optimizer.step()
            optimizer.zero_grad(set_to_none=step == 0)
        return observed

    world.check(Stack(), train, captured, **ROOM, persistence_threshold=7)
    for settings in () if captured else ({"stage": 0}, {"stage": 1}, {"memory_budget": 6500}):
        world.check(Stack(), train, captured=False, **settings)


@on_ranks(2)
def test_a_step_inside_a_block_and_nesting_raise_and_lose_nothing(world):
    def train(model, over_ranks):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        unrelated = torch.optim.SGD([torch.zeros(1, requires_grad=True)])

        def refused(match):
            compiled = over_ranks == world.own
            return (
                pytest.raises(zerograph.UnsupportedError, match=match)
                if compiled
                else contextlib.nullcontext()
            )

        for outer, inner in (BLOCKS, BLOCKS[::-1], ["coalesce"] * 2):
            with postponing(model, outer):
                backward(model, over_ranks, 0)
                with refused("cannot be nested"), postponing(model, inner):
                    pass
                unrelated.step()
                if outer == "coalesce" and over_ranks == world.own:
                    with refused("Step after the block"):
                        optimizer.step()
        optimizer.step()

    world.check(Stack(), train, captured=False, stage=1)


@on_ranks(2)
def test_a_waiting_gradient_that_was_taken_away_cannot_be_mistaken_for_the_mean(world):
    model = world.compile(Stack(), stage=1)
    with capture(False), model.no_sync():
        backward(model, world.own, 0)
    taken = model.blocks[0].up.weight.grad
    model.zero_grad()
    assert "UnreducedGrad" in repr(taken) and reductions(model) == 0
    with pytest.raises(zerograph.UnsupportedError, match="while its reduction was postponed"):
        taken.norm()
