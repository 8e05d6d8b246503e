"""A lazy tensor behaves like any other, and the policy keeps what it should."""

import sys
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Shard
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import shardtensor as st
from shardtensor._lazy import blocks, programs
from shardtensor.testing import Sharded, assert_matches_serial
from tests.meter import meter
from tests.samples import autocast, collectives, pair, randn, scattered
from tests.streaming.sizes import tiny_blocks


def streamed(ranks, function, *args, shape=(2, 3), **options):
    def body(mesh):
        with tiny_blocks():
            assert_matches_serial(mesh, function, *args, **options)

    ranks.run(body, shape)


def tiles(width=4):
    return pair((5, 2), (3, 0, 4), width)


def update(z, weight):
    a, b = (F.linear(F.layer_norm(z, z.shape[-1:]), weight).sigmoid() * z).chunk(2, -1)
    return z + torch.einsum("bikd,bjkd->bijd", a, b).repeat(1, 1, 1, 2)


def test_a_hook_and_a_retained_gradient_may_come_after_the_value_was_used(ranks):
    def run(z, weight):
        hidden = F.linear(z, weight).tanh()
        loss = update(hidden, weight).sum() + hidden.sum()
        hidden.retain_grad()
        hidden.register_hook(lambda grad: 2 * grad)
        loss.backward(retain_graph=True)
        return loss, hidden.grad.clone(), *torch.autograd.grad(loss, hidden, retain_graph=True)

    streamed(ranks, run, tiles(), randn(4, 4))


@pytest.mark.parametrize("shape", [(3,), (2, 3)])
def test_a_triangle_product_of_a_value_that_is_never_stored(ranks, shape):
    def run(single, weight):
        return update(single[:, :, None] + single[:, None].cos(), weight)

    single = Sharded(randn(1, 19, 8), (1, [7, 12] if len(shape) > 1 else [7, 0, 12]), *[None] * (len(shape) - 1))
    streamed(ranks, run, single, randn(8, 8), shape=shape)


@pytest.mark.parametrize("kind", ["reentrant", "plain", "selective", "on_cpu"])
def test_saving_activations_in_other_ways(ranks, kind):
    def run(z, weight):
        z = z * 2  # Lazy in the first run, and stored by the second.
        if kind == "on_cpu":
            with torch.autograd.graph.save_on_cpu():
                return update(update(z, weight), weight)
        options = {"use_reentrant": kind == "reentrant"}
        if kind == "selective":
            saved = [torch.ops.aten.mm.default, torch.ops.aten.bmm.default, torch.ops.aten.sigmoid.default]
            options["context_fn"] = partial(create_selective_checkpoint_contexts, saved)
        return checkpoint(update, checkpoint(update, z, weight, **options), weight, **options)

    streamed(ranks, run, tiles(), randn(4, 4))


def test_a_value_keeps_the_autocast_state_of_its_line(ranks):
    def run(z, weight):
        with autocast(dtype=torch.bfloat16):
            half = F.linear(z.float(), weight.float()).sigmoid()
        full = F.linear(z.float(), weight.float())
        with autocast(dtype=torch.bfloat16):
            return half, update(full, weight.float()), full.flip(1)

    streamed(ranks, run, tiles(), randn(4, 4), rtol=0.05, atol=0.3)


@pytest.mark.cpu
def test_memory_that_other_code_holds_may_change_at_any_time(ranks):
    def body(mesh):
        buffer, weight = torch.ones(1, 6, 2), torch.ones(3, 16)
        x = st.ShardTensor.from_local(buffer, mesh, [Shard(1)])
        with tiny_blocks():
            own = x + 0
            piece = own.to_local()
            results = x @ x.mT, x[:, :, None] * own[:, None], F.linear(own.repeat(1, 1, 8), weight)
            buffer.fill_(10), piece.fill_(20), weight.numpy().fill(30)
            return [result.full_tensor().unique().tolist() for result in results]

    assert ranks.run(body, (2,)) == [[[2.0], [1.0], [16.0]]] * 2


def test_a_dropout_mask_is_the_same_lazy_or_stored(ranks):
    def body(mesh):
        z, draws = tiles().on(mesh).requires_grad_(), []
        for is_lazy in (True, False):
            with tiny_blocks(), st.streaming(is_lazy):
                torch.manual_seed(0)
                dropped = F.dropout(z, 0.5)
                assert dropped._shards.is_lazy == is_lazy
                draws.append(st.materialize([dropped, *torch.autograd.grad(dropped.sum(), z)]))
        assert_close(*draws)
        assert_close(draws[0][0], draws[0][1] * z.full_tensor())

    ranks.run(body, (2, 3))


@pytest.mark.parametrize(
    "bad",
    [
        lambda z: z + z[:, :3],
        lambda z: F.linear(z, torch.ones(3, 5, dtype=z.dtype)),
        lambda z: F.linear(z, torch.ones(3, 4, dtype=torch.half)),
        lambda z: z & z,
        lambda z: z.long().softmax(-1),
        lambda z: z.half().masked_fill(z > 0, -1e9),
        lambda z: z.long().add_(z),
        pytest.param(lambda z: F.embedding(z[..., 0].long() + 99, torch.ones(3, 2)), marks=pytest.mark.cpu),
        pytest.param(lambda z: torch.zeros_like(z).scatter_(-1, z[..., :1].long() + 99, 1.0), marks=pytest.mark.cpu),
    ],
)
def test_what_torch_refuses_is_refused_at_its_line_on_every_rank(ranks, bad):
    z = tiles()
    with pytest.raises((RuntimeError, IndexError)):
        bad(z.whole)

    def body(mesh):
        with tiny_blocks(), pytest.raises((RuntimeError, IndexError)):
            bad(z.on(mesh) * 2)

    ranks.run(body, (2, 3))


def test_a_late_error_names_the_line_that_made_the_value(ranks):
    def body(mesh):
        with tiny_blocks():
            made, line = pair((5, 2), None).on(mesh).exp(), sys._getframe().f_lineno
            made._shards.node().function = lambda _: 1 / 0  # As when memory runs out.
            with pytest.raises(ZeroDivisionError) as caught:
                (made + 1).to_local()
        assert f"{sys._getframe().f_code.co_filename}:{line}" in caught.value.__notes__[0]

    ranks.run(body, (2,))


@pytest.mark.parametrize("step", [lambda z: (z * 0.9).tanh(), lambda z: z.mul_(0.999), lambda z: z.mT[:].mT])
def test_a_long_chain_takes_work_in_proportion_to_its_length(ranks, step):
    def body(mesh):
        counts, run = [], blocks.Program.run
        for length in (300, 1200):
            steps = []
            blocks.Program.run = lambda self, values, steps=steps: steps.append(len(self.steps)) or run(self, values)
            try:
                with tiny_blocks(2**20):
                    whole = randn(1, 4, 4, 2)
                    results = [each.requires_grad_() + 0 for each in (whole.clone(), Sharded(whole, (1, [4])).on(mesh))]
                    for _ in range(length):
                        results = [step(each) for each in results]
                    results[1].sum().backward()
                    assert_close(results[1].full_tensor(), results[0])
            finally:
                blocks.Program.run = run
            counts.append(sum(steps))
        return counts

    ((short, long),) = ranks.run(body, (1,))
    assert long <= 4.5 * short


def _held(mesh, function):
    """The peak and what stays alive, in tiles of a pair tensor with 128 channels."""
    z = scattered(mesh, 1, 160, 160, 128)
    with torch.no_grad(), meter() as reading, st.domain_parallel(mesh):
        result = function(z)
        result.sum().item()
    return reading.peak / (z.nbytes / mesh.size()), reading.retained / (z.nbytes / mesh.size())


def initial_pair(z):
    position, single = torch.arange(160)[None], z[:, :, 0]
    offsets = (position[:, :, None] - position[:, None] + 32).clamp(0, 64)
    features = offsets.new_zeros(*offsets.shape, 65, dtype=z.dtype).scatter_(-1, offsets[..., None], 1)
    return (
        single[:, :, None]
        + single[:, None]
        + F.linear(features, torch.ones(128, 65))
        + F.embedding(offsets, torch.ones(65, 128))
    )


def expected_error(z):
    return F.linear(F.layer_norm(z, (128,)), torch.ones(64, 128)).softmax(-1) @ torch.ones(64, 1)


@pytest.mark.parametrize("function", [initial_pair, expected_error, partial(F.dropout, p=0.25)])
def test_cheap_values_are_never_stored(ranks, function):
    for peak, retained in ranks.run(partial(_held, function=function), (2,)):
        assert peak < 0.8 and retained < 0.1


def test_a_residual_stream_takes_the_memory_of_the_value_before_it(ranks):
    def stream(z):
        layer = nn.Sequential(nn.LayerNorm(128), nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 128))
        for _ in range(4):
            z = z + layer(z)
        return z

    assert max(peak for peak, _ in ranks.run(partial(_held, function=stream), (2,))) < 1.8


def test_with_streaming_off_every_op_runs_at_its_line(ranks):
    def body(mesh):
        q = scattered(mesh, 1, 32, 32, 2).unsqueeze(2)
        with tiny_blocks(), st.streaming(False):
            weights = (q @ q.mT + 1).softmax(-1)
            with collectives() as sent:
                weights.to_local()
            assert not sent and not any(each._shards.is_lazy for each in (weights, weights @ q, q * 2))
        return (q @ q.mT)._shards.is_lazy

    assert ranks.run(body, (2, 2)) == [True] * 4


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_parts_of_a_half_product_neither_overflow_nor_round(ranks, dtype):
    def body(mesh):
        row = torch.tensor([50.0] * 40 + [0.125] + [-50.0] * 40, dtype=dtype)[None]
        product = Sharded(row, (1, [41, 40])).on(mesh) @ torch.full((81, 2), 50.0, dtype=dtype)
        return product.tolist()

    assert ranks.run(body, (2,)) == [[[6.25, 6.25]]] * 2


def test_backward_computes_a_layer_again_only_once_however_the_loss_uses_it(ranks):
    def body(mesh):
        z = scattered(mesh, 1, 12, 12, 8).requires_grad_()
        layers = [nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 32), nn.SiLU(), nn.Linear(32, 8)) for _ in range(3)]
        st.prepare(nn.ModuleList(layers), mesh)
        with tiny_blocks(block=2**20), torch.profiler.profile() as profile:
            for layer in layers:
                z = z + layer(z)
            z.sin().mean().backward()
        return sum(event.name == "aten::linear" for event in profile.events())

    # Each layer has two products in forward, the first of them again, and two for the input's gradient.
    assert ranks.run(body, (2,)) == [3 * 5] * 2


@pytest.mark.parametrize("equation", ["bikd,bjkd->bijd", "bkid,bkjd->bijd"])
@pytest.mark.parametrize("has_bias", [False, True])
def test_the_projections_before_a_triangle_product_are_one_matrix_product(ranks, equation, has_bias):
    def run(z, weight, bias):
        a, b, *gates = F.linear(F.layer_norm(z, (4,)), weight, bias if has_bias else None).chunk(4, -1)
        return torch.einsum(equation, a * gates[0].sigmoid(), b * gates[1].sigmoid())

    args = Sharded(randn(1, 7, 7, 4), (1, [5, 2])), randn(32, 4), randn(32)

    def body(mesh):
        with tiny_blocks(), mock.patch.object(programs, "channels_first", wraps=programs.channels_first) as product:
            assert_matches_serial(mesh, run, *args)
        return {call.args[0] for call in product.call_args_list}

    assert all(4 in counts for counts in ranks.run(body, (2,)))


@pytest.mark.parametrize("shape", [(2,), (2, 2)])
def test_a_pair_tensor_is_cut_as_the_sample_is_however_its_tokens_were(ranks, shape):
    def body(mesh):
        z = scattered(mesh, 1, 40, 40, 4)
        with st.domain_parallel(mesh):
            single = Sharded(torch.ones(1, 40, 4), (1, [21, 19]), *[None] * (len(shape) - 1)).on(mesh)
            z = z * 2
            assert (single[:, :, None] + single[:, None]).spec == z.spec

    ranks.run(body, shape)


def nearest(points):
    return (points[:, :, None] - points[:, None]).square().sum(-1).topk(3, largest=False)


def test_the_nearest_points_are_found_without_storing_all_distances(ranks):
    points = randn(4, 1001, 3)

    def body(mesh):
        assert_matches_serial(mesh, nearest, Sharded(points[:, :300], (1, [0, 300]), None))
        assert_matches_serial(mesh, nearest, Sharded(points[:, :300].round(), (1, [120, 180]), None))
        sharded = st.scatter_sample({"x": points}, 0, mesh, {"x": 1})["x"]
        with st.domain_parallel(mesh), tiny_blocks(2**19), meter() as reading:
            indices = nearest(sharded).indices
        assert torch.equal(indices.full_tensor(), nearest(points).indices)
        return reading.peak / (4 * 1001**2 * 8 / 4)

    assert max(ranks.run(body, (2, 2))) < 0.5


def test_a_buffer_keeps_a_symmetric_sum_and_not_both_of_its_terms(ranks):
    def body(mesh):
        z = scattered(mesh, 1, 256, 256, 64)
        with st.domain_parallel(mesh), meter() as reading:
            buffer = z.new_zeros(3, 256, 256, 64)
            for sample in range(3):
                logits = z.sin() + sample
                buffer[sample : sample + 1] = logits + logits.transpose(1, 2)
            del logits
        whole = z.full_tensor().sin()
        assert_close(buffer[2].full_tensor(), (whole + whole.transpose(1, 2) + 4)[0])
        return reading.retained / (z.nbytes / 4)

    assert max(ranks.run(body, (2, 2))) < 3.1


def test_a_projection_of_an_outer_product_is_stored_without_a_warning(ranks):
    def body(mesh):
        m = scattered(mesh, 1, 3, 128, 8, dims=(2,))
        with st.domain_parallel(mesh), warnings.catch_warnings(action="error"), tiny_blocks(2**16):
            product = torch.einsum("bsic,bsjd->bijcd", m, m).flatten(-2)
            return (product @ torch.ones(64, 64)).to_local().shape

    assert ranks.run(body, (2,)) == [(1, 64, 128, 64)] * 2
