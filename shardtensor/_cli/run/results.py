"""Bringing results to the first rank's host memory, with no device ever holding more than a share of one."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from shardtensor._base.trees import dotted, map_leaves, named_tensors
from shardtensor._domain.scatter import materialize
from shardtensor._layout.grid import LARGE
from shardtensor._tensor.tensor import ShardTensor

#: The most bytes that travel at once.
_PIECE = 2**26


def collect_on_host(results: Any, is_first: bool) -> Any:
    """The tree with plain tensors on the first rank's CPU, and None in their place elsewhere."""
    tensors = named_tensors(results)
    # In the order of their names, since ranks may fill a dict in different orders.
    collected = {name: _collect(tensors[name], is_first) for name in sorted(tensors)}
    return map_leaves(lambda path, leaf: collected.get(dotted(path), leaf), results)


def _collect(tensor: Tensor, is_first: bool) -> Tensor | None:
    if not isinstance(tensor, ShardTensor) or tensor.numel() * tensor.itemsize < LARGE:
        whole = materialize(tensor, dst=0)
        return whole.cpu() if is_first else None
    dim = next((dim for dim, cut in enumerate(tensor.spec.cuts) if cut), tensor.shape.index(max(tensor.shape)))
    length, size = tensor.shape[dim], tensor.numel() * tensor.itemsize
    step = max(1, length * min(_PIECE, size // tensor.spec.grid.size) // size)
    whole = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu") if is_first else None
    for start in range(0, length, step):
        span = dim, start, min(step, length - start)
        piece = materialize(tensor.narrow(*span), dst=0)
        if whole is not None:
            whole.narrow(*span).copy_(piece)
        del piece
    return whole
