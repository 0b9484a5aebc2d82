"""Reads, edits and uses outside a forward, with the shards on the device or offloaded."""

from functools import partial

import pytest
import torch

import zerograph
from tests.coordination import test_edits
from tests.gpu.watching import host_waits
from tests.models import Stack
from tests.ranks import on_ranks, slow
from tests.tensors import test_autograd, test_ops
from tests.world import capture, data, loss_of, plain_loop

pytestmark = pytest.mark.shares_graphs


@pytest.mark.parametrize("settings", [{"stage": 2}, {"stage": 3, "offload_param": "cpu"}], ids=str)
@on_ranks(2)
def test_reads_and_edits(world, settings):
    model, plain = test_ops.pair(world, **settings)
    for way_in in (test_ops.WAYS_IN[0], test_ops.WAYS_IN[-1]):
        for op in (*test_ops.READS, *test_ops.EDITS, *test_ops.MATRIX_EDITS[:8]):
            with torch.no_grad():
                found = test_ops.both(model, plain, "blocks.1.up.weight", way_in, op)
            if op in test_ops.READS:
                torch.testing.assert_close(*found, **test_ops.CLOSE)
    test_ops.assert_alike(model, plain)


@pytest.mark.parametrize("stage", [0, 3])
@on_ranks(2)
def test_uses_outside_a_forward(world, stage):
    for use in ("a method", "chunks", "one and a penalty"):
        train = plain_loop(test_autograd.loss_with(use), steps=2)
        world.check(test_autograd.Net(), train, captured=False, stage=stage)


@on_ranks(2)
def test_uses_of_offloaded_masters_under_autograd(world):
    for use in ("a method", "a penalty", "an in-place sum"):
        model, plain = test_ops.pair(world, test_autograd.Net, offload_param="cpu")
        world.own(partial(test_autograd.loss_with(use), model, 1)).backward()
        world.mean(partial(test_autograd.loss_with(use), plain, 1)).backward()
        test_ops.assert_alike(model, plain)


def fused_sgd(tensors):
    gradients = [torch.ones_like(tensor) for tensor in tensors]
    options = {"weight_decay": 0, "momentum": 0, "lr": 0.1, "dampening": 0, "nesterov": False}
    torch._fused_sgd_(tensors, gradients, [], **options, maximize=False, is_first_step=False)


WAYS_TO_THE_WEIGHTS = [
    lambda model: list(model.parameters()),
    lambda model: [p.data for p in model.parameters()],
    lambda model: [p.detach() for p in model.parameters()],
    lambda model: list(model.state_dict().values()),
    lambda model: [getattr(p, "to_local", p.detach)().data for p in model.parameters()],
]


@pytest.mark.parametrize(
    "settings", [{"stage": 0}, {"stage": 2}, {"stage": 3, "memory_budget": "1MiB"}], ids=str
)
@on_ranks(2)
def test_a_forward_sees_what_kernels_for_lists_have_written(world, settings):
    model, plain = world.compile(Stack(), precision="bf16", **settings), Stack()
    optimizer = zerograph.Optimizer(model, torch.optim.AdamW(model.parameters()))
    x = data(1).bfloat16()
    for kernel in (lambda tensors: torch._foreach_mul_(tensors, 0.7), fused_sgd):
        for position, way_in in enumerate(WAYS_TO_THE_WEIGHTS):
            with capture(False):
                loss_of(model, world.rank).backward()
                optimizer.step()
                optimizer.zero_grad()
                with torch.no_grad():
                    # Once right after a step, which may have cast the weights, and once later.
                    for _ in range(2):
                        kernel(way_in(model))
                        found = model(x)
                        plain.float().load_state_dict(zerograph.full_state_dict(model))
                        expected = plain.to(world.device, torch.bfloat16)(x)
                        assert torch.equal(found, expected), (kernel, position)


@pytest.mark.parametrize("stage", [0, 2, 3])
@on_ranks(2)
def test_comparing_edits_makes_no_steady_step_wait_for_the_device(world, stage):
    model, _ = test_edits.pair(world, stage=stage, precision="bf16")
    optimizer, batch = torch.optim.AdamW(model.parameters(), fused=True), data(0).bfloat16()

    def step():
        model(batch).float().square().mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        optimizer.zero_grad()

    with capture(False):
        step()
        assert [host_waits(step) for _ in range(2)] == [0, 0]


@on_ranks(2)
def test_a_write_without_a_trace_on_one_rank_reaches_no_first_forward_and_no_save(world):
    model, plain = test_edits.pair(world, stage=0)
    for use in (lambda: loss_of(model, 0), lambda: zerograph.full_state_dict(model)):
        if world.rank == 0:
            fused_sgd([model.blocks[1].up.weight.data])
        with capture(False):
            with pytest.raises(zerograph.RankMismatchError, match=test_edits.NAME):
                use()
            model.load_state_dict(plain.state_dict())
            plain_loop(steps=2)(model, world.own)


@pytest.mark.parametrize("stage", [slow(0), 3])
@on_ranks(2)
def test_edits_that_differ_by_rank_raise(world, stage):
    test_edits.test_edits_of_a_parameter_that_differ_raise_until_it_is_overwritten.body(
        world, stage
    )
    test_edits.test_edits_of_gradients_that_differ_raise_before_the_step.body(world, stage)
