"""Starts a measurement's ranks on this machine, in a network namespace of their own."""

import functools
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

# The tests' `cuda:0` in host memory. It counts bytes as a GPU does, and says nothing about speed.
HOST_MEMORY = "host-memory"
# Without these, freed memory goes back to the system, and page faults cost the peers a fifth.
_KEEPING_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "17179869184"}


def _isolation(link: str | None) -> list[str]:
    setup = "ip link set lo up"
    if link:
        setup += f" && tc qdisc add dev lo root tbf rate {link} burst 1mb latency 100ms"
    unshare = ["unshare", "--net"] + ([] if os.geteuid() == 0 else ["--map-root-user"])
    return [*unshare, "sh", "-c", f'PATH="$PATH:/usr/sbin:/sbin"; {setup} && exec "$@"', "sh"]


@functools.cache
def can_isolate(link: str | None = None) -> bool:
    """Whether bytes can be counted here, and the link slowed. That takes unshare, ip and tc."""
    if shutil.which("unshare") is None:
        return False
    return subprocess.run([*_isolation(link), "true"], capture_output=True).returncode == 0


def launch(
    job: dict[str, Any], ranks: int, link: str | None = None, between_hosts: str | None = None
) -> Any:
    """Run a job of `benchmarks.worker`, and return its result.

    `link` is the rate between all ranks. With `between_hosts`, half of them are behind one of that.
    """
    on_cpu = job["device"] != "cuda"
    isolated = on_cpu and can_isolate(link) and not job.get("needs_hub")
    # Beside a GPU, the cores are for an offloaded optimizer.
    threads = 1 if on_cpu else max(1, len(os.sched_getaffinity(0)) // ranks)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        starter = ["torch.distributed.run", f"--nproc-per-node={ranks}"]
        starter += ["--master-addr=127.0.0.1", f"--master-port={port}"]
        if between_hosts:
            starter = ["benchmarks.hosts", str(ranks), between_hosts, sys.executable]
        if job["device"] == HOST_MEMORY:
            starter += ["-m", "tests.gpu.spawned"]
        command = [
            *(_isolation(link) if isolated else []),
            *(sys.executable, "-m", *starter, "-m", "benchmarks.worker"),
            *(json.dumps({**job, "isolated": isolated}), str(result)),
        ]
        # DeepSpeed looks for ninja on the path.
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}"
        # Inductor keeps its precompiled headers in the temporary folder, wherever its cache is.
        caches = ("TORCHINDUCTOR_CACHE_DIR", "TMPDIR") if "cache" in job else ()
        process = subprocess.run(
            command,
            cwd=Path(__file__).parent.parent,
            env={
                **os.environ,
                "OMP_NUM_THREADS": str(threads),
                **dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], "lo"),
                **({} if job.get("frees") else _KEEPING_MEMORY),
                **dict.fromkeys(caches, job.get("cache", "")),
                "PATH": path,
            },
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if process.returncode:
            raise SystemExit(f"{process.stdout[-8000:]}\nMeasuring {job['measure']} failed.")
        return json.loads(result.read_text())
