"""Whatever is wrong with a checkpoint, or happens to a save, is named and loses nothing."""

import errno
import functools
import json
import os
import pickle
import random
import resource
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import zerograph
from tests.checkpoints.jobs import Job
from tests.launching import python
from tests.models import Block, Stack
from tests.ranks import on_ranks
from zerograph import CheckpointError
from zerograph.checkpoint.folders import Manifest, Seal, index_name


def on_first(world, change):
    dist.barrier(world.group)
    if world.rank == 0:
        change()
    dist.barrier(world.group)


def assert_refused(job, path, match, *parts):
    before = job.everything(), torch.get_rng_state().tolist()
    with pytest.raises(CheckpointError, match=match):
        zerograph.load(path, *(parts or job.parts))
    assert (job.everything(), torch.get_rng_state().tolist()) == before


@on_ranks(2)
def test_any_damage_to_any_file_is_named_and_changes_nothing(world, tmp_path):
    job, draw = Job(world, make=Block).train(1), random.Random(0)
    zerograph.save(tmp_path, *job.parts)
    job.train(1)
    paths = sorted(path for path in tmp_path.rglob("*") if path.is_file())
    assert len(paths) == 6
    for path in paths:
        good = path.read_bytes()
        damages = [lambda path=path, good=good: path.write_bytes(good[:-1]), path.unlink]
        for place in (0, len(good) - 1, draw.randrange(len(good))):
            bad = bytearray(good)
            bad[place] ^= 1 << draw.randrange(8)
            damages.append(lambda path=path, bad=bad: path.write_bytes(bad))
        for damage in damages:
            on_first(world, damage)
            assert_refused(job, tmp_path, path.name)
            on_first(world, lambda path=path, good=good: path.write_bytes(good))
    zerograph.load(tmp_path, *job.parts)


def drop_a_chunk(chunks):
    del chunks[next(key for key in chunks if key.endswith("up.weight"))]


def inflate(chunks):
    chunk = next(c for key, (c,) in chunks.items() if key.startswith("rank-1.") and c["shape"])
    chunk["shape"] = chunk["sizes"] = [10**12]


def change(field, by):
    def edit(chunks):
        (chunk,) = chunks[[key for key in chunks if key.endswith("down.weight")][-1]]
        if field in ("offsets", "sizes"):
            chunk[field][0] += by
        else:
            chunk[field] += by

    return edit


@on_ranks(2)
def test_an_index_that_is_wrong_under_right_checksums_changes_nothing(world, tmp_path):
    job = Job(world, make=Block).train(1)
    zerograph.save(tmp_path, *job.parts)
    job.train(1)
    folder = tmp_path / "save-000001"
    manifest, path = Manifest.read(folder), folder / index_name(1)
    good = path.read_bytes()

    def rewrite(edit, world_size):
        index = json.loads(good)
        edit(index["tensors"])
        path.write_text(json.dumps(index))
        Manifest(world_size, {**manifest.files, path.name: Seal.of_file(path)}).write(folder)

    for edit, world_size, match in (
        (len, 1, "its world size does not match"),
        (len, 3, "its world size does not match"),
        (len, 10**12, "its world size does not match"),
        (len, "2", "manifest.json is damaged: it has an unknown structure"),
        (inflate, 2, "has more of .* than its files"),
        (drop_a_chunk, 2, "do not cover .*up.weight"),
        (change("offsets", 1), 2, "do not cover"),
        (change("sizes", -1), 2, "do not cover"),
        (change("offset", 8), 2, "does not account for its bytes"),
        (change("length", -8), 2, "does not account for its bytes"),
        (change("shape", [1]), 2, "disagree on the shape"),
    ):
        on_first(world, functools.partial(rewrite, edit, world_size))
        assert_refused(job, tmp_path, match)
    on_first(world, functools.partial(rewrite, len, 2))
    zerograph.load(tmp_path, *job.parts)


@on_ranks(2)
def test_what_does_not_fit_is_named_and_changes_nothing(world, tmp_path):
    def tied():
        model = Stack()
        model.blocks[1].up.weight = model.blocks[0].up.weight
        return model

    job = Job(world, make=Stack).train(1)
    zerograph.save(tmp_path, *job.parts)
    for make, match in (
        (lambda: Stack(hidden=8), r"'blocks.0.up.weight' as \(7, 6\) .* this model as \(8, 6\)"),
        (lambda: Stack(depth=5), "has no 'blocks.4.up.weight'"),
        (lambda: Stack(depth=3), "has 'blocks.3.down.bias', which is not here"),
        (tied, "'blocks.1.up.weight' of its own, which this model ties"),
    ):
        assert_refused(Job(world, make=make), tmp_path, match)
    model, optimizer, _ = job.train(1).parts
    groups = [{"params": []}, {"params": model.parameters()}, {"params": []}]
    for parts, match in (
        ((torch.optim.SGD(model.parameters()),), "has Adam with 3 groups, and this is SGD with 1"),
        ((torch.optim.AdamW(groups),), "no 'blocks.0.up.weight' in the optimizer's group 1"),
        ((optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 9)), "MultiStepLR, and this is"),
    ):
        assert_refused(job, tmp_path, match, model, *parts)
    assert_refused(job, tmp_path / "nothing", "Cannot read .*nothing")
    zerograph.load(tmp_path, world.compile(Stack(depth=5)), strict=False)


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@on_ranks(1)
def test_loading_runs_no_code_even_with_right_checksums(world, tmp_path):
    job, witness = Job(world, make=Block), tmp_path / "witness"
    with pytest.raises(CheckpointError, match=r"'extra'\['a'\] is a Planted"):
        zerograph.save(tmp_path, job.model, extra={"a": Planted(witness)})
    zerograph.save(tmp_path, job.model)
    folder = tmp_path / "save-000001"

    def plant(name):
        (folder / name).write_bytes(pickle.dumps(Planted(witness), protocol=2).ljust(10**5))
        manifest = Manifest.read(folder)
        manifest.files[name] = Seal.of_file(folder / name)
        manifest.write(folder)

    plant(".metadata")
    zerograph.load(tmp_path, job.model)
    plant("__0_0.distcp")
    with pytest.raises(CheckpointError):
        zerograph.load(tmp_path, job.model)
    assert not witness.exists()


@pytest.mark.parametrize("background", [False, True])
@on_ranks(2)
def test_a_full_disk_leaves_the_old_checkpoint(world, tmp_path, background):
    model = world.compile(nn.Linear(100, 100))
    zerograph.save(tmp_path, model, extra="old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    for victim, room in ((0, 0), (1, 5000), (0, 20_000)):
        message = rf"On rank {victim}: Cannot write .*: {os.strerror(errno.EFBIG)}"
        with pytest.raises(CheckpointError, match=message), pytest.MonkeyPatch.context() as patch:
            if world.rank == victim:
                patch.setattr(*limited(room, limits))
            running = zerograph.save(tmp_path, model, extra="new", background=background)
            running.wait()
        assert zerograph.load(tmp_path, model) == "old"
        assert os.listdir(tmp_path) == ["save-000001"]


def limited(room, limits):
    """No file grows past this size while a rank writes its part."""
    from zerograph.checkpoint import writing

    write_part = writing.write_part

    def write(*arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            return write_part(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    return writing, "write_part", write


def doubled(depth):
    """A few bytes of pickle, which stand for 2**depth values."""
    return functools.reduce(lambda inner, _: [inner, inner], range(depth), [])


@on_ranks(1)
def test_data_without_bounds_is_refused_at_once(world, tmp_path):
    model = world.compile(Block())
    nested = functools.reduce(lambda inner, _: [inner], range(250), [])
    for value, match in ((doubled(40), "The limit is 4,194,304"), (nested, "nested over 200 deep")):
        with pytest.raises(CheckpointError, match=match):
            zerograph.save(tmp_path / "ours", model, extra=value)
        content = {"module": Block().state_dict(), "global_steps": 1, "skipped_steps": 0}
        torch.save(content | {"own": value}, tmp_path / "mp_rank_00_model_states.pt")
        with pytest.raises(CheckpointError, match=f"model_states.pt .*{match}"):
            zerograph.load(tmp_path, model)
    zerograph.save(tmp_path / "ours", model, extra=doubled(8))
    assert zerograph.load(tmp_path / "ours", model) == doubled(8)


@on_ranks(2)
def test_ranks_that_disagree_are_told(world, tmp_path):
    model = world.compile(Block())
    with pytest.raises(zerograph.RankMismatchError, match=r"The path is .*0 on rank 0"):
        zerograph.save(tmp_path / str(world.rank), model)
    with pytest.raises(CheckpointError, match="Cannot write /dev/null"):
        zerograph.save(Path("/dev/null/x"), model)


@pytest.mark.processes
def test_fifty_kills_at_drawn_points(tmp_path):
    outcomes = python("-m", "tests.checkpoints.kills", tmp_path, 50).split()
    assert len(outcomes) == 50 and min(map(outcomes.count, ("old", "new"))) >= 3
