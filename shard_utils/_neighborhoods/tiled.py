"""The PyTorch path: dense attention within tiles of queries, a few tiles at a time. Backward computes them again."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from shard_utils._neighborhoods.geometry import Span, Window
from shardtensor._base.context import local_kernel
from shardtensor._base.errors import ShardingError
from shardtensor._communication.exchange import accumulation_dtype
from shardtensor._torch.tracing import cache_outside_tracing

#: The side of a tile in one, two and three dims. Larger tiles compute more masked logits; smaller ones copy more keys.
_SIDES = {1: 32, 2: 8, 3: 4}
#: The fewest elements that a block's temporaries are worth cutting down to.
_SMALLEST_BLOCK = {"cpu": 2**16}


class Part(NamedTuple):
    """Along each dim: the window over the keys that are at hand, and where among them the queries lie."""

    windows: tuple[Window, ...]
    queries: tuple[Span, ...]
    scale: float


class _Block(NamedTuple):
    """Tiles, with flat positions. The fields are those of ``Tiles``."""

    queries: Tensor
    keys: Tensor
    is_real: Tensor
    sees: Tensor


@cache_outside_tracing
def _tiles(window: Window, queries: Span, side: int, device: torch.device) -> _Block:
    tiles = window.tiles(*queries, side)
    tiles = tiles._replace(queries=tiles.queries - queries[0])
    return _Block(*(torch.as_tensor(table, device="cpu").to(device, non_blocking=True) for table in tiles))


def _product(outer: _Block, inner: _Block, queries: int, keys: int) -> _Block:
    """Tiles with one more dim, which has so many queries and keys."""
    return _Block(
        (outer.queries[:, :, None] * queries + inner.queries[:, None]).flatten(1),
        (outer.keys[:, :, None] * keys + inner.keys[:, None]).flatten(1),
        (outer.is_real[:, :, None] & inner.is_real[:, None]).flatten(1),
        (outer.sees[:, :, None, :, None] & inner.sees[:, None, :, None, :]).flatten(3).flatten(1, 2),
    )


def _blocks(part: Part, tensors: Sequence[Tensor]) -> Iterator[_Block]:
    q, k, v, *additional = tensors
    if not q.numel():
        return
    side = _SIDES[len(part.windows)]
    dims = [_tiles(*each, side, q.device) for each in zip(part.windows, part.queries, strict=True)]
    count, rows, columns = (math.prod(tiles.sees.shape[dim] for tiles in dims) for dim in range(3))
    columns += additional[0].shape[1] if additional else 0
    each = len(q) * q.shape[-2] * columns * max(rows, k.shape[-1] + v.shape[-1])
    step = max(1, max(_SMALLEST_BLOCK.get(q.device.type, 2**24), q.numel() // 2) // each)
    for start in range(0, count, step):
        numbers, block = torch.arange(start, min(start + step, count), device=q.device), None
        for tiles, window, (first, stop) in zip(dims, part.windows, part.queries, strict=True):
            chosen = _Block(*(table[numbers % len(table)] for table in tiles))
            block = _product(block, chosen, stop - first, window.length) if block else chosen
            numbers = numbers // len(tiles.queries)
        assert block
        yield block


def _attend(scale: float, sees: Tensor, q: Tensor, k: Tensor, v: Tensor, *additional: Tensor) -> Tensor:
    """On ``[B, tiles, tokens, H, D]``. Every tile sees the additional ``[B, tokens, H, D]`` keys and values."""
    if additional:
        pairs = zip((k, v), additional, strict=True)
        k, v = (torch.cat([own, more[:, None].expand(-1, len(sees), -1, -1, -1)], 2) for own, more in pairs)
        sees = F.pad(sees, (0, additional[0].shape[1]), value=True)
    tiles, mask = q.shape[:2], sees.repeat(len(q), 1, 1)[:, None]
    q, k, v = (tensor.flatten(0, 1).transpose(1, 2) for tensor in (q, k, v))
    result = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=q.shape[1] != k.shape[1])
    return result.transpose(1, 2).unflatten(0, tiles)


def _taken(tensors: Sequence[Tensor], block: _Block) -> list[Tensor]:
    q, k, v, *additional = tensors
    return [q[:, block.queries], k[:, block.keys], v[:, block.keys], *(tensor.detach() for tensor in additional)]


class TiledAttention(Function):
    """Of ``q, k, v`` and any additional keys and values, each ``[B, tokens, H, D]``."""

    @staticmethod
    def forward(ctx: Any, part: Part, *tensors: Tensor) -> Tensor:
        ctx.part = part
        ctx.save_for_backward(*tensors)
        with local_kernel():
            result = tensors[0].new_empty(*tensors[0].shape[:-1], tensors[2].shape[-1])
            for block in _blocks(part, tensors):
                result[:, block.queries] = _attend(part.scale, block.sees, *_taken(tensors, block))
            return result

    @staticmethod
    def jvp(ctx: Any, *_: Tensor | None) -> Tensor:
        raise ShardingError("Neighbourhood attention has no forward-mode gradient. Use backward() or autograd.grad().")

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        tensors, needed = ctx.saved_tensors, [i for i, is_needed in enumerate(ctx.needs_input_grad[1:]) if is_needed]
        with local_kernel():
            zeros = functools.partial(grad.new_zeros, dtype=accumulation_dtype(grad.dtype))
            sums = {i: zeros(tensors[i].shape) for i in needed}
            for block in _blocks(ctx.part, tensors):
                taken = _taken(tensors, block)
                with torch.enable_grad():
                    leaves = [taken[i].requires_grad_() for i in needed]
                    result = _attend(ctx.part.scale, block.sees, *taken)
                seed = grad[:, block.queries].masked_fill_(~block.is_real[..., None, None], 0)
                for i, term in zip(needed, torch.autograd.grad(result, leaves, seed), strict=True):
                    if i < 3:
                        places = (block.keys if i else block.queries).flatten()
                        sums[i].index_add_(1, places, term.flatten(1, 2).to(sums[i].dtype))
                    else:
                        sums[i] += term
            return None, *(sums.pop(i).to(grad.dtype) if i in sums else None for i in range(len(tensors)))
