"""Ctrl-C, and a backward that fails on one rank, leave no rank waiting."""

import copy
import os
import random
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

import zerograph
from tests.models import Stack
from tests.ranks import on_ranks
from tests.world import capture, data, loss_of, plain_loop


def compile_in_the_foreground(world, model, **settings):
    """A job that a shell has put in the background starts with SIGINT ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    return world.compile(model, **settings)


def interrupt():
    os.kill(os.getpid(), signal.SIGINT)


@pytest.mark.parametrize("stage", [1, 3])
@on_ranks(2)
def test_a_save_after_ctrl_c_holds_the_last_whole_step(world, tmp_path, stage):
    plain = Stack()
    model = compile_in_the_foreground(world, copy.deepcopy(plain), stage=stage, timeout=20)
    optimizer, done = torch.optim.SGD(model.parameters(), lr=0.01, weight_decay=0.01), 0
    draw = random.Random(world.rank)

    def step():
        loss = loss_of(model, done, world.rank)
        loss.backward()
        dist.all_reduce(loss.detach(), group=world.group)
        optimizer.step()
        optimizer.zero_grad()

    with capture(False):
        for _ in range(8):
            try:
                step()
                done += 1
                # The signal reaches each rank at another point of its step.
                timer = threading.Timer(0.02 * draw.random(), interrupt)
                timer.start()
                while True:
                    step()
                    done += 1
            except KeyboardInterrupt:
                zerograph.save(tmp_path, model, optimizer, extra=done)
                timer.join()
    resumed = world.compile(Stack(), stage=stage)
    plain_loop(steps=zerograph.load(tmp_path, resumed), lr=0.01)(plain, world.mean)
    torch.testing.assert_close(zerograph.full_state_dict(resumed), plain.state_dict())


@on_ranks(2)
def test_ctrl_c_ends_a_wait_outside_the_training_loop_and_a_second_one_is_immediate(world):
    model = compile_in_the_foreground(world, Stack())
    with capture(False):
        loss_of(model, 0).backward()
    with pytest.raises(KeyboardInterrupt):
        interrupt()
        time.sleep(60)
    zerograph.barrier(model)
    interrupt()
    with pytest.raises(KeyboardInterrupt):
        interrupt()
    zerograph.barrier(model)
    with capture(False):
        loss_of(model, 0).backward()


@pytest.mark.parametrize("captured", [True, False])
@on_ranks(2)
def test_all_ranks_can_skip_a_batch_that_one_runs_out_of_memory_on(world, captured):
    def run_out(gradient):
        raise torch.OutOfMemoryError("CUDA out of memory")

    def train(model, over_ranks):
        if over_ranks == world.own:
            hidden = model.blocks[0](data(0))
            if world.rank == 1:
                hidden.register_hook(run_out)
            failed = torch.zeros(1)
            try:
                model(hidden).sum().backward()
            except (torch.OutOfMemoryError, zerograph.RankMismatchError):
                failed += 1
            dist.all_reduce(failed, group=world.group)
            assert failed == world.size
            model.zero_grad()
        return plain_loop()(model, over_ranks)

    world.check(Stack(), train, captured, timeout=10)
