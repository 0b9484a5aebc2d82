"""The names and settings of DeepSpeed that its clients use."""

import copy
import importlib
import operator

import pytest
import torch

import zerograph
import zerograph.deepspeed as deepspeed
from tests.deepspeed.test_engine import loss_of, reductions, start
from tests.models import Stack
from tests.ranks import on_ranks
from tests.world import capture, data
from zerograph.deepspeed.checkpoint.utils import clone_tensors_for_torch_save
from zerograph.deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

SGD = {"optimizer": {"type": "SGD", "params": {"lr": 0.1}}, "gradient_clipping": 0}


def step_plainly(model, loss):
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    model.zero_grad()


@pytest.mark.parametrize("stage", [1, 3])
@on_ranks(2)
def test_unmanaged_each_step_updates_with_the_backwards_before_it(world, stage):
    reference = Stack()
    config = {**SGD, "managed_gradient_accumulation": False, "train_batch_size": 24}
    config["gradient_accumulation_steps"] = 4
    engine, *_ = start(world, copy.deepcopy(reference), config, stage)
    for count in (3, 1):
        before = reductions(engine)
        with capture(False):
            for micro in range(count):
                engine.backward(loss_of(engine, count, micro, world.rank))
        assert stage == 3 or reductions(engine) == before
        engine.step()
        keys = [(count, micro, rank) for micro in range(count) for rank in range(2)]
        step_plainly(reference, sum(loss_of(reference, *key) for key in keys) / 8)
    torch.testing.assert_close(zerograph.full_state_dict(engine), reference.state_dict())
    assert (engine.global_steps, engine.global_samples) == (2, 24)
    with pytest.raises(zerograph.UnsupportedError, match="each step"):
        engine.set_gradient_accumulation_boundary(True)


@pytest.mark.parametrize(("dtype", "captured"), [("bfloat16", True), ("float16", False)])
@on_ranks(2)
def test_torch_autocast_computes_as_autocast_does_and_fp16_scales_the_loss(world, dtype, captured):
    reference = Stack()
    config = {**SGD, "torch_autocast": {"enabled": True, "dtype": dtype}}
    config["fp16"] = {"initial_scale_power": 6}
    engine, optimizer, *_ = start(world, copy.deepcopy(reference), config)
    with capture(captured):
        engine.backward(loss := loss_of(engine, world.rank))
    engine.step()
    with torch.autocast("cpu", getattr(torch, dtype), cache_enabled=False):
        losses = [loss_of(reference, rank) for rank in range(2)]
    assert loss == losses[world.rank] != loss_of(reference, world.rank)
    step_plainly(reference, sum(losses) / 2)
    weights = zerograph.full_state_dict(engine)
    torch.testing.assert_close(weights, reference.state_dict(), atol=1e-4, rtol=1e-4)
    assert optimizer.dynamic_loss_scale == (dtype == "float16")
    assert optimizer.loss_scaler.cur_scale == (64 if dtype == "float16" else 1)


@on_ranks(2)
def test_stage_3s_parameters_say_what_they_are_and_consolidate_in_16_bits(world):
    reference = Stack()
    model = copy.deepcopy(reference)
    model.blocks[0].requires_grad_(False)
    engine, *_ = start(world, model, {"bf16": {"enabled": True}})
    weight = model.blocks[1].up.weight
    assert len({p.ds_id for p in model.parameters()}) == len(list(model.parameters()))
    assert (weight.ds_shape, weight.ds_numel) == (weight.shape, weight.numel())
    assert weight.ds_status is ZeroParamStatus.NOT_AVAILABLE
    # A set has another order on each rank.
    with deepspeed.zero.GatheredParameters(list(model.parameters())[:: 1 - 2 * world.rank]):
        assert weight.ds_status is ZeroParamStatus.AVAILABLE and torch.equal(
            weight, reference.blocks[1].up.weight
        )
    state = engine._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters=True)
    trained = {n: v.bfloat16() for n, v in reference.state_dict().items() if "blocks.0" not in n}
    torch.testing.assert_close(state, None if world.rank else trained)
    assert not engine.zero_gather_16bit_weights_on_model_save()


@on_ranks(2)
def test_one_rank_clones_stage_2s_state_dict_with_its_ties(world):
    model = Stack()
    model.blocks[1].up.weight = model.blocks[0].up.weight
    expected = {name: value.bfloat16() for name, value in model.state_dict().items()}
    engine, *_ = start(world, model, {"bf16": {"enabled": True}}, stage=2)
    if world.rank == 0:
        state = clone_tensors_for_torch_save(engine.module.state_dict())
        torch.testing.assert_close(state, expected, atol=0, rtol=0)
        assert state["blocks.1.up.weight"] is state["blocks.0.up.weight"]


@on_ranks(2)
def test_a_model_is_initialized_to_evaluate_and_then_to_train_at_another_stage(world):
    reference = Stack()
    model = copy.deepcopy(reference)
    with capture(False):
        evaluator, *_ = start(world, model, {"optimizer": None}, stage=0)
        torch.testing.assert_close(evaluator(data(0)), reference(data(0)))
        engine, *_ = start(world, model, SGD, stage=3)
        start(world, model, {"optimizer": None}, stage=0)
        engine.backward(loss_of(engine, world.rank))
    engine.step()
    step_plainly(reference, world.mean(lambda rank: loss_of(reference, rank)))
    torch.testing.assert_close(zerograph.full_state_dict(engine), reference.state_dict())
    assert engine.zero_optimization_stage() == 3
    with pytest.raises(zerograph.UnsupportedError, match="to stage 0"):
        start(world, model, SGD, stage=0)


def test_leaves_are_marked_by_name_and_by_suffix():
    model, utils = Stack(), deepspeed.utils
    assert utils.set_z3_leaf_modules_by_name(model, ["blocks.1"]) == ([model.blocks[1]], [])
    ups, missing = utils.set_z3_leaf_modules_by_suffix(model, ["up", "gone"], True, False)
    assert ups == [block.up for block in model.blocks] and missing == ["gone"]
    assert set(utils.get_z3_leaf_modules(model)) == {model.blocks[1], *ups}
    with pytest.raises(zerograph.ConfigError, match="no module for"):
        utils.set_z3_leaf_modules_by_name(model, ["up"])


@pytest.mark.parametrize(
    "path",
    [
        "checkpoint.utils.clone_tensors_for_torch_save",
        "moe.layer.MoE",
        "moe.utils.split_params_into_different_moe_groups_for_optimizer",
        "ops.adagrad.DeepSpeedCPUAdagrad",
        "ops.adam.DeepSpeedCPUAdam",
        "runtime.activation_checkpointing.checkpointing.non_reentrant_checkpoint",
        "runtime.base_optimizer.DeepSpeedOptimizer",
        "runtime.dataloader.RepeatingLoader",
        "runtime.engine.DeepSpeedEngine",
        "runtime.lr_schedules.VALID_LR_SCHEDULES",
        "runtime.utils.see_memory_usage",
        "runtime.zero.offload_config.OffloadStateTypeEnum",
        "runtime.zero.partition_parameters.zero_wrapper_for_fp_tensor_constructor",
        "runtime.zero.unwrap_model_for_generation",
        "utils.logging.logger",
        "utils.tensor_fragment.safe_get_full_grad",
        "utils.zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint",
        "zero.partition_parameters.ZeroParamStatus",
    ],
)
def test_a_nested_name_is_imported_and_is_an_attribute(path):
    parent, _, name = path.rpartition(".")
    module = importlib.import_module(f"zerograph.deepspeed.{parent}")
    assert getattr(module, name) is operator.attrgetter(path)(deepspeed)
    with pytest.raises(AttributeError, match=f"DeepSpeed's 'deepspeed.{parent}.other'"):
        _ = module.other
