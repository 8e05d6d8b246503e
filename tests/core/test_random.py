import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from scipy import stats
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import shardtensor as st
from tests.meter import meter
from tests.samples import collectives, pair, scattered


def draws(z):
    return {
        "uniform": torch.rand_like(z),
        "normal": torch.randn_like(z),
        "exponential": torch.empty_like(z).exponential_(2),
        "integers": torch.randint_like(z, 3, 9),
        "dropout": F.dropout(torch.ones_like(z), 0.25),
        "fused dropout": torch.native_dropout(torch.ones_like(z), 0.25, True)[0],
        "bernoulli": torch.bernoulli(torch.full_like(z, 0.1)),
        "truncated": torch.nn.init.trunc_normal_(torch.empty_like(z), a=-1, b=1),
        "shared by rows": F.dropout2d(torch.ones_like(z), 0.5),
    }


@pytest.fixture(scope="module")
def drawn(ranks):
    def body(mesh):
        z = scattered(mesh, 1, 67, 67, 8)
        torch.manual_seed(dist.get_rank())  # The first rank's seed is the one that counts.
        return st.materialize(draws(z))

    return [result for shape in [(1,), (3,), (2, 3)] for result in ranks.run(body, shape)]


def test_results_depend_on_neither_the_mesh_nor_the_rank(drawn):
    assert_close(drawn[1:], drawn[:1] * 9, rtol=0, atol=0)


def test_distributions(drawn):
    values = {name: tensor.flatten() for name, tensor in drawn[0].items()}
    laws = {
        "uniform": stats.uniform(),
        "normal": stats.norm(),
        "exponential": stats.expon(scale=0.5),
        "truncated": stats.truncnorm(-1, 1),
    }
    for name, law in laws.items():
        assert stats.kstest(values[name], law.cdf).pvalue > 1e-3, name
    assert values["integers"].unique().tolist() == [3, 4, 5, 6, 7, 8]
    for name, mean in (("dropout", 1), ("fused dropout", 1), ("bernoulli", 0.1)):
        assert values[name].mean().item() == pytest.approx(mean, abs=0.015)
    series = torch.stack([values["uniform"], values["uniform"].roll(1), values["uniform"].roll(8), values["normal"]])
    assert (series.corrcoef() - torch.eye(4)).abs().max() < 0.025


def test_drawing_takes_little_more_than_the_shard(ranks):
    def body(mesh):
        z = scattered(mesh, 1, 256, 256, 64)
        with meter() as reading:
            torch.randn_like(z)
        return reading.peak / (z.nbytes / 4)

    assert max(ranks.run(body, (2, 2))) < 1.4


def test_serial_rng_replays_torchs_stream(ranks):
    ranks.assert_matches_serial(
        lambda z: (draws(z.transpose(1, 2)), torch.rand(3)), pair(), backward=False, strict=True
    )


def test_plain_draws_agree_inside_domain_parallel(ranks):
    def body(mesh):
        torch.manual_seed(dist.get_rank())
        with st.domain_parallel(mesh):
            return torch.rand(3).tolist()

    first, second = ranks.run(body, (2,))
    assert first == second


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_draws_the_same_even_after_the_block_has_ended(ranks, reentrant):
    def body(mesh):
        z = scattered(mesh, 1, 9, 9, 2).requires_grad_()
        with st.domain_parallel(mesh):
            result = checkpoint(lambda z: F.dropout(z, 0.5) * torch.rand(z.shape), z, use_reentrant=reentrant)
        result.sum().backward()
        assert_close((z.grad * z).full_tensor(), result.full_tensor())

    ranks.run(body, (2, 2))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("serial_rng", [False, True])
def test_a_checkpointed_draw_is_replayed_for_a_plain_loss_after_its_block(ranks, reentrant, serial_rng):
    def body(mesh):
        z = scattered(mesh, 1, 9, 9, 2).requires_grad_()

        def noisy(z):
            return F.dropout(z, 0.5) * torch.rand(1, 9, 9, 2)

        with st.domain_parallel(mesh, serial_rng=serial_rng):
            out = checkpoint(lambda z: checkpoint(noisy, z, use_reentrant=reentrant), z, use_reentrant=reentrant)
        out.full_tensor().sum().backward()
        assert_close(*st.materialize([z.grad * z, out]))

    ranks.run(body, (2, 2))


@pytest.mark.parametrize("width", [2, 128])
def test_inside_a_block_draws_send_nothing_and_follow_the_first_rank(ranks, width):
    sample = {"z": torch.ones(1, 47, 47, width)}

    def body(mesh):
        with st.domain_parallel(mesh):
            torch.manual_seed(dist.get_rank())  # As when each rank, or one alone, draws to read a sample.
            z = st.scatter_sample(sample, 0, mesh, {"z": (1, 2)})["z"]
            F.dropout(z, 0.5)
            with collectives() as sent:
                results = F.dropout(torch.ones_like(z), 0.5), torch.rand_like(z[:, :, :1])
        return st.materialize(results), sent

    (first, _), *others = [result for shape in [(1,), (2, 3)] for result in ranks.run(body, shape)]
    assert_close(others, [(first, [])] * 6, rtol=0, atol=0)


@pytest.mark.parametrize("width", [2, 128])
def test_a_rank_that_has_drawn_alone_inside_a_block_is_noticed(ranks, width):
    def body(mesh):
        z = scattered(mesh, 1, 47, 47, width)
        with pytest.raises(st.ShardingError, match="a random draw"), st.domain_parallel(mesh):
            torch.rand(dist.get_rank())
            F.dropout(z, 0.5)

    ranks.run(body, (2,))
