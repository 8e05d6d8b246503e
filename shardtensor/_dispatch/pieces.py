"""Dividing a local call that is too large for torch's CUDA kernels, some of which index with 32 bits.

Pieces are to one call what shards are to the whole: along a label that a result lacks, they add up.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardtensor._communication.exchange import accumulation_dtype
from shardtensor._dispatch.equations import Labels
from shardtensor._layout import strides

#: No operand or result of a call has more elements, if its dims can be divided.
MOST_ELEMENTS = 2**31 - 1
#: Nor has a normalisation more rows.
MOST_ROWS = 2**23 - 1

#: The start and the length along each label.
Piece = dict[str, tuple[int, int]]


class Limit(NamedTuple):
    """The most positions that a piece may have along some labels together."""

    labels: tuple[str, ...]
    positions: int

    @staticmethod
    def of(labels: Labels, shape: Sequence[int]) -> Limit:
        """The limit that a tensor sets."""
        width = math.prod(length for label, length in zip(labels, shape, strict=True) if label is None)
        return Limit(tuple(filter(None, labels)), max(1, MOST_ELEMENTS // max(width, 1)))


def _pieces(piece: Piece, limits: Sequence[Limit], kept: Labels) -> Iterator[Piece]:
    exceeded = next((each for each in limits if math.prod(piece[at][1] for at in each.labels) > each.positions), None)
    if exceeded is None:
        yield piece
        return
    # An outer dim keeps the pieces dense, and one that the result keeps needs no sum.
    label = min((at for at in exceeded.labels if piece[at][1] > 1), key=lambda at: at not in kept)
    start, length = piece[label]
    for half in ((start, length // 2), (start + length // 2, length - length // 2)):
        yield from _pieces(piece | {label: half}, limits, kept)


def _part(tensor: Tensor, labels: Labels, piece: Piece) -> Tensor:
    for dim, label in enumerate(labels):
        tensor = tensor.narrow(dim, *piece[label]) if label else tensor
    return tensor


@dataclass(frozen=True)
class Divided:
    """A function of plain tensors that runs in as many pieces as its limits ask for."""

    undivided: Callable[..., Any]
    inputs: Sequence[Labels]
    #: Empty if it writes to its first operand.
    outputs: Sequence[Labels]
    limits: Sequence[Limit]

    def __call__(self, *operands: Tensor) -> Any:
        given = list(zip(operands, self.inputs, strict=True))
        lengths = {at: n for tensor, labels in given for at, n in zip(labels, tensor.shape, strict=True) if at}
        whole = {label: (0, length) for label, length in lengths.items()}
        pieces = list(_pieces(whole, self.limits, max(self.outputs or self.inputs[:1], key=len)))
        if len(pieces) == 1:
            return self.undivided(*operands)
        if self.outputs:
            return self._joined(given, pieces, lengths)
        for piece in pieces:
            self.undivided(*(_part(tensor, labels, piece) for tensor, labels in given))
        return operands[0]

    def _joined(self, given: Sequence[tuple[Tensor, Labels]], pieces: list[Piece], lengths: Mapping[str, int]) -> Any:
        divided = {label for piece in pieces for label, (_, length) in piece.items() if length < lengths[label]}
        totals: dict[int, tuple[Tensor, torch.dtype]] = {}
        for piece in pieces:
            found = self.undivided(*(_operand(tensor, labels, piece) for tensor, labels in given))
            is_single = isinstance(found, Tensor)
            for place, (block, labels) in enumerate(zip([found] if is_single else found, self.outputs, strict=True)):
                if block is None:
                    continue
                is_sum = not divided.issubset(labels)
                if place not in totals:
                    totals[place] = _result(block, labels, lengths, is_sum), block.dtype
                (Tensor.add_ if is_sum else Tensor.copy_)(_part(totals[place][0], labels, piece), block)
            del found, block
        results = {place: total.to(dtype) for place, (total, dtype) in totals.items()}
        return results[0] if is_single else tuple(map(results.get, range(len(self.outputs))))


def _operand(tensor: Tensor, labels: Labels, piece: Piece) -> Tensor:
    """Some kernels take it on trust that an operand is contiguous."""
    part = _part(tensor, labels, piece)
    return part.contiguous() if tensor.is_contiguous() else part


def _result(block: Tensor, labels: Labels, lengths: Mapping[str, int], is_sum: bool) -> Tensor:
    shape = [lengths[label] if label else length for label, length in zip(labels, block.shape, strict=True)]
    result = strides.empty(
        shape, strides.order_of(block.stride()), block, accumulation_dtype(block.dtype) if is_sum else None
    )
    return result.zero_() if is_sum else result
