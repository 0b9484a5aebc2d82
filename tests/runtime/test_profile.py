"""What torch's profiler sees of a step."""

from collections import Counter

import pytest
import torch
from torch import nn

from tests.models import Block, Stack
from tests.ranks import on_ranks
from tests.world import capture, data, micro_loop, runtime_of

pytestmark = pytest.mark.shares_graphs


def events_of(work):
    with torch.profiler.profile() as profiler:
        work()
    return Counter(event.name for event in profiler.events())


@pytest.mark.parametrize("scope", ["model", "blocks", "eager"])
@on_ranks(2)
def test_ranges_are_named_after_the_modules(world, scope):
    model = world.compile(Stack(), capture="blocks" if scope == "eager" else scope)
    with capture(scope != "eager"):
        model(data(0)).sum().backward()
        events = events_of(lambda: model(data(0)).sum().backward())
    ops = ["read"] if scope == "eager" else ["all_gather", "wait", "compute"]
    expected = {f"zerograph::{op} blocks.{i}" for op in (*ops, "reduce_scatter") for i in range(4)}
    assert expected <= events.keys()


class ThreeWays(Block):
    """One weight goes in as it is, one transposed, and a square one both ways."""

    def __init__(self):
        super().__init__()
        self.direct, self.both = nn.Parameter(torch.randn(6, 6) / 6), nn.Parameter(torch.eye(6))

    def forward(self, x):
        return (super().forward(x) @ self.direct @ self.both).tanh() @ self.both.t()


@pytest.mark.parametrize("backend", ["eager", "inductor"])
@on_ranks(2)
def test_products_add_to_the_waiting_sums_themselves(world, backend):
    loop = micro_loop("no_sync", steps=2, lr=0.2)
    model = world.check(Stack(ThreeWays, depth=2), loop, stage=1, backend=backend)
    runtime_of(model).gatherer.wait_for_all()
    with torch.profiler.profile() as profiler:
        micro_loop("no_sync", steps=1)(model, world.own)
    products = [event for event in profiler.events() if event.name == "zerograph_ops::product"]
    inside = Counter(child.name for event in products for child in event.cpu_children)
    # Of three micro-steps, the first makes the sums. A weight that is read twice is left out.
    assert inside["aten::addmm"] == 2 * 2 * 3
