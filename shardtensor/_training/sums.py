"""Sums of gradients over a mesh.

A wrapper that averages over ranks is handed *shares*: plain tensors whose mean over the domain is the gradient.
A finished gradient is its own share, so shares and finished gradients may be added up in any order.
"""

from __future__ import annotations

import torch
from torch import Tensor

from shardtensor._communication.exchange import Selection
from shardtensor._communication.movement import start_sum
from shardtensor._layout.grid import Grid
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._tensor.tensor import ShardTensor

#: Gradients travel in pieces of about this many bytes: enough to hide latency, and little scratch memory.
BUCKET_BYTES = 2**23


def own_term(grad: ShardTensor) -> Tensor:
    """A plain tensor of the whole shape, whose sum over all ranks of the mesh is ``grad``."""
    spec, local = grad._shards.spec, grad._shards.read()
    grid = spec.grid
    is_copy = any(at for axis, at in enumerate(grid.coordinate) if axis not in (*spec.partial, *spec.cut_axes))
    if not (is_copy or spec.cut_axes):
        return local
    term = local.new_zeros(spec.shape)
    if not is_copy and local.numel():
        Selection(spec.box(), ShardTensorSpec.whole(grid, spec.shape).box()).write(term, local)
    return term


def own_share(grad: ShardTensor) -> Tensor:
    return own_term(grad) * grad._shards.spec.grid.size


def average_(flat: Tensor, grid: Grid) -> None:
    """Replace a 1-D tensor with its mean over the mesh."""
    for piece in flat.split(BUCKET_BYTES // flat.itemsize):
        if piece.dtype == torch.float16:  # Its range may not hold the sum.
            piece.copy_(start_sum(piece / grid.size, grid)())
        else:
            torch.div(start_sum(piece, grid)(), grid.size, out=piece)
