import itertools
import os
from collections import defaultdict

import pytest
from hypothesis import settings

from tests.ranks import Ranks, collect_seldom

collect_seldom()
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="run every case on every size")


def pytest_collection_modifyitems(config, items):
    """Tracing takes most of the time, and each rank does its own.

    So by default a test's cases take turns at its numbers of ranks, and the slowest variations
    of other tests are left out.
    """
    if config.getoption("--exhaustive"):
        return
    tests = defaultdict(lambda: defaultdict(dict))
    for item in items:
        others = dict(item.callspec.params) if hasattr(item, "callspec") else {}
        size = others.pop("size", None)
        if size is not None:
            tests[item.function][repr(others)][size] = item
    left_out = {item for item in items if item.get_closest_marker("exhaustive")}
    for cases in tests.values():
        for by_size, turn in zip(cases.values(), itertools.cycle((2, 3, 2, 2, 1))):
            chosen = min(by_size, key=lambda size: abs(size - turn))
            left_out.update(item for size, item in by_size.items() if size != chosen)
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(scope="session")
def ranks():
    ranks = Ranks()
    yield ranks
    ranks.stop()
