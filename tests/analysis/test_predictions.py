"""The cost model against real ranks: the same collectives, bytes and peak memory."""

import dataclasses
import json
import tempfile
from pathlib import Path

import pytest
import torch

import zerograph
from benchmarks import window
from tests import factories
from tests.memory.steps import Limited, Wide, levels
from tests.models import Awkward, BreakBetween, Checkpointed, Stack, Uncaptured, WeightEscapes
from tests.ranks import on_ranks, slow
from tests.tokens.batches import llama, own_loss
from tests.world import capture, micro_loop, postponing, runtime_of
from zerograph import cli
from zerograph.analysis.assumptions import read_assumptions
from zerograph.analysis.explanation import explain_pieces
from zerograph.commands.offline_schedule import build_planner
from zerograph.sharding.footprint import ADAMW

pytestmark = pytest.mark.shares_graphs


def counted(model, work):
    traffic = runtime_of(model).communicator.traffic
    before = dataclasses.asdict(traffic)
    work()
    return {f"{k}_per_step": v - before[k] for k, v in dataclasses.asdict(traffic).items()}


def offline(world, name, micro_steps, settings, flags=""):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "ds.json")
        path.write_text(json.dumps({"zerograph": {"stage": 3, **settings}}))
        name = name if ":" in name else f"tests.factories:{name}"
        words = f"schedule {name} --world-size {world.size} --device cpu"
        words += f" --config {path} --micro-steps {micro_steps} {flags}"
        return cli.explain_offline(cli.parse_arguments(words.split())).to_dict()


def assert_predicted(world, name, micro_steps, **settings):
    """Train with AdamW, and compare with the offline dump and with `explain`."""
    settings = {"backend": "eager", "persistence_threshold": 200, **settings}
    model, inputs = getattr(factories, name)()
    world.compile(model, hostile=False, single_messages=True, **settings)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    if "grad_accum_dtype" in settings:
        optimizer = zerograph.Optimizer(model, optimizer)

    def step():
        for micro in range(micro_steps):
            with postponing(model, "no_sync" if micro < micro_steps - 1 else "plain"):
                loss = model(**inputs).loss if isinstance(inputs, dict) else model(inputs).sum()
                loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    traffic = {}
    shards = sum(getattr(p, "_local_tensor", p).nbytes for p in model.parameters())
    # Stages 1 and 2 have their whole weights from `compile` on.
    gathered = runtime_of(model).gatherer.held if settings.get("stage") in (1, 2) else ()
    shards += sum(runtime_of(model).layout.units[unit].nbytes for unit in gathered)
    peak = shards + window.peak_bytes(
        lambda: (step(), traffic.update(counted(model, step))), torch.device("cpu")
    )
    if world.rank == 0:
        live = zerograph.explain(model, micro_steps=micro_steps).to_dict()
        for source in (live, offline(world, name, micro_steps, settings)):
            predicted = source["memory"]["peak_bytes"]
            if source is live and len(zerograph.explain(model).graphs) > 2:
                # A tensor that is saved on both sides of a graph break counts twice.
                assert peak < predicted < peak + source["memory"]["at_peak"]["activations"] / 2
            else:
                assert predicted == pytest.approx(peak, rel=0.1), (predicted, peak)
            if settings.get("stage") != 0:
                assert source["traffic"].items() >= traffic.items()
            sent = source["traffic"]["sent_bytes_per_step"]
            assert sent == pytest.approx(traffic["sent_bytes_per_step"], rel=1e-4)


@pytest.mark.parametrize(
    ("name", "micro_steps", "settings"),
    [
        ("wide", 1, {}),
        ("wide", 4, {"precision": "bf16", "memory_budget": "1MiB"}),
        slow("wide", 3, {"stage": 0}),
        slow("wide", 3, {"stage": 1}),
        slow("wide", 2, {"stage": 2}),
        ("wide", 3, {"stage": 1, "precision": "bf16", "grad_accum_dtype": "bf16"}),
        ("broken", 2, {}),
        ("few_rows", 2, {"precision": "bf16"}),
        slow("checkpointed", 1, {}),
        slow("llama", 1, {}),
        slow("llama", 3, {"memory_budget": "1GiB"}),
    ],
)
@on_ranks(2)
def test_bytes_and_peak_memory(world, name, micro_steps, settings):
    assert_predicted(world, name, micro_steps, **settings)


@on_ranks(3)
def test_with_shards_of_unequal_size(world):
    assert_predicted(world, "wide", 2, memory_budget="1MiB")


@pytest.mark.exhaustive
@on_ranks(2)
def test_peak_memory_under_inductor(world):
    assert_predicted(world, "wide", 2, backend="inductor")


def many_tokens():
    return Stack(Wide, depth=9), torch.ones(2048, 32)


@on_ranks(2)
def test_the_dump_foresees_the_plan_that_training_chooses_under_a_limit(world):
    source, x = many_tokens()
    settings = {"backend": "eager", "persistence_threshold": 200}
    live = Limited(world, source, 20, **settings).train(lambda model, *_: model(x.clone()).sum())
    if world.rank == 0:
        rates = "--bandwidth 1GB/s --flops 50G --transfers-use-cores --memory-limit 20MiB"
        step = offline(world, f"{__name__}:many_tokens", 1, settings, rates)
        assert step["memory"]["peak_bytes"] == pytest.approx(live.peaks[-1], rel=0.1)
        pairs = zip(
            sorted(step["plan"]["blocks_save"].values()), sorted(levels(live.model)), strict=True
        )
        assert sum(ours != theirs for ours, theirs in pairs) <= 2, (step["plan"], live.report())


def long_llama(**settings):
    sizes = {"hidden_size": 64, "intermediate_size": 512, "num_attention_heads": 4, "head_dim": 16}
    tokens = torch.ones(1, 2048, dtype=torch.long)
    model = llama(**sizes | settings, use_cache=False)
    return model, {"input_ids": tokens, "labels": tokens}


def attention_heavy_llama():
    return long_llama(intermediate_size=64, num_attention_heads=16, num_key_value_heads=16)


@pytest.mark.parametrize(
    ("name", "mib", "group", "level"),
    [
        slow("long_llama", 14, 1, "tiles"),
        ("long_llama", 11, 2, "tiles"),
        slow("long_llama", None, 2, None),
        slow("attention_heavy_llama", 18, 2, None),
    ],
)
@on_ranks(2)
def test_the_dump_foresees_tiles_and_split_sequences(world, name, mib, group, level):
    source, batch = globals()[name]()
    settings = {"backend": "eager", "persistence_threshold": 200, "sequence_parallel_size": group}
    live = Limited(world, source, mib, lambda own: torch.optim.AdamW(own, fused=True), **settings)
    live.train(lambda model, *_: own_loss(model, batch), steps=2)
    traffic = counted(live.model, lambda: live.step(lambda model: own_loss(model, batch)))
    if world.rank == 0:
        flags = "--bandwidth 1GB/s --flops 50G" + f" --memory-limit {mib}MiB" * bool(mib)
        step = offline(world, f"{__name__}:{name}", 1, settings, flags)
        assert step["memory"]["peak_bytes"] == pytest.approx(live.peaks[-1], rel=0.1)
        if level:
            assert list(step["plan"]["blocks_save"].values()) == levels(live.model) == [level] * 2
        sent = step["traffic"]["sent_bytes_per_step"]
        assert sent == pytest.approx(traffic["sent_bytes_per_step"], rel=1e-3)


@pytest.mark.parametrize("captured", [True, False], ids=["graph", "eager"])
@pytest.mark.parametrize("budget", [slow(None), 9000])
@on_ranks(2)
def test_explain_counts_the_collectives_of_code_outside_graphs(world, budget, captured):
    models = Awkward(), BreakBetween(), Stack(Uncaptured), Stack(WeightEscapes), Checkpointed(True)
    for model in models:
        world.compile(model, memory_budget=budget, persistence_threshold=7)
        loop = micro_loop("no_sync", steps=1, micro_steps=4)
        with capture(captured):
            loop(model, world.own)
            traffic = counted(model, lambda loop=loop, model=model: loop(model, world.own))
        if world.rank == 0:
            predicted = zerograph.explain(model, micro_steps=4).to_dict()["traffic"]
            assert {key: predicted[key] for key in traffic} == traffic, type(model)


@on_ranks(2)
def test_a_live_model_has_every_rendering(world):
    model = world.compile(Stack(depth=8))
    before = zerograph.explain(model).to_dict()["traffic"]["sent_bytes_per_step"]
    micro_loop("plain", steps=1)(model, world.own)
    explanation = zerograph.explain(model, device_memory="1MB", bandwidth="8Gbit/s")
    step = json.loads(explanation.render("json"))
    assert step == explanation.to_dict() and step["traffic"]["sent_bytes_per_step"] == before
    assert step["memory"]["fits"] and step["memory"]["model_states"]["optimizer"] == 0
    assert "for i in" in str(explanation) and "Time at 1 GB/s" in explanation.render("html")
    assert json.loads(explanation.render("trace"))["traceEvents"]
    assert "all_gather" not in explanation.render(after_pass="cut_segments")
    assert "N = 2: world size" in explanation.formulas()


def test_explaining_leaves_the_planner_as_it_is():
    model, config = Stack(), zerograph.Config(memory_budget="1MiB", persistence_threshold=0)
    planner = build_planner(model, config, "cpu", 2)
    before, nothing = planner.plan(), {"forward": [], "backward": []}
    explanation = explain_pieces(model, planner, nothing, read_assumptions(4), ADAMW, group_size=4)
    assert planner.plan() == before != explanation.plan
