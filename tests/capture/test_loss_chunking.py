"""A linear head with cross entropy is computed in chunks, with the plain loss and gradients."""

import contextlib
import copy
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
from zerograph.capture.loss_chunking import LossChunking
from zerograph.kernels.cross_entropy import Transform
from zerograph.passes import chunk_loss, loss_op


@contextlib.contextmanager
def small_chunks():
    """Chunk the tests' tiny heads, and yield the list of the chunks' shapes."""
    shapes, kernel = [], loss_op.cross_entropy

    def noting(logits, *arguments, **options):
        shapes.append(tuple(logits.shape))
        return kernel(logits, *arguments, **options)

    with (
        mock.patch.multiple(chunk_loss, FEWEST_CLASSES=8, FEWEST_LOGITS=0),
        mock.patch.multiple(loss_op, _FEWEST_ROWS=1, cross_entropy=noting),
    ):
        yield shapes


def flat(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def in_place(logits, labels):
    logits[..., 0] -= 3
    return flat(logits, labels)


def bias_in_place(logits, labels):
    logits += torch.arange(11.0)
    return flat(logits, labels)


def edited_view(logits, labels):
    view = logits.flatten(0, 1)
    logits[0].mul_(2)
    return F.cross_entropy(view, labels.flatten())


def view_before_bias(logits, labels):
    view = logits.flatten(0, 1)
    logits.add_(torch.arange(11.0))
    return F.cross_entropy(view, labels.flatten())


def hooked(logits, labels):
    logits.register_hook(halve_odd_classes)
    return flat(logits, labels)


def without_gradient(logits):
    with torch.no_grad():
        return logits * 2


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return logits.view(logits.shape)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


CHUNKED = {
    "plain": flat,
    "a sum": lambda x, y: flat(x.float(), y, reduction="sum") / 7,
    "a shift": lambda x, y: F.cross_entropy(x[..., :-1, :].reshape(-1, 11), y[:, 1:].reshape(-1)),
    "classes second": lambda x, y: F.cross_entropy(x[:, 2:].transpose(1, 2), y[:, 2:]),
    "a soft cap": lambda x, y: flat(1.5 * torch.tanh(x * 2 / 1.5), y),
    "a scale": lambda x, y: flat(x / 0.5, y.clamp(min=0), ignore_index=3),
    "other uses": lambda x, y: flat(x.tanh(), y) + 0.1 * x.logsumexp(-1).square().mean(),
    "a number first": lambda x, y: flat(2 * torch.reshape(x, x.shape).contiguous(), y),
    "permuted": lambda x, y: F.cross_entropy(x.permute(1, 2, 0), target=y.T),
    "a bias": lambda x, y: flat(x + torch.arange(11.0)[None], y),
    "a bias in place": bias_in_place,
    "no labels": lambda x, y: flat(x, y * 0 - 100).nan_to_num() + flat(x, y),
}
PLAIN = {
    "smoothing": lambda x, y: flat(x, y, label_smoothing=0.1),
    "each token": lambda x, y: flat(x, y, reduction="none").square().mean(),
    "some classes": lambda x, y: flat(x[..., 1:], y.clamp(max=9)),
    "a mask": lambda x, y: flat(x * (y[..., None] % 2), y),
    "an edit": in_place,
    "an edit of a view": edited_view,
    "a view from before a bias": view_before_bias,
    "a hook": hooked,
    "no gradient": lambda x, y: flat(without_gradient(x), y) * x.mean(),
    "another gradient": lambda x, y: flat(Reversed.apply(x), y),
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


def in_a_graph(function):
    def backend(module, inputs):
        chunk_loss.chunk_loss(module)
        return module

    torch.compiler.reset()
    return torch.compile(function, backend=backend, dynamic=True, fullgraph=True)


def in_eager_code(function):
    def run(*args):
        with LossChunking():
            return function(*args)

    return run


def loss_and_gradients(function, head):
    head, hidden = copy.deepcopy(head), data(0, shape=(2, 5, 6)).requires_grad_()
    labels = tokens(0, length=5) % 11
    labels[0, 3] = -100
    loss = function(head, hidden, labels)
    return loss, torch.autograd.grad(loss, [hidden, *head.parameters()], materialize_grads=True)


@pytest.mark.parametrize("matching", [in_a_graph, in_eager_code])
@pytest.mark.parametrize("name", CHUNKED | PLAIN)
def test_the_matcher_takes_the_same_losses_in_a_graph_and_in_eager_code(matching, name):
    loss, head = (CHUNKED | PLAIN)[name], nn.Linear(6, 11)

    def function(head, hidden, labels):
        return loss(head(hidden), labels)

    with small_chunks() as shapes:
        found = loss_and_gradients(matching(function), head)
    torch.testing.assert_close(found, loss_and_gradients(function, head))
    assert bool(shapes) == (name in CHUNKED)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_eager_code_without_gradients_chunks_any_logits(mode):
    for name, is_chunked in {"a shift": True, "an edit": True, "smoothing": False}.items():
        loss, labels = (CHUNKED | PLAIN)[name], tokens(0, length=5) % 11
        with small_chunks() as shapes, mode():
            found = in_eager_code(loss)(data(0, shape=(2, 5, 11)), labels)
        torch.testing.assert_close(found, loss(data(0, shape=(2, 5, 11)), labels))
        assert bool(shapes) == is_chunked


@pytest.mark.parametrize("matching", [in_a_graph, in_eager_code])
def test_the_heads_input_may_be_edited_before_the_loss(matching):
    def function(head, hidden, labels):
        hidden = hidden * 1
        logits = F.linear(hidden, head.weight.detach(), head.bias)
        hidden.zero_()
        return flat(logits, labels)

    head = nn.Linear(6, 11)
    with small_chunks(), mock.patch.object(chunk_loss, "summed_loss", without_given_logits):
        found = loss_and_gradients(matching(function), head)
    torch.testing.assert_close(found, loss_and_gradients(function, head))


def without_given_logits(hidden, weight, bias, logits, *others):
    """As after the partitioner has dropped the logits, the loss follows from the head's input."""
    return loss_op.summed_loss(hidden, weight, bias, F.linear(hidden, weight, bias), *others)


@pytest.mark.parametrize("capture", ["model", "blocks"])
@pytest.mark.parametrize("names", [["a shift"], slow([*CHUNKED, "smoothing", "an edit"])])
@on_ranks(2)
def test_hand_written_losses(world, capture, names):
    for name in names:
        with small_chunks() as shapes:
            model = Classifier((CHUNKED | PLAIN)[name])
            world.check(model, plain_loop(loss_of, steps=2), capture=capture)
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
    # A chunk has up to five tokens, and fewer where it picks the counted ones out of the logits.
    assert shapes and all(rows <= 5 and classes == VOCABULARY for rows, classes in shapes)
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


def test_the_heads_gradient_in_bf16_is_as_exact_as_that_of_the_plain_loss(device="cpu"):
    torch.manual_seed(0)
    hidden = (torch.randn(32768, 16, device=device) + 1).bfloat16()
    labels = torch.randint(3, (len(hidden),), device=device)
    head = nn.Linear(16, 32).to(device, torch.bfloat16)

    def gradients(dtype, loss_of):
        weight, bias = (p.detach().to(dtype).requires_grad_() for p in head.parameters())
        loss_of(weight, bias, F.linear(hidden.to(dtype), weight, bias)).div(12345).backward()
        return weight.grad.double(), bias.grad.double()

    def plain(weight, bias, logits):
        return F.cross_entropy(
            logits.to(torch.promote_types(logits.dtype, torch.float32)), labels, reduction="sum"
        )

    def chunked(*tensors):
        return loss_op.summed_loss(hidden, *tensors, labels, labels >= 0, Transform())

    exact, usual = gradients(torch.float64, plain), gradients(torch.bfloat16, plain)
    for truth, theirs, ours in zip(exact, usual, gradients(torch.bfloat16, chunked), strict=True):
        assert (ours - truth).norm() <= max(1.2 * (theirs - truth).norm(), 2e-3 * truth.norm())


class WithItsLogits(Classifier):
    """Returns the head's result and a function of it, which is what the loss gets."""

    def forward(self, x, labels, inside=None):
        product = self.logits(x)
        logits = 3 * torch.tanh(product.float())
        if inside == "before":
            product.register_hook(halve_odd_classes)
        loss = flat(logits, labels)
        if inside == "after":
            logits.register_hook(halve_odd_classes)
        return loss, logits


def halve_odd_classes(gradient):
    return gradient / (1 + torch.arange(gradient.shape[-1]) % 2)


@pytest.mark.parametrize("capture", ["model", "blocks"])
@on_ranks(2)
def test_hooks_on_the_logits_get_the_gradient_of_the_loss(world, capture):
    def loss(model, step, rank):
        labels = tokens(step, rank, length=5) % 11
        inside = {4: "before", 5: "after"}.get(step)
        loss, logits = model(data(step, rank, shape=(2, 5, 6)), labels, inside)
        if step in (1, 2):
            logits.register_hook(halve_odd_classes)
        if step == 2:
            loss = loss + logits.square().mean()
        if step == 3 and rank == world.rank:
            logits.retain_grad()
            retained.append((logits, *torch.autograd.grad(loss, logits, retain_graph=True)))
            logits.grad = None
        return loss

    retained = []
    with small_chunks() as shapes:
        world.check(WithItsLogits(None), plain_loop(loss, steps=6), capture=capture)
    (theirs, expected), (ours, found) = retained
    torch.testing.assert_close((found, ours.grad), (expected, theirs.grad * world.size))
    assert shapes


@on_ranks(1)
def test_a_language_models_logits_take_a_hook_and_a_bypassed_hook_raises(world):
    def loss(model, step, rank):
        output = model(input_ids=tokens(step), labels=tokens(step), output_hidden_states=True)
        output.logits.register_hook(halve_odd_classes)
        return output.loss

    with small_chunks() as shapes:
        model = world.check(build("llama"), plain_loop(loss, steps=1), window=3)
        output = model(input_ids=tokens(0), labels=tokens(0), output_hidden_states=True)
    output.hidden_states[1].retain_grad()
    with pytest.raises(zerograph.UnsupportedError, match="capture='blocks'"):
        output.loss.backward()
    assert shapes


@on_ranks(1)
def test_a_parametrized_head_runs_its_parametrization_once(world):
    """Each read of this weight takes a step of the power iteration."""
    model = Classifier(flat)
    nn.utils.parametrizations.spectral_norm(model.head)
    with torch.no_grad():
        model.head.parametrizations.weight.original.normal_()
    with small_chunks() as shapes:
        world.check(model, plain_loop(loss_of, steps=2), capture="blocks", window=3)
    assert not shapes
