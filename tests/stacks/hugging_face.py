"""The stock trainers with a DeepSpeed config, beside DDP: `hugging_face.py FOLDER CASE ...`.

It runs under `zerograph run deepspeed`. A case is `JOB:STAGE`, or `JOB:STAGE:captured`.
The jobs `signal` and `jit` take a seed in place of the stage.
"""

import gc
import json
import os
import random
import signal
import sys
from pathlib import Path
from unittest import mock

import deepspeed
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import DTensor

import zerograph
from tests.overhead import on_one_stack_chunk
from tests.stacks import jobs
from tests.standins import trl_head
from tests.world import runtime_of

CLOSE = {"atol": 2e-4, "rtol": 2e-4}


def config_of(stage, is_captured=False):
    """Return the recipe's config. Its memory limit needs a trace of the model."""
    config = json.loads((FOLDER / "ds.json").read_text())
    config["zero_optimization"] |= {"stage": stage, "stage3_param_persistence_threshold": "auto"}
    config["zerograph"] = {**(config["zerograph"] if is_captured else {}), "backend": "eager"}
    if is_captured:
        # The budget has no room to keep a unit, so micro-batches are faster together.
        config["zerograph"]["memory_budget"] = "36KiB"
    return config


def forget_deepspeed():
    """Accelerate and transformers keep one job's settings for the rest of the process."""
    os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)
    transformers.integrations.unset_hf_deepspeed_config()
    gc.collect()


def outcome(trainer, resume=None):
    trainer.train(resume)
    trainer.save_model(folder := Path(trainer.args.output_dir, "export"))
    dist.barrier()
    forget_deepspeed()
    return jobs.figures(trainer), safetensors.torch.load_file(next(folder.glob("*.safetensors")))


def check(job, stage, is_captured):
    expected = outcome(jobs.make(job, FOLDER, f"{job}-ddp", use_cpu=True))
    assert len(expected[0]["loss"]) == 4 and min(expected[0]["grad_norm"]) > 0

    def make(is_captured):
        return jobs.make(job, FOLDER, f"{job}-{stage}", deepspeed=config_of(stage, is_captured))

    trainer = make(is_captured)
    base = next(p for name, p in trainer.model.named_parameters() if "embed" in name)
    assert isinstance(base, DTensor) == (stage == 3 and "qlora" not in job)
    torch.testing.assert_close(outcome(trainer), expected, **CLOSE)
    assert isinstance(trainer.deepspeed, deepspeed.DeepSpeedEngine)
    assert trainer.deepspeed.zero_optimization_stage() == stage
    explanation = zerograph.explain(trainer.deepspeed)
    assert explanation.traffic["reductions"]
    assert not is_captured or (explanation.graphs and explanation.memory_plan.peak)
    assert ("flops_per_second" in trainer.state.log_history[0]) == is_captured
    if is_captured and job.startswith(("trainer", "sft")):
        # Eight micro-batches go in five groups, since the first one switches the model to training.
        assert explanation.job.group_size == 2
        assert explanation.traffic["reductions"] <= 5 * len(explanation.layout.units)
    # TRL saves no reference model, so a job that changes it resumes differently anywhere.
    if not job.endswith("sync"):
        with torch.compiler.set_stance("force_eager"):
            resumed = outcome(make(False), str(FOLDER / f"{job}-{stage}" / "checkpoint-2"))
        torch.testing.assert_close(resumed, expected, **CLOSE)
    if (job, stage) == ("trainer", 3):
        with torch.compiler.set_stance("force_eager"):
            check_the_mixin_takes_over(expected)


def check_the_mixin_takes_over(expected):
    """It goes on from the checkpoint that an engine has written for the stock Trainer."""
    options = {"zerograph_config": zerograph.Config(stage=1, backend="eager")}
    trainer = jobs.make(
        "trainer", FOLDER, "mixin", [zerograph.hf.TrainerMixin], options, use_cpu=True
    )
    resumed = outcome(trainer, str(FOLDER / "trainer-3" / "checkpoint-2"))
    torch.testing.assert_close(resumed, expected, **CLOSE)


def check_two_ranks_that_share_their_batches(job):
    """They equal DDP's two ranks with half of each batch. `sequence_groups.py` also splits them."""
    settings = {"use_cpu": True, "include_num_input_tokens_seen": "non_padding"}
    stock = jobs.make(job, FOLDER, "halves", per_device_train_batch_size=1, **settings)
    config = config_of(3) | {"sequence_parallel_size": 2, "train_batch_size": 4}
    mixins, options = [zerograph.hf.TrainerMixin], {"zerograph_config": config}
    ours = jobs.make(job, FOLDER, "shared", mixins, options, **settings)
    torch.testing.assert_close(outcome(ours), outcome(stock), **CLOSE)
    for name in ("num_input_tokens_seen", "epoch"):
        assert getattr(ours.state, name) == getattr(stock.state, name)
    rows = [{"input_ids": row} for row in jobs.ROWS[:5]]
    labels = ours.predict(rows).label_ids
    assert [row[:3] for row in labels.tolist()] == [
        row[:3] for row in stock.predict(rows)[1].tolist()
    ]
    with pytest.raises(zerograph.UnsupportedError, match="generates its batches"):
        jobs.make("grpo", FOLDER, "shared", mixins, options, use_cpu=True)


def check_a_new_head_and_evaluating_first():
    """The head is initialised in shards, and training initializes the model a second time."""
    settings = {**jobs.ARGUMENTS, "save_strategy": "no", "max_steps": 2}
    rows = [{"input_ids": row[:3], "labels": row[0] % 3} for row in jobs.ROWS[:8]]
    outcomes = []
    for options in ({"use_cpu": True}, {"deepspeed": config_of(3)}):
        args = transformers.TrainingArguments(FOLDER / "head", **settings, **options)
        torch.manual_seed(0)
        model = transformers.BertForSequenceClassification.from_pretrained(
            FOLDER / "bert", num_labels=3
        )
        before = transformers.Trainer(model, args, eval_dataset=rows).evaluate()["eval_loss"]
        # Or else Accelerate would leave DDP out.
        vars(model).pop("_is_accelerate_prepared", None)
        args = transformers.TrainingArguments(FOLDER / "head", **settings, **options)
        trainer = transformers.Trainer(model, args, train_dataset=rows, eval_dataset=rows)
        outcomes.append([before, trainer.train().training_loss, trainer.evaluate()["eval_loss"]])
        forget_deepspeed()
    torch.testing.assert_close(*outcomes, **CLOSE)


class Regressor(torch.nn.Linear):
    def forward(self, features, labels):
        return {"loss": (super().forward(features) + 2000.0 - labels).square().mean()}


def check_a_target_that_bf16_cannot_hold():
    """The output is 2000, which is also what bf16 makes of the target."""
    model = Regressor(2, 1, bias=False)
    rows = [{"features": [0.0, 0.0], "labels": [2001.0]}] * 8
    settings = {**jobs.ARGUMENTS, "save_strategy": "no", "max_steps": 1}
    config = config_of(3) | {"bf16": {"enabled": True}}
    config["zero_optimization"]["stage3_param_persistence_threshold"] = 0
    args = transformers.TrainingArguments(FOLDER / "target", **settings, deepspeed=config)
    # The Trainer wants a GPU for its own bf16, and would call the config's a mismatch.
    args.hf_deepspeed_config.mismatches.clear()
    loss = transformers.Trainer(model, args, train_dataset=rows).train().training_loss
    assert loss == 1, loss
    forget_deepspeed()


class Signaller(transformers.TrainerCallback):
    """Sends SIGTERM to one rank, at a drawn event of one of the first three steps."""

    def __init__(self, seed):
        draw = random.Random(seed)
        events = "step_begin", "substep_end", "pre_optimizer_step", "optimizer_step"
        self.step, self.rank = draw.randrange(3), draw.randrange(2)
        setattr(self, f"on_{draw.choice(events)}", self.send)

    def send(self, args, state, *_, **__):
        if (state.global_step, args.process_index) == (self.step, self.rank):
            os.kill(os.getpid(), signal.SIGTERM)


def check_a_signal_saves_once(kind, seed):
    """The resumed run has the bits of one that was never stopped, with dropout too."""

    def make(output, *callbacks):
        mixins, options = [zerograph.hf.TrainerMixin], {"zerograph_config": config_of(3)}
        settings = {"use_cpu": True}
        if kind == "jit":
            mixins, options = [], {}
            settings = {"deepspeed": config_of(3), "enable_jit_checkpoint": True}
        options["callbacks"] = list(callbacks)
        output = f"{kind}-{seed}-{output}"
        trainer = jobs.make("trainer", FOLDER, output, mixins, options, save_steps=9, **settings)
        trainer.model.model.layers[0].self_attn.attention_dropout = 0.3
        return trainer

    def gather(tensor):
        """The fast ranks wait here for a slow data loader, so its time must count as waiting."""
        assert runtime_of(whole.model).group_state.coordinator.channel.arrivals.waiting._depth
        return type(whole.accelerator).gather(whole.accelerator, tensor)

    (whole := make("whole")).accelerator.gather = mock.Mock(side_effect=gather)
    expected = outcome(whole)
    assert whole.accelerator.gather.call_count == zerograph.metrics(whole.model)["steps"] == 4
    (trainer := make("stopped", sender := Signaller(seed))).train()
    dist.barrier()
    forget_deepspeed()
    (saved,) = Path(trainer.args.output_dir).iterdir()
    assert saved.name == f"checkpoint-{sender.step + 1}" and not list(saved.glob("*incomplete*"))
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert trainer.state.log_history[0].keys() >= {"tokens_per_second", "peak_bytes"}
    torch.testing.assert_close(outcome(make("stopped"), True), expected, atol=0, rtol=0)


if __name__ == "__main__":
    local_rank, FOLDER, *CASES = sys.argv[1:]
    FOLDER = Path(FOLDER)
    trl_head.use()
    jobs.freeze_imports()
    assert local_rank == f"--local_rank={os.environ['LOCAL_RANK']}"
    deepspeed.init_distributed()
    jobs.write_models(FOLDER)
    for case in CASES:
        job, stage, *captured = case.split(":")
        with torch.compiler.set_stance("default" if captured else "force_eager"):
            if job == "head":
                check_a_new_head_and_evaluating_first()
            elif job == "groups":
                check_two_ranks_that_share_their_batches("trainer")
            elif job in ("jit", "signal"):
                check_a_signal_saves_once(job, seed=int(stage))
            elif job == "target":
                check_a_target_that_bf16_cannot_hold()
            else:
                on_one_stack_chunk(check, job, int(stage), bool(captured))
        print(f"passed {case}", flush=True)
