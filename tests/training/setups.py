"""A small pair model, its samples, and the ways to wrap it."""

import functools
import math

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import shardtensor as st
from shardtensor._torch.mesh_groups import group_of

WIDTH, LONGEST = 4, 11
DIMS = {"tokens": (1,), "target": (1, 2)}


class Job:
    """The meshes of a job that fills the pool's mesh, whose first axis is the data axis."""

    def __init__(self, mesh):
        names = mesh.mesh_dim_names
        self.data, self.domain = mesh[names[0]], mesh[names[1:]]
        self.replica, self.replicas = self.data.get_local_rank(), self.data.size()
        self.first = int(self.domain.mesh.min())
        ranks = list(range(mesh.size()))
        self.group = group_of(ranks)
        self.everyone = DeviceMesh.from_group(self.group, mesh.device_type)

    def scatter(self, sample):
        return st.scatter_sample(sample if dist.get_rank() == self.first else None, self.first, self.domain, DIMS)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, z):
        a, b = self.up(self.norm(z)).tanh().chunk(2, -1)
        return z + self.down(torch.einsum("bikc,bjkc->bijc", a, b) / z.shape[1])


class Model(nn.Module):
    """Its parameters meet sharded tensors, replicated ones and plain ones."""

    def __init__(self, recompute=None):
        super().__init__()
        self.embed, self.blocks, self.head = nn.Embedding(5, WIDTH), nn.ModuleList([Block()]), nn.Linear(WIDTH, 3)
        self.table = nn.Parameter(torch.randn(LONGEST, WIDTH))
        self.temperature = nn.Parameter(torch.ones(1))
        self.recompute = recompute

    def forward(self, tokens, target):
        x = self.embed(tokens) + self.table[: tokens.shape[1]]
        z = x[:, :, None] * x[:, None]
        for block in self.blocks:
            z = block(z) if self.recompute is None else checkpoint(block, z, use_reentrant=self.recompute)
        return F.cross_entropy(self.head(z).flatten(0, 2), target.flatten()) * self.temperature.exp().sum()


def build(kind=Model, dtype=torch.float64, **options):
    torch.manual_seed(0)
    return kind(**options).to(dtype)


def sample(number):
    """Some are shorter than a domain has ranks, and consecutive ones differ in length."""
    generator, length = torch.Generator().manual_seed(number), (7, 2, 11, 7, 5)[number % 5]
    tokens = torch.randint(5, (1, length), generator=generator, device="cpu").to(torch.get_default_device())
    return {"tokens": tokens, "target": (tokens[:, :, None] + tokens[:, None]) % 3}


def shard_table(model, job):
    placements = [Shard(0)] * job.domain.ndim
    model.table = nn.Parameter(st.scatter_tensor(model.table.detach(), job.first, job.domain, placements))
    return model


def fsdp(model, mesh, **options):
    for part in (*model.blocks, model):
        fully_shard(part, mesh=mesh, **options)
    return model


WRAPPERS = {
    "fsdp over data": lambda model, job, **options: fsdp(model, job.data, **options),
    "fsdp over all": lambda model, job, **options: fsdp(model, job.everyone, **options),
    "ddp over data": lambda model, job, **options: DistributedDataParallel(
        model, process_group=job.data.get_group(), **options
    ),
    "ddp over all": lambda model, job, **options: DistributedDataParallel(model, process_group=job.group, **options),
}


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor | st.ShardTensor) else tensor


def assert_same_weights(model, expected, gradients=False, **tolerances):
    for (name, ours), theirs in zip(model.named_parameters(), expected, strict=True):
        ours = whole(ours.grad if gradients else ours)
        torch.testing.assert_close(ours, theirs, msg=lambda text, name=name: f"{name}: {text}", **tolerances)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.5)


@functools.cache
def one_process(steps, batch, make_optimiser=sgd, clip=math.inf):
    """The loss of each sample, and the final weights."""
    model, losses = build(), []
    optimiser = make_optimiser(model.parameters())
    for step in range(steps):
        losses += [model(**sample(step * batch + i)) for i in range(batch)]
        optimiser.zero_grad()
        (sum(losses[-batch:]) / batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimiser.step()
    return torch.stack(losses).detach(), [parameter.detach() for parameter in model.parameters()]


def gradients_of(numbers, model=None):
    """Of the mean loss of these samples, in one process."""
    model = model or build()
    (sum(model(**sample(number)) for number in numbers) / len(numbers)).backward()
    return [parameter.grad for parameter in model.parameters()]
