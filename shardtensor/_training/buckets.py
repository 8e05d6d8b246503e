"""Gradients that no wrapper reduces: they are summed in buckets while backward goes on."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

from shardtensor._base.context import local_work, thread
from shardtensor._communication.movement import start_sum
from shardtensor._layout.grid import Grid
from shardtensor._tensor.tensor import ShardTensor
from shardtensor._torch import autograd
from shardtensor._training import sums

#: By backward pass. Only autograd holds them, so a pass that fails leaves nothing behind.
_running: weakref.WeakValueDictionary[int, _Buckets] = weakref.WeakValueDictionary()


#: A lazy gradient waits for later ones, by when a pass over its layer has usually computed it: for fewer if they take
#: much memory.
_SHORT_WAIT, _LONG_WAIT = 2, 12
#: A full bucket, and the buffers in which it travels, lie on top of backward's activations.
BUCKET_BYTES = 2**21
#: A bucket has arrived by the time that this many more gradients have come, and its buffers are then freed.
_TRAVEL_TIME = 4


def _of_this_pass() -> _Buckets:
    buckets = _running.get(number := autograd.backward_pass())
    if buckets is None:
        buckets = _running[number] = _Buckets()
        autograd.after_backward(buckets.finish)
    return buckets


def add_later(leaf: Tensor, grad: ShardTensor) -> Tensor:
    """Add the finished ``grad`` to ``leaf.grad`` before backward returns. Autograd gets zeros to add meanwhile."""
    _of_this_pass().wait(leaf, grad, is_share=False)
    return torch.zeros_like(leaf)


def add_share_later(leaf: Tensor, grad: ShardTensor) -> Tensor:
    """As ``add_later``, for a wrapper that takes this rank's share, and calls ``add_waiting`` before it reads that."""
    _of_this_pass().wait(leaf, grad, is_share=True)
    return torch.zeros_like(leaf)


def add_waiting() -> None:
    """Compute the lazy gradients that are waiting."""
    for _, buckets in sorted(_running.items()):
        buckets.take_waiting(0)


def finish_all() -> None:
    """Complete every gradient that has been put off, as something is about to read it."""
    for _, buckets in sorted(_running.items()):
        buckets.finish()


def _before_read(tensor: Tensor) -> None:
    if not thread.working_locally and any(id(tensor) in buckets.unfinished for buckets in _running.values()):
        finish_all()


class _Buckets:
    """One bucket travels while the next ones fill. Every rank adds the same leaves in the same order."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[Tensor, ShardTensor, bool]] = deque()
        self._filling: dict[tuple[Grid, torch.dtype, torch.device], list[tuple[Tensor, Tensor]]] = {}
        self._bytes = self._age = 0
        self._travelling: list[tuple[list[Tensor], Callable[[], Tensor]]] = []
        #: The ids of the leaves whose ``grad`` lacks a term. A hook that reads one must get all of it.
        self.unfinished: set[int] = set()
        self._reads: autograd.GradientReads | None = None

    def wait(self, leaf: Tensor, grad: ShardTensor, is_share: bool) -> None:
        self._age += 1
        if self._age > _TRAVEL_TIME:
            self._receive()
        if not is_share:
            self.unfinished.add(id(leaf))
            self._reads = self._reads or autograd.GradientReads(_before_read)
        if grad._shards.is_lazy:
            is_large = sum(each.nbytes for _, each, _ in self._waiting) > 2 * BUCKET_BYTES
            self.take_waiting(_SHORT_WAIT if is_large else _LONG_WAIT)
            self._waiting.append((leaf, grad, is_share))
        else:
            self._add(leaf, sums.own_term(grad), grad._shards.spec.grid)

    def take_waiting(self, keep: int) -> None:
        while len(self._waiting) > keep:
            leaf, grad, is_share = self._waiting.popleft()
            with local_work(), torch.no_grad():
                if is_share:
                    assert leaf.grad is not None
                    leaf.grad.add_(sums.own_share(grad))
                else:
                    self._add(leaf, sums.own_term(grad), grad._shards.spec.grid)

    def _add(self, leaf: Tensor, term: Tensor, grid: Grid) -> None:
        self._filling.setdefault((grid, term.dtype, term.device), []).append((leaf, term))
        self._bytes += term.nbytes
        if self._bytes >= BUCKET_BYTES:
            self._receive()
            self._send()

    def finish(self) -> None:
        self.unfinished, self._reads = set(), None
        self.take_waiting(0)
        with local_work(), torch.no_grad():
            self._send()
            self._receive()

    def _send(self) -> None:
        for (grid, *_), entries in self._filling.items():
            terms = [term.reshape(-1) for _, term in entries]
            flat = torch.cat(terms) if len(terms) > 1 else terms[0]
            self._travelling.append(([leaf for leaf, _ in entries], start_sum(flat, grid)))
        self._filling, self._bytes, self._age = {}, 0, 0

    def _receive(self) -> None:
        for leaves, wait in self._travelling:
            for leaf, total in zip(leaves, wait().split([leaf.numel() for leaf in leaves]), strict=True):
                assert leaf.grad is not None
                leaf.grad.add_(total.view(leaf.shape))
        self._travelling = []
