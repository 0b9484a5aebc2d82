"""Parameters that are used under autograd, but not as a module's attribute in a forward."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import zerograph
from tests.models import Stack
from tests.ranks import on_ranks, slow
from tests.world import DISPATCHES_TO_SUBCLASSES, PARTLY, data, micro_loop, plain_loop, whole

pytestmark = pytest.mark.shares_graphs


class Net(Stack):
    def __init__(self):
        super().__init__(depth=2)
        self.head = nn.Linear(6, 5)
        self.scale = nn.Parameter(torch.linspace(0.5, 1.5, 6))
        self.temperature = nn.Parameter(torch.tensor(0.3))

    def logits(self, x):
        return F.linear(self(x) * self.scale, self.head.weight, self.head.bias)


class Product(torch.autograd.Function):
    """Takes the weight itself, and reads it again in its backward, as fused losses do."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.t()

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight, gradient.t() @ x


def penalty(model):
    return 0.01 * sum(p.square().sum() for p in model.parameters())


def chunked(model, hidden):
    return sum(F.linear(rows, model.head.weight).square().mean() for rows in hidden.split(1))


def recomputed(model, hidden):
    weight = model.head.weight
    return checkpoint(lambda h: F.linear(h, weight).tanh(), hidden, use_reentrant=False).mean()


def added_in_place(model, x, rank):
    total = model.scale * 2
    total += model.scale.exp()
    return (model(x) * total).square().mean() / 20


def redistributed(parameter):
    if not hasattr(parameter, "redistribute"):
        return parameter
    return parameter.redistribute(placements=[torch.distributed.tensor.Replicate()]).to_local()


USES = {
    "a factor": lambda m, x, _: (m(x) * m.scale).square().mean(),
    "a scalar": lambda m, x, _: (m(x) * m.temperature.exp()).square().mean(),
    "a method": lambda m, x, _: m.logits(x).square().mean(),
    "a view": lambda m, x, _: (m(x) @ m.head.weight.T[:, 1:]).square().mean(),
    "a derived tensor": lambda m, x, _: (m(x) * m.scale.sigmoid()).square().mean(),
    "an in-place sum": added_in_place,
    "full_tensor": lambda m, x, _: (m(x) * whole(m.scale)).square().mean(),
    "redistribute": lambda m, x, _: (m(x) * redistributed(m.scale)).square().mean(),
    "a penalty": lambda m, x, rank: m(x).square().mean() + penalty(m) * (1 + rank),
    "a penalty first": lambda m, x, _: penalty(m) + m(x).square().mean(),
    "norms": lambda m, x, _: m(x).mean() * (m.head.weight.norm() + m.scale.abs().max()) / 4,
    "chunks": lambda m, x, _: chunked(m, m(x)),
    "a checkpoint": lambda m, x, _: recomputed(m, m(x)),
    "a weight of the forward": lambda m, x, _: F.linear(m(x), m.blocks[0].up.weight).mean(),
    "a custom function": lambda m, x, _: Product.apply(m(x), m.head.weight).square().mean(),
    "a view in one": lambda m, x, _: Product.apply(m(x), m.head.weight[1:]).square().mean(),
    "a product in one": lambda m, x, _: Product.apply(m(x), m.head.weight * 2).mean(),
    "one and a penalty": lambda m, x, _: Product.apply(m(x), m.head.weight).mean() + penalty(m),
    "on one rank": lambda m, x, rank: (m(x) * m.scale if rank else m(x)).square().mean(),
}


def loss_with(use):
    return lambda model, *key: USES[use](model, data(*key), key[-1])


@pytest.mark.parametrize("stage", [slow(0), slow(2), 3])
@on_ranks(2)
def test_every_use_outside_a_forward_gets_the_mean_gradient(world, stage):
    for use in USES:
        if use == "one and a penalty" and stage and not DISPATCHES_TO_SUBCLASSES:
            continue
        try:
            world.check(Net(), plain_loop(loss_with(use), lr=0.05), stage=stage)
        except BaseException as error:
            error.add_note(f"The use is {use}.")
            raise


@pytest.mark.parametrize("stage", [0, 1, 3])
@on_ranks(3)
def test_these_gradients_accumulate_under_no_sync(world, stage):
    for use in ("a method", "a penalty", "a custom function", "a weight of the forward"):
        world.check(Net(), micro_loop("no_sync", loss_with(use), steps=2), stage=stage)


@pytest.mark.parametrize("stage", [0, 3])
@on_ranks(2)
def test_hooks_and_autograd_grad_see_the_mean(world, stage):
    def train(model, over_ranks):
        parameters = [model.head.weight, model.blocks[0].up.weight]
        for parameter in parameters:
            parameter.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))

        def loss(model, *key):
            hidden = model(data(*key))
            weights = parameters if DISPATCHES_TO_SUBCLASSES else map(whole, parameters)
            outputs = [Product.apply(hidden, weight) for weight in weights]
            return torch.cat(outputs, 1).square().mean() + chunked(model, hidden)

        found = torch.autograd.grad(over_ranks(lambda rank: loss(model, 9, rank)), parameters)
        return list(map(whole, found)), plain_loop(loss)(model, over_ranks)

    world.check(Net(), train, stage=stage)


@on_ranks(2)
def test_a_loss_or_an_optimizer_with_a_torch_compile_of_its_own(world):
    def regularized(hidden, weight):
        return F.linear(hidden, weight).square().mean() + 0.01 * weight.square().sum()

    @torch.compile(backend="aot_eager", fullgraph=True)
    def update(parameter, gradient):
        parameter.copy_(parameter.float() - 0.1 * gradient)

    class Compiled(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                update(parameter.detach(), parameter.grad)

    def train(model, over_ranks):
        loss, optimizer = (
            torch.compile(regularized, backend="aot_eager"),
            Compiled([model.head.weight], {}),
        )
        for _ in range(2):
            over_ranks(lambda rank: loss(model(data(rank)), model.head.weight)).backward()
            optimizer.step()
            model.zero_grad()

    world.check(Net(), train)


class FromAList(Net):
    """Keeps its parameters in a plain list, which is filled before or after `compile`."""

    def __init__(self):
        super().__init__()
        self.listed = [self.head.weight]

    def forward(self, x):
        return F.linear(super().forward(x) * self.listed[1], self.listed[0])


@pytest.mark.parametrize("stage", [1, 3])
@on_ranks(2)
def test_a_forward_may_take_parameters_from_a_list(world, stage):
    def train(model, over_ranks):
        model.listed.append(model.scale)
        return plain_loop()(model, over_ranks)

    world.check(FromAList(), train, PARTLY, stage=stage)


@on_ranks(2)
def test_the_chunks_of_a_loss_share_one_gather_and_one_reduction(world):
    model = world.compile(Net(), precision="bf16")
    hidden = data(world.rank).bfloat16().requires_grad_()
    loss = chunked(model, hidden)
    assert loss.dtype == torch.bfloat16
    assert zerograph.explain(model).traffic["all_gathers"] == 1
    loss.backward()
    assert zerograph.explain(model).traffic["reductions"] == 1
    assert model.head.weight.grad.dtype == torch.float32


@on_ranks(2)
def test_a_penalty_gathers_no_parameter(world):
    model = world.compile(Stack(width=64, hidden=64))
    penalty(model).backward()
    assert zerograph.explain(model).traffic["sent_bytes"] == 4 * len(list(model.parameters()))
    for parameter in model.parameters():
        torch.testing.assert_close(parameter.grad.to_local(), 0.02 * parameter.to_local())
