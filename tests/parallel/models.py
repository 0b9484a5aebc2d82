"""A model for torch's tensor parallelism, and the meshes of the tests' ranks."""

import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from tests import world
from tests.world import data


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(6), nn.Linear(6, 12), nn.Linear(12, 6)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Net(nn.Module):
    """The embedding and the head have 11 rows, which divide over no mesh."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.head = nn.Embedding(11, 6), nn.Linear(6, 11)
        self.blocks = nn.Sequential(*(Block() for _ in range(3)))
        self.scale = nn.Parameter(torch.rand(()) + 1)

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens))) * self.scale


def loss_of(model, *key):
    tokens = (data(*key, shape=(2, 5)) * 100).long() % 11
    return nn.functional.cross_entropy(model(tokens[:, :4]).flatten(0, 1), tokens[:, 1:].flatten())


def parallelize(model, mesh, by_sequence=False):
    """With `by_sequence`, each rank normalizes some positions, so those gradients are partial."""
    between = Shard(1) if by_sequence else Replicate()
    plan = {
        "blocks.*.up": ColwiseParallel(input_layouts=between),
        "blocks.*.down": RowwiseParallel(output_layouts=between),
        "embed": RowwiseParallel(input_layouts=Replicate(), output_layouts=between),
        "head": ColwiseParallel(input_layouts=between, output_layouts=Replicate()),
    }
    plan |= {"blocks.*.norm": SequenceParallel()} if by_sequence else {}
    return parallelize_module(model, mesh, plan)


@functools.cache
def mesh_of(dp, tp) -> DeviceMesh:
    assert dp * tp == dist.get_world_size()
    return init_device_mesh(world.DEVICE.type, (dp, tp), mesh_dim_names=("dp", "tp"))


def data_parallel(mesh):
    return world.World(mesh["dp"].get_group())
