"""Models that are built in shards, under `Init` or from the meta device."""

import copy
import tempfile

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import save_model
from torch import nn
from torch.distributed.tensor import DTensor

import zerograph
from benchmarks import window
from tests.hf.test_transformers import build, loss_of
from tests.models import Awkward, Block, Stack, StockLayers
from tests.ranks import on_ranks
from tests.world import capture, data, plain_loop
from zerograph import deepspeed
from zerograph.comm import subgroups


class Meddling(nn.Module):
    """A parent that does to its children's weights all that constructors do."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 6, padding_idx=9)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.blocks.extend(copy.deepcopy(self.blocks[0]) for _ in range(2))
        self.head = nn.Linear(6, 11)
        self.head.weight = self.embedding.weight
        for block in self.blocks[1:4]:
            nn.init.orthogonal_(block.up.weight)
            block.down.weight.data.mul_(block.up.weight.std())
        self.blocks[0].up.weight.data = self.blocks[3].down.weight.t().clone()
        self.twin = nn.Parameter(self.blocks[1].up.weight.detach().clone())
        self.register_buffer("norm", self.blocks[2].up.weight.detach().norm())
        self.blocks[4].load_state_dict(self.blocks[1].state_dict())
        self.blocks[2].requires_grad_(False).double()


def assert_built_alike(world, make, **settings):
    torch.manual_seed(1)
    reference, next_number = make(), torch.rand(())
    torch.manual_seed(1 + world.rank)
    with zerograph.Init(zerograph.Config(**settings), world.group):
        model = make()
    assert world.rank or torch.rand(()) == next_number
    sharded = settings.get("stage") != 0
    assert all(isinstance(parameter, DTensor) == sharded for parameter in model.parameters())
    world.compile(model, **settings)
    weights = zerograph.full_state_dict(model)
    torch.testing.assert_close(weights, reference.state_dict(), atol=0, rtol=0)
    trained = [[(n, p.requires_grad) for n, p in m.named_parameters()] for m in (model, reference)]
    assert trained[0] == trained[1]
    return model, reference


def assert_trains_alike(world, model, reference, loop):
    loop(reference, world.mean)
    with capture(False):
        loop(model, world.own)
    torch.testing.assert_close(zerograph.full_state_dict(model), reference.state_dict())


@pytest.mark.parametrize("make", [Meddling, Awkward, StockLayers])
@on_ranks(1, 2, 3)
def test_weights_equal_those_of_a_plain_construction(world, make):
    assert_built_alike(world, make)


@pytest.mark.parametrize("name", ["llama", "gpt2", "t5", "bert"])
@on_ranks(2, 3, seed=4)
def test_hugging_face_models(world, name):
    model, reference = assert_built_alike(world, lambda: build(name))
    assert_trains_alike(world, model, reference, plain_loop(loss_of, steps=1))


@pytest.mark.parametrize(
    "settings", [{"stage": 0}, {"stage": 1}, {"hpz_partition_size": 2}, {"shard_size": 2}], ids=str
)
@on_ranks(4)
def test_any_layout_can_follow(world, settings):
    assert_trains_alike(world, *assert_built_alike(world, Awkward, **settings), plain_loop())


@pytest.mark.parametrize("how", ["Init", "meta"])
@on_ranks(4)
def test_no_rank_holds_the_whole_model(world, how):
    def make():
        model = nn.Sequential(*(window.Block(128, "one graph") for _ in range(16)))
        return model.apply(lambda m: nn.init.normal_(m.weight) if hasattr(m, "weight") else None)

    def construct():
        with zerograph.Init(None, world.group) if how == "Init" else torch.device("meta"):
            model = make()
        world.compile(model, hostile=False)

    size = sum(parameter.nbytes for parameter in make().parameters())
    assert 0.25 < window.peak_bytes(construct, torch.device("cpu")) / size < 0.55


@on_ranks(2)
def test_a_model_may_load_its_own_encoder(world):
    pretrained = build("bert")

    class Classifier(nn.Module):
        def __init__(self, folder):
            super().__init__()
            self.first = Stack()
            self.encoder = transformers.BertForMaskedLM.from_pretrained(folder)
            self.last = Stack()

    with tempfile.TemporaryDirectory() as folder:
        # Its own folder for each rank, though only rank 0 would write by default.
        pretrained.config.save_pretrained(folder)
        save_model(pretrained, f"{folder}/model.safetensors", {"format": "pt"})
        model, _ = assert_built_alike(world, lambda: Classifier(folder))
    weights = zerograph.full_state_dict(model.encoder)
    torch.testing.assert_close(weights, pretrained.state_dict(), atol=0, rtol=0)


@on_ranks(2)
def test_deepspeeds_spelling_with_edits_inside_and_an_early_optimizer(world):
    config = {"zero_optimization": {"stage": 3}}
    reference = Stack()
    nn.init.ones_(reference.blocks[0].up.weight)
    nn.init.ones_(reference.blocks[1].up.bias)
    torch.manual_seed(0)
    with deepspeed.zero.Init(config_dict_or_path=config, data_parallel_group=world.group):
        model = Stack()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        with deepspeed.zero.GatheredParameters(model.blocks[0].up.weight, modifier_rank=1):
            model.blocks[0].up.weight.data.fill_(world.rank)
    with deepspeed.zero.GatheredParameters(model.blocks[1].up.bias, modifier_rank=1):
        model.blocks[1].up.bias.data.fill_(world.rank)
    world.compile(model)
    optimizers = {model: optimizer, reference: torch.optim.SGD(reference.parameters(), lr=0.01)}

    def step(model, over_ranks):
        over_ranks(lambda rank: model(data(rank)).square().mean()).backward()
        optimizers[model].step()

    assert_trains_alike(world, model, reference, step)


@on_ranks(2)
def test_an_exception_leaves_torch_as_it_was(world):
    def state():
        hooks = nn.modules.module._global_parameter_registration_hooks
        return torch._C._len_torch_function_stack(), len(hooks), torch.get_default_dtype()

    before = state()
    with pytest.raises(KeyError), zerograph.Init(None, world.group), zerograph.Init():
        raise KeyError(Stack())
    assert state() == before
    assert all(type(parameter) is nn.Parameter for parameter in Stack().parameters())
    assert_built_alike(world, Stack)


@on_ranks(2)
def test_constructors_that_differ_are_named(world):
    with pytest.raises(zerograph.RankMismatchError, match="rank 1"):
        with zerograph.Init(None, world.group):
            model = Stack(hidden=7 + world.rank)
        world.compile(model)


@on_ranks(4)
def test_nested_blocks_share_hpz_groups_or_name_both_layouts(world):
    def init(size, group=None):
        return zerograph.Init(zerograph.Config(hpz_partition_size=size), group)

    pair = tuple(range(world.rank // 2 * 2, world.rank // 2 * 2 + 2))
    across = [dist.new_group(members) for members in ([0, 2], [1, 3])][world.rank % 2]
    with init(2, world.group):
        (lease,) = (lease for key, lease in subgroups.leases.items() if key[1] == pair)
        with init(2):
            model = Stack()
        outer = r"hpZ groups of an outer Init are \[\[0, 1\], \[2, 3\]\]"
        with pytest.raises(zerograph.ConfigError, match=rf"{outer}.* gives \[\[0, 1, 2, 3\]\]"):
            init(4).__enter__()
        with pytest.raises(zerograph.ConfigError, match=rf"{outer}.* gives \[\[\d, [23]\]\]"):
            init(2, across).__enter__()
    world.compile(model, hpz_partition_size=2)
    assert [found for key, found in subgroups.leases.items() if key[1] == pair] == [lease]


@pytest.mark.parametrize("stage", [0, 3])
@on_ranks(2)
def test_a_model_on_the_meta_device_gets_its_own_initialisation(world, stage):
    reference = Stack()
    with torch.device("meta"):
        model = Stack()
    torch.manual_seed(world.rank)
    assert_trains_alike(world, world.compile(model, stage=stage), reference, plain_loop())


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@on_ranks(2)
def test_a_hugging_face_model_on_the_meta_device(world, name):
    with torch.device("meta"):
        model = build(name)
    weights, reference = zerograph.full_state_dict(world.compile(model)), build(name)
    for key, tensor in reference.state_dict().items():
        assert weights[key].std() == pytest.approx(tensor.std().item(), rel=0.3), key
    reference.load_state_dict(weights)
    assert_trains_alike(world, model, reference, plain_loop(loss_of, steps=1))


@on_ranks(2)
def test_what_nothing_initialises_must_be_loaded(world):
    def make():
        return nn.Sequential(Block(), nn.RMSNorm(6), Gain())

    with torch.device("meta"):
        model = make()
    world.compile(model)
    # A change compiles it again.
    model[0] = Block()
    for each in (model, copy.deepcopy(model)):
        with pytest.raises(zerograph.ZerographError, match=r"'2\.gain' was on the meta device"):
            each(data(0))
    reference = make()
    model.load_state_dict(reference.state_dict())
    assert_trains_alike(world, model, reference, plain_loop())


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(1))

    def forward(self, x):
        return x * self.gain
