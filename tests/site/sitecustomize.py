"""Python runs this as a launched job starts. It keeps garbage collection off the libraries.

Otherwise each full collection goes through all that they define, and so does the exit.
"""

import gc
import sys


def _freeze_imports(phase, _):
    """Freeze what an import has made, until the job has a process group and so may own models."""
    groups = sys.modules.get("torch.distributed.distributed_c10d")
    if hasattr(groups, "is_initialized") and groups.is_initialized():
        gc.callbacks.remove(_freeze_imports)
    elif phase == "start" and _is_importing(sys._getframe()):
        gc.freeze()


def _is_importing(frame):
    while frame is not None and frame.f_code.co_name != "_find_and_load":
        frame = frame.f_back
    return frame is not None


gc.set_threshold(100_000)
gc.callbacks.append(_freeze_imports)
