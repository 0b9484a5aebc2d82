"""What a disk's faults, and other jobs in the same folder, do to a job that offloads to files."""

import errno
import gc
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
import torch

import zerograph
from tests.coordination.test_mismatches import weights_stay
from tests.launching import ROOT
from tests.models import Stack
from tests.offload.test_offload import NVME, square
from tests.ranks import on_ranks
from tests.world import capture
from zerograph import OffloadError
from zerograph.offload import files


def trainer(world, model, **settings):
    world.compile(model, hostile=False, **settings)
    optimizer = zerograph.Optimizer(model, torch.optim.AdamW(model.parameters()))

    def step(loss=square):
        optimizer.zero_grad()
        with capture(False):
            loss(model, world.rank).backward()
        optimizer.step()

    step.optimizer = optimizer
    return step


def failing(code, after=0):
    calls = iter(range(10**6))

    def wrap(real):
        def call(*arguments):
            if next(calls) >= after:
                raise OSError(code, os.strerror(code))
            return real(*arguments)

        return call

    return wrap


@on_ranks(2)
def test_a_path_that_will_not_do_is_named_on_all_ranks_before_the_model_changes(world):
    with tempfile.NamedTemporaryFile() as file, tempfile.TemporaryDirectory() as folder:
        model = Stack()
        with pytest.raises(OffloadError, match=r"On rank 1: Cannot make .*/below"):
            world.compile(model, nvme_path=f"{file.name}/below" if world.rank else folder, **NVME)
        assert all(type(parameter) is torch.nn.Parameter for parameter in model.parameters())
        trainer(world, model, nvme_path=f"{folder}/new/folder", **NVME)()


@on_ranks(2)
def test_a_full_disk_changes_nothing_and_the_step_can_be_repeated(world):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        step = trainer(world, model := Stack(), nvme_path=folder, **NVME)
        if world.rank == 1:
            patch.setattr(os, "posix_fallocate", failing(errno.ENOSPC)(os.posix_fallocate))
        message = r"On rank 1: Cannot reserve .*\.offload: No space left.* changed nothing"
        with weights_stay(model), pytest.raises(OffloadError, match=message):
            step()
        gc.collect()
        assert not os.listdir(folder) and not any(step.optimizer.state.values())
        patch.undo()
        step()
        assert {float(state["step"]) for state in step.optimizer.state.values()} == {1}


@pytest.mark.parametrize("setting", ["offload_optimizer", "offload_param"])
@on_ranks(2)
def test_a_file_that_is_cut_short_is_named(world, setting):
    with tempfile.TemporaryDirectory() as folder:
        step = trainer(world, model := Stack(), nvme_path=folder, **{setting: "nvme"})
        step()
        before = zerograph.full_state_dict(model)
        if world.rank == 1:
            os.truncate(next(Path(folder).iterdir()), 4096)
        for _ in range(2):
            with pytest.raises(zerograph.ZerographError, match=r"\.offload ends at byte"):
                step()
        if setting == "offload_optimizer":
            torch.testing.assert_close(zerograph.full_state_dict(model), before, atol=0, rtol=0)


@pytest.mark.parametrize("call", ["preadv", "pwritev"])
@on_ranks(2)
def test_a_step_that_fails_half_way_passes_for_nothing(world, call):
    with tempfile.TemporaryDirectory() as folder:
        step = trainer(world, model := Stack(), nvme_path=folder, **NVME)
        step()
        with pytest.MonkeyPatch.context() as patch:
            if world.rank == 1:
                patch.setattr(os, call, failing(errno.EIO, after=12)(getattr(os, call)))
            with pytest.raises(OffloadError, match=r"On rank 1: Cannot .*\.offload: Input/output"):
                step()
        optimizer = step.optimizer
        for use in (
            step,
            optimizer.step,
            optimizer.state_dict,
            lambda: zerograph.full_state_dict(model),
        ):
            with pytest.raises(OffloadError, match="applied only in part"):
                use()


@on_ranks(1)
def test_state_in_files_is_not_resident_and_goes_with_the_model(world):
    def mapped():
        maps = psutil.Process().memory_maps()
        return sum(each.rss for each in maps if each.path.startswith(folder))

    with tempfile.TemporaryDirectory() as folder:
        settings = {**NVME, "offload_param": "nvme", "nvme_path": folder}
        steps = [trainer(world, Stack(hidden=5000), **settings) for _ in range(2)]
        for step in (*steps, *steps):
            step()
        assert len(os.listdir(folder)) == 4 and mapped() == 0
        assert sum(path.stat().st_size for path in Path(folder).iterdir()) > 2 * 12 * 4 * 65_000
        del steps, step
        gc.collect()
        assert not os.listdir(folder)


@pytest.mark.processes
def test_a_killed_jobs_files_go_at_the_next_start_and_a_living_ones_stay(tmp_path):
    script = f"""
import pathlib, torch
from zerograph.offload.files import Folder
kept = Folder(pathlib.Path({str(tmp_path)!r})).reserve([((9,), torch.float32)])
print(flush=True)
input()
"""
    (tmp_path / "notes.txt").touch()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, **pipes) as job:
        job.stdout.readline()
        files.Folder(tmp_path).prepare()
        assert len(os.listdir(tmp_path)) == 2
        job.send_signal(signal.SIGKILL)
    assert len(os.listdir(tmp_path)) == 2
    files.Folder(tmp_path).prepare()
    assert os.listdir(tmp_path) == ["notes.txt"]
