"""Where a rank is in its user's code, read from the stack."""

import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import torch

from zerograph import _torch

_TORCH, _ZEROGRAPH = Path(torch.__file__).parent, Path(__file__).parent.parent
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


def of(thread: threading.Thread) -> str:
    """The thread's innermost line outside torch and zerograph, and what that line calls."""
    called = ""
    for frame, line in _stacks().get(thread.ident, ()):
        path, name = Path(frame.f_code.co_filename), frame.f_code.co_name
        standard = path.is_relative_to(_STANDARD_LIBRARY) and "-packages" not in str(path)
        if path.is_relative_to(_ZEROGRAPH):
            called = ""
        elif not (standard or path.is_relative_to(_TORCH) or path.name.startswith("<frozen")):
            return f"at {path.name}:{line}{called}"
        # The outermost frame of a library is often a decorator's.
        elif name.isidentifier() and not name.startswith("_") and "wrap" not in name:
            called = f" in {name}()"
    return "outside the script"


def is_compiling() -> bool:
    """Whether any thread is tracing or building kernels."""
    return any(
        _torch.is_compiler_code(frame.f_code) for stack in _stacks().values() for frame, _ in stack
    )


def _stacks() -> dict[int | None, Iterator[tuple[FrameType, int]]]:
    return {thread: traceback.walk_stack(top) for thread, top in sys._current_frames().items()}
