"""TRL's trainers stay inside a `memory_limit`, spend it, and have DDP's losses."""

import pytest

from tests.launching import ROOT, free_port, python
from tests.ranks import slow
from tests.stacks import recipes


@pytest.mark.processes
@pytest.mark.parametrize("ranks", [1, slow(2)])
def test_sft_dpo_grpo_and_distillation(tmp_path, ranks):
    pytest.importorskip("trl")
    (tmp_path / "ds.json").write_text(recipes.block("The Trainer and TRL", "json"))
    jobs = "sft", "dpo", "grpo", "distillation"
    script = ROOT / "tests" / "stacks" / "trl_under_a_limit.py", tmp_path, *jobs
    launcher = "torchrun", "--nproc-per-node", ranks, "--master-addr=127.0.0.1", "--master-port"
    command = "-m", "zerograph", "run", *launcher, free_port(), *script
    assert python(*command, cwd=tmp_path, HF_HUB_OFFLINE="1").count("passed") == ranks
