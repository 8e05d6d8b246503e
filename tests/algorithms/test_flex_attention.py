"""``flex_attention`` on sharded queries, keys and captured tensors."""

from unittest import mock

import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

import shardtensor as st
from shardtensor.testing import Sharded, assert_matches_serial
from tests.meter import meter
from tests.samples import line, randn, scattered


def by_position(q, k, v):
    def penalty(score, batch, head, query, key):
        return score - (query - key).abs() * (1 + head + 2 * batch) / 8

    out, aux = flex_attention(q, k, v, penalty, enable_gqa=True, return_aux=AuxRequest(lse=True))
    return out, aux.lse


def with_pair_bias(q, k, v, bias):
    return flex_attention(q, k, v, lambda s, b, h, i, j: s + bias[b, h, i, j], enable_gqa=True)


def within_chains(q, k, v, chains):
    def mask(b, h, i, j):
        return (chains[b, i] == chains[b, j]) & (i >= j)

    blocks = create_block_mask(mask, 3, None, 11, 11, q.device, BLOCK_SIZE=4)
    return flex_attention(q, k, v, block_mask=blocks, enable_gqa=True)


Q, K, V, BIAS = randn(3, 4, 11, 4), randn(3, 2, 11, 4), randn(3, 2, 11, 2), randn(3, 4, 11, 11)
CHAINS = torch.randint(2, (3, 11))


def tiled(whole, dim=2):
    return Sharded(whole, (0, (1, 2)), (dim, (0, 11)))


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (by_position, [line(each, 2, 7, 0, 4) for each in (Q, K, V)]),
        (
            with_pair_bias,
            [*(Sharded(each, (2, (7, 4)), None) for each in (Q, K, V)), Sharded(BIAS, (2, (7, 4)), (3, (2, 9)))],
        ),
        (with_pair_bias, [tiled(Q), K, tiled(V), tiled(BIAS)]),
        (within_chains, [*map(tiled, (Q, K, V)), tiled(CHAINS, 1)]),
    ],
)
def test_flex_attention_matches_serial(ranks, function, arguments):
    def body(mesh):
        # Torch allows no gradients on a CPU, though its unfused op has them.
        with mock.patch("torch.nn.attention.flex_attention._validate_device"):
            assert_matches_serial(mesh, function, *arguments, strict=True, stays_sharded=True)

    ranks.run(body, (3,) if function is by_position else (2, 2))


def test_a_captured_pair_bias_is_not_gathered(ranks):
    def body(mesh):
        q, bias = scattered(mesh, 1, 1, 600, 4, dims=(2,)), scattered(mesh, 1, 1, 600, 600, dims=(2,))
        peaks = []
        for x, pair in (st.materialize((q, bias)), (q, bias)):
            with meter() as reading:
                with_pair_bias(x, x, x, pair)
            peaks.append(reading.peak)
        assert peaks[1] < 0.3 * peaks[0] and reading.sent < bias.nbytes / 50

    ranks.run(body, (4,))


def test_compiled_flex_attention_gives_the_values_and_strides_of_eager(ranks):
    def run(x):
        x = x.transpose(1, 2)
        attend = torch.compile(flex_attention, backend="aot_eager") if isinstance(x, st.ShardTensor) else flex_attention
        return attend(x, x, x, lambda s, b, h, i, j: s - (i - j).abs()).transpose(1, 2).view(2, 11, -1)

    ranks.assert_matches_serial(run, line(randn(2, 11, 2, 4), 1, 7, 4), backward=False, strict=True, stays_sharded=True)
