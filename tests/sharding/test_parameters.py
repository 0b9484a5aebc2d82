"""Every kind of parameter trains as it does in one process."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard

import zerograph
from tests.models import Awkward, Block, Routed, Stack, StockLayers, TwoHeads
from tests.ranks import on_ranks, slow
from tests.world import PARTLY, capture, data, micro_loop, plain_loop, use_transport, whole
from zerograph.comm.transports import Coalesced, Transport

pytestmark = pytest.mark.shares_graphs

both_ways = pytest.mark.parametrize("captured", [True, False], ids=["graph", "eager"])


@both_ways
@pytest.mark.parametrize("stage", range(4))
@on_ranks(1, 2, 3)
def test_awkward_parameters(world, stage, captured):
    world.check(Awkward(), plain_loop(), captured, stage=stage, window=3)


@both_ways
@pytest.mark.parametrize("threshold", [20, 10**5])
@on_ranks(3)
def test_small_parameters_travel_packed(world, threshold, captured):
    world.check(Awkward(), plain_loop(), captured, persistence_threshold=threshold, window=3)


@pytest.mark.parametrize("transport", [Transport, Coalesced])
@on_ranks(3)
def test_the_transports_for_gpus_and_large_worlds(world, transport):
    def with_transport(loop):
        def train(model, over_ranks):
            if over_ranks == world.own:
                use_transport(model, transport)
            return loop(model, over_ranks)

        return train

    train = with_transport(plain_loop())
    world.check(Awkward(), train, captured=False, hostile=False, persistence_threshold=7)
    loop = micro_loop("no_sync", lambda m, *key: m(data(*key), (key[-1], 3)).square().mean(), 2)
    for stage in (1, 3):
        world.check(Routed(), with_transport(loop), captured=False, hostile=False, stage=stage)


@pytest.mark.parametrize("captured", [slow(True), False], ids=["graph", "eager"])
@on_ranks(1, 2, 3, seed=4)
def test_stock_layers(world, captured):
    world.check(StockLayers(), plain_loop(), captured)


@pytest.mark.parametrize("graph_break", [False, True])
@on_ranks(2)
def test_a_head_that_the_loss_ignores_gets_no_gradient(world, graph_break):
    def loss(model, step, rank):
        side, top, bottom = model(data(step, rank))
        return (top.square().mean() + bottom.mean(), side.square().mean(), bottom.sum())[step]

    world.check(TwoHeads(graph_break), plain_loop(loss))


@both_ways
@on_ranks(1, 2, 3, seed=4)
def test_freezing_and_unfreezing_later(world, captured):
    def loss(model, step, rank):
        model.blocks[0].requires_grad_(step > 0)
        model.blocks[2].up.requires_grad_(step != 2)
        return model(data(step, rank)).square().mean()

    model = Stack()
    model.blocks[0].requires_grad_(False)
    world.check(model, plain_loop(loss, steps=4), captured)


class Penalized(Stack):
    def forward(self, x):
        x = x.to(next(self.parameters()).dtype)
        penalty = sum(p.square().sum() for name, p in self.named_parameters() if "up" in name)
        return super().forward(x).square().mean() + 0.1 * penalty


@both_ways
@on_ranks(2)
def test_parameters_are_whole_inside_a_forward(world, captured):
    world.check(Penalized(), plain_loop(lambda model, *key: model(data(*key))), captured)


class KeepsReferences(Stack):
    def __init__(self):
        super().__init__()
        self.kept = [self.blocks[0].down.bias]

    def forward(self, x):
        return super().forward(x) * self.kept[0]


@on_ranks(2)
def test_a_parameter_kept_in_a_plain_list(world):
    world.check(KeepsReferences(), plain_loop(), PARTLY)


@on_ranks(3)
def test_parameters_are_dtensors_of_rank_0s_values(world):
    expected = Awkward()
    model = copy.deepcopy(expected)
    model.register_buffer("mark", torch.tensor([world.rank, 1.0]))
    with torch.no_grad():
        model.first.bias += world.rank
    assert world.compile(model) is model
    assert isinstance(model, Awkward)
    assert model.last.weight is model.first.weight
    assert model.mark.tolist() == [0, 1]
    for (name, ours), theirs in zip(model.named_parameters(), expected.parameters(), strict=True):
        assert isinstance(ours, DTensor) and isinstance(ours, nn.Parameter), name
        dim = int(name.endswith(("one_row", "up.weight")))  # 1 and 7 rows divide badly by 3
        assert ours.placements == ((Shard(dim),) if theirs.dim() else (Replicate(),))
        assert ours.requires_grad == theirs.requires_grad
        assert torch.equal(ours.full_tensor(), theirs), name


EDITS = {
    "in place": lambda p: p.mul_(0.5),
    "data": lambda p: p.data.mul_(0.5),
    "foreach": lambda p: torch._foreach_mul_([p], 0.5),
}


@pytest.mark.parametrize("precision", [None, "bf16"])
@pytest.mark.parametrize("stage", range(4))
@on_ranks(2)
def test_edits_reach_the_next_forward(world, stage, precision):
    reference = Stack()
    reference.blocks[0].up.bias = nn.Parameter(torch.ones(1))  # only rank 0 has a row of it
    settings = {"stage": stage, "precision": precision, "persistence_threshold": 7}
    model = world.compile(copy.deepcopy(reference), **settings)

    def assert_same():
        dtype = torch.bfloat16 if precision else torch.float32
        expected = copy.deepcopy(reference).to(dtype)(data(0).to(dtype))
        torch.testing.assert_close(model(data(0).to(dtype)), expected)

    with capture(False):
        for edit in EDITS.values():
            for name in ("blocks.3.up.weight", "blocks.1.down.bias", "blocks.0.up.bias"):
                assert_same()
                with torch.no_grad():
                    edit(model.get_parameter(name))
                    edit(reference.get_parameter(name))
        sharded, plain = copy.deepcopy(model.state_dict()), copy.deepcopy(reference.state_dict())
        for assign in (False, True):
            other = {name: value + 0.1 for name, value in reference.state_dict().items()}
            model.load_state_dict(other, assign=assign)
            reference.load_state_dict(other)
            assert_same()
        model.load_state_dict(sharded)
        reference.load_state_dict(plain)
        assert_same()


@on_ranks(2)
def test_an_edit_of_one_ranks_rows_reaches_all(world):
    reference = Stack()
    model = world.compile(copy.deepcopy(reference), stage=2)
    model(data(0))
    with torch.no_grad():
        reference.blocks[1].up.weight[0] = 3
        if world.rank == 0:
            model.blocks[1].up.weight.to_local()[0] = 3
    torch.testing.assert_close(model(data(0)), reference(data(0)))


@on_ranks(2)
def test_full_state_dict_is_a_copy_and_keeps_ties(world):
    model = world.compile(Awkward())
    state = zerograph.full_state_dict(model)
    assert state["first.weight"] is state["last.weight"]
    assert all(type(value) is torch.Tensor for value in state.values())
    state["extras.scalar"].zero_()
    assert whole(model.extras["scalar"]).item() == 0.5
    Awkward().load_state_dict(state)
    assert bool(zerograph.full_state_dict(model, rank0_only=True)) == (world.rank == 0)


@both_ways
@on_ranks(2)
def test_a_model_that_is_one_layer(world, captured):
    world.check(nn.Linear(6, 5), plain_loop(), captured)


@on_ranks(2)
def test_submodules_and_forward_can_be_called_directly(world):
    def loss(model, *key):
        return (
            model.blocks[2](model.forward(data(*key))) + model.blocks[0].up(data(*key))[:, 1:]
        ).mean()

    world.check(Stack(Block), plain_loop(loss))


class Sliced(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*Stack().blocks)

    def forward(self, x):
        return self.layers[2:](self.layers[:2](x))


@both_ways
@on_ranks(2)
def test_slices_and_other_new_modules_of_a_compiled_class(world, captured):
    model = world.check(Sliced(), plain_loop(), captured)
    assert len(list(model.layers[1:].parameters())) == 12
    fresh = type(model.layers[0].up)(6, 2)
    assert type(fresh) is nn.Linear and fresh(data(0)).shape == (3, 2)
    assert len(zerograph.explain(model).graphs) == 2 * captured
