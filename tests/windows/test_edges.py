"""Halos for users' stencils, awkward values, and bad arguments."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Partial, Replicate

import shardtensor as st
from shard_utils import halo_exchange
from shardtensor.testing import Sharded
from tests.samples import autocast, line, randn


def image(whole=None):
    return Sharded(randn(2, 4, 9, 8) if whole is None else whole, (2, (7, 2)), (3, (3, 0, 5)))


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_a_stencil_on_exchanged_halos_matches_serial(ranks, mode):
    def stencil(u):
        is_sharded = isinstance(u, st.ShardTensor)
        rim = halo_exchange(u, {2: (3, 1), -1: 1}, mode) if is_sharded else F.pad(u, (1, 1, 3, 1), mode)
        result = rim[..., :-4, :-2] * rim[..., 4:, 2:] - rim[..., 3:-1, 1:-1]
        return st.ShardTensor.from_local(result, u.device_mesh, u.placements) if is_sharded else result

    ranks.assert_matches_serial(stencil, image(), stays_sharded=True)


def test_a_weight_on_a_halo_gets_its_whole_gradient_or_an_error(ranks):
    whole, taps = randn(7), randn(2)
    weight = taps.clone().requires_grad_()
    expected = torch.autograd.grad((whole.roll(1) * weight[0] + whole * weight[1]).square().sum(), weight)[0]

    def body(mesh):
        u, weight = line(whole, 0, 4, 0, 3).on(mesh), taps.clone().requires_grad_()

        def loss(stencil, weight):
            local = stencil(halo_exchange(u, {0: (1, 0)}, "circular"), weight)
            return st.ShardTensor.from_local(local, mesh, u.placements).square().sum()

        stencils = [
            lambda rim, w: rim[:-1] * w[0] + rim[1:] * w[1],
            lambda rim, w: torch.stack([rim[:-1], rim[1:]], 1).matmul(other=w),
            lambda rim, w: w[0].repeat(len(rim) - 1).mul_(rim[:-1]) + rim[1:] * w[1].detach(),
        ]
        for stencil in stencils:
            with pytest.raises(st.ShardingError, match=r"only a part of its gradient\n  at .* in <lambda>"):
                torch.autograd.grad(loss(stencil, weight), weight)
        summed = st.ShardTensor.from_local(weight, mesh, [Replicate()]).to_local(grad_placements=[Partial()])
        loss(stencils[0], summed).backward()
        torch.testing.assert_close(weight.grad, expected)
        # The input's gradient alone is whole.
        u, plain = u.detach().requires_grad_(), whole.clone().requires_grad_()
        (plain.roll(1) * taps[0] + plain * taps[1]).square().sum().backward()
        torch.testing.assert_close(torch.autograd.grad(loss(stencils[0], weight), u)[0].full_tensor(), plain.grad)

    ranks.run(body, (3,))


def test_a_stencil_on_a_halo_compiles_into_one_graph(ranks):
    def stencil(u):
        if not isinstance(u, st.ShardTensor):
            return u.roll(1) * u
        compiled = torch.compile(lambda rim: rim[:-1] * rim[1:], backend="aot_eager", fullgraph=True)
        return st.ShardTensor.from_local(
            compiled(halo_exchange(u, {0: (1, 0)}, "circular")), u.device_mesh, u.placements
        )

    ranks.assert_matches_serial(stencil, line(randn(7), 0, 4, 3))


def test_bad_halos_are_refused(ranks):
    x = line(randn(5), 0, 5, 0)

    def body(mesh):
        for arguments, message in [
            (({0: -1},), "at least 0"),
            (({0: 1}, "wrap"), "mode"),
            (({0: 5}, "reflect"), "fit"),
        ]:
            with pytest.raises(ValueError, match=message):
                halo_exchange(x.on(mesh), *arguments)

    ranks.run(body, (2,))


def test_ranks_with_empty_shards_raise_torchs_errors_too(ranks):
    x = line(randn(1, 2, 4), 2, 4, 0, 0)
    calls = [
        (lambda x: F.conv1d(x, torch.ones(1, 2, 7).double(), padding=1), "[Kk]ernel size can't be greater"),
        (lambda x: F.conv1d(x, torch.ones(1, 2, 3)), "type"),
        (lambda x: F.conv1d(x, torch.ones(1, 3, 3).double()), "channels"),
        (lambda x: F.max_pool1d(x, 5), "output size"),
        (lambda x: F.pad(x, (4, 0), "reflect"), "Padding size"),
        (lambda x: F.pad(x, (5, 0), "circular"), "wrapping"),
        (lambda x: F.group_norm(x, 1, torch.ones(2)), "dtype|type"),
    ]

    def body(mesh):
        for call, message in calls:
            with pytest.raises(RuntimeError, match=message):
                call(x.on(mesh))

    ranks.run(body, (3,))


def test_nan_spreads_as_far_as_it_does_unsharded(ranks):
    whole = randn(2, 4, 9, 8)
    whole[0, 0, 7, 3], whole[1, 2, 6, 2] = torch.nan, torch.inf

    def filters(x):
        resized = [F.interpolate(x, (17, 15), mode=mode, align_corners=True) for mode in ("bilinear", "bicubic")]
        return *resized, F.avg_pool2d(x, 3, 2), F.adaptive_avg_pool2d(x, 4), F.max_pool2d(x, 3, 1, return_indices=True)

    ranks.assert_matches_serial(filters, image(whole), backward=False, strict=True)


def test_integer_images_are_resized_and_padded_exactly(ranks):
    def resize(x):
        return F.interpolate(x, (13, 5)), F.interpolate(x, (13, 5), mode="bilinear"), F.pad(x, (1, 2, 3, 4), "reflect")

    ranks.assert_matches_serial(resize, image((randn(2, 4, 9, 8).abs() * 60).byte()), stays_sharded=True)


def test_writes_through_overlapping_windows_reach_the_tensor(ranks):
    def write(x):
        x = x.clone()
        x.unfold(0, 3, 1)[2:4].zero_()
        x.unfold(0, 1, 4).fill_(7)
        return x

    ranks.assert_matches_serial(write, line(randn(9), 0, 4, 0, 5), backward=False, strict=True)


def test_sharded_weights_unbatched_images_and_grid_samples(ranks):
    weight = Sharded(randn(3, 4, 3, 3), (0, (1, 2)), None)
    ranks.assert_matches_serial(lambda x, w: F.avg_pool2d(F.conv2d(x[0], w), 2), image(), weight, stays_sharded=True)
    points = Sharded(randn(2, 5, 6, 2).tanh(), (1, (4, 1)), (2, (3, 0, 3)))
    sample = lambda x, points: F.grid_sample(x, points, align_corners=False)  # noqa: E731
    ranks.assert_matches_serial(sample, randn(2, 4, 9, 8), points, strict=True, stays_sharded=True)


def test_second_derivatives_pass_through_windows(ranks):
    def penalty(x, weight):
        y = F.interpolate(F.conv2d(F.pad(x, (1, 1, 1, 1), "circular"), weight).tanh(), scale_factor=2, mode="bilinear")
        return torch.autograd.grad(F.avg_pool2d(y, 3).square().sum(), x, create_graph=True)[0]

    ranks.assert_matches_serial(penalty, image(), randn(3, 4, 3, 3))


NORMS = [
    nn.BatchNorm2d(4),
    nn.InstanceNorm2d(4, affine=True),
    nn.GroupNorm(2, 4),
    nn.LayerNorm((9, 8)),
    nn.RMSNorm((9, 8)),
]


@pytest.mark.parametrize(("dtype", "offset", "tolerance"), [(torch.float32, 1e4, 5e-3), (torch.bfloat16, 50, 3e-2)])
def test_normalisation_is_stable_far_from_zero(ranks, dtype, offset, tolerance):
    x, weights = image((randn(2, 4, 9, 8) + offset).to(dtype)), randn(2, 4, 9, 8).to(dtype)

    def body(mesh):
        for norm in NORMS:
            exact, ours = x.whole.double().requires_grad_(), x.on(mesh).requires_grad_()
            expected, actual = copy.deepcopy(norm).double()(exact), copy.deepcopy(norm).to(dtype)(ours)
            expected.backward(weights.double())
            actual.backward(weights)
            assert actual.dtype == dtype
            for got, want in ((actual, expected), (ours.grad, exact.grad)):
                torch.testing.assert_close(got.full_tensor().double(), want, rtol=tolerance, atol=tolerance)

    ranks.run(body, (2, 3))


def test_a_convolution_block_under_autocast_and_inference_mode(ranks):
    block = nn.Sequential(
        nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Upsample(scale_factor=2), nn.MaxPool2d(3)
    )

    def run(x):
        with torch.inference_mode(), autocast(torch.bfloat16):
            return copy.deepcopy(block)(x)

    x = image(randn(2, 4, 9, 8, dtype=torch.float32))
    ranks.assert_matches_serial(run, x, backward=False, strict=True, stays_sharded=True, rtol=0.03, atol=0.03)
