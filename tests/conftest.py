import os
import zlib

import pytest

from shardtensor._base.random_state import seed_all

pytest_plugins = ["tests.devices"]

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The memory meter's profiler is chatty.


def pytest_addoption(parser):
    parser.addoption("--seed", type=int, default=0, help="draw other random inputs and weights")


def seed_for(node):
    """By name, so that a test draws the same values alone as in any run."""
    seed_all(node.config.getoption("seed"), zlib.crc32(node.nodeid.encode()))


def pytest_collectstart(collector):
    seed_for(collector)  # Some parameters are drawn on import.


@pytest.fixture(autouse=True)
def seeded(request):
    seed_for(request.node)
