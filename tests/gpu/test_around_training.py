"""Checkpoints, whole weights, building in shards and the engine, with shards on the device."""

import copy
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

import zerograph
from tests.checkpoints.jobs import Job
from tests.deepspeed.test_engine import start
from tests.gpu.test_optimizer import clipped_adamw
from tests.gpu.watching import late_loss
from tests.hf.test_transformers import build, loss_of, tokens
from tests.models import Stack
from tests.ranks import on_ranks
from tests.world import capture, plain_loop

EAGER = zerograph.Config(backend="eager", persistence_threshold=0)


@pytest.mark.parametrize(
    ("background", "settings"),
    [(False, {"precision": "bf16"}), (True, {}), (False, {"offload_optimizer": "cpu"})],
    ids=str,
)
@on_ranks(2)
def test_resuming_is_bit_exact(world, tmp_path, background, settings):
    job = Job(world, Stack, exact=False, **settings).train(2)
    running = zerograph.save(tmp_path, *job.parts, background=background)
    expected = job.train(2).everything()
    if background:
        running.wait()
    resumed = Job(world, Stack, seed=1, exact=False, **settings)
    zerograph.load(tmp_path, *resumed.parts)
    assert resumed.train(2).everything() == expected


@on_ranks(2)
def test_a_save_holds_one_host_copy_at_a_time(world, tmp_path):
    model, copies, alive = world.compile(Stack(depth=8)), [], []
    save = torch.save

    def watched(tensor, file):
        # The generators' states are bytes, and on the host already.
        if tensor.is_floating_point():
            copies.append(weakref.ref(tensor.untyped_storage()))
            alive.append(sum(bool(copy() and copy().size()) for copy in copies))
        save(tensor, file)

    with mock.patch.object(torch, "save", watched):
        zerograph.save(tmp_path, model)
    assert len(alive) >= 16 and max(alive) == 1


@on_ranks(2)
def test_load_train_generate_and_export(world, tmp_path):
    reference = build("llama")
    reference.save_pretrained(tmp_path / "source")
    dist.barrier(world.group)
    model = zerograph.hf.from_pretrained(
        AutoModelForCausalLM, tmp_path / "source", EAGER, process_group=world.group
    )
    # With hub kernels, this would go to the hub.
    assert model.train().device == world.device and not model.use_kernels
    plain_loop(loss_of, steps=2)(reference.to(world.device), world.mean)
    with capture(False):
        plain_loop(loss_of, steps=2)(model, world.own)
    options = {"max_new_tokens": 3, "do_sample": False}
    with zerograph.unwrap_model_for_generation(model) as plain:
        generated = plain.generate(tokens(world.rank), **options)
    assert torch.equal(generated, reference.generate(tokens(world.rank), **options))
    zerograph.export(model, tmp_path / "trained")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "trained").state_dict()
    torch.testing.assert_close(loaded, reference.cpu().state_dict(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("stage", [1, 3])
@on_ranks(2)
def test_an_edit_between_steps_reaches_the_next_forward(world, stage):
    def train(model, over_ranks):
        for edit in (lambda p: p.mul_(0.9), lambda p: torch._foreach_mul_([p.data], 0.9)):
            plain_loop(steps=1)(model, over_ranks)
            late_loss(model, 0).backward()
            model.zero_grad()
            with torch.no_grad():
                edit(model.blocks[1].up.weight)
        plain_loop(steps=1)(model, over_ranks)

    world.check(Stack(), train, False, stage=stage, tolerance=1e-4)


@on_ranks(2)
def test_the_engine_equals_one_process(world):
    reference = Stack().to(world.device)
    adamw = {"type": "AdamW", "params": {"lr": 0.02, "eps": 0.1, "weight_decay": 0.01}}
    config = {"train_micro_batch_size_per_gpu": 3, "optimizer": adamw}
    engine, *_ = start(world, copy.deepcopy(reference), config)
    norms = clipped_adamw(world)(reference, world.mean)
    for step in range(3):
        with capture(False):
            engine.backward(late_loss(engine, step, world.rank))
        engine.step()
    assert engine.get_global_grad_norm() == pytest.approx(norms[-1].item(), rel=1e-4)
    assert engine.was_step_applied() and engine.skipped_steps == 0
    weights = zerograph.full_state_dict(engine)
    torch.testing.assert_close(weights, reference.cpu().state_dict(), atol=1e-4, rtol=1e-4)
