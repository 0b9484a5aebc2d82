"""hpZ, hybrid sharding and quantization: the same numbers, or close ones, for fewer bytes."""

import copy
import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import zerograph
from tests.analysis.test_predictions import assert_predicted, counted, offline
from tests.models import Awkward, Routed, Stack
from tests.ranks import on_ranks, slow
from tests.world import capture, data, micro_loop, plain_loop, runtime_of, use_transport, whole
from zerograph.comm import subgroups
from zerograph.comm.transports import Coalesced, Transport
from zerograph.kernels.quantize import quantize_in_torch
from zerograph.runtime import all_gather

pytestmark = pytest.mark.shares_graphs

HPZ, HYBRID = {"hpz_partition_size": 2}, {"shard_size": 2}
QUANTIZED = {"quantized_weights": True, "quantized_gradients": True}


@pytest.mark.parametrize(
    "settings",
    [
        HPZ,
        slow({**HPZ, "persistence_threshold": 20}),
        {**HPZ, "memory_budget": 9000},
        slow({"hpz_partition_size": 64}),
        HYBRID,
        {**HYBRID, "stage": 1, "persistence_threshold": 20},
        slow({**HYBRID, "stage": 2}),
        {"shard_size": 1},
    ],
    ids=str,
)
@on_ranks(4)
def test_results_do_not_change(world, settings):
    world.check(Awkward(), micro_loop("no_sync", steps=2, clip=0.1), False, window=5, **settings)


@pytest.mark.parametrize("settings", [HPZ, HYBRID], ids=str)
@on_ranks(4)
def test_ranks_may_differ(world, settings):
    def loss(model, step, micro, rank):
        route = [(0, 1, 2), (4, 3), (2, 1, 1), ()][(step + micro + rank) % 4]
        return model(data(step, rank), route).square().mean()

    world.check(Routed(), micro_loop("coalesce", loss, steps=2), False, **settings)


@pytest.mark.parametrize("transport", [Transport, Coalesced])
@pytest.mark.parametrize("settings", [HPZ, HYBRID], ids=str)
@on_ranks(4)
def test_the_transports_for_gpus_and_large_worlds(world, settings, transport):
    def train(model, over_ranks):
        if over_ranks == world.own:
            use_transport(model, transport)
        return plain_loop(steps=2)(model, over_ranks)

    world.check(Awkward(), train, False, hostile=False, persistence_threshold=7, **settings)


@on_ranks(4)
def test_hpz_follows_an_edit_of_one_ranks_rows(world):
    reference = Stack()
    model = world.compile(copy.deepcopy(reference), **HPZ)
    for value in (1, 2):
        with capture(False):
            torch.testing.assert_close(model(data(0)), reference(data(0)))
        reference.blocks[0].up.weight.data[6] = value
        if world.rank == 3:
            model.blocks[0].up.weight.to_local().data[0] = value
    zerograph.invalidate(model)
    with capture(False):
        torch.testing.assert_close(model(data(0)), reference(data(0)))


@on_ranks(4)
def test_the_optimizer_clips_by_the_norm_of_one_copy(world):
    model = world.compile(Awkward(), gradient_clipping=0.1, **HYBRID)
    optimizer = zerograph.Optimizer(model, torch.optim.AdamW(model.parameters()))
    with capture(False):
        model(data(world.rank)).sum().backward()
    norms = [whole(p.grad).norm().item() for p in model.parameters() if p.grad is not None]
    optimizer.step()
    assert optimizer.grad_norm == pytest.approx(torch.tensor(norms).norm().item())


@on_ranks(2)
def test_a_kernel_that_quantizes_is_not_taken_for_an_edit(world):
    def quantize(values, *arguments):
        # As Triton's launcher does.
        values.data_ptr()
        quantize_in_torch(values, *arguments)

    with mock.patch.multiple(all_gather, quantize=quantize, suits_triton=lambda _: True):
        model = world.compile(Stack(), stage=2, quantized_weights=True)
        before = zerograph.explain(model).traffic["all_gathers"]
        with capture(False):
            model(data(0)).sum().backward()
    assert zerograph.explain(model).traffic["all_gathers"] == before


@on_ranks(4)
def test_groups_are_shared_and_go_with_the_last_model(world):
    def groups():
        gc.collect()
        return len(dist.distributed_c10d._world.pg_map)

    subgroups.leases.clear()
    before = groups()
    models = [world.compile(Stack(), **HPZ) for _ in range(2)]
    assert groups() == before + 2  # hpZ's, and that of all ranks
    del models[0]
    with capture(False):
        plain_loop(steps=1)(models[0], world.own)
    models.clear()
    assert groups() == before


@pytest.mark.parametrize("key", ["zero_hpz_partition_size", "mics_shard_size"])
@on_ranks(3)
def test_a_size_must_divide_the_ranks(world, key):
    config = {"zero_optimization": {"stage": 3, key: 2}}
    with pytest.raises(zerograph.ConfigError, match=f"{key}.* does not divide the 3 ranks"):
        zerograph.compile(Stack(), config, process_group=world.group)


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"quantized_weights": True, "stage": 2}, 0.03),
        ({"quantized_weights": True, "persistence_threshold": 20, **HPZ}, 0.03),
        ({"quantized_gradients": True, "stage": 1}, 0.1),
        ({"quantized_gradients": True, "ranks_per_node": 2}, 0.2),
        ({**QUANTIZED, **HYBRID, "persistence_threshold": 20}, 0.2),
    ],
    ids=str,
)
@on_ranks(4)
def test_quantized_gradients_are_near_the_exact_ones(world, settings, error):
    reference = Awkward()
    reference.blocks[2].down.weight.data.zero_()
    model = world.compile(copy.deepcopy(reference), **settings)
    world.mean(lambda rank: reference(data(rank)).square().mean()).backward()
    with capture(False):
        model(data(world.rank)).square().mean().backward()
        output = model(data(0)).detach()
    pairs = []
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None)
        if ours.grad is not None:
            pairs.append((whole(ours.grad).flatten(), theirs.grad.flatten()))
    ours, theirs = map(torch.cat, zip(*pairs, strict=True))
    assert 1e-4 < (ours - theirs).norm() / theirs.norm() < error
    assert (
        len(
            set(
                map(
                    str,
                    runtime_of(model).group_state.coordinator.all_gather_object(output.tolist()),
                )
            )
        )
        == 1
    )


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
@on_ranks(2)
def test_an_overflow_survives_quantization(world, value):
    model = world.compile(Stack(), **QUANTIZED)
    optimizer = zerograph.Optimizer(model, torch.optim.SGD(model.parameters(), lr=0.1))
    with capture(False):
        (model(data(0)).sum() * (value if world.rank else 1)).backward()
    with pytest.warns(match="is not finite"):
        optimizer.step()


@on_ranks(2)
def test_two_ranks_send_under_2_8_bytes_a_parameter(world):
    model = world.compile(Stack(depth=8, width=128, hidden=130), precision="bf16", **QUANTIZED)
    loop = plain_loop(lambda model, *key: model(data(*key, shape=(2, 128))).mean(), steps=1)
    with capture(False):
        sent = counted(model, lambda: loop(model, world.own))["sent_bytes_per_step"]
    assert 2.2 < 2 * sent / sum(parameter.numel() for parameter in model.parameters()) <= 2.8


@pytest.mark.parametrize(
    "settings",
    [{**HPZ, **QUANTIZED, "ranks_per_node": 2}, slow(HYBRID)],
    ids=str,
)
@on_ranks(4)
def test_the_dump_predicts_bytes_and_memory(world, settings):
    assert_predicted(world, "wide", 2, **settings)


def test_the_dump_says_what_leaves_a_node():
    def dump(**settings):
        world = type("World", (), {"size": 4})
        plain = {"precision": "bf16", "communication_data_type": "bf16", "ranks_per_node": 2}
        return offline(world, "wide", 1, {**plain, "persistence_threshold": 0, **settings})

    plain, zeropp = dump(), dump(**HPZ, **QUANTIZED)
    traffic = plain["traffic"]
    assert traffic["between_nodes_bytes_per_step"] == 2 * traffic["inside_node_bytes_per_step"]
    far = zeropp["traffic"]["between_nodes_bytes_per_step"]
    assert traffic["between_nodes_bytes_per_step"] > 3.5 * far
    ways = {
        (node["direction"], node["op"], node["via"]) for node in zeropp["nodes"] if "via" in node
    }
    assert ways == {
        ("forward", "all_gather", "int8"),
        ("backward", "all_gather", "hpZ of 2"),
        ("backward", "reduce_scatter", "int4 in two hops"),
    }
