"""What cannot work says so, and names the remedy."""

import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn

import zerograph
from tests.models import Block, Stack
from tests.ranks import on_ranks
from tests.world import capture, data, plain_loop, runtime_of

both_ways = pytest.mark.parametrize("captured", [True, False], ids=["graph", "eager"])


def assert_refused(model, error, match, compile):
    classes, parameters = [type(m) for m in model.modules()], list(model.parameters())
    with pytest.raises(error, match=match):
        compile(model)
    assert [type(m) for m in model.modules()] == classes
    assert all(a is b and a.numel() for a, b in zip(model.parameters(), parameters, strict=True))


def test_a_bad_config_leaves_the_model_alone():
    config = {"zero_optimization": {"stage": 4}}
    assert_refused(
        Stack(), zerograph.ConfigError, "stage' is 4", lambda m: zerograph.compile(m, config)
    )
    assert not dist.is_initialized()


def test_a_missing_compiler_leaves_the_model_alone(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("CXX", "no-such-compiler")
    match = r"C\+\+ compiler.*no-such-compiler.*backend='eager'"
    assert_refused(Stack(), zerograph.ToolchainError, match, zerograph.compile)


@pytest.mark.parametrize(
    ("layer", "match"),
    [
        (lambda: nn.Embedding(2, 2, sparse=True), "'1' has sparse gradients"),
        (lambda: nn.Embedding(2, 2, max_norm=1.0), "max_norm=None"),
        (lambda: torch.compile(Block()), "'1' is wrapped"),
    ],
)
def test_models_that_cannot_be_sharded(layer, match):
    model = nn.Sequential(Block(), layer())
    assert_refused(model, zerograph.UnsupportedError, match, zerograph.compile)


def test_the_api_wants_a_compiled_model():
    for function in (zerograph.explain, zerograph.invalidate, zerograph.full_state_dict):
        with pytest.raises(zerograph.ZerographError, match=r"Call zerograph\.compile"):
            function(Stack())


@pytest.mark.parametrize(("stage", "captured"), [(0, True), (3, True), (3, False)])
@on_ranks(2)
def test_double_backward(world, stage, captured):
    model = world.compile(Stack(), stage=stage)
    x = data(0).requires_grad_()
    with capture(captured), pytest.raises(zerograph.UnsupportedError, match="Double backward"):
        # At stages 0 to 2 it works for an input that is a leaf, and this one is not.
        (gradient,) = torch.autograd.grad(model(2 * x).sum(), x, create_graph=True)
        gradient.square().sum().backward()


@both_ways
@on_ranks(2)
def test_a_step_between_a_forward_and_its_backward(world, captured):
    model = world.compile(Stack())
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    with capture(captured):
        late = model(data(0)).sum()
        model(data(1)).sum().backward()
    optimizer.step()
    with pytest.raises(zerograph.StaleScheduleError, match=r"'blocks\.\d.*between a forward"):
        late.backward()


class EditsItsWeight(Block):
    def forward(self, x):
        with torch.no_grad():
            self.up.weight[0].clamp_(-0.1, 0.1)
        return super().forward(x)


@both_ways
@on_ranks(1)
def test_an_edit_inside_the_forward_at_stage_3(world, captured):
    model = world.compile(Stack(EditsItsWeight))
    with (
        capture(captured),
        pytest.raises(zerograph.UnsupportedError, match=r"blocks.0.up.weight' in place"),
    ):
        model(data(0))


class EditsAnActivation(Block):
    def forward(self, x):
        return self.up(x).tanh().mul_(2)


@on_ranks(1)
def test_autograd_still_notices_an_overwritten_activation(world):
    model = world.compile(EditsAnActivation())
    with capture(False), pytest.raises(RuntimeError, match="modified by an inplace operation"):
        model(data(0)).sum().backward()


@on_ranks(2)
def test_changes_to_a_compiled_model(world):
    model = world.compile(Stack())
    for change, match in (
        (lambda: world.compile(model), "compiled already"),
        (lambda: pickle.dumps(model), "full_state_dict"),
        (model.half, "set 'precision'"),
    ):
        with pytest.raises(zerograph.UnsupportedError, match=match):
            change()
    model.blocks[1] = world.compile(Block(), stage=1)
    with pytest.raises(zerograph.UnsupportedError, match=r"'blocks\.1\.down\.bias' was added"):
        model(data(0))


@pytest.mark.parametrize("name", ["LBFGS", "SparseAdam"])
@on_ranks(2)
def test_optimizers_that_need_whole_matrices(world, name):
    model = world.compile(nn.Linear(6, 5, bias=False))
    optimizer = getattr(torch.optim, name)(model.parameters())
    with pytest.raises(zerograph.UnsupportedError, match=f"{name} needs whole tensors"):
        optimizer.step(lambda: 0.0)


@on_ranks(2)
def test_parameters_that_share_memory_are_refused_at_stage_3_and_neighbours_are_not(world):
    model, flat = Stack(), torch.randn(84)
    first, second = (block.up.weight for block in model.blocks[:2])
    second.data = first.data
    with pytest.raises(zerograph.UnsupportedError, match=r"0.up.weight' and .*1.up.weight' share"):
        world.compile(model)
    first.data, second.data = flat.view(2, 7, 6)
    world.compile(model)


@on_ranks(2)
def test_a_timeout_of_any_length(world):
    world.check(Stack(), plain_loop(steps=1), False, timeout=1e300)


@pytest.mark.parametrize("failing", [(1,), (0, 1)], ids=["one", "all"])
@pytest.mark.parametrize("by_layer", [False, True])
@on_ranks(2)
def test_a_check_after_a_backward_raises_on_all_ranks_and_training_goes_on(
    world, failing, by_layer
):
    calls = []

    def check():
        calls.append(world.rank)
        return zerograph.ConfigError("No.") if world.rank in failing else None

    def failing_backward(model):
        def loss_fn(key):
            loss = model(x := data(key).requires_grad_()).sum()
            x.register_hook(lambda _: runtime_of(model).check_after_backward(check))
            return loss

        match = r"^No\.$" if world.rank in failing else r"^On rank 1: No\.$"
        with pytest.raises(zerograph.ConfigError, match=match):
            if by_layer:
                zerograph.accumulate(model, loss_fn, [0, 1])
            else:
                loss_fn(0).backward()
        assert all(parameter.grad is None for parameter in model.parameters())

    def train(model, over_ranks):
        if over_ranks == world.own:
            failing_backward(model)
        return plain_loop()(model, over_ranks)

    world.check(Stack(), train, captured=False)
    assert len(calls) == 1
