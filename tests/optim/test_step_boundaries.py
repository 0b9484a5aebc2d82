"""Every kind of step tells its model where it begins and ends, for the memory limit to measure."""

import functools
import math
from unittest import mock

import pytest
import torch

import zerograph
from tests.models import Stack
from tests.ranks import on_ranks
from tests.world import capture, loss_of
from zerograph import deepspeed
from zerograph.capture.lookup import zero_state_of


def adamw(model):
    return torch.optim.AdamW(model.parameters())


def with_a_closure(model):
    return mock.Mock(step=functools.partial(adamw(model).step, lambda: 0.0))


def wrapped(model):
    return zerograph.Optimizer(model, adamw(model))


def engine(model):
    config = zero_state_of(model).config
    return deepspeed.initialize(model=model, optimizer=adamw(model), config=config)[0]


@pytest.mark.filterwarnings("ignore:.*all ranks skip the step")
@on_ranks(2)
def test_the_masters_change_between_before_update_and_after_update(world):
    def check(build, gain=1.0, **settings):
        model = world.compile(Stack(depth=2), hostile=False, gradient_clipping=1.0, **settings)
        stepper, weight, seen = build(model), model.blocks[0].up.weight, []
        start = weight.to_local().detach().clone()

        def note(name):
            return lambda *_: seen.append((name, torch.equal(weight.to_local(), start)))

        with capture(False):
            (gain * loss_of(model, world.rank)).backward()
        notes = {name: note(name) for name in ("before_update", "after_update")}
        with mock.patch.multiple(zero_state_of(model), **notes):
            stepper.step()
        assert seen == [("before_update", True), ("after_update", gain == math.inf)]

    check(adamw)
    check(with_a_closure)
    check(wrapped)
    check(wrapped, math.inf)
    check(lambda model: zerograph.Optimizer(model, torch.optim.Adafactor(model.parameters())))
    check(wrapped, offload_optimizer="cpu")
    check(wrapped, offload_optimizer="cpu", zenflow=True)
    check(engine)
