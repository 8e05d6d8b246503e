"""Reading and writing rows of a sharded table by index."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

import shardtensor as st
from shardtensor.testing import Sharded, assert_matches_serial
from tests.meter import meter
from tests.samples import assert_works, line, randn
from tests.seeds import seeds


def _expanded(table, index):
    return index.reshape(-1, 1).expand(-1, table.shape[1])


def _add(table, index):
    return table.index_add(0, index.flatten(), table[index.flatten()].sin())


LOOKUPS = {
    "index": lambda table, index: table[index],
    "index_select": lambda table, index: table.index_select(0, index.flatten()),
    "embedding": lambda table, index: F.embedding(index, table),
    "embedding with padding": lambda table, index: F.embedding(index, table, padding_idx=3),
    "gather": lambda table, index: table.gather(0, _expanded(table, index)),
    "batched gather": lambda table, index: table.mT[None].gather(2, _expanded(table, index).mT[None]),
    "index_add": _add,
    "scatter_add": lambda table, index: table.scatter_add(0, _expanded(table, index), table[index.flatten()]),
}


def _indices(high, *shape, low=0):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("name", LOOKUPS)
def test_lookups_match_serial(ranks, name):
    table, index = line(randn(41, 64), 0, 30, 0, 11), line(_indices(41, 23, 5), 0, 0, 9, 14)
    ranks.assert_matches_serial(LOOKUPS[name], table, index, strict=True, stays_sharded=True)


@pytest.mark.parametrize("name", LOOKUPS)
def test_only_the_distinct_rows_that_are_named_travel(ranks, name):
    def body(mesh):
        nearby = (torch.arange(0, 8000, 16)[:, None] + torch.arange(0, 40, 2)).clamp(max=7999)
        table, index = (st.scatter_tensor(t, 0, mesh, [Shard(0)]) for t in (torch.randn(8000, 64), nearby))
        with meter() as reading:
            LOOKUPS[name](table.requires_grad_(), index).sum().backward()
        return reading.sent / table.nbytes, reading.largest / table.nbytes

    for sent, largest in ranks.run(body, (4,)):
        assert sent < 0.04 and largest < 0.4


def _read_and_write(x, first, second, values):
    written = x.detach().clone()
    written[first, :, second] = values.detach()  # Some points name one place, and the last of them wins.
    return x[first, :, second], x[:, first % 3], x.index_put((first,), x[first].cos(), accumulate=True), written


@pytest.mark.parametrize("seed", seeds(4, 40))
def test_any_layouts_of_table_indices_and_values(ranks, seed):
    draw = random.Random(seed)

    def anyhow(whole):
        dims = draw.sample([*range(whole.ndim), None, None], 2)
        ends = [None if dim is None else draw.randint(0, whole.shape[dim]) for dim in dims]
        pairs = zip(dims, ends, strict=True)
        return Sharded(whole, *(None if dim is None else (dim, [end, whole.shape[dim] - end]) for dim, end in pairs))

    given = randn(9, 40, 7), _indices(9, 11, 6, low=-9), _indices(7, 6), randn(11, 6, 40)
    ranks.assert_matches_serial(_read_and_write, *map(anyhow, given))


def test_a_compiled_graph_routes_each_run_by_its_own_indices(ranks):
    table, indices = line(randn(41, 64), 0, 30, 11), _indices(41, 2, 9, 5)

    def spread(table, index):
        return table.index_put((index.flip(1),), table[index].sin(), accumulate=True)

    def body(mesh):
        compiled = torch.compile(spread, backend="aot_eager", fullgraph=True)

        def loss(table, index):
            return (compiled if isinstance(table, st.ShardTensor) else spread)(table, index).square().sum()

        for index in indices:
            assert_matches_serial(mesh, loss, table, line(index, 0, 4, 5))

    ranks.run(body, (2,))


def test_a_mesh_whose_ranks_are_out_of_order(ranks):
    table, index = Sharded(randn(41, 64), (0, [30, 11]), None), Sharded(_indices(41, 9, 5), None, (0, [2, 2, 5]))

    def body(mesh):
        assert_matches_serial(DeviceMesh(mesh.device_type, [[0, 2, 4], [1, 3, 5]]), _add, table, index)

    ranks.run(body, (6,))


@pytest.mark.parametrize("name", LOOKUPS)
@pytest.mark.cpu
def test_an_index_that_one_rank_finds_out_of_range_raises_on_all(ranks, name):
    table, index = line(randn(41, 64), 0, 30, 0, 11), line(torch.tensor([[0], [5], [41]]), 0, 1, 1, 1)

    def body(mesh):
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            LOOKUPS[name](table.on(mesh), index.on(mesh))
        assert_works(mesh)

    ranks.run(body, (3,))
