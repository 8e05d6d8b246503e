"""A large convolution computes while its halos travel."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from shard_utils._windows import convolution, sliding
from shardtensor._layout import plans
from shardtensor.testing import assert_matches_serial
from tests.samples import LocalOps, line, randn
from tests.windows import draws
from tests.windows.test_properties import check


@contextlib.contextmanager
def at_any_size():
    plans.plans.clear()
    with mock.patch.object(convolution, "OVERLAP_FROM", 0), mock.patch.object(sliding, "MOST_IN_STRIPS", 1):
        yield
    plans.plans.clear()


def _padded_to_keep_its_size(draw):
    kernel, stride, dilation = draw.choice((3, 5, 7)), draw.ints(2, 1, 2), draw.randint(1, 2)
    layer = torch.nn.Conv2d(2, 3, kernel, stride, kernel // 2 * dilation, dilation, dtype=torch.float64)
    for parameter in layer.parameters():
        parameter.data = draw.randn(*parameter.shape)
    return layer, draw.sharded(draw.randn(1, 2, *draw.ints(2, 30, 60)))


@pytest.mark.parametrize("family", [draws.convolution, _padded_to_keep_its_size])
@pytest.mark.parametrize("shape", [(3,), (2, 2)], ids=str)
def test_random_convolutions_match_serial(ranks, family, shape):
    def body(mesh):
        spy = mock.patch.object(convolution, "_while_halos_travel", wraps=convolution._while_halos_travel)
        with at_any_size(), spy as overlapped:
            for seed in range(24):
                check(mesh, family, seed)
        return overlapped.call_count

    overlapped = sum(ranks.run(body, shape))
    assert family is draws.convolution or overlapped > 10


def test_the_kernels_run_between_sending_and_waiting(ranks):
    image, weight = line(randn(1, 2, 40, 9), 2, 23, 17), randn(3, 2, 3, 3)

    def body(mesh):
        x = image.on(mesh).requires_grad_()
        with at_any_size():
            assert_matches_serial(mesh, lambda x, weight: F.conv2d(x, weight, padding=1), image, weight)
            with LocalOps() as ops:
                F.conv2d(x, weight.requires_grad_(), padding=1).sum().backward()
        names = {
            "all_to_all_single": "send",
            "wait_tensor": "wait",
            "convolution": "run",
            "convolution_backward": "back",
        }
        # The ranks' summaries are two-dimensional.
        seen = (names[name] for name, shapes in ops.calls if name in names and len(shapes[0]) != 2)
        return " ".join(seen)

    for order in ranks.run(body, (2,)):
        assert order.startswith("send run wait run") and "send back send wait back wait" in order
