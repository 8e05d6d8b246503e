"""Scalars between a DTensor's mesh and a ShardTensor's, as when gradients of both kinds are clipped to one norm."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor
from torch.distributed.tensor import DTensor

from shardtensor._tensor.tensor import ShardTensor


def across_meshes(tensors: Sequence[Tensor], written: object) -> Callable[[Tensor], Tensor] | None:
    """For operands on two meshes, where one mesh has only scalars: a function that converts those scalars."""
    ours = [tensor for tensor in tensors if isinstance(tensor, ShardTensor)]
    theirs = [tensor for tensor in tensors if isinstance(tensor, DTensor)]
    if not ours or len({tensor.device_mesh for tensor in (*ours, *theirs)}) == 1:  # type: ignore[attr-defined]
        return None
    if all(tensor.ndim == 0 and tensor is not written for tensor in ours):
        mesh = theirs[0].device_mesh
        return lambda t: DTensor.from_local(t.full_tensor(), mesh) if isinstance(t, ShardTensor) else t
    if all(tensor.ndim == 0 and tensor is not written for tensor in theirs):
        return lambda t: t.full_tensor() if isinstance(t, DTensor) else t
    return None
