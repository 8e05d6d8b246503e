"""What a trace lists, against what was really sent."""

import warnings
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import Replicate, Shard

import shardtensor as st
from tests.samples import collectives, scattered
from tests.tools.jobs import marked
from tutorials import pair_model


def lines(report, kind):
    return {(row.line.partition(" in ")[0].rpartition(":")[2], row.op): row for row in report.rows if row.kind == kind}


def key(comment, op):
    return marked(comment, __file__)[1:], op


@pytest.mark.parametrize("is_inside", [False, True])
def test_each_kind_of_event_is_listed_at_its_line(ranks, is_inside):
    def work(pair):
        torch.einsum("bikd,bjkd->bijd", pair, pair).sum().backward()  # the product
        pair.detach().histc()  # the gather
        (pair @ pair.transpose(-1, -2)).sin().to_local()  # the fusion
        for width in (2**18, 2**19):
            torch.ones(width).view(2, -1).add_(1)  # the plain tensor

    def body(mesh):
        pair = scattered(mesh, 1, 70, 70, 4).requires_grad_()
        outer, inner = (st.domain_parallel(mesh), st.trace())[:: 1 if is_inside else -1]
        with warnings.catch_warnings(action="ignore"), outer as first, collectives() as sent, inner as second:
            before = (first or second).sent
            work(pair)
        assert (first or second).sent - before == sum(sent) - (0 if is_inside else before)
        return first or second

    report = ranks.run(body, (2, 2))[1]
    sent = lines(report, "collective")
    assert sent[key("the product", "einsum")].bytes and sent[key("the product", "einsum (backward)")].bytes
    assert lines(report, "gather")[key("the gather", "histc")].bytes == 70 * 70 * 4 * 4
    assert list(lines(report, "missed fusion")) == [key("the fusion", "to_local")]
    assert [(at, *row[3:]) for at, row in lines(report, "plain tensor").items()] == [
        (key("the plain tensor", "ones"), 2, 2**21, "(524288,) float32")
    ]
    assert str(report).startswith("1 gather, 1 missed fusion, 2 plain tensors, ")


def test_stored_values_are_listed_with_their_reasons_unless_small(ranks):
    def work(pair):
        stream = pair + F.layer_norm(pair, (32,)).relu()
        update = F.layer_norm(stream, (32,)).tanh()  # the norm
        update.to_local()  # the read

    def body(mesh):
        pair = scattered(mesh, 1, 192, 192, 32)
        size = pair.nbytes // 2
        with st.trace(large=size) as listed, st.trace(large=size + 1) as unlisted:
            work(pair)
        return size, listed, unlisted

    size, report, unlisted = ranks.run(body, (2,))[0]
    stored = lines(report, "stored")
    assert set(stored) == {key("the norm", "layer_norm"), key("the read", "to_local")}
    assert stored[key("the norm", "layer_norm")][3:] == (1, size, "it is the input of a normalisation")
    assert "2 stored values" in str(report) and "it is the input of a normalisation" in str(report)
    assert not lines(unlisted, "stored")


def test_one_rank_may_trace_alone_and_nothing_changes(ranks):
    def body(mesh):
        model = st.prepare(pair_model.model(), mesh)
        sample = st.scatter_sample(pair_model.sample(9), 0, mesh, pair_model.dims)
        with st.domain_parallel(mesh), collectives() as expected_sent:
            expected = model(**sample)
        with st.domain_parallel(mesh), collectives() as sent, st.trace() if dist.get_rank() == 1 else nullcontext():
            actual = model(**sample)
        assert sent == expected_sent and torch.equal(actual.to_local(), expected.to_local())

    ranks.run(body, (2, 2))


def test_collectives_have_named_ranges_in_the_profiler(ranks):
    def body(mesh):
        x = scattered(mesh, 1, 5, 5)
        with torch.profiler.profile() as profiler:
            x.sum()  # profiled
        return sorted(event.name for event in profiler.events() if event.name.startswith("shardtensor::"))

    check, send, wait = ranks.run(body, (2,))[0]
    assert send.startswith("shardtensor::send sum at ") and send.endswith(marked("profiled"))
    assert (check, wait) == (send.replace("send", "check"), send.replace("send", "wait"))


TILED = """\
(7, 7) float32, dim 0 over "row" (5+2), dim 1 over "col" (3+0+4)
              dim 1 = 0:3    dim 1 = none   dim 1 = 3:7
            +--------------+--------------+--------------+
dim 0 = 0:5 |    rank 0    |    rank 1    |    rank 2    |
            +--------------+--------------+--------------+
dim 0 = 5:7 |    rank 3    |    rank 4    |    rank 5    |
            +--------------+--------------+--------------+"""
FLATTENED = """\
(28,) float32, dim 0 interleaved over "row" (16+12)
                               +-----------+
dim 0 = 0:4, 7:11, 14:18, ...  | ranks 0-2 |
                               +-----------+
dim 0 = 4:7, 11:14, 18:21, ... | ranks 3-5 |
                               +-----------+"""


def test_pictures_show_uneven_empty_replicated_and_interleaved_pieces(ranks):
    def body(mesh):
        tiled = st.scatter_tensor(torch.zeros(7, 7), 0, mesh, [Shard(0), Shard(1)], sizes=[[5, 2], [3, 0, 4]])
        flattened = st.scatter_tensor(torch.zeros(4, 7), 0, mesh, [Shard(1), Replicate()]).flatten()
        with collectives() as sent:
            return [st.draw_layout(x) for x in (tiled, flattened, torch.zeros(2))], sent

    assert ranks.run(body, (2, 3)) == [([TILED, FLATTENED, "(2,) float32, a plain tensor"], [])] * 6
