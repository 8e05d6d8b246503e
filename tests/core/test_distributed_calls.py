"""``torch.distributed`` calls on ShardTensors give what they give on whole, plain tensors, or are refused."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.testing import assert_close

import shardtensor as st
from shardtensor._layout.grid import Grid
from tests.meter import meter
from tests.samples import assert_works, line


def finished(work, result):
    work.wait()
    return result


def first(group):
    return dist.get_global_rank(group, 0)


def all_reduce(x, group):
    dist.all_reduce(x, group=group)
    return x


def all_reduce_async(x, group):
    return finished(dist.all_reduce(x, dist.ReduceOp.MAX, group, async_op=True), x)


def all_reduce_a_loss(x, group):
    return all_reduce(x.sum(), group)


def all_reduce_coalesced(x, group):
    return finished(group.allreduce_coalesced(both := [x, x[2:] * 2]), both)


def broadcast(x, group):
    dist.broadcast(x, first(group), group)
    return x


def all_gather(x, group):
    dist.all_gather(parts := [torch.zeros_like(x) for _ in range(group.size())], x, group)
    return parts


def all_gather_into_plain(x, group):
    dist.all_gather_into_tensor(out := torch.zeros(group.size() * len(x), x.shape[1]), x, group)
    return out


def functional_calls(x, group):
    return [
        functional.wait_tensor(each)
        for each in (functional.all_reduce(x, "sum", group), functional.all_gather_tensor(x, 0, group))
    ]


def functional_in_place(x, group):
    return functional.wait_tensor(torch.ops._c10d_functional.all_reduce_(x, "sum", group.group_name)), x


def reduce(x, group):
    dist.reduce(x, first(group), group=group)
    return x if group.rank() == 0 else None


def gather(x, group):
    parts = [torch.zeros_like(x) for _ in range(group.size())] if group.rank() == 0 else None
    dist.gather(x, parts, first(group), group)
    return parts


def scatter(x, group):
    dist.scatter(x, [x + rank for rank in range(group.size())] if group.rank() == 0 else None, first(group), group)
    return x


def reduce_scatter(x, group):
    dist.reduce_scatter(out := torch.zeros_like(x), [x + rank for rank in range(group.size())], group=group)
    return out


def reduce_scatter_tensor(x, group):
    dist.reduce_scatter_tensor(out := torch.zeros_like(x), torch.cat([x] * group.size()), group=group)
    return out


def all_to_all_single(x, group):
    dist.all_to_all_single(out := torch.zeros_like(x[:4]), x[:4].contiguous(), group=group)
    return out


def send_and_recv(x, group):
    if group.rank() % 2:
        return x, dist.recv(x, group=group, group_src=group.rank() - 1)
    dist.send(x, group=group, group_dst=group.rank() + 1)
    return x


def irecv_before_isend(x, group):
    receiving = dist.irecv(out := torch.zeros_like(x), group=group, group_src=group.rank() ^ 1)
    dist.isend(x, group=group, group_dst=group.rank() ^ 1).wait()
    return finished(receiving, out)


def batch_isend_irecv(x, group):
    calls = (dist.irecv, out := torch.zeros_like(x)), (dist.isend, x)
    for work in dist.batch_isend_irecv([dist.P2POp(*each, group=group, group_peer=group.rank() ^ 1) for each in calls]):
        work.wait()
    return out


SAME_RESULT = [all_reduce, all_reduce_async, all_reduce_a_loss, all_reduce_coalesced, broadcast, all_gather]
SAME_RESULT += [all_gather_into_plain, functional_calls, functional_in_place]
OWN_RESULT = [reduce, gather, scatter, reduce_scatter, reduce_scatter_tensor, all_to_all_single]
OWN_RESULT += [send_and_recv, irecv_before_isend, batch_isend_irecv]


def sample(mesh, width, cuts):
    """Each row of the mesh is a replica, with values and cuts of its own. No cuts stand for a plain tensor."""
    replica = mesh["row"].get_local_rank()
    whole = torch.arange(5.0 * width).view(5, width) % 97 * (1 + replica)
    return whole, line(whole, 0, *cuts[replica]).on(mesh["col"]) if cuts[replica] else whole.clone()


@pytest.mark.parametrize(
    ("width", "cuts"),
    [(3, [(3, 2), (3, 2)]), (3, [(5, 0), None]), (2**16, [(0, 5), (0, 5)]), (2**16, [(3, 2), (1, 4)])],
    ids=["same cuts", "a plain peer", "large", "large with other cuts"],
)
def test_calls_between_replicas_match_plain_ones(ranks, width, cuts):
    def body(mesh):
        for call in SAME_RESULT + OWN_RESULT:
            whole, x = sample(mesh, width, cuts)
            expected = call(whole, mesh.get_group("row"))
            assert_close(st.materialize(call(x, mesh.get_group("row"))), expected, msg=call.__name__)

    ranks.run(body, (2, 2))


def test_a_call_on_a_view_writes_to_its_base(ranks):
    def body(mesh):
        whole, x = sample(mesh, 3, [(3, 2), (1, 4)])
        for view in (lambda x: x[:, 1], lambda x: x[4], lambda x: x[1:].T):
            view(whole).copy_(all_reduce(view(whole).contiguous(), mesh.get_group("row")))
            all_reduce(view(x), mesh.get_group("row"))
        assert_close(x.full_tensor(), whole)

    ranks.run(body, (2, 2))


def test_calls_that_include_the_domain_match_plain_ones_or_are_refused_on_every_rank(ranks):
    def body(mesh):
        for group in (mesh.get_group("col"), Grid.of(mesh).group):
            for call in SAME_RESULT:
                whole, x = sample(mesh, 3, [(3, 2), (5, 0)])
                assert_close(st.materialize(call(x, group)), call(whole, group), msg=call.__name__)
            for call in OWN_RESULT:
                with pytest.raises(st.ShardingError, match=r"(?s)differently.*to_local"):
                    call(sample(mesh, 3, [(3, 2), (5, 0)])[1], group)
            whole, x = sample(mesh, 3, [(3, 2), (5, 0)])
            assert_close(st.materialize(reduce(x.sum(), group)), reduce(whole.sum(), group))
        assert_works(mesh)

    ranks.run(body, (2, 2))


def test_replicas_reduce_a_large_tensor_without_gathering_it(ranks):
    def body(mesh):
        whole, x = sample(mesh, 2**17, [(3, 2), (3, 2)])
        with st.domain_parallel(mesh["col"], strict=True):
            with meter() as reading:
                all_reduce(x, mesh.get_group("row"))
            with pytest.raises(st.ShardingError, match="would gather"):
                all_reduce(x, mesh.get_group("col"))
        assert reading.peak < x.nbytes / 10
        assert_close(x.full_tensor(), all_reduce(whole, mesh.get_group("row")))

    ranks.run(body, (2, 2))
