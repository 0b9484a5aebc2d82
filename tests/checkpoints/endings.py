"""Jobs of three ranks that end badly: `endings.py FOLDER ENDING...`.

Each rank writes its standard error to `FOLDER/ENDING/RANK.log`. Standard output gets each job's
exit statuses and seconds. Forking saves the ranks' imports.
"""

import atexit
import json
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import torch
import torch._dynamo
import torch.distributed as dist

import zerograph
from tests.launching import free_port
from tests.models import Stack
from zerograph.checkpoint import writing

RANKS, TIMEOUT = 3, 200


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def save_in_background(model, folder, write_part=None):
    zerograph.save(folder / "job", model, extra="old")
    if write_part is not None:
        writing.write_part = write_part
    return zerograph.save(folder / "job", model, extra="new", background=True)


def failed_save(model, folder, rank):
    full_disk = mock.Mock(side_effect=OSError("The disk is full"))
    atexit.register(print, "The script's exit handler has run.", file=sys.stderr)
    return save_in_background(model, folder, full_disk if rank == 1 else None)


def failed_save_in_a_worker(model, folder, rank):
    """The workers of `multiprocessing` end without Python's usual exit."""
    failed_save(model, folder, rank)


def failed_save_that_is_caught(model, folder, rank):
    try:
        failed_save(model, folder, rank).wait()
    except zerograph.CheckpointError:
        return
    raise AssertionError("the save has not failed")


def sound_save(model, folder, rank):
    """The script ends first, and the first rank takes the store with it."""
    save_in_background(model, folder)
    dist.destroy_process_group()


def death_in_a_save(model, folder, rank):
    save_in_background(model, folder, die if rank == 2 else None)


def death_in_a_forward(model, folder, rank):
    """Rank 1 is no neighbour of rank 2 in the tree, and rank 0 is busy with something else."""
    with torch.compiler.set_stance("force_eager"):
        model(torch.ones(3, 6)).sum().backward()
        interruption = {0: lambda *_: time.sleep(4), 1: lambda *_: time.sleep(0.3), 2: die}[rank]
        model.blocks[0].register_forward_hook(interruption)
        model(torch.ones(3, 6))


def run_rank(ending, folder, rank, port):
    os.dup2(os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT), 2)
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=RANKS)
    config = zerograph.Config(backend="eager", timeout=TIMEOUT, persistence_threshold=0)
    globals()[ending](zerograph.compile(Stack(), config), folder, rank)


def run_job(ending, folder):
    port = free_port()
    if ending.endswith("worker"):
        fork = multiprocessing.get_context("fork").Process
        workers = [fork(target=run_rank, args=(ending, folder, r, port)) for r in range(RANKS)]
        for worker in workers:
            worker.start()
        return [worker.join() or worker.exitcode for worker in workers]
    children = []
    for rank in range(RANKS):
        if not (child := os.fork()):
            run_rank(ending, folder, rank, port)
            sys.exit()
        children.append(child)
    return [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]


if __name__ == "__main__":
    for ending in sys.argv[2:]:
        (folder := Path(sys.argv[1], ending)).mkdir()
        start = time.monotonic()
        print(json.dumps([run_job(ending, folder), time.monotonic() - start]), flush=True)
