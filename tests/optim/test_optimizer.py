"""`zerograph.Optimizer` against one process that clips and steps with torch alone."""

import copy
import io
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import clip_grad_norm_

import zerograph
from tests.coordination.test_mismatches import loss_of, weights_stay
from tests.models import Awkward, Stack
from tests.ranks import on_ranks
from tests.world import capture, data, on_dimension_0, postponing, runtime_of, whole
from zerograph import UnsupportedError
from zerograph.capture.lookup import zero_state_of

# With a large eps, Adam shows a wrongly scaled gradient as SGD does.
OPTIMIZERS = {
    "adamw": lambda groups: torch.optim.AdamW(groups, 0.02, eps=0.1, weight_decay=0.1),
    "adam": lambda groups: torch.optim.Adam(groups, 0.02, eps=0.1, weight_decay=0.1, fused=True),
    "amsgrad": lambda groups: torch.optim.AdamW(groups, 0.02, eps=0.1, amsgrad=True),
    "sgd": lambda groups: torch.optim.SGD(groups, 0.05, momentum=0.9),
    "adagrad": lambda groups: torch.optim.Adagrad(groups, 0.02, initial_accumulator_value=0.1),
}


def in_groups(model):
    parameters = list(model.parameters())
    return [{"params": parameters[::2], "lr": 0.01}, {"params": []}, {"params": parameters[1::2]}]


def sharded_pair(world, kind, reference, **settings):
    model = copy.deepcopy(reference)
    inner = OPTIMIZERS[kind](in_groups(model))
    world.compile(model, **settings)
    return model, zerograph.Optimizer(model, inner)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("stage", [0, 2, 3])
@on_ranks(1, 2, 3, seed=1)
def test_clipping_groups_closures_and_schedulers(world, stage, kind):
    reference = Awkward()
    model, ours = sharded_pair(world, kind, reference, stage=stage, gradient_clipping=0.3)
    theirs = OPTIMIZERS[kind](in_groups(reference))
    outer_or_inner = ours if stage else ours.optimizer
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(o, 0.8) for o in (outer_or_inner, theirs)]
    assert isinstance(ours, torch.optim.Optimizer) and ours.grad_norm is None
    norms = []
    for step, gain in enumerate([1, 0.01, 1]):

        def closure(step=step, gain=gain):
            ours.zero_grad()
            with capture(False), model.no_sync():
                ours.scale(gain * loss_of(model, step, world.rank)).backward()
            return step

        assert ours.step(closure) == step and not ours.step_was_skipped
        theirs.zero_grad()
        (gain * world.mean(lambda rank, step=step: loss_of(reference, step, rank))).backward()
        norms.append(clip_grad_norm_(reference.parameters(), 0.3).item())
        assert ours.grad_norm == pytest.approx(norms[-1], rel=1e-5)
        theirs.step()
        for scheduler in schedulers:
            scheduler.step()
    assert min(norms) < 0.3 < max(norms)
    torch.testing.assert_close(
        zerograph.full_state_dict(model), reference.state_dict(), atol=1e-6, rtol=1e-5
    )


def mixed_oracle(world, masters, dtype, scale, step):
    """Set the masters' gradients as cast copies on all ranks give them."""
    for rank in range(world.size):
        cast = copy.deepcopy(masters).to(dtype)
        (scale * cast(data(step, rank).to(dtype)).float().square().mean()).backward()
        for master, weight in zip(masters.parameters(), cast.parameters(), strict=True):
            share = weight.grad.float() / world.size / scale
            master.grad = share if master.grad is None else master.grad + share


def features(model, *key):
    """In the compute dtype, as the oracle's are. A residual connection would keep them in fp32."""
    return data(*key).to(zero_state_of(model).config.compute_dtype or torch.float32)


def backward(world, model, optimizer, step, gain=1.0):
    with capture(False):
        loss = model(features(model, step, world.rank)).float().square().mean()
        optimizer.scale(gain * loss).backward()


@pytest.mark.parametrize("kind", ["adam", "sgd"])
@pytest.mark.parametrize(
    "settings",
    [
        {"stage": 0, "precision": "bf16"},
        {"stage": 1, "precision": "fp16", "loss_scale": 96},
        {"stage": 2, "precision": "bf16", "persistence_threshold": 7},
        {"stage": 3, "precision": "fp16", "initial_scale_power": 8, "loss_scale_window": 2},
        {"stage": 3, "precision": "bf16", "memory_budget": "1MiB"},
    ],
    ids=str,
)
@on_ranks(2, 4)
def test_16_bits_equal_cast_copies_and_later_edits_reach_them(world, settings, kind):
    masters = Stack()
    model, ours = sharded_pair(world, kind, masters, gradient_clipping=0.5, **settings)
    theirs, dtype = OPTIMIZERS[kind](in_groups(masters)), zerograph.Config(**settings).compute_dtype
    for step in range(4):
        mixed_oracle(world, masters, dtype, ours.loss_scale, step)
        backward(world, model, ours, step)
        norm = clip_grad_norm_(masters.parameters(), 0.5).item()
        for optimizer in (ours, theirs):
            optimizer.step()
            optimizer.zero_grad()
        assert ours.grad_norm == pytest.approx(norm, rel=1e-5)
        torch.testing.assert_close(zerograph.full_state_dict(model), masters.state_dict())
        # Rounding must not tip a cast.
        masters.load_state_dict(zerograph.full_state_dict(model))
        if step == 1:
            for each in (model, masters):
                each.blocks[1].up.weight.data.mul_(0.5)
    assert ours.loss_scale == settings.get("loss_scale", 1024 if dtype == torch.float16 else 1)


@pytest.mark.parametrize("stage", [0, 2])
@on_ranks(3)
def test_the_update_writes_the_16_bit_weights_and_one_rank_can_evaluate(world, stage):
    with on_dimension_0():
        model, optimizer = sharded_pair(world, "adamw", Stack(), stage=stage, precision="bf16")
    communicator = runtime_of(model).communicator
    backward(world, model, optimizer, 0)
    with (
        mock.patch.object(communicator, "all_gather", wraps=communicator.all_gather) as gathers,
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as sums,
    ):
        optimizer.step()
    assert [call.args[0].shape for call in sums.call_args_list] == [(16,)]
    assert gathers.call_count == (4 if stage else 0)
    assert not any(len(rows) for call in gathers.call_args_list for _, rows in call.args[2])
    with capture(False), torch.no_grad():
        output = model(features(model, 0)) if world.rank == 1 else None
    dist.barrier(world.group)
    reference = Stack().bfloat16()
    reference.load_state_dict(zerograph.full_state_dict(model))
    assert output is None or torch.equal(output, reference(data(0).bfloat16()))


@pytest.mark.parametrize("kind", ["adamw", "sgd"])
@pytest.mark.parametrize("stage", [0, 3])
@on_ranks(2, 3)
def test_a_gradient_that_is_not_finite_on_one_rank_skips_the_step_on_all(world, stage, kind):
    model, optimizer = sharded_pair(world, kind, Stack(), stage=stage, gradient_clipping=1)
    weight = model.blocks[2].up.weight
    for value in (math.nan, -math.inf, 1e30):
        optimizer.zero_grad()
        backward(world, model, optimizer, 0)
        # At stage 0 each rank has the whole gradient, and an edit of one copy is a mismatch.
        if world.rank == 1 or stage == 0:
            getattr(weight.grad, "to_local", weight.grad.detach)()[0, 0] = value
        if value != 1e30:
            match = "'blocks.2.up.weight' is not finite, so all ranks skip"
            with weights_stay(model), pytest.warns(UserWarning, match=match):
                optimizer.step()
            assert optimizer.step_was_skipped and not any(optimizer.state.values())
    optimizer.step()
    assert (optimizer.step_was_skipped, optimizer.skipped_steps) == (False, 2)
    assert optimizer.grad_norm == pytest.approx(1e30) and whole(weight).isfinite().all()


@pytest.mark.parametrize(
    ("settings", "overflows", "scales"),
    [
        ({}, "..x.x..x.xx", [8, 16, 16, 16, 8, 8, 16, 16, 16, 8, 4]),
        ({"consecutive_hysteresis": True}, "x.x.xx", [8, 8, 8, 8, 8, 4]),
        ({"hysteresis": 1, "min_loss_scale": 3}, "xx!", [4, 3, 3]),
        ({"loss_scale": 5}, "xxx...", [5] * 6),
    ],
)
@on_ranks(2)
def test_the_loss_scale_follows_the_overflows(world, settings, overflows, scales):
    settings = {"precision": "fp16", "initial_scale_power": 3, "loss_scale_window": 2, **settings}
    model, optimizer = sharded_pair(world, "sgd", Stack(depth=2), **settings)
    for step, (mark, scale) in enumerate(zip(overflows, scales, strict=True)):
        backward(world, model, optimizer, step, 1e8 if mark != "." and world.rank else 0.1)
        if mark == ".":
            optimizer.step()
        else:
            error = pytest.raises(zerograph.LossScaleError, match=r"'blocks\.0.*'min_loss_scale'")
            with weights_stay(model), error if mark == "!" else pytest.warns(UserWarning):
                optimizer.step()
        assert (optimizer.loss_scale, optimizer.step_was_skipped) == (scale, mark != ".")
        # All of it must survive in the state.
        state, optimizer = optimizer.state_dict(), zerograph.Optimizer(model, optimizer.optimizer)
        optimizer.load_state_dict(state)
        optimizer.zero_grad()


@on_ranks(2)
def test_a_step_needs_a_scaled_loss_and_gives_the_scale_to_terms_that_lack_it(world):
    masters = Stack(depth=2)
    model, ours = sharded_pair(world, "sgd", masters, precision="fp16", loss_scale=64)
    backward(world, model, ours, 0)
    with capture(False):
        model(features(model, 1, world.rank)).float().square().mean().backward()
    for step in range(2):
        mixed_oracle(world, masters, torch.float16, 64, step)
    for optimizer in (ours, OPTIMIZERS["sgd"](in_groups(masters))):
        optimizer.step()
        optimizer.zero_grad()
    weights = zerograph.full_state_dict(model)
    torch.testing.assert_close(weights, masters.state_dict(), atol=1e-4, rtol=0)

    # Neither an earlier step's scaled loss nor a look at the scale counts.
    loss_of(model, world.rank).backward()
    assert ours.loss_scale == 64
    with weights_stay(model):
        with pytest.raises(UnsupportedError, match=r"Call optimizer\.scale\(loss\)"):
            ours.step()
        if world.rank == 0:
            ours.scale(torch.ones(()))
        with pytest.raises(zerograph.RankMismatchError, match="not scaled on rank 1"):
            ours.step()


@pytest.mark.parametrize("kind", ["adamw", "sgd"])
@on_ranks(3)
def test_state_resumes_exactly_and_can_come_from_one_plain_process(world, kind):
    reference = Stack()
    theirs = OPTIMIZERS[kind](in_groups(reference))
    world.mean(lambda rank: loss_of(reference, 0, rank)).backward()
    theirs.step()
    state, results = theirs.state_dict(), []
    weights = copy.deepcopy(reference)
    for _ in range(2):
        model, ours = sharded_pair(world, kind, weights)
        ours.load_state_dict(copy.deepcopy(state))
        file = io.BytesIO()
        torch.save(ours.state_dict(), file)
        state = torch.load(io.BytesIO(file.getvalue()))
        assert ours.param_groups is ours.optimizer.param_groups
        backward(world, model, ours, 1)
        ours.step()
        results.append(zerograph.full_state_dict(model))
    theirs.zero_grad()
    world.mean(lambda rank: loss_of(reference, 1, rank)).backward()
    theirs.step()
    torch.testing.assert_close(*results, atol=0, rtol=0)
    torch.testing.assert_close(results[0], reference.state_dict())


@pytest.mark.parametrize("block", ["plain", "no_sync", "coalesce"])
@pytest.mark.parametrize(("stage", "kind"), [(0, "sgd"), (1, "adamw"), (3, "sgd")])
@on_ranks(2, 3)
def test_16_bit_gradients(world, stage, kind, block):
    masters = Stack()
    settings = {"stage": stage, "precision": "bf16", "persistence_threshold": 7}
    model, ours = sharded_pair(world, kind, masters, grad_accum_dtype="bf16", **settings)
    theirs = OPTIMIZERS[kind](in_groups(masters))
    with postponing(model, block):
        for step in range(2):
            backward(world, model, ours, step)
            mixed_oracle(world, masters, torch.bfloat16, 1, step)
    for parameter, master in zip(model.parameters(), masters.parameters(), strict=True):
        gradient = whole(parameter.grad)
        assert (parameter.dtype, gradient.dtype) == (torch.float32, torch.bfloat16)
        assert (gradient - master.grad).abs().max() <= 2**-6 * master.grad.abs().max()
        master.grad = gradient.clone().float()
    with pytest.raises(UnsupportedError, match=r"'grad_accum_dtype'.*zerograph\.Optimizer"):
        ours.optimizer.step()
    ours.step()
    theirs.step()
    assert {parameter.grad.dtype for parameter in model.parameters()} == {torch.bfloat16}
    torch.testing.assert_close(zerograph.full_state_dict(model), masters.state_dict())


@pytest.mark.parametrize("stage", [0, 2])
@on_ranks(2)
def test_the_communication_dtype_halves_the_reductions_as_predicted(world, stage):
    reference, sent = Stack(hidden=8), {}
    world.mean(lambda rank: loss_of(reference, rank)).backward()
    for dtype in (None, "bf16"):
        model = world.compile(copy.deepcopy(reference), stage=stage, communication_data_type=dtype)
        model.zero_grad()
        before = zerograph.explain(model).traffic["sent_bytes"]
        with capture(False):
            loss_of(model, world.rank).backward()
        explanation = zerograph.explain(model)
        sent[dtype] = explanation.traffic["sent_bytes"] - before
        nodes = explanation.to_dict()["nodes"]
        assert sent[dtype] == sum(n["sent_bytes"] for n in nodes if n["op"] == "reduce_scatter")
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            error = (whole(ours.grad) - theirs.grad).abs().max() / theirs.grad.abs().max()
            assert ours.grad.dtype == torch.float32 and error < (2**-6 if dtype else 1e-6)
    assert sent[None] == 2 * sent["bf16"]


@on_ranks(2)
def test_two_models_a_stray_parameter_a_late_group_and_hooks(world):
    def train(first, second, over_ranks):
        stray, calls = nn.Parameter(torch.ones(3)), []
        optimizer = inner = OPTIMIZERS["adamw"]([*first.parameters(), stray])
        if over_ranks == world.own:
            optimizer = zerograph.Optimizer(first, inner)
        optimizer.add_param_group({"params": second.parameters(), "lr": 0.03})
        optimizer.register_step_post_hook(lambda *_: calls.append("outer"))
        for step in range(3):
            loss = over_ranks(
                lambda rank, step=step: second(first(data(step, rank))).square().mean()
            )
            (loss + stray.square().sum()).backward()
            if optimizer is inner:
                clip_grad_norm_([*first.parameters(), *second.parameters(), stray], 0.4)
            optimizer.step()
            optimizer.zero_grad()
            if step == 1:
                inner.register_step_post_hook(lambda *_: calls.append("inner"))
        return stray, calls.count("outer"), calls.count("inner")

    references = Stack(depth=2), Stack(depth=2)
    models = [world.compile(copy.deepcopy(m), gradient_clipping=0.4) for m in references]
    with capture(False):
        torch.testing.assert_close(train(*models, world.own), train(*references, world.mean))
    for model, reference in zip(models, references, strict=True):
        torch.testing.assert_close(zerograph.full_state_dict(model), reference.state_dict())


@on_ranks(2)
def test_the_configs_optimizer_and_misuses(world):
    recipe = {"type": "adam", "params": {"lr": "1e-3"}}
    model = world.compile(Stack(), optimizer=recipe, precision="fp16", initial_scale_power=4)
    optimizer = zerograph.Optimizer(model)
    assert type(optimizer.optimizer) is torch.optim.AdamW
    assert (optimizer.defaults["lr"], optimizer.defaults["weight_decay"]) == (1e-3, 0)
    with capture(False):
        optimizer.scale(loss_of(model, 0)).backward()
        optimizer.step()
        late = loss_of(model, 0)
        optimizer.step()
        with pytest.raises(zerograph.StaleScheduleError):
            late.backward()
    with pytest.raises(UnsupportedError, match="Step after"), postponing(model, "coalesce"):
        optimizer.step()
    optimizer.param_groups[0]["lr"] = world.rank
    with weights_stay(model), pytest.raises(zerograph.RankMismatchError, match="lr 1 on rank 1"):
        optimizer.step()
    for given, match in (
        (optimizer, "Pass a plain"),
        (torch.optim.LBFGS(model.parameters()), "whole tensors"),
    ):
        with pytest.raises(UnsupportedError, match=match):
            zerograph.Optimizer(model, given)
    for recipe, match in (
        (None, "no 'optimizer'"),
        ({"type": "SGD", "params": {"lr": "auto"}}, r"'optimizer\.params\.lr' is 'auto'"),
    ):
        with pytest.raises(zerograph.ConfigError, match=match):
            zerograph.Optimizer(world.compile(Stack(), optimizer=recipe))


class Averaging(torch.optim.SGD):
    """Like a schedule-free optimizer, it puts other weights in place for an evaluation."""

    @torch.no_grad()
    def eval(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.mul_(0.5)


@on_ranks(2)
def test_the_wrapped_optimizers_own_methods_are_passed_on(world):
    def train(model, over_ranks):
        optimizer = Averaging(model.parameters(), lr=0.05)
        if over_ranks == world.own:
            optimizer = zerograph.Optimizer(model, optimizer)
        assert not hasattr(optimizer, "train")
        over_ranks(lambda rank: model(data(rank)).square().mean()).backward()
        optimizer.step()
        optimizer.eval()
        return model(data(9)).detach()

    world.check(Stack(), train, False, stage=2)
