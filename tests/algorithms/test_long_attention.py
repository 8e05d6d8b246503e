"""Attention whose keys are too many to gather."""

import importlib
import itertools
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Shard
from torch.nn.functional import scaled_dot_product_attention as attention
from torch.utils.checkpoint import checkpoint

import shardtensor as st
from shard_utils import kernel_backend
from shardtensor.testing import Sharded, assert_matches_serial
from tests.meter import meter
from tests.samples import autocast, line, randn
from tests.seeds import seeds


def _cut(draw, whole, dims, mesh):
    cuts = []
    for dim, side in zip(dims, mesh, strict=True):
        ends = [0, *sorted(draw.choices(range(whole.shape[dim or 0] + 1), k=side - 1)), whole.shape[dim or 0]]
        cuts.append(None if dim is None else (dim, [stop - start for start, stop in itertools.pairwise(ends)]))
    return Sharded(whole, *cuts)


def _mask(draw, shape, dtype):
    mask = randn(*(draw.choice([n, n, 1]) for n in shape[:-1]), shape[-1], dtype=dtype)[(0,) * draw.randint(0, 2)]
    hidden = mask < -0.5
    hidden[..., : shape[-1] // 2] = True
    hidden[..., 1:2, :] = True  # Whole blocks of keys are hidden, and all keys from one query.
    return draw.choice([~hidden, mask.masked_fill(hidden, -torch.inf)])


@pytest.mark.parametrize("seed", seeds(12, 120))
def test_any_mix_of_layouts_and_options_matches_serial(ranks, seed):
    draw = random.Random(seed)
    mesh, dtype = draw.choice([(2,), (3,), (2, 2), (2, 3)]), draw.choice([torch.float32, torch.float64])
    batch, (heads, shared) = draw.choice([1, 1, 2]), draw.choice([(1, 1), (1, 1), (2, 1), (4, 2), (3, 3)])
    queries, keys, width = draw.choice([1, 5, 301, 350]), draw.choice([301, 301, 280]), draw.choice([64, 64, 60])
    shapes = (heads, queries, 64), (shared, keys, 64), (shared, keys, width)
    given = [randn(batch, *shape, dtype=dtype) for shape in shapes]
    kind = draw.choice(["mask", "mask", "causal", "plain"])
    if kind == "mask":
        given.append(_mask(draw, (batch, heads, queries, keys), dtype))
    for place in draw.sample(range(len(given)), draw.choice([len(given)] * 2 + [len(given) - 1, 1])):
        others = [-1, None] if place == 3 else [None, None, 1]
        dims = draw.sample([-2, draw.choice(others)], 2) if mesh[1:] else [-1 if place == 3 else -2]
        given[place] = _cut(draw, given[place], dims, mesh)
    function = partial(attention, is_causal=kind == "causal", enable_gqa=heads != shared)
    options = {"rtol": 1e-4, "atol": 1e-4} if dtype == torch.float32 else {}
    ranks.run(lambda on: assert_matches_serial(on, function, *given, backward=seed % 5 > 0, **options), mesh)


def _sequences(mesh, heads, queries, keys=None, shared=None, width=32):
    torch.manual_seed(0)
    shapes = [(heads, queries), *[(shared or heads, keys or queries)] * 2]
    wholes = [torch.randn(1, *shape, width) for shape in shapes]
    return [st.scatter_tensor(whole, 0, mesh, [Shard(2)] * mesh.ndim).requires_grad_() for whole in wholes]


#: Heads of queries and keys, the options, and the shards of keys that a rank of four may send forward and backward.
SCHEDULES = {
    "heads": ((4, 4), {}, 8 * 3 / 4),
    "ring": ((1, 1), {}, 6 * 3),
    "causal ring": ((1, 1), {"is_causal": True}, 6 * 3 + 8),
    "grouped ring": ((2, 1), {"enable_gqa": True}, 6 * 3),
    "ring with dropout": ((1, 1), {"dropout_p": 0.1}, 6 * 3),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_no_rank_holds_all_keys_or_the_weights(ranks, name):
    (heads, shared), options, most_sent = SCHEDULES[name]

    def body(mesh):
        q, k, v = _sequences(mesh, heads, 1024, shared=shared, width=512 // heads)
        attention(
            *_sequences(mesh, heads, 40, shared=shared, width=512 // heads), **options
        )  # Kernels check themselves.
        with meter() as reading:
            attention(q, k, v, **options).sum().backward()
        return reading.largest / k.nbytes, reading.peak / (q.nbytes / 4), reading.sent / (k.nbytes / 4)

    for largest, shards, sent in ranks.run(body, (4,)):
        assert largest < 0.6 and shards < 13.5 and sent < 1.05 * most_sent


def test_few_plain_queries_leave_the_keys_in_place_and_get_right_gradients_in_bfloat16(ranks):
    def body(mesh):
        _, k, v = _sequences(mesh, 2, 1, 4096)
        q = (3 * torch.randn(1, 2, 8, 32)).requires_grad_()
        with autocast(torch.bfloat16), meter() as reading:
            result = attention(q, k, v)
            result.float().square().sum().backward()
        exact = [st.materialize(tensor).detach().double().requires_grad_() for tensor in (q, k, v)]
        attention(*exact).square().sum().backward()
        grads = st.materialize([q.grad, k.grad, v.grad])
        errors = [float((grad - t.grad).norm() / t.grad.norm()) for grad, t in zip(grads, exact, strict=True)]
        return result.dtype, errors, reading.sent / k.nbytes

    for dtype, errors, sent in ranks.run(body, (3,)):
        assert dtype == torch.bfloat16 and all(error < 0.04 for error in errors) and sent < 0.03


def test_rings_run_on_torchs_fused_kernel(ranks):
    def body(mesh):
        with kernel_backend() as calls:
            attention(*_sequences(mesh, 1, 600), is_causal=True)
        return dict(calls)

    assert ranks.run(body, (2,)) == [{("attention", "flash"): 1}] * 2


def test_rows_that_a_finite_bias_hides_fully_average_all_keys(ranks):
    q, k, v = (line(randn(2, 1, 301, 64).float(), 2, 100, 0, 201) for _ in "qkv")
    bias = torch.zeros(2, 1, 1, 301)
    bias[0], bias[1, ..., :150] = -1e9, torch.finfo(torch.float32).min
    ranks.assert_matches_serial(attention, q, k, v, bias, rtol=1e-4, atol=1e-4)


def _dropped(function, mesh, heads, **options):
    tensors = _sequences(mesh, heads, 301, width=64)
    result = function(*tensors, **options)
    return st.materialize([result, *torch.autograd.grad(result.sin().sum(), tensors)])


def _by_hand(q, k, v, is_causal, dropout_p):
    hidden = torch.ones(301, 301).triu(1).bool() & is_causal
    return F.dropout((q @ k.mT / 8).masked_fill(hidden, -torch.inf).softmax(-1), dropout_p) @ v


@pytest.mark.parametrize(("heads", "is_causal"), [(1, True), (3, False)])
def test_dropout_is_that_of_the_whole_weights_on_any_mesh(ranks, heads, is_causal):
    def run(function, shape):
        return ranks.run(partial(_dropped, function, heads=heads, is_causal=is_causal, dropout_p=0.3), shape)[0]

    expected = run(_by_hand, (2,))
    for function, shape in ((attention, (3,)), (partial(checkpoint, attention, use_reentrant=False), (2, 2))):
        torch.testing.assert_close(run(function, shape), expected, rtol=1e-4, atol=1e-4)


def test_second_derivatives_see_the_same_dropout(ranks):
    def body(mesh):
        found = []
        for function in (attention, _by_hand):
            q, k, v = _sequences(mesh, 1, 301, width=64)
            loss = function(q, k, v, is_causal=False, dropout_p=0.3).sin().sum()
            found.append(torch.autograd.grad(torch.autograd.grad(loss, q, create_graph=True)[0].square().sum(), k))
        torch.testing.assert_close(*st.materialize(found), rtol=1e-3, atol=1e-4)

    ranks.run(body, (2,))


def test_a_flattened_image_with_an_expanded_padding_mask(ranks):
    def attend(image):
        tokens = image.flatten(1, 2)[:, None]
        mask = (tokens[..., 0] > -1)[:, :, None].expand(-1, -1, tokens.shape[2], -1)
        return attention(tokens, tokens, tokens, mask), attention(tokens, tokens, tokens, is_causal=True)

    image = Sharded(randn(1, 18, 17, 64), (1, [9, 9]), (2, [9, 8]))
    ranks.assert_matches_serial(attend, image, strict=True, stays_sharded=True)


@pytest.mark.parametrize("training", [False, True])
def test_torchs_transformer_encoder_on_a_sharded_sequence(ranks, training):
    """Unsharded and without gradients, it takes a fused path of its own."""

    def body(mesh):
        torch.manual_seed(0)
        layer = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 2, 64, 0.0, batch_first=True), 1).train(training)
        x, padding = torch.randn(2, 1500, 64), torch.arange(1500) >= torch.tensor([[1500], [900]])
        given = [st.scatter_tensor(tensor, 0, mesh, [Shard(1)]) for tensor in (x, padding)]
        with torch.set_grad_enabled(training):
            with st.domain_parallel(mesh, strict=True), meter() as reading:
                result = layer(given[0], src_key_padding_mask=given[1])
            torch.testing.assert_close(result.full_tensor(), layer(x, src_key_padding_mask=padding))
        return reading.largest / x.nbytes

    assert max(ranks.run(body, (3,))) < 1.1  # A rank's third of the queries, keys and values, which are made together.


def test_torchs_transformer_encoder_at_padded_positions(ranks):
    def body(mesh):
        torch.manual_seed(0)
        norm, x = nn.LayerNorm(8), torch.randn(3, 7, 8)
        nn.init.normal_(norm.bias)
        encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2, norm).eval()
        at_end = torch.arange(7) >= torch.tensor([[7], [4], [1]])
        sharded = line(x, 1, 4, 0, 3).on(mesh)
        for padding, has_grad in [(at_end, False), (at_end, True), (at_end.flip(1), False)]:
            with torch.set_grad_enabled(has_grad):
                result, expected = (encoder(each, src_key_padding_mask=padding) for each in (sharded, x))
            torch.testing.assert_close(result.full_tensor(), expected)

    ranks.run(body, (3,))


@pytest.mark.parametrize("corner", ["causal_upper_left", "causal_lower_right"])
def test_torchs_causal_bias_objects(ranks, corner):
    def attend(q, k, v):
        return attention(q, k, v, getattr(importlib.import_module("torch.nn.attention.bias"), corner)(5, 9))

    ranks.assert_matches_serial(attend, line(randn(1, 2, 5, 4), 2, 2, 3), *[line(randn(1, 2, 9, 4), 2, 8, 1)] * 2)


@pytest.mark.sweep
def test_a_ring_with_dropout_compiles_into_one_graph(ranks):
    def body(mesh):
        compiled = torch.compile(lambda *given: attention(*given, dropout_p=0.3), backend="aot_eager", fullgraph=True)
        torch.testing.assert_close(_dropped(compiled, mesh, 1), _dropped(attention, mesh, 1, dropout_p=0.3))

    ranks.run(body, (2,))


def test_bad_arguments_raise_on_every_rank(ranks):
    def body(mesh):
        q, k, v = _sequences(mesh, 3, 9)
        for call in (
            lambda: attention(q, k[..., 1:], v),
            lambda: attention(q, k[:, 1:], v[:, 1:], enable_gqa=True),
            lambda: attention(q, k, v, torch.zeros(1).expand(9, 8)),
            lambda: attention(q, k, v.double()),
            lambda: attention(q, k, v, dropout_p=1.5),
        ):
            with pytest.raises(RuntimeError):
                call()

    ranks.run(body, (2,))
