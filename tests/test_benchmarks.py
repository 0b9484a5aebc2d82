"""The benchmark's harness and its contenders. No test here is timed."""

import json
import math

import pytest
import torch
from torch.nn import functional
from transformers import LlamaConfig

from benchmarks import contenders
from benchmarks.contenders import Setting
from benchmarks.expert import ChunkedLoss
from benchmarks.report import compare
from benchmarks.workloads import Workload, blocks_of, build_model
from tests.hf.test_transformers import build
from tests.launching import ROOT, python, torchrun
from tests.ranks import on_ranks


@pytest.mark.processes
def test_the_benchmark_runs_on_a_users_model_and_ranks(tmp_path):
    build("llama").config.save_pretrained(tmp_path)
    torchrun(
        2,
        *("-m", "benchmarks", "--model", tmp_path, "--out", tmp_path, "--rounds", "2"),
        *("--workloads", "single", "--seq", "5", "--contenders", "zerograph", "fsdp2"),
        *("fsdp2-expert", "fsdp2-expert-chunked", "--batch", "128"),
        # The harness is the subject, and building kernels would take most of the time.
        TORCH_COMPILE_DISABLE="1",
    )
    summary = json.loads((tmp_path / "benchmark.json").read_text())["speed"]["single"]
    assert summary["losses_agree"] and summary["fastest_peer"].startswith("fsdp2")
    peaks = [result["peak_tensor_bytes"] for result in summary["contenders"].values()]
    assert len(peaks) == 4 and max(peaks) < 2 * min(peaks)
    assert (tmp_path / "benchmark.png").read_bytes().startswith(b"\x89PNG")


COUNTING = """
import torch
from benchmarks import allocator
cpu = torch.device("cpu")
before = allocator.live_bytes(cpu)
tensor, storage = torch.empty(250), torch.UntypedStorage(200)
storage.resize_(0)
storage.resize_(30)
del tensor
print("counted", allocator.live_bytes(cpu) - before, allocator.peak_bytes(cpu) - before)
"""


@pytest.mark.processes
def test_the_benchmark_counts_tensors_and_bare_storages():
    assert "counted 30 1200" in python("-c", COUNTING)


MEASURING = """
import dataclasses, json, sys
from benchmarks import worker
from benchmarks.workloads import Workload
device, workload = worker.join("cpu"), dataclasses.asdict(Workload(2, 4, 1))
job = {"model": sys.argv[1], "workload": workload, "bf16": False, "rounds": 2}
results = {measure: worker.run({**job, "measure": measure}, device) for measure in sys.argv[2:]}
if worker.dist.get_rank() == 0:
    open(sys.argv[1] + "/results.json", "w").write(json.dumps(results))
"""


@pytest.mark.processes
def test_the_measurements_that_use_private_names_find_them(tmp_path):
    build("llama").config.save_pretrained(tmp_path)
    (tmp_path / "measuring.py").write_text(MEASURING)
    measures = "negotiation", "latency", "zenflow", "planning"
    options = {"TORCH_COMPILE_DISABLE": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)}
    torchrun(2, tmp_path / "measuring.py", tmp_path, *measures, **options)
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["negotiation"]["negotiations"] >= 4 and len(results["latency"]) == 2
    moved = {case: figures["MiB moved"] for case, figures in results["zenflow"].items()}
    assert 0 < moved["ZenFlow"] < moved["plain offload"]
    assert "4096 ranks" in results["planning"]


@pytest.mark.exhaustive
@pytest.mark.processes
def test_preferences_stays_inside_a_limit_that_the_other_contenders_would_fill(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 256, "num_attention_heads": 2}
    LlamaConfig(vocab_size=64, num_hidden_layers=8, **sizes).save_pretrained(tmp_path)
    words = (
        f"--measure preferences --seq 256 --rounds 1 --model {tmp_path} --out {tmp_path}".split()
    )
    python("-m", "benchmarks", *words, TORCH_COMPILE_DISABLE="1")
    summary = json.loads((tmp_path / "benchmark.json").read_text())["preferences"]
    ours, free, _ = summary["contenders"].values()
    assert ours["peak_tensor_bytes"] <= ours["limit_bytes"] < 0.65 * free["peak_tensor_bytes"]
    assert summary["losses_agree"] and ours["losses"][0] == pytest.approx(math.log(2))


@pytest.mark.parametrize("contender", ["zerograph", "fsdp2-expert"])
@on_ranks(4)
def test_a_contender_recomputes_each_block_under_checkpointing(world, contender):
    workload = Workload(batch=1, sequence=4, micro_steps=1, shape="tiny", checkpointing=True)
    model, runs = build_model(None, workload), []
    blocks_of(model)[1].self_attn.register_forward_hook(lambda *_: runs.append(1))
    setting = Setting(workload, torch.device("cpu"), options={"backend": "eager"})
    with torch.compiler.set_stance("force_eager"):
        contenders.build(contender, model, setting)([torch.zeros(1, 4, dtype=torch.long)])
    assert len(runs) == 2


def test_ratios_are_medians_of_rounds_and_losses_must_agree():
    summary = compare(
        {
            "zerograph": {"seconds": [1, 2, 4], "losses": [3.0]},
            "fsdp2": {"seconds": [3, 3, 8], "losses": [3.0]},
            "deepspeed": {"seconds": [5, 5, 5], "losses": [3.3]},
        },
        tolerance=1e-4,
    )
    assert (summary["fastest_peer"], summary["speedup"]) == ("fsdp2", 2)
    assert not summary["losses_agree"]


def test_the_benchmarks_chunked_loss_equals_cross_entropy():
    torch.manual_seed(0)
    inputs = [torch.randn(size, 5, requires_grad=True) for size in (7, 11)]
    targets = torch.tensor([3, -100, 0, 10, 2, -100, 2])
    with torch.compiler.set_stance("force_eager"):
        chunked = ChunkedLoss.apply(*inputs, targets, 3)
    plain = functional.cross_entropy(functional.linear(*inputs), targets)
    torch.testing.assert_close(*((x, torch.autograd.grad(2 * x, inputs)) for x in (chunked, plain)))
