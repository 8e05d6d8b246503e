from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Shard
from torch.testing import assert_close

import shard_utils
from shardtensor.testing import Sharded
from tests.meter import meter
from tests.samples import collectives, line, pair, randn, scattered, single
from tests.streaming.sizes import tiny_blocks

OUTGOING, INCOMING = "bikd,bjkd->bijd", "bkid,bkjd->bijd"


def in_chunks(equation, a, b, rows=3):
    dim = equation.index("i")
    return torch.cat(
        [
            torch.einsum(equation, block, b)
            for block in (a.narrow(dim, i, min(rows, a.shape[dim] - i)) for i in range(0, a.shape[dim], rows))
        ],
        1,
    )


def outer_product_in_chunks(left, right, rows=3):
    flat = right.permute(0, 2, 1, 3).flatten(2, 3)
    blocks = (left[:, i : i + rows].transpose(2, 3).flatten(1, 2) @ flat for i in range(0, left.shape[1], rows))
    width = left.shape[-1]
    return torch.cat([block.unflatten(1, (-1, width)).unflatten(-1, (-1, width)).sum((2, 4)) for block in blocks], 1)


@pytest.mark.parametrize("equation", [OUTGOING, INCOMING])
@pytest.mark.parametrize("cuts", [((5, 2), (3, 0, 4)), ((0, 7), (6, 1)), ((2, 0, 4, 1), None)])
@pytest.mark.parametrize("product", [torch.einsum, in_chunks])
def test_triangle_product_matches_serial_on_any_cuts(ranks, equation, cuts, product):
    other = pair(cuts[0][::-1], cuts[1])
    ranks.assert_matches_serial(partial(product, equation), pair(*cuts), other, strict=True, stays_sharded=True)


@pytest.mark.parametrize("name", ["channels", "summa"])
@pytest.mark.parametrize("width", [1, 8])
def test_each_schedule_is_right_when_streamed(ranks, name, width):
    def product(a, b):
        with shard_utils.contraction_schedule(name):
            return torch.einsum(INCOMING, a, b)

    operands = (pair((101, 80), (60, 0, 121), width, batch=1) for _ in "ab")
    ranks.assert_matches_serial(product, *operands, strict=True, stays_sharded=True)


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (partial(torch.einsum, "bijh,bjh->bih"), [pair(), single()]),
        (partial(torch.einsum, "...ic,...jc"), [single(), single((0, 7))]),
        (partial(torch.einsum, "biic,bjc,cd->bjd"), [pair(), single(), randn(3, 2)]),
        (partial(torch.einsum, "bijc,bijc->c"), [pair(batch=1), pair()]),
        (lambda z, s: s.mT[:, None, :1] @ z, [pair(), single()]),
        (lambda z, v: (z @ v, v @ z.mT), [pair(), randn(3)]),
        (F.linear, [pair(), randn(5, 3), randn(5)]),
        (F.linear, [line(randn(4, 7), 1, 3, 0, 4), line(randn(5, 7), 0, 1, 1, 3), randn(5)]),
        (torch.addmm, [randn(5), line(randn(4, 7), 0, 3, 1), line(randn(7, 5), 0, 1, 6)]),
        (outer_product_in_chunks, [Sharded(randn(1, 7, 5, 2), (1, [5, 2]), None) for _ in "ab"]),
    ],
)
def test_other_products(ranks, function, arguments):
    ranks.assert_matches_serial(function, *arguments, strict=True)


@pytest.mark.parametrize("equation", [OUTGOING, INCOMING])
@pytest.mark.parametrize(("shape", "forward", "both"), [((2,), 1.0, 3.0), ((2, 2), 2.0, 5.0), ((2, 3), 2.5, 6.7)])
def test_triangle_product_sends_under_three_tiles_and_holds_few(ranks, equation, shape, forward, both):
    def body(mesh):
        a, b = (scattered(mesh, 1, 96, 96, 24) for _ in "ab")
        tile = a.nbytes / mesh.size()
        with meter() as inference:
            result = torch.einsum(equation, a, b)
        assert result.placements == (Shard(1), Shard(2))[: mesh.ndim]
        with meter() as training:
            torch.einsum(equation, a.requires_grad_(), b.requires_grad_()).backward(result)
        return inference.sent / tile, training.sent / tile, inference.peak / tile

    for sent, sent_in_training, peak in ranks.run(body, shape):
        assert sent < forward + 0.05 and sent_in_training < both + 0.05 and peak < 5.1


@pytest.mark.parametrize("shape", [(3,), (2, 2)])
@pytest.mark.parametrize("loop", [partial(in_chunks, OUTGOING), partial(in_chunks, INCOMING), outer_product_in_chunks])
def test_more_chunks_cost_no_more_collectives(ranks, shape, loop):
    def body(mesh):
        is_outer = loop is outer_product_in_chunks
        a, b = (
            scattered(mesh, 1, 48, 4 if is_outer else 48, 4, dims=(1,) if is_outer else (1, 2)).requires_grad_()
            for _ in "ab"
        )
        costs = []
        for rows in (24, 4):
            with collectives() as sent:
                loop(a, b, rows=rows).sin().sum().backward()
            costs.append((len(sent), sum(sent)))
        return costs

    for few, many in ranks.run(body, shape):
        assert many == few


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
@pytest.mark.parametrize("target", ["rows", "other", "result"])
def test_a_write_between_turns_is_seen(ranks, mode, target):
    def loop(a, b):
        with getattr(torch, mode)():
            a, b, blocks = a.clone(), b.clone(), []
            for start in range(0, 7, 2):
                blocks.append(torch.einsum(OUTGOING, a[:, start : start + 2], b))
                {"rows": a, "other": b, "result": blocks[-1]}[target][..., 1:].mul_(2)
            return blocks

    ranks.assert_matches_serial(loop, pair(), pair(), backward=False)


def test_rows_that_a_loop_never_reaches_do_not_poison_gradients(ranks):
    padded = pair()
    padded.whole[:, 5:] = torch.nan
    ranks.assert_matches_serial(lambda a, b: torch.einsum(OUTGOING, a[:, :5], b), padded, pair())


def test_a_loop_sees_what_was_written_to_a_local_piece_before_it(ranks):
    def body(mesh):
        a, b = (scattered(mesh, 1, 9, 3, 2, dims=(1,)) for _ in "ab")
        before = outer_product_in_chunks(a, b)
        b.to_local().mul_(2)
        assert_close(outer_product_in_chunks(a, b).full_tensor(), 2 * before.full_tensor())

    ranks.run(body, (2,))


def test_a_loop_that_stops_early_keeps_nothing_once_its_operands_are_gone(ranks):
    def body(mesh):
        z = scattered(mesh, 1, 64, 64, 8)
        with meter() as reading:
            rows, other = z * 2, z * 3
            torch.einsum(OUTGOING, rows[:, :8], other)
            del rows, other
            torch.distributed.barrier(mesh.get_group())
        return reading.retained / z.nbytes

    assert max(ranks.run(body, (2,))) < 0.3


def with_second_derivative(a, b):
    result = torch.einsum(INCOMING, a, b)
    return result, *torch.autograd.grad(result.sin().sum(), (a, b), create_graph=True)


@pytest.mark.parametrize(("cuts", "width"), [(((5, 2), (3, 0, 4)), 27), (((2, 0, 5), None), 7)])
@pytest.mark.parametrize(
    "product",
    [
        partial(torch.einsum, OUTGOING),
        partial(in_chunks, INCOMING),
        lambda a, b: torch.einsum(OUTGOING, a[:, :5], b),
        lambda a, b: torch.einsum(OUTGOING, a.detach(), b),
        torch.no_grad()(lambda a, b: torch.einsum(OUTGOING, a, b)),
        with_second_derivative,
    ],
)
def test_a_product_in_stages_matches_serial(ranks, product, cuts, width):
    def staged(a, b):
        with tiny_blocks(), shard_utils.contraction_schedule("channels"):
            return product(a, b)

    ranks.assert_matches_serial(staged, pair(*cuts, width), pair(*cuts, width), strict=True, stays_sharded=True)


@pytest.mark.parametrize(("name", "shape"), [("channels", (3,)), ("summa", (2, 2))])
def test_the_next_block_travels_while_one_is_multiplied(ranks, name, shape):
    def body(mesh):
        a, b = (scattered(mesh, 1, 96, 96, 24) for _ in "ab")
        sent_before, einsum = [], torch.einsum

        def watched(equation, left, right):
            sent_before.append(len(sent))
            return einsum(equation, left, right)

        spy = mock.patch.object(torch, "einsum", watched)
        with tiny_blocks(), shard_utils.contraction_schedule(name), spy, collectives() as sent, meter() as reading:
            result = einsum(OUTGOING, a, b)
        assert_close(result.full_tensor(), einsum(OUTGOING, a.full_tensor(), b.full_tensor()), rtol=1e-4, atol=1e-4)
        return sent_before, reading.peak / (a.nbytes / mesh.size())

    for sent_before, peak in ranks.run(body, shape):
        # Both operands of two blocks have left before the first product.
        assert len(sent_before) >= 8 and sent_before[0] == 4 and peak < 3


def test_the_peak_of_a_pipeline_is_the_same_on_every_run(ranks):
    def body(mesh):
        a, peaks = scattered(mesh, 1, 96, 96, 24), set()
        for _ in range(20):
            with tiny_blocks(), shard_utils.contraction_schedule("summa"), meter() as reading:
                torch.einsum(OUTGOING, a, a)
            peaks.add(reading.peak)
        assert len(peaks) == 1, peaks

    ranks.run(body, (2, 2))


def test_the_matrix_products_of_a_triangle_copy_nothing(ranks):
    def body(mesh):
        a, b = (scattered(mesh, 2, 24, 24, 6).requires_grad_() for _ in "ab")
        with shard_utils.contraction_schedule("channels"), torch.profiler.profile() as profile:
            for equation in (OUTGOING, INCOMING):
                torch.einsum(equation, a, b).backward(a.detach())

        def names(event):
            return [event.name, *(name for child in event.cpu_children for name in names(child))]

        inside = [name for event in profile.events() if event.name == "aten::einsum" for name in names(event)]
        return inside.count("aten::bmm"), inside.count("aten::copy_")

    assert ranks.run(body, (3,)) == [(6, 0)] * 3
