"""Tensors whose values are computed when something first reads them, which may be never."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd import Function

from shardtensor import _torch
from shardtensor._communication import opaque
from shardtensor._dispatch.viewing import state_of
from shardtensor._layout.grid import Grid
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._layout.strides import dense_strides
from shardtensor._tensor import conversion as _conversion
from shardtensor._tensor.gradients import watch
from shardtensor._tensor.shards import Shards
from shardtensor._tensor.tensor import ShardTensor
from shardtensor._torch.compiling import is_recording


class Promise(Protocol):
    def absorb(self, tensor: ShardTensor, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The result of a call on ``tensor`` if it can be had without computing that, or else NotImplemented."""


def defer(
    compute: Callable[[], Tensor], spec: ShardTensorSpec, order: Sequence[int], dtype: torch.dtype, device: torch.device
) -> ShardTensor:
    """A tensor whose shard ``compute`` returns when it is first read. All ranks then call it together."""
    shards = Shards(torch.empty(0, dtype=dtype, device=device), spec, dense_strides(spec.shape, order))
    shards.compute = compute
    if is_recording():  # A graph must know from its first pass that it may hold ordered ops.
        opaque.record(lambda _: [], shards.stored)
    return ShardTensor(shards)


def redefine(tensor: ShardTensor, compute: Callable[[], Tensor]) -> None:
    """Write to a deferred tensor that is no view, by changing how it is computed."""
    tensor._shards.compute = compute
    tensor._shards.writes += 1


def attach(tensor: ShardTensor, promise: Promise) -> ShardTensor:
    """Offer ``promise`` the calls on a deferred tensor, or on a view of one, for as long as it stays as it is."""
    tensor._promise = promise, state_of(tensor)
    return tensor


def promise_of(tensor: Tensor) -> Any:
    """The promise attached to a tensor, unless its values exist by now or its own gradient is being watched."""
    if not isinstance(tensor, ShardTensor) or not tensor._promise:
        return None
    promise, state = tensor._promise
    if not tensor._shards.root.compute:
        tensor._promise = None
        return None
    with _torch.no_function_handlers():
        is_watched = tensor.retains_grad or _torch.gradient_hooks(tensor)
        return promise if state == state_of(tensor) and not is_watched else None


class _Snapshot(Function):
    @staticmethod
    def forward(ctx: Any, tensor: ShardTensor) -> ShardTensor:
        return ShardTensor(tensor._shards.snapshot())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad


def snapshot(tensor: Tensor, grid: Grid) -> ShardTensor:
    """The present values of a tensor, safe from later writes to it. Differentiable; only to be read."""
    if not isinstance(tensor, ShardTensor):
        return _conversion.reshard(tensor, ShardTensorSpec.whole(grid, tensor.shape))
    watch(tensor)
    return _Snapshot.apply(tensor)
