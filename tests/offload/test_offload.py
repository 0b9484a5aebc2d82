"""Offload changes where tensors lie and when they move, and no result."""

import copy
import dataclasses
import functools
import io
import json
import tempfile

import pytest
import torch
from torch.nn.utils import clip_grad_norm_

import zerograph
from benchmarks import window
from tests.analysis.test_predictions import offline
from tests.models import Awkward, Block, BreakInside, Checkpointed, Routed, Stack
from tests.optim.test_optimizer import OPTIMIZERS, in_groups
from tests.ranks import on_ranks, slow
from tests.tiers import LateCopyEngine, ThreadedCopyEngine
from tests.world import capture, data, plain_loop, postponing, runtime_of
from zerograph.deepspeed import utils
from zerograph.offload import copy_engine, files
from zerograph.offload.copy_engine import CopyEngine
from zerograph.passes import ir
from zerograph.schedule.nodes import Reload, WaitReload
from zerograph.schedule.verify import verify_segments
from zerograph.sharding import portions

pytestmark = pytest.mark.shares_graphs

HOST, NVME = {"offload_optimizer": "cpu"}, {"offload_optimizer": "nvme"}
STREAMED = {"offload_update": "device"}
ACTIVATIONS = {"offload_activations": True, "activation_threshold": 1}


def square(model, *key):
    return model(data(*key)).float().square().mean()


def clipped_loop(world, kind="adamw", loss=square, block="no_sync", steps=3):
    """Two micro-steps, groups and clipping, through `zerograph.Optimizer` or through torch."""

    def train(model, over_ranks):
        optimizer, is_ours = OPTIMIZERS[kind](in_groups(model)), over_ranks == world.own
        optimizer = zerograph.Optimizer(model, optimizer) if is_ours else optimizer
        norms = []
        for step in range(steps):
            with postponing(model, block):
                for micro in range(2):
                    value = over_ranks(lambda rank, key=(step, micro): loss(model, *key, rank))
                    (optimizer.scale(value) if is_ours else value).backward()
            norm = is_ours or float(clip_grad_norm_(model.parameters(), 0.3))
            optimizer.step()
            optimizer.zero_grad()
            norms.append(optimizer.grad_norm if is_ours else norm)
        return norms

    return train


def check(world, model, train, captured=False, **settings):
    with tempfile.TemporaryDirectory() as folder:
        settings = {"nvme_path": folder, "gradient_clipping": 0.3, **settings}
        return world.check(model, train, captured, window=5, **settings)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("adamw", {**HOST, "stage": 1}),
        ("sgd", {**HOST, "stage": 2, "persistence_threshold": 20}),
        ("adam", HOST),
        slow("amsgrad", {**HOST, **STREAMED}),
        ("adamw", {**HOST, "offload_ratio": 0.5, "memory_budget": 20_000}),
        ("adagrad", {**NVME, "stage": 1}),
        ("sgd", {**NVME, **STREAMED, "stage": 2}),
        slow("adamw", {**NVME, "direct_io": True}),
        ("adamw", {"offload_param": "cpu", "persistence_threshold": 20}),
        ("sgd", {"offload_param": "nvme", "direct_io": True}),
        ("adamw", {**NVME, "offload_param": "nvme", **ACTIVATIONS, "prefetch": 0}),
        ("adamw", {**NVME, "offload_param": "nvme", "hostile": False}),
        (
            "adamw",
            {**HOST, "offload_param": "cpu", **ACTIVATIONS, "copy_engine": ThreadedCopyEngine},
        ),
    ],
    ids=str,
)
@on_ranks(1, 2, 3, seed=2)
def test_results_equal_one_process(world, kind, settings):
    check(world, Awkward(), clipped_loop(world, kind), **settings)


@pytest.mark.parametrize(
    ("model", "backend"),
    [
        (Awkward, "eager"),
        (functools.partial(Stack, BreakInside), "eager"),
        slow(Awkward, "inductor"),
    ],
)
@on_ranks(2)
def test_all_at_once_in_captured_graphs(world, model, backend):
    settings = {**NVME, "offload_param": "cpu", **ACTIVATIONS, "backend": backend}
    model = check(world, model(), clipped_loop(world, block="coalesce"), True, **settings)
    nodes = zerograph.explain(model).to_dict()["nodes"]
    copies = {(node["op"], node["what"]) for node in nodes if "what" in node}
    assert copies >= {("reload", "weights"), ("reload", "activations"), ("offload", "gradients")}
    # Half a block saves only its inputs and outputs, which leave as eager code's do.
    assert (("offload", "activations") in copies) == isinstance(model, Awkward)


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(2)
def test_activations_under_checkpointing_and_a_second_backward(world, reentrant):
    def train(model, over_ranks):
        loss = over_ranks(lambda rank: square(model, rank))
        for _ in range(2):
            loss.backward(retain_graph=True)
        torch.optim.SGD(model.parameters(), lr=0.1).step()

    model = world.check(Checkpointed(reentrant), train, False, stage=2, **ACTIVATIONS)
    assert zerograph.explain(model).traffic["host_bytes"]


@on_ranks(1)
def test_an_edit_of_an_offloaded_activation_raises(world):
    class Spoiling(Block):
        def forward(self, x):
            return self.down(self.up(x).tanh().add_(1))

    model = world.compile(Spoiling(), **ACTIVATIONS)
    with capture(False), pytest.raises(RuntimeError, match="modified by an inplace operation"):
        model(data(0)).sum().backward()


@pytest.mark.parametrize("settings", [HOST, {**NVME, "offload_param": "nvme"}], ids=str)
@on_ranks(4)
def test_with_hpz_and_ranks_that_differ(world, settings):
    def loss(model, step, micro, rank):
        route = [(0, 1, 2), (4, 3), (2, 1, 1), ()][(step + micro + rank) % 4]
        return model(data(step, rank), route).square().mean()

    check(
        world, Routed(), clipped_loop(world, loss=loss, steps=2), hpz_partition_size=2, **settings
    )


@pytest.mark.parametrize(
    "settings",
    [{**HOST, "stage": 2}, {**NVME, "offload_param": "nvme", "quantized_weights": True}],
    ids=str,
)
@on_ranks(2)
def test_fp16_with_skipped_steps_equals_the_run_without(world, settings):
    results, original = [], Stack()
    plain = {k: v for k, v in settings.items() if "offload" not in k}
    for own in (plain, settings):
        with tempfile.TemporaryDirectory() as folder:
            scaling = {"initial_scale_power": 18, "hysteresis": 1, "gradient_clipping": 0.3}
            model = copy.deepcopy(original)
            world.compile(model, precision="fp16", nvme_path=folder, **scaling, **own)
            with capture(False), pytest.warns(match="skip the step"):
                norms = clipped_loop(world, steps=7, block="coalesce")(model, world.own)
            results.append((norms, zerograph.full_state_dict(model)))
    assert results[0][0][-2] < torch.inf
    torch.testing.assert_close(*results, equal_nan=True)


@pytest.mark.parametrize("kind", ["adamw", "sgd"])
@on_ranks(2)
def test_parameters_of_many_portions_and_runs(world, kind):
    def loss(model, *key):
        return model(data(*key, shape=(2, 131))).square().mean()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(portions, "_LEAST", 4096)
        patch.setattr(copy_engine, "_STAGE_BYTES", 4096)
        patch.setattr(files, "RUN", 2048)
        settings = {**NVME, **STREAMED, "offload_param": "nvme", "direct_io": True}
        model = Stack(depth=2, width=131, hidden=151)
        model = check(world, model, clipped_loop(world, kind, loss), **settings)
    assert len(zerograph.explain(model).job.update.portions) > 8


@pytest.mark.parametrize(
    "settings", [HOST, {"offload_param": "nvme"}, {**NVME, "stage": 1}], ids=str
)
@on_ranks(2)
def test_edits_unfreezing_and_the_optimizers_state(world, settings):
    def train(model, over_ranks):
        is_ours = over_ranks == world.own

        def fresh():
            inner = OPTIMIZERS["adamw"](in_groups(model))
            return zerograph.Optimizer(model, inner) if is_ours else inner

        optimizer = fresh()
        for step in range(4):
            over_ranks(lambda rank, step=step: square(model, step, rank)).backward()
            optimizer.step()
            optimizer.zero_grad()
            model.requires_grad_(True)
            model.blocks[1].up.weight.data.mul_(0.5)
            torch.save(optimizer.state_dict(), file := io.BytesIO())
            optimizer = fresh()
            optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
        weight = model.blocks[2].up.weight
        if not is_ours:
            return optimizer.state[weight]["exp_avg"]
        in_file = files.is_in_file(optimizer.state[weight]["exp_avg"]._local_tensor)
        assert in_file == (settings.get("offload_optimizer") == "nvme")
        return utils.safe_get_full_optimizer_state(weight, "exp_avg")

    model = Stack()
    model.blocks[0].requires_grad_(False)
    check(world, model, train, gradient_clipping=None, **settings)


class ThirdParty(torch.optim.Optimizer):
    """Another library's optimizer, whose step is `-lr * direction(parameter, group)`."""

    def __init__(self, params, direction):
        super().__init__(params, {"lr": 0.1})
        self.direction = direction

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                p.sub_(self.direction(p, group), alpha=group["lr"])


def _adaptive_rate(p, group):
    group["distance"] = group.get("distance", 0.0) + float(p.grad.abs().sum())
    return p.grad * 0


@on_ranks(2)
def test_an_optimizer_that_is_not_elementwise_is_refused_before_it_changes_anything(world):
    model = world.compile(Stack(), **HOST)
    before = zerograph.full_state_dict(model)
    with capture(False):
        square(model, world.rank).backward()
    for direction in (
        lambda p, _: p.grad * p.norm() / p.grad.norm(),
        lambda p, _: p.grad + p * (p.dim() > 1),
        _adaptive_rate,
    ):
        optimizer = zerograph.Optimizer(model, ThirdParty(model.parameters(), direction))
        optimizer.param_groups[0]["lr"] = 0.0  # as a warm-up begins
        with pytest.raises(zerograph.UnsupportedError, match="ThirdParty is not elementwise"):
            optimizer.step()
    torch.testing.assert_close(zerograph.full_state_dict(model), before, atol=0, rtol=0)


@on_ranks(2)
def test_another_librarys_elementwise_optimizer_may_draw_random_numbers(world):
    def direction(p, _):
        return p.grad.clamp(-0.05, 0.05) + 1e-6 * float(torch.rand(()))

    def train(model, over_ranks):
        optimizer = ThirdParty(model.parameters(), direction)
        optimizer = zerograph.Optimizer(model, optimizer) if over_ranks == world.own else optimizer
        over_ranks(lambda rank: square(model, rank)).backward()
        optimizer.step()

    check(world, Stack(), train, gradient_clipping=0, **HOST)


@on_ranks(2)
def test_a_plain_optimizer_steps_what_it_can_reach_and_else_says_so(world):
    check(world, Stack(), plain_loop(), hostile=False, gradient_clipping=0, offload_param="nvme")
    with pytest.warns(match="A plain SGD does not apply 'offload_optimizer'"):
        check(world, Stack(), plain_loop(), hostile=False, gradient_clipping=0, **NVME)
    with capture(False), pytest.raises(zerograph.UnsupportedError, match="offloaded masters"):
        plain_loop()(world.compile(Stack(), **HOST), world.own)
    with pytest.warns(match="'offload_param' is ignored at stage 2"):
        world.compile(Stack(), stage=2, offload_param="cpu")


@pytest.mark.parametrize("captured", [True, False], ids=["graph", "eager"])
@on_ranks(1)
def test_offloaded_activations_leave_the_device(world, captured):
    class Elsewhere(LateCopyEngine):
        def pinned(self, nbytes):
            # The allocator does not see these.
            return torch.frombuffer(bytearray(nbytes), dtype=torch.uint8)

    peaks = []
    for settings in ({}, {"offload_activations": True, "activation_threshold": 10_000}):
        model = world.compile(Stack(depth=12, hidden=64), copy_engine=Elsewhere, **settings)

        def step(model=model):
            with capture(captured):
                model(torch.ones(512, 6)).sum().backward()

        step()
        peaks.append(window.peak_bytes(step, torch.device("cpu")))
    assert peaks[1] < 0.55 * peaks[0], peaks


@pytest.mark.parametrize(
    "settings",
    [
        {**HOST, "precision": "bf16"},
        {**HOST, **STREAMED, "offload_ratio": 0.5, "offload_param": "cpu"},
        slow({**HOST, "stage": 2}),
        slow({**ACTIVATIONS, "activation_threshold": 60_000}),
    ],
    ids=str,
)
@on_ranks(2)
def test_the_dump_predicts_the_bytes_to_and_from_the_host(world, settings):
    from tests.factories import wide

    settings = {"backend": "eager", "persistence_threshold": 200, **settings}
    model, inputs = wide()
    world.compile(model, **settings)
    optimizer, moved = zerograph.Optimizer(model, torch.optim.AdamW(model.parameters())), []
    for _ in range(2):
        for block in ("no_sync", "plain"):
            with postponing(model, block):
                model(inputs).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        moved.append(zerograph.explain(model).traffic["host_bytes"])
    if world.rank == 0:
        for step in (
            zerograph.explain(model, micro_steps=2).to_dict(),
            offline(world, "wide", 2, settings),
        ):
            assert step["traffic"]["host_bytes_per_step"] == moved[1] - moved[0] > 0


def test_the_dump_shows_each_tier_and_what_it_saves():
    def dump(**settings):
        return offline(
            type("World", (), {"size": 4}), "deep", 1, {"persistence_threshold": 0, **settings}
        )

    plain = dump()
    step = dump(**NVME, offload_param="cpu", nvme_path="/nowhere", **ACTIVATIONS)
    states, memory = plain["memory"]["model_states"], step["memory"]
    assert memory["model_states_bytes"] == 0 and memory["nvme_bytes"] == states["optimizer"]
    assert memory["host_bytes"] > states["parameters"] + states["gradients"]
    assert memory["at_peak"]["activations"] < plain["memory"]["at_peak"]["activations"]
    assert step["traffic"]["nvme_bytes_per_step"] == 2 * states["optimizer"]
    assert {(n["direction"], n["op"], n["what"]) for n in step["nodes"] if "host_bytes" in n} == {
        ("forward", "reload", "weights"),
        ("forward", "offload", "activations"),
        ("backward", "reload", "weights"),
        ("backward", "reload", "activations"),
        ("backward", "offload", "gradients"),
        ("update", "reload", "state"),
        ("update", "offload", "state"),
    }
    assert step["time"]["step_seconds"] > plain["time"]["step_seconds"]


@on_ranks(1)
def test_every_rendering_has_the_copies(world):
    explanation = zerograph.explain(world.compile(Stack(), **HOST))
    assert "gradients of blocks." in str(explanation) and "besides, on the host" in str(explanation)
    assert 'id="reload"' in explanation.render("html") and "H = " in explanation.formulas()
    events = json.loads(explanation.render("trace"))["traceEvents"]
    assert {"reload", "offload"} <= {event.get("cat") for event in events}
    assert "reload" in explanation.render(after_pass="offload")
    assert type(runtime_of(world.compile(Stack(), hostile=False)).copy_engine) is CopyEngine


@on_ranks(1)
def test_the_verifier_notices_a_reload_that_is_dropped(world):
    def forgetful(graph, context):
        for node in ir.calls(graph, Reload):
            graph.erase_node(node)
        return graph

    with pytest.raises(zerograph.ScheduleError, match=r"gathered before its reload.*'forgetful'"):
        world.compile(Block(), offload_param="cpu", passes=[forgetful])

    model = world.compile(Block(), **ACTIVATIONS)
    model(data(0)).sum().backward()
    backward = zerograph.explain(model).graphs[-1]
    nodes = tuple(node for node in backward.nodes if not isinstance(node, WaitReload))
    with pytest.raises(zerograph.ScheduleError, match="used while it is offloaded"):
        verify_segments(dataclasses.replace(backward, nodes=nodes))
