"""Inside `unwrap_model_for_generation` a model is plain, and afterwards training goes on."""

import contextlib
import copy
import gc
import tempfile

import pytest
import torch
import transformers
from torch import nn

import zerograph
from tests.hf.test_transformers import build, tokens
from tests.models import Awkward, Block, Stack
from tests.ranks import on_ranks, slow
from tests.world import capture, data, plain_loop, runtime_of
from zerograph.capture import lowering
from zerograph.capture.modules import module_state_of


def unwrapped(model):
    if module_state_of(model) is None:
        return contextlib.nullcontext(model)
    return zerograph.unwrap_model_for_generation(model)


def cycles(count, after=lambda model: None):
    """Train on what the model itself has made."""

    def train(model, over_ranks):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

        for step in range(count):
            with unwrapped(model) as plain, torch.no_grad():
                made = [plain(data(step, rank)).tanh() for rank in range(3)]
            over_ranks(lambda rank, made=made: model(made[rank]).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            after(model)
        return made

    return train


def tensor_bytes():
    gc.collect()
    plain = (t for t in gc.get_objects() if type(t) in (torch.Tensor, nn.Parameter))
    storages = (t.untyped_storage() for t in plain if t.layout == torch.strided)
    return sum({s._cdata: s.nbytes() for s in storages}.values())


@pytest.mark.parametrize("stage", range(4))
@on_ranks(1, 2, 3)
def test_generating_and_training_in_turn(world, stage):
    model = world.check(Awkward(), cycles(3), False, window=3, stage=stage)
    # Each cycle invalidates, and then plans the forward and the backward for this model's order.
    assert zerograph.explain(model).epoch == 3 * 3


@on_ranks(2)
def test_a_hundred_cycles_keep_memory_flat_and_compile_nothing(world):
    builds, build_kernel, marks = [], lowering.KernelCache._build, []

    def counted(*arguments):
        builds.append(None)
        return build_kernel(*arguments)

    def mark(model):
        if module_state_of(model) and zerograph.explain(model).epoch in (3, 100):
            assert zerograph.explain(model).graphs
            frames = sum(torch._dynamo.utils.counters["stats"].values())
            marks.append((len(builds), frames, tensor_bytes()))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lowering.KernelCache, "_build", counted)
        world.check(Stack(depth=3), cycles(100, mark))
    (*counts, nbytes), (*later_counts, later_nbytes) = marks
    # What earlier tests have left may go meanwhile.
    assert builds and later_counts == counts and later_nbytes <= nbytes, marks


@on_ranks(2)
def test_ranks_generate_alone_and_one_saves(world):
    reference = build("gpt2").eval()
    model = world.compile(copy.deepcopy(reference))
    length = 2 + 5 * world.rank
    options = {"max_new_tokens": length, "min_new_tokens": length, "pad_token_id": 0}
    runtime = runtime_of(model)
    with zerograph.unwrap_model_for_generation(model) as plain:
        before = (
            runtime.group_state.coordinator.channel.watchdog.exchanges,
            vars(runtime.communicator.traffic),
        )
        before = copy.deepcopy(before)
        assert plain is model and type(plain) is type(reference)
        assert all(type(parameter) is nn.Parameter for parameter in plain.parameters())
        assert plain.lm_head.weight is plain.transformer.wte.weight
        prompt = tokens(world.rank)
        assert torch.equal(plain.generate(prompt, **options), reference.generate(prompt, **options))
        if world.rank == 0:
            with tempfile.TemporaryDirectory() as folder:
                plain.save_pretrained(folder)
                saved = transformers.GPT2LMHeadModel.from_pretrained(folder).state_dict()
                torch.testing.assert_close(saved, reference.state_dict(), atol=0, rtol=0)
            assert module_state_of(copy.deepcopy(plain)) is None
        after = (
            runtime.group_state.coordinator.channel.watchdog.exchanges,
            vars(runtime.communicator.traffic),
        )
        assert after == before


class Adapted(nn.Module):
    """LoRA, merged and unmerged as PEFT does it."""

    def __init__(self):
        super().__init__()
        self.base = nn.Linear(6, 6).requires_grad_(False)
        self.a, self.b = nn.Linear(6, 2, bias=False), nn.Linear(2, 6, bias=False)
        self.merged = False

    def forward(self, x):
        return self.base(x) if self.merged else self.base(x) + self.b(self.a(x))

    def merge(self, sign):
        self.base.weight.data += sign * self.b.weight @ self.a.weight
        self.merged = sign > 0


@pytest.mark.parametrize("merging", [(0, 1), (1,)], ids=["all ranks", "one rank"])
@on_ranks(2)
def test_an_adapter_can_be_merged_and_unmerged(world, merging):
    def train(model, over_ranks):
        plain_loop(steps=1)(model, over_ranks)
        with unwrapped(model), torch.no_grad():
            layers = model.blocks if world.rank in merging else []
            for layer in layers:
                layer.merge(1)
            output = model(data(0))
            for layer in layers:
                layer.merge(-1)
        plain_loop(steps=1)(model, over_ranks)
        return output

    world.check(Stack(Adapted), train, False)


@pytest.mark.parametrize("stage", [0, 2, 3])
@on_ranks(2)
def test_an_edit_is_kept_if_all_ranks_make_it_and_else_raises(world, stage):
    reference = Stack()
    model = world.compile(copy.deepcopy(reference), stage=stage, precision="bf16")
    with zerograph.unwrap_model_for_generation(model), torch.no_grad():
        assert model.blocks[0].up(data(0).bfloat16()).dtype == torch.bfloat16
        torch.testing.assert_close(model(data(0)), reference(data(0)), atol=0.05, rtol=0.05)
        for each in (model, reference):
            each.blocks[1].up.weight[5] = 2
    with (
        pytest.raises(zerograph.RankMismatchError, match=r"rank 1 has edited 'blocks.0.up.bias'"),
        zerograph.unwrap_model_for_generation(model),
    ):
        model.blocks[0].up.bias.data += world.rank
    # The masters have kept the bits that bf16 lacks.
    weights = zerograph.full_state_dict(model)
    torch.testing.assert_close(weights, reference.state_dict(), atol=0, rtol=0)
    with capture(False), torch.no_grad():
        assert torch.equal(model(data(0).bfloat16()), reference.bfloat16()(data(0).bfloat16()))


@pytest.mark.parametrize(("stage", "captured"), [(3, True), (3, False), (1, False), slow(0, True)])
@on_ranks(2)
def test_a_backward_from_before_the_unwrap_is_stale(world, stage, captured):
    def train(model, over_ranks):
        if module_state_of(model):
            loss = model(data(0)).sum()
            with zerograph.unwrap_model_for_generation(model):
                pass
            with pytest.raises(zerograph.StaleScheduleError, match="unwrap_model_for_generation"):
                loss.backward()
            assert all(parameter.grad is None for parameter in model.parameters())
        return plain_loop()(model, over_ranks)

    world.check(Stack(depth=2), train, captured, stage=stage)


@pytest.mark.parametrize("raising", [(0, 1), (1,)], ids=["all ranks", "one rank"])
@on_ranks(2)
def test_an_exception_leaves_it_too(world, raising):
    def train(model, over_ranks):
        model(data(0)).sum().backward()
        with contextlib.suppress(KeyError), unwrapped(model), unwrapped(model):
            if world.rank in raising:
                raise KeyError
        return plain_loop(lr=0.01)(model, over_ranks)

    model = world.check(Stack(), train, False)
    assert zerograph.explain(model).epoch == 1


@on_ranks(2)
def test_nothing_that_would_be_lost_is_allowed_inside(world):
    model = world.compile(Block())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with zerograph.unwrap_model_for_generation(model):
        with pytest.raises(zerograph.UnsupportedError, match="gradient would be lost"):
            model(data(0)).sum().backward()
        with pytest.raises(zerograph.UnsupportedError, match="Step after the block"):
            optimizer.step()


@on_ranks(2)
def test_an_unwrap_on_one_rank_names_it(world):
    model = world.compile(Block())
    with pytest.raises(zerograph.RankMismatchError, match="rank 1 is in unwrap_model_for_gen"):
        zerograph.barrier(model) if world.rank == 0 else unwrapped(model).__enter__()
