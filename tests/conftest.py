import os

import pytest
from hypothesis import settings

from tests.ranks import Ranks, collect_seldom

collect_seldom()
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def ranks():
    ranks = Ranks()
    yield ranks
    ranks.stop()
