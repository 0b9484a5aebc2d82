"""Hooks and patched forwards run as in a plain model, wherever and whenever they are added."""

import copy
import types

import pytest
import torch
from torch import nn

import zerograph
from tests.models import Stack
from tests.ranks import on_ranks, slow
from tests.world import PARTLY, loss_of, plain_loop


def after_forward(module):
    return module.register_forward_hook(lambda _, inputs, output: 3 * output)


def before_forward(module):
    return module.register_forward_pre_hook(lambda _, inputs: (inputs[0] + 1,))


def after_backward(module):
    return module.register_full_backward_hook(lambda _, inputs, outputs: (3 * inputs[0],))


def before_backward(module):
    return module.register_full_backward_pre_hook(lambda _, outputs: (3 * outputs[0],))


def on_all_modules(module):
    def hook(called, inputs, output):
        return 3 * output if called is module else None

    return nn.modules.module.register_module_forward_hook(hook)


def patched(module):
    forward = module.forward
    module.forward = lambda x: 3 * forward(x)
    return types.SimpleNamespace(remove=lambda: delattr(module, "forward"))


@pytest.mark.parametrize("scope", ["blocks", slow("model")])
@pytest.mark.parametrize(
    "add", [after_forward, before_forward, after_backward, before_backward, on_all_modules, patched]
)
@on_ranks(2)
def test_one_that_is_added_and_removed_between_steps(world, add, scope):
    handles = []

    def loss(model, step, rank):
        if step == 1 and not handles:
            handles.append(add(model.blocks[2].up))
        elif step == 2 and handles:
            handles.pop().remove()
        return loss_of(model, step, rank)

    # A backward hook is a graph break, and after one inside a loop Dynamo gives the frame up.
    gives_up = scope == "model" and add in (after_backward, before_backward)
    try:
        world.check(Stack(), plain_loop(loss, lr=0.02), PARTLY if gives_up else True, capture=scope)
    finally:
        for handle in handles:
            handle.remove()


@pytest.mark.parametrize("backend", ["eager", slow("inductor")])
@on_ranks(2)
def test_a_block_with_a_hook_shares_no_graph_with_the_others(world, backend):
    model = Stack(depth=8)
    after_forward(model.blocks[5].up)
    graphs = zerograph.explain(world.check(model, plain_loop(lr=0.01), backend=backend)).graphs
    kernels = [graph.nodes[0].kernel for graph in graphs if graph.direction == "forward"]
    assert kernels[4] is kernels[6] is not kernels[5]


@pytest.mark.exhaustive
@on_ranks(2)
def test_router_logits_that_are_first_asked_for_at_a_later_step(world):
    import transformers as hf

    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_local_experts": 2, "vocab_size": 32}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    plain = hf.MixtralForCausalLM(hf.MixtralConfig(num_hidden_layers=8, **sizes, **heads))
    model = world.compile(copy.deepcopy(plain))
    tokens = torch.arange(8)[None]
    for asked in (False, True):
        found, expected = (
            m(tokens, labels=tokens, output_router_logits=asked) for m in (model, plain)
        )
        torch.testing.assert_close(found.loss, expected.loss)
        found.loss.backward()
