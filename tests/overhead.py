"""Removes work of Python, torch and gloo on which no test's result depends.

This module must not import torch, which `hostcuda` has to precede.
"""

import ctypes
import importlib
import itertools
from pathlib import Path


def on_one_stack_chunk(function, *arguments):
    """Call the function with 1 MiB of Python's frame stack mapped in advance.

    Python maps that stack in chunks of 16 KiB, and unmaps each as soon as it is empty. The
    compiler's deep recursion does that thousands of times in a trace. This frame is so large that
    it gets a chunk of twice its size, and all calls inside it fit the other half.
    """
    return function(*arguments)


on_one_stack_chunk.__code__ = on_one_stack_chunk.__code__.replace(co_stacksize=2**17)

# What these functions return goes only to torch's debug logs, but torch calls them in any case.
# A release that lacks one of them just takes longer.
_FOR_DEBUG_LOGS = {
    # It flushes the CPU's caches and times each graph's guards.
    "_dynamo.guards.profile_guard_manager": 0.0,
    "_dynamo.symbolic_convert.get_funcname": None,
    "_dynamo.utils._get_dynamo_config_for_logging": None,
    "_dynamo.utils._scrubbed_inductor_config_for_logging": None,
    "_functorch._aot_autograd.graph_compile._log_joint_graph": None,
    "_functorch._aot_autograd.graph_compile._log_fw_bw_graphs": (None, None),
}


def skip_debug_logs():
    for path, result in _FOR_DEBUG_LOGS.items():
        module, _, name = f"torch.{path}".rpartition(".")
        setattr(importlib.import_module(module), name, lambda *_, result=result, **__: result)


_MADV_COLLAPSE = 25
_resident_pages = 0


def use_huge_pages():
    """Move this process's heap into huge pages, if it has grown by 16,384 pages since last time.

    Python's objects lie all over the heap, and a miss of the TLB is slow in a virtual machine.
    Linux before 6.1 refuses, which does no harm.
    """
    global _resident_pages
    resident = int(Path("/proc/self/statm").read_text().split()[1])
    if resident < _resident_pages + 2**14:
        return
    mappings = map(str.split, Path("/proc/self/maps").read_text().splitlines())
    for (_, access_below, *_), (span, access, _, _, _, *name) in itertools.pairwise(mappings):
        # A thread's stack lies above a guard page, and is mostly unused.
        if access == "rw-p" and name in ([], ["[heap]"]) and access_below != "---p":
            start, end = (int(address, 16) for address in span.split("-"))
            _madvise(start, end - start, _MADV_COLLAPSE)
    _resident_pages = int(Path("/proc/self/statm").read_text().split()[1])


def _madvise(start, length, advice):
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), advice)


def share_gloo_device():
    """Let this process's gloo groups share one socket thread, unless they bring their own device.

    Each group would start its own, which wakes 100 times a second for as long as the group lives.
    """
    from torch.distributed import ProcessGroupGloo as gloo

    plain_init, device = gloo.__init__, gloo.create_device(interface="lo")

    def init(self, store, rank, size, *more, **settings):
        # torch's own calls give a timeout, and from 2.15 on a feature that is off by default.
        if not more and [name for name, value in settings.items() if value] == ["timeout"]:
            options = gloo._Options()
            options._devices, options._timeout = [device], settings["timeout"]
            more, settings = [options], {}
        plain_init(self, store, rank, size, *more, **settings)

    gloo.__init__ = init
