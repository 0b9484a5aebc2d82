"""Under a memory limit, the plan takes the place of a library's checkpoints and default cache."""

import copy
import operator
import re
import textwrap
from unittest import mock

import pytest
import torch
import transformers as hf
from torch.utils.checkpoint import checkpoint

import zerograph
from tests.capture.test_capture import graphs_compiled
from tests.hf.test_transformers import DECODER, loss_of, tokens
from tests.launching import ROOT, python
from tests.ranks import on_ranks, slow
from tests.world import capture
from zerograph.hf.adapter import HuggingFaceAdapter

LIMIT = {"memory_limit": "auto"}


def llama(**settings):
    return hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER | {"use_cache": True} | settings))


def spy_on_checkpoints(model):
    spy = mock.Mock(side_effect=lambda function, *args: function(*args))
    model._set_gradient_checkpointing(True, spy)
    return spy


@pytest.mark.parametrize("reentrant", [False, slow(True)])
@on_ranks(2)
def test_the_flag_stays_and_its_blocks_are_plain_calls(world, reentrant):
    def train(model, over_ranks):
        def loss_fn(key):
            return over_ranks(lambda rank: loss_of(model, key, rank))

        if over_ranks == world.own:
            zerograph.accumulate(model, loss_fn, range(3))
            # The first micro-batch runs alone, to be measured.
            assert zerograph.explain(model).job.group_size == 2
        else:
            sum(map(loss_fn, range(3))).backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()

    model = llama()
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    world.check(model, train, window=4, memory_budget="36KiB", **LIMIT)
    assert model.is_gradient_checkpointing
    spy, before = spy_on_checkpoints(model), graphs_compiled()
    assert model.model.layers[0]._gradient_checkpointing_func is spy
    loss_of(model, 0, 0, world.rank).backward()
    assert not spy.call_count and graphs_compiled() == before


@on_ranks(1)
def test_a_block_that_no_plan_recomputes_keeps_its_checkpoint(world):
    def in_checkpoint(model, ids):
        return checkpoint(model, ids, use_reentrant=False)

    alone, unlimited = (1, LIMIT, operator.call), (2, {"capture": "blocks"}, operator.call)
    for depth, settings, call in (alone, unlimited, (2, LIMIT, in_checkpoint)):
        model = world.compile(llama(num_hidden_layers=depth), **settings)
        spy = spy_on_checkpoints(model)
        with capture(False):
            call(model, tokens(0))
        assert spy.call_count == depth


@on_ranks(1)
def test_diffusers_blocks_are_plain_calls(world):
    from diffusers import DiTTransformer2DModel

    model = DiTTransformer2DModel(2, 4, num_layers=2, sample_size=4, num_embeds_ada_norm=4)
    spy = spy_on_checkpoints(world.compile(model, **LIMIT))
    with capture(False):
        model(torch.ones(1, 4, 4, 4), torch.tensor([1]), torch.tensor([1])).sample.sum().backward()
    assert model.is_gradient_checkpointing and not spy.call_count


@on_ranks(1)
def test_training_builds_only_a_cache_that_is_asked_for_or_changes_the_results(world):
    def has_cache(module, *args, **kwargs):
        return module(tokens(0), *args, **kwargs).cache is not None

    model = world.compile(llama(), **LIMIT)
    positions = torch.arange(tokens(0).shape[1])[None] % 3
    with capture(False):
        assert not has_cache(model) and not has_cache(model.model)
        assert has_cache(model, use_cache=True) and has_cache(model, position_ids=positions)
        assert has_cache(model.model, None, None, hf.DynamicCache())
        with torch.no_grad():
            assert has_cache(model)
        assert has_cache(model.eval()) and has_cache(world.compile(llama()))


@pytest.mark.parametrize("is_static", [False, True])
@torch.no_grad()
def test_a_repeated_block_leaves_the_live_cache_alone(is_static):
    model, adapter = llama().model, HuggingFaceAdapter(zerograph.Config())
    cache = hf.StaticCache(model.config, 32) if is_static else hf.DynamicCache(config=model.config)
    model(tokens(0), cache=cache)
    block, seen = model.layers[1], []

    def fork(_, args, kwargs):
        seen.append(adapter.arguments_to_repeat(block, args, kwargs))

    with (
        block.register_forward_pre_hook(fork, with_kwargs=True),
        block.register_forward_hook(lambda *call: seen.append(call[-1])),
    ):
        model(tokens(1), cache=cache)
    (arguments, output), expected = seen, copy.deepcopy(cache)
    for _ in range(2):
        args, kwargs = adapter.arguments_to_repeat(block, *arguments)
        assert kwargs["cache"].layers[0].keys is cache.layers[0].keys
        torch.testing.assert_close(block(*args, **kwargs), output, atol=0, rtol=0)
    assert cache.get_seq_length(1) == expected.get_seq_length(1) == 2 * tokens(0).shape[1]
    assert torch.equal(cache.layers[1].keys, expected.layers[1].keys)


@pytest.mark.processes
def test_no_library_is_imported_and_accelerate_may_come_later():
    script = """
        import sys, torch, zerograph
        zerograph.compile(torch.nn.Linear(2, 2), zerograph.Config(backend="eager"))
        assert sys.modules.keys().isdisjoint(("accelerate", "peft", "transformers"))
        import accelerate
        print(accelerate.Accelerator.prepare_model.__globals__["__name__"])
    """
    assert python("-c", textwrap.dedent(script)).strip() == "zerograph.hf.accelerate_prepare"


def test_no_other_package_looks_the_libraries_up():
    """import-linter sees only import statements."""
    lookup = re.compile(
        r"(modules\W+(get)?|import_module)\W+(accelerate|diffusers|peft|tr(l|ansf))"
    )
    sources = (*ROOT.glob("zerograph/**/*.py"), *ROOT.glob("passes/*.py"))
    found = {path.parent.name for path in sources if lookup.search(path.read_text())}
    assert found == {"deepspeed", "hf"}
