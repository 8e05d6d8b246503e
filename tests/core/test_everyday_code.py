"""Ordinary modules and idioms, with nothing but sharded inputs."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard
from torch.testing import assert_close

import shardtensor as st
from shardtensor.testing import Sharded, assert_matches_serial
from tests.samples import line, pair, randn


@pytest.mark.parametrize("is_training", [False, True])
def test_a_transformer_layer(ranks, is_training):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True).double().train(is_training)
    padding = line(torch.arange(23).expand(2, 23) > 19, 1, 9, 0, 14)
    ranks.assert_matches_serial(
        layer, line(randn(2, 23, 8), 1, 20, 3, 0), None, padding, strict=True, stays_sharded=True
    )


def test_an_optimiser_steps_a_sharded_parameter(ranks):
    def train(start, target):
        parameter = nn.Parameter(start.detach().clone())
        optimiser = torch.optim.AdamW([parameter], lr=0.1)
        for _ in range(3):
            optimiser.zero_grad()
            (parameter - target.transpose(1, 2)).square().mean().backward()
            nn.utils.clip_grad_norm_([parameter], 0.01)
            optimiser.step()
        return parameter.detach()

    ranks.assert_matches_serial(train, pair(), pair(), backward=False, strict=True, stays_sharded=True)


@pytest.mark.cpu
def test_python_idioms(ranks):
    def run(x):
        rows = [row.sum() for row in x]
        picked = list(range(9))[x[0].argmax()]
        return (
            torch.tensor([row.item() for row in rows]),
            torch.tensor(rows),
            np.asarray(x),
            len(x),
            0.5 in x,
            picked,
            sum(x),
            x.new_tensor([1, 2]),
        )

    ranks.assert_matches_serial(run, line(randn(5, 3), 0, 4, 0, 1), backward=False)


def test_a_mesh_whose_ranks_are_out_of_order_and_whose_axes_have_no_names(ranks):
    whole = randn(1, 7, 7, 3)

    def body(line):
        mesh = DeviceMesh(line.device_type, [[4, 0, 2], [1, 5, 3]])
        z = st.scatter_tensor(whole if dist.get_rank() == 2 else None, 2, mesh, [Shard(1), Shard(2)])
        row, column = z.offsets()
        local = z.to_local()
        assert_close(local, whole[:, row : row + local.shape[1], column : column + local.shape[2]])
        assert_close(
            st.materialize(st.ShardTensor.from_local(local, mesh, z.placements), dst=5),
            whole if dist.get_rank() == 5 else None,
        )
        tiles = Sharded(whole, (1, [5, 2]), (2, [3, 0, 4]))
        assert_matches_serial(mesh, lambda z: torch.einsum("bikd,bjkd->bijd", z, z.softmax(1)), tiles, strict=True)

    ranks.run(body, (6,))


def test_one_dim_over_two_axes(ranks):
    def run(x):
        if isinstance(x, st.ShardTensor):
            x = x.redistribute(placements=[Shard(0), Shard(0)])
        return torch.cdist(x, x).softmax(0), x.cumsum(0), x.max(0), x[x[:, 0] > 0], x.flip(0).T @ x

    ranks.assert_matches_serial(
        run, Sharded(randn(11, 3), (0, [5, 6]), (1, [1, 2, 0])), strict=True, stays_sharded=True
    )


def test_vmap(ranks):
    ranks.assert_matches_serial(torch.vmap(lambda row: row.sin() @ row), line(randn(5, 3), 0, 4, 1), stays_sharded=True)
