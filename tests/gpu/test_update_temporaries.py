"""An optimizer's step has temporaries for a slice of the parameters, and not for all of them."""

import copy
from unittest import mock

import pytest
import torch

import zerograph
from benchmarks import window
from tests.models import Stack
from tests.ranks import on_ranks
from tests.world import whole
from zerograph.optim import update


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01)


def rmsprop_with_16_bit_gradients(model):
    optimizer = torch.optim.RMSprop(model.parameters(), lr=0.01, weight_decay=0.1)
    return zerograph.Optimizer(model, optimizer)


def muon(model):
    return torch.optim.Muon([p for p in model.parameters() if p.dim() == 2], lr=0.01)


def muon_with_16_bit_gradients(model):
    return zerograph.Optimizer(model, muon(model))


def give_gradients(model, step):
    """No forward runs, so no plan of the limit's does either."""
    torch.manual_seed(step)
    for parameter in model.parameters():
        parameter.grad = torch.randn(parameter.shape).to(parameter.device, parameter.grad_dtype)


@pytest.mark.parametrize(
    "build", [adamw, rmsprop_with_16_bit_gradients, muon, muon_with_16_bit_gradients]
)
@on_ranks(2)
def test_under_a_limit_a_step_takes_little_memory_and_gives_the_same_bits(world, build):
    torch.manual_seed(0)
    source, settings = Stack(depth=12, width=64, hidden=256), {"gradient_clipping": 1.0}
    if "16_bit" in build.__name__:
        settings |= {"precision": "bf16", "grad_accum_dtype": "bf16"}
    shards = 4 * sum(p.numel() for p in source.parameters()) / world.size

    def train(**limit):
        model = world.compile(copy.deepcopy(source), hostile=False, **settings, **limit)
        optimizer = build(model)
        # It runs after zerograph's own hook.
        optimizer.register_step_pre_hook(lambda o, *_: o.param_groups[0].update(lr=0.02))
        for step in range(2):
            give_gradients(model, step)
            peak = window.peak_bytes(optimizer.step, world.device)
        saved = optimizer.state_dict()
        state = {n: {k: whole(v) for k, v in own.items()} for n, own in saved["state"].items()}
        return peak, saved["param_groups"], (zerograph.full_state_dict(model), state)

    # The ranks must cut equal slices, whatever their limits.
    free, groups, expected = train()
    peak, own_groups, found = train(memory_limit=("8MiB", "1GiB")[world.rank])
    assert peak < 0.5 * shards < 0.9 * shards < free, (peak, free, shards)
    assert own_groups == groups
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="Dynamo cannot trace the foreach ops there")
@on_ranks(2)
def test_a_large_model_is_sliced_without_a_limit_unless_its_step_is_compiled(world):
    model = world.compile(Stack(depth=2))
    optimizer, ran = torch.optim.SGD(model.parameters(), lr=0.5), []
    optimizer.register_step_post_hook(lambda _, args, kwargs: ran.append(len(args[0].param_groups)))
    expected = zerograph.full_state_dict(model)
    with mock.patch.object(update, "_SLICE_ELEMENTS", 1), torch._dynamo.config.patch(disable=False):
        for step in (optimizer.step, torch.compile(optimizer.step, backend="eager")):
            for name, parameter in model.named_parameters():
                parameter.grad, expected[name] = torch.ones_like(parameter), expected[name] - 0.5
            step()
    assert ran == [len(expected), 1]
    torch.testing.assert_close(zerograph.full_state_dict(model), expected)
