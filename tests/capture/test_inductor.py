"""Generated kernels between the collectives. These are the slow tests."""

import copy

import pytest
import torch
import transformers as hf
from torch import nn

import zerograph
from benchmarks import window
from tests.hf.test_transformers import DECODER, build, loss_of, tokens
from tests.models import Awkward, Checkpointed, Stack
from tests.ranks import on_ranks
from tests.world import data, plain_loop, whole
from zerograph.schedule.nodes import Compute


@on_ranks(2)
def test_a_deep_llama_with_the_defaults_is_captured_by_blocks(world):
    # The embedding and the MLPs are above the default persistence threshold, and the rest below.
    sizes = {"hidden_size": 32, "intermediate_size": 3200, "vocab_size": 3200}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER | sizes | {"num_hidden_layers": 8}))
    defaults = zerograph.Config()
    settings = {
        "backend": defaults.backend,
        "persistence_threshold": defaults.persistence_threshold,
    }
    world.check(model, plain_loop(loss_of, steps=2), window=3, **settings)
    graphs = [graph for graph in zerograph.explain(model).graphs if graph.direction == "backward"]
    kernels = {id(n.kernel) for graph in graphs for n in graph.nodes if isinstance(n, Compute)}
    # The blocks share the kernels of one graph.
    assert len(graphs) > 8 > len(kernels)


class Head(nn.Module):
    """With label smoothing, the loss is not computed in chunks."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(6, 4096)

    def forward(self, x):
        logits = self.linear(x)
        labels = torch.arange(len(x))
        return nn.functional.cross_entropy(logits, labels, label_smoothing=0.1), logits


@on_ranks(2)
def test_logits_that_the_loss_does_not_use_cost_backward_no_zeros(world):
    reference, batch = Head(), data(0, shape=(256, 6))
    model = world.compile(copy.deepcopy(reference), hostile=False, backend="inductor")
    model(batch)[0].backward()
    model.zero_grad()
    loss, logits = model(batch)
    peak = window.peak_bytes(lambda: loss.backward(retain_graph=True), world.device)
    # The gradient of the logits is one buffer.
    assert logits.nbytes < peak < 1.5 * logits.nbytes
    # The same graph still takes a gradient for the logits, with or without one for the loss.
    logits.square().mean().backward(retain_graph=True)
    (loss + logits.square().mean()).backward()
    loss, logits = reference(batch)
    (2 * (loss + logits.square().mean())).backward()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(whole(ours.grad), theirs.grad)


class LossAfterABreak(nn.Linear):
    """The second graph has no weight, and an input without a gradient."""

    def forward(self, x):
        logits, labels = super().forward(x), torch.arange(len(x))
        torch._dynamo.graph_break()
        return nn.functional.cross_entropy(logits, labels)


@on_ranks(2)
def test_a_loss_in_a_graph_of_its_own(world):
    world.check(LossAfterABreak(6, 5), plain_loop(), backend="inductor")


class Copying(nn.Linear):
    def forward(self, x):
        return super().forward(x), self.weight.clone()


@on_ranks(2)
def test_a_returned_copy_of_a_weight_is_a_copy(world):
    reference = Copying(6, 5)
    model = world.compile(copy.deepcopy(reference), backend="inductor", stage=2)
    for gradients in (False, True):
        with torch.set_grad_enabled(gradients):
            model(data(0))[1].detach().zero_()
            torch.testing.assert_close(model(data(0)), reference(data(0)))


@pytest.mark.exhaustive
@on_ranks(2)
def test_llama_with_lengths_that_change_and_differ(world):
    def loss(model, step, rank):
        batch = tokens(step, rank, length=5 + rank * step)
        return model(batch, labels=batch).loss

    settings = {"backend": "inductor", "persistence_threshold": 20, "hostile": False}
    world.check(build("llama"), plain_loop(loss), **settings)


@pytest.mark.exhaustive
@on_ranks(2)
def test_awkward_parameters(world):
    world.check(Awkward(), plain_loop(), backend="inductor", window=3)


@on_ranks(2)
def test_lengths_that_differ_with_a_warm_cache_on_one_rank_alone(world):
    def loss(model, step, rank):
        return model(data(step, rank, shape=(3 + rank * step, 6))).square().mean()

    from torch._inductor import config

    def hits():
        return torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"]

    world.check(Stack(depth=2), plain_loop(loss, steps=2), backend="inductor")
    before = hits()
    with config.patch(fx_graph_cache=world.rank == 0):
        world.check(Stack(depth=2), plain_loop(loss, steps=2), backend="inductor")
    assert (hits() > before) == (world.rank == 0)


@on_ranks(2)
def test_dropout_under_checkpointing_draws_as_in_one_process(world):
    model = Checkpointed(reentrant=False)
    for block in model.blocks:
        block.down = nn.Sequential(nn.Dropout(0.3), block.down)

    def loss(model, step, rank):
        torch.manual_seed(10 * step + rank)
        return model(data(step, rank)).square().mean()

    world.check(model, plain_loop(loss), backend="inductor")
