"""Arguments on awkward cuts, and ways to watch a rank."""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import shardtensor as st
from shardtensor import _torch
from shardtensor.testing import Sharded


def randn(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype)


def autocast(*args, **options):
    """For the device on which this rank makes its tensors."""
    return torch.autocast(torch.get_default_device().type, *args, **options)


def line(whole, dim, *lengths):
    return Sharded(whole, (dim, lengths))


def pair(rows=(5, 2), cols=(3, 0, 4), width=3, batch=2):
    whole = randn(batch, sum(rows), sum(rows), width)
    return Sharded(whole, (1, rows), (2, cols)) if cols else Sharded(whole, (1, rows))


def single(rows=(5, 2), width=3, batch=2):
    """On the rows of a 2-D mesh."""
    return Sharded(randn(batch, sum(rows), width), (1, rows), None)


def scattered(mesh, *shape, dims=(1, 2), dtype=torch.float32):
    """A random tensor, laid out as the library would."""
    sample = {"x": torch.randn(shape, dtype=dtype)} if dist.get_rank() == 0 else None
    return st.scatter_sample(sample, 0, mesh, {"x": dims})["x"]


def assert_works(mesh):
    assert (
        st.scatter_tensor(torch.arange(5), 0, mesh, [torch.distributed.tensor.Shard(0)] * mesh.ndim).sum().item() == 10
    )


class LocalOps(TorchDispatchMode):
    """Notes each op that computes on real shards: its name, and the shapes of its tensors."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if st.ShardTensor in types:
            return NotImplemented
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        tensors = [each for each in tree_leaves((args, result)) if isinstance(each, torch.Tensor)]
        if tensors and not (func.is_view or "empty" in name or tensors[0].is_meta):
            self.calls.append((name, [each.shape for each in tensors]))
        return result


@contextlib.contextmanager
def collectives():
    """The bytes that this rank sends in each collective."""
    sent, original = [], _torch.all_to_all

    def record(buffer, *args):
        sent.append(buffer.nbytes)
        return original(buffer, *args)

    with mock.patch.object(_torch, "all_to_all", record):
        yield sent
