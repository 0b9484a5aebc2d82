"""The process that starts the shared ranks. It imports and warms up once, and then forks them.

This module must not import torch, which `hostcuda` has to precede.
"""

import contextlib
import gc
import importlib
import multiprocessing

from tests.gpu import spawned
from tests.overhead import on_one_stack_chunk

# Each rank would import these at its first backward graph, or its first symbolic size.
_LOADED_ON_FIRST_USE = "torch._inductor.compile_fx", "networkx", "sympy.tensor.tensor"


def serve(pipe, device, modules, has_gpu):
    """For each message, end the ranks that run, and start one for each pipe in the message."""
    # A process that has asked for a GPU cannot fork.
    context = multiprocessing.get_context("spawn" if has_gpu else "fork")
    if not has_gpu:
        on_one_stack_chunk(_preload, device, modules)
    processes = []
    try:
        while True:
            store_path, pipes = pipe.recv()
            _end(processes)
            processes = [
                context.Process(target=_run_rank, args=(rank, store_path, pipes, device, has_gpu))
                for rank in range(len(pipes))
            ]
            for process in processes:
                process.start()
            for theirs in pipes:
                theirs.close()
            pipe.send([process.pid for process in processes])
    except EOFError:
        _end(processes)


def _end(processes):
    for process in processes:
        process.kill()
        process.join()


def _run_rank(rank, store_path, pipes, device, has_gpu):
    # pytest sees a rank's death as the end of its pipe, which no other rank may hold open.
    for other in pipes[:rank] + pipes[rank + 1 :]:
        other.close()
    if has_gpu and device != "cpu":
        spawned.become_cuda_rank(rank)
    gc.enable()
    ranks = importlib.import_module("tests.ranks")
    on_one_stack_chunk(ranks.serve, rank, store_path, pipes[rank], device)


def _preload(device, modules):
    gc.disable()
    if device != "cpu":
        spawned.become_cuda_rank(0)
    import torch

    torch.set_num_threads(1)
    for module in (*modules, *_LOADED_ON_FIRST_USE):
        # The tests that need the module will report it.
        with contextlib.suppress(Exception):
            importlib.import_module(module)
    # The first trace loads much of the compiler. After a backward, autograd may refuse a fork.
    with torch.no_grad():
        torch.compile(torch.nn.Linear(2, 2), backend="aot_eager")(torch.ones(2))
    torch._dynamo.reset()
    # A full collection would go through all of this each time.
    gc.collect()
    gc.freeze()
