"""Gradients that no wrapper reduces: they are summed in buckets while backward goes on."""

from __future__ import annotations

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from shardtensor._base.context import local_work
from shardtensor._communication.movement import start_sum
from shardtensor._layout.grid import Grid
from shardtensor._tensor.tensor import ShardTensor
from shardtensor._torch import autograd
from shardtensor._training import sums

#: By backward pass. Only autograd holds them, so a pass that fails leaves nothing behind.
_running: weakref.WeakValueDictionary[int, _Buckets] = weakref.WeakValueDictionary()


def add_later(leaf: Tensor, grad: ShardTensor) -> Tensor:
    """Add the finished ``grad`` to ``leaf.grad`` before backward returns. Autograd gets zeros to add meanwhile."""
    buckets = _running.get(number := autograd.backward_pass())
    if buckets is None:
        buckets = _running[number] = _Buckets()
        autograd.after_backward(buckets.finish)
    buckets.add(leaf, sums.own_term(grad), grad._shards.spec.grid)
    return torch.zeros_like(leaf)


class _Buckets:
    """One bucket travels while the next ones fill. Every rank adds the same leaves in the same order."""

    def __init__(self) -> None:
        self._filling: dict[tuple[Grid, torch.dtype, torch.device], list[tuple[Tensor, Tensor]]] = {}
        self._bytes = 0
        self._travelling: list[tuple[list[Tensor], Callable[[], Tensor]]] = []

    def add(self, leaf: Tensor, term: Tensor, grid: Grid) -> None:
        self._filling.setdefault((grid, term.dtype, term.device), []).append((leaf, term))
        self._bytes += term.nbytes
        if self._bytes >= sums.BUCKET_BYTES:
            self._receive()
            self._send()

    def finish(self) -> None:
        with local_work(), torch.no_grad():
            self._send()
            self._receive()

    def _send(self) -> None:
        for (grid, *_), entries in self._filling.items():
            terms = [term.reshape(-1) for _, term in entries]
            flat = torch.cat(terms) if len(terms) > 1 else terms[0]
            self._travelling.append(([leaf for leaf, _ in entries], start_sum(flat, grid)))
        self._filling, self._bytes = {}, 0

    def _receive(self) -> None:
        for leaves, wait in self._travelling:
            for leaf, total in zip(leaves, wait().split([leaf.numel() for leaf in leaves]), strict=True):
                assert leaf.grad is not None
                leaf.grad.add_(total.view(leaf.shape))
        self._travelling = []
