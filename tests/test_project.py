"""The wheel and the examples, run as users run them."""

import ast
import json
import os
import re
import shutil
import zipfile

import pytest

from tests.launching import ROOT, python, torchrun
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


def test_only_capture_and_memory_reach_past_zero_state_into_the_runtime():
    source, users = ROOT / "zerograph", set()
    for path in source.rglob("*.py"):
        nodes = ast.walk(ast.parse(path.read_text()))
        if any(isinstance(node, ast.Attribute) and node.attr == "runtime" for node in nodes):
            users.add(path.relative_to(source).parts[0])
    assert users == {"capture", "memory", "runtime", "state.py", "sharded_param.py"}
