"""Where a rank is in its user's code, read from the stack."""

import gc
import sys
import sysconfig
import threading
import traceback
from pathlib import Path
from types import CodeType

import torch

from zerograph import _torch

_TORCH, _ZEROGRAPH = Path(torch.__file__).parent, Path(__file__).parent.parent
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


def of(thread: threading.Thread) -> str:
    """The thread's innermost line outside torch and zerograph, and what that line calls."""
    called = ""
    for code, line in _stacks().get(thread.ident, ()):
        path, name = Path(code.co_filename), code.co_name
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
    return any(_torch.is_compiler_code(code) for stack in _stacks().values() for code, _ in stack)


def _stacks() -> dict[int | None, list[tuple[CodeType, int]]]:
    # In Python 3.11, making a frame object can start a collection, whose finalizers let the
    # other thread run on and free that frame.
    collecting = gc.isenabled()
    gc.disable()
    try:
        return {
            thread: [(frame.f_code, line) for frame, line in traceback.walk_stack(top)]
            for thread, top in sys._current_frames().items()
        }
    finally:
        if collecting:
            gc.enable()
