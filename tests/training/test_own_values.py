"""A checkpoint keeps what differs between ranks."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import shardtensor as st
from shardtensor import checkpoint
from tests.samples import line


def state_of(rank):
    norm = nn.BatchNorm1d(3)
    norm.running_mean += rank
    return {
        "norm": norm,
        "seen": {"count": 10 + rank, "ids": torch.arange(rank + 2), f"only {rank}": torch.tensor(rank + 0.5)},
        "same": torch.ones(50_000),
    }


def test_each_rank_gets_its_own_values_back(ranks, tmp_path):
    sample = line(torch.randn(7), 0, 4, 0, 3)

    def body(mesh):
        rank, x = mesh.get_local_rank(), sample.on(mesh)
        expected = state_of(rank)
        checkpoint.save(tmp_path, expected | {"x": x, "whole": st.materialize(x, dst=0)}, mesh=mesh)
        loaded = checkpoint.load(tmp_path, state_of(0) | {"seen": None, "x": x * 0, "whole": None}, mesh=mesh)
        assert_close(loaded["norm"].state_dict(), expected["norm"].state_dict())
        assert_close(loaded["seen"], expected["seen"])
        assert_close(loaded["x"].full_tensor(), loaded["whole"])

    ranks.run(body, (3,))
    assert sum(file.stat().st_size for file in tmp_path.glob("*/*.distcp")) < 1.5 * state_of(0)["same"].nbytes
    with pytest.warns(UserWarning, match=r"3 ranks .* different values of \['norm.running_mean', 'seen'"):
        assert_close(checkpoint.load(tmp_path)["seen"], state_of(0)["seen"])
    assert checkpoint.open_tensor(tmp_path, "shardtensor.ranks.2.norm.running_mean")[:].tolist() == [2, 2, 2]


def test_a_domain_never_gets_the_values_of_two_replicas(tmp_path):
    def work():
        st.init_meshes(1)
        checkpoint.save(tmp_path, {"count": dist.get_rank()})
        own = checkpoint.load(tmp_path)["count"]
        st.init_meshes(2)
        with pytest.warns(UserWarning, match="all get the first one's"):
            return own, checkpoint.load(tmp_path)["count"]

    assert st.launch(work, 2) == [(0, 0), (1, 0)]
