"""What the tests of Muon, Adafactor and the 8-bit optimizers share."""

import copy
import importlib

import torch
from torch import nn

import zerograph
from tests.world import capture, data, runtime_of, whole
from zerograph import _torch

# On three ranks, these are even, uneven, leave a rank with no row, or are sharded on columns.
MATRICES = (12, 8), (11, 7), (4, 4), (1, 9), (2, 30), (20, 3), (8, 8), (6, 1)
TENSORS = *MATRICES, (), (7,), (1,), (6, 4, 5), (1, 9, 4), (2, 1, 12), (5, 3, 2, 2)
# The first is whole blocks on 2 and 3 ranks, and the last is too small for 8 bits.
BLOCKS = (96, 64), (67, 64), (2, 2304), (2, 3, 1280), (2, 4, 768), (4099,), (5, 7)


class Tensors(nn.Module):
    """Each element's gradient comes from one rank, so that the mean is exactly one process's."""

    def __init__(self, shapes):
        super().__init__()
        self.used = nn.ParameterList(torch.randn(shape) for shape in shapes)
        self.unused = nn.Parameter(torch.randn(shapes[0]))

    def forward(self, step, rank):
        weights = list(self.used)[: len(self.used) - (step == 1)]
        return sum((w * gradient(w, step, rank, n)).sum() for n, w in enumerate(weights))


def gradient(weight, step, rank, number):
    values = 12 * (3 * data(step, number, shape=weight.shape)).round()
    owners = (data(number, step, 0, shape=weight.shape) * 1000).long() % 3
    return (values * (owners == rank)).to(weight.dtype)


def named(path):
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def backward(model, over_ranks, step, scale=lambda loss: loss):
    with capture(False):
        scale(over_ranks(lambda rank: model(step, rank))).backward()


def train(model, optimizer, over_ranks, steps):
    for step in steps:
        backward(model, over_ranks, step)
        # torchao would compile its step for each shape.
        with torch.compiler.set_stance("force_eager"):
            optimizer.step()
        optimizer.zero_grad()


def train_both(world, shapes, make, **settings):
    """Train one process and the ranks, and return both models and both optimizers."""
    reference = Tensors(shapes).to(world.device)
    model = copy.deepcopy(reference)
    ours, theirs = make(model.parameters()), make(reference.parameters())
    world.compile(model, **settings)
    before = copy.deepcopy(reference.state_dict())
    train(model, ours, world.own, range(3))
    train(reference, theirs, world.mean, range(3))
    assert (reference.used[0] - before["used.0"]).abs().max() > 1e-3
    return model, ours, reference, theirs


def assert_same_weights(model, reference, tolerance=0.0):
    expected = {name: value.cpu() for name, value in reference.state_dict().items()}
    found = zerograph.full_state_dict(model)
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


def whole_state(optimizer, model):
    """The tensors of each parameter's state, with torchao's class as its codes and scales."""
    states = []
    for parameter in model.parameters():
        states.append({})
        for key, value in optimizer.state.get(parameter, {}).items():
            if hasattr(value, "codes"):
                states[-1] |= {key: value.codes, f"{key}_scale": value.scale}
            else:
                states[-1][key] = torch.as_tensor(whole(value))
    return states


def state_bytes(optimizer):
    """What this rank holds, apart from counters and the tables that all parameters share."""
    items = [item for state in optimizer.state.values() for item in state.items()]
    ignored = "step", "RMS", "qmap1", "qmap2"
    return sum(_torch.local_tensor(value).nbytes for key, value in items if key not in ignored)


def assert_explained(world, model, *optimizers):
    """Check `explain` against the state of a step with all gradients, and the bytes it sends."""
    traffic = runtime_of(model).communicator.traffic
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    # At stages 1 and 2, a step also gathers the new weights.
    gathers, before = traffic.all_gathers, traffic.sent_bytes
    with torch.compiler.set_stance("force_eager"):
        for optimizer in optimizers:
            optimizer.step()
    step = zerograph.explain(model).to_dict()
    if world.rank == 0:
        assert step["memory"]["model_states"]["optimizer"] == sum(map(state_bytes, optimizers))
        if traffic.all_gathers == gathers:
            assert step["traffic"]["optimizer_bytes_per_step"] == traffic.sent_bytes - before
    return step
