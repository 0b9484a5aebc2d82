"""`zerograph run`, and the `deepspeed` command under it."""

import subprocess
import sys

import pytest
import torch

from tests.launching import ROOT, free_port, job_environment, python
from zerograph import ConfigError, cli
from zerograph.commands import run
from zerograph.deepspeed.launcher.runner import parse_args, translate

ALIASES = """
import importlib.metadata, subprocess, sys
import deepspeed, deepspeed.runtime.zero.partition_parameters as inner
import zerograph.deepspeed
from deepspeed.launcher.runner import DEEPSPEED_ENVIRONMENT_NAME
assert deepspeed is zerograph.deepspeed and inner.Init is deepspeed.zero.Init
assert importlib.metadata.version("deepspeed") == deepspeed.__version__
for line in ("import deepspeed.pipe", "deepspeed.init_inference", "import deepspeed.ops.lion"):
    try:
        exec(line)
    except (ImportError, AttributeError) as error:
        print(error)
"""

SAVES_SLOWLY = """
import os, signal, sys, time, torch, zerograph
model = zerograph.compile(torch.nn.Linear(4, 3), zerograph.Config(backend="eager"))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step, batch in enumerate(torch.utils.data.DataLoader(torch.ones(10**5, 4), num_workers=1)):
    model(batch).sum().backward()
    optimizer.step()
    if zerograph.should_stop(model):
        break
    if step == 2 and os.environ["RANK"] == "0":
        os.kill(os.getppid(), getattr(signal, sys.argv[2]))
time.sleep(int(sys.argv[3]))
zerograph.save("run", model, optimizer, extra=step)
"""


def translated(line):
    words, environment = translate(parse_args(line.split()))
    return " ".join(words).replace(sys.executable, "python"), environment


@pytest.fixture
def hostfile(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    path = tmp_path / "hostfile"
    path.write_bytes(b"\xef\xbb\xbf# Ours\r\nfirst slots=4\r\n\r\nsecond  slots=4 # new\r\n")
    return path


@pytest.mark.processes
def test_deepspeed_is_ours_in_the_children_of_the_command_and_says_what_it_lacks():
    output = python("-m", "zerograph", "run", "sh", "-c", '"$0" -c "$1"', sys.executable, ALIASES)
    for name in ("pipe", "init_inference", "ops.lion"):
        assert f"zerograph does not offer DeepSpeed's 'deepspeed.{name}'" in output


@pytest.mark.exhaustive
@pytest.mark.processes
@pytest.mark.skipif(torch.__version__ < "2.12", reason="torchrun waits for 30 s at most")
@pytest.mark.parametrize(("name", "seconds"), [("SIGTERM", 33), ("SIGUSR1", 0)])
def test_the_launcher_passes_a_signal_on_and_waits_for_the_save(tmp_path, name, seconds):
    (tmp_path / "train.py").write_text(SAVES_SLOWLY)
    launcher = "deepspeed", "--num_gpus=2", f"--master_port={free_port()}"
    command = [sys.executable, "-m", "zerograph", "run", *launcher, "train.py", name, str(seconds)]
    environment = job_environment(CUDA_VISIBLE_DEVICES="", TORCH_COMPILE_DISABLE="1")
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode and (tmp_path / "run/save-000001/manifest.json").exists(), done.stderr


def test_torchrun_waits_as_long_as_the_user_says(monkeypatch):
    assert int(run.environment()["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"]) > 30
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "5")
    assert run.environment()["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] == "5"


@pytest.mark.processes
def test_the_commands_status_is_passed_on():
    command = [sys.executable, "-m", "zerograph", "run", "--", "sh", "-c", "exit 7"]
    assert subprocess.run(command, cwd=ROOT).returncode == 7


@pytest.mark.parametrize(
    ("words", "match"), [([], "needs a command"), (["train.py"], "Put python, torchrun or")]
)
def test_a_command_that_cannot_run_is_named(words, match):
    with pytest.raises(SystemExit, match=match):
        cli.main(["run", *words])


def test_the_usual_flags_become_torchruns(hostfile):
    assert translated("--num_gpus=2 --master_port 1234 train.py --deepspeed ds.json --num_gpus 9")[
        0
    ] == (
        "--nnodes=1 --nproc-per-node=2 --master-addr=127.0.0.1 --master-port=1234 --node-rank=0 "
        "--no-python python -u train.py --local_rank=${local_rank} --deepspeed ds.json --num_gpus 9"
    )
    words, _ = translated("--no_local_rank --module package.train")
    assert "--nproc-per-node=4" in words and words.endswith("python -u -m package.train")


@pytest.mark.parametrize(
    ("flags", "devices"), [("--include localhost:3,1", "1,3"), ("-e localhost:0,2", "1,3")]
)
def test_include_and_exclude_choose_the_devices(hostfile, flags, devices):
    words, environment = translated(f"{flags} train.py")
    assert "--nproc-per-node=2" in words and environment["CUDA_VISIBLE_DEVICES"] == devices


def test_several_nodes_start_without_ssh_or_get_the_line_to_use(hostfile):
    words, _ = translated(f"-H {hostfile} --no_ssh --node_rank 1 train.py")
    assert "--nnodes=2 --nproc-per-node=4 --master-addr=first" in words and "-rank=1" in words
    assert "--nnodes=1" in translated(f"-H {hostfile} --num_nodes 1 train.py")[0]
    with pytest.raises(ConfigError, match=r"zerograph run torchrun --nnodes=2 .* train.py --lr 1"):
        translated(f"-H {hostfile} train.py --lr 1")


@pytest.mark.parametrize(
    ("flags", "match"),
    [
        ("--num_gpus 8", "this node shows 4"),
        ("--num_gpus 1 --include localhost:0", "Give only one"),
        ("--include other:0", "no host 'other'"),
        ("--include localhost:a", "no HOST or HOST:SLOT"),
        ("--num_nodes 2", "--hostfile"),
    ],
)
def test_flags_that_cannot_be_followed_are_named(hostfile, flags, match):
    with pytest.raises(ConfigError, match=match):
        translated(f"{flags} train.py")
