"""Windows send halos and statistics, hold a shard, and stay balanced."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardtensor as st
from shardtensor.testing import Sharded
from tests.meter import meter
from tests.samples import collectives, randn, scattered


def test_a_3x3_convolution_sends_one_row_and_its_backward_two_more_and_the_weights(ranks):
    def body(mesh):
        x, layer = scattered(mesh, 1, 8, 33, 20, dims=(2,)).requires_grad_(), nn.Conv2d(8, 16, 3, padding=1, bias=False)
        st.prepare(layer, mesh)
        with collectives() as forward:
            y = layer(x)
        with collectives() as backward:
            y.backward(torch.ones_like(y))
        row = 8 * 20 * 4
        assert forward == [row]
        assert sorted(backward) == [row, row, layer.weight.nbytes]

    ranks.run(body, (2,))


def test_a_1x1_convolution_and_batch_norm_with_fixed_statistics_send_nothing(ranks):
    def body(mesh):
        x, layers = scattered(mesh, 1, 4, 9, 7, dims=(2, 3)), nn.Sequential(nn.Conv2d(4, 5, 1), nn.BatchNorm2d(5))
        with collectives() as sent:
            layers.eval()(x)
        return sent

    assert ranks.run(body, (2, 2)) == [[]] * 4


OPS = {
    "convolution": lambda x: F.conv2d(x, torch.ones(8, 8, 3, 3), padding=2, dilation=2),
    "strided convolution": lambda x: F.conv2d(x, torch.ones(8, 1, 7, 7), stride=2, padding=3, groups=8),
    "transposed convolution": lambda x: F.conv_transpose2d(x, torch.ones(8, 2, 4, 4), stride=2, padding=1),
    "max pool": lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
    "max pool of everything": lambda x: F.max_pool2d(x, x.shape[2:]),
    "adaptive max pool": lambda x: F.adaptive_max_pool2d(x, 1),
    "average pool": lambda x: F.avg_pool2d(x, 3, 2, 1),
    "average pool of everything": lambda x: F.avg_pool2d(x, x.shape[2:]),
    "adaptive average pool": lambda x: F.adaptive_avg_pool2d(x, 7),
    "reflect": lambda x: F.pad(x, (2, 1, 0, 3), "reflect"),
    "circular": lambda x: F.pad(x, (2, 1, 1, 3), "circular"),
    "bicubic": lambda x: F.interpolate(x, scale_factor=1.1, mode="bicubic"),
    "thumbnail": lambda x: F.interpolate(x, size=5, mode="bilinear", antialias=True),
    "nearest": lambda x: F.interpolate(x, scale_factor=0.7),
    "unfold and fold": lambda x: F.fold(F.unfold(x, 3, stride=3), x.shape[2:], 3, stride=3),
    "Tensor.unfold": lambda x: x.unfold(2, 4, 4).mean(-1),
    "pixel shuffle": lambda x: F.pixel_shuffle(x, 2),
    "batch norm": lambda x: F.batch_norm(x, torch.zeros(8), torch.ones(8), training=True),
    "instance norm": F.instance_norm,
    "group norm": lambda x: F.group_norm(x, 1),
    "layer norm": lambda x: F.layer_norm(x, x.shape[1:]),
    "rms norm": lambda x: F.rms_norm(x, x.shape[1:]),
}


@pytest.mark.parametrize("name", OPS)
def test_a_rank_holds_about_its_tile_and_sends_a_sliver_of_it(ranks, name):
    def body(mesh):
        x = scattered(mesh, 1, 8, 241, 263, dims=(2, 3)).requires_grad_()
        with st.domain_parallel(mesh, strict=True), meter() as reading, collectives() as sent:
            OPS[name](x).square().sum().backward()
        largest = tile = x.nbytes / 4
        if "convolution" in name:  # On some CPUs it pads its channels to the width of a vector.
            with meter() as plain:
                OPS[name](x.to_local().detach().requires_grad_()).square().sum().backward()
            largest = max(tile, plain.largest)
        assert reading.largest < 1.35 * largest < x.nbytes
        assert sum(sent) < 0.15 * tile

    ranks.run(body, (2, 2))


def test_a_deep_network_stays_balanced_and_its_skip_connections_line_up(ranks):
    def body(mesh):
        x, skips = Sharded(randn(1, 2, 97, 83), (2, (49, 48)), (3, (28, 28, 27))).on(mesh), []
        weight = torch.ones(2, 2, 3, 3).double()
        for level in range(6):
            skips.append(x)
            x = F.conv2d(x, weight, stride=2, padding=1) if level % 2 else F.max_pool2d(x, 2, ceil_mode=True)
            assert all(max(cut.lengths) - min(cut.lengths) <= 1 for cut in x.spec.cuts[2:])
        for level, skip in enumerate(reversed(skips)):
            extra = [1 - length % 2 for length in skip.shape[2:]]
            x = F.interpolate(x, skip.shape[2:]) if level % 2 else F.conv_transpose2d(x, weight, None, 2, 1, extra)
            assert x.spec == skip.spec

    ranks.run(body, (2, 3))
