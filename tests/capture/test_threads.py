"""Other threads of a script may look at a model while it runs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import zerograph
from tests.models import Stack
from tests.ranks import on_ranks
from tests.world import data, plain_loop


@torch.compiler.disable
def in_a_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


class Watched(Stack):
    def forward(self, x, look):
        x = super().forward(x)
        in_a_thread(look)
        return x


@on_ranks(2)
def test_a_thread_sees_the_sharded_parameters_and_starts_no_gather(world):
    model, seen = world.compile(Watched(), capture="blocks"), []

    def look():
        before = zerograph.explain(model).traffic
        seen.extend([*model.parameters(), model.blocks[0].up.weight])
        assert zerograph.explain(model).traffic == before

    model(data(0), look if world.rank == 0 else lambda: None).sum().backward()
    expected = [*model.parameters(), model.blocks[0].up.weight] if world.rank == 0 else []
    assert list(map(id, seen)) == list(map(id, expected))


@on_ranks(2)
def test_two_forwards_at_once_are_refused(world):
    model = world.compile(Watched(), capture="blocks")
    with pytest.raises(zerograph.UnsupportedError, match="Two threads run a forward of Watched"):
        model(data(0), lambda: model(data(0), lambda: None))
    model(data(0), lambda: None).sum().backward()


class Delegating(Stack):
    def forward(self, x):
        for block in self.blocks:
            x = in_a_thread(lambda block=block, x=x: block(x))
        return x


@on_ranks(2)
def test_a_forward_may_run_its_blocks_in_a_thread(world):
    world.check(Delegating(), plain_loop(lr=0.02), capture="blocks")
