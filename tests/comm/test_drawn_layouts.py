"""Every gradient equals one process's, for drawn shapes, settings and transports."""

import copy
import random

import torch
from torch import nn

import zerograph
from tests.ranks import on_ranks
from tests.world import Late, capture, data, postponing, runtime_of, use_transport, whole
from zerograph.comm.transports import Coalesced, Transport

# Sizes of 1 and sizes that the ranks do not divide move a parameter to another dimension.
SIDES = 1, 1, 2, 3, 4, 5, 6, 12, 24
PRECISIONS = {None: None, "bf16": torch.bfloat16, "fp16": torch.float16}


class Weights(nn.Module):
    """Each element of each parameter gets a gradient of its own, which depends on its value."""

    def __init__(self, shapes, dtypes):
        super().__init__()
        self.count = len(shapes)
        for number, (shape, dtype) in enumerate(zip(shapes, dtypes, strict=True)):
            setattr(self, f"p{number}", nn.Parameter(torch.randn(shape).to(dtype)))

    def forward(self, factors):
        weights = (getattr(self, f"p{number}") for number in range(self.count))
        return sum((p.float().sin() * f).sum() for p, f in zip(weights, factors, strict=True))


class Blocks(nn.Module):
    def __init__(self, blocks):
        super().__init__()
        self.blocks = nn.ModuleList(blocks)

    def forward(self, factors):
        return sum(block(own) for block, own in zip(self.blocks, factors, strict=True))


def draw_block(draw, ranks, dtypes):
    # Only a unit of even shards and one dtype travels as a single message.
    is_even = draw.random() < 0.5
    shapes = []
    for _ in range(draw.randint(1, 4)):
        shape = draw.choices(SIDES, k=draw.randint(not is_even, 3))
        if is_even:
            shape = [1] * draw.randint(0, 2) + [ranks * draw.choice(SIDES), *shape[:1]]
        shapes.append(shape)
    kinds = [draw.choice(dtypes)] * len(shapes) if is_even else draw.choices(dtypes, k=len(shapes))
    block = Weights(shapes, kinds)
    for parameter in list(block.parameters())[1:]:
        parameter.requires_grad_(draw.random() < 0.9)
    return block


def draw_settings(draw, ranks):
    settings = {
        "stage": draw.choice([0, 1, 2, 3, 3]),
        "persistence_threshold": draw.choice([0, 0, 7, 50, 100_000]),
        "precision": draw.choice([None, *PRECISIONS]),
        "communication_data_type": draw.choice([None, None, "fp32"]),
        "memory_budget": draw.choice([None, None, None, "1MiB"]),
    }
    if ranks == 4 and settings["stage"] == 3:
        settings |= draw.choice([{}, {"hpz_partition_size": 2}, {"shard_size": 2}])
    return settings


def check(world, seed, captured=False):
    """Return the layout, after two micro-steps whose gradients were those of one process."""
    draw = random.Random(seed)
    settings = draw_settings(draw, world.size)
    dtypes = [torch.float32] if settings["precision"] else [torch.float32] * 3 + [torch.float64]
    model = Blocks([draw_block(draw, world.size, dtypes) for _ in range(draw.randint(1, 3))])
    reference = copy.deepcopy(model).to(world.device, PRECISIONS[settings["precision"]])
    world.compile(model, single_messages=draw.random() < 0.8, **settings)
    if world.device.type == "cpu":
        use_transport(model, draw.choice([Late, Transport, Coalesced]))

    def factors(*key):
        return [
            [data(seed, *key, n, shape=p.shape) for n, p in enumerate(block.parameters())]
            for block in reference.blocks
        ]

    trained = {name: p for name, p in reference.named_parameters() if p.requires_grad}
    expected = dict.fromkeys(trained, 0)
    with postponing(model, draw.choice(["plain", "no_sync", "coalesce"])), capture(captured):
        for micro in range(2):
            model(factors(micro, world.rank)).backward()
            for rank in range(world.size):
                terms = torch.autograd.grad(reference(factors(micro, rank)), [*trained.values()])
                for name, term in zip(trained, terms, strict=True):
                    expected[name] = expected[name] + term.double() / world.size
    found = {n: whole(p.grad).double() for n, p in model.named_parameters() if p.grad is not None}
    about = f"seed {seed}, {settings}"
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5, msg=lambda m: f"{about}: {m}")
    assert zerograph.explain(model).traffic["reductions"] or world.size == 1
    return runtime_of(model).layout


def check_many(world, seeds):
    found = set()
    for seed in seeds:
        layout = check(world, seed)
        found |= {(layout.units[spec.unit].single_message, spec.dim > 0) for spec in layout.specs}
    assert len(found) == 4, "the draws miss a way in which shards travel"


@on_ranks(2)
def test_gradients_on_two_ranks(world):
    check_many(world, range(60))


@on_ranks(3)
def test_gradients_on_three_ranks(world):
    check_many(world, range(100, 140))


@on_ranks(4)
def test_gradients_on_four_ranks(world):
    check_many(world, range(200, 230))


@on_ranks(1, 2, 3)
def test_gradients_of_captured_graphs(world):
    for seed in range(300, 304):
        check(world, seed, captured=True)
