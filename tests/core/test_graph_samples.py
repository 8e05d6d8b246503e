"""Samples that are graphs of PyTorch Geometric."""

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import shardtensor as st
from tests.samples import randn


def test_a_graph_of_pytorch_geometric_is_scattered_and_gathered(ranks):
    geometric = pytest.importorskip("torch_geometric.data")
    graph = geometric.Data(x=randn(5, 3), edge_index=torch.randint(5, (2, 9)), y=torch.ones(1), name="water")
    typed = geometric.HeteroData({"atom": {"x": graph.x}, ("atom", "to", "atom"): {"edge_index": graph.edge_index}})

    def body(mesh):
        for sample in (graph, geometric.Batch.from_data_list([graph, graph]), typed):
            ours = st.scatter_sample(None if dist.get_rank() else sample, 0, mesh, {"x": (0,), "edge_index": (1,)})
            assert isinstance(ours, geometric.HeteroData if sample is typed else geometric.Data)
            assert (ours.num_nodes, ours.num_edges) == (sample.num_nodes, sample.num_edges)
            assert isinstance(ours.node_stores[0].x, st.ShardTensor)
            assert type(sample.node_stores[0].x) is torch.Tensor
            whole = st.materialize(ours)
            assert_close(whole.node_stores[0].x, sample.node_stores[0].x)
            assert_close(whole.edge_stores[0].edge_index, sample.edge_stores[0].edge_index)

    ranks.run(body, (2,))
