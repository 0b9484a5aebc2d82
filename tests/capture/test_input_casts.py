"""A floating input keeps its value until it meets a 16-bit operand."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import zerograph
from tests.ranks import on_ranks, slow
from tests.world import capture, data, whole

WAYS = ["eager", "model", "blocks", slow("inductor")]


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.own, self.of_time = nn.Linear(6, 6), nn.Linear(6, 6)

    def forward(self, hidden, time):
        return self.own(hidden).tanh() + self.of_time(time)


class Denoiser(nn.Module):
    """bf16 has neither its timestep nor its target, and fp16 not its count."""

    def __init__(self, checkpoints=False):
        super().__init__()
        self.first, self.blocks = nn.Linear(6, 6), nn.ModuleList([Layer(), Layer()])
        self.checkpoints = checkpoints

    def forward(self, features, timestep, target, count, cast=lambda tensor: tensor):
        hidden, time = self.first(features), cast((timestep * torch.arange(6)).sin())
        for block in self.blocks:
            if self.checkpoints:
                hidden = checkpoint(block, hidden, time, use_reentrant=False)
            else:
                hidden = block(hidden, time)
        return F.mse_loss(hidden.float() + 2000, target, reduction="sum") / count * 4096


def check(world, model, inputs, cast_inputs, way, precision="bf16", tolerance=0):
    """Compare with the plain model in 16 bits, which gets `cast_inputs(dtype)`."""
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    reference = copy.deepcopy(model).to(world.device, dtype)
    (expected := reference(*cast_inputs(dtype))).backward()
    settings = {"backend": way} if way == "inductor" else {}
    world.compile(
        model, precision=precision, capture="blocks" if way == "blocks" else "auto", **settings
    )
    with capture(way != "eager"):
        (loss := model(*inputs)).backward()
    close = {"rtol": tolerance, "atol": tolerance}
    torch.testing.assert_close(loss, expected, **close)
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        scale = theirs.grad.abs().max().item()
        torch.testing.assert_close(whole(ours.grad) / scale, theirs.grad.float() / scale, **close)
    return model


@pytest.mark.parametrize("way", WAYS)
@on_ranks(2)
def test_timesteps_targets_and_counts_keep_their_values(world, way):
    others = torch.full((3, 1), 997.0), torch.full((3, 6), 2001.0), torch.tensor(65536.0)

    def cast_inputs(dtype):
        return data(0).to(dtype), *others, lambda tensor: tensor.to(dtype)

    for precision, checkpoints in (("bf16", False), ("fp16", True)):
        tolerance = 0.02 if way == "inductor" else 0
        inputs = data(0), *others
        model = check(world, Denoiser(checkpoints), inputs, cast_inputs, way, precision, tolerance)
        assert bool(zerograph.explain(model).graphs) == (way != "eager")


class Meetings(nn.Module):
    """The features meet a weight in each kind of op that wants one dtype."""

    def __init__(self):
        super().__init__()
        self.matrix = nn.Parameter(torch.randn(6, 6))
        self.layers = nn.ModuleList(
            [nn.Conv1d(4, 4, 1), nn.LayerNorm(6), nn.GroupNorm(2, 4), nn.RMSNorm(6), nn.PReLU()]
        )
        self.attention = nn.MultiheadAttention(6, 2)

    def forward(self, x):
        keys, rows = x @ self.matrix, torch.arange(2, device=x.device)
        written = keys.clone()
        written[rows] = x[:2]
        results = [
            *(layer(x) for layer in self.layers),
            torch.einsum("abc,cd->abd", x, self.matrix),
            F.scaled_dot_product_attention(x, keys, value=keys),
            self.attention(x, x, x)[0],
            written,
            keys.index_add(0, rows, x[:2]),
        ]
        return sum(result.float().square().mean() for result in results)


@pytest.mark.parametrize("way", ["eager", "model"])
@on_ranks(2)
def test_features_go_into_every_kind_of_layer(world, way):
    features = data(0, shape=(3, 4, 6))
    model = check(
        world, Meetings(), [features], lambda dtype: [features.to(dtype)], way, "bf16", 0.01
    )
    assert bool(zerograph.explain(model).read_eagerly) == (way == "eager")


class Regressor(nn.Linear):
    def forward(self, x, target):
        return F.huber_loss(super().forward(x).add(1000), target, delta=100.0)


@on_ranks(1)
def test_a_loss_without_type_promotion_keeps_its_target(world):
    model, target = Regressor(6, 6), torch.full((3, 6), 1001.0)
    output = F.linear(*(t.bfloat16() for t in (data(0), model.weight, model.bias))).add(1000)
    expected = F.huber_loss(output.float(), target, delta=100.0)
    world.compile(model, precision="bf16")
    assert model(data(0).double(), target).item() == expected.item()
