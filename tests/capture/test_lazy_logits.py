"""Lazy logits take no memory until their first use, and then act as the plain model's do."""

import contextlib
import copy
import pickle
from unittest import mock

import pytest
import torch
from torch import nn

import zerograph
from benchmarks import window
from tests.capture.test_loss_chunking import (
    Classifier,
    Reversed,
    flat,
    halve_odd_classes,
    small_chunks,
)
from tests.hf.test_transformers import tokens
from tests.ranks import on_ranks, slow
from tests.world import data, plain_loop
from zerograph.capture.lazy_logits import LazyHeads, LazyLogits
from zerograph.capture.modules import module_state_of
from zerograph.memory.device_limit import DeviceLimit
from zerograph.passes.chunk_loss import checksum

LIMIT = {"memory_limit": "1GiB", "capture": "model"}


class Capped(Classifier):
    def __init__(self, classes=11):
        super().__init__(None)
        self.head = nn.Linear(6, classes)

    def forward(self, x, labels):
        logits = 3 * torch.tanh(self.logits(x) / 3)
        return flat(logits.float(), labels), logits


def forward(model, *key, length=5):
    return model(data(*key, shape=(2, length, 6)), tokens(*key, length=length) % 11)


@contextlib.contextmanager
def always_lazy():
    """Make all logits lazy, whatever the script does. Yield a mock that counts their uses."""
    uses, nbytes = mock.Mock(), LazyHeads.nbytes

    def noting(*args, **options):
        uses.nbytes = nbytes(*args, **options | {"fused": True})
        return uses.nbytes

    with (
        small_chunks(),
        mock.patch.object(LazyHeads, "nbytes", noting),
        mock.patch.multiple(
            DeviceLimit, expects_lazy_logits=lambda *_: True, note_use_of_logits=uses
        ),
    ):
        yield uses


def with_a_hook(loss, logits):
    logits.register_hook(halve_odd_classes)
    return loss + logits.square().mean()


def with_an_edit(loss, logits):
    logits[0] = 1
    logits.mul_(2)
    return loss + logits.square().mean()


USES = [
    lambda loss, logits: loss,
    lambda loss, logits: loss + logits.float().square().mean(),
    lambda loss, logits: logits.mT[:, 3].mean(),
    lambda loss, logits: loss + Reversed.apply(logits).square().mean(),
    lambda loss, logits: (logits.register_hook(halve_odd_classes), loss)[1],
    with_a_hook,
]


@pytest.mark.parametrize(
    ("stage", "compiler"), [(3, "eager"), slow(0, "eager"), slow(2, "eager"), slow(3, "inductor")]
)
@on_ranks(2)
def test_gradients_through_lazy_logits_are_the_plain_ones(world, stage, compiler):
    """The ranks use their logits in different ways."""

    def loss(model, step, rank):
        loss, logits = forward(model, step, rank)
        kinds.append(type(logits))
        return USES[(step + rank) % len(USES)](loss, logits)

    kinds = []
    with always_lazy() as uses:
        world.check(
            Capped(), plain_loop(loss, steps=len(USES)), stage=stage, backend=compiler, **LIMIT
        )
    assert kinds[-len(USES) :] == [LazyLogits] * len(USES)
    assert uses.call_count == len(USES) - 1


class UsesItsLogits(Capped):
    def forward(self, x, labels):
        loss, logits = super().forward(x, labels)
        torch._dynamo.graph_break()
        return loss + logits.square().mean(), logits


@on_ranks(2)
def test_the_forward_may_use_its_logits_after_a_graph_break(world):
    model = UsesItsLogits()
    model.blocks.requires_grad_(False)
    model.head.bias.requires_grad_(False)
    with always_lazy() as uses:
        world.check(model, plain_loop(lambda *args: forward(*args)[0], steps=2), **LIMIT)
    assert uses.call_count == 2


@on_ranks(1)
def test_lazy_logits_act_as_plain_ones(world):
    def run(model):
        loss, logits = forward(model, 0)
        logits.retain_grad()
        (of_loss,) = torch.autograd.grad(loss, logits, retain_graph=True)
        loss.backward()
        values = logits.tolist(), logits.detach().numpy(), pickle.loads(pickle.dumps(logits)).data
        with_an_edit(*forward(model, 1)).backward()
        return of_loss, logits.grad, values, logits.data, model.head.weight.grad.abs().sum().item()

    plain = Capped()
    with always_lazy():
        model = world.compile(copy.deepcopy(plain), **LIMIT)
        torch.testing.assert_close(run(model), run(plain))


@pytest.mark.parametrize("stage", [3, slow(2), slow(0)])
@on_ranks(2)
def test_logits_outlast_a_step_only_with_their_weights_kept(world, stage):
    plain = Capped()
    stale = pytest.raises(zerograph.StaleScheduleError, match=r"logits.*'head\.weight'")
    with always_lazy() as uses:
        model = world.compile(copy.deepcopy(plain), stage=stage, **LIMIT)
        promises = module_state_of(model).zero_state.memory_limit.promises
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        outputs = [forward(model, index) for index in range(2)]
        sum(loss for loss, _ in outputs).backward()
        # A rank whose script has dropped its logits only joins the other's gather.
        logits = [logits for _, logits in outputs if world.rank == 0]
        del outputs
        assert promises.bytes_to_keep() == (4 * 11 * 7 if logits else 0)
        optimizer.step()
        assert promises.bytes_to_keep() == 0 and not uses.called
        later = forward(model, 0)[1]
        for index, found in enumerate(logits):
            torch.testing.assert_close(found, forward(plain, index)[1])
        with mock.patch.object(promises, "keep_weights"):
            optimizer.step()
        with stale:
            later.argmax()
        later = forward(model, 0)[1]
        model.head.weight.data.neg_()
        with stale:
            later.argmax()


@pytest.mark.parametrize("mode", [torch.enable_grad, slow(torch.no_grad), torch.inference_mode])
@on_ranks(1)
def test_a_forward_takes_no_room_for_logits_and_their_use_little_more(world, mode):
    def peak_of(function):
        return window.peak_bytes(function, torch.device("cpu"))

    plain, outputs = Capped(classes=512), []
    with always_lazy() as uses:
        model = world.compile(copy.deepcopy(plain), precision="bf16", hostile=False, **LIMIT)
        with mode():
            for length in (4, 8):
                forward(model, 0, length=length)
            peak = peak_of(lambda: outputs.extend(forward(model, 0, length=4096)))
    size = 2 * 4096 * 512 * 2
    assert peak < size / 2
    assert uses.nbytes == (size, 2 * size)
    loss, logits = outputs[0], outputs[1].float()
    assert not uses.called
    assert 2 * size < peak_of(logits.max) < 2.25 * size
    expected = forward(plain, 0, length=4096)
    torch.testing.assert_close((loss, logits), expected, atol=0.05, rtol=0.02)


@pytest.mark.parametrize("width", [8, 7])
def test_the_checksum_sees_edits_and_makes_no_copy(width):
    weight = torch.randn(4096, width * 9).bfloat16()
    edits = weight.flip(0), weight.roll(4, 1), weight.index_fill(0, torch.tensor(999), 0)
    assert not any(torch.equal(checksum([weight]), checksum([edited])) for edited in edits)
    assert window.peak_bytes(lambda: checksum([weight]), torch.device("cpu")) < weight.nbytes / 5
