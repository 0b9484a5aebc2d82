"""The pipeline example on 2 x 2 ranks against one plain process, and both examples as scripts."""

import copy
import re

import pytest
import torch
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import functional

import zerograph
from examples import pipeline
from tests.launching import torchrun
from tests.ranks import on_ranks, slow
from tests.world import World, capture, postponing, runtime_of, whole

STEPS, REPLICAS = 3, 2


def whole_batch(step):
    batches = [pipeline.draw_batch(step, replica) for replica in range(REPLICAS)]
    return map(torch.cat, zip(*batches, strict=True))


def assert_read_in_graphs(model, captured):
    explanation = zerograph.explain(model)
    assert bool(explanation.graphs) == captured != bool(explanation.read_eagerly)


def pipeline_mesh():
    return init_device_mesh("cpu", (pipeline.STAGES, REPLICAS), mesh_dim_names=("pp", "dp"))


def compile_stage(mesh, **settings):
    stage = pipeline.build_stage(mesh.get_local_rank("pp"))
    return World(mesh.get_group("dp")).compile(stage, **settings)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.5)


def train_one_process():
    """Return all stages, and for each step the losses by replica and micro-batch."""
    stages = nn.Sequential(*map(pipeline.build_stage, range(pipeline.STAGES)))
    optimizer, losses = sgd(stages), []
    for step in range(STEPS):
        inputs, targets = whole_batch(step)
        errors = (stages(inputs) - targets).square().view(REPLICAS, pipeline.MICRO_BATCHES, -1)
        errors.mean().backward()
        assert nn.utils.clip_grad_norm_(stages.parameters(), pipeline.MAX_NORM) > pipeline.MAX_NORM
        optimizer.step()
        optimizer.zero_grad()
        losses.append(errors.mean(2).tolist())
    return stages, losses


@pytest.mark.parametrize(
    ("kind", "stage", "captured"),
    [
        ("Schedule1F1B", 3, True),
        ("ScheduleGPipe", 3, False),
        slow("Schedule1F1B", 3, False),
        slow("ScheduleGPipe", 3, True),
        *(slow("Schedule1F1B", stage, True) for stage in (0, 1, 2)),
    ],
)
@on_ranks(4)
def test_a_pipeline_accumulates_and_clips_as_one_process(world, kind, stage, captured):
    mesh, (stages, expected) = pipeline_mesh(), train_one_process()
    (index, replica), model = mesh.get_coordinate(), compile_stage(mesh, stage=stage)
    optimizer = sgd(model)
    schedule = pipeline.build_schedule(model, mesh, getattr(pipelining, kind))
    for step in range(STEPS):
        with capture(captured):
            losses = pipeline.train_step(model, optimizer, schedule, mesh, step)
        is_last = index == pipeline.STAGES - 1
        assert losses == pytest.approx(expected[step][replica] if is_last else [], rel=1e-5)
    torch.testing.assert_close(zerograph.full_state_dict(model), stages[index].state_dict())
    assert_read_in_graphs(model, captured)


@pytest.mark.parametrize(
    ("block", "budget", "reductions"),
    [("plain", None, 4), ("no_sync", None, 4), ("no_sync", "1MiB", 1), ("coalesce", None, 1)],
)
@on_ranks(4)
def test_a_block_around_the_schedule_saves_reductions(world, block, budget, reductions):
    mesh, stages = pipeline_mesh(), nn.Sequential(*map(pipeline.build_stage, range(2)))
    (index, replica), model = mesh.get_coordinate(), compile_stage(mesh, memory_budget=budget)
    schedule = pipeline.build_schedule(model, mesh)
    traffic = runtime_of(model).communicator.traffic
    inputs, targets = pipeline.draw_batch(0, replica)
    # The first step also infers the shapes that pass between the stages.
    for _ in range(2):
        model.zero_grad()
        before = copy.copy(traffic)
        with capture(False), postponing(model, block):
            schedule.step(*([] if index else [inputs]), target=targets if index else None)
    units = len(runtime_of(model).layout.units)
    assert traffic.reductions - before.reductions == reductions * units
    assert (traffic.all_gathers == before.all_gathers) == bool(budget)
    inputs, targets = whole_batch(0)
    functional.mse_loss(stages(inputs), targets).backward()
    assert_same_gradients(model, stages[index])


def assert_same_gradients(model, reference):
    found, expected = ([whole(p.grad) for p in each.parameters()] for each in (model, reference))
    torch.testing.assert_close(found, expected)


def check_two_stages_a_rank(mesh, kind, stage):
    """Compare the gradients of a schedule that gives each rank of the pipeline two stages."""
    group, count = mesh.get_group("pp"), 2 * mesh["pp"].size()
    reference = nn.Sequential(*map(pipeline.build_stage, range(count)))
    models = {
        index: World(mesh.get_group("dp")).compile(pipeline.build_stage(index), stage=stage)
        for index in range(group.rank(), count, group.size())
    }
    stages = [
        pipelining.PipelineStage(model, index, count, torch.device("cpu"), group=group)
        for index, model in models.items()
    ]
    schedule = getattr(pipelining, kind)(stages, pipeline.MICRO_BATCHES, functional.mse_loss)
    inputs, targets = pipeline.draw_batch(0, mesh.get_local_rank("dp"))
    with capture(False):
        schedule.step(*[inputs] * (0 in models), target=targets if count - 1 in models else None)
    inputs, targets = whole_batch(0)
    functional.mse_loss(reference(inputs), targets).backward()
    for index, model in models.items():
        assert_same_gradients(model, reference[index])


@pytest.mark.parametrize(
    ("kind", "stage"),
    [
        ("ScheduleInterleaved1F1B", 3),
        slow("ScheduleLoopedBFS", 3),
        ("ScheduleInterleavedZeroBubble", 3),
        *(slow("ScheduleInterleavedZeroBubble", stage) for stage in (0, 1)),
    ],
)
@on_ranks(4)
def test_a_rank_may_hold_several_stages(world, kind, stage):
    check_two_stages_a_rank(pipeline_mesh(), kind, stage)


@on_ranks(4)
def test_each_stage_resumes_from_a_folder_of_its_own(world, tmp_path):
    mesh, (stages, _) = pipeline_mesh(), train_one_process()
    index = mesh.get_local_rank("pp")
    folder = tmp_path / f"stage{index}"
    for steps in (range(1), range(1, STEPS)):
        model = compile_stage(mesh)
        optimizer, schedule = sgd(model), pipeline.build_schedule(model, mesh)
        if steps.start:
            zerograph.load(folder, model, optimizer)
        for step in steps:
            with capture(False):
                pipeline.train_step(model, optimizer, schedule, mesh, step)
        zerograph.save(folder, model, optimizer)
    torch.testing.assert_close(zerograph.full_state_dict(model), stages[index].state_dict())


@pytest.mark.exhaustive
@pytest.mark.processes
@pytest.mark.parametrize("name", ["sequence_parallel", "pipeline"])
def test_the_script_learns_under_torchrun(name, tmp_path):
    output = torchrun(4, f"examples/{name}.py", tmp_path, CUDA_VISIBLE_DEVICES="")
    first, *_, last = map(float, re.findall(r"loss ([\d.]+)", output))
    assert last < 0.8 * first
