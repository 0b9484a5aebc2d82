"""DeepSpeed's loop."""

import argparse
import contextlib
import copy
import functools
import gc
import math
import types
import weakref

import accelerate.utils.deepspeed
import pytest
import torch
import transformers.integrations.deepspeed
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.utils.data import DistributedSampler

import zerograph
import zerograph.deepspeed as deepspeed
from tests.coordination.test_mismatches import weights_stay
from tests.models import Block, Experts, Stack
from tests.ranks import on_ranks
from tests.runtime.test_errors import assert_refused
from tests.world import capture, data, make_hostile, runtime_of
from zerograph import ConfigError, UnsupportedError
from zerograph.deepspeed import accelerate_support, utils
from zerograph.deepspeed.ops.adam import FusedAdam

pytestmark = pytest.mark.shares_graphs

ADAM = {"type": "Adam", "params": {"lr": 0.02, "eps": 0.1}}


def start(world, model, config=(), stage=3, own=(), **arguments):
    config = {
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0},
        "zerograph": {"backend": "eager", **dict(own)},
        "optimizer": ADAM,
        "gradient_clipping": 0.5,
        **dict(config),
    }
    config = {key: value for key, value in config.items() if value is not None}
    return deepspeed.initialize(model=model, config=config, process_group=world.group, **arguments)


def loss_of(model, *key):
    return model(data(*key)).float().square().mean()


def reductions(engine):
    return zerograph.explain(engine).traffic["reductions"]


@pytest.mark.parametrize("stage", range(4))
@on_ranks(1, 2, 3)
def test_the_loop_equals_one_process(world, stage):
    reference, dataset = Stack(), list(data(0, shape=(18 * world.size, 6)))
    config = {
        "train_batch_size": 6 * world.size,
        "gradient_accumulation_steps": 3,
        "scheduler": {"type": "StepLR", "params": {"step_size": 1, "gamma": 0.5}},
    }
    model = copy.deepcopy(reference)
    engine, optimizer, loader, scheduler = start(
        world, model, config, stage, model_parameters=model.parameters(), training_data=dataset
    )
    make_hostile(model)
    assert (engine.module, engine.optimizer, engine.lr_scheduler) == (model, optimizer, scheduler)
    assert (engine.train_micro_batch_size_per_gpu(), len(loader)) == (2, 9)
    assert engine.blocks is model.blocks and engine.get_global_grad_norm() is None

    theirs = torch.optim.AdamW(reference.parameters(), 0.02, eps=0.1, weight_decay=0)
    order = torch.stack([dataset[i] for i in DistributedSampler(dataset, 1, 0)])
    for micro, batch in enumerate(loader):
        last = micro % 3 == 2
        assert engine.is_gradient_accumulation_boundary() == last
        with capture(stage == 3):
            loss = engine(batch).square().mean()
            assert engine.backward(loss) == loss / 3
        engine.step()
        assert (engine.was_step_applied(), engine.global_steps) == (last, (micro + 1) // 3)
        assert reductions(engine) == 4 * (engine.global_steps if stage < 2 else micro + 1)
        if last:
            reference(order.chunk(3)[micro // 3]).square().mean().backward()
            norm = clip_grad_norm_(reference.parameters(), 0.5).item()
            assert engine.get_global_grad_norm().item() == pytest.approx(norm, rel=1e-5) != 0.5
            theirs.step()
            theirs.zero_grad()
            theirs.param_groups[0]["lr"] /= 2
            assert engine.get_lr() == [theirs.param_groups[0]["lr"]]
            assert all(parameter.grad is None for parameter in engine.parameters())
    torch.testing.assert_close(zerograph.full_state_dict(engine), reference.state_dict())


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("stage", [1, 2, 3])
@on_ranks(2, 3)
def test_coalesced_and_plain_runs_agree(world, stage, precision):
    config = {
        precision: {"enabled": True, "initial_scale_power": 8},
        "gradient_accumulation_steps": 4,
        "data_types": {"grad_accum_dtype": "fp32"},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1},
    }
    initial, results = nn.Sequential(Experts(), Block(), Block()), []
    assert utils.set_z3_leaf_modules(initial, [Experts]) == [initial[0]]
    for blocks in (0, 1, 2):
        own = {"persistence_threshold": 7}
        engine, *_ = start(world, copy.deepcopy(initial), config, own=own)
        make_hostile(engine.module)
        assert len(runtime_of(engine.module).layout.units) == 4
        norms = []
        for step in range(2):
            for group in torch.arange(4).chunk(blocks or 4):
                engine.set_gradient_accumulation_boundary(bool(group[-1] == 3))
                with engine.coalesce_grad_reduction() if blocks else contextlib.nullcontext():
                    before = reductions(engine)
                    for micro in group.tolist():
                        if blocks:
                            engine.set_gradient_accumulation_boundary(micro == 1)
                        with capture(False):
                            engine.backward(loss_of(engine, step, micro, world.rank))
                    assert not blocks or reductions(engine) == before
                assert engine.is_gradient_accumulation_boundary() == (group[-1] == 3)
                engine.step()
            norms.append(engine.get_global_grad_norm())
        assert (engine.global_steps, engine.skipped_steps) == (2, 0) and min(norms) > 0.5
        results.append((zerograph.full_state_dict(engine), torch.tensor(norms).float()))
    torch.testing.assert_close(results[1:], results[:1] * 2)


@on_ranks(2)
def test_an_overflow_skips_the_update_and_the_scheduler(world):
    config = {"fp16": {"enabled": True, "initial_scale_power": 4, "hysteresis": 1}}
    engine, optimizer, _, scheduler = start(
        world,
        Stack(),
        config,
        optimizer=lambda parameters: FusedAdam(parameters, 0.5),
        lr_scheduler=lambda inner: torch.optim.lr_scheduler.ExponentialLR(inner, 0.5),
    )
    with weights_stay(engine), pytest.warns(UserWarning, match="was 16, and is 8"):
        engine.backward(loss_of(engine, 0) * (math.inf if world.rank else 1))
        engine.step()
    assert (engine.global_steps, engine.skipped_steps, engine.was_step_applied()) == (1, 1, False)
    assert (engine.get_lr(), optimizer.cur_scale, optimizer.overflow) == ([0.5], 8, True)
    with capture(False):
        engine.scale(loss_of(engine, 0)).backward()
    engine.step()
    assert (engine.skipped_steps, engine.was_step_applied(), engine.get_lr()) == (1, True, [0.25])
    assert scheduler.last_epoch == 1


@pytest.mark.parametrize("stage", [0, 1, 3])
@on_ranks(3)
def test_reading_and_writing_whole_tensors(world, stage):
    reference = Stack()
    model = copy.deepcopy(reference)
    weight, theirs = model.blocks[1].up.weight, reference.blocks[1].up.weight
    engine, *_ = start(world, model, {"gradient_clipping": 0}, stage)
    plain = torch.optim.AdamW(reference.parameters(), 0.02, eps=0.1, weight_decay=0)
    assert utils.safe_get_full_grad(weight) is None
    assert utils.safe_get_full_optimizer_state(weight, "exp_avg") is None
    for step in range(2):
        own = torch.autograd.grad(loss_of(reference, step, world.rank), theirs)[0]
        with capture(False), engine.coalesce_grad_reduction():
            engine.backward(loss_of(engine, step, world.rank))
            torch.testing.assert_close(utils.safe_get_full_grad(weight), own)
            utils.safe_set_full_grad(weight, 2 * own)
        world.mean(lambda rank, step=step: loss_of(reference, step, rank)).backward()
        torch.testing.assert_close(utils.safe_get_full_grad(weight), 2 * theirs.grad)
        utils.safe_set_full_grad(weight, theirs.grad.add_(1))
        utils.safe_set_local_grad(weight, utils.safe_get_local_grad(weight) + 1)
        theirs.grad += 1
        engine.step()
        plain.step()
        plain.zero_grad()
        moment = plain.state[theirs]["exp_avg"]
        torch.testing.assert_close(utils.safe_get_full_optimizer_state(weight, "exp_avg"), moment)
        utils.safe_set_full_optimizer_state(weight, moment.neg_(), "exp_avg")
        torch.testing.assert_close(utils.safe_get_full_fp32_param(weight), theirs.detach())
        utils.safe_set_full_fp32_param(weight, theirs.detach().mul_(0.5))
    torch.testing.assert_close(zerograph.full_state_dict(engine), reference.state_dict())

    with pytest.raises(UnsupportedError, match=r"'blocks\.1\.up\.weight' has shape \(6, 7\)"):
        utils.safe_set_full_fp32_param(weight, theirs.t())
    with pytest.raises(UnsupportedError, match=r"no 'momentum' .*'exp_avg'"):
        utils.safe_get_full_optimizer_state(weight, "momentum")
    with pytest.raises(UnsupportedError, match="no parameter of a compiled model"):
        utils.safe_get_full_grad(theirs)
    with pytest.raises(zerograph.RankMismatchError, match=r"'blocks\.2\.up\.bias' on rank 2"):
        utils.safe_get_full_fp32_param(model.blocks[world.rank // 2 * 2].up.bias)


@on_ranks(2)
def test_a_gradient_that_a_budget_has_reduced_is_not_passed_off_as_local(world):
    engine, *_ = start(world, Stack(depth=8), own={"memory_budget": 6000})
    with capture(False), engine.coalesce_grad_reduction():
        engine.backward(loss_of(engine, world.rank))
        assert 0 < reductions(engine) < 8
        assert utils.safe_get_full_grad(engine.blocks[0].up.weight).shape == (7, 6)
        with pytest.raises(UnsupportedError, match=r"'blocks\.7\.up\.weight' is reduced already"):
            utils.safe_get_full_grad(engine.blocks[7].up.weight)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ((24, 3, None), (24, 3, 4)),
        ((24, None, 3), (24, 4, 3)),
        ((None, 5, 3), (30, 5, 3)),
        ((24, "auto", "auto"), (24, 12, 1)),
        ((None, 5, None), (10, 5, 1)),
    ],
)
@on_ranks(2)
def test_two_batch_sizes_fix_the_third(world, given, expected):
    names = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
    engine, *_ = start(world, Block(), zip(names, given, strict=True))
    assert tuple(getattr(engine, name)() for name in names) == expected
    engine.set_train_batch_size(14 * expected[1])
    assert engine.gradient_accumulation_steps() == 7


@on_ranks(2)
def test_a_refusal_leaves_the_model_as_it_was(world):
    auto = {"type": "AdamW", "params": {"lr": "auto"}}
    decay = {"type": "WarmupDecayLR", "params": {"total_num_steps": "auto"}}
    split = types.SimpleNamespace(get_model_parallel_world_size=lambda: 2)
    sizes = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2}
    for config, arguments, match in (
        ({"train_batch_size": 4, **sizes}, {}, r"is 4, which is not .* the number of ranks \(2\)"),
        ({"train_batch_size": 3, "fp8": True}, {}, "2 problems"),
        ({"optimizer": auto}, {}, r"'optimizer\.params\.lr' is 'auto'"),
        ({"scheduler": decay}, {}, r"'scheduler\.params\.total_num_steps' is 'auto'"),
        ({}, {"training_data": [1]}, "the batch size is needed"),
        (sizes, {"training_data": iter([1])}, "cannot be split"),
        ({}, {"model_parameters": []}, "'model_parameters' is empty"),
        ({}, {"optimizer": "Adam"}, "'optimizer' is a str"),
        ({}, {"mpu": split}, "'mpu' splits the model"),
        ({}, {"args": argparse.Namespace(deepspeed_config="other.json")}, "different configs"),
    ):
        assert_refused(
            Stack(),
            zerograph.ZerographError,
            match,
            lambda model, config=config, arguments=arguments: start(
                world, model, config, **arguments
            ),
        )

    # An "auto" that is not needed is no error.
    warm_up = {"type": "WarmupLR", "params": {"warmup_min_lr": 0.25, "warmup_max_lr": 1}}
    assert start(world, Stack(), {"optimizer": auto, "scheduler": warm_up})[0].get_lr() == [0.25]
    model = Stack()
    groups = [{"params": model.parameters(), "lr": 0.5}]
    assert start(world, model, {"optimizer": auto}, model_parameters=groups)[0].get_lr() == [0.5]
    model = Stack()
    optimizer = torch.optim.SGD(model.parameters(), 0.125)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    config = {"optimizer": {"type": "Lamb"}, "scheduler": decay, "gradient_clipping": "auto"}
    with pytest.warns(UserWarning, match="nothing is clipped"):
        engine, *_ = start(world, model, config, optimizer=optimizer, lr_scheduler=scheduler)
    assert engine.get_lr() == [0.125] and engine.lr_scheduler is scheduler


@on_ranks(2)
def test_misuses_and_destroy(world):
    frozen, optimizer, *_ = start(world, Stack(), {"optimizer": None})
    with capture(False), pytest.raises(ConfigError, match="no optimizer"):
        frozen.backward(loss_of(frozen, 0))
    with pytest.warns(UserWarning, match="units are fixed"):
        utils.set_z3_leaf_modules(frozen, ["Block"])
    with pytest.raises(ValueError, match="no module of"):
        utils.set_z3_leaf_modules(Stack(), [nn.Conv1d])

    engine, optimizer, *_ = start(world, Stack(), {"gradient_accumulation_steps": 2}, stage=2)
    for block in (engine.no_sync, engine.coalesce_grad_reduction):
        with pytest.raises(UnsupportedError, match=f"inside {block.__name__}"), block():
            engine.step()
    assert engine.micro_steps == 0
    with capture(False):
        loss_of(engine, 0).backward()
        engine.step()
        engine.backward(loss_of(engine, 0))
        in_fp16, *_ = start(world, Stack(), {"fp16": {"enabled": True}})
        loss_of(in_fp16, 0).backward()
        with pytest.raises(UnsupportedError, match=r"plain loss\.backward"):
            in_fp16.step()
    engine.step()
    weights = zerograph.full_state_dict(engine)
    engine.destroy()
    engine.destroy()
    runtime = runtime_of(engine.module)
    pools = *runtime.gatherer.pools, runtime.reducer.pool
    assert not optimizer.state and not any(pool.storages for pool in pools)
    with pytest.raises(UnsupportedError, match="destroyed"):
        engine(data(0))
    torch.testing.assert_close(zerograph.full_state_dict(engine), weights)
    runtime = weakref.ref(runtime)
    del engine, optimizer, block
    gc.collect()
    assert runtime() is None


@on_ranks(2)
def test_destroy_frees_zenflows_state(world):
    zenflow = {"offload_optimizer": "cpu", "zenflow": True, "update_interval": 2}
    engine, optimizer, *_ = start(world, Stack(), stage=2, own=zenflow)
    for step in range(3):
        with capture(False):
            engine.backward(loss_of(engine, step))
        engine.step()
    moments = [weakref.ref(state["exp_avg"]) for state in optimizer.state.values()]
    engine.destroy()
    gc.collect()
    assert moments and all(moment() is None for moment in moments)


@pytest.mark.parametrize("stage", [0, 3])
@on_ranks(2)
def test_a_plain_backward_is_divided_by_the_micro_steps_too(world, stage):
    reference = Stack()
    model = copy.deepcopy(reference)
    config = {"gradient_accumulation_steps": 4, "optimizer": None, "gradient_clipping": 0}
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, reference)]
    engine, *_ = start(world, model, config, stage, optimizer=optimizers[0])

    def second_loss(model, *key):
        return loss_of(model, 1, *key) + 0.1 * sum(p.square().sum() for p in model.parameters())

    for micro in range(4):
        with capture(False):
            engine.backward(loss_of(engine, micro, world.rank))
            second_loss(engine, micro, world.rank).backward()
        engine.step()
        for loss in (loss_of, second_loss):
            (world.mean(functools.partial(loss, reference, micro)) / 4).backward()
    optimizers[1].step()
    torch.testing.assert_close(zerograph.full_state_dict(engine), reference.state_dict())


@pytest.mark.parametrize(("written", "limit"), [({}, 0.3), ({"gradient_clipping": 0.5}, 0.5)])
def test_the_trainers_max_grad_norm_reaches_a_config_that_has_no_clipping(
    monkeypatch, tmp_path, written, limit
):
    kind = transformers.integrations.deepspeed.HfTrainerDeepSpeedConfig
    args = transformers.TrainingArguments(tmp_path, max_grad_norm=0.3, use_cpu=True)
    # This undoes the change afterwards.
    monkeypatch.setattr(kind, "trainer_config_finalize", kind.trainer_config_finalize)
    accelerate_support._wrap.__wrapped__(
        kind, "trainer_config_finalize", accelerate_support._finalize
    )
    # Without DeepSpeed, the class lacks this base, and its constructor raises.
    base = accelerate.utils.deepspeed.HfDeepSpeedConfig
    config = object.__new__(type("Config", (kind, base), {}))
    config.config, config.mismatches = dict(written), []
    config.trainer_config_finalize(args, Stack(), 10)
    assert config.config["gradient_clipping"] == limit
