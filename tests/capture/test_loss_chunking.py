"""A linear head with cross entropy is computed in chunks, with the plain loss and gradients."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import zerograph
from tests.hf.test_transformers import DECODER, NO_DROPOUT, SIZES, VOCABULARY, build, tokens
from tests.models import Stack
from tests.ranks import on_ranks, slow
from tests.world import PARTLY, data, plain_loop
from zerograph.capture import chunked_loss, loss_chunking


@contextlib.contextmanager
def small_chunks():
    """Chunk the tests' tiny heads, and yield the list of the chunks' shapes."""
    shapes, kernel = [], chunked_loss.cross_entropy

    def noting(logits, *arguments, **options):
        shapes.append(tuple(logits.shape))
        return kernel(logits, *arguments, **options)

    with (
        mock.patch.multiple(loss_chunking, FEWEST_CLASSES=8, FEWEST_LOGITS=0),
        mock.patch.multiple(chunked_loss, _FEWEST_ROWS=1, cross_entropy=noting),
    ):
        yield shapes


def flat(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def in_place(logits, labels):
    logits[..., 0] -= 3
    return flat(logits, labels)


CHUNKED = {
    "plain": flat,
    "a sum": lambda x, y: flat(x.float(), y, reduction="sum") / 7,
    "a shift": lambda x, y: F.cross_entropy(x[..., :-1, :].reshape(-1, 11), y[:, 1:].reshape(-1)),
    "classes second": lambda x, y: F.cross_entropy(x[:, 2:].transpose(1, 2), y[:, 2:]),
    "a soft cap": lambda x, y: flat(1.5 * torch.tanh(x * 2 / 1.5), y),
    "a scale": lambda x, y: flat(x / 0.5, y.clamp(min=0), ignore_index=3),
    "other uses": lambda x, y: flat(x.tanh(), y) + 0.1 * x.logsumexp(-1).square().mean(),
    "no labels": lambda x, y: flat(x, y * 0 - 100).nan_to_num() + flat(x, y),
}
PLAIN = {
    "smoothing": lambda x, y: flat(x, y, label_smoothing=0.1),
    "each token": lambda x, y: flat(x, y, reduction="none").square().mean(),
    "some classes": lambda x, y: flat(x[..., 1:], y.clamp(max=9)),
    "a mask": lambda x, y: flat(x * (y[..., None] % 2), y),
    "an edit": in_place,
}


class Classifier(Stack):
    def __init__(self, loss, depth=2):
        super().__init__(depth=depth)
        self.head, self.loss = nn.Linear(6, 11), loss

    def logits(self, x):
        return self.head(super().forward(x))

    def forward(self, x, labels):
        return self.loss(self.logits(x), labels)


class WithItsOwnProduct(Classifier):
    def logits(self, x):
        return Stack.forward(self, x) @ self.head.weight.T + self.head.bias


def loss_of(model, step, rank):
    """Lengths change, and differ between ranks."""
    length = 5 + step * rank
    labels = tokens(step, rank, length=length) % 11
    labels[0, 3] = -100
    return model(data(step, rank, shape=(2, length, 6)), labels)


@pytest.mark.parametrize("capture", [slow("model"), "blocks"])
@on_ranks(2)
def test_hand_written_losses(world, capture):
    for name, loss in (CHUNKED | PLAIN).items():
        with small_chunks() as shapes:
            world.check(Classifier(loss), plain_loop(loss_of, steps=2), capture=capture)
        assert bool(shapes) == (name in CHUNKED), name
        assert all(rows <= 3 for rows, _ in shapes)
    with small_chunks() as shapes:
        captured = True if capture == "model" else PARTLY
        world.check(WithItsOwnProduct(flat), plain_loop(loss_of), captured, capture=capture)
    assert shapes


@pytest.mark.parametrize("frozen", ["head", "blocks"])
@on_ranks(2)
def test_frozen_parts_accumulation_and_a_retained_graph(world, frozen):
    def train(model, over_ranks):
        loss = over_ranks(lambda rank: loss_of(model, 1, rank))
        loss.backward(retain_graph=True)
        (2 * loss).backward()
        return loss.detach() * 0, plain_loop(loss_of, steps=1)(model, over_ranks)

    model = Classifier(flat)
    getattr(model, frozen).requires_grad_(False)
    with small_chunks() as shapes:
        world.check(model, train, stage=2)
    assert shapes


def language_model(name):
    if name == "gemma2":
        config = hf.Gemma2Config(**DECODER, head_dim=8, final_logit_softcapping=0.3)
        return hf.Gemma2ForCausalLM(config)
    if name == "cohere":
        return hf.CohereForCausalLM(hf.CohereConfig(**DECODER, logit_scale=3.0, eos_token_id=2))
    if name == "roberta":
        config = hf.RobertaConfig(vocab_size=VOCABULARY, **SIZES, **NO_DROPOUT)
        return hf.RobertaForMaskedLM(config)
    return build(name)


@pytest.mark.parametrize(
    "name", ["llama", "gemma2", *map(slow, ["bert", "gpt2", "cohere", "roberta", "t5", "mixtral"])]
)
@on_ranks(2)
def test_language_models_keep_their_logits(world, name):
    def loss(model, step, rank):
        ids = tokens(step, rank, length=9)
        counts = {"num_items_in_batch": torch.tensor(20)} if name == "llama" else {}
        output = model(input_ids=ids, labels=ids.masked_fill(ids < 9, -100), **counts)
        if rank == world.rank:
            seen.append((output.loss.detach(), output.logits.detach()))
        # Only the second step's loss uses the logits too.
        return output.loss + (output.logits.square().mean() if step == 1 else 0)

    seen = []
    with small_chunks() as shapes:
        world.check(language_model(name), plain_loop(loss), capture="blocks", window=3)
    assert shapes[0] == (5, VOCABULARY)
    torch.testing.assert_close(seen[3:], seen[:3])


@pytest.mark.parametrize("backend", [slow("eager"), "inductor"])
@on_ranks(2)
def test_the_backward_holds_no_logits_and_the_head_travels_once(world, backend):
    config = hf.Gemma2Config(
        **DECODER | {"vocab_size": 4096}, head_dim=8, tie_word_embeddings=False
    )
    model = hf.Gemma2ForCausalLM(config)
    ids, saved = tokens(world.rank, length=128), []
    expected = model(input_ids=ids, labels=ids).loss.item()
    world.compile(model, backend=backend, precision="bf16", capture="blocks", hostile=False)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.numel()) or t, lambda t: t
    ):
        loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    assert loss.item() == pytest.approx(expected, rel=1e-3)
    assert max(saved) < 256 * 4096 / 8
    nodes = [line for line in str(zerograph.explain(model)).splitlines() if "lm_head" in line]
    assert [sum(op in line for line in nodes) for op in ("all_gather", "reduce_scatter")] == [1, 1]
