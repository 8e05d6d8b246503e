"""Attention and outer products, written as models write them."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import shardtensor as st
from shardtensor import FusionWarning
from shardtensor.testing import Sharded
from tests.meter import meter
from tests.samples import autocast, pair, randn, scattered
from tests.streaming.sizes import tiny_blocks

ROWS, COLS = (8, 3), (5, 0, 6)


def tiles(width=4):
    return pair(ROWS, COLS, width)


def heads(z):
    return z.unflatten(-1, (2, -1)).transpose(2, 3)


def starting_node(z, bias):
    q, k, v = heads(z), heads(z.cos()), heads(z.sin())
    logits = q @ k.mT
    logits += 1e9 * ((z[..., 0] > -1).to(z.dtype) - 1)[:, :, None, None]
    logits += bias[..., :2].movedim(-1, 1)[:, None]
    return logits.softmax(-1) @ v


def ending_node(z, bias):
    return starting_node(z.transpose(1, 2), bias.transpose(1, 2))


def by_einsum(z, bias):
    q = z.unflatten(-1, (2, -1))
    logits = 3 * torch.tanh(torch.einsum("bijhd,bikhd->bijkh", q, q.cos()) / 2) + bias[:, None, ..., :2]
    logits = logits.masked_fill(z[:, :, None, :, :1] > 1.5, -torch.inf)
    weights = F.dropout(F.softmax(logits, dim=3, dtype=torch.float64).to(z.dtype), 0.5, training=False)
    return torch.einsum("bijkh,bikhd->bijhd", weights, q)


def by_sdpa(z, bias):
    return F.scaled_dot_product_attention(heads(z), heads(z.cos()), heads(z), bias[..., :2].movedim(-1, 1)[:, None])


def checkpointed(z, bias):
    return checkpoint(starting_node, z, bias, use_reentrant=False)


def pair_bias(z, bias):
    q = z[:, :, 0].unflatten(-1, (2, -1))
    logits = torch.einsum("bihd,bjhd->bhij", q, q.cos()) * 0.5 + bias[..., :2].movedim(-1, 1)
    weights = logits.softmax(-1)
    return torch.einsum("bhij,bjhd->bihd", weights, q), weights.transpose(1, 2) @ z


def outer_by_einsum(m, weight):
    outer = torch.einsum("bsic,bsjd->bijcd", m, m.cos())
    count = torch.einsum("bsi,bsj->bij", m[..., 0].sigmoid(), m[..., 1].sigmoid())
    return F.linear(outer.reshape(*outer.shape[:3], -1) / count[..., None], weight, weight[:, 0])


def outer_by_matmul(m, weight):
    width = m.shape[-1]
    outer = m.flatten(2).mT @ m.cos().flatten(2)
    return outer.unflatten(1, (-1, width)).unflatten(-1, (-1, width)).transpose(2, 3).flatten(-2) @ weight.T


TRIANGLES = [starting_node, ending_node, by_einsum, by_sdpa, checkpointed]


@pytest.mark.parametrize("cols", [COLS, None])
@pytest.mark.parametrize("attention", [*TRIANGLES, pair_bias])
def test_attention_matches_serial(ranks, attention, cols):
    ranks.assert_matches_serial(
        attention, pair(ROWS, cols, 4), pair(ROWS[::-1], cols, 4), strict=True, stays_sharded=True
    )


def test_attention_in_many_blocks_with_a_streamed_bias(ranks):
    z, bias = (pair((70, 80), (60, 40, 50), 2, batch=1) for _ in "zb")
    ranks.assert_matches_serial(starting_node, z, bias, strict=True, stays_sharded=True, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("attention", TRIANGLES)
def test_triangle_attention_never_holds_its_logits(ranks, attention):
    def body(mesh):
        z, bias = (scattered(mesh, 1, 128, 128, 4).requires_grad_() for _ in "zb")
        with tiny_blocks(2**18, 2**14), meter() as reading, warnings.catch_warnings():
            warnings.simplefilter("error", FusionWarning)
            attention(z, bias).sum().backward()
        return reading.largest / (2 * 128**3 * 4 / 4)

    assert max(ranks.run(body, (2, 2))) < 0.07


@pytest.mark.parametrize("attention", [starting_node, ending_node])
def test_triangle_attention_moves_each_operand_half_way_in_each_pass(ranks, attention):
    def body(mesh):
        z, bias = (scattered(mesh, 1, 64, 64, 64).requires_grad_() for _ in "zb")
        with meter() as reading:
            result = attention(z, bias)
            result.backward(result.detach())
        return reading.sent / (z.nbytes / 4)

    assert max(ranks.run(body, (2, 2))) < 5.75


@pytest.mark.parametrize("outer", [outer_by_einsum, outer_by_matmul])
def test_outer_product_mean(ranks, outer):
    m = Sharded(randn(2, 5, 11, 3), (2, [4, 0, 7]), None)
    ranks.assert_matches_serial(outer, m, randn(4, 9), strict=True, stays_sharded=True)

    def body(mesh):
        m, weight = scattered(mesh, 1, 4, 384, 16, dims=(2,)).requires_grad_(), torch.ones(16, 256, requires_grad=True)
        with meter() as reading:
            outer(m, weight).sum().backward()
        tile = 384 * 384 * 16 * 4 / 4
        return reading.largest / tile, reading.sent / tile

    for largest, sent in ranks.run(body, (2, 2)):
        assert largest <= 1.5 and sent < 0.5  # The product itself would be 16 tiles.


@pytest.mark.parametrize("mode", ["enable_grad", "no_grad", "inference_mode"])
def test_writes_after_a_product_was_deferred_do_not_change_it(ranks, mode):
    def run(z, bias, plain):
        with getattr(torch, mode)():
            q, bias, plain = heads(z).clone(), bias[:, None, None, ..., 0].clone(), plain.clone()
            logits = q @ q.cos().mT
            before, alias = logits * 2, logits.transpose(-1, -2)
            logits += bias
            logits += plain
            bias.zero_(), plain.zero_()
            if mode != "enable_grad":
                q[:, 3:].mul_(5)
            result = logits.softmax(-1) @ q
            alias[:, 2].neg_()
            return result, before, alias, logits, logits.softmax(-1) @ q

    ranks.assert_matches_serial(run, tiles(), tiles(), randn(11), backward=mode == "enable_grad")


def test_a_deferred_value_has_a_gradient_of_its_own(ranks):
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: grad * 2)

    def run(z):
        q = heads(z)
        watched, passed_on = (q @ q.mT).softmax(-1), (q @ q.mT).softmax(-1)
        watched.retain_grad()
        result = watched @ q + passed_on @ q + Double.apply(passed_on).sum(-1, keepdim=True)
        first = torch.autograd.grad(result.sin().sum(), (z, watched), create_graph=True)
        return result, *first

    ranks.assert_matches_serial(run, tiles())


def test_fully_masked_rows_absorb_the_logits_as_in_the_model(ranks):
    def run(z):
        q = heads(z.float())
        return (q @ q.mT + torch.full((11,), -1e9) + 1).softmax(-1) @ q

    ranks.assert_matches_serial(run, tiles(), rtol=1e-4, atol=1e-5)


def test_autocast(ranks):
    def run(z, bias):
        with autocast(dtype=torch.bfloat16):
            return starting_node(z.float(), bias.float())

    ranks.assert_matches_serial(run, tiles(), tiles(), rtol=0.05, atol=0.1)


def _escape_fusion(mesh):
    q = heads(scattered(mesh, 1, 64, 64, 4))
    with pytest.warns(FusionWarning, match=r"\(1, 64, 2, 64, 64\)") as caught:
        result = (q @ q.mT).roll(1, 1) @ q
    assert caught[0].filename == __file__
    whole = st.materialize(q)
    torch.testing.assert_close(result.full_tensor(), (whole @ whole.mT).roll(1, 1) @ whole, rtol=1e-4, atol=1e-4)


def test_a_pattern_that_escapes_fusion_is_right_and_warns(ranks):
    ranks.run(_escape_fusion, (2, 2))
