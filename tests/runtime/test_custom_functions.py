"""Custom autograd functions that run a module again in their backward."""

import functools
import itertools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.models import Block, Stack
from tests.ranks import on_ranks, slow
from tests.world import PARTLY, loss_of, plain_loop


class Tiles(torch.autograd.Function):
    """Keeps its weights as `way` says, and computes their gradients a row at a time."""

    @staticmethod
    def forward(ctx, block, way, x, *weights):
        ctx.block, ctx.way, ctx.weights = block, way, weights if way == "attribute" else ()
        ctx.save_for_backward(x, *(weights if way == "saved" else ()))
        return Block.forward(block, x)

    @staticmethod
    def backward(ctx, gradient):
        (x, *saved), block, terms = ctx.saved_tensors, ctx.block, []
        for row, own in zip(x.detach().split(2), gradient.split(2), strict=True):
            with torch.enable_grad():
                weights = saved or ctx.weights or block.weights()
                output = Block.forward(block, row.requires_grad_())
            if ctx.way == "backward":
                output.backward(own)
                terms.append([row.grad])
            else:
                terms.append(torch.autograd.grad(output, [row, *weights], own, allow_unused=True))
        of_rows, *of_weights = zip(*terms, strict=True)
        return None, None, torch.cat(of_rows), *(map(sum, of_weights) if of_weights else [None] * 4)


class Tiled(Block):
    def __init__(self, way, checkpoints):
        super().__init__()
        self.way, self.checkpoints = way, checkpoints

    def weights(self):
        return self.up.weight, self.up.bias, self.down.weight, self.down.bias

    def tiled(self, x):
        return Tiles.apply(self, self.way, x, *self.weights())

    def forward(self, x):
        return checkpoint(self.tiled, x, use_reentrant=False) if self.checkpoints else self.tiled(x)


def two_forwards(model, *key):
    return loss_of(model, *key) + loss_of(model, *key, 1)


WAYS = "attribute", "saved", "read", "backward"


def check(world, way, captured, stage, checkpoints=False):
    model = Stack(functools.partial(Tiled, way, checkpoints), depth=2)
    train = plain_loop(two_forwards, steps=2, lr=0.02)
    world.check(model, train, captured, stage=stage, capture="blocks", window=3)


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks(2)
def test_a_tiled_mlp_gets_the_gradients_of_its_weights(world, stage):
    for way, checkpoints in itertools.product(WAYS, (False, True)):
        check(world, way, False, stage, checkpoints)


@pytest.mark.parametrize("way", ["attribute", slow("saved"), slow("read"), "backward"])
@on_ranks(2)
def test_its_weights_may_come_out_of_a_graph(world, way):
    check(world, way, PARTLY, stage=3)
