"""Reads how many bytes all tensors on a device take, and their peak."""

import contextlib
import ctypes
import functools
import gc
import hashlib
import os
import subprocess
import tempfile
import weakref
from pathlib import Path
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from zerograph import _torch
from zerograph.errors import ToolchainError
from zerograph.offload import files

# The CPU counter's peaks: the meter's, one that a script may reset, as it may CUDA's, and `Peak`'s.
OWN_PEAK, SCRIPTS_PEAK, _REPORTED_PEAK = range(3)


class Reading(NamedTuple):
    """The bytes that are allocated now, and the most since the reading before."""

    allocated: int
    peak: int
    is_exact: bool  # if not, the peak is an upper bound


class MemoryMeter:
    """Measures one device. Scripts read CUDA's one peak counter too, so it is rarely reset."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._high = 0
        self.read()

    def allocated(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.memory_allocated(self._device)
        return int(cpu_counter().live_bytes())

    def read(self) -> Reading:
        """Take a reading. On a GPU, its peak is exact only if it has moved the counter."""
        if self._device.type == "cuda":
            before, self._high = self._high, torch.cuda.max_memory_allocated(self._device)
            reading = Reading(self.allocated(), self._high, self._high != before)
        else:
            reading = Reading(self.allocated(), cpu_counter().peak_bytes(OWN_PEAK), is_exact=True)
            cpu_counter().reset_peak(OWN_PEAK)
        return reading

    def reset_above(self, nbytes: float) -> None:
        """Reset CUDA's counter if it stood so high at the latest reading, and hides lower peaks."""
        if self._high > nbytes:
            Peak.sample(self._device)
            torch.cuda.reset_peak_memory_stats(self._device)
            self._high = self.allocated()


class Peak:
    """A device's peak between two reports. It leaves CUDA's counter alone, so that may be older."""

    _all: ClassVar = weakref.WeakSet["Peak"]()

    def __init__(self, device: torch.device) -> None:
        self._device, self._nbytes = device, 0
        if device.type != "cuda":
            self.sample(device)
        self._all.add(self)

    def take(self) -> int | None:
        """Return the peak since the latest call. On CPUs, the first call may start the counting."""
        self.sample(self._device)
        nbytes, self._nbytes = self._nbytes, 0
        if self._device.type != "cuda":
            with contextlib.suppress(ToolchainError), _torch.compile_clock:
                cpu_counter()
        return nbytes or None

    @classmethod
    def sample(cls, device: torch.device) -> None:
        """Tell all peaks of the device what its counter shows."""
        if device.type == "cuda":
            nbytes = torch.cuda.max_memory_allocated(device)
        elif cpu_counter.cache_info().currsize:
            nbytes = cpu_counter().peak_bytes(_REPORTED_PEAK)
            cpu_counter().reset_peak(_REPORTED_PEAK)
        else:
            return
        for peak in cls._all:
            if peak._device == device:
                peak._nbytes = max(peak._nbytes, nbytes)


@functools.cache
def cpu_counter() -> ctypes.CDLL:
    """Start counting the CPU's tensors, with those that exist already."""
    counter = ctypes.CDLL(str(_built(Path(__file__).with_name("cpu_allocator.cpp"))))
    counter.live_bytes.restype = counter.peak_bytes.restype = ctypes.c_int64
    counter.add_bytes.argtypes = (ctypes.c_int64,)
    gc.collect()
    tensors = [each for each in gc.get_objects() if type(each) in (Tensor, nn.Parameter)]
    storages = set()
    for tensor in tensors:
        # A sparse or a batched tensor has no storage of its own.
        with contextlib.suppress(RuntimeError):
            if tensor.is_cpu and not files.is_in_file(tensor):
                storages.add(tensor.untyped_storage())
    counter.live_bytes()
    for storage in storages:
        counter.add_bytes(storage.nbytes())
        weakref.finalize(storage, counter.add_bytes, -storage.nbytes())
    return counter


def _built(source: Path) -> Path:
    """Build a library against torch's, once for each version of either."""
    root = Path(torch.__file__).parent
    digest = hashlib.sha256(source.read_bytes() + torch.__version__.encode()).hexdigest()[:16]
    library = Path(torch.hub.get_dir()).parent / "zerograph" / f"{source.stem}-{digest}.so"
    if library.exists():
        return library
    compiler = os.environ.get("CXX", "g++")
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        # Several ranks may build it at once.
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            built = Path(folder, library.name)
            flags = ["-std=c++20", "-O2", "-shared", "-fPIC", f"-I{root / 'include'}"]
            command = [compiler, *flags, source, "-o", built, f"-L{root / 'lib'}", "-lc10"]
            subprocess.run(command, check=True)  # type: ignore[arg-type]
            built.replace(library)
    except (OSError, subprocess.CalledProcessError) as error:
        raise ToolchainError(
            f"On CPUs, zerograph measures memory with a small C++ library, which {compiler} could "
            f"not build in {library.parent}: {error}. Point CXX at a C++ compiler, or TORCH_HOME "
            "at a folder that you can write to."
        ) from None
    return library
