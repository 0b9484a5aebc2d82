"""A model between the end of `Init` and `compile` behaves as a compiled one."""

import copy
import gc
import weakref

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import zerograph
from tests.models import Block, Stack
from tests.ranks import on_ranks, slow
from tests.tensors import test_models, test_ops
from tests.world import World, capture, data, plain_loop, whole
from zerograph import deepspeed
from zerograph.deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from zerograph.state import zero_states


class AfterInit(World):
    """Gives a test of compiled models one that has only been through `Init`."""

    def compile(self, model, stage=3, **settings):
        config = zerograph.Config(persistence_threshold=0, **settings)
        deepspeed.zero.Init(model, self.group, config=config)
        return model

    def check(self, model, train, captured=None, tolerance=1e-5, **settings):
        """Train it so, and then compare the weights that `compile` takes over."""
        reference = copy.deepcopy(model).to(self.device)
        expected = train(reference, self.mean)
        observed = train(self.compile(model), self.own)
        torch.testing.assert_close(observed, expected, atol=tolerance, rtol=tolerance)
        assert_same_weights(World.compile(self, model), reference)


def assert_same_weights(model, reference):
    expected = {name: tensor.cpu() for name, tensor in reference.state_dict().items()}
    torch.testing.assert_close(zerograph.full_state_dict(model), expected)


def built(world, make, **settings):
    """Build a model under `Init`, and a plain one with the same weights."""
    torch.manual_seed(0)
    reference = make().to(world.device)
    torch.manual_seed(0)
    with zerograph.Init(zerograph.Config(**settings), world.group):
        return make(), reference


def case(test, mark=pytest.param, **arguments):
    marked = mark(test.__module__, test.__name__, arguments)
    return pytest.param(*marked.values, marks=marked.marks, id=f"{test.__name__[5:]}{arguments}")


TESTS_OF_COMPILED_MODELS = [
    case(test_ops.test_reads_give_the_plain_values, stage=3),
    case(test_ops.test_edits_are_kept, stage=3),
    case(test_ops.test_any_sequence_of_ops_matches_a_plain_model, slow, seed=0),
    case(test_ops.test_any_sequence_of_ops_matches_a_plain_model, seed=5),
    case(test_ops.test_initialising_again_draws_the_plain_values, stage=3),
    case(test_ops.test_parameters_gradients_and_norms_keep_the_methods_of_a_dtensor),
    case(test_ops.test_pointwise_ops_send_nothing_and_clipping_sends_once),
    case(test_ops.test_other_ranks_shadow_one_ranks_read_of_a_parameter),
    case(test_ops.test_one_rank_alone_gets_an_error_where_it_needs_the_others, what="read"),
    case(test_ops.test_one_rank_alone_gets_an_error_where_it_needs_the_others, what="edit"),
    case(test_ops.test_edits_that_cannot_be_kept_raise),
    case(test_ops.test_a_broadcast_of_a_parameter_is_kept, stage=3),
    case(test_models.test_a_deep_copy_is_a_compiled_model_of_its_own, stage=3),
    case(test_models.test_moving_averages_follow_the_model, stage=3),
    case(test_models.test_a_change_on_one_rank_is_named),
    case(test_models.test_functional_call_uses_the_given_tensors, stage=3),
]


@pytest.mark.parametrize(("module", "name", "arguments"), TESTS_OF_COMPILED_MODELS)
@on_ranks(2)
def test_as_after_compile(world, module, name, arguments):
    modules = {each.__name__: each for each in (test_ops, test_models)}
    getattr(modules[module], name).body(AfterInit(world.group), **arguments)


@on_ranks(2)
def test_its_parameters_may_change(world):
    for change in test_models.CHANGES.values():

        def train(model, over_ranks, change=change):
            torch.manual_seed(0)
            change(model)
            plain_loop(steps=1)(model, over_ranks)

        AfterInit(world.group).check(Stack(depth=3), train)


@pytest.mark.parametrize(
    "settings",
    [{"stage": 1}, {"precision": "bf16", "offload_param": "cpu"}, slow({"shard_size": 1})],
    ids=str,
)
@on_ranks(2, 3, seed=1)
def test_compile_keeps_edits_references_and_an_optimizers_state(world, settings):
    model, reference = built(world, Stack)
    held, optimizers = list(model.parameters()), {}
    for each, over_ranks in ((reference, world.mean), (model, world.own)):
        each.blocks[0].up.weight.data[-2:].zero_()
        each.blocks[1].requires_grad_(False)
        optimizers[each] = torch.optim.SGD(each.parameters(), lr=0.1, momentum=0.9)
        over_ranks(lambda rank, each=each: each(data(rank)).square().mean()).backward()
        optimizers[each].step()
    with pytest.raises(zerograph.UnsupportedError, match="not compiled"):
        zerograph.Optimizer(model, optimizers[model])

    world.compile(model, **settings)
    assert all(old is new for old, new in zip(held, model.parameters(), strict=True))
    zerograph.Optimizer(model, optimizers[model]).step()
    optimizers[reference].step()
    if "precision" in settings:
        reference.blocks[1].bfloat16()
    assert_same_weights(model, reference)


class Doubling(nn.Module):
    def forward(self, x):
        return 2 * super().forward(x)


@on_ranks(2)
def test_scripts_may_compare_patch_and_extend_its_classes(world):
    def make():
        kind = type("Own", (Block,), {})
        return nn.Sequential(kind(), Block(), Block())

    model, reference = built(world, make)
    for each in (model, reference):
        each.apply(lambda m: nn.init.ones_(m.bias) if type(m) in {nn.Linear} else None)
        type(each[0]).forward = lambda self, x: self.down(self.up(x))
        each[1].__class__ = type("Doubled", (Doubling, type(each[1])), {})
    torch.testing.assert_close(model(data(0)), reference(data(0)))
    world.compile(model)
    with capture(False):
        torch.testing.assert_close(model(data(0)), reference(data(0)))


@on_ranks(2)
def test_an_edit_on_one_rank_raises_at_the_next_use(world):
    def gather(model):
        zerograph.GatheredParameters(model.parameters()).__enter__()

    for use in (world.compile, gather, lambda model: model(data(0))):
        model, _ = built(world, Stack)
        if world.rank == 0:
            model.blocks[1].up.weight.data.mul_(0.5)
        with pytest.raises(zerograph.RankMismatchError, match="edit"):
            use(model)
    model, _ = built(world, Stack)
    deepspeed.utils.safe_set_full_fp32_param(
        model.blocks[1].up.weight, data(world.rank, shape=(7, 6))
    )
    with pytest.raises(zerograph.RankMismatchError, match="edit"):
        world.compile(model)


@on_ranks(2)
def test_it_is_saved_exported_and_unwrapped(world, tmp_path):
    model, reference = built(world, Stack)
    with zerograph.unwrap_model_for_generation(model), torch.no_grad():
        for each in (model, reference):
            each.blocks[0].up.weight[0] = 1
    zerograph.export(model, tmp_path / "export")
    exported = load_file(tmp_path / "export" / "model.safetensors")
    torch.testing.assert_close(exported, reference.state_dict())
    zerograph.save(tmp_path / "save", model)
    zerograph.load(tmp_path / "save", resumed := world.compile(Stack(), stage=1))
    assert_same_weights(resumed, reference)


@on_ranks(2)
def test_the_configs_clipping_applies(world):
    model, reference = built(world, Stack, gradient_clipping=0.1)
    for each, over_ranks in ((reference, world.mean), (model, world.own)):
        over_ranks(lambda rank, each=each: each(data(rank)).square().mean()).backward()
        assert each is model or nn.utils.clip_grad_norm_(each.parameters(), 0.1) > 0.1
        torch.optim.SGD(each.parameters(), lr=1).step()
    assert_same_weights(model, reference)


@on_ranks(2)
def test_it_takes_any_dtype(world):
    model, reference = built(world, Stack, precision="bf16")
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}
    for each in (model, reference):
        each.bfloat16().to(world.device, torch.float64).blocks[0].up.half().double()
    with zerograph.GatheredParameters(model.parameters()):
        torch.testing.assert_close(model.state_dict(), reference.state_dict())
    torch.testing.assert_close(model(data(0).double()), reference(data(0).double()))
    assert_same_weights(world.compile(model), reference)


@pytest.mark.parametrize("name", ["llama", slow("gpt2")])
@on_ranks(2)
def test_a_hugging_face_model_resizes_generates_saves_and_takes_adapters(world, tmp_path, name):
    # The ranks of tests/gpu import this module, and need neither otherwise.
    import peft

    from tests.hf import test_transformers as hugging_face

    pair, outputs = built(world, lambda: hugging_face.build(name).eval()), []
    model, reference = pair
    for each in pair:
        torch.manual_seed(0)
        each.resize_token_embeddings(hugging_face.VOCABULARY + 3)
        prompt, length = hugging_face.tokens(world.rank), 2 + world.rank
        outputs.append(each.generate(prompt, max_new_tokens=length, do_sample=False))
    torch.testing.assert_close(*outputs)
    model.save_pretrained(tmp_path)
    saved = load_file(tmp_path / "model.safetensors")
    torch.testing.assert_close(saved, {key: reference.state_dict()[key].cpu() for key in saved})

    def adapt(each):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, modules_to_save=["lm_head"], init_lora_weights=False)
        return peft.get_peft_model(each, config)

    model, reference = map(adapt, pair)
    torch.testing.assert_close(*(hugging_face.loss_of(each, 0) for each in (model, reference)))
    world.compile(model)
    with capture(False):
        plain_loop(hugging_face.loss_of, steps=1)(model, world.own)
    plain_loop(hugging_face.loss_of, steps=1)(reference, world.mean)
    assert_same_weights(model, reference)


class Parent(nn.Module):
    """Has a parameter of its own, and calls a model that is none of its children."""

    def __init__(self, child, helper):
        super().__init__()
        self.child, self.helpers, self.gain = child, [helper], nn.Parameter(torch.ones(6))

    def forward(self, x):
        with torch.no_grad():
            x = self.helpers[0](x)
        return self.child(x) * self.gain


@on_ranks(2)
def test_models_of_one_block_are_compiled_in_any_grouping(world):
    def make():
        return nn.ModuleList([Stack(), Stack(), Block(), nn.Linear(6, 6)])

    (first, second, third, last), plain = built(world, make)
    with zerograph.Init(None, world.group):
        helper = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))
    helper.load_state_dict({f"{n}.{k}": v for k, v in plain[3].state_dict().items() for n in "01"})
    # Its first forward, inside another model's, finds this change.
    helper[1].weight = helper[0].weight
    model = world.compile(Parent(first, helper))
    reference = Parent(plain[0], nn.Sequential(plain[3], plain[3])).to(world.device)
    # These have lost their model to `compile`.
    for ours, theirs in ((model, reference), (second, plain[1]), (third, plain[2])):
        with capture(False):
            plain_loop(lr=0.02)(ours, world.own)
        plain_loop(lr=0.02)(theirs, world.mean)
    last.weight.data[-1].zero_()
    plain[3].weight.data[-1].zero_()
    assert last.weight.norm().item() == pytest.approx(plain[3].weight.norm().item())
    assert_same_weights(model, reference)
    assert_same_weights(world.compile(second, stage=2), plain[1])


@on_ranks(2)
def test_a_compiled_model_takes_a_part_that_init_has_built(world):
    model, reference = world.compile(Stack(), precision="fp32"), Stack().to(world.device)
    model.load_state_dict(reference.state_dict())
    for each, part in zip((model, reference), built(world, Block), strict=True):
        each.blocks.append(part)
    with capture(False):
        plain_loop(lr=0.02)(model, world.own)
    plain_loop(lr=0.02)(reference, world.mean)
    assert_same_weights(model, reference)


@on_ranks(2)
def test_parameters_without_a_model_and_garbage_on_one_rank(world):
    with zerograph.Init(None, world.group):
        weight = nn.Linear(6, 5).weight
        sparse = nn.Embedding(5, 6, sparse=True)
        garbage = nn.Sequential(Stack(), Block())
        model = garbage[0]
        garbage = garbage if world.rank else None
    for parameter in (weight, sparse.weight, model.blocks[0].up.weight):
        assert len(parameter.data.to_local()) < len(parameter)
        parameter.data.fill_(1)[-2:].zero_()
        assert parameter.sum().item() == 6 * (len(parameter) - 2)
    assert len(zerograph.full_state_dict(model)) == len(model.state_dict())


@on_ranks(2)
def test_a_model_that_is_dropped_or_compiled_leaves_no_state(world):
    gc.collect()
    before = set(zero_states())
    with zerograph.Init(None, world.group):
        model, dropped = Stack(), Stack()
    shard = weakref.ref(dropped.blocks[0].up.weight)
    del dropped
    world.compile(model, hostile=False)
    gc.collect()
    assert shard() is None and len(set(zero_states()) - before) == 1


@on_ranks(2)
def test_it_is_built_and_run_in_inference_mode(world):
    with torch.inference_mode():
        model, reference = built(world, Stack)
        torch.testing.assert_close(model(data(0)), reference(data(0)))


@on_ranks(2)
def test_deepspeeds_attributes_and_a_load_on_rank_0(world):
    reference = Stack()
    with deepspeed.zero.Init(data_parallel_group=world.group):
        model = Stack()
    weight, parameters = model.blocks[0].up.weight, list(model.parameters())
    assert len({parameter.ds_id for parameter in parameters}) == len(parameters)
    assert (weight.ds_shape, weight.ds_numel) == (weight.shape, weight.numel())
    assert weight.ds_status is ZeroParamStatus.NOT_AVAILABLE
    with deepspeed.zero.GatheredParameters(parameters, modifier_rank=0):
        assert weight.ds_status is ZeroParamStatus.AVAILABLE
        if world.rank == 0:
            model.load_state_dict(reference.state_dict())
    torch.testing.assert_close(whole(weight).cpu(), reference.blocks[0].up.weight)
