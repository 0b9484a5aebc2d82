"""The wheel, the example and the benchmark harness, run as users run them."""

import ast
import json
import os
import re
import shutil
import zipfile

import pytest
import torch
from torch.nn import functional

from benchmarks import contenders
from benchmarks.contenders import Setting
from benchmarks.expert import ChunkedLoss
from benchmarks.report import compare
from benchmarks.workloads import Workload, blocks_of, build_model
from tests.hf.test_transformers import build
from tests.launching import ROOT, python, torchrun
from tests.ranks import on_ranks
from tests.stacks import recipes

SCRIPT = """
import torch, zerograph
assert "installed" in zerograph.passes.__file__
model = zerograph.compile(torch.nn.Linear(4, 3), zerograph.Config(backend="eager"))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(30):
    loss = (model(torch.ones(2, 4)) - 1).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print(f"{torch.distributed.get_world_size()} {loss.item() < 1e-6}")
"""


@pytest.mark.processes
def test_the_wheel_trains_outside_the_checkout_with_and_without_torchrun(tmp_path):
    source, installed = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "build"))
    python("-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, source)
    with zipfile.ZipFile(next(tmp_path.glob("zerograph_torch-*.whl"))) as wheel:
        assert {name.split("/")[0] for name in wheel.namelist() if "-info" not in name} == {
            "zerograph"
        }
        for member in wheel.infolist():
            os.chmod(wheel.extract(member, installed), member.external_attr >> 16)
    entry_points = next(installed.glob("*-info/entry_points.txt")).read_text()
    assert "zerograph = zerograph.cli:main" in entry_points
    (tmp_path / "train.py").write_text(SCRIPT)
    options = {"cwd": tmp_path, "PYTHONPATH": str(installed), "CUDA_VISIBLE_DEVICES": ""}
    assert python("train.py", **options) == "1 True\n"

    config = json.loads((ROOT / "examples" / "ds.json").read_text())
    (tmp_path / "ds.json").write_text(json.dumps({**config, "zerograph": {"backend": "eager"}}))
    script = ROOT / "examples" / "deepspeed_loop.py"
    output = recipes.run("A DeepSpeed script", script, **options)
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]
    assert len(losses) == 8 and losses[-1] < 0.1 * losses[0]


@pytest.mark.processes
def test_the_demo_trains_a_fresh_model_without_the_hub_and_resumes_on_one_rank(tmp_path):
    script = (
        "examples/finetune.py",
        "--seq",
        32,
        "--backend",
        "eager",
        "--checkpoint",
        tmp_path / "run",
    )
    options = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    # Tracing this model has tests of its own.
    options["TORCH_COMPILE_DISABLE"] = "1"
    output = torchrun(2, *script, "--steps", 10, **options)
    output += python(*script, "--steps", 12, "--save", tmp_path / "model", **options)
    assert "Resuming after step 10" in output
    assert "small fresh model" in output and "Stage 3 on 2 ranks" in output
    losses = [float(loss) for loss in re.findall(r"loss +([\d.]+)", output)]
    assert losses[-1] < 0.8 * losses[0]
    assert (tmp_path / "model" / "model.safetensors").exists()


@pytest.mark.exhaustive
@pytest.mark.processes
def test_the_example_that_generates_and_trains_learns():
    arguments = "examples/generate_and_train.py", "--steps", "10", "--backend", "eager"
    output = torchrun(2, *arguments, CUDA_VISIBLE_DEVICES="", TORCH_COMPILE_DISABLE="1")
    first, *_, last = map(float, re.findall(r"even ([\d.]+)", output))
    assert first < 0.6 and last > 0.8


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


def test_only_capture_reaches_past_zero_state_into_the_runtime():
    source, users = ROOT / "zerograph", set()
    for path in source.rglob("*.py"):
        nodes = ast.walk(ast.parse(path.read_text()))
        if any(isinstance(node, ast.Attribute) and node.attr == "runtime" for node in nodes):
            users.add(path.relative_to(source).parts[0])
    assert users == {"capture", "runtime", "state.py"}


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
