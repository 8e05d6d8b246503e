"""From tensors to their shards and back, below autograd. Rules and algorithms are built from these."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from shardtensor import _torch
from shardtensor._base import context as _context
from shardtensor._base.errors import ShardingError, user_line
from shardtensor._communication.movement import move
from shardtensor._layout import runs, strides
from shardtensor._layout.block import active, announce
from shardtensor._layout.domain import Domain, current
from shardtensor._layout.grid import Grid
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._tensor.shards import Shards
from shardtensor._tensor.tensor import ShardTensor


def describe(tensor: Tensor) -> str:
    layout = tensor._shards.spec.describe() if isinstance(tensor, ShardTensor) else "a plain tensor"
    return f"{tuple(tensor.shape)} {str(tensor.dtype).removeprefix('torch.')}, {layout}"


def meet(tensor: ShardTensor) -> None:
    """Tell the open block, if there is one, that an op uses this tensor."""
    shards = tensor._shards
    if active and shards.domain is not current.domain:
        active[-1].meet(shards.domain, shards.spec)


def as_sample(tensor: ShardTensor) -> ShardTensor:
    """Mark a tensor that has just been put on the mesh as a sample of its own."""
    spec = tensor._shards.spec
    tensor._shards.domain = Domain.of(spec.cuts)
    announce(spec.grid, tensor._shards.domain)
    return tensor


def is_born(tensors: Iterable[Tensor]) -> bool:
    """Whether all the sharded ones among these tensors were made from plain tensors alone."""
    return all(tensor._shards.is_born for tensor in tensors if isinstance(tensor, ShardTensor))


def grid_of(name: object, tensors: Iterable[Tensor | None]) -> Grid:
    """The grid that an op's sharded operands share, or else that of the open block, which meets them."""
    sharded = [tensor for tensor in tensors if isinstance(tensor, ShardTensor)]
    if active:
        active[-1].notice_checkpoint()
        for tensor in sharded:
            meet(tensor)
    by_grid = {tensor._shards.spec.grid: tensor for tensor in sharded}
    if len(by_grid) > 1:
        operands = "".join(f"  operand: {describe(tensor)}, on {grid.mesh}\n" for grid, tensor in by_grid.items())
        raise ShardingError(
            f"{name} has operands on different meshes\n{operands}  at {user_line()}\n"
            "Scatter them on the same mesh, or call .full_tensor() on the smaller one."
        )
    return next(iter(by_grid)) if by_grid else active[-1].grid


def spec_of(tensor: Tensor, grid: Grid) -> ShardTensorSpec:
    """A tensor's layout, with sums that are still pending. A plain tensor counts as replicated."""
    return tensor._shards.spec if isinstance(tensor, ShardTensor) else ShardTensorSpec.whole(grid, tensor.shape)


def fetch(tensor: Tensor, spec: ShardTensorSpec, order: Sequence[int] | None = None) -> Tensor:
    """This rank's shard of ``tensor`` under ``spec``; only to be read.

    If it has to be assembled, ``order`` lists its dims from outermost in memory.
    """
    order = None if order is None else tuple(order)
    if isinstance(tensor, ShardTensor):
        return tensor._shards.fetch(spec, order)
    return move(tensor, spec_of(tensor, spec.grid), spec, order) if spec.cut_axes or spec.partial else tensor


def assemble(local: Tensor, spec: ShardTensorSpec, order: Sequence[int] | None = None) -> ShardTensor:
    """The tensor whose shard under ``spec`` is ``local``. It is contiguous, or dense in ``order``."""
    if local.shape != spec.local_shape:
        raise ShardingError(f"A shard of {spec} has shape {spec.local_shape} here, not {tuple(local.shape)}.")
    order = tuple(order or range(local.ndim))
    return ShardTensor(Shards(strides.in_order(local, order), spec, strides.dense_strides(spec.shape, order)))


def assemble_sum(local: Tensor, spec: ShardTensorSpec, dtype: torch.dtype | None = None) -> ShardTensor:
    """As ``assemble``, for a term of a sum over ``spec.partial``. In backward the sum may be left for later."""
    if not (_context.defers_sums() and local.is_floating_point()):
        local, spec = move(local, spec, spec.summed), spec.summed
    return assemble(local.to(dtype or local.dtype), spec)


def allocate(spec: ShardTensorSpec, factory: Callable[..., Tensor], like: Tensor) -> ShardTensor:
    return assemble(factory(spec.local_shape, dtype=like.dtype, device=like.device), spec)


def whole(tensor: Tensor) -> Tensor:
    """The whole of a tensor as a plain one. Do not write to it."""
    if not isinstance(tensor, ShardTensor):
        return tensor
    spec = tensor._shards.spec
    return fetch(tensor, ShardTensorSpec.whole(spec.grid, spec.shape))


def owned(local: Tensor, *sources: Tensor) -> Tensor:
    """``local``, copied if it shares memory with one of the tensors that it came from."""
    memory = (each for t in sources for each in (t._shards.memory if isinstance(t, ShardTensor) else [t]))
    return local.clone() if any(_torch.shares_memory(local, stored) for stored in memory) else local


def global_indices(spec: ShardTensorSpec, dim: int, device: torch.device) -> Tensor:
    """The global index of each local position along ``dim``, shaped to broadcast against the shard."""
    dim %= len(spec.shape)
    return runs.indices(spec.box()[dim], device).view([-1 if d == dim else 1 for d in range(len(spec.shape))])


def rebind(tensor: ShardTensor, to: Tensor) -> ShardTensor:
    """Point a tensor at another's data and geometry, as ``squeeze_`` and ``resize_`` do."""
    assert isinstance(to, ShardTensor)
    _torch.copy_geometry(tensor, to)
    tensor._shards = to._shards
    return tensor
