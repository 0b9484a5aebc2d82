"""Ctrl-C, SIGTERM, and a backward that fails on one rank, leave no rank waiting."""

import contextlib
import copy
import itertools
import multiprocessing
import os
import random
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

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


@contextlib.contextmanager
def own_handlers():
    """Leave the rank's process as it was, for the next test."""
    before = {n: signal.getsignal(n) for n in (signal.SIGTERM, signal.SIGUSR1, signal.SIGCHLD)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@pytest.mark.parametrize("seed", range(4))
@on_ranks(2, 3)
def test_a_signal_to_one_rank_gives_a_save_that_resumes_bit_for_bit(world, tmp_path, seed):
    draw, heard = random.Random(seed), []
    victim, number = draw.randrange(world.size), [signal.SIGTERM, signal.SIGUSR1][seed % 2]
    timer = threading.Timer(0.05 * draw.random(), os.kill, (os.getpid(), number))

    def start():
        torch.manual_seed(0)
        model = nn.Sequential(Stack(depth=2), nn.Dropout(0.2))
        model = world.compile(model, stage=seed, timeout=20)
        return model, torch.optim.AdamW(model.parameters(), 0.01)

    def train(model, optimizer, steps):
        for step in steps:
            loss_of(model, step, world.rank).backward()
            optimizer.step()
            optimizer.zero_grad()
            if zerograph.should_stop(model):
                return step + 1
            if world.rank == victim and not timer.ident:
                timer.start()
        return None

    with own_handlers(), capture(False):
        signal.signal(signal.SIGTERM, lambda *_: heard.append(signal.SIGTERM))
        stopped = start()
        done = train(*stopped, itertools.count())
        zerograph.save(tmp_path, *stopped, extra=done)
        assert zerograph.should_stop(stopped[0])
        assert heard == [number] * (world.rank == victim and number == signal.SIGTERM)
        resumed = start()
        assert zerograph.load(tmp_path, *resumed) == done
        assert train(*resumed, range(done, done + 2)) is None
        train(*(whole := start()), range(done + 2))
    weights = (zerograph.full_state_dict(job[0]) for job in (resumed, whole))
    torch.testing.assert_close(*weights, atol=0, rtol=0)


@on_ranks(1)
def test_a_loaders_workers_outlast_the_signal_and_other_children_do_not(world):
    model, fork = world.compile(Stack()), multiprocessing.get_context("fork")
    with own_handlers():
        loader = iter(DataLoader(range(9), num_workers=1, multiprocessing_context=fork))
        next(loader)
        assert not zerograph.should_stop(model)
        (worker,) = multiprocessing.active_children()
        assert os.getpgid(worker.pid) != os.getpgid(0)

        has_started = fork.Event()
        child = fork.Process(target=lambda: (has_started.set(), time.sleep(60)))
        child.start()
        has_started.wait()
        child.terminate()
        child.join(20)
        assert child.exitcode == -signal.SIGTERM

        # A scheduler may signal every process of a job.
        os.kill(os.getpid(), signal.SIGTERM)
        worker.kill()
        worker.join()
        assert zerograph.should_stop(model)
        del loader
