"""Runs scripts as users do."""

import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def python(*arguments, cwd=ROOT, **environment):
    """Run Python, with the checkout importable unless told otherwise, and return its output."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", **environment}
    environment["PYTHONPATH"] += os.pathsep + str(ROOT / "tests" / "site")
    command = [sys.executable, *map(str, arguments)]
    options = {"capture_output": True, "text": True, "timeout": 600}
    done = subprocess.run(command, cwd=cwd, env=environment, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done.stdout


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(ranks, *arguments, **options):
    launcher = "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"
    return python(
        *launcher, "--master-addr=127.0.0.1", f"--master-port={free_port()}", *arguments, **options
    )
