"""`zerograph.metrics`, the name of a slow rank, and `max_skipped_steps`."""

import logging
import math
import socket
import time
import types
from unittest import mock

import pytest
import torch
from torch import nn

import zerograph
from tests.models import BreakInside, Checkpointed, Stack
from tests.ranks import on_ranks, slow
from tests.tokens.batches import DECODER, batch_of, llama
from tests.world import capture, data, loss_of, runtime_of
from zerograph.config.reader import read_config
from zerograph.coordination import stragglers


def totals(model):
    """The tokens and the FLOPs of the steps since the last call, and its whole result."""
    found = zerograph.metrics(model)
    seconds = found["steps"] * found["step_seconds"]
    rates = (found.get(key, 0) for key in ("tokens_per_second", "flops_per_second"))
    return *(round(rate * seconds) for rate in rates), found


def flops_of_llama(model, batch, computed=None):
    """Six for each weight and token, and attention as PaLM's paper counts it."""
    rows, length = batch["input_ids"].shape
    linears = (m for m in model.model.modules() if isinstance(m, nn.Linear))
    blocks = sum(linear.weight.numel() for linear in linears) * (computed or rows * length)
    attention = 2 * DECODER["num_hidden_layers"] * DECODER["hidden_size"] * rows * length**2
    return 6 * (blocks + attention + model.lm_head.weight.numel() * rows * length)


@pytest.mark.parametrize("case", ["padding_free", *map(slow, ["plain", "checkpoints", "limit"])])
@on_ranks(1)
def test_tokens_and_flops_follow_each_batch_without_padding_or_recomputation(world, case):
    model = llama(use_cache=False)
    if case == "checkpoints":
        model.gradient_checkpointing_enable()
    settings = {"padding_free": {"padding_free": True}, "limit": {"memory_limit": "4GiB"}}
    world.compile(model, **settings.get(case, {}))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for length in (12, 14, 17)[: 2 if case == "padding_free" else 3]:
        batch = batch_of((0, 0, 5, 3), (0, 0, 5, length - 6), (0, 1, 4, 3), length=length)
        for _ in range(2):
            model(**batch).loss.backward()
        optimizer.step()
        tokens, flops, found = totals(model)
        assert (found["steps"], tokens) == (1, 2 * (14 + length))
        computed = 14 + length if case == "padding_free" else None
        # The rotary angles are a small product of their own.
        assert flops == pytest.approx(2 * flops_of_llama(model, batch, computed), rel=1e-3)
        assert found["compile_seconds"] > 0 or length > 12
        assert found.keys().isdisjoint(("mfu", "slowest_rank"))


@pytest.mark.parametrize("kind", ["break", "reentrant", "checkpoint"])
@on_ranks(1)
def test_graph_breaks_and_checkpoints_change_no_flops(world, kind):
    model = Stack(BreakInside) if kind == "break" else Checkpointed(kind == "reentrant")
    optimizer = torch.optim.SGD(world.compile(model).parameters(), 0.01)
    loss_of(model, 0).backward()
    with torch.no_grad(), capture(False):
        loss_of(model, 1)
    loss_of(model, 2).backward()
    optimizer.step()
    # Each of 8 layers has three products of 3 x 6 x 7, but for the gradient of the input.
    assert totals(model)[:2] == (0, 2 * (3 * 8 - 1) * 2 * 3 * 6 * 7)


@on_ranks(2)
def test_metrics_cover_the_steps_since_the_last_call_and_leave_out_what_is_unknown(world):
    model = world.compile(Stack())
    halves = (torch.optim.SGD(blocks.parameters(), 0.01) for blocks in model.blocks)
    optimizers, channel = list(halves), runtime_of(model).group_state.coordinator.channel
    assert zerograph.metrics(model).keys().isdisjoint(("step_seconds", "slowest_rank"))
    peaks = []
    for steps, held in ((3, 2**24), (2, 0)):
        start = time.monotonic()
        for step in range(steps):
            torch.ones(held, dtype=torch.uint8)
            with capture(False):
                loss_of(model, step).backward()
            for optimizer in optimizers:
                optimizer.step()
        seconds, exchanges = time.monotonic() - start, channel.watchdog.exchanges
        found = zerograph.metrics(model)
        assert channel.watchdog.exchanges == exchanges
        assert (found["steps"], found["skipped_steps"], found["compile_seconds"]) == (steps, 0, 0)
        assert 0 < found["wait_seconds"] < steps * found["step_seconds"] < seconds + 0.5
        assert found.keys().isdisjoint(("tokens_per_second", "flops_per_second", "mfu"))
        peaks.append(found["peak_bytes"])
    assert peaks[0] - peaks[1] == pytest.approx(2**24, rel=0.01)
    assert zerograph.metrics(model)["steps"] == 0


@pytest.mark.parametrize("place", ["loader", slow("block")])
@on_ranks(3)
def test_a_slow_rank_is_named_once_with_its_host(world, place):
    model = world.compile(Stack(depth=1), hostile=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    lost = []

    def delay(*_):
        """Rank 2 loses 2 s by its own clock before each step, or really sleeps in a block."""
        if world.rank == 2 and place == "loader":
            lost.append(2)
        elif world.rank == 2:
            time.sleep(0.15)

    if place == "block":
        model.blocks[0].register_forward_hook(delay)
    clock = types.SimpleNamespace(monotonic=lambda: time.monotonic() + sum(lost))
    with (
        mock.patch.object(stragglers, "time", clock),
        mock.patch.object(logging.getLogger("zerograph"), "warning") as log,
        capture(False),
    ):
        for step in range(100):
            assert log.call_count == (step >= 50 and world.rank == 0)
            if place == "loader":
                delay()
            loss_of(model, step).backward()
            optimizer.step()
    assert log.call_count == (world.rank == 0)
    assert world.rank or log.call_args[0][0].startswith(f"Rank 2 on host {socket.gethostname()} ")
    assert zerograph.metrics(model)["slowest_rank"] == 2


def test_ranks_that_take_turns_at_being_last_are_not_slow():
    assert stragglers.slowest({0: 5.0, 1: 5.5}, 2) == (1, 0.5)
    assert stragglers.slowest({2: 7.0, 3: 7.0}, 8) == (2, 6.0)


def skipping(world, pattern, **settings):
    """Take a step for each letter, of which an "x" has a NaN on the last rank."""
    model = world.compile(Stack(), **settings)
    optimizer = zerograph.Optimizer(model, torch.optim.AdamW(model.parameters()))
    for step, letter in enumerate(pattern):
        factor = math.nan if letter == "x" and world.rank == world.size - 1 else 1
        with capture(False):
            (factor * model(data(step)).sum()).backward()
        try:
            optimizer.step()
        except zerograph.SkippedStepsError as error:
            return step, str(error), model, optimizer
        optimizer.zero_grad()
    return None, "", model, optimizer


@pytest.mark.filterwarnings("ignore:The gradient of")
@on_ranks(2)
def test_skipped_steps_in_a_row_end_the_job_on_all_ranks(world):
    step, message, model, _ = skipping(world, "xx.xx.xxx.", max_skipped_steps=3)
    assert step == 8 and "'max_skipped_steps' is 3" in message
    assert "that of 'blocks.0.up.weight'" in message
    assert zerograph.metrics(model).items() >= {"steps": 9, "skipped_steps": 7}.items()


@on_ranks(1)
def test_a_hundred_skipped_steps_are_the_most_unless_the_limit_is_off(world):
    assert skipping(world, "x" * 101)[0] == 99
    assert skipping(world, "x" * 101, max_skipped_steps=None)[0] is None
    assert read_config({"zerograph": {"max_skipped_steps": None}}).max_skipped_steps is None
    with pytest.raises(zerograph.ConfigError, match="'max_skipped_steps' is 0"):
        zerograph.Config(max_skipped_steps=0)
