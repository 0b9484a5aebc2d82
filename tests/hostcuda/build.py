"""Builds the device's library, once for each torch and each state of its source."""

import fcntl
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
from pathlib import Path

SOURCES = Path(__file__).parent
OUTPUT = SOURCES.parent.parent / "build" / "hostcuda"


class Unavailable(Exception):
    """The library cannot be built here."""


def library_path():
    torch = Path(importlib.util.find_spec("torch").origin).parent
    if any((torch / "lib" / name).exists() for name in ("libtorch_cuda.so", "libtorch_hip.so")):
        raise Unavailable("it needs the CPU build of torch, and this build has its own cuda")
    digest = hashlib.sha256(f"{torch} {importlib.metadata.version('torch')}".encode())
    for source in sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cpp")]):
        digest.update(source.read_bytes())
    path = OUTPUT / f"{digest.hexdigest()[:16]}.so"
    OUTPUT.mkdir(parents=True, exist_ok=True)
    with open(OUTPUT / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            _compile(torch, path)
    return path


@functools.cache
def why_unavailable():
    """The reason for skipping the device's tests, or None once it is built."""
    try:
        library_path()
    except Unavailable as error:
        return f"The host-memory cuda device is not built: {error}"
    return None


def _compile(torch, path):
    partial = path.with_suffix(".partial")
    compiler = [os.environ.get("CXX", "g++"), "-std=c++20", "-shared", "-fPIC"]
    headers = ["-isystem", torch / "include"]
    linking = [f"-L{torch / 'lib'}", f"-Wl,-rpath,{torch / 'lib'}", "-ltorch_cpu", "-lc10"]
    command = [*compiler, *headers, SOURCES / "operators.cpp", "-o", partial, *linking]
    try:
        subprocess.run(command, check=True, capture_output=True, text=True)
    except FileNotFoundError:
        raise Unavailable(f"there is no {compiler[0]}") from None
    except subprocess.CalledProcessError as error:
        raise Unavailable(f"{compiler[0]} failed:\n{error.stderr[-3000:]}") from None
    partial.rename(path)
