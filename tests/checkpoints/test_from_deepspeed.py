"""A job that DeepSpeed has saved goes on here. `make_deepspeed_samples.py` writes the samples."""

import argparse
import collections
import dataclasses
import enum
import itertools
import json
import shutil
import types
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import zerograph
from tests.checkpoints.moved_job import CASES, MICRO_STEPS, SAMPLES, STEPS, Net, batch, groups_of
from tests.checkpoints.test_damage import Planted, doubled, on_first
from tests.ranks import on_ranks
from tests.world import capture, whole
from zerograph import CheckpointError, deepspeed
from zerograph.checkpoint import reading
from zerograph.checkpoint.export import export_checkpoint
from zerograph.checkpoint.foreign import unpickling
from zerograph.deepspeed.utils import zero_to_fp32

pytestmark = pytest.mark.filterwarnings("ignore:.*come back as plain data")
TAG = f"global_step{STEPS}"
CLIENT_STATE = {"epoch": 7, "own": {"phase": "tuning"}}


def start(world, name, stage=3, seed=1):
    model = Net(seed)
    if CASES[name].exclude_frozen:
        model.base.load_state_dict(Net().base.state_dict())
    config = {"zerograph": {"backend": "eager", "persistence_threshold": 0}}
    return CASES[name].start(deepspeed, model, stage, config, process_group=world.group)


def expected_of(name, when):
    expected = json.loads((SAMPLES / name / "expected.json").read_text())[when]
    shapes = {key: value.shape for key, value in Net().state_dict().items()}
    weights = {key: torch.tensor(w).view(shapes[key]) for key, w in expected["weights"].items()}
    return expected | {"weights": weights | {"last.weight": weights["first.weight"]}}


def assert_weights(state, expected, tolerance=0):
    trained = {name: state[name] for name in expected["weights"]}
    torch.testing.assert_close(trained, expected["weights"], atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", CASES)
@on_ranks(1, 2, 3, 4, seed=1)
def test_the_engine_goes_on_as_deepspeed_did(world, name):
    case, engine = CASES[name], start(world, name, stage=(CASES[name].stage + 2) % 4)
    with pytest.warns(match=r"__main__\.Phase, __main__\.Settings"):
        path, client = engine.load_checkpoint(SAMPLES / name)
    assert path == str(SAMPLES / name / TAG)
    assert client.items() >= CLIENT_STATE.items() and client["seen"].tolist() == [0, 1, 2]
    assert engine.global_samples == STEPS * MICRO_STEPS * 4 * case.ranks
    # In 16 bits, DeepSpeed also accumulates the gradients in them.
    rounding = {"fp32": 1e-6, "fp16": 3e-4, "bf16": 2e-3}[case.precision]
    # The two Muons round differently in their iterations, which run in 16 bits.
    rounding += 1e-2 * (case.optimizer == "Muon")
    for when, steps, tolerance in (("saved", STEPS, 0), ("later", 2 * STEPS, rounding)):
        if when == "later":
            with capture(False):
                case.train(engine)
        expected, state = expected_of(name, when), zerograph.full_state_dict(engine)
        if name.startswith("stage0-bf16"):
            # DeepSpeed reports no masters of these optimizers, only the weights that round them.
            tolerance += torch.finfo(torch.bfloat16).eps / 2
        assert_weights(state, expected, tolerance)
        torch.testing.assert_close(
            state["base.weight"].float(), Net().base.weight, atol=2e-3, rtol=0
        )
        assert state["calls"] == steps * MICRO_STEPS
        assert engine.get_lr()[0] == pytest.approx(expected["lr"])
        assert engine.optimizer.loss_scale == expected["loss_scale"]
        assert [engine.global_steps, engine.skipped_steps] == expected["counters"]
    with capture(False):
        case.train(engine, steps=1)
    assert engine.optimizer.loss_scale == expected["next_loss_scale"]


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name].optimizer == "Muon"])
@on_ranks(2)
def test_muons_momentum_is_that_of_a_job_that_ran_here(world, name):
    """Muon normalizes its update, so the weights would hardly show a wrongly scaled momentum."""

    def momenta(engine):
        states = ((n, engine.optimizer.state.get(p, {})) for n, p in engine.named_parameters())
        return {n: whole(s["momentum_buffer"]) for n, s in states if "momentum_buffer" in s}

    loaded, trained = start(world, name), start(world, name, seed=0)
    loaded.load_checkpoint(SAMPLES / name)
    with capture(False):
        CASES[name].train(trained)
    found, expected = momenta(loaded), momenta(trained)
    assert len(found) == len(expected) == 2
    for key, momentum in expected.items():
        assert (error := (found[key] - momentum).norm() / momentum.norm()) < 0.02, (key, error)


@on_ranks(2)
def test_load_takes_a_tag_into_other_groups_and_keeps_the_decoupled_decay(world, tmp_path):
    """DeepSpeed's own Adam has saved it, with an integer step and settings that torch's lacks."""
    name = "stage3-sub-groups"
    model = world.compile(Net(1), offload_optimizer="cpu", gradient_clipping=1.0)
    groups = [{"params": [p]} for p in reversed(list(model.parameters())) if p.requires_grad]
    optimizer = zerograph.Optimizer(model, torch.optim.AdamW(groups))
    scheduler = deepspeed.runtime.lr_schedules.WarmupLR(optimizer, 0.01, 0.05, 9)
    extra = zerograph.load(SAMPLES / name / TAG, model, optimizer, scheduler)
    assert extra.items() >= (CLIENT_STATE | {"global_steps": STEPS}).items()
    assert "bias_correction" not in optimizer.param_groups[0]
    for number in range(STEPS * MICRO_STEPS, 2 * STEPS * MICRO_STEPS):
        with capture(False):
            (model(batch(number)) / MICRO_STEPS).backward()
        if (number + 1) % MICRO_STEPS == 0:
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
    assert_weights(zerograph.full_state_dict(model), expected_of(name, "later"), 1e-6)


@on_ranks(1)
def test_the_trainers_scheduler_is_found_beside_the_tag(world, tmp_path):
    """It was built before DeepSpeed dropped the empty group."""

    def parts(model, lr):
        optimizer = torch.optim.SGD(groups_of(model), lr)
        return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, lr)

    shutil.copytree(SAMPLES / "stage0-sgd", tmp_path, dirs_exist_ok=True)
    path = tmp_path / TAG / "mp_rank_00_model_states.pt"
    content = unpickling.as_data(unpickling.load_torch(path), set())
    torch.save(content | {"lr_scheduler": None}, path)
    assert reading.contents(tmp_path) == {"optimizer", "counters"}
    saved = parts(Net(), 0.5)[2].state_dict() | {"last_epoch": STEPS}
    torch.save(saved, tmp_path / "scheduler.pt")
    model, optimizer, scheduler = parts(world.compile(Net(1)), 0.1)
    zerograph.load(tmp_path, model, optimizer, scheduler)
    assert scheduler.state_dict() == saved
    assert reading.holds_checkpoint(tmp_path) and not reading.holds_checkpoint(SAMPLES)


def assert_refused(path, match, model, *others):
    before = zerograph.full_state_dict(model)
    with pytest.raises(CheckpointError, match=match):
        zerograph.load(path, model, *others)
    torch.testing.assert_close(zerograph.full_state_dict(model), before, atol=0, rtol=0)
    assert not others or not others[0].state


@on_ranks(2)
def test_what_does_not_fit_is_named_and_changes_nothing(world):
    model = world.compile(Net(1))
    adam = torch.optim.AdamW(groups_of(model))
    first, empty, last = groups_of(model)
    swapped = [{"params": first["params"][::-1]}, last]
    for name, match, *others in (
        ("stage2-round-robin", "optimizer with 'betas'", torch.optim.SGD(groups_of(model))),
        ("stage2-round-robin", "no 'exp_inf'", torch.optim.Adamax(groups_of(model))),
        ("stage2-round-robin", "other settings for", torch.optim.AdamW(model.parameters())),
        (
            "stage2-round-robin",
            "'first.bias', which is not here",
            torch.optim.AdamW([first, empty]),
        ),
        ("stage2-round-robin", "StepLR lacks", adam, torch.optim.lr_scheduler.StepLR(adam, 2)),
        ("stage0-bf16-fused", "another parameter in .* place", torch.optim.AdamW(swapped)),
    ):
        assert_refused(SAMPLES / name, match, model, *others)
    model = Net(1)
    model.base.weight.requires_grad_(True)
    assert_refused(SAMPLES / "stage3-bf16-without-frozen", "no 'base.weight'", world.compile(model))


def flip_a_bit_of_a_tensor(path):
    with zipfile.ZipFile(path) as archive:
        tensor = max(map(archive.read, (n for n in archive.namelist() if "/data/" in n)), key=len)
    data = bytearray(path.read_bytes())
    data[data.index(tensor) + 1] ^= 1
    path.write_bytes(data)


@on_ranks(2)
def test_a_damaged_or_unsupported_checkpoint_is_named_and_changes_nothing(world, tmp_path):
    model, folder = world.compile(Net(1)), tmp_path / TAG
    optimizer = torch.optim.AdamW(groups_of(model))
    optim_file, model_file = (
        f"zero_pp_rank_2_mp_rank_00_{k}_states.pt" for k in ("optim", "model")
    )
    witness = tmp_path / "witness"

    def cut(path):
        path.write_bytes(path.read_bytes()[:-30])

    def plant(path):
        torch.save(Planted(witness), path)

    def mix_up(path):
        shutil.copy(SAMPLES / "stage1-sgd-elastic" / TAG / optim_file.replace("2", "1"), path)

    touch, remove = type(folder).touch, type(folder).unlink
    for name, damage, match in (
        *((name, remove, f"incomplete: it lacks {name}") for name in (optim_file, model_file)),
        *(
            (name, damage, f"{name} is damaged")
            for name in (optim_file, model_file)
            for damage in (cut, plant, flip_a_bit_of_a_tensor)
        ),
        (optim_file, mix_up, "from another world size"),
        ("zero_pp_rank_0_mp_rank_01_model_states.pt", touch, "tensor or pipeline parallelism"),
        ("layer_01-model_00-model_states.pt", touch, "from pipeline parallelism"),
        ("layer_0_expert_1_mp_rank_00_model_states.pt", touch, "expert files"),
        ("offloaded_tensors", touch, "NVMe"),
        ("zero", touch, "universal format"),
    ):

        def prepare(name=name, damage=damage):
            shutil.rmtree(folder, ignore_errors=True)
            shutil.copytree(SAMPLES / "stage3-sub-groups" / TAG, folder)
            damage(folder / name)

        on_first(world, prepare)
        assert_refused(folder, match, model, optimizer)
    assert not witness.exists()


@pytest.mark.parametrize("zipped", [True, False])
def test_a_clients_objects_come_back_as_data_and_run_no_code(tmp_path, zipped):
    witness, model = tmp_path / "witness", Net()
    data = {
        "plain": [{1}, b"\xff", (2.5, None), torch.Size([2]), torch.bfloat16, tmp_path],
        "counted": collections.Counter(a=2),
        "settings": types.SimpleNamespace(rate=0.5),
        "number": np.float32(3),
    }
    arrays = {"array": np.arange(6).reshape(2, 3).T, "tensor": torch.arange(12).view(3, 4).t()[1:]}
    counters = {"global_steps": 1, "skipped_steps": 0}
    content = {"module": model.state_dict(), "planted": Planted(witness)}
    path = tmp_path / "mp_rank_00_model_states.pt"
    torch.save(content | counters | data | arrays, path, _use_new_zipfile_serialization=zipped)
    save = reading.open_alone(tmp_path)
    with pytest.warns(match="mkdir"):
        extra = save.extra(0)
    assert not witness.exists()
    assert {key: extra[key] for key in data} == data
    torch.testing.assert_close({key: extra[key] for key in arrays}, arrays)
    assert torch.equal(save.tensors["model.mix"].read(), model.mix)


@pytest.mark.parametrize("name", ["stage2-round-robin", "stage3-sub-groups"])
def test_any_box_is_read_from_the_partitions(name):
    save, whole = reading.open_alone(SAMPLES / name), expected_of(name, "saved")["weights"]["mix"]
    ends = (itertools.combinations_with_replacement(range(size + 1), 2) for size in whole.shape)
    for sides in itertools.islice(itertools.product(*ends), None, None, 43):
        part = save.tensors["model.mix"].read([range(*side) for side in sides])
        assert torch.equal(part, whole[tuple(slice(*side) for side in sides)])


def test_a_checkpoint_converts_and_exports_in_one_process(tmp_path):
    name = "stage3-sub-groups"
    sample, expected = SAMPLES / name, expected_of(name, "saved")
    state = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(sample)
    assert_weights(state, expected)
    assert state.keys() == Net().state_dict().keys()
    assert state["last.weight"] is state["first.weight"]
    trained = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(sample, TAG, True, True)
    assert state.keys() - trained.keys() == {"base.weight"}
    assert torch.equal(trained["mix"].contiguous(), state["mix"])
    model = zero_to_fp32.load_state_dict_from_zero_checkpoint(Net(1), sample)
    torch.testing.assert_close(model.state_dict(), state)

    export_checkpoint(sample, tmp_path)
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), state)
    for stem, read in (("pytorch_model.bin", torch.load), ("model.safetensors", load_file)):
        zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict(
            sample, tmp_path, "0.5KB", safe_serialization=read is load_file
        )
        files = set(
            json.loads((tmp_path / f"{stem}.index.json").read_text())["weight_map"].values()
        )
        assert len(files) == len(list(tmp_path.iterdir())) - 1 > 1
        shards = (read(tmp_path / file) for file in files)
        torch.testing.assert_close(dict(collections.ChainMap(*shards)), state)


class Stage(enum.StrEnum):
    FIT = "fit"


class Attributes(dict):
    pass


@dataclasses.dataclass
class Progress:
    done: tuple


@on_ranks(2)
def test_the_engine_saves_a_clients_classes_as_data_that_lightning_can_convert(world, tmp_path):
    engine = start(world, "stage3-sub-groups")
    pair = collections.namedtuple("Pair", "a b")(1, 2)
    settings = types.SimpleNamespace(rate=0.5, inner=argparse.Namespace(size=2))
    own = Attributes(stage=Stage.FIT, loops=collections.deque([Progress(pair)]))
    engine.save_checkpoint(tmp_path, "checkpoint", {"own": own, "settings": settings})
    for other, match in ((object(), r"\['other'\] is a object"), (doubled(40), "The limit is")):
        with pytest.raises(CheckpointError, match=f"On rank 1: .*{match}"):
            engine.save_checkpoint(tmp_path, "checkpoint", {"other": other if world.rank else 0})
    assert engine.load_checkpoint(tmp_path)[1]["settings"] == settings
    engine.save_checkpoint(tmp_path, "checkpoint", {"own": own})
    plain = {"stage": "fit", "loops": [{"done": (1, 2)}]}
    assert engine.load_checkpoint(tmp_path)[1]["own"] == plain

    weights = zerograph.full_state_dict(engine)
    state = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(tmp_path)
    torch.testing.assert_close(state, weights, atol=0, rtol=0)
    trained = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(tmp_path, None, True)
    assert state.keys() - trained.keys() == {"base.weight"}
    for folder, client in (
        (tmp_path / "checkpoint", plain),
        (SAMPLES / "stage2-round-robin" / TAG, CLIENT_STATE["own"]),
    ):
        optim_file = torch.load(zero_to_fp32.get_optim_files(folder)[0])
        stage = optim_file["optimizer_state_dict"]["zero_stage"]
        assert torch.load(zero_to_fp32.get_model_state_file(folder, stage))["own"] == client
