"""The tests here run on a GPU where there is one, and otherwise on `tests.hostcuda`."""

import pytest
import torch

from tests.hostcuda import build
from tests.ranks import Ranks


def pytest_runtest_setup(item):
    has_gpu = torch.cuda.is_available()
    if item.get_closest_marker("real_gpu") and not has_gpu:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("hostcuda") and has_gpu:
        pytest.skip("reads the counters of the host-memory device")
    if not has_gpu and (reason := build.why_unavailable()):
        pytest.skip(reason)


@pytest.fixture(scope="package")
def ranks(request):
    items = [item for item in request.session.items if item.path.parent.name == "gpu"]
    ranks = Ranks("cuda:0", items)
    yield ranks
    ranks.close()
