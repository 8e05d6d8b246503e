import functools
import itertools
import random
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import shardtensor as st
from shard_utils import neighborhood_attention, remove_adapters
from shard_utils._neighborhoods import attention
from shard_utils._neighborhoods.geometry import Window
from shardtensor.testing import Sharded, assert_matches_serial
from tests.meter import meter
from tests.samples import assert_works, autocast, line, randn, scattered
from tests.seeds import seeds


def sees(length, size, stride, dilation, is_causal):
    """[query, key] along one dim, written out."""
    mask = torch.zeros(length, length, dtype=torch.bool)
    for phase in range(dilation):
        tokens = list(range(phase, length, dilation))
        for place, token in enumerate(tokens):
            leader = min(place // stride * stride + (stride - 1 if is_causal else stride // 2), len(tokens) - 1)
            start = min(max(leader - size // 2, 0), len(tokens) - size)
            mask[token, tokens[max(leader - size + 1, 0) : place + 1] if is_causal else tokens[start:][:size]] = True
    return mask


def dense(q, k, v, *additional, **window):
    per_dim = zip(q.shape[1:-2], *window.values(), strict=True)
    mask = functools.reduce(torch.kron, itertools.starmap(sees, per_dim))
    flat = [tensor.flatten(1, -3) for tensor in (q, k, v)]
    if additional:
        flat[1:] = (torch.cat(pair, 1) for pair in zip(flat[1:], additional, strict=True))
        mask = F.pad(mask, (0, additional[0].shape[1]), value=True)
    result = F.scaled_dot_product_attention(*(t.transpose(1, 2) for t in flat), mask, enable_gqa=True)
    return result.transpose(1, 2).reshape(*q.shape[:-1], -1)


def tiled(q, k, v, *additional, **window):
    return neighborhood_attention(q, k, v, *window.values(), None, *additional)


def against_dense(q, k, *others, **window):
    """Dense on whole tensors, so that the serial run is the reference."""
    is_sharded = any(isinstance(tensor, st.ShardTensor) for tensor in (q, k, *others))
    return (tiled if is_sharded else dense)(q, k, *others, **window)


def draw_window(draw, dims):
    sizes = [draw.randint(2, (9, 5, 3)[dims - 1]) for _ in range(dims)]
    window = {
        "kernel_size": sizes,
        "stride": [draw.choice([1, draw.randint(1, size)]) for size in sizes],
        "dilation": [draw.randint(1, 3 - dims // 3) for _ in sizes],
        "is_causal": [draw.random() < 0.3 for _ in sizes],
    }
    spare = (70, 12, 5)[dims - 1]
    return window, [size * step + draw.randint(0, spare) for size, step in zip(sizes, window["dilation"], strict=True)]


@pytest.mark.parametrize("seed", seeds(9, 90))
def test_any_window_on_any_cuts_matches_dense_masked_attention(ranks, seed):
    draw = random.Random(seed)
    window, tokens = draw_window(draw, 1 + seed % 3)
    mesh, shared, width = draw.choice([(3,), (5,), (2, 2), (2, 3)]), draw.choice([1, 2, 4]), draw.choice([3, 5])
    dims = draw.sample([*range(1, len(tokens) + 1), draw.choice([0, -2, -1])], len(mesh))

    def cut(whole):
        ends = (sorted(draw.choices(range(whole.shape[d] + 1), k=n - 1)) for d, n in zip(dims, mesh, strict=True))
        bounds = ([0, *inner, whole.shape[dim]] for inner, dim in zip(ends, dims, strict=True))
        return Sharded(
            whole, *zip(dims, ([b - a for a, b in itertools.pairwise(each)] for each in bounds), strict=True)
        )

    given = [cut(randn(2, *tokens, *last)) for last in ((4, 3), (shared, 3), (shared, width))]
    if (plain := draw.randrange(8)) < 3:
        given[plain] = given[plain].whole
    if draw.random() < 0.3:
        given += [randn(2, 3, shared, 3), randn(2, 3, shared, width)]
    ranks.assert_matches_serial(functools.partial(against_dense, **window), *given, strict=True)


def test_a_halo_taken_for_the_whole_dim_gives_the_same_windows():
    """This is what lets another library's kernel run on a shard."""
    for size, dilation, is_causal, spare in itertools.product((2, 3, 4), (1, 2), (False, True), (0, 5)):
        for stride in range(1, size + 1):
            window = Window(size * dilation + spare, size, stride, dilation, is_causal)
            whole, part = sees(*window), functools.cache(lambda length, window=window: sees(length, *window[1:]))
            for start, stop in itertools.combinations(range(window.length + 1), 2):
                low, high = window.halo(start, stop)
                local = F.pad(part(high - low)[start - low : stop - low], (low, window.length - high))
                assert low >= 0 and high <= window.length and torch.equal(local, whole[start:stop]), window


def test_plain_tensors_under_autocast():
    window = {"kernel_size": (5, 3), "stride": (1, 1), "dilation": (2, 1), "is_causal": (False, False)}
    q, k, v = (randn(1, 21, 19, 2, 8).float().requires_grad_() for _ in "qkv")
    with autocast(torch.bfloat16):
        result = tiled(q, k, v, **window)
    assert result.dtype == torch.bfloat16
    actual, expected = (
        (out.float(), *torch.autograd.grad(out.sum(), (q, k, v))) for out in (result, dense(q, k, v, **window))
    )
    torch.testing.assert_close(actual, expected, atol=0.05, rtol=0.05)


def test_only_halos_travel_and_no_window_is_unfolded(ranks):
    def body(mesh):
        q, k, v = (scattered(mesh, 1, 96, 96, 2, 32).requires_grad_() for _ in "qkv")
        with meter() as reading:
            neighborhood_attention(q, k, v, 7).sum().backward()
        return reading.sent / ((51**2 - 48**2) * 64 * 4), reading.peak / (q.nbytes / 4)

    for halos, shards in ranks.run(body, (2, 2)):
        assert halos < 4.2 and shards < 11  # Keys and values, forward and backward. Unfolded keys alone would be 49.


BAD_CALLS = {
    "cannot be larger than the input": lambda f, x: f(x, x, x, 4, dilation=2),
    "at least 2": lambda f, x: f(x, x, x, 1),
    "or 1 of them": lambda f, x: f(x, x, x, (3, 3)),
    "cannot be larger than kernel_size": lambda f, x: f(x, x, x, 3, stride=4),
    "must be a bool": lambda f, x: f(x, x, x, 3, is_causal=1),
    "same batch": lambda f, x: f(x, x[:, 1:], x[:, 1:], 3),
    "same last dim": lambda f, x: f(x, x[..., 1:], x, 3),
    "number of heads": lambda f, x: f(x, x[:, :, 1:], x[:, :, 1:], 3),
    "one floating-point dtype": lambda f, x: f(x, x.float(), x, 3),
    "or neither": lambda f, x: f(x, x, x, 3, additional_keys=x),
}


def test_bad_arguments_raise_on_every_rank(ranks):
    tokens = line(randn(1, 7, 3, 8), 1, 6, 0, 1)

    def body(mesh):
        for message, call in BAD_CALLS.items():
            with pytest.raises(ValueError, match=message):
                call(neighborhood_attention, tokens.on(mesh))
        assert_works(mesh)

    ranks.run(body, (3,))


def test_natten_refuses_the_same_arguments():
    natten = pytest.importorskip("natten")
    for call in BAD_CALLS.values():
        with pytest.raises(ValueError):
            call(natten.na1d, randn(1, 7, 3, 8))


def test_nattens_functions_and_modules_are_routed(ranks):
    """On a CPU, NATTEN itself runs forward only, through flex attention."""
    pytest.importorskip("natten")
    grid = Sharded(randn(1, 13, 9, 2, 8).float(), (1, [2, 11]))
    window = {"kernel_size": (4, 3), "stride": (2, 1), "dilation": (2, 1), "is_causal": (False, True)}

    def body(mesh):
        import natten
        from torch.nn.attention import flex_attention

        # Tracing the mask takes seconds, and changes nothing.
        untraced = mock.patch.object(flex_attention, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)
        with warnings.catch_warnings(record=True) as caught, untraced, torch.no_grad():
            torch.manual_seed(0)
            layer = st.prepare(natten.NeighborhoodAttention2D(16, 2, **window), mesh)
            with mock.patch.object(attention, "_natten", wraps=attention._natten) as kernel:
                for call in (
                    lambda x: layer(x.flatten(-2)),
                    lambda x: natten.na1d(x[:, :, 0], x[:, :, 1], x[:, :, 2], 5),
                    lambda x: natten.na3d(*[x.unflatten(2, (3, 3))] * 3, kernel_size=(3, 2, 2), scale=0.2),
                    lambda x: natten.na2d(x, x.sin(), x.cos(), **window, backend="flex-fna"),
                ):
                    assert_matches_serial(mesh, call, grid, backward=False, strict=True, stays_sharded=True)
            with pytest.raises(NotImplementedError, match="return_lse"):
                natten.na2d(*[grid.on(mesh)] * 3, 3, return_lse=True)
        remove_adapters()
        assert kernel.call_count == 1 and not [each for each in caught if "shardtensor" in str(each.message)]

    ranks.run(body, (2,))
