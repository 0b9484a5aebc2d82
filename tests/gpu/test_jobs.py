"""Whole jobs under torchrun, on two `cuda` ranks."""

import re

import pytest
import torch

from tests.hf.test_transformers import build
from tests.launching import ROOT, torchrun
from tests.ranks import slow
from tests.stacks import recipes

ON_CUDA = "-m", "tests.gpu.spawned"

LEAVING = """
import sys, time, torch, zerograph
model = zerograph.compile(torch.nn.Linear(4, 3), zerograph.Config(backend="eager"))
assert torch.distributed.get_backend() == "nccl"
with torch.compiler.set_stance("force_eager"):
    model(torch.ones(2, 4, device="cuda")).sum().backward()
if torch.distributed.get_rank() == 1:
    sys.exit("no data") if sys.argv[1] == "exits" else {}["label"]
# Busy elsewhere, as a rank is that waits in an NCCL collective.
time.sleep(3600)
"""

TRAINER = """
import sys, torch, transformers, zerograph
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
arguments = transformers.TrainingArguments(
    sys.argv[1], max_steps=8, logging_steps=1, learning_rate=0.02, report_to="none"
)
rows = [dict.fromkeys(["input_ids", "labels"], list(range(9)))] * 16
config = zerograph.Config(backend="eager", precision="bf16", persistence_threshold=20)
trainer = zerograph.hf.Trainer(model, arguments, train_dataset=rows, zerograph_config=config)
trainer.train()
first, *_, last = (log for log in trainer.state.log_history if "loss" in log)
assert model.device.type == "cuda" and float(last["loss"]) < 0.8 * float(first["loss"])
assert float(last["grad_norm"]) > 0
"""


# On the host-memory device it takes minutes.
@(pytest.mark.processes if torch.cuda.is_available() else pytest.mark.exhaustive)
def test_the_demo_fine_tunes_in_bf16(tmp_path):
    """With the demo's defaults: stage 3 and Inductor. Without the hub it trains a fresh model."""
    (tmp_path / "text").write_text("Each rank holds a shard of every weight. " * 4)
    script = "examples/finetune.py", "--precision", "bf16", "--seq", 16, "--batch", 1
    files = "--text", tmp_path / "text", "--save", tmp_path
    output = torchrun(2, *ON_CUDA, *script, "--steps", 10, *files)
    assert "Stage 3 on 2 ranks, bf16, inductor" in output and "over NCCL" in output
    assert "Outside a graph: nothing" in output
    first, *_, last = map(float, re.findall(r"loss +([\d.]+)", output))
    assert last < 0.7 * first and (tmp_path / "model.safetensors").exists()


@pytest.mark.parametrize(("how", "words"), [("raises", "KeyError"), ("exits", "no data")])
def test_one_rank_that_leaves_ends_the_job(tmp_path, how, words):
    """A rank that waited for the other at its exit would run into the launcher's timeout."""
    (tmp_path / "leaving.py").write_text(LEAVING)
    with pytest.raises(AssertionError, match=words):
        torchrun(2, *ON_CUDA, tmp_path / "leaving.py", how)


def test_the_trainer_without_the_hub(tmp_path):
    build("llama").save_pretrained(tmp_path)
    (tmp_path / "train.py").write_text(TRAINER)
    offline = {"HF_HUB_OFFLINE": "1", "TORCH_COMPILE_DISABLE": "1"}
    torchrun(2, *ON_CUDA, tmp_path / "train.py", tmp_path, **offline)


def test_lightnings_deepspeed_strategy_equals_one_process(tmp_path):
    pytest.importorskip("lightning")
    script = *ON_CUDA, ROOT / "tests" / "stacks" / "lightning_fit.py", tmp_path
    assert recipes.run("Lightning", *script, cwd=tmp_path).count("passed") == 2


@pytest.mark.parametrize(
    "backend", ["inductor"] if torch.cuda.is_available() else ["eager", slow("inductor")]
)
def test_trls_sft_with_flash_attention_has_ddps_losses(tmp_path, backend):
    pytest.importorskip("trl")
    (tmp_path / "ds.json").write_text(recipes.block("The Trainer and TRL", "json"))
    # That recipe's launcher wants a card for each rank, and Lightning's is torchrun.
    recipe = "Lightning" if torch.cuda.device_count() == 1 else "The Trainer and TRL"
    script = ROOT / "tests" / "stacks" / "sft_on_cuda.py", tmp_path, backend
    assert recipes.run(recipe, *script, cwd=tmp_path).count("passed") == 2
