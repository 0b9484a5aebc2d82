"""Runs test bodies on real ranks, which all tests share: gloo ranks on CPUs, and NCCL ranks."""

import functools
import gc
import importlib
import inspect
import multiprocessing
import multiprocessing.connection
import os
import tempfile
import traceback
import warnings
from collections import defaultdict
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist

from tests import hostcuda, world
from tests.gpu import spawned

MOST_RANKS = 4
SECONDS_A_TEST = 420
# Tests leave gloo groups behind, whose threads poll. Past this, new ranks take less time.
MOST_THREADS = 100


def collect_seldom():
    """Tracing makes many objects, and at Python's default a tenth of its time is collection."""
    gc.set_threshold(100_000)


def serve(rank, store_path, pipe, device="cpu"):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    collect_seldom()
    world.DEVICE = torch.device(device)
    dist.init_process_group(
        "gloo" if device == "cpu" else "nccl",
        store=dist.FileStore(store_path, MOST_RANKS),
        rank=rank,
        world_size=MOST_RANKS,
        timeout=timedelta(seconds=SECONDS_A_TEST),
    )
    groups = {size: dist.new_group(list(range(size))) for size in range(1, MOST_RANKS + 1)}
    while True:
        module, name, size, arguments = pipe.recv()
        # Tests that collect garbage would go through all that earlier ones have cached.
        gc.collect()
        gc.freeze()
        try:
            torch.manual_seed(0)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", FutureWarning)
                body = getattr(importlib.import_module(module), name).body
                body(world.World(groups[size]), **arguments)
            if hostcuda.library is not None:
                hostcuda.device.assert_no_race()
            pipe.send(("passed", None))
        except pytest.skip.Exception as skip:
            pipe.send(("skipped", skip.msg))
        except BaseException:
            pipe.send(("failed", f"rank {rank} of {size}:\n{traceback.format_exc()}"))


class Ranks:
    def __init__(self, device):
        self.device = device
        self.processes, self.pipes = [], []

    def start(self):
        context, target = multiprocessing.get_context("spawn"), spawned.serve_on_cuda
        if self.device == "cpu":
            context, target = multiprocessing.get_context("forkserver"), serve
            context.set_forkserver_preload(["tests.preloaded"])
        self.folder = tempfile.TemporaryDirectory()
        for rank in range(MOST_RANKS):
            ours, theirs = context.Pipe()
            arguments = rank, os.path.join(self.folder.name, "store"), theirs
            self.processes.append(context.Process(target=target, args=arguments))
            self.processes[-1].start()
            theirs.close()
            self.pipes.append(ours)

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        if self.processes:
            self.folder.cleanup()
        self.processes, self.pipes = [], []

    def run(self, module, name, size, arguments):
        if not self.processes:
            self.start()
        waiting, outcomes = self.pipes[:size], defaultdict(list)
        failures = outcomes["failed"]
        for pipe in waiting:
            pipe.send((module, name, size, arguments))
        while waiting:
            ready = multiprocessing.connection.wait(waiting, 3 if failures else SECONDS_A_TEST)
            if not ready:
                break
            for pipe in ready:
                waiting.remove(pipe)
                try:
                    outcome, message = pipe.recv()
                except EOFError:
                    outcome, message = "failed", "a rank died"
                outcomes[outcome].append(message)
        if waiting or failures:
            # Messages may be left on their way, which the next test must not receive.
            self.stop()
            pytest.fail(failures[0] if failures else "the ranks hang", pytrace=False)
        if (
            self.device == "cpu"
            and psutil.Process(self.processes[0].pid).num_threads() > MOST_THREADS
        ):
            self.stop()
        if outcomes["skipped"]:
            pytest.skip(outcomes["skipped"][0])


def slow(*values):
    """A case that runs with --exhaustive only."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def on_ranks(*sizes):
    """Run `body(world, ...)` on each of these numbers of ranks. In tests/gpu they are on cuda."""

    def decorate(body):
        @functools.wraps(body)
        def test(ranks, size, **arguments):
            ranks.run(body.__module__, body.__name__, size, arguments)

        names = ["ranks", "size", *list(inspect.signature(body).parameters)[1:]]
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        test.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])
        test.body = body
        return pytest.mark.parametrize("size", sizes)(test)

    return decorate
