"""Memory over a long run, and with activations offloaded."""

import gc
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper, offload_wrapper
from torch.testing import assert_close

import shardtensor as st
from shardtensor._layout import plans
from shardtensor.data import ScatterLoader
from tests.meter import meter
from tests.samples import scattered
from tests.training.setups import WRAPPERS, Job, sgd


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Linear(16, 16)])

    def forward(self, x):
        x = self.blocks[0](x)
        return (x @ x.mT).sum()


@pytest.mark.parametrize(
    ("wrapper", "shape"),
    [("fsdp over data", (1, 2)), *(pytest.param(wrapper, (2, 2), marks=pytest.mark.sweep) for wrapper in WRAPPERS)],
    ids=str,
)
def test_memory_is_flat_over_200_steps_of_varying_lengths(ranks, wrapper, shape):
    """No length comes twice. The cache of plans is made small enough to fill within the first 50 steps."""

    def body(mesh):
        job = Job(mesh)
        model = WRAPPERS[wrapper](st.prepare(Small(), job.domain), job)
        optimiser = sgd(model.parameters())
        lengths = (torch.randperm(200, generator=torch.Generator().manual_seed(job.replica)) + 20).tolist()

        def train(lengths):
            for batch in ScatterLoader(({"x": torch.zeros(1, n, 16)} for n in lengths), job.domain, {"x": (1,)}):
                model(**batch).backward()
                optimiser.step()
                optimiser.zero_grad()

        def peak():
            with meter() as reading:
                train([256])
            return reading.peak

        def measure():
            least = min(peak() for _ in range(5))  # Now and then gloo frees a buffer late, which adds to a peak.
            gc.collect()
            tensors = [x for x in gc.get_objects() if issubclass(type(x), torch.Tensor) and not x.is_meta]
            return least, len(tensors), sum(x.numel() * x.itemsize for x in tensors)

        plans.plans.clear()
        with mock.patch.object(plans, "_MOST_PLANS", 128):
            train(lengths[:50])
            early = measure()
            train(lengths[50:])
            late = measure()
        assert len(plans.plans) <= 128
        assert late[0] <= 1.05 * early[0] and late[1] <= early[1] and late[2] <= early[2], (early, late)

    ranks.run(body, shape, timeout=500)


def test_torchs_offload_wrapper_moves_each_ranks_shard_and_sends_nothing(ranks):
    def body(mesh):
        torch.manual_seed(0)
        layers, z = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), scattered(mesh, 1, 256, 256, 8).requires_grad_()
        expected = torch.autograd.grad(layers(z.transpose(1, 2)).sum(), z)[0]
        with meter() as reading:
            out = offload_wrapper(checkpoint_wrapper(layers))(z.transpose(1, 2))
        assert reading.largest <= z.nbytes / 4 and reading.sent < 1000
        assert reading.retained >= 2 * z.nbytes / 4  # the output, and the copy of the input
        with torch.no_grad():
            z.zero_()
        out.sum().backward()
        assert_close(*st.materialize([z.grad, expected]))

    ranks.run(body, (2, 2))
