"""Expert parallelism gives what one process with all the experts gives."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import zerograph
from tests.models import Block
from tests.ranks import on_ranks, slow
from tests.world import PARTLY, capture, data, micro_loop, plain_loop, postponing
from zerograph.deepspeed.moe.layer import MoE


class Mixture(nn.Module):
    def __init__(self, ep_size, **options):
        super().__init__()
        self.first, self.last = Block(), Block()
        self.layers = nn.ModuleList(MoE(6, Block(), 4, ep_size, **options) for _ in range(2))

    def forward(self, x):
        x, balance = self.first(x), 0
        for layer in self.layers:
            output, loss, _ = layer(x)
            x, balance = x + output, balance + loss
        return self.last(x).square().mean() + 0.1 * balance


def loss(model, *key):
    return model(data(*key))


def training(loss):
    """A rank has only its own experts' parameters to report on."""
    return lambda model, over_ranks: any(map(any, plain_loop(loss)(model, over_ranks)))


def test_a_token_gets_the_weighted_sum_of_its_best_experts():
    expert, x = Block(), data(0, shape=(2, 5, 6))
    layer = zerograph.MoE(6, expert, 4, k=2)
    for copied in layer.experts:
        torch.testing.assert_close(copied.state_dict(), expert.state_dict())
        nn.init.normal_(copied.up.weight)
    output, balance, counts = layer(x)
    shares = layer.gate(x).softmax(-1)
    weights = shares * (shares >= shares.topk(2).values[..., 1:])
    everywhere = torch.stack([each(x) for each in layer.experts], dim=-1)
    expected = (everywhere * weights[..., None, :]).sum(-1) / weights.sum(-1, keepdim=True)
    torch.testing.assert_close(output, expected)
    assert counts.tolist() == (weights > 0).sum((0, 1)).tolist()
    firsts = nn.functional.one_hot(shares.argmax(-1), 4).float().mean((0, 1))
    torch.testing.assert_close(balance, 4 * (firsts * shares.mean((0, 1))).sum())


@pytest.mark.parametrize("ep_size", [1, 2])
@on_ranks(2)
def test_no_operator_would_wait_for_a_gpu_to_learn_a_size(world, ep_size):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.index.Tensor:
                assert all(index is None or index.dtype != torch.bool for index in args[1])
            elif torch.Tag.dynamic_output_shape in func.tags:
                assert (kwargs or {}).get("output_size") is not None, func
            return func(*args, **(kwargs or {}))

    model = world.compile(Mixture(ep_size, k=2, capacity_factor=0.5, min_capacity=1), hostile=False)
    with capture(False), Watch():
        loss(model, world.rank)


def test_tokens_are_dropped_only_past_a_capacity():
    x = data(0, shape=(1, 6)).expand(8, 6)
    for options, kept in (({}, 8), ({"capacity_factor": 1.5, "min_capacity": 1}, 3)):
        output, _, counts = MoE(6, Block(), 4, **options)(x)
        assert output.any(dim=1).tolist() == [True] * kept + [False] * (8 - kept)
        assert counts.max() == 8


@pytest.mark.parametrize(
    ("ep_size", "settings"),
    [
        (1, {}),
        (2, {"stage": 0}),
        (2, {"stage": 1}),
        (2, {"stage": 2, "persistence_threshold": 20}),
        (2, {}),
        (2, {"hpz_partition_size": 2}),
        slow(2, {"shard_size": 2}),
        (4, {"persistence_threshold": 20}),
    ],
    ids=str,
)
@on_ranks(4)
def test_results_do_not_depend_on_ep_size(world, ep_size, settings):
    # With three tokens a rank, some experts get none.
    model = world.check(Mixture(ep_size, k=2), training(loss), False, window=3, **settings)
    here = sum(expert is not None for expert in model.layers[0].experts)
    assert here == (4 if settings.get("stage") == 0 else 4 // ep_size)


@pytest.mark.parametrize("stage", [3, slow(1)])
@on_ranks(2)
def test_between_captured_graphs(world, stage):
    world.check(Mixture(2), training(loss), PARTLY, window=3, stage=stage)


@pytest.mark.parametrize("stage", [1, 2, 3])
@on_ranks(4)
def test_coalesced_and_clipped_with_all_tokens_at_one_expert(world, stage):
    def train(model, over_ranks):
        if over_ranks != world.own:
            norms = micro_loop("coalesce", loss, steps=2, lr=0.5, clip=0.1)(model, over_ranks)
            return list(map(float, norms))
        optimizer = zerograph.Optimizer(model, torch.optim.SGD(model.parameters(), lr=0.5))
        norms = []
        for step in range(2):
            with postponing(model, "coalesce"):
                for micro in range(3):
                    (loss(model, step, micro, world.rank) / 3).backward()
            optimizer.step()
            optimizer.zero_grad()
            norms.append(optimizer.grad_norm)
        return norms

    model = Mixture(2)
    model.layers[0].gate.requires_grad_(False).weight.zero_()
    world.check(model, train, False, window=3, stage=stage, gradient_clipping=0.1)


@pytest.mark.parametrize("kind", ["foreach", "fused"])
@on_ranks(4)
def test_torchs_optimizers_step_experts_and_the_rest_together(world, kind):
    def train(model, over_ranks):
        optimizer = torch.optim.AdamW(model.parameters(), 0.02, eps=0.1, **{kind: True})
        over_ranks(lambda rank: loss(model, rank)).backward()
        optimizer.step()

    world.check(Mixture(2), train, False, window=3)


@on_ranks(4)
def test_all_experts_are_there_to_build_load_and_generate(world):
    reference = Mixture(2)
    torch.manual_seed(0)
    with zerograph.Init(None, world.group):
        model = Mixture(2)
    world.compile(model)
    torch.testing.assert_close(zerograph.full_state_dict(model), reference.state_dict())
    for parameter in reference.parameters():
        nn.init.normal_(parameter, std=0.3)
    model.load_state_dict(reference.state_dict())
    with capture(False):
        torch.testing.assert_close(loss(model, world.rank), loss(reference, world.rank))
    with zerograph.unwrap_model_for_generation(model):
        for key in range(world.rank):
            torch.testing.assert_close(loss(model, key), loss(reference, key))


@on_ranks(2)
def test_a_rank_without_tokens_takes_part(world):
    def uneven(model, step, rank):
        return model(data(step, rank, shape=(5 * rank, 6)))[0].square().sum() / 5

    world.check(zerograph.MoE(6, Block(), 4, ep_size=2), training(uneven), False)


@on_ranks(2)
def test_ranks_that_run_different_layers_are_named(world):
    model = world.compile(copy.deepcopy(Mixture(2)))
    with capture(False), pytest.raises(zerograph.RankMismatchError, match="the same MoE layers"):
        model.layers[world.rank](data(0))


@on_ranks(3)
def test_ep_size_must_divide_the_ranks(world):
    with pytest.raises(zerograph.ConfigError, match=r"'ep_size' of 'layers\.0' is 2"):
        world.compile(Mixture(2))
