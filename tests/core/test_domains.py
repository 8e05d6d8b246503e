"""A block's layouts and random values follow from the tensors that it uses, whatever else was scattered."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Shard
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import shardtensor as st
from tests.samples import collectives, line, scattered

TILED = (Shard(1), Shard(2))


def tokens(mesh, length):
    return scattered(mesh, 1, length, dims=(1,))


def layout(tensor):
    return getattr(tensor, "placements", "plain")


@pytest.mark.parametrize("prepare", [lambda x: x, lambda x: x.double()], ids=["as scattered", "derived"])
def test_a_block_goes_by_the_sample_that_it_uses_and_not_by_a_prefetched_one(ranks, prepare):
    def body(mesh):
        tokens(mesh, 7)
        x = prepare(tokens(mesh, 13))
        tokens(mesh, 9)
        for _ in range(3):  # Later rounds take shortcuts.
            with st.domain_parallel(mesh):
                x * 2
                assert [layout(torch.zeros(1, n, n)) for n in (7, 13, 9)] == ["plain", TILED, "plain"]

    ranks.run(body, (2, 2))


def test_a_large_pair_is_born_sharded_even_before_its_sample_is_used(ranks):
    def body(mesh):
        tokens(mesh, 70)
        tokens(mesh, 9)
        with st.domain_parallel(mesh):
            assert layout(torch.zeros(1, 70, 70, 64)) == TILED

    ranks.run(body, (2, 2))


def test_a_block_around_a_loop_forgets_the_samples_that_are_done(ranks):
    def body(mesh):
        total = 0
        with st.domain_parallel(mesh):
            for length in (7, 9, 13):
                total = total + tokens(mesh, length).sum()
                assert [n for n in (7, 9, 13) if layout(torch.zeros(1, n, n)) == TILED] == [length]

    ranks.run(body, (2, 2))


def test_inputs_that_were_scattered_one_by_one_all_count_and_keep_their_cuts(ranks):
    def body(mesh):
        x, y = line(torch.ones(7), 0, 6, 1).on(mesh), line(torch.ones(9), 0, 2, 7).on(mesh)
        with st.domain_parallel(mesh):
            x.sum() + y.sum()
            return [torch.zeros(n, n).spec.cuts[0].lengths for n in (7, 9)]

    assert ranks.run(body, (2,)) == [[(6, 1), (2, 7)]] * 2


@pytest.mark.parametrize("shape", [(16, 16), (16, 2**15 + 1)], ids=["small", "large"])
def test_a_seed_gives_the_same_values_to_a_tensor_that_is_born_sharded_and_to_one_that_is_not(ranks, shape):
    def draws():
        return [
            torch.randn(shape),
            torch.randint(3, 9, shape),
            torch.empty(shape).exponential_(),
            torch.rand_like(torch.zeros(shape).t()),
            F.dropout(torch.ones(shape), 0.25),
            *torch.native_dropout(torch.ones(shape), 0.25, True),
            torch.bernoulli(torch.full(shape, 0.25)),
            torch.normal(torch.ones(shape), 2.0),
            torch.rand(3),
        ]

    def body(mesh):
        results = []
        for length in (16, 10):
            tokens(mesh, length)
            torch.manual_seed(0)
            with st.domain_parallel(mesh):
                drawn = draws()
            assert isinstance(drawn[0], st.ShardTensor) == (length == 16)
            results.append(st.materialize(drawn))
        assert_close(*results, rtol=0, atol=0)

    ranks.run(body, (2, 2))


def test_small_draws_agree_between_replicas_whose_generators_do_not(ranks):
    def body(mesh):
        with st.domain_parallel(mesh):
            torch.manual_seed(torch.distributed.get_rank())
            return torch.rand_like(tokens(mesh, 9)).tolist()

    first, *others = ranks.run(body, (2, 2))
    assert others == [first] * 3


@pytest.mark.parametrize("is_plain_loss", [False, True])
def test_recomputation_has_the_layouts_of_the_first_pass(ranks, is_plain_loss):
    def body(mesh):
        x, later, seen = tokens(mesh, 9).requires_grad_(), tokens(mesh, 16), []
        tokens(mesh, 5)

        def step(x):
            before, y, after = torch.ones(9, 9), x.sin(), torch.ones(9, 9)
            seen.append([layout(each) for each in (before, after, torch.ones(16, 16))])
            return y @ before @ after

        with st.domain_parallel(mesh):
            loss = checkpoint(step, checkpoint(step, x, use_reentrant=False), use_reentrant=False).sum() + later.sum()
        tokens(mesh, 16)
        (loss.full_tensor() if is_plain_loss else loss).backward()
        assert seen[2:] == seen[1::-1] and seen[0] != seen[1]

    ranks.run(body, (2,))


def test_parameters_are_never_born_sharded(ranks):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(512, 512), nn.LazyLinear(512), nn.LayerNorm(512))

    def body(mesh):
        x, expected = scattered(mesh, 512, 512, dims=(0,)), build()
        wanted = expected(x.full_tensor())
        with st.domain_parallel(mesh):
            model = build()
            result = model(x)
            for _ in range(3):
                model.extra = extra = nn.Parameter(torch.randn(512, 512) * 0.02)
                assert model.extra is extra
                assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}
            model.table = nn.Parameter(x.clone())
        assert model.table.placements == x.placements
        assert_close(result.full_tensor(), wanted, atol=1e-4, rtol=1e-4)

    ranks.run(body, (2,))


def test_a_sample_that_was_born_sharded_is_refused_with_the_remedy(ranks):
    def body(mesh):
        tokens(mesh, 9)
        with st.domain_parallel(mesh), pytest.raises(st.ShardingError, match="outside domain_parallel"):
            st.scatter_sample({"pair": torch.zeros(9, 9)}, 0, mesh, {"pair": (0, 1)})

    ranks.run(body, (2,))


def test_a_length_that_equals_a_width_gets_the_layouts_of_any_other(ranks):
    def layouts(mesh, length, width=48):
        s, z = scattered(mesh, 1, length, width, dims=(1,)), scattered(mesh, 1, length, length, width)
        weight = torch.ones(width, width)
        with st.domain_parallel(mesh):
            made = [
                F.linear(s, weight),
                s @ weight,
                s[..., :3] @ weight[:3],
                F.linear(s[..., :3], weight[:, :3]),
                F.embedding(s[..., 0].long().abs(), weight),
                s.expand(3, -1, -1) * torch.ones(3, 1, 1),
                s[:, :, None] * torch.ones(4, 1),
                s[:, :, None] + s[:, None],
                s @ s.mT,
                z @ weight,
                z.sum(2) @ weight,
                torch.einsum("bikc,bjkc->bijc", z, z),
                torch.cat([s, s]),
                torch.cat(s.chunk(2, -1), -1),
                s.new_zeros(2, length, width),
                torch.zeros(1, length, length, width),
            ]
        return [str(layout(each)) for each in made]

    def body(mesh):
        pairs = enumerate(zip(layouts(mesh, 48), layouts(mesh, 47), strict=True))
        assert not [(case, ours) for case, (ours, usual) in pairs if ours != usual]
        tokens(mesh, 200)
        with st.domain_parallel(mesh):
            assert layout(torch.zeros(1, 256, 200, 256)) == (Shard(2), torch.distributed.tensor.Replicate())

    ranks.run(body, (2, 2))


def test_the_gradient_of_a_sum_takes_the_cuts_of_its_own_operand(ranks):
    def body(mesh):
        leaves = [line(torch.ones(7, 7), dim, 5, 2).on(mesh).requires_grad_() for dim in (0, 1)]
        squares, seen = [leaf.square() for leaf in leaves], []
        for square in squares:
            square.register_hook(lambda grad: seen.append(grad.spec))
        losses = [square.sum() for square in squares]
        with collectives() as sent:
            for loss in losses:
                loss.backward()
        assert seen == [leaf.spec for leaf in leaves] and not sent

    ranks.run(body, (2,))
