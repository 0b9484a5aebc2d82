"""A plain optimizer applies the config or raises, and ranks that would step differently raise."""

import copy
from unittest import mock

import pytest
import torch
from torch.nn.utils import clip_grad_norm_
from torch.optim import SGD

import zerograph
from tests.coordination.test_mismatches import weights_stay
from tests.models import Awkward, Stack
from tests.ranks import on_ranks
from tests.world import capture, data, loss_of, postponing, runtime_of
from zerograph import RankMismatchError, UnsupportedError

LIMIT = 0.2


def one_optimizer(model, backward, clip):
    optimizer = SGD(model.parameters(), lr=0.1)
    for step in range(3):
        backward(step)
        clip()
        optimizer.step()
        optimizer.zero_grad()


def two_optimizers(model, backward, clip):
    """The first one's step makes its gradients larger, which a second clipping would show."""
    parameters = list(model.parameters())
    first = SGD(parameters[::2], lr=0.05, momentum=0.9, nesterov=True, foreach=True)
    second = SGD(parameters[1::2], lr=0.1)
    for step in range(3):
        with postponing(model, "no_sync"):
            backward(step)
        clip()
        first.step()
        second.step()
        model.zero_grad()


def optimizers_in_turn(model, backward, clip):
    parameters = list(model.parameters())
    optimizers = SGD(parameters[::2], lr=0.1), SGD(parameters[1::2], lr=0.1)
    for step in range(4):
        backward(step)
        clip()
        optimizers[step % 2].step()
        model.zero_grad()


def closures(model, backward, clip):
    matrices = [p for p in model.parameters() if p.dim() == 2 and p.numel()]
    optimizers = SGD(model.parameters(), lr=0.1), torch.optim.Adafactor(matrices, eps=(0.01, 1e-3))
    for step in range(4):

        def closure(step=step):
            model.zero_grad()
            with postponing(model, "no_sync"):
                backward(step)
            clip()
            return step

        optimizer = optimizers[step // 2]
        assert (optimizer.step(closure) if step % 2 else optimizer.step(closure=closure)) == step


def a_script_that_clips_too(model, backward, clip):
    optimizer = SGD(model.parameters(), lr=0.1)
    for step, own_limit in enumerate((LIMIT / 2, LIMIT * 2)):
        backward(step)
        clip_grad_norm_(model.parameters(), own_limit)
        clip(is_over=own_limit > LIMIT)
        optimizer.step()
        optimizer.zero_grad()


def assigned_gradients(model, backward, clip):
    optimizer = SGD(model.parameters(), lr=0.1)
    backward(0)
    for step in range(2):
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.grad = torch.full_like(parameter, 1.0 + step)
        clip()
        optimizer.step()


class Doubling(SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                parameter.grad.mul_(2)
        super().step()


def a_step_inside_a_step(model, backward, clip):
    SGD(model.parameters())  # torch hooks a class's step when its first instance is made
    backward(0)
    clip()
    Doubling(model.parameters(), lr=0.1).step()


def check_clipping(world, source, loop, **settings):
    def train(model, over_ranks):
        def backward(step, scale=lambda loss: loss):
            scale(over_ranks(lambda rank: loss_of(model, step, rank))).backward()

        def clip(is_over=True, unscale=lambda: None):
            if over_ranks == world.mean:
                unscale()
                assert (clip_grad_norm_(model.parameters(), LIMIT) > LIMIT) == is_over

        loop(model, backward, clip)

    world.check(source, train, False, window=3, gradient_clipping=LIMIT, **settings)


@pytest.mark.parametrize(
    "loop",
    [
        one_optimizer,
        two_optimizers,
        optimizers_in_turn,
        closures,
        a_script_that_clips_too,
        assigned_gradients,
        a_step_inside_a_step,
    ],
)
@on_ranks(1, 2, 3, seed=2)
def test_the_configs_clipping_happens_once_in_a_step(world, loop):
    for source, stage in ((Stack(depth=2), 0), (Awkward(), 3)):
        check_clipping(world, source, loop, stage=stage)


@on_ranks(2)
def test_a_rank_without_a_backward_clips_with_the_others(world):
    reference = Stack(depth=2)
    model = world.compile(copy.deepcopy(reference), gradient_clipping=LIMIT)
    for each in (model, reference):
        parameters = list(each.parameters())
        for step, optimizer in enumerate((SGD(parameters[::2], 0.1), SGD(parameters[1::2], 0.1))):
            if each is model:
                with capture(False):
                    zerograph.accumulate(model, lambda s: loss_of(model, s), [step] * world.rank)
            else:
                (loss_of(reference, step) / 2).backward()
                assert clip_grad_norm_(parameters, LIMIT) > LIMIT
            optimizer.step()
            each.zero_grad()
    torch.testing.assert_close(zerograph.full_state_dict(model), reference.state_dict())


@pytest.mark.parametrize("fused", [False, True])
@on_ranks(2)
def test_a_grad_scalers_gradients_are_clipped_unscaled_and_its_overflows_are_skipped(world, fused):
    def loop(model, backward, clip):
        optimizer = SGD(model.parameters(), lr=0.1, fused=fused)
        scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
        for step, gain in enumerate((1, float("inf"), 1, 1)):
            backward(step, lambda loss, gain=gain: scaler.scale(gain * loss))
            if step == 3:
                scaler.unscale_(optimizer)
                clip()
            elif gain == 1:
                clip(unscale=lambda: scaler.unscale_(optimizer))
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert scaler.get_scale() == 32

    check_clipping(world, Stack(depth=2), loop, stage=0)
    check_clipping(world, Stack(depth=2), loop, precision="fp16", tolerance=2e-4)


@on_ranks(2)
def test_settings_that_a_plain_optimizer_cannot_apply_raise(world):
    def refused(match, step, **settings):
        model = world.compile(Stack(depth=2), hostile=False, **settings)
        with weights_stay(model), pytest.raises(UnsupportedError, match=match):
            step(model)

    def plainly(model):
        loss_of(model, world.rank).backward()
        SGD(model.parameters()).step()

    def inside_the_backward(model):
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(lambda p: SGD([p]).step())
        loss_of(model, world.rank).backward()

    def half_under_a_scaler(model):
        scaler = torch.amp.GradScaler("cpu")
        scaler.scale(loss_of(model, world.rank)).backward()
        scaler.step(SGD(model.blocks[0].parameters()))

    refused(r"fp16, and a plain SGD .* zerograph\.Optimizer", plainly, precision="fp16")
    refused("fp16, and a plain SGD", plainly, torch_autocast="fp16")
    refused("'zenflow'", plainly, zenflow=True, offload_optimizer="cpu")
    refused("cannot step inside a backward", inside_the_backward, gradient_clipping=1)
    refused(r"unscaled.* lacks 'blocks\.1\.up\.weight'", half_under_a_scaler, gradient_clipping=1)
    unscaled = {"precision": "fp16", "loss_scale": 1, "tolerance": 2e-4}
    check_clipping(world, Stack(depth=2), one_optimizer, **unscaled)


@on_ranks(2)
def test_ranks_that_would_step_differently_raise(world):
    model, rank = world.compile(Stack(depth=2)), world.rank
    parameters = list(model.parameters())

    def split(at):
        return [{"params": parameters[:at], "weight_decay": 0.1}, {"params": parameters[at:]}]

    differing = {
        r"weight_decay of 'blocks\.0\.up\.weight' is 0 on rank 0 and 0\.1 on rank 1": SGD(
            parameters, weight_decay=0.1 * rank
        ),
        r"betas .* \(0\.9, 0\.6\) on rank 1": torch.optim.Adam(
            parameters, betas=(0.9, 0.5 + 0.1 * rank)
        ),
        "maximize .* True on rank 1": SGD(parameters, maximize=bool(rank)),
        "lr 2 on rank 1": SGD(parameters, lr=torch.tensor(1.0 + rank)),
        r"'blocks\.0\.down\.weight' .* as 'blocks\.0\.up\.weight' is on rank 1": SGD(
            split(2 + rank)
        ),
        "Adam on rank 0 and AdamW on rank 1": (torch.optim.Adam, torch.optim.AdamW)[rank](
            parameters
        ),
    }
    with weights_stay(model):
        model(data(rank)).sum().backward()
        for match, optimizer in differing.items():
            for stepped in (optimizer, zerograph.Optimizer(model, optimizer)):
                with pytest.raises(RankMismatchError, match=match):
                    stepped.step()

    optimizer = torch.optim.Adam(parameters)
    optimizer.step()
    if rank == 0:
        optimizer.state[parameters[0]]["exp_avg"].zero_()
    with weights_stay(model), pytest.raises(RankMismatchError, match="edit"):
        optimizer.step()

    # The groups' order, their names and the addresses of their values change no result.
    groups = [group | {"name": rank, "schedule": lambda step: 1} for group in split(2)]
    optimizer = SGD(groups[:: -1 if rank else 1])
    channel = runtime_of(model).group_state.coordinator.channel
    with mock.patch.object(channel, "all_gather_object", wraps=channel.all_gather_object) as spy:
        optimizer.step()
    # One negotiation completes the gradients, and one compares the step.
    assert spy.call_count == 2


@pytest.mark.parametrize("stage", [0, 3])
@on_ranks(2)
def test_steps_inside_a_backward_that_differ_raise_before_the_weights_are_used(world, stage):
    model = world.compile(Stack(depth=2), stage=stage)
    weight = model.blocks[0].up.weight
    optimizer = SGD([weight], lr=0.1)
    weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    with capture(False):
        for decay in (0.1, 0.1, 0.1 * world.rank):
            optimizer.param_groups[0]["weight_decay"] = decay
            loss_of(model, world.rank).backward()
            model.zero_grad()
        with pytest.raises(RankMismatchError, match=r"blocks\.0\.up\.weight"):
            loss_of(model, world.rank)
