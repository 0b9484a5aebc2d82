"""Ranks that edit differently get the right result, or an error before a weight is used."""

import copy
import io
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import clip_grad_norm_

import zerograph
from tests.models import Block, Stack
from tests.ranks import on_ranks, slow
from tests.world import (
    DISPATCHES_TO_SUBCLASSES,
    capture,
    data,
    loss_of,
    plain_loop,
    runtime_of,
    whole,
)
from zerograph import RankMismatchError
from zerograph.coordination.edits import Evidence, agree, checksum, sketch
from zerograph.deepspeed.utils import safe_get_full_fp32_param

NAME = r"'blocks\.1\.up\.weight'"
STAGES = pytest.mark.parametrize("stage", [0, 1, slow(2), 3])


class Scaled(Stack):
    """Has a parameter without dimensions, which every stage replicates."""

    def __init__(self):
        super().__init__(depth=2)
        self.scale = nn.Parameter(torch.tensor(0.7))

    def forward(self, x):
        return super().forward(x) * self.scale


def pair(world, **settings):
    plain = Scaled()
    return world.compile(copy.deepcopy(plain), **settings), plain.to(world.device)


def own(tensor, rank):
    return data(rank, shape=tensor.shape)


def assign(tensor, value):
    tensor.data = value


# Each takes a tensor and the rank.
UNALIKE = [
    lambda t, rank: rank or t.data.copy_(own(t, 5)),
    lambda t, rank: rank or t.data.mul_(0.5),
    lambda t, rank: rank or t.detach().data.zero_(),
    lambda t, rank: rank or torch._foreach_mul_([t.detach()], 0.5),
    lambda t, rank: rank or assign(t, t.data * 2),
    lambda t, rank: t.data.mul_(-1 - rank),
    lambda t, rank: t.data.add_(own(t, rank)),
    lambda t, rank: t.data.div_(torch.tensor(1.0 + rank, device=t.device)),
    lambda t, rank: t.data.copy_(torch.full_like(t, rank)),
    lambda t, rank: t.data.view(-1)[0].fill_(rank),
    lambda t, rank: assign(t, own(t, rank)),
]


def assert_trains_alike(world, model, plain):
    plain_loop(steps=1)(plain, world.mean)
    plain_loop(steps=1)(model, world.own)
    expected = {name: value.cpu() for name, value in plain.state_dict().items()}
    torch.testing.assert_close(zerograph.full_state_dict(model), expected)


@STAGES
@on_ranks(2, 3, seed=2)
def test_edits_of_a_parameter_that_differ_raise_until_it_is_overwritten(world, stage):
    model, plain = pair(world, stage=stage)
    with capture(False):
        for name in ("blocks.1.up.weight", "scale"):
            for edit in UNALIKE:
                edit(model.get_parameter(name), world.rank)
                for _ in range(2):
                    with pytest.raises(RankMismatchError, match=f"not edited '{name}' alike"):
                        loss_of(model, 0)
                model.load_state_dict(plain.state_dict())
        earlier = copy.deepcopy(plain.state_dict())
        assert_trains_alike(world, model, plain)
        if world.rank == 0:
            model.load_state_dict(earlier)
        with pytest.raises(RankMismatchError, match="not edited"):
            loss_of(model, 0)


@STAGES
@on_ranks(2)
def test_every_use_of_a_weight_that_one_rank_has_edited_raises(world, stage, tmp_path):
    model, plain = pair(world, stage=stage)
    weight = model.blocks[1].up.weight
    zerograph.save(tmp_path / "good", model)
    optimizer = torch.optim.SGD(model.parameters())
    if world.rank == 0:
        weight.data.mul_(0.5)
    uses = [
        optimizer.step,
        lambda: zerograph.full_state_dict(model),
        lambda: zerograph.save(tmp_path / "bad", model),
        lambda: zerograph.export(model, tmp_path / "bad"),
        zerograph.unwrap_model_for_generation(model).__enter__,
    ]
    if stage:
        uses += [zerograph.GatheredParameters(weight).__enter__]
        uses += [lambda: safe_get_full_fp32_param(weight)]
    if stage == 3:
        uses += [torch.no_grad()(lambda: loss_of(model, 0)), weight.full_tensor, weight.tolist]
        uses += [weight.norm, lambda: (weight.data * 2).full_tensor()]
        uses += [lambda: loss_of(copy.deepcopy(model), 0)]
        uses += [lambda: torch.save(model.state_dict(), io.BytesIO())]
    with capture(False):
        for use in uses:
            with pytest.raises(RankMismatchError, match=r"edited.*modifier_rank=0"):
                use()
        assert not (tmp_path / "bad").exists()
        zerograph.barrier(model)
        zerograph.load(tmp_path / "good", model)
        assert_trains_alike(world, model, plain)


@pytest.mark.skipif(not DISPATCHES_TO_SUBCLASSES, reason="DTensor refuses the collective")
@STAGES
@on_ranks(2)
def test_loading_on_one_rank_and_broadcasting_is_right_or_raises_at_once(world, stage):
    model, _ = pair(world, stage=stage)
    plain = Scaled().to(world.device)

    def broadcast(parameters):
        for parameter in parameters:
            dist.broadcast(parameter.data, group=world.group, group_src=0)

    with capture(False):
        if world.rank == 0:
            model.load_state_dict(plain.state_dict())
        if stage:
            with pytest.raises(RankMismatchError, match=r"runs broadcast on.*modifier_rank=0"):
                broadcast(model.parameters())
            model.load_state_dict(plain.state_dict())
            # Every rank holds this one whole.
            plain.scale.data.fill_(0.3), world.rank or model.scale.data.fill_(0.3)
        broadcast([model.scale] if stage else model.parameters())
        assert_trains_alike(world, model, plain)


@pytest.mark.skipif(not DISPATCHES_TO_SUBCLASSES, reason="DTensor refuses the collective")
@on_ranks(2)
def test_a_sharded_tensor_cannot_sum_values_that_differ_by_rank(world):
    weight = pair(world, stage=2)[0].blocks[1].up.weight
    alike, unalike = torch.zeros_like(weight), torch.zeros_like(weight)
    alike += own(weight, 0)
    unalike += own(weight, world.rank)
    dist.all_reduce(alike, group=world.group)
    torch.testing.assert_close(whole(alike), 2 * own(weight, 0))
    for use in (
        lambda: dist.all_reduce(unalike, group=world.group),
        lambda: (unalike + alike).sum(),
        lambda: torch._foreach_norm([alike, unalike.clone()]),
    ):
        with pytest.raises(RankMismatchError, match=rf"{NAME}.*use a plain tensor"):
            use()


def set_gradient(parameter, value):
    parameter.grad = value


def between_backwards(model, rank, edit):
    if rank:
        edit()
    loss_of(model, 1, rank).backward()


@STAGES
@on_ranks(2)
def test_edits_of_gradients_that_differ_raise_before_the_step(world, stage):
    model, plain = pair(world, stage=stage)
    weight, optimizer = model.blocks[1].up.weight, torch.optim.SGD(model.parameters(), lr=0.1)
    edits = [lambda edit=edit: edit(weight.grad, world.rank) for edit in UNALIKE]
    edits += [
        lambda: model.scale.grad.add_(world.rank),
        lambda: set_gradient(weight, own(weight, world.rank)),
        lambda: clip_grad_norm_(model.parameters(), 0.01 * (1 + world.rank)),
        lambda: between_backwards(model, world.rank, model.zero_grad),
        lambda: between_backwards(model, world.rank, lambda: weight.grad.data.mul_(2)),
    ]
    with capture(False):
        for edit in edits:
            loss_of(model, world.rank).backward()
            edit()
            for _ in range(2):
                with pytest.raises(RankMismatchError, match=r"the gradient of .* alike.*clear"):
                    optimizer.step()
            model.zero_grad()
        assert_trains_alike(world, model, plain)


def assert_no_extra_exchange(model, step):
    """A steady step negotiates as often as it would if the ranks compared no edits."""
    coordinator = runtime_of(model).group_state.coordinator

    def exchanges():
        before = coordinator.channel.watchdog.exchanges
        step()
        return coordinator.channel.watchdog.exchanges - before

    with capture(False):
        found = [exchanges() for _ in range(3)][-1]
        with mock.patch.object(coordinator, "edit_logs", {}):
            assert found == exchanges()


@STAGES
@on_ranks(2)
def test_reads_on_one_rank_are_no_edits_and_steady_edits_cost_no_exchange(world, stage):
    model, _ = pair(world, stage=stage)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    mask = own(model.blocks[1].up.weight, 0) > 0

    def step():
        loss_of(model, world.rank).backward()
        model.blocks[1].up.weight.grad.mul_(mask)
        clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        optimizer.zero_grad()
        model.scale.data.clamp_(0, 0.5)

    for parameter in model.parameters() if world.rank == 0 else ():
        getattr(parameter, "to_local", parameter.detach)().detach().numpy()
    assert_no_extra_exchange(model, step)


@pytest.mark.parametrize("stage", [0, 3])
@on_ranks(4)
def test_only_the_ranks_that_hold_an_expert_must_edit_it_alike(world, stage):
    model = world.compile(zerograph.MoE(6, Block(), 2, ep_size=2), stage=stage)
    name, weight = next((n, p) for n, p in model.named_parameters() if "experts" in n)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step():
        model(data(world.rank, shape=(20, 6)))[0].square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    if "experts.1" in name:
        weight.data.mul_(0.5)
    assert_no_extra_exchange(model, step)
    if world.rank == 0:
        weight.data.mul_(0.5)
    with (
        capture(False),
        pytest.raises(RankMismatchError, match=r"experts.* alike: rank 0 .*rank 2"),
    ):
        step()


@on_ranks(4)
def test_replicas_of_a_shard_must_draw_alike(world):
    model, _ = pair(world, shard_size=2)
    model.blocks[1].up.weight.data.normal_(generator=torch.Generator().manual_seed(world.rank // 2))
    with capture(False), pytest.raises(RankMismatchError, match=NAME):
        loss_of(model, 0)


@on_ranks(2)
def test_random_fills_under_different_seeds_raise_only_for_replicas(world):
    model, _ = pair(world)
    torch.manual_seed(world.rank)
    with capture(False):
        model.blocks[1].up.reset_parameters()
        model.blocks[1].up.weight.data[:2].normal_()
        up, down = model.blocks[0].up, model.blocks[0].down
        for parameter, shape in ((up.weight, (9, 6)), (up.bias, (9,)), (down.weight, (6, 9))):
            parameter.data = drawn = torch.randn(shape)
        draws = world.size * [None]
        dist.all_gather_object(draws, drawn, group=world.group)
        assert torch.equal(whole(down.weight), draws[0])
        loss_of(model, 0).backward()
        model.scale.data.normal_(generator=torch.Generator().manual_seed(world.rank))
        with pytest.raises(RankMismatchError, match="'scale'"):
            loss_of(model, 0)


class Renormed(Stack):
    def forward(self, x):
        self.blocks[1].up.weight.detach().mul_(x.mean().sigmoid())
        return super().forward(x)


@pytest.mark.parametrize("stage", [0, 2])
@on_ranks(2)
def test_a_forward_that_edits_a_weight_by_its_own_batch_raises(world, stage):
    model = world.compile(Renormed(), stage=stage)
    with capture(False):
        loss_of(model, 0).backward()
        with pytest.raises(RankMismatchError, match=NAME):
            loss_of(model, world.rank)


class OwnLoss(torch.optim.Optimizer):
    """Takes its step's size from this rank's loss."""

    def step(self, *, loss):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.sub_(parameter.grad, alpha=loss)


@pytest.mark.parametrize("stage", [0, 3])
@on_ranks(2)
def test_an_optimizer_that_uses_a_value_of_its_rank_raises_at_the_next_forward(world, stage):
    model, _ = pair(world, stage=stage)
    with capture(False):
        (loss := loss_of(model, world.rank)).backward()
        OwnLoss(model.parameters(), {}).step(loss=loss.item())
        with pytest.raises(RankMismatchError, match="not edited"):
            loss_of(model, 0)


@given(
    length=st.sampled_from([1, 17, 4095, 8190, 9000]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float64, torch.int8]),
    place=st.floats(0, 0.999),
)
@example(length=1, dtype=torch.float64, place=0.0)
def test_checksums_and_sketches_see_any_element_and_sketches_allow_rounding(length, dtype, place):
    values = (data(length, shape=(length,)) * 20).to(dtype)
    values[0], values[-1] = 1, 2
    edited = values.clone()
    edited[int(place * length)] += 50

    def evidence(tensor):
        return Evidence(tuple(sketch(tensor).tolist()), 0)

    for other in (edited, -values, *[values.flip(0)] * (length > 1)):
        assert checksum(other) != checksum(values)
        assert not agree(evidence(other), evidence(values))
    assert checksum(values.repeat_interleave(2)[::2]) == checksum(values)
    rounded = values.double() * (1 + 1e-7 * data(0, shape=(length,)).double())
    assert agree(evidence(rounded), evidence(values))
