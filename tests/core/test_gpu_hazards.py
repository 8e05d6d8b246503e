"""What would go wrong on CUDA and NCCL only, shown on a CPU."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.autograd.profiler import profile
from torch.distributed import distributed_c10d
from torch.distributed.device_mesh import DeviceMesh
from torch.testing import assert_close

import shardtensor as st
from shardtensor._communication import movement
from shardtensor._dispatch import pieces
from shardtensor._layout import plans
from shardtensor._layout.grid import Grid
from shardtensor.testing import RankPool, Sharded, assert_matches_serial
from tests.meter import meter
from tests.samples import LocalOps, assert_works, collectives, pair, randn, scattered
from tests.streaming.sizes import tiny_blocks

aten = torch.ops.aten
NORMS = ("native_layer_norm", "native_layer_norm_backward")
ARITHMETIC = (*NORMS, "mm", "bmm", "addmm", "_softmax", "_softmax_backward_data", "sigmoid", "embedding", "cumsum")


def _layers(z, gain, weight):
    x = F.layer_norm(z, (4,), gain)
    bias = (x @ weight).softmax(-1).cumsum(-1)
    update = torch.einsum("bikd,bjkd->bijd", x.sigmoid(), z).mul_(gain)
    return update + bias.sum(-1, keepdim=True), F.embedding((z[..., 0] > 0).long(), weight), z.sum((0, 1))


@pytest.mark.parametrize("is_streamed", [False, True])
def test_no_local_call_passes_the_limits_on_elements_and_rows(ranks, is_streamed):
    z, *weights = pair((7, 2), (4, 0, 5), 4), randn(4), randn(4, 3)

    def body(mesh):
        plans.plans.clear()
        with (
            mock.patch.multiple(pieces, MOST_ELEMENTS=50, MOST_ROWS=7),
            tiny_blocks(block=2**20, stage=2**20) if is_streamed else st.streaming(False),
        ):
            assert_matches_serial(mesh, _layers, z, *weights)
            leaves = [each.requires_grad_() for each in (z.on(mesh), *weights)]
            with LocalOps() as ops:
                sum(result.sum() for result in _layers(*leaves)).backward()
        plans.plans.clear()
        return {
            (name, max(s.numel() for s in shapes), shapes[0][:-1].numel())
            for name, shapes in ops.calls
            if name in ARITHMETIC
        }

    seen = set().union(*ranks.run(body, (2, 3)))
    assert {name for name, _, _ in seen} >= {*NORMS, "bmm", "_softmax", "embedding"}
    assert [call for call in seen if call[1] > 50 or (call[0] in NORMS and call[2] > 7)] == []


def test_a_sub_mesh_gets_its_group_with_no_help_from_other_ranks():
    def body(_):
        mesh = DeviceMesh("cpu", torch.arange(4).view(2, 2))
        dist.new_group([0, 4])  # The mesh's ranks are now in different numbers of groups.
        if dist.get_rank() == 4:
            return None
        dist.group.WORLD.bound_device_id = device = torch.device("cpu", 0)  # As after NCCL's eager start-up.
        with mock.patch.object(distributed_c10d, "_get_split_source", side_effect=AssertionError("waits for rank 4")):
            assert_works(mesh)
        return dist.group.WORLD.bound_device_id == device

    with RankPool(5, timeout=60) as pool:
        assert pool.run(body, (5,)) == [True] * 4 + [None]


def test_the_library_uses_only_collectives_that_gloo_runs_on_cuda_tensors(ranks):
    def body(mesh):
        z = scattered(mesh, 1, 5, 5, 2)
        with profile() as profiler:
            z.transpose(1, 2).add(z).sum().item()
        return {event.name for event in profiler.function_events if event.name.startswith("c10d::")}

    assert ranks.run(body, (2,)) == [{"c10d::alltoall_base_", "c10d::_allgather_base_"}] * 2


@pytest.mark.parametrize(
    "cuts", [((1, (9, 0, 14)), (2, (20, 3))), ((2, (23, 0, 0)), None), ((3, (1, 1, 0)), (0, (1, 2)))]
)
def test_a_gather_in_rounds_is_right(ranks, cuts):
    x = Sharded(randn(3, 23, 23, 2), *cuts)

    def body(mesh):
        sharded = x.on(mesh)
        with mock.patch.multiple(movement, _CPU_ROUND=64, _ACCELERATOR_ROUND=64), collectives() as sent:
            wholes = [sharded.full_tensor(), sharded.flatten(1, 2).mT.full_tensor(), sharded.sum(2).full_tensor()]
        assert_close(wholes, [x.whole, x.whole.flatten(1, 2).mT, x.whole.sum(2)])
        return len(sent)

    assert min(ranks.run(body, (3, 2))) > 8


def test_gathers_and_broadcasts_take_little_more_than_their_result(ranks):
    def body(mesh):
        z, ours = (
            scattered(mesh, 1, 257, 257, 32),
            torch.full((32, 257, 257), float(dist.get_rank() + 1)).permute(1, 2, 0),
        )
        with meter() as gather:
            z.full_tensor()
        with meter() as broadcast:
            first = movement.from_first_rank(ours, Grid.of(mesh))
        assert first.stride() == ours.stride() and bool((first == 1).all())
        return gather.peak / z.nbytes, broadcast.peak / z.nbytes, broadcast.sent / z.nbytes

    gather, broadcast, sent = map(max, zip(*ranks.run(body, (2, 3)), strict=True))
    assert gather < 1.3 and broadcast < 1.5 and sent < 1.7, (gather, broadcast, sent)


@pytest.mark.parametrize("name", ["mm", "bmm", "addmm", "baddbmm"])
def test_products_with_an_out_dtype_stay_sharded(ranks, name):
    batch = (2,) * name.startswith("b")
    left, right, bias = (randn(*batch, *shape, dtype=torch.bfloat16) for shape in ((7, 5), (5, 3), (1, 3)))
    added, factors = ([bias], {"beta": 2, "alpha": 3}) if "add" in name else ([], {})

    def body(mesh):
        x = Sharded(left, (-2, (5, 2)), (-1, (2, 0, 3))).on(mesh)
        with st.domain_parallel(mesh, strict=True):
            result = getattr(torch, name)(*added, x, right, out_dtype=torch.float32, **factors)
        expected = getattr(torch, name)(*(each.float() for each in (*added, left, right)), **factors)
        assert_close(result.full_tensor(), expected)

    ranks.run(body, (2, 3))
