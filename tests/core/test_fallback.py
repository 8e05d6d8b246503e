import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard

import shardtensor as st
from tests.samples import assert_works, line, pair, randn, scattered


def test_an_op_without_a_rule_is_right_and_sharded_again(ranks):
    ranks.assert_matches_serial(lambda z: z.renorm(2, 1, 1.0), pair(), stays_sharded=True)


def test_a_large_result_of_another_length_is_sharded_again(ranks):
    x = line(randn(1, 600, 600), 1, 500, 100)
    ranks.assert_matches_serial(lambda x: torch.avg_pool1d(x.mT, 2), x, backward=False, stays_sharded=True)


def test_in_place_out_and_data_dependent_variants(ranks):
    def run(x):
        resized, cast, summed = x.new_empty(0), torch.empty_like(x, dtype=torch.float32), x.new_empty(0)
        torch.linalg.matrix_power(x, 2, out=resized)
        torch.add(x, 1, out=cast)
        torch.sum(x, 0, out=summed)
        return (
            resized,
            cast,
            summed,
            x.clone().renorm_(2, 0, 1.0),
            x.round().unique(return_counts=True),
            x.clone().t_().unsqueeze_(0),
        )

    ranks.assert_matches_serial(run, line(randn(5, 5), 0, 4, 0, 1), backward=False)


def _gather_warning(mesh):
    large, small = scattered(mesh, 1, 256, 256, 8), scattered(mesh, 1, 9, 9)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        small.histc()
        large.histc()
    (warning,) = caught
    assert warning.category is st.GatherWarning and warning.filename == __file__
    return str(warning.message)


def test_a_large_gather_warns_at_the_users_line_and_a_small_one_is_silent(ranks):
    message = ranks.run(_gather_warning, (2, 2))[0]
    assert "aten.histc has no sharded rule" in message and "2.0 MiB" in message
    assert 'dim 1 over "row" (128+128)' in message


def _gather_strictly(mesh):
    z = scattered(mesh, 1, 9, 9)
    with st.domain_parallel(mesh, strict=True):
        with pytest.raises(
            st.ShardingError, match=r"(?s)cdist_forward needs dim 2 whole.*test_fallback.py:\d+.*redistribute"
        ):
            torch.cdist(z, z, p=1)
        with pytest.raises(st.ShardingError, match=r"aten\.histc"):
            z.histc()
        z.sort(1), z.sum((1, 2)).histc()
    assert_works(mesh)


def test_strict_refuses_to_gather(ranks):
    ranks.run(_gather_strictly, (2, 2))


def test_writing_a_sharded_value_into_a_large_plain_tensor_is_refused(ranks):
    def body(mesh):
        z = scattered(mesh, 1, 256, 256, 8)
        with pytest.raises(st.ShardingError, match=r'(?s)aten.add_.*a plain tensor.*dim 1 over "row".*domain_parallel'):
            torch.zeros(z.shape).add_(z)
        small = torch.zeros(2, 256)
        small[1] = z[0, :, 0, 0]
        assert type(small) is torch.Tensor and torch.equal(small[1], z.full_tensor()[0, :, 0, 0])

    ranks.run(body, (2,))


def test_a_solver_that_differs_or_fails_on_one_rank_leaves_all_agreeing(ranks):
    def body(mesh):
        # Replicas that have drifted apart stand in for a device that converges differently.
        matrix = torch.eye(3) * (1 + dist.get_rank())
        values = torch.linalg.svdvals(st.ShardTensor.from_local(matrix, mesh, [Replicate()])).to_local()
        matrix[0, 0] = torch.nan if dist.get_rank() == 1 else 1
        with pytest.raises(torch.linalg.LinAlgError):
            torch.linalg.svd(st.ShardTensor.from_local(matrix, mesh, [Replicate()]))
        assert_works(mesh)
        return values.tolist()

    assert ranks.run(body, (3,)) == [[1, 1, 1]] * 3


BAD_CALLS = {
    "shapes": lambda x, i: x + x[:3],
    "dim": lambda x, i: x.sum(4),
    "view": lambda x, i: x.T.view(-1),
    "matmul": lambda x, i: x @ x,
    "dtype": lambda x, i: i.softmax(1),
    "cast": lambda x, i: i.add_(0.5),
    "index": lambda x, i: x[i[:, 0]],
    "gather": lambda x, i: x.gather(1, i),
    "embedding": lambda x, i: torch.nn.functional.embedding(i, torch.zeros(9, 2)),
    "one_hot": lambda x, i: torch.nn.functional.one_hot(i, 9),
    "class": lambda x, i: torch.nn.functional.cross_entropy(x, i[:, 0]),
    "division": lambda x, i: i // (i - 9),
    "overlap": lambda x, i: x[1:].copy_(x[:-1]),
    "expanded": lambda x, i: x[:, :1].expand(-1, 3).add_(1),
}


@pytest.mark.parametrize("name", BAD_CALLS)
def test_what_torch_rejects_raises_the_same_type_on_every_rank(ranks, name):
    x, index = torch.zeros(5, 2), torch.tensor([[0], [1], [0], [1], [9]])  # Only the last rank sees the bad value.
    with pytest.raises(Exception) as serial:
        BAD_CALLS[name](x, index)
    expected = serial.type

    def body(mesh):
        with pytest.raises(expected):
            BAD_CALLS[name](*(st.scatter_tensor(t, 0, mesh, [Shard(0)], sizes=[4, 0, 1]) for t in (x, index)))
        assert_works(mesh)

    ranks.run(body, (3,))
