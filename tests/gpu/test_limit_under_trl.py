"""TRL's trainers stay inside a `memory_limit`, spend it, and have DDP's losses."""

import pytest
import torch

from tests.launching import ROOT
from tests.stacks import recipes


@pytest.mark.processes
def test_sft_dpo_grpo_and_distillation(tmp_path):
    pytest.importorskip("trl")
    (tmp_path / "ds.json").write_text(recipes.block("The Trainer and TRL", "json"))
    # That recipe's launcher wants a card for each rank, and Lightning's is torchrun.
    recipe = "Lightning" if torch.cuda.device_count() == 1 else "The Trainer and TRL"
    jobs = "sft", "dpo", "grpo", "distillation"
    script = ROOT / "tests" / "stacks" / "trl_under_a_limit.py", tmp_path, *jobs
    assert recipes.run(recipe, *script, cwd=tmp_path).count("passed") == 2
