import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.testing import assert_close

import shardtensor as st
from shardtensor.testing import RankPool, Sharded
from tests.samples import assert_works, collectives, line, pair, randn

WHOLE = torch.arange(35.0).view(7, 5)


def test_pieces_of_any_size_join_and_know_their_place(ranks):
    def body(mesh):
        local = WHOLE.split([5, 0, 2])[dist.get_rank()].clone().requires_grad_()
        x = st.ShardTensor.from_local(local, mesh, [Shard(0)])
        assert isinstance(x, torch.Tensor) and not isinstance(x, DTensor)
        assert (x.shape, x.placements, x.device_mesh) == (WHOLE.shape, (Shard(0),), mesh)
        assert x.offsets() == ([0, 5, 5][dist.get_rank()],) == (x.offsets(0),)
        assert x.to_local().data_ptr() == local.data_ptr()
        assert_close(x.full_tensor(), WHOLE)
        x.full_tensor().square().sum().backward()
        assert_close(local.grad, 2 * local)

    ranks.run(body, (3,))


@pytest.mark.parametrize(
    ("placements", "sizes"),
    [
        ([Shard(2), Shard(1)], None),
        ([Shard(1), Shard(1)], None),
        ([Replicate(), Shard(-1)], [0, 3, 0]),
        ([Shard(1), Shard(2)], {"row": [0, 7], 1: [1, 1, 5]}),
        ([Shard(0), Partial()], [[2, 0], None]),
        ([Replicate(), Replicate()], None),
    ],
)
def test_redistribute_keeps_values_and_gradients(ranks, placements, sizes):
    def move(z):
        if isinstance(z, st.ShardTensor):
            z = z.redistribute(z.device_mesh, placements, sizes=sizes)
            assert z.placements == tuple(Shard(p.dim % 4) if p.is_shard() else p for p in placements)
        return z.sin() + 1

    ranks.assert_matches_serial(move, pair())


def test_pending_sums_and_averages(ranks):
    def body(mesh):
        local = torch.full((2,), dist.get_rank() + 1.0)
        total = st.ShardTensor.from_local(local.clone(), mesh, [Partial()])
        assert (total + 1).tolist() == [7, 7] and total.to_local().tolist() == local.tolist()
        total[0].add_(1)
        assert total.tolist() == [7, 6]
        assert st.ShardTensor.from_local(local, mesh, [Partial("avg")]).tolist() == pytest.approx([2, 2])

    ranks.run(body, (3,))


def test_replicas_that_use_their_pieces_differently_add_their_gradients(ranks):
    def body(mesh):
        x = st.scatter_tensor(torch.ones(2), 0, mesh, [Replicate()], requires_grad=True)
        (x.to_local(grad_placements=[Partial()]) * (dist.get_rank() + 1)).sum().backward()
        assert x.grad.to_local().tolist() == [6, 6]

    ranks.run(body, (3,))


@pytest.mark.parametrize(
    ("piece", "options", "cause"),
    [
        (lambda rank: torch.zeros(2, 3, dtype=[torch.float32, torch.float64][rank]), {}, "dtype"),
        (lambda rank: torch.zeros(2, 3 + rank), {}, "dim 1"),
        (lambda rank: torch.zeros([2] * (rank + 1)), {}, "number of dims"),
        (lambda rank: torch.zeros(2, requires_grad=bool(rank)), {}, "requires_grad"),
        (lambda rank: [torch.zeros(2), None][rank], {}, "NoneType"),
        (lambda rank: torch.zeros(2), {"global_shape": (5,)}, "global_shape"),
        (lambda rank: torch.zeros(1 + rank), {"sharding_shapes": "chunk", "global_shape": (3,)}, "torch.chunk"),
        (lambda rank: torch.zeros(2), {"sharding_shapes": {0: [(1,), (3,)]}}, "sharding_shapes"),
    ],
)
def test_pieces_that_do_not_fit_raise_on_every_rank(ranks, piece, options, cause):
    def body(mesh):
        with pytest.raises(st.ShardingError, match=cause) as caught:
            st.ShardTensor.from_local(piece(dist.get_rank()), mesh, [Shard(0)], **options)
        assert_works(mesh)
        return str(caught.value)

    assert len(set(ranks.run(body, (2,)))) == 1


def test_dtensors_convert_and_mix_in_either_order(ranks):
    def body(mesh):
        x = Sharded(WHOLE, (0, [1, 6]), (1, [5, 0, 0])).on(mesh).requires_grad_()
        d = distribute_tensor(WHOLE.cos(), mesh, [Shard(1), Shard(0)]).requires_grad_()
        assert_close(st.ShardTensor.from_dtensor(d).full_tensor(), WHOLE.cos())
        assert_close(x.to_dtensor().full_tensor(), WHOLE)
        assert_close(torch.cat([d, x]).full_tensor(), torch.cat([WHOLE.cos(), WHOLE]))
        (d * x + x * d + (d @ x.T).sum() * 0).sum().backward()
        assert isinstance(d.grad, DTensor)
        assert_close((d.grad.full_tensor(), x.grad.full_tensor()), (2 * WHOLE, 2 * WHOLE.cos()))
        target = d.detach().clone()
        target += x.detach()
        assert isinstance(target, DTensor)
        assert_close(target.full_tensor(), WHOLE.cos() + WHOLE)

    ranks.run(body, (2, 3))


def test_repr_shows_the_layout_without_communicating(ranks):
    def body(mesh):
        z = Sharded(torch.zeros(1, 7, 7), (1, [5, 2]), (2, [3, 0, 4])).on(mesh)
        with collectives() as sent:
            texts = repr(z), f"{z[:, 3]}", str(z.flatten())
        assert not sent
        return texts

    tiled, _, flat = ranks.run(body, (2, 3))[0]
    assert (
        tiled
        == 'ShardTensor((1, 7, 7) float32 on cpu, dim 1 over "row" (5+2), dim 2 over "col" (3+0+4), local (1, 5, 3))'
    )
    assert "interleaved" in flat


def test_a_flattened_tile_does_not_pass_for_consecutive_pieces(ranks):
    def body(mesh):
        flat = line(WHOLE, 1, 2, 3).on(mesh).flatten()
        with pytest.raises(st.ShardingError, match="redistribute"):
            st.ShardTensor.from_local(flat.to_local(), mesh, flat.placements)
        with pytest.raises(st.ShardingError, match="redistribute"):
            flat.offsets()
        assert_close(flat.redistribute(mesh, [Shard(0)]).to_local(), WHOLE.flatten().split([18, 17])[dist.get_rank()])

    ranks.run(body, (2,))


def test_python_values_agree_on_all_ranks(ranks):
    def body(mesh):
        x = line(WHOLE, 0, 5, 0, 2).on(mesh)
        assert x.tolist() == x.numpy(force=True).tolist() == WHOLE.tolist()
        assert (x[6, 4].item(), bool(x[0, 0]), int(x.max()), f"{x.mean():.1f}") == (34, False, 34, "17.0")
        assert torch.equal(x, WHOLE) and not torch.allclose(x, WHOLE.flip(0))

    ranks.run(body, (3,))


def test_a_reduced_value_can_be_read_by_one_rank_alone(ranks):
    def body(mesh):
        loss = line(WHOLE, 0, 5, 2).on(mesh).sum()
        return loss.item() if dist.get_rank() == 0 else None

    assert ranks.run(body, (2,)) == [595, None]


def test_deepcopy_is_independent_and_pickling_is_refused(ranks):
    def body(mesh):
        x = torch.nn.Parameter(line(WHOLE, 0, 5, 2).on(mesh))
        x.sum().backward()
        twin = copy.deepcopy(x)
        twin.data.zero_()
        assert isinstance(twin, torch.nn.Parameter) and twin.spec == x.spec
        assert (x.sum().item(), twin.sum().item(), twin.grad.sum().item()) == (595, 0, 35)
        twin.data = x.detach() * 2
        assert twin.sum().item() == 1190
        with pytest.raises(st.ShardingError, match="materialize"):
            pickle.dumps(x)

    ranks.run(body, (2,))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, torch.bfloat16, torch.float8_e4m3fn, torch.complex64])
def test_every_dtype_travels(ranks, dtype):
    def body(mesh):
        x = st.scatter_tensor(WHOLE.to(dtype), 0, mesh, [Shard(0)], sizes=[5, 0, 2])
        assert_close(x.redistribute(mesh, [Shard(1)]).full_tensor(), WHOLE.to(dtype))

    ranks.run(body, (3,))


def test_sub_meshes_work_side_by_side_and_do_not_mix():
    whole = randn(1, 5, 5, 4)

    def body(_):
        root = init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=("data", "x", "y"))
        domain, replica = root["x", "y"], root["data"].get_local_rank()
        source = domain.mesh[0, 0].item()
        z = st.scatter_sample(
            {"z": whole + replica} if dist.get_rank() == source else None, source, domain, {"z": (1, 2)}
        )["z"]
        for _ in range(1 + replica):  # The domains do not keep step with each other.
            product = torch.einsum("bikd,bjkd->bijd", z, z)
        assert_close(product.full_tensor(), torch.einsum("bikd,bjkd->bijd", whole + replica, whole + replica))
        other = st.ShardTensor.from_local(whole, root["data"], [Replicate()])
        with pytest.raises(st.ShardingError, match=r"(?s)aten.add.*different meshes.*dim 1 over.*full_tensor"):
            z + other

    with RankPool(8) as pool:
        pool.run(body, (8,))
