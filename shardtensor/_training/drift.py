"""Gradients that each rank computes whole, made equal to the bit, so that the copies of a weight cannot drift apart.

On a GPU, atomic adds round differently on each rank, and an optimiser such as Adam amplifies that. The ranks take the
mean, which a later sum or mean over them does not notice.
"""

from __future__ import annotations

import weakref

import torch
from torch import Tensor

from shardtensor import _torch
from shardtensor._base.context import local_work
from shardtensor._collectives import transport
from shardtensor._collectives.checksums import exact_checksum
from shardtensor._layout.block import current_block
from shardtensor._layout.grid import Grid
from shardtensor._torch import autograd
from shardtensor._training import buckets, sums


def domain_of_backward(is_on_all_ranks: bool = False) -> Grid | None:
    """The mesh whose ranks all run this pass. Outside any block, one that has not communicated may be a rank's own."""
    if block := current_block():
        return block.grid
    return transport.latest_domain() if is_on_all_ranks or transport.BackwardPass.current().has_communicated else None


class _Leaves:
    def __init__(self) -> None:
        self.grid: Grid | None = None
        self.leaves: list[Tensor] = []
        self._backward = transport.BackwardPass.current()

    def equalise(self) -> None:
        grid = self.grid or domain_of_backward(self._backward.has_communicated)
        if grid and grid.size > 1:
            buckets.finish_all()
            with local_work(), torch.no_grad():
                _equalise([leaf.grad for leaf in self.leaves if type(leaf.grad) is Tensor and leaf.numel()], grid)


#: By backward pass. Only autograd holds them.
_running: weakref.WeakValueDictionary[int, _Leaves] = weakref.WeakValueDictionary()


def equalise_later(leaf: Tensor, grid: Grid | None) -> None:
    """When backward ends, make the leaf's ``grad`` equal on the mesh, which may not be known until then."""
    waiting = _running.get(number := autograd.backward_pass())
    if waiting is None:
        waiting = _running[number] = _Leaves()
        autograd.after_backward(waiting.equalise)
    waiting.grid = waiting.grid or grid
    waiting.leaves.append(leaf)


def averaged(grad: Tensor, grid: Grid) -> Tensor:
    """The mean over the mesh, now, for a hook that may step an optimiser."""
    with local_work():
        mean = grad.clone()
        _average([mean], grid)
        return mean


def _equalise(grads: list[Tensor], grid: Grid) -> None:
    """Only gradients that differ are sent, and with deterministic kernels none does."""
    if not grads:
        return
    with _torch.unobserved():
        ours = torch.stack([exact_checksum(grad).to(grid.device) for grad in grads]).tolist()
    everyone = grid.all_objects(([(grad.shape, grad.dtype) for grad in grads], ours))
    if all(outline == everyone[0][0] for outline, _ in everyone):
        each_rank = zip(*(theirs for _, theirs in everyone), strict=True)
        differing = [grad for grad, found in zip(grads, each_rank, strict=True) if len(set(found)) > 1]
        for dtype in dict.fromkeys(grad.dtype for grad in differing):
            _average([grad for grad in differing if grad.dtype == dtype], grid)


def _average(grads: list[Tensor], grid: Grid) -> None:
    """Replace gradients of one dtype with their means, a bucket at a time."""
    bucket: list[Tensor] = []
    size = 0
    for grad in grads:
        bucket.append(grad)
        size += grad.nbytes
        if size >= sums.BUCKET_BYTES or grad is grads[-1]:
            flat = torch.cat([each.reshape(-1) for each in bucket])
            sums.average_(flat, grid)
            for each, mean in zip(bucket, flat.split([each.numel() for each in bucket]), strict=True):
                each.copy_(mean.view(each.shape))
            bucket, size = [], 0
