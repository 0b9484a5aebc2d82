"""What scripts do to a whole model: copy it, change its parameters, and swap its weights."""

import copy

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn.utils import parametrizations, parametrize, prune
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import zerograph
from tests.models import Block, Stack
from tests.ranks import on_ranks, slow
from tests.world import PARTLY, REFUSED, capture, data, loss_of, plain_loop, whole

pytestmark = pytest.mark.shares_graphs

STAGES = pytest.mark.parametrize("stage", [0, 2, 3])


def weights(model):
    return [whole(p.detach()).clone() for p in model.parameters()]


def stepping(after_step, steps=3):
    def train(model, over_ranks):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(steps):
            over_ranks(lambda rank, step=step: loss_of(model, step, rank)).backward()
            optimizer.step()
            optimizer.zero_grad()
            after_step(model)

    return train


@STAGES
@on_ranks(2)
def test_a_deep_copy_is_a_compiled_model_of_its_own(world, stage):
    def train(model, over_ranks):
        plain_loop(steps=1)(model, over_ranks)
        twin, part = copy.deepcopy(model), copy.deepcopy(model.blocks[1])
        plain_loop(lr=0.3)(twin, over_ranks)
        plain_loop()(part, over_ranks)
        plain_loop(steps=1)(model, over_ranks)
        return weights(twin), weights(part)

    world.check(Stack(), train, stage=stage)


@STAGES
@on_ranks(2)
def test_moving_averages_follow_the_model(world, stage):
    def train(model, over_ranks):
        torch.manual_seed(0)
        plain, frozen = Stack().to(world.device), copy.deepcopy(model).requires_grad_(False)
        averaged = AveragedModel(model)
        decaying = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))

        @torch.no_grad()
        def update(model):
            averaged.update_parameters(model)
            decaying.update_parameters(model)
            for p, q, r in zip(*(m.parameters() for m in (model, plain, frozen)), strict=True):
                q.mul_(0.9).add_(p, alpha=0.1)
                r.data = r.data * 0.9 + p.data * 0.1

        stepping(update)(model, over_ranks)
        with torch.no_grad():
            return [(weights(m), m(data(1))) for m in (plain, frozen, averaged, decaying)]

    world.check(Stack(), train, stage=stage)


UPDATES = [
    lambda average, p: average.lerp_(p, 0.001),
    lambda average, p: average.data.mul_(0.999).add_(p.data, alpha=0.001),
    lambda average, p: torch._foreach_lerp_([average], [p], 0.001),
    lambda average, p: average.copy_(average.float() * 0.999 + p * 0.001),
    lambda average, p: setattr(average, "data", average.data.float() * 0.999 + p.data * 0.001),
]


@STAGES
@on_ranks(2)
def test_a_frozen_16_bit_weight_widens_when_it_is_edited(world, tmp_path, stage):
    def build(frozen):
        model = nn.Sequential(*(nn.Linear(6, 6, bias=False) for _ in UPDATES))
        for parameter in model.parameters():
            nn.init.constant_(parameter, 1.0 if frozen else 2.0).requires_grad_(not frozen)
        return world.compile(model, stage=stage, precision="bf16")

    model, average, resumed = build(False), build(True), build(True)
    average.load_state_dict({k: v / 2 for k, v in zerograph.full_state_dict(model).items()})
    assert {p.dtype for p in average.parameters()} == {torch.bfloat16}
    with torch.no_grad():
        for _ in range(32):
            for update, *pair in zip(
                UPDATES, average.parameters(), model.parameters(), strict=True
            ):
                update(*pair)
        assert average(torch.ones(1, 6, device=world.device)).min() > 1.1 * 6**5
    zerograph.save(tmp_path, average)
    zerograph.load(tmp_path, resumed)
    for value in (*weights(average), *weights(resumed)):
        torch.testing.assert_close(value, torch.full_like(value, 2 - 0.999**32))


class Halved(nn.Module):
    def forward(self, weight):
        return weight / 2


def grow(model):
    up, down = model.blocks[0].up, model.blocks[0].down
    up.weight.data = torch.cat([up.weight.data, up.weight.data[:2]])
    up.bias = nn.Parameter(torch.cat([up.bias, up.bias[:2]]))
    down.weight.data = nn.functional.pad(down.weight.data, (0, 2), value=0.1)


def add_and_remove_a_parametrization(model):
    parametrize.register_parametrization(model.blocks[1].up, "weight", Halved())
    with torch.no_grad():
        model(data(1))
    parametrize.remove_parametrizations(model.blocks[1].up, "weight")


CHANGES = {
    "a new block": lambda m: m.blocks.append(Block().to(data(0).device)),
    "a copied block": lambda m: m.blocks.append(copy.deepcopy(m.blocks[0])),
    "one block less": lambda m: m.blocks.pop(1),
    "a tie": lambda m: setattr(m.blocks[1].up, "weight", m.blocks[0].up.weight),
    "a parametrization": lambda m: parametrize.register_parametrization(
        m.blocks[1].up, "weight", Halved()
    ),
    "a removed one": add_and_remove_a_parametrization,
    "a weight norm": lambda m: parametrizations.weight_norm(m.blocks[1].up),
    "pruning": lambda m: prune.l1_unstructured(m.blocks[1].up, "weight", 0.3),
    "other shapes": grow,
}


@pytest.mark.parametrize("stage", [slow(0), slow(2), 3])
@on_ranks(2)
def test_a_model_whose_parameters_change_is_compiled_again(world, stage):
    for name, change in CHANGES.items():
        model = Stack(depth=3)
        plain = copy.deepcopy(model).to(world.device)
        world.compile(model, stage=stage)
        for each, over_ranks in ((plain, world.mean), (model, world.own)):
            plain_loop(steps=1)(each, over_ranks)
            torch.manual_seed(0)
            change(each)
            plain_loop(steps=2)(each, over_ranks)
        expected = {key: value.cpu() for key, value in plain.state_dict().items()}
        found = zerograph.full_state_dict(model)
        torch.testing.assert_close(found, expected, msg=lambda text, name=name: f"{name}: {text}")
        assert zerograph.explain(model).graphs


@on_ranks(2)
def test_a_change_on_one_rank_is_named(world):
    model = world.compile(Stack())
    if world.rank == 0:
        model.extra = nn.Parameter(torch.ones(3))
    with pytest.raises(zerograph.RankMismatchError, match="'extra'"):
        loss_of(model, 0).backward()


@pytest.mark.parametrize(("stage", "precision"), [(0, None), (2, None), (1, "bf16")])
@on_ranks(2)
def test_parameters_that_share_memory_go_on_doing_so(world, stage, precision):
    model, plain = Stack(), Stack().to(world.device)
    plain.load_state_dict(model.state_dict())
    for each in (model, plain):
        each.blocks[1].up.weight.data = each.blocks[0].up.weight.data
    plain_loop(lr=0.02)(world.compile(model, stage=stage, precision=precision), world.own)
    plain_loop(lr=0.02)(plain, world.mean)
    tolerance = 2e-3 if precision else 1e-5
    torch.testing.assert_close(weights(model), weights(plain), atol=tolerance, rtol=0)
    assert torch.equal(*(block.up.weight for block in model.blocks[:2]))


class Substituting(Stack):
    def forward(self, x):
        block = self.blocks[1]
        other = {"up.weight": 2 * self.blocks[0].up.weight, "down.bias": x.new_ones(6)}
        return super().forward(functional_call(block, other, x))


@STAGES
@on_ranks(2)
def test_functional_call_uses_the_given_tensors(world, stage):
    world.check(Substituting(), plain_loop(lr=0.02), PARTLY, stage=stage)

    def train(model, over_ranks):
        torch.manual_seed(0)
        other = dict(Stack().to(world.device).named_parameters())
        doubled = {name: 2 * p for name, p in model.named_parameters() if "down" in name}
        outputs = [functional_call(model, tensors, data(1)) for tensors in (other, doubled)]
        outputs[1].mean().backward()
        plain_loop()(model, over_ranks)
        return outputs, [type(p) is nn.Parameter for p in other.values()]

    world.check(Stack(), train, stage=stage)


def with_a_gradient_penalty(model, *key):
    x = data(*key).requires_grad_()
    output = model(x)
    (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
    return 0.2 * (output.square().mean() + slope.square().mean())


@pytest.mark.parametrize("stage", [0, 1, 2])
@on_ranks(2)
def test_a_gradient_penalty_works_where_the_weights_are_whole(world, stage):
    world.check(Stack(), plain_loop(with_a_gradient_penalty), REFUSED, stage=stage)
    without = lambda model, *key: model(data(*key).requires_grad_()).square().mean()  # noqa: E731
    world.check(Stack(), plain_loop(without), stage=stage)


@STAGES
@on_ranks(2)
def test_torch_func_over_the_inputs(world, stage):
    def train(model, over_ranks):
        slope = torch.func.grad(lambda x: model(x).square().sum())(data(1))
        with torch.no_grad():
            rows = torch.func.vmap(model)(data(2))
        return slope, rows, torch.func.jacrev(model)(data(3)[0]), plain_loop()(model, over_ranks)

    if stage < 3:
        world.check(Stack(), train, stage=stage)
    else:
        with pytest.raises(zerograph.UnsupportedError, match=r"torch\.func"):
            train(world.compile(Stack()), world.own)


def clamp(self):
    with torch.no_grad():
        self.temperature.clamp_(0.45, 0.55)


def clamp_data(self):
    self.blocks[0].up.weight.data.clamp_(-0.2, 0.2)


def assign_data(self):
    for key, query in zip(self.blocks[0].parameters(), self.blocks[1].parameters(), strict=True):
        key.data = 0.9 * key.data + 0.1 * query.data


class Editing(Stack):
    def __init__(self, edit):
        super().__init__(depth=2)
        self.temperature, self.edit = nn.Parameter(torch.tensor(0.7)), edit

    def forward(self, x):
        self.edit(self)
        return super().forward(x) * self.temperature


@pytest.mark.parametrize("captured", [True, False])
@STAGES
@on_ranks(2)
def test_a_forward_may_edit_its_weights_where_they_are_whole(world, stage, captured):
    def on_all_data(model, step, _):
        """One process edits once in a step, so it takes all ranks' data as one batch."""
        return model(torch.cat([data(step, rank) for rank in range(world.size)])).square().mean()

    for edit in (clamp, clamp_data, assign_data):
        model = Editing(edit)
        plain = copy.deepcopy(model).to(world.device)
        world.compile(model, stage=stage)
        with capture(captured):
            if stage == 3:
                with pytest.raises(zerograph.UnsupportedError, match="in place"):
                    loss_of(model, 0)
                continue
            plain_loop()(model, world.own)
        plain_loop(on_all_data)(plain, world.own)
        torch.testing.assert_close(weights(model), weights(plain))
