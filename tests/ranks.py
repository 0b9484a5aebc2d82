"""Runs test bodies on real ranks, which all tests share: gloo ranks on CPUs, and NCCL ranks."""

import contextlib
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

from tests import hostcuda, overhead, rank_parent, shared_graphs, world

MOST_RANKS = 4
SECONDS_A_TEST = 420
# Tests leave gloo groups behind, each with threads and sockets. Past this, new ranks start.
MOST_THREADS = 200


def collect_seldom():
    """Tracing makes many objects, and at Python's default a tenth of its time is collection."""
    gc.set_threshold(100_000)


def serve(rank, store_path, pipe, device):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    collect_seldom()
    overhead.skip_debug_logs()
    overhead.share_gloo_device()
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
        module, name, size, arguments, shares_graphs = pipe.recv()
        # Tests that collect garbage would go through all that earlier ones have cached.
        gc.collect()
        gc.freeze()
        # The other ranks run too seldom to make up for copying their heaps.
        if rank < 2:
            overhead.use_huge_pages()
        try:
            torch.manual_seed(0)
            sharing = shared_graphs.within(module) if shares_graphs else contextlib.nullcontext()
            with warnings.catch_warnings(), sharing:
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
    """The ranks of one device. `items` are the tests that will run on them."""

    def __init__(self, device, items):
        self.device = device
        modules = sorted({item.module.__name__ for item in items if "ranks" in item.fixturenames})
        context = multiprocessing.get_context("spawn")
        self.to_parent, theirs = context.Pipe()
        arguments = theirs, device, modules, torch.cuda.is_available()
        self.parent = context.Process(target=rank_parent.serve, args=arguments)
        self.parent.start()
        theirs.close()
        self.pids, self.pipes = [], []

    def start(self):
        self.folder = tempfile.TemporaryDirectory()
        pairs = [multiprocessing.Pipe() for _ in range(MOST_RANKS)]
        self.to_parent.send((os.path.join(self.folder.name, "store"), [pair[1] for pair in pairs]))
        self.pids, self.pipes = self.to_parent.recv(), [pair[0] for pair in pairs]
        for _, theirs in pairs:
            theirs.close()

    def stop(self):
        if self.pids:
            self.to_parent.send((None, []))
            self.pids, self.pipes = self.to_parent.recv(), []
            self.folder.cleanup()

    def close(self):
        """End the ranks' parent too."""
        self.stop()
        self.parent.kill()
        self.parent.join()

    def run(self, module, name, size, arguments, shares_graphs=False):
        if not self.pids:
            self.start()
        waiting, outcomes = self.pipes[:size], defaultdict(list)
        failures = outcomes["failed"]
        for pipe in waiting:
            pipe.send((module, name, size, arguments, shares_graphs))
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
        if self.device == "cpu" and psutil.Process(self.pids[0]).num_threads() > MOST_THREADS:
            self.stop()
        if outcomes["skipped"]:
            pytest.skip(outcomes["skipped"][0])


def slow(*values):
    """A case that runs with --exhaustive only."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def _shares_graphs(request):
    marks = {mark.name for mark in request.node.iter_markers()}
    is_exhaustive = request.config.getoption("--exhaustive")
    return "shares_graphs" in marks and "traces_anew" not in marks and not is_exhaustive


def on_ranks(*sizes, seed=0):
    """Run `body(world, ...)` on each of these numbers of ranks. In tests/gpu they are on cuda.

    Without --exhaustive, each case on CPUs draws one of the numbers. If a test's cases miss one
    that they need, give another `seed`.
    """

    def decorate(body):
        @functools.wraps(body)
        def test(request, ranks, size, **arguments):
            ranks.run(body.__module__, body.__name__, size, arguments, _shares_graphs(request))

        names = ["request", "ranks", "size", *list(inspect.signature(body).parameters)[1:]]
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        test.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])
        test.body, test.seed = body, seed
        test.sizes = [size for size in sizes if isinstance(size, int)]
        return pytest.mark.parametrize("size", sizes)(test)

    return decorate
