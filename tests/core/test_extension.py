import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import shardtensor as st
from shardtensor.testing import RankPool, assert_matches_serial
from tests.samples import assert_works, line, pair, randn, single


def test_a_rule_for_a_custom_op(ranks):
    arguments = single(), single((1, 6))

    def body(mesh):
        @torch.library.custom_op("tests::nearest_gap", mutates_args=())
        def gap(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
            return (x[..., :, None, :] - y[..., None, :, :]).abs().amin(-1)

        gap.register_fake(lambda x, y: x.new_empty(*x.shape[:-1], y.shape[-2]))
        assert_matches_serial(mesh, gap, *arguments, backward=False)
        with pytest.raises(st.ShardingError, match="register_rule"):
            assert_matches_serial(mesh, gap, *arguments, backward=False, strict=True)
        st.register_rule(gap, "...i_,...j_->...ij")
        assert_matches_serial(mesh, gap, *arguments, backward=False, strict=True, stays_sharded=True)

    ranks.run(body, (2, 2))


def test_local_map_aligns_sums_and_differentiates(ranks):
    def kernel(z, s, weight):
        assert type(z) is type(s) is torch.Tensor
        gated = z * s[:, None] @ weight
        return gated, gated.sin().sum(2)

    mapped = st.local_map(kernel, "bij_,bj_,*->bij_,bi_")
    ranks.assert_matches_serial(mapped, pair(), single(), randn(3, 4), strict=True, stays_sharded=True)


def test_local_map_raises_on_every_rank(ranks):
    def body(mesh):
        x = line(torch.arange(5.0), 0, 4, 1).on(mesh)
        with pytest.raises(ZeroDivisionError):
            st.local_map(lambda local: local * (1 / dist.get_rank()), "i->i")(x)
        with pytest.raises(st.ShardingError, match="declares"):
            st.local_map(lambda local: local[:1], "i->i")(x)
        assert_works(mesh)

    ranks.run(body, (2,))


def test_handlers_with_physicsnemos_signatures():
    def body(mesh):
        def negate(x):
            return st.ShardTensor.from_local(-x.to_local(), x.device_mesh, x.placements)

        st.ShardTensor.register_dispatch_handler(torch.ops.aten.sin.default, negate)
        st.ShardTensor.register_function_handler(torch.tanh, lambda func, types, args, kwargs: args[0] * 3)
        x = line(torch.arange(5.0), 0, 4, 1).on(mesh).requires_grad_()
        result = x.sin() + torch.tanh(x)
        result.sum().backward()
        assert_close(st.materialize((result, x.grad)), (2 * torch.arange(5.0), torch.arange(5.0).cos() + 3))

    with RankPool(2) as pool:  # Its own, as the handlers stay registered.
        pool.run(body, (2,))


def test_a_handler_that_declines_leaves_the_call_to_the_earlier_one_and_to_the_library():
    def body(mesh):
        asked = []
        for name in ("older", "newer"):

            def decline(*_, name=name):
                asked.append(name)
                return NotImplemented

            st.ShardTensor.register_dispatch_handler(torch.ops.aten.mm.default, decline)
            st.ShardTensor.register_function_handler(torch.Tensor.tolist, decline)
        x = line(torch.ones(5, 4), 0, 4, 1).on(mesh)
        with st.domain_parallel(mesh, strict=True):
            product = torch.ops.aten.mm(x, torch.ones(4, 2))
        assert product.tolist() == [[4, 4]] * 5 and asked == ["newer", "older"] * 2

    with RankPool(2) as pool:
        pool.run(body, (2,))


def test_the_test_helper_notices_wrong_values_wrong_gradients_and_hangs():
    def sharded_only(change):
        return lambda x: change(x) if isinstance(x, st.ShardTensor) else x * 1

    with RankPool(2) as pool:
        x = line(randn(4), 0, 3, 1)
        with pytest.raises(AssertionError, match="results"):
            pool.assert_matches_serial(sharded_only(lambda x: x + 1), x)
        with pytest.raises(AssertionError, match="gradients"):
            pool.assert_matches_serial(sharded_only(lambda x: 2 * x - x.detach()), x)
        with pytest.raises(AssertionError, match=r"(?s)Ranks \[0\] gave no answer.*Rank 0 was at.* in barrier"):
            pool.run(lambda mesh: dist.get_rank() or dist.barrier(), (2,), timeout=4)
        assert pool.run(lambda mesh: dist.get_rank(), (2,)) == [0, 1]


def test_the_callers_seed_decides_each_ranks_own_draws(ranks):
    def draws(seed):
        torch.manual_seed(seed)
        return ranks.run(lambda mesh: torch.rand(()).item(), (3,))

    first, other, again = draws(1), draws(2), draws(1)
    assert first == again and len({*first, *other}) == 6


def test_an_op_with_a_rule_divides_by_the_length_of_the_whole_dim(ranks):
    x = line(randn(7), 0, 4, 0, 3)

    def body(mesh):
        @torch.library.custom_op("tests::share", mutates_args=())
        def share(x: torch.Tensor, length: int) -> torch.Tensor:
            return x / length

        share.register_fake(lambda x, length: torch.empty_like(x))
        st.register_rule(share, "...->...")
        assert_matches_serial(mesh, lambda x: share(x, len(x)), x, backward=False, strict=True)

    ranks.run(body, (3,))
