"""Runs scripts as users do."""

import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def job_environment(**variables):
    """A job's variables. The checkout is importable, unless they have another PYTHONPATH."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", **variables}
    environment["PYTHONPATH"] += os.pathsep + str(ROOT / "tests" / "site")
    return environment


def python(*arguments, cwd=ROOT, **variables):
    """Run Python, and return its output."""
    command = [sys.executable, *map(str, arguments)]
    options = {"capture_output": True, "text": True, "timeout": 600}
    done = subprocess.run(command, cwd=cwd, env=job_environment(**variables), **options)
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
