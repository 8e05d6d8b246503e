"""Sending each rank its shard of a tensor that one rank has."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from shardtensor import _torch
from shardtensor._communication.exchange import Exchange, Selection
from shardtensor._layout.spec import ShardTensorSpec

#: Pieces travel in rounds of about this many bytes, so the root needs no second copy of a huge tensor.
_ROUND = 2**26


def _rounds(spec: ShardTensorSpec, peers: Sequence[int], itemsize: int) -> Iterator[Sequence[int]]:
    step = max(1, _ROUND // max(1, spec.largest_shard * itemsize))
    return (peers[start : start + step] for start in range(0, len(peers), step))


def deal(whole: Tensor | None, root: int, spec: ShardTensorSpec, dtype: torch.dtype) -> Tensor:
    """This rank's shard of a tensor that only ``root`` has."""
    grid, everything = spec.grid, ShardTensorSpec.whole(spec.grid, spec.shape).box()
    source = torch.empty(0, dtype=dtype, device=grid.device) if whole is None else whole.detach().to(dtype)
    if not math.prod(spec.shape):
        return torch.empty(spec.local_shape, dtype=dtype, device=grid.device)
    piece = source
    for peers in _rounds(spec, range(grid.size), dtype.itemsize):
        boxes = {peer: spec.box(grid.coordinates[peer]) for peer in peers if grid.rank == root}
        sends = {peer: Selection(box, everything) for peer, box in boxes.items() if all(box)}
        is_ours = grid.rank in peers
        receives = {root: Selection(spec.box(), spec.box())} if is_ours and all(spec.box()) else {}
        received = Exchange(grid, sends, receives, spec.local_shape if is_ours else (0,), grid.size > 1)(source)
        piece = received if is_ours else piece
    piece = piece.to(grid.device)
    return (piece.clone() if _torch.shares_memory(piece, source) else piece).contiguous()
