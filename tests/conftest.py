import functools
import gc
import itertools
import os
import random
import re

import pytest
from hypothesis import settings

from tests import overhead
from tests.ranks import Ranks, collect_seldom

collect_seldom()
overhead.skip_debug_logs()
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
# Inductor would build and load a trial program for each of the CPU's instruction sets.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
# It would also start a pool of processes for each rank, each of which imports torch.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
# A third of a kernel's build is linking against torch, which gold does three times as fast as ld.
if os.path.exists("/usr/lib/gold-ld/ld"):
    os.environ.setdefault("COMPILER_PATH", "/usr/lib/gold-ld")
# A gloo thread that wakes would otherwise preempt the holder of its lock, and spin.
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="run every case on every size")
    parser.addoption("--quick", action="store_true", help="run the tests that need no process")


def pytest_configure(config):
    for line in (
        "shares_graphs: equal models in this module run the graphs that the first has traced",
        "traces_anew: this test needs its own traces, though its module shares graphs",
    ):
        config.addinivalue_line("markers", line)


def _has_twins(item):
    """Whether `stage` and `captured` vary independently."""
    varied = [mark.args[0] for mark in item.iter_markers("parametrize")]
    return "stage" in varied and "captured" in varied


def _starts_processes(item):
    return "ranks" in item.fixturenames or item.get_closest_marker("processes") is not None


def _default_size(item):
    """Draw a case's number of ranks from its name and its parameters, whatever the other cases."""
    others = sorted((name, value) for name, value in item.callspec.params.items() if name != "size")
    text = re.sub(r" at 0x\w+", "", repr((item.function.seed, item.originalname, others)))
    drawn = random.Random(text).choice((1, 2, 2, 2, 3)) if others else 2
    return min(item.function.sizes, key=lambda size: abs(size - drawn))


def _is_left_out(item):
    params = item.callspec.params if hasattr(item, "callspec") else {}
    if item.get_closest_marker("exhaustive"):
        return True
    # The eager twin of such a case runs the same stage without tracing.
    if params.get("captured") and params.get("stage") in (0, 2) and _has_twins(item):
        return True
    # On cuda each number of ranks is a case of its own.
    if not hasattr(item.function, "sizes") or item.path.parent.name == "gpu":
        return False
    return params["size"] != _default_size(item)


def pytest_collection_modifyitems(config, items):
    """Tracing takes most of the time, and each rank does its own.

    So by default each case runs on one of its test's numbers of ranks, and the slowest variations
    are left out.
    """
    for applies, leaves_out in (
        (config.getoption("--quick"), _starts_processes),
        (not config.getoption("--exhaustive"), _is_left_out),
    ):
        if applies:
            config.hook.pytest_deselected(items=list(filter(leaves_out, items)))
            items[:] = itertools.filterfalse(leaves_out, items)


def pytest_collection_finish():
    # A full collection would go through all imported libraries each time.
    gc.freeze()


def pytest_runtest_setup(item):
    overhead.use_huge_pages()
    item.runtest = functools.partial(overhead.on_one_stack_chunk, item.runtest)


def pytest_sessionfinish():
    # Triton would report its frozen objects as leaks.
    gc.unfreeze()


@pytest.fixture(scope="session")
def ranks(request):
    ranks = Ranks("cpu", [item for item in request.session.items if item.path.parent.name != "gpu"])
    yield ranks
    ranks.close()
