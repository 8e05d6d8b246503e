"""Loops that multiply one block of rows at a time.

Run as written, each turn would keep few ranks busy and send the other operand again. Where the
whole product is no larger than an operand, it is computed at the first turn and handed out in blocks.
"""

from __future__ import annotations

import math
import weakref
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from shard_utils._products.contraction import Progress, contract
from shard_utils._products.schedules import Product
from shardtensor._dispatch.viewing import slice_origin, state_of
from shardtensor._tensor.tensor import ShardTensor

#: A loop that stops early leaves its product behind, so only the latest few are kept.
_OPEN_LOOPS = 2


@dataclass(eq=False)
class _Loop:
    operands: list[weakref.ref[ShardTensor]]
    key: Any
    result: Tensor
    progress: Progress
    #: The result in blocks as long as the first, by their bounds.
    blocks: dict[tuple[int, int], Tensor]

    def block(self, dim: int, start: int, length: int) -> Tensor:
        """The gradients of one split are joined once, where each slice's would be padded with zeros and added."""
        if not start and self.result.requires_grad:
            pieces = self.result.split(length, dim)
            self.blocks = {(place * length, piece.shape[dim]): piece for place, piece in enumerate(pieces)}
        found = self.blocks.get((start, length))
        return self.result.narrow(dim, start, length) if found is None else found


_loops: list[_Loop] = []


def _forget_orphans(_: object = None) -> None:
    _loops[:] = [loop for loop in _loops if loop.progress.is_open and all(ref() is not None for ref in loop.operands)]


def contract_turn(product: Product, left: Tensor, right: Tensor) -> Tensor | None:
    """The product, if it is one turn of such a loop."""
    if not (isinstance(left, ShardTensor) and isinstance(right, ShardTensor)):
        return None
    for side, block in enumerate((left, right)):
        if (origin := slice_origin(block)) is None:
            continue
        parent, dim, start = origin
        label = product[side][dim]
        operands = (parent, right) if side == 0 else (left, parent)
        lengths = dict(zip(product.left + product.right, operands[0].shape + operands[1].shape, strict=True))
        other = operands[1 - side]
        is_worthwhile = other.spec.cut_axes and other.numel() > block.numel() > 0
        if label in product[1 - side] or not is_worthwhile:
            continue
        if math.prod(lengths[label] for label in product.out) > max(parent.numel(), other.numel()):
            continue
        if loop := _find(product, operands, label, start):
            loop.progress.stop = start + block.shape[dim]
            loop.progress.is_open = loop.progress.stop < lengths[label]
            _forget_orphans()
            # A copy, because the caller may write to it.
            return loop.block(product.out.index(label), start, block.shape[dim]).clone()
    return None


def _find(product: Product, operands: tuple[ShardTensor, ShardTensor], label: str, start: int) -> _Loop | None:
    _forget_orphans()
    key = (product, label, [state_of(operand) for operand in operands])
    if start == 0:
        progress = Progress(label)
        del _loops[: 1 - _OPEN_LOOPS or None]
        references = [weakref.ref(operand, _forget_orphans) for operand in operands]
        _loops.append(_Loop(references, key, contract(product, *operands, progress=progress), progress, {}))
    for loop in reversed(_loops):
        is_same = all(ref() is operand for ref, operand in zip(loop.operands, operands, strict=True))
        if is_same and loop.key == key and loop.progress.stop == start:
            return loop
    return None
