"""TRL's trainers have DDP's losses while they spend a `memory_limit`, or compute fewer tokens."""

import pytest

from tests.launching import ROOT, free_port, python
from tests.ranks import slow
from tests.stacks import recipes

pytestmark = pytest.mark.processes


def run(folder, ranks, *jobs):
    pytest.importorskip("trl")
    (folder / "ds.json").write_text(recipes.block("The Trainer and TRL", "json"))
    script = ROOT / "tests" / "stacks" / "trl_under_a_limit.py", folder, *jobs
    launcher = "torchrun", "--nproc-per-node", ranks, "--master-addr=127.0.0.1", "--master-port"
    command = "-m", "zerograph", "run", *launcher, free_port(), *script
    assert python(*command, cwd=folder, HF_HUB_OFFLINE="1").count("passed") == ranks


@pytest.mark.parametrize("ranks", [1, slow(2)])
def test_sft_dpo_grpo_and_distillation(tmp_path, ranks):
    run(tmp_path, ranks, "sft", "dpo", "grpo", "distillation", "dpo-tokens")


@pytest.mark.parametrize("ranks", [slow(1), slow(2)])
def test_sft_dpo_kto_and_grpo_compute_only_distinct_tokens(tmp_path, ranks):
    run(tmp_path, ranks, "sft-tokens", "dpo-tokens", "kto-tokens", "grpo-tokens")
