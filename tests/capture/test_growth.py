"""Nothing piles up in a long run, and no work grows faster than its subject. Work is counted."""

import contextvars
import sys

import pytest
import torch

import zerograph
from benchmarks import soak
from tests.models import Stack
from tests.ranks import on_ranks
from zerograph import Config
from zerograph.analysis.trace import capture
from zerograph.commands import model_sources
from zerograph.planning.planner import Planner
from zerograph.schedule.nodes import Start
from zerograph.schedule.order import order_of
from zerograph.sharding.backend_traits import choose_traits
from zerograph.sharding.layout import build_layout


def lines_run(work):
    """Calls alone would miss a loop that makes none."""
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return count


@pytest.mark.exhaustive
@on_ranks(2)
def test_a_mixed_run_holds_no_more_at_its_end(world, tmp_path):
    job = soak.Job(tmp_path, layers=1, cycle=5, group=world.group)
    job.run(10)
    before, variables = soak.holdings(), len(contextvars.copy_context())
    job.run(15)
    after = soak.holdings()
    assert before["live tensors (KiB)"] and before["graphs compiled"]
    for figure in ("live tensors (KiB)", "threads", "open files", "graphs compiled"):
        assert after[figure] <= before[figure], figure
    assert len(contextvars.copy_context()) == variables
    assert len(list(tmp_path.glob("save-*"))) == 2


@pytest.mark.parametrize(
    "settings",
    [
        {"memory_budget": "1GiB", "offload_optimizer": "cpu"},
        {"ranks_per_node": 8, "hpz_partition_size": 8, "quantized_gradients": True},
    ],
)
def test_planning_for_4096_ranks_is_no_more_work_than_for_64(settings):
    model, example = model_sources.build_model("tests.factories:wide", None, None, False)
    config = Config(backend="eager", persistence_threshold=200, **settings)

    def planner_for(ranks):
        layout = build_layout(model, config, ranks)
        return Planner(config, layout, choose_traits("nccl", "cuda", ranks), model)

    def plan(ranks):
        planner = planner_for(ranks)
        orders = [order_of(planner.layout, cut.direction, [planner.lower(cut)]) for cut in cuts]
        return planner.update, [planner.scheduler().schedule(order, Start()) for order in orders]

    cuts = capture(model, example, planner_for(64)).graphs
    plan(64)
    assert lines_run(lambda: plan(4096)) < lines_run(lambda: plan(64)) + 1000


@on_ranks(2)
def test_a_checkpoints_work_grows_as_the_number_of_tensors_does(world, tmp_path):
    def work_at(depth):
        model = world.compile(Stack(depth=depth), hostile=False)
        optimizer = torch.optim.AdamW(model.parameters())
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
        optimizer.step()
        return {
            "save": lines_run(lambda: zerograph.save(tmp_path, model, optimizer)),
            "load": lines_run(lambda: zerograph.load(tmp_path, model, optimizer)),
            "export": lines_run(lambda: zerograph.export(model, tmp_path)),
        }

    work_at(1)
    shallow, deep = work_at(5), work_at(50)
    assert all(deep[name] < 11 * shallow[name] for name in deep), (shallow, deep)
