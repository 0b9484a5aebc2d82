"""A long stack is traced once a kind of block, and communicates as one graph would."""

import copy
from unittest import mock

import pytest
import torch
import transformers as hf
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import zerograph
from tests.capture.test_capture import graphs_compiled
from tests.hf.test_transformers import DECODER, build, loss_of
from tests.models import Awkward, Block, BreakInside, Checkpointed, Stack
from tests.ranks import on_ranks, slow
from tests.world import PARTLY, capture, data, micro_loop, plain_loop, runtime_of
from zerograph.capture import variants
from zerograph.capture.regions import Role, choose_roles

pytestmark = pytest.mark.shares_graphs


class Unwilling(Stack):
    @torch.compiler.disable
    def forward(self, x):
        return super().forward(x)


def roles_in(model, capture):
    roles = choose_roles(model, capture)
    return {name: roles[module] for name, module in model.named_modules() if module in roles}


def test_long_stacks_of_composite_blocks_are_regions():
    model = nn.ModuleDict({"short": Stack(depth=7), "long": Stack(depth=8)})
    model["long"].head = nn.Linear(6, 6)
    regions = [*(f"long.blocks.{index}" for index in range(8)), "long.head"]
    assert roles_in(model, "auto") == {"long": Role.EAGER_PARENT} | dict.fromkeys(
        regions, Role.REGION
    )
    assert roles_in(model["short"], "blocks")[""] is Role.EAGER_PARENT
    assert not roles_in(model, "model")
    assert not roles_in(nn.Sequential(*(nn.Linear(2, 2) for _ in range(20))), "blocks")
    assert not roles_in(Unwilling(depth=8), "blocks")


@pytest.mark.traces_anew
@on_ranks(2)
def test_tracing_and_cutting_do_not_grow_with_the_depth(world):
    counts = []
    for depth in (8, 32):
        model, before = world.compile(Stack(depth=depth)), graphs_compiled()
        with mock.patch.object(variants, "bind", wraps=variants.bind) as bind:
            model(data(0)).sum().backward()
        counts.append((graphs_compiled() - before, bind.call_count))
    # The first block differs, since its input needs no gradient.
    assert counts == [(2, 4), (2, 4)]


@pytest.mark.parametrize("threshold", [0, 7])
@on_ranks(2, 3)
def test_ties_frozen_parts_and_repeats(world, threshold):
    options = {"capture": "blocks", "persistence_threshold": threshold}
    world.check(Awkward(), plain_loop(steps=4), PARTLY, window=4, **options)


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.traces_anew
@on_ranks(2)
def test_a_block_with_tied_weights_may_run_the_graph_of_an_untied_one(world, stage):
    model = Stack(hidden=6)
    model.blocks[2].down.weight = model.blocks[2].up.weight
    world.check(model, plain_loop(), stage=stage, capture="blocks")


@pytest.mark.parametrize("block", [Block, BreakInside])
@pytest.mark.parametrize("target", ["module", "closure"])
@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(2, 3)
def test_checkpointed_blocks_are_compiled_and_gathered_once_a_pass(world, reentrant, target, block):
    model = Checkpointed(reentrant, block, target)
    options = {"persistence_threshold": 7, "capture": "blocks"}
    model = world.check(model, plain_loop(steps=4), target == "module" or PARTLY, **options)
    explanation = zerograph.explain(model)
    assert all(name.endswith("down.bias") for name in explanation.to_dict()["outside_graphs"])
    assert explanation.traffic["all_gathers"] == 4 * 7 + 16
    assert explanation.traffic["reductions"] == 4 * 5


@pytest.mark.traces_anew
@on_ranks(2)
def test_a_recomputation_gets_its_forwards_graph_after_other_lengths(world):
    def loss(model, step, rank):
        batches = [data(step, rank, shape=(length, 6)) for length in (3, 5, 3, 4)]
        return sum(model(x).square().mean() for x in batches)

    world.check(Checkpointed(False), plain_loop(loss, steps=2, lr=0.01), capture="blocks")


@on_ranks(2)
def test_a_checkpoint_around_the_whole_model(world):
    def loss(model, *key):
        return checkpoint(model, data(*key), use_reentrant=False).square().mean()

    world.check(Stack(), plain_loop(loss), capture="blocks")


@pytest.mark.parametrize("checkpointed", [False, True])
@on_ranks(2)
def test_offloaded_activations(world, checkpointed):
    options = {"capture": "blocks", "offload_activations": True, "activation_threshold": 1}
    model = world.check(Checkpointed(False) if checkpointed else Stack(), plain_loop(), **options)
    assert runtime_of(model).activations.is_used


@pytest.mark.parametrize("block", ["no_sync", "coalesce"])
@on_ranks(2)
def test_postponed_reductions(world, block):
    options = {"capture": "blocks", "memory_budget": "1MiB", "persistence_threshold": 7}
    model = world.check(Stack(), micro_loop(block, steps=4), **options)
    assert zerograph.explain(model).traffic["reductions"] == 4 * 5


@pytest.mark.parametrize("name", ["gpt2", slow("bert"), slow("t5"), slow("vit"), slow("mixtral")])
@on_ranks(2)
def test_hugging_face_models(world, name):
    loop = plain_loop(loss_of, steps=2)
    world.check(build(name), loop, window=4, capture="blocks", persistence_threshold=40)


@pytest.mark.traces_anew
@on_ranks(2)
def test_hugging_face_checkpointing_leaves_no_block_outside_a_graph(world):
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER | {"num_hidden_layers": 8}))
    model.activation_checkpointing_enable()
    loop = plain_loop(loss_of, steps=2)
    before = graphs_compiled()
    world.check(model, loop, persistence_threshold=40)
    assert not zerograph.explain(model).read_eagerly
    assert graphs_compiled() - before <= 5


def saving_products():
    return create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])


@pytest.mark.parametrize(("stage", "captured"), [(3, True), (3, False), (1, False)])
@on_ranks(2)
def test_a_selective_checkpoint_around_each_block(world, stage, captured):
    model = Stack()
    for index, block in enumerate(model.blocks):
        model.blocks[index] = checkpoint_wrapper(block, context_fn=saving_products)
    reference = copy.deepcopy(model)
    plain_loop()(reference, world.mean)
    with capture(captured):
        plain_loop()(world.compile(model, stage=stage, capture="blocks"), world.own)
    torch.testing.assert_close(zerograph.full_state_dict(model), reference.state_dict())


class ByName(Stack):
    def forward(self, x):
        return super().forward(x) + self.get_parameter("blocks.1.down.bias")


@pytest.mark.parametrize("captured", [True, False], ids=["graph", "eager"])
@on_ranks(2)
def test_get_parameter_in_a_forward_gives_the_weight(world, captured):
    model = world.check(ByName(), plain_loop(), captured)
    assert model.get_parameter("blocks.0.up.weight") is next(model.parameters())
