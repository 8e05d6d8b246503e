"""Weights sharded by FSDP2 or by ``parallelize_module``, against one process."""

import copy
import itertools
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

import shardtensor as st
from shardtensor._layout.grid import Grid
from tests.samples import assert_works

LENGTH, WIDTH = 7, 12


class Block(nn.Module):
    """Attention with a pair bias that is made from nothing, then a pair output."""

    def __init__(self):
        super().__init__()
        self.query, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.pair = nn.Linear(WIDTH, 2)  # fewer rows than ranks

    def forward(self, x):
        q, v = (layer(x).unflatten(-1, (-1, 2)).transpose(1, 2) for layer in (self.query, self.value))
        logits = q @ q.mT + torch.eye(LENGTH, dtype=x.dtype)
        x = x + self.out((logits.softmax(-1) @ v).transpose(1, 2).flatten(2))
        return self.pair(x[:, :, None] * x[:, None]).tanh()


class Model(nn.Module):
    def __init__(self, recompute=False):
        super().__init__()
        self.embed, self.block, self.recompute = nn.Embedding(5, WIDTH), Block(), recompute

    def forward(self, tokens):
        x = self.embed(tokens)
        return (checkpoint(self.block, x, use_reentrant=False) if self.recompute else self.block(x)).sin()


def flat(mesh):
    if mesh.ndim == 1:
        return mesh
    return DeviceMesh.from_group(Grid.of(mesh).group, mesh.device_type)


def with_fsdp(model, mesh):
    for part in (model.block, model):
        fully_shard(part, mesh=mesh)


def with_tensor_parallel(model, mesh):
    plan = {
        "embed": RowwiseParallel(input_layouts=Replicate()),
        "block.query": ColwiseParallel(),
        "block.value": ColwiseParallel(),
        "block.out": RowwiseParallel(),
        "block.pair": ColwiseParallel(),
    }
    parallelize_module(model, mesh, plan)


def whole(tensor):
    return st.ShardTensor.from_dtensor(tensor).full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_trains_like_one_process(mesh, set_up, sharded, inside, recompute=False):
    torch.manual_seed(0)
    model, tokens = Model(recompute).double(), torch.randint(5, (2, LENGTH))
    serial = copy.deepcopy(model)
    set_up(model)
    given = st.scatter_sample({"tokens": tokens}, 0, mesh, {"tokens": (1,)})["tokens"]
    optimisers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, serial)]
    for _ in range(2):
        expected = serial(tokens)
        expected.square().mean().backward()
        with st.domain_parallel(mesh) if inside else nullcontext():
            actual = model(given if sharded else tokens)
            actual.square().mean().backward()
        assert isinstance(actual, st.ShardTensor) == (sharded or inside)
        torch.testing.assert_close(st.materialize(actual), expected)
        for ours, theirs in zip(model.parameters(), serial.parameters(), strict=True):
            assert isinstance(ours.grad, DTensor) == isinstance(ours, DTensor)
            torch.testing.assert_close(whole(ours.grad), theirs.grad)
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()


SET_UPS = {
    "fsdp": lambda model, mesh: with_fsdp(model, flat(mesh)),
    "fsdp, prepare": lambda model, mesh: (with_fsdp(model, flat(mesh)), st.prepare(model, mesh)),
    "prepare, fsdp": lambda model, mesh: (st.prepare(model, mesh), with_fsdp(model, flat(mesh))),
    "tensor parallel, prepare twice": lambda model, mesh: (
        with_tensor_parallel(model, flat(mesh)),
        st.prepare(st.prepare(model, mesh), mesh),
    ),
}


@pytest.mark.parametrize("shape", [(3,), (2, 2)], ids=str)
@pytest.mark.parametrize("name", SET_UPS)
def test_values_and_gradients_equal_those_of_one_process(ranks, name, shape):
    def check(mesh):
        for sharded, inside in itertools.product((False, True), repeat=2):
            recompute = sharded and inside
            assert_trains_like_one_process(mesh, lambda model: SET_UPS[name](model, mesh), sharded, inside, recompute)

    ranks.run(check, shape)


def test_weights_may_be_sharded_over_one_axis_of_the_domain(ranks):
    def check(mesh):
        for shard in (lambda m: with_fsdp(m, mesh), lambda m: with_tensor_parallel(m, mesh["col"])):
            assert_trains_like_one_process(mesh, lambda m, shard=shard: (shard(m), st.prepare(m, mesh)), True, True)

    ranks.run(check, (2, 2))


@pytest.mark.parametrize("tensor_parallel", [False, True])
def test_gradients_are_averaged_over_samples_and_not_over_the_domain(ranks, tensor_parallel):
    def check(mesh):
        data, domain = mesh["row"], mesh["col"]
        torch.manual_seed(0)
        model, tokens = Model().double(), torch.randint(5, (2, LENGTH))
        serial = copy.deepcopy(model)
        if tensor_parallel:
            with_tensor_parallel(model, domain)
        with_fsdp(model, data if tensor_parallel else flat(mesh))
        st.prepare(model, domain)
        sample = {"tokens": tokens[data.get_local_rank(), None]}
        sample = st.scatter_sample(sample, int(domain.mesh[0]), domain, {"tokens": (1,)})
        with st.domain_parallel(domain):
            model(**sample).mean().backward()
        serial(tokens).mean().backward()
        for ours, theirs in zip(model.parameters(), serial.parameters(), strict=True):
            torch.testing.assert_close(whole(ours.grad), theirs.grad)

    ranks.run(check, (2, 2))


def test_prepare_equalises_pieces_that_the_whole_domain_shares_and_refuses_other_replicas_that_differ(ranks):
    def check(mesh):
        torch.manual_seed(dist.get_rank())
        over_data = st.prepare(fully_shard(nn.Linear(4, 4), mesh=mesh["row"]), mesh["col"])
        with pytest.raises(st.ShardingError, match="same piece of weight have different values"):
            st.prepare(fully_shard(nn.Linear(4, 4), mesh=mesh), mesh)
        return over_data.weight.to_local().detach()

    pieces = ranks.run(check, (2, 2))
    assert torch.equal(pieces[0], pieces[1]) and torch.equal(pieces[2], pieces[3])
    assert not torch.equal(pieces[0], pieces[2])


def test_what_cannot_be_right_is_refused_on_every_rank(ranks):
    def check(mesh):
        domain = mesh["col"]
        x = st.scatter_tensor(torch.randn(LENGTH, 4), int(domain.mesh[0]), domain, [Shard(0)])
        with pytest.raises(st.ShardingError, match="after parallelize_module"):
            parallelize_module(nn.Linear(4, 4), domain, ColwiseParallel())(x)
        with pytest.raises(st.ShardingError, match="parallel style"):
            st.prepare(parallelize_module(nn.LayerNorm(4), domain, SequenceParallel()), domain)
        with pytest.raises(st.ShardingError, match="parallel style"):
            st.prepare(parallelize_module(nn.Linear(4, 4), domain, ColwiseParallel(input_layouts=Shard(0))), domain)
        with pytest.raises(st.ShardingError, match="do not share a sample"):
            st.prepare(parallelize_module(nn.Linear(4, 4), mesh["row"], ColwiseParallel()), domain)
        with pytest.raises(st.ShardingError, match="CPUOffloadPolicy"):
            st.offload(fully_shard(nn.Linear(4, 4), mesh=domain), "cpu")
        with pytest.raises(st.ShardingError, match="CPUOffloadPolicy"):
            fully_shard(st.offload(nn.Linear(4, 4), "cpu"), mesh=domain)(x)
        assert_works(mesh)

    ranks.run(check, (2, 2))


def test_the_buffers_of_fsdp_and_dtensor_are_never_born_sharded(ranks):
    def check(mesh):
        torch.manual_seed(0)
        serial, x = nn.Linear(512, 1023, bias=False), torch.randn(2, 512)
        # As long as FSDP's padded shard is wide, and as its gathered buffer is long.
        sample = {"a": torch.zeros(512), "b": torch.zeros(1024 * 512)}
        st.scatter_sample(sample, 0, mesh, dict.fromkeys(sample, (0,)))
        model = copy.deepcopy(serial)
        with st.domain_parallel(mesh):
            assert isinstance(torch.zeros(512, 512), st.ShardTensor)
            fully_shard(model, mesh=mesh)(x).sin().sum().backward()
            grad = model.weight.grad.full_tensor()
            zeros = torch.distributed.tensor.zeros(1024, 512, device_mesh=mesh, placements=[Shard(0)])
        serial(x).sin().sum().backward()
        torch.testing.assert_close(grad, serial.weight.grad)
        assert type(grad) is type(zeros.to_local()) is torch.Tensor

    ranks.run(check, (2,))


def test_an_unprepared_tensor_parallel_layer_is_refused_inside_domain_parallel(ranks):
    def check(mesh):
        layers = {nn.Linear(4, 4): torch.ones(3, 4), nn.Embedding(4, 4): torch.tensor([1])}
        for layer, x in layers.items():
            parallelize_module(layer, mesh, ColwiseParallel())
            for mode in (torch.enable_grad, torch.inference_mode):
                with mode(), st.domain_parallel(mesh), pytest.raises(st.ShardingError, match="after parallelize"):
                    layer(x)

    ranks.run(check, (2,))
