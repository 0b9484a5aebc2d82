"""Training stacks that import `deepspeed` run unchanged, as docs/migration.md starts them."""

import itertools

import pytest

from tests.launching import ROOT, free_port, python
from tests.ranks import slow
from tests.stacks import recipes

pytestmark = pytest.mark.processes

SCRIPTS = ROOT / "tests" / "stacks"
USUAL = ["trainer:3:captured", "head:3", "sft-lora:2", "dpo-sync:3", "grpo-lora:3"]
USUAL += ["dpo-precompute:3", "target:3", "groups:3", "signal:0", "jit:1"]
JOBS = "trainer", "sft", "sft-lora", "dpo", "dpo-lora", "dpo-sync", "grpo", "grpo-lora", "grpo-sync"
ALL = [f"{job}:{stage}" for job, stage in itertools.product(JOBS, (2, 3))]
OTHERS = ["sft-qlora:3", "trainer-adafactor:3", "trainer-adamw_bnb_8bit:2"]
OTHERS += [f"{job}:{seed}" for job in ("signal", "jit") for seed in range(2, 6)]
CAPTURED = ["sft-lora:3:captured", "dpo-sync:3:captured", "grpo:3:captured"]


@pytest.mark.parametrize(
    "cases", [USUAL, slow(ALL), slow(CAPTURED), slow(OTHERS)], ids=["usual", "all", "trl", "others"]
)
def test_the_trainer_and_trl_train_resume_and_export_as_under_ddp(tmp_path, cases):
    (tmp_path / "ds.json").write_text(recipes.block("The Trainer and TRL", "json"))
    script = SCRIPTS / "hugging_face.py", tmp_path, *cases
    output = recipes.run("The Trainer and TRL", *script, cwd=tmp_path, CUDA_VISIBLE_DEVICES="")
    assert output.count("passed") == 2 * len(cases)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("groups", "cases"),
    [
        (1, "stock accelerate-resume accelerate-key-sft-lora-stage2 accelerate-experts-limit"),
        (1, "mixin-sft-limit"),
        (2, "mixin-resume-eager mixin-stream-resume-eager mixin-dpo-eager accelerate-eager"),
    ],
)
def test_ranks_that_split_sequences_equal_one_process(tmp_path, groups, cases):
    script = SCRIPTS / "sequence_groups.py", tmp_path, groups, *cases.split()
    options = {"cwd": tmp_path, "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
    python(*script, "--plain", **options)
    launcher = "torchrun", f"--nproc-per-node={2 * groups}", "--master-addr=127.0.0.1"
    output = python(
        "-m", "zerograph", "run", *launcher, f"--master-port={free_port()}", *script, **options
    )
    assert output.count("passed") == 2 * groups * len(cases.split())


def test_accelerates_loop_equals_one_process(tmp_path):
    (tmp_path / "zero3.yaml").write_text(recipes.block("Accelerate", "yaml"))
    script = SCRIPTS / "accelerate_loop.py", tmp_path
    output = recipes.run("Accelerate", *script, cwd=tmp_path, CUDA_VISIBLE_DEVICES="")
    assert output.count("passed") == 2
