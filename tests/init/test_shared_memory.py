"""Tensors that share memory go on doing so, or are refused."""

import contextlib

import pytest
import torch
from torch import nn

import zerograph
from tests.init.test_provisional import assert_same_weights
from tests.ranks import on_ranks
from tests.world import capture, data, plain_loop

MOMENTS = "before compile", "inside Init", "compiled inside Init", "after Init", "after compile"


def make():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(6, 6) for _ in range(4)))


def changed_at(moment, world, change, **settings):
    """Return a compiled model that was changed at that moment, and has run once."""
    config = zerograph.Config(**settings)
    with zerograph.Init(config, world.group) if "Init" in moment else contextlib.nullcontext():
        model = make().to(world.device)
        if "after" not in moment:
            change(model)
        if moment == "compiled inside Init":
            world.compile(model, **settings)
    if moment == "after Init":
        change(model)
    if moment != "compiled inside Init":
        world.compile(model, **settings)
    if moment == "after compile":
        change(model)
    with capture(False), torch.no_grad():
        model(data(0))
    return model


def frozen_transpose(m):
    m[3].weight = nn.Parameter(m[0].weight.t())
    m.requires_grad_(False)


def overlapping_rows(m):
    m[0].bias, m[3].bias = (nn.Parameter(m[0].weight.view(-1)[n : n + 6]) for n in (0, 5))
    m[0].weight = nn.Parameter(torch.eye(6, device=m[0].weight.device))


def new_layer_on_a_transpose(m):
    m[3] = nn.Linear(6, 6).to(m[0].weight.device)
    m[3].weight.data = m[0].weight.data.t()


UNTIED_BY_SHARDING = [
    lambda m: setattr(m[3].weight, "data", m[0].weight.data.t()),
    new_layer_on_a_transpose,
    lambda m: setattr(m[3], "weight", nn.Parameter(m[0].weight.t())),
    lambda m: setattr(m[3], "bias", nn.Parameter(m[0].weight[-1])),
    lambda m: setattr(m[3], "bias", nn.Parameter(m[0].weight.data[:, 2])),
    frozen_transpose,
    overlapping_rows,
]
# A compiled model is not looked at again for these, and they follow its parameter.
ALIASES = [
    lambda m: m[3].register_buffer("alias", m[0].weight.detach()),
    lambda m: setattr(m[3], "alias", m[0].weight.t()),
]


def share_all(m):
    m[3].weight = nn.Parameter(m[0].weight)


@pytest.mark.parametrize("moment", MOMENTS)
@on_ranks(2)
def test_what_sharding_would_untie_is_refused(world, moment):
    changes = UNTIED_BY_SHARDING + ALIASES * (moment != "after compile")
    for change, stage in [*((c, 2) for c in changes), (changes[2], 0), (share_all, 3)]:
        with pytest.raises(zerograph.UnsupportedError, match=r"'[03]\.\w+' and '[03].* share"):
            changed_at(moment, world, change, stage=stage)


@on_ranks(2)
def test_a_tie_from_inside_init_trains_only_after_compile(world):
    with zerograph.Init(None, world.group):
        share_all(model := make())
    with pytest.raises(zerograph.UnsupportedError, match="would not be averaged"):
        model(data(0)).sum().backward()


@on_ranks(2)
def test_views_on_the_meta_device_are_refused_too(world):
    with torch.device("meta"):
        frozen_transpose(model := make())
    with pytest.raises(zerograph.UnsupportedError, match=r"'0\.weight' and '3\.weight' share"):
        world.compile(model)


def split_by_columns(m):
    """The two biases interleave in memory, and have no element in common."""
    m[1].bias, m[2].bias = (nn.Parameter(m[0].weight[:, column]) for column in (0, 1))
    m[0].weight = nn.Parameter(torch.eye(6, device=m[0].weight.device))


@pytest.mark.parametrize("moment", MOMENTS)
@on_ranks(2)
def test_whole_ties_hold_and_disjoint_views_train(world, moment):
    for change, stage in ((share_all, 2), (split_by_columns, 3)):
        change(reference := make().to(world.device))
        model = changed_at(moment, world, change, stage=stage)
        with capture(False):
            plain_loop()(model, world.own)
        plain_loop()(reference, world.mean)
        assert_same_weights(model, reference)


@pytest.mark.parametrize("moment", MOMENTS[-2:])
@on_ranks(2)
def test_a_new_parameter_takes_a_sharded_tensor_as_its_data(world, moment):
    def replace_layers(m):
        old, m[1], m[2] = m[1], *(nn.Linear(6, 6).to(world.device) for _ in range(2))
        m[1].weight.data, m[1].bias.data = old.weight.data.t(), old.bias
        m[2].weight.data, m[2].bias.data = m[0].weight.data.clone(), m[0].bias.data * 2

    replace_layers(reference := make().to(world.device))
    model = changed_at(moment, world, replace_layers)
    assert_same_weights(model, reference)

    other = nn.BatchNorm1d(6).to(world.device)
    other.running_mean.data = model[0].bias.data
    with pytest.raises(zerograph.UnsupportedError, match="'running_mean' has no memory"):
        world.compile(other)


@on_ranks(1)
def test_torch_compile_still_traces_a_plain_parameters_data(world):
    world.compile(make())
    plain = nn.Parameter(torch.ones(3))

    @torch.compile(backend="eager", fullgraph=True)
    def update():
        plain.data.mul_(2)
        plain.data = plain.data + 1

    update()
    assert plain.tolist() == [3, 3, 3]


@on_ranks(2)
def test_buffers_go_on_sharing_memory(world):
    model = nn.utils.spectral_norm(nn.Linear(6, 6)).to(world.device)
    model.register_buffer("table", torch.full((4,), float(world.rank), device=world.device))
    model.register_buffer("tail", model.table[2:])
    world.compile(model).table.add_(3)
    assert model.tail.tolist() == [3, 3]
