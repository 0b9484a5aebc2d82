import inspect
import itertools
import os
from collections import defaultdict

import pytest
from hypothesis import settings

from tests.ranks import Ranks, collect_seldom

collect_seldom()
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
# Inductor would build and load a trial program for each of the CPU's instruction sets.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
# A gloo thread that wakes would otherwise preempt the holder of its lock, and spin.
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="run every case on every size")
    parser.addoption("--quick", action="store_true", help="run the tests that need no process")


def _has_twins(item):
    """Whether `stage` and `captured` vary independently."""
    varied = [mark.args[0] for mark in item.iter_markers("parametrize")]
    return "stage" in varied and "captured" in varied


def _is_traced_loop(item):
    """Whether this traces one of a test's many training loops, each of which has an eager twin."""
    params = item.callspec.params if hasattr(item, "callspec") else {}
    return params.get("captured") and any(map(inspect.isfunction, params.values()))


def _starts_processes(item):
    return "ranks" in item.fixturenames or item.get_closest_marker("processes") is not None


def pytest_collection_modifyitems(config, items):
    """Tracing takes most of the time, and each rank does its own.

    So by default a test's cases take turns at its numbers of ranks, every other loop runs
    untraced only, and the slowest variations of other tests are left out.
    """
    if config.getoption("--quick"):
        config.hook.pytest_deselected(items=list(filter(_starts_processes, items)))
        items[:] = itertools.filterfalse(_starts_processes, items)
    if config.getoption("--exhaustive"):
        return
    tests = defaultdict(lambda: defaultdict(dict))
    for item in items:
        others = dict(item.callspec.params) if hasattr(item, "callspec") else {}
        size = others.pop("size", None)
        # The eager twin of such a case runs the same stage without tracing.
        if others.get("captured") and others.get("stage") in (0, 2) and _has_twins(item):
            item.add_marker(pytest.mark.exhaustive)
        # On cuda each number of ranks is a case of its own.
        if size is not None and item.path.parent.name != "gpu":
            tests[item.function][repr(others)][size] = item
    for _, twins in itertools.groupby(filter(_is_traced_loop, items), lambda i: i.function):
        loops = {}
        for item in twins:
            loop = next(filter(callable, item.callspec.params.values()))
            if loops.setdefault(loop, len(loops)) % 2:
                item.add_marker(pytest.mark.exhaustive)
    left_out = {item for item in items if item.get_closest_marker("exhaustive")}
    for cases in tests.values():
        for by_size, turn in zip(cases.values(), itertools.cycle((2, 3, 2, 2, 1))):
            chosen = min(by_size, key=lambda size: abs(size - turn))
            left_out.update(item for size, item in by_size.items() if size != chosen)
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(scope="session")
def ranks():
    ranks = Ranks("cpu")
    yield ranks
    ranks.stop()
