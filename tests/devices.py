"""``pytest --device cuda``: the tests that use the pool of ranks run there, with those marked ``gpu``."""

import math
import os
import re

import pytest
import torch

from shardtensor.testing import RankPool

POOL_SIZE = 6
#: What to run first on a new device, most telling first.
FIRST_TIER = (
    "tests/core/test_tensor.py",
    "tests/ops/test_stays_sharded.py",
    "tests/algorithms/test_products.py",
    "tests/algorithms/test_fusion.py",
    "tests/streaming/test_lazy_values.py",
    "tests/core/test_gradients.py",
    "tests/core/test_random.py",
    "tests/core/test_gpu_hazards.py",
    "tests/algorithms/test_attention.py",
    "tests/kernels/test_triton.py",
    "tests/windows/test_edges.py",
)
#: The first tier starts no test after this many seconds, and gives each this many.
FIRST_TIER_SECONDS, TEST_SECONDS = 380, 80
_ABSENT = re.compile(r"ModuleNotFoundError: No module named '(?!shard|tests\b)[\w.]+'|LocalEntryNotFoundError")


def pytest_addoption(parser):
    parser.addoption("--device", choices=("cpu", "cuda"), help="run the ranks' tests there; skip what is not installed")
    parser.addoption("--first-tier", action="store_true", help="only the main tests, in under 8 minutes")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    if config.option.device != "cuda":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Tests that launch ranks of their own need more than most have.
    elif not torch.cuda.is_available():
        raise pytest.UsageError("--device cuda needs a GPU, and torch finds none")
    if config.option.first_tier:
        config.args = [str(config.rootpath / path) for path in FIRST_TIER]
        config.option.session_timeout, config.option.timeout = FIRST_TIER_SECONDS, TEST_SECONDS


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        uses_device = "ranks" in item.fixturenames or item.get_closest_marker("gpu")
        return not config.option.device or (uses_device and not item.get_closest_marker("cpu"))

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


def _skipping_what_is_absent(report, node):
    """By the report's text, as an import may have failed on a rank."""
    if node.config.option.device and report.failed and (absent := _ABSENT.search(report.longreprtext)):
        report.outcome, report.longrepr = "skipped", (str(node.path), 0, absent[0])
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _skipping_what_is_absent((yield), collector)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _skipping_what_is_absent((yield), item)


class Pools(RankPool):
    """A mesh that has a GPU for each rank gets a pool of its own, and so NCCL."""

    def __init__(self, device):
        super().__init__(POOL_SIZE, timeout=120, device=device)
        gpus = torch.cuda.device_count() if device == "cuda" else 0
        self.over_nccl = RankPool(gpus, self.timeout, device) if 0 < gpus < POOL_SIZE else None

    def run(self, function, shape, timeout=None):
        fits = self.over_nccl and math.prod(shape) <= self.over_nccl.size
        return (self.over_nccl if fits else super()).run(function, shape, timeout)

    def __exit__(self, *error):
        self.close()
        if self.over_nccl:
            self.over_nccl.close()


@pytest.fixture(scope="session")
def ranks(pytestconfig):
    with Pools(pytestconfig.option.device) as pool:
        yield pool
