"""Reads and edits of parameters and gradients, against the same on a plain model."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

import zerograph
from tests.models import Awkward, FewRows, Stack
from tests.ranks import on_ranks, slow
from tests.world import DISPATCHES_TO_SUBCLASSES, data, loss_of, whole

pytestmark = pytest.mark.shares_graphs

CLOSE = {"atol": 1e-5, "rtol": 1e-5}
STAGES = pytest.mark.parametrize("stage", [0, 1, 2, 3])


def pair(world, kind=Stack, **settings):
    """A compiled model and a plain one, each with the gradients of one batch."""
    model = kind()
    plain = copy.deepcopy(model).to(world.device)
    world.compile(model, **settings)
    backward(world, model, plain)
    return model, plain


def backward(world, model, plain, key=0):
    loss_of(model, key, world.rank).backward()
    world.mean(lambda rank: loss_of(plain, key, rank)).backward()


def assert_alike(model, plain, ending=""):
    """The shards whose names end so hold the plain values, and the next forward uses them."""
    for (name, ours), theirs in zip(model.named_parameters(), plain.parameters(), strict=True):
        if not name.endswith(ending):
            continue
        torch.testing.assert_close(whole(ours.detach()), theirs.detach(), msg=name)
        torch.testing.assert_close(whole(ours.grad), theirs.grad, msg=f"{name}.grad")
    with torch.no_grad():
        torch.testing.assert_close(loss_of(model, 7), loss_of(plain, 7), atol=1e-4, rtol=1e-4)


def like(t, seed=0):
    return data(seed, shape=t.shape).to(t.dtype)


READS = [
    lambda t: t.norm().item(),
    lambda t: float(t.detach().norm(1)),
    lambda t: torch.linalg.vector_norm(t, float("inf")).item(),
    lambda t: t.abs().max().item(),
    lambda t: t.min().item(),
    lambda t: t.mean().item(),
    lambda t: t.square().sum().item(),
    lambda t: (t > 0).sum().item(),
    lambda t: torch.count_nonzero(t).item(),
    lambda t: bool(torch.isfinite(t).all()),
    lambda t: bool((t > 0.3).any()),
    lambda t: float(f"{t.norm():.4f}"),
    lambda t: t.flatten().argmax().item(),
    lambda t: t.flatten()[-1].item(),
    lambda t: t.flatten().median().item(),
    lambda t: t.detach().cpu().numpy().copy(),
    lambda t: np.asarray(t.data.cpu()).sum(),
    lambda t: t.tolist(),
    lambda t: t.double().cpu().sum(-1),
    lambda t: t + like(t),
    lambda t: like(t) * t,
    lambda t: torch.where(like(t) > 0, t, 0.5),
    lambda t: t[like(t) > 0],
    lambda t: torch.cat([t.flatten(), like(t).flatten()]),
    lambda t: torch.stack([t.norm(), t.sum()]).norm(),
    lambda t: torch.dot(t.flatten(), like(t).flatten()),
    lambda t: torch.equal(t, t.clone()),
    lambda t: torch.allclose(t, like(t)),
    lambda t: like(t).copy_(t),
    lambda t: like(t).lerp_(t, 0.1),
    lambda t: like(t).flatten().view_as(t).type_as(t),
    lambda t: t.new_ones(2) + t.new_zeros(t.shape).sum(),
    lambda t: torch._foreach_norm([t, t * 2, like(t)]),
    lambda t: [row.sum() for row in t.reshape(-1, 1)[:2]],
    lambda t: copy.deepcopy(t.detach()).mul_(2).sum() - t.sum(),
]


def assign(t, index, value):
    t[index] = value


def set_data(t, value):
    t.data = value


def swap_out_and_back(t):
    backup = t.data
    t.data = like(t)
    t.data = backup * 0.5 + t.data * 0.1


def edit_a_view_later(t):
    view = t.view(-1)[1:]
    t.mul_(0.5)
    view.add_(view.clone())


EDITS = [
    lambda t: t.mul_(0.9),
    lambda t: t.add_(like(t), alpha=0.1),
    lambda t: t.copy_(like(t) / 3),
    lambda t: t.sub_(t.mean()),
    lambda t: t.div_(t.norm() + 1),
    lambda t: t.clamp_(-0.2, 0.3),
    lambda t: t.masked_fill_(like(t) > 1, 0),
    lambda t: t.masked_fill_(t < -0.2, 0.1),
    lambda t: torch.mul(t, 0.8, out=t),
    lambda t: torch._foreach_add_([t], [like(t)], alpha=0.05),
    lambda t: t.view(-1)[::2].mul_(-1),
    lambda t: t.flatten()[-1].fill_(0.25),
    lambda t: assign(t, ..., 0.1),
    lambda t: assign(t, t > 0.1, 0),
    lambda t: assign(t, like(t) > 0, 0.2),
    lambda t: set_data(t, t.data.clamp(0, 1)),
    lambda t: set_data(t, like(t) / 4),
    lambda t: t.normal_(0, 0.2),
    lambda t: t.add_(0.1 * torch.randn_like(t)),
    lambda t: nn.init.trunc_normal_(t, std=0.3),
    lambda t: nn.init.uniform_(t, -0.3, 0.3),
    lambda t: nn.init.constant_(t, 0.05),
    swap_out_and_back,
    edit_a_view_later,
]

MATRIX_EDITS = [
    lambda t: t[0].zero_(),
    lambda t: t[torch.tensor(-1)].zero_(),
    lambda t: t[-1].data.fill_(0.3),
    lambda t: assign(t, 0, 0),
    lambda t: assign(t, [0, -1], 0.3),
    lambda t: assign(t, slice(-2, None), t[:1].mean(0, keepdim=True)),
    lambda t: assign(t, (..., 1), t[..., 0]),
    lambda t: t.mT[1].mul_(2),
    lambda t: t.chunk(2, -1)[1].neg_(),
    lambda t: t.mul_(data(3, shape=t.shape[-1:]).sigmoid()),
    lambda t: t.index_fill_(0, torch.tensor([0], device=t.device), 0.1),
    lambda t: t.renorm_(2, 0, 0.5),
    lambda t: t.tril_(),
    lambda t: nn.init.kaiming_uniform_(t, a=3),
    lambda t: nn.init.xavier_normal_(t[:1]),
    lambda t: nn.init.orthogonal_(t, 0.5),
]

WAYS_IN = [lambda p: p, lambda p: p.data, lambda p: p.detach(), lambda p: p.grad]


def both(model, plain, name, way_in, op):
    """Apply an op to the same tensor of both models, with the same random numbers."""
    results = []
    for each in (model, plain):
        torch.manual_seed(1)
        results.append(op(way_in(each.get_parameter(name))))
    return results


@STAGES
@on_ranks(2, 3, seed=4)
def test_reads_give_the_plain_values(world, stage):
    model, plain = pair(world, stage=stage)
    for read in READS:
        for way_in in WAYS_IN:
            for name in ("blocks.1.up.weight", "blocks.2.down.bias"):
                torch.testing.assert_close(*both(model, plain, name, way_in, read), **CLOSE)


@pytest.mark.parametrize("stage", [slow(0), slow(1), 2, 3])
@on_ranks(2, 3, seed=3)
def test_edits_are_kept(world, stage):
    model, plain = pair(world, stage=stage)
    for position, edit in enumerate(EDITS + MATRIX_EDITS):
        with torch.no_grad():
            for number, way_in in enumerate(WAYS_IN):
                name = f"blocks.{number}.{'up' if position % 2 else 'down'}.weight"
                both(model, plain, name, way_in, edit)
        assert_alike(model, plain, "weight")
    # No edit overwrites a bias, so harm to one still shows now.
    assert_alike(model, plain)


@pytest.mark.parametrize("seed", [slow(0), 1, slow(2), 3, slow(4), 5])
@on_ranks(3)
def test_any_sequence_of_ops_matches_a_plain_model(world, seed):
    draw = random.Random(seed)
    offload = {"offload_param": "cpu"} if seed == 5 else {}
    kind, stage = (Awkward, FewRows)[seed % 2], (3, 2, 1, 3, 0, 3)[seed]
    model, plain = pair(world, kind, stage=stage, **offload)
    names = [name for name, p in plain.named_parameters() if p.grad is not None and p.numel()]
    for step in range(120):
        name, way_in = draw.choice(names), draw.choice(WAYS_IN)
        edits = EDITS + MATRIX_EDITS * (plain.get_parameter(name).dim() > 1)
        if draw.random() < 0.5:
            found = both(model, plain, name, way_in, draw.choice(READS))
            torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)
        else:
            with torch.no_grad():
                both(model, plain, name, way_in, draw.choice(edits))
        if step % 40 == 39:
            assert_alike(model, plain)
            model.zero_grad()
            plain.zero_grad()
            backward(world, model, plain, step)


@STAGES
@on_ranks(2)
def test_initialising_again_draws_the_plain_values(world, stage):
    model, plain = pair(world, stage=stage)
    for each in (model, plain):
        torch.manual_seed(3)
        each.apply(lambda module: getattr(module, "reset_parameters", lambda: None)())
    assert_alike(model, plain)


@on_ranks(2)
def test_parameters_gradients_and_norms_keep_the_methods_of_a_dtensor(world):
    model, plain = pair(world)
    ours, theirs = model.blocks[0].up.weight, plain.blocks[0].up.weight
    for tensor in (ours, ours.grad, ours.data, ours * 2, torch.zeros_like(ours)):
        assert isinstance(tensor, DTensor)
        assert len(tensor.to_local()) == (4, 3)[world.rank]
    torch.testing.assert_close(ours.t().full_tensor(), theirs.t())
    norms = [nn.utils.clip_grad_norm_(each.parameters(), 0.1) for each in (model, plain)]
    torch.testing.assert_close(norms[0].full_tensor(), norms[1])
    assert repr(norms[0]).startswith("tensor(")
    assert_alike(model, plain)


@on_ranks(2)
def test_pointwise_ops_send_nothing_and_clipping_sends_once(world):
    model, _ = pair(world)
    traffic = lambda: zerograph.explain(model).traffic["all_gathers"]  # noqa: E731
    before = traffic()
    with torch.no_grad():
        for p in model.parameters():
            p.addcdiv_(p.grad, p.grad.square().sqrt() + 1, value=-0.1).mul_(like(p)).normal_()
    assert traffic() == before
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    assert traffic() == before + 1


@pytest.mark.parametrize("stage", [1, 2])
@on_ranks(2)
def test_one_rank_alone_reads_the_weights_that_it_holds(world, stage):
    model, plain = pair(world, stage=stage)
    for each in (model, plain):
        torch.optim.SGD(each.parameters(), lr=0.1).step()
    if world.rank == 0:
        for read in READS[:20]:
            torch.testing.assert_close(
                *both(model, plain, "blocks.0.up.weight", WAYS_IN[0], read), **CLOSE
            )
    dist.barrier(world.group)


@on_ranks(2)
def test_other_ranks_shadow_one_ranks_read_of_a_parameter(world):
    model, plain = pair(world)
    if world.rank == 1:
        assert model.blocks[0].up.weight.tolist() == plain.blocks[0].up.weight.tolist()
    backward(world, model, plain, 1)
    assert_alike(model, plain)


@pytest.mark.parametrize("what", ["read", "edit"])
@on_ranks(2)
def test_one_rank_alone_gets_an_error_where_it_needs_the_others(world, what):
    model, _ = pair(world)
    weight = model.blocks[0].up.weight
    alone = {"read": lambda: weight.grad.norm().item(), "edit": lambda: weight.data[-1].zero_()}
    with pytest.raises(zerograph.RankMismatchError, match=rf"{what}s 'blocks\.0\.up\.weight'"):
        alone[what]() if world.rank == 0 else zerograph.barrier(model)


@on_ranks(2)
def test_edits_that_cannot_be_kept_raise(world):
    model, _ = pair(world)
    weight = model.blocks[0].up.weight
    for edit in (lambda: weight.mul_(2), lambda: weight[0].zero_()):
        with pytest.raises(RuntimeError, match="leaf Variable"):
            edit()
    with pytest.raises(ValueError, match="read-only"):
        weight.detach().cpu().numpy()[0] = 0


@STAGES
@on_ranks(2)
def test_a_broadcast_of_a_parameter_is_kept(world, stage):
    model, plain = pair(world, stage=stage)
    if stage and not DISPATCHES_TO_SUBCLASSES:
        with pytest.raises(NotImplementedError, match="broadcast_"):
            dist.broadcast(next(model.parameters()).data, group=world.group, group_src=0)
        return
    for parameter in model.parameters():
        dist.broadcast(parameter.data, group=world.group, group_src=0)
    assert_alike(model, plain)
