"""DeepSpeed's logging keys, with the real writers."""

import csv
import logging
import os
import re
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import zerograph
from tests.deepspeed.test_engine import loss_of, start
from tests.models import Stack
from tests.ranks import on_ranks
from tests.world import capture
from zerograph.config import reader
from zerograph.deepspeed import utils

BATCHES = {"train_micro_batch_size_per_gpu": 3, "gradient_accumulation_steps": 2}
TIMERS = "forward", "backward", "backward_inner", "backward_allreduce", "step"


def train(world, config, steps=3):
    """Return the engine, each step's loss, and what was printed."""
    engine, losses = start(world, Stack(depth=2), BATCHES | config)[0], []
    with mock.patch.object(utils.logger, "log") as log:
        for step in range(2 * steps):
            loss = loss_of(engine, step, world.rank)
            engine.backward(loss)
            engine.step()
            losses.append(loss.item())
    means = torch.tensor(losses).view(steps, 2).mean(1).tolist()
    return engine, means, [call.args[-1] for call in log.call_args_list]


@on_ranks(2)
def test_the_first_rank_writes_deepspeeds_files_and_tags(world, tmp_path):
    files = {"enabled": True, "output_path": str(tmp_path), "job_name": "job"}
    config = {"csv_monitor": files, "tensorboard": {**files, "job_name": "board"}}
    config |= {"wall_clock_breakdown": True, "steps_per_print": 3}
    config["fp16"] = {"enabled": True, "loss_scale": 4}
    with capture(False):
        engine, losses, printed = train(world, config)
    engine.monitor.write_events([("Eval/own score", 0.5, 7)])
    dist.barrier(world.group)
    if world.rank:
        assert engine.monitor.enabled and not printed
        return
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    board, tables = EventAccumulator(str(tmp_path / "board")).Reload(), {}
    names = "train_loss", "lr", "loss_scale", *(f"elapsed_time_ms_{name}" for name in TIMERS)
    for name in names:
        with (tmp_path / "job" / f"Train_Samples_{name}.csv").open() as file:
            header, *rows = csv.reader(file)
        assert header == ["step", name]
        tables[name] = table = {int(step): float(value) for step, value in rows}
        scalars = {each.step: each.value for each in board.Scalars(f"Train/Samples/{name}")}
        assert scalars == pytest.approx(table) and min(table.values()) > 0
    assert tables["train_loss"] == pytest.approx(dict(zip((0, 12, 24), losses, strict=True)))
    assert tables["lr"] == {12: 0.02, 24: 0.02, 36: 0.02} and tables["loss_scale"][36] == 4
    assert (tmp_path / "job" / "Eval_own_score.csv").read_text() == "step,own score\n7,0.5\n"

    times = engine.get_wall_clock_timers()
    assert times["bwd"] >= times["bwd_inner"] + times["bwd_allreduce"] * 0.9
    assert times["fwd"] > times["fwd_microstep"] > 0
    assert sum(line.startswith("time (ms) | fwd_microstep: ") for line in printed) == 6
    assert sum(line.startswith("time (ms) | fwd: ") for line in printed) == 3
    progress, speed = (line for line in printed if "step=" in line)
    assert progress == "step=3, skipped=0, lr=[0.02], mom=[(0.9, 0.999)]"
    assert speed.startswith("epoch=0/micro_step=6/global_step=3, RunningAvgSamplesPerSec=")


@on_ranks(1)
def test_wandb_gets_the_project_and_the_scalars(world, tmp_path):
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_CONSOLE": "off"}
    folders = {f"WANDB_{name}DIR": str(tmp_path) for name in ("", "CACHE_", "CONFIG_", "DATA_")}
    with mock.patch.dict(os.environ, offline | folders), capture(False):
        import wandb

        config = {"enabled": True, "project": "tuning", "group": "small", "team": None}
        try:
            train(world, {"wandb": config})
            assert (wandb.run.project, wandb.run.group, wandb.run.step) == ("tuning", "small", 18)
        finally:
            wandb.teardown()
    written = next(tmp_path.glob("wandb/offline-run-*/*.wandb")).read_bytes()
    assert written.count(b"Train/Samples/train_loss") >= 3 and b"Train/Samples/lr" in written


@on_ranks(1)
def test_the_flops_profiler_reports_one_step_by_module(world, tmp_path):
    path = tmp_path / "reports" / "flops.txt"
    profiler = {"enabled": True, "profile_step": 2, "top_modules": 2, "output_file": str(path)}
    train(world, {"flops_profiler": profiler})
    report = re.sub(" +", " ", path.read_text())
    assert "Profile Summary at step 2:" in report and "params per GPU: 194" in report
    # Four layers take 3 x 6 x 7 each.
    assert "fwd MACs per GPU: 504 MACs" in report and "fwd flops per GPU: 1.008 K" in report
    assert " blocks.1.up: 49 = 25.26% Params, 126 = 25.00% MACs\n" in report


@on_ranks(1)
def test_a_writer_that_is_missing_is_named_and_the_job_goes_on(world):
    with (
        mock.patch.dict(sys.modules, wandb=None),
        pytest.warns(UserWarning, match="pip install wandb"),
        capture(False),
    ):
        assert train(world, {"wandb": {"enabled": True}}, steps=1)[0].global_steps == 1


def test_a_logging_key_without_effect_says_so_once(caplog):
    reader._log_once.cache_clear()
    config = {"comms_logger": {"enabled": True}, "comet": {"enabled": False}, "dump_state": False}
    reading = reader.read(config | {"steps_per_print": 10})
    with caplog.at_level(logging.WARNING, "zerograph"):
        for has_engine in (True, True, False):
            reader.name_idle_logs(reading, has_engine=has_engine)
    first, second = caplog.messages
    assert "'comms_logger' has no effect" in first and "'steps_per_print' has no effect" in second


def test_a_misspelt_key_of_a_writer_is_refused_only_if_that_is_on():
    reader.read({"tensorboard": {"enabled": False, "output_pth": "logs"}})
    with pytest.raises(zerograph.ConfigError, match="Did you mean 'output_path'"):
        reader.read({"tensorboard": {"enabled": True, "output_pth": "logs"}})
