"""The state of Muon, Adafactor and the 8-bit optimizers resumes on other ranks and stages."""

import copy

import pytest
import torch
import torch.distributed as dist

import zerograph
from tests.optim.sharded_updates import (
    BLOCKS,
    MATRICES,
    TENSORS,
    Tensors,
    assert_same_weights,
    backward,
    named,
    train,
    whole_state,
)
from tests.ranks import on_ranks
from tests.world import World


@pytest.mark.parametrize(
    ("kind", "shapes"),
    [
        ("torch.optim.Muon", MATRICES),
        ("torch.optim.Adafactor", TENSORS),
        ("transformers.optimization.Adafactor", TENSORS),
        ("bitsandbytes.optim.AdamW8bit", BLOCKS),
        ("torchao.optim.AdamW8bit", BLOCKS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@on_ranks(4)
def test_a_run_goes_on_as_one_process_does(world, tmp_path, kind, shapes):
    reference = Tensors(shapes)
    initial, theirs = copy.deepcopy(reference), named(kind)(reference.parameters())
    half = World(dist.new_subgroups(2)[0])
    for step, (ranks, stage) in enumerate([(world, 3), (half, 1), (world, 0), (world, 2)]):
        model = ranks.compile(copy.deepcopy(initial), stage=stage)
        ours = named(kind)(model.parameters())
        if step:
            zerograph.load(tmp_path / str(step), model, ours)
        # Every rank has the gradient of all four, which is exact on any number of them.
        train(model, ours, world.mean, [2 * step])
        train(reference, theirs, world.mean, [2 * step])
        assert_same_weights(model, reference, 1e-5)
        found, expected = whole_state(ours, model), whole_state(theirs, reference)
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)
        if ranks is world or world.rank < 2:
            zerograph.save(tmp_path / str(step + 1), model, ours)
        dist.barrier(world.group)


@on_ranks(2)
def test_muon_and_adamw_with_their_schedulers_go_into_one_checkpoint(world, tmp_path):
    def start():
        model = world.compile(Tensors([(12, 8), (7,), (5, 9), (3,)]))
        matrices, others = ([p for p in model.parameters() if p.dim() == n] for n in (2, 1))
        pair = [torch.optim.Muon(matrices, 0.05), torch.optim.AdamW(others, 0.05)]
        return model, pair, [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in pair]

    def step(model, optimizers, schedulers, number):
        backward(model, world.own, number)
        for each in (*optimizers, *schedulers):
            each.step()
        model.zero_grad()
        return zerograph.full_state_dict(model)

    job, resumed = start(), start()
    step(*job, 0)
    zerograph.save(tmp_path, *job)
    for wrong, match in (
        ((resumed[1][::-1],), "has Muon with 1 groups, and this is Adam"),
        (([*resumed[1], resumed[1][0]],), "fewer optimizers than were given"),
        ((resumed[1], resumed[2][:1]), "has the schedulers"),
    ):
        with pytest.raises(zerograph.CheckpointError, match=match):
            zerograph.load(tmp_path, resumed[0], *wrong)
    zerograph.load(tmp_path, *resumed)
    torch.testing.assert_close(step(*resumed, 2), step(*job, 2), atol=0, rtol=0)
