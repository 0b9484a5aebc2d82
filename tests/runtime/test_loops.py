"""Training loops give what they give in one process."""

import copy
import gc
import weakref

import pytest
import torch
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

import zerograph
from tests.models import Awkward, Stack
from tests.ranks import on_ranks
from tests.world import PARTLY, capture, data, loss_of, plain_loop, runtime_of, whole

pytestmark = pytest.mark.shares_graphs

both_ways = pytest.mark.parametrize("captured", [True, False], ids=["graph", "eager"])


def accumulate(model, over_ranks, step):
    for micro in range(3):
        over_ranks(lambda rank, micro=micro: loss_of(model, step, micro, rank) / 3).backward()


def two_forwards(model, over_ranks, step):
    over_ranks(lambda rank: loss_of(model, step, rank) * loss_of(model, step, rank, 1)).backward()


def forwards_then_backwards(model, over_ranks, step):
    losses = [over_ranks(lambda rank, i=i: loss_of(model, step, i, rank)) for i in range(3)]
    losses[0].backward()
    losses[2].backward()


def retain_graph(model, over_ranks, step):
    loss = over_ranks(lambda rank: loss_of(model, step, rank))
    loss.backward(retain_graph=True)
    (loss / 2).backward()


def evaluate_before_the_step(model, over_ranks, step):
    with torch.inference_mode():
        model(data(step))
    over_ranks(lambda rank: loss_of(model, step, rank)).backward()
    with torch.no_grad():
        return model(data(step))


def input_gradient_only(model, over_ranks, step):
    def adversarial_loss(rank):
        x = data(step, rank).requires_grad_()
        (direction,) = torch.autograd.grad(model(x).sum(), x)
        assert all(p.grad is None for p in model.parameters())
        return model(x + 0.1 * direction).square().mean()

    over_ranks(adversarial_loss).backward()


def some_inputs(model, over_ranks, step):
    loss = over_ranks(lambda rank: loss_of(model, step, rank))
    loss.backward(inputs=[model.blocks[1].up.weight, model.blocks[3].down.bias])
    return [p.grad is None for p in model.parameters()]


def autograd_grad(model, over_ranks, step):
    parameters = list(model.parameters())
    gradients = torch.autograd.grad(over_ranks(lambda rank: loss_of(model, step, rank)), parameters)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        assert parameter.grad is None
        parameter.grad = gradient


def gradient_hooks(model, over_ranks, step):
    seen = []
    hooks = [
        model.blocks[1].up.weight.register_hook(lambda gradient: 2 * gradient),
        model.blocks[2].up.bias.register_post_accumulate_grad_hook(
            lambda p: seen.append(p.grad + 0)
        ),
    ]
    over_ranks(lambda rank: loss_of(model, step, rank)).backward()
    for hook in hooks:
        hook.remove()
    return [whole(gradient) for gradient in seen]


def checkpoint_from_outside(model, over_ranks, step):
    def loss(rank):
        x = checkpoint(model, data(step, rank), use_reentrant=False)
        x = checkpoint(model.blocks[1], x, use_reentrant=False)
        return checkpoint(model, x.tanh(), use_reentrant=True).square().mean()

    over_ranks(loss).backward()


def activations_on_the_host(model, over_ranks, step):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        loss = over_ranks(lambda rank: loss_of(model, step, rank))
    loss.backward()


def a_backward_that_fails(model, over_ranks, step):
    def fail(_):
        raise ArithmeticError

    def failing_loss(rank):
        x = data(step, rank).requires_grad_()
        x.register_hook(fail)
        return model(x).sum()

    with pytest.raises(ArithmeticError):
        over_ranks(failing_loss).backward()
    model.zero_grad()
    over_ranks(lambda rank: loss_of(model, step, rank)).backward()


def loop_of(backward):
    def train(model, over_ranks):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.5)
        observed = []
        for step in range(3):
            observed.append(backward(model, over_ranks, step))
            optimizer.step()
            optimizer.zero_grad(set_to_none=backward is not accumulate)
        return observed

    return train


@both_ways
@pytest.mark.parametrize(
    "backward", [accumulate, two_forwards, retain_graph, evaluate_before_the_step]
)
@on_ranks(1, 2, 3, seed=73)
def test_common_loops(world, backward, captured):
    for stage in (2, 3):
        world.check(Stack(), loop_of(backward), captured, stage=stage)


@both_ways
@pytest.mark.parametrize(
    "backward",
    [
        forwards_then_backwards,
        input_gradient_only,
        some_inputs,
        autograd_grad,
        gradient_hooks,
        checkpoint_from_outside,
        activations_on_the_host,
        a_backward_that_fails,
    ],
)
@on_ranks(2)
def test_other_uses_of_autograd(world, backward, captured):
    # A block that is called by itself under a checkpoint runs eagerly.
    captured = PARTLY if captured and backward is checkpoint_from_outside else captured
    for stage in (0, 3):
        world.check(Stack(), loop_of(backward), captured, stage=stage, persistence_threshold=7)


@on_ranks(2)
def test_a_gradient_penalty_is_right_where_it_is_not_refused(world):
    def loss(model, *key):
        x = data(*key).requires_grad_()
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().mean()

    world.check(Stack(), plain_loop(loss), captured=False, stage=2)


@on_ranks(2)
def test_a_forward_that_fails_on_all_ranks(world):
    def loss(model, *key):
        with pytest.raises(RuntimeError):
            model(data(*key, shape=(3, 5)))
        return loss_of(model, *key)

    world.check(Stack(), plain_loop(loss), captured=False)


@pytest.mark.parametrize("stage", [0, 1, 3])
@on_ranks(1, 2, 3, seed=1)
def test_clipping_and_parameter_groups(world, stage):
    def train(model, over_ranks):
        groups = [
            {"params": [p for p in model.parameters() if p.dim() == 2], "weight_decay": 0.1},
            {"params": [p for p in model.parameters() if p.dim() != 2], "lr": 0.5},
        ]
        optimizer = torch.optim.SGD(groups, lr=0.2)
        norms = []
        for step in range(3):
            accumulate(model, over_ranks, step)
            norms.append(whole(clip_grad_norm_(model.parameters(), 0.05, foreach=step == 0)))
            assert norms[-1] > 0.05
            optimizer.step()
            optimizer.zero_grad()
        return norms

    world.check(Awkward(), train, captured=False, stage=stage, window=3)


OPTIMIZERS = {
    "AdamW": {},
    "AdamW fused": {"fused": True},
    "Adam foreach": {"foreach": True, "amsgrad": True},
    "Adagrad": {},
    "RMSprop": {"momentum": 0.5},
    "NAdam": {},
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@on_ranks(3)
def test_elementwise_optimizers_built_before_compile(world, name):
    def take_step(model, parameters, optimizer, over_ranks, step):
        over_ranks(lambda rank: loss_of(model, 9, rank)).backward()
        optimizer.zero_grad()
        over_ranks(lambda rank: loss_of(model, step, rank)).backward()
        clip_grad_norm_(parameters, 0.1)
        optimizer.step()

    reference = Stack()
    model = copy.deepcopy(reference)
    for trained in (reference, model):
        parameters = list(trained.parameters())
        optimizer = getattr(torch.optim, name.split()[0])(parameters, 0.01, **OPTIMIZERS[name])
        take_step(trained, parameters, optimizer, world.mean, 0)
        if trained is model:
            world.compile(model, stage=2)
        over_ranks = world.own if trained is model else world.mean
        with capture(False):
            for step in range(1, 4):
                take_step(trained, parameters, optimizer, over_ranks, step)
    expected = reference.state_dict()
    torch.testing.assert_close(zerograph.full_state_dict(model), expected, atol=1e-5, rtol=1e-4)


@both_ways
@on_ranks(1, 2, 3, seed=19)
def test_one_model_feeds_another(world, captured):
    world.check_two_models(lambda step, rank: (0, 1), captured)


class Student(Stack):
    def forward(self, x, teacher):
        return super().forward(x) - teacher(x)


@on_ranks(2)
def test_a_compiled_model_called_inside_another(world):
    plain_teacher = Stack().requires_grad_(False)
    teacher = world.compile(copy.deepcopy(plain_teacher))

    def train(model, over_ranks):
        chosen = teacher if over_ranks == world.own else plain_teacher
        loop = plain_loop(lambda model, *key: model(data(*key), chosen).square().mean())
        return loop(model, over_ranks)

    world.check(Student(), train)


@both_ways
@pytest.mark.traces_anew
@on_ranks(2)
def test_a_dropped_model_is_freed(world, captured):
    model = world.compile(Stack(), hostile=False)
    with capture(captured):
        plain_loop()(model, world.own)
    remains = [weakref.ref(part) for part in (model, runtime_of(model), *model.parameters())]
    del model
    gc.collect()
    assert [part() for part in remains] == [None] * len(remains)
