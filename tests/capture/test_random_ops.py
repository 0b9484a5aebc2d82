"""A library's op that draws random numbers gives the same ones when the backward repeats it."""

import copy

import pytest
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tests.models import Block, Stack
from tests.ranks import on_ranks, slow
from tests.world import data, whole

calls = []


@torch.library.custom_op("zerograph_tests::noise", mutates_args=())
def noise(x: Tensor, rows: int, scale: float) -> Tensor:
    """Draws from the host's generator and from the device's."""
    calls.append("noise")
    return scale * torch.rand(rows, 1).to(x.device) + torch.rand_like(x)


@torch.library.custom_op("zerograph_tests::fill_with_noise", mutates_args=("out",))
def fill_with_noise(out: Tensor) -> None:
    calls.append("fill")
    out.uniform_()


noise.register_fake(lambda x, *_: torch.empty_like(x))


class Noisy(Block):
    def noisy(self, x):
        hidden = self.up(x)
        fill_with_noise(filled := torch.empty_like(hidden))
        factors = (noise(hidden.detach(), len(x), 2.0) for _ in range(2))
        return x + self.down((hidden * filled * next(factors)).tanh() * next(factors))

    def forward(self, x):
        return checkpoint(self.noisy, x, use_reentrant=False)


@pytest.mark.parametrize("backend", [slow("eager"), "inductor"])
@on_ranks(1)
def test_a_checkpoint_repeats_the_draws_of_the_forward(world, backend):
    def run(model):
        torch.manual_seed(1)
        calls.clear()
        for rows in (3, 4, 5):
            model(data(rows, shape=(rows, 6))).square().mean().backward()
        following = torch.rand(1), torch.rand(1, device=world.device)
        return following, [whole(p.grad) for p in model.parameters()]

    reference = Stack(Noisy, depth=2).to(world.device)
    model = world.compile(copy.deepcopy(reference), backend=backend)
    torch.testing.assert_close(run(reference), run(model))
    # An op that writes to its argument is saved, and the others run twice.
    assert (calls.count("fill"), calls.count("noise")) == (6, 24)
