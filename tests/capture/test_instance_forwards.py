"""A `forward` that is set on a module's instance, as hub kernels and accelerate's hooks set it."""

import types

import pytest
import torch
import transformers as hf
from torch import nn

from tests.hf.test_transformers import DECODER, loss_of, matmuls
from tests.models import Block, Stack
from tests.ranks import on_ranks
from tests.world import data, plain_loop

pytestmark = pytest.mark.shares_graphs


def halving(self, x):
    return nn.functional.linear(x, self.weight, self.bias) / 2


def without_activation(self, x):
    return x + self.down(self.up(x))


def replace(module, forward):
    module.forward = types.MethodType(forward, module)


def wrap(module):
    inner = module.forward
    module.forward = lambda *args, **kwargs: 0.9 * inner(*args, **kwargs)


class Headed(Stack):
    def __init__(self):
        super().__init__(Block, depth=3)
        self.head = nn.Linear(6, 6)

    def forward(self, x):
        return self.head(super().forward(x))


PATCHES = {
    "a layer of one block": lambda model: replace(model.blocks[2].up, halving),
    "a block": lambda model: replace(model.blocks[2], without_activation),
    "around a block": lambda model: wrap(model.blocks[1]),
    "the head": lambda model: replace(model.head, halving),
    "around the model": wrap,
}


@pytest.mark.parametrize("capture", ["blocks", "model"])
@pytest.mark.parametrize("patch", PATCHES)
@on_ranks(2)
def test_set_after_a_step_removed_and_set_again(world, patch, capture):
    def train(model, over_ranks):
        for step in range(4):
            if step % 2:
                PATCHES[patch](model)
            else:
                for module in model.modules():
                    vars(module).pop("forward", None)
            plain_loop(steps=1)(model, over_ranks)

    world.check(Headed(), train, capture=capture)


@on_ranks(2)
def test_set_before_compile_under_an_outer_checkpoint(world):
    class Recomputing(Headed):
        def forward(self, x):
            for block in self.blocks:
                x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)
            return self.head(x)

    model = Recomputing()
    for block in model.blocks[1:]:
        replace(block, without_activation)
    world.check(model, plain_loop(lambda m, *key: m(data(*key)).square().mean()), capture="blocks")


class ShiftedNorm(nn.Module):
    """Stands for a hub kernel. It differs from the model's own norm, so that its use shows."""

    def forward(self, hidden_states):
        return (0.1 + self.weight) * nn.functional.rms_norm(hidden_states, self.weight.shape)


class Repository:
    def load(self):
        return ShiftedNorm


@pytest.mark.parametrize("checkpointing", [False, True])
@on_ranks(2)
def test_a_llama_that_the_kernels_library_patches_after_compile(world, checkpointing):
    import kernels

    def train(model, over_ranks):
        plain_loop(loss_of, steps=1)(model, over_ranks)
        mapping = {"RMSNorm": {"cpu": Repository()}}
        with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
            kernels.kernelize(model, mode=kernels.Mode.TRAINING, device="cpu")
        assert model.model.norm.forward.__func__ is ShiftedNorm.forward
        wrap(model.model.layers[1])
        plain_loop(loss_of, steps=2)(model, over_ranks)
        # A block's last product may be left out of its recomputation.
        return matmuls(model, 0) > 3 * 15 + 2

    model = hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER))
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    world.check(model, train, capture="blocks", persistence_threshold=20)
