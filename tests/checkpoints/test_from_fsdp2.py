"""A job that FSDP2 has saved goes on here, as one plain process does that never stopped."""

import contextlib
import functools
import pickle
import shutil

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
)
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

import zerograph
from benchmarks import window
from tests.checkpoints.moved_job import STEPS, Net, batch, groups_of
from tests.checkpoints.test_damage import Planted, on_first
from tests.checkpoints.test_from_deepspeed import assert_refused, flip_a_bit_of_a_tensor
from tests.ranks import on_ranks, slow
from tests.world import World, capture
from zerograph import CheckpointError, cli
from zerograph.checkpoint.export import export_checkpoint
from zerograph.checkpoint.reading import contents, holds_checkpoint

schedulers = torch.optim.lr_scheduler


class Job:
    def __init__(self, model, lr=0.05, stepwise=True):
        self.model = model
        self.optimizer = torch.optim.AdamW(groups_of(model), lr, eps=lr / 5, weight_decay=6 * lr)
        # A distributed checkpoint turns the first's keys to strings, and loses the second's dicts.
        if stepwise:
            self.scheduler = schedulers.MultiStepLR(self.optimizer, [2, 4], 0.5)
        else:
            self.scheduler = schedulers.LambdaLR(self.optimizer, functools.partial(pow, 0.8))
        self.parts = model, self.optimizer, self.scheduler

    def train(self, steps=STEPS):
        for _ in range(steps):
            with capture(False):
                self.model(batch(self.scheduler.last_epoch)).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step()
        return self

    def states(self, **options):
        both = get_state_dict(self.model, self.optimizer, options=StateDictOptions(**options))
        return *both, self.scheduler.state_dict()


def under_fsdp2(group):
    def place(parameter):
        return Shard(1) if parameter.dim() == 3 else None

    mesh, model = DeviceMesh.from_group(group, "cpu"), Net()
    fully_shard(model.base, mesh=mesh)
    return fully_shard(model, mesh=mesh, shard_placement_fn=place)


# Each of these saves a job in one layout, and returns what `load` must return.


def plain_layout(job, folder, save):
    """With a second sharded model, which must not come back whole."""
    model, optimizer, scheduler = job.states()
    own = {"step": 3, "scheduler": scheduler, "seen": torch.arange(2)}
    save({"model": model, "optimizers": [optimizer], "average": model, **own}, folder)
    return {"step": 3, "seen": torch.arange(2)}


def tutorial_layout(job, folder, save):
    class AppState:
        def state_dict(self):
            return dict(zip(("model", "optim", "lr_scheduler"), job.states(), strict=True))

        def load_state_dict(self, state):
            raise AssertionError("only zerograph loads")

    save({"app": AppState(), "epochs": [1, 2]}, folder)
    return {"epochs": [1, 2]}


def torchtitan_layout(job, folder, save):
    model, optimizer, scheduler = job.states(flatten_optimizer_state_dict=True)
    own = {"train_state": {"step": torch.tensor(3)}}
    save({**model, "optimizer": optimizer, "lr_scheduler": scheduler, **own}, folder)
    return own


def numbered_layout(job, folder, save):
    """The objects' own state dicts, in which the names have what wrappers add."""
    model = {
        "_orig_mod." + name.replace(".", "._checkpoint_wrapped_module."): value
        for name, value in job.model.state_dict().items()
    }
    save({"net": model, "optimizer": job.optimizer, "scheduler": job.scheduler}, folder)
    return {}


def accelerate_layout(job, folder, save):
    model, optimizer, scheduler = job.states()
    save({"model": model}, folder / "pytorch_model_fsdp_0")
    save({"optimizer": optimizer}, folder / "optimizer_0")
    dist.get_rank() or torch.save(scheduler, folder / "scheduler.bin")
    return {}


def whole_files_layout(job, folder, save):
    """The Trainer's with FULL_STATE_DICT."""
    names = "pytorch_model_fsdp.bin", "optimizer.bin", "scheduler.pt"
    for name, state in zip(names, job.states(full_state_dict=True), strict=True):
        dist.get_rank() or torch.save(state, folder / name)
    return {}


def saver(group):
    return lambda state, folder: dcp.save(state, checkpoint_id=folder, process_group=group)


@pytest.mark.parametrize(
    ("layout", "before", "after", "settings"),
    [
        (plain_layout, 2, 3, {}),
        (tutorial_layout, 3, 2, {"stage": 1}),
        (torchtitan_layout, 2, 1, {}),
        (numbered_layout, 2, 2, {"stage": 0}),
        (accelerate_layout, 3, 2, {"stage": 2}),
        (whole_files_layout, 2, 3, {}),
        slow(tutorial_layout, 1, 3, {"offload_param": "nvme", "offload_optimizer": "nvme"}),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
@on_ranks(4)
def test_a_job_goes_on_from_each_layout(world, tmp_path, layout, before, after, settings):
    groups = [dist.new_group(range(n)) for n in (before, after)]
    stepwise = layout not in (tutorial_layout, accelerate_layout)
    if world.rank < before:
        job = Job(under_fsdp2(groups[0]), stepwise=stepwise).train()
        expected = layout(job, tmp_path, saver(groups[0]))
    dist.barrier(world.group)
    assert holds_checkpoint(tmp_path) and contents(tmp_path) == {"optimizer", "scheduler"}
    if world.rank < after:
        model = World(groups[1]).compile(Net(1), nvme_path=tmp_path / "nvme", **settings)
        job = Job(model, lr=1.0, stepwise=stepwise)
        job.optimizer = zerograph.Optimizer(model, job.optimizer)
        warns = layout is plain_layout
        with pytest.warns(match="such as 'average.") if warns else contextlib.nullcontext():
            extra = zerograph.load(tmp_path, model, job.optimizer, job.scheduler)
        if world.rank == 0:
            torch.testing.assert_close({key: extra[key] for key in expected}, expected)
            assert "'last_epoch': 3" in str(extra) and "mix" not in str(extra)
        reference = Job(Net(), stepwise=stepwise).train(2 * STEPS).model
        weights = zerograph.full_state_dict(job.train().model)
        torch.testing.assert_close(weights, reference.state_dict())


@on_ranks(2)
def test_among_entries_that_fit_equally_the_caller_chooses(world, tmp_path):
    save, job = saver(world.group), Job(world.compile(Net(2)))
    net, ema = Job(Net(0), lr=0.1).train(1), Job(Net(1), lr=0.2).train(2)

    def assert_loaded(source):
        weights = zerograph.full_state_dict(job.model)
        torch.testing.assert_close(weights, source.model.state_dict(), atol=0, rtol=0)

    # An average often has the trained weights alone, and a complete one is no likelier.
    names = "model", "optimizer", "scheduler"
    ours, theirs = (dict(zip(names, each.states(), strict=True)) for each in (net, ema))
    trained = {name: value for name, value in ours["model"].items() if name != "calls"}
    for folder, state, match in (
        ("two", {"ema": theirs["model"], "net": ours["model"]}, "'ema', 'net'"),
        ("partial", {"ema": theirs["model"], "net": trained}, "'ema', 'net'"),
        ("nested", {"ema": {"module": theirs["model"]}, "net": trained}, "'ema.module', 'net'"),
    ):
        save(state, tmp_path / folder)
        assert_refused(tmp_path / folder, f"several models .*: {match}. Name one", job.model)
    with pytest.raises(CheckpointError, match=r"under 'nett'\. Choose among 'ema', 'net'"):
        zerograph.load(tmp_path / "two", job.model, keys="nett")
    for key, source in (("ema", ema), ("net", net)):
        zerograph.load(tmp_path / "two", job.model, keys=key)
        assert_loaded(source)

    save({"actor": ours, "critic": theirs}, folder := tmp_path / "jobs")
    keys = ["critic.model"]
    for kind in ("optimizer", "scheduler"):
        with pytest.raises(CheckpointError, match=f"'actor.{kind}', 'critic.{kind}'"):
            zerograph.load(folder, *job.parts, keys=keys)
        keys.append(f"critic.{kind}")
    for chosen, source in ((keys, ema), ("actor", net)):
        zerograph.load(folder, *job.parts, keys=chosen)
        assert_loaded(source)
        assert job.scheduler.last_epoch == source.scheduler.last_epoch
        assert job.optimizer.param_groups[0]["eps"] == source.optimizer.param_groups[0]["eps"]

    if world.rank == 0:
        with pytest.raises(CheckpointError, match="'ema', 'net'"):
            export_checkpoint(tmp_path / "two", tmp_path / "export")
        cli.main(["export", str(tmp_path / "two"), str(tmp_path / "export"), "--key", "net"])
        exported = load_file(tmp_path / "export" / "model.safetensors")
        torch.testing.assert_close(exported, net.model.state_dict())


@on_ranks(4)
def test_a_bare_state_dict_in_2d_chunks_loads_and_exports(world, tmp_path):
    mesh, whole = DeviceMesh("cpu", [[0, 1], [2, 3]]), Net().state_dict()
    row, column = mesh.get_coordinate()
    mix = whole["mix"].chunk(2, 0)[row].chunk(2, 2)[column].contiguous()
    geometry = {"shape": whole["mix"].shape, "stride": whole["mix"].stride()}
    mix = DTensor.from_local(mix, mesh, [Shard(0), Shard(2)], **geometry)
    saver(world.group)(whole | {"mix": mix}, tmp_path)
    model = world.compile(Net(1))
    assert zerograph.load(tmp_path, model) == {}
    torch.testing.assert_close(zerograph.full_state_dict(model), whole, atol=0, rtol=0)
    if world.rank == 0:
        export_checkpoint(tmp_path, tmp_path / "export")
        torch.testing.assert_close(load_file(tmp_path / "export" / "model.safetensors"), whole)


@on_ranks(2)
def test_only_all_frozen_weights_together_may_be_missing_and_ties_must_hold(world, tmp_path):
    def frozen(seed):
        model = Net(seed)
        model.gain.requires_grad_(False)
        return model

    save, model = saver(world.group), world.compile(frozen(1))
    options = StateDictOptions(ignore_frozen_params=True)
    trained = get_model_state_dict(frozen(0), options=options)
    save({"model": trained}, tmp_path / "trained")
    zerograph.load(tmp_path / "trained", model)
    torch.testing.assert_close(zerograph.full_state_dict(model), frozen(1).state_dict() | trained)
    for name, change, match in (
        ("some", {"gain": torch.ones(1)}, "has no 'base.weight'"),
        ("untied", {"last.weight": torch.ones(5, 5)}, "'last.weight' of its own"),
        ("more", {"other": torch.ones(1)}, "has 'other', which is not here"),
    ):
        save({"model": trained | change}, tmp_path / name)
        assert_refused(tmp_path / name, match, model)


@pytest.mark.exhaustive
@on_ranks(2)
def test_an_adapter_loads_under_the_names_that_peft_saves(world, tmp_path):
    import peft

    def adapted(seed):
        config = peft.LoraConfig(r=2, target_modules=["base"], init_lora_weights=False)
        model = Net()
        torch.manual_seed(seed)
        return peft.get_peft_model(model, config)

    saved, model = adapted(1), world.compile(adapted(2))
    adapter = peft.get_peft_model_state_dict(saved)
    saver(world.group)({"model": adapter}, tmp_path / "pytorch_model_fsdp_0")
    zerograph.load(tmp_path, model)
    torch.testing.assert_close(zerograph.full_state_dict(model), saved.state_dict())


@on_ranks(2)
def test_damage_is_named_and_no_file_runs_code(world, tmp_path):
    good, folder, witness = tmp_path / "good", tmp_path / "damaged", tmp_path / "witness"
    state = {"model": get_model_state_dict(under_fsdp2(world.group)), "own": Planted(witness)}
    saver(world.group)(state, good)
    model = world.compile(Net(1))

    def cut(path):
        path.write_bytes(path.read_bytes()[:-30])

    def plant(path):
        path.write_bytes(pickle.dumps(Planted(witness)).ljust(path.stat().st_size))

    def drop_a_chunk(path):
        metadata = pickle.loads(path.read_bytes())
        metadata.state_dict_metadata["model.mix"].chunks.pop()
        path.write_bytes(pickle.dumps(metadata))

    for name, damage, match in (
        (".metadata", type(folder).unlink, "incomplete: it lacks .metadata"),
        (".metadata", cut, ".metadata is damaged"),
        (".metadata", plant, ".metadata is damaged"),
        (".metadata", drop_a_chunk, "do not cover 'model.mix'"),
        ("__1_0.distcp", type(folder).unlink, "Cannot read .*__1_0.distcp"),
        *(
            ("__1_0.distcp", how, "distcp is damaged")
            for how in (cut, plant, flip_a_bit_of_a_tensor)
        ),
    ):

        def prepare(name=name, damage=damage):
            shutil.rmtree(folder, ignore_errors=True)
            damage(shutil.copytree(good, folder) / name)

        on_first(world, prepare)
        assert_refused(folder, match, model)
    with pytest.warns(match="mkdir"):
        zerograph.load(good, model)
    assert not witness.exists()


@on_ranks(4)
def test_no_rank_holds_the_whole_model(world, tmp_path):
    model = nn.Sequential(*(window.Block(128, "no graph") for _ in range(16)))
    size = sum(parameter.nbytes for parameter in model.parameters())
    saver(world.group)({"model": model.state_dict()}, tmp_path)
    world.compile(model, hostile=False)
    peak = window.peak_bytes(lambda: zerograph.load(tmp_path, model), torch.device("cpu"))
    assert peak < 0.1 * size
