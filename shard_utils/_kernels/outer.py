"""An outer product and its projection, and their PyTorch path, which holds one block of the product at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from shard_utils._kernels.interface import Backend, Block, Gradients, Tensors, block_limit, blocks, sampler
from shardtensor._communication.exchange import accumulation_dtype


class OuterProjection(NamedTuple):
    """``einsum("nsic,nsjd,ecd->nije", a, b, weight) / divisor``, of the tensors ``a, b, weight, divisor``.

    The divisor is ``[N, I, J]``, and gets no gradient.
    """

    dtype: torch.dtype
    #: Of the two factors and of the result.
    widths: tuple[int, int, int]
    needs_grad: tuple[bool, ...]

    @property
    def kernel(self) -> str:
        return "outer_projection"

    def unscaled(self) -> OuterProjection:
        return self

    def examples(self, device: torch.device) -> list[list[Tensor]]:
        draw, (left, right, out) = sampler(device), self.widths
        a, b = draw((2, 11, 35, left), self.dtype).transpose(1, 2), draw((2, 35, 7, right), self.dtype)
        divisor = 9 + draw((2, 11, 7), accumulation_dtype(self.dtype)).abs()
        return [[a, b, draw((out, left, right), self.dtype), divisor]]

    def empty_outputs(self, tensors: Tensors, with_statistics: bool = False) -> list[Tensor]:
        a, _, weight, divisor = tensors
        return [a.new_empty((*divisor.shape, weight.shape[0]))]

    def definition(self, tensors: Tensors) -> Tensor:
        """The whole product at once, differentiable any number of times."""
        a, b, weight, divisor = tensors
        outer = torch.einsum("nsic,nsjd->nijcd", a, b) / divisor[..., None, None]
        return torch.einsum("nijcd,ecd->nije", outer.to(self.dtype), weight)


def _blocks(a: Tensor, b: Tensor, weight: Tensor) -> Iterator[tuple[Block, Tensor, Tensor]]:
    """Blocks of ``(n, i)``, and their parts of the factors as ``[n, s, i, c]`` and ``[n, s, j, d]``."""
    rows, columns = (a.shape[0], a.shape[2]), b.shape[2]
    largest = max(a.numel(), b.numel(), rows[0] * rows[1] * columns * weight.shape[0])
    b = b.contiguous()
    for batch, part in blocks(rows, columns * weight[0].numel(), block_limit(largest, a.device)):
        yield (batch, part), a[batch, :, part], b[batch]


def _outer(a: Tensor, b: Tensor, divisor: Tensor) -> Tensor:
    """Divided before it is projected, as the sum may not fit a half type."""
    outer = torch.einsum("nsic,nsjd->nijcd", a, b)
    return torch.div(outer, divisor[..., None, None], out=outer.new_empty(outer.shape)).flatten(-2)


def _forward(form: OuterProjection, tensors: Tensors) -> Tensors:
    a, b, weight, divisor = tensors
    result, matrix = form.empty_outputs(tensors)[0].zero_(), weight.flatten(1)
    for block, left, right in _blocks(a, b, weight):
        result[block] = _outer(left, right, divisor[block]) @ matrix.mT
    return [result]


def backward(form: OuterProjection, tensors: Tensors, grad: Tensor, _: Tensors) -> Gradients:
    a, b, weight, divisor = tensors
    of_a, of_b, of_weight = (
        tensor.new_zeros(tensor.shape, dtype=accumulation_dtype(form.dtype)) if is_needed else None
        for tensor, is_needed in zip(tensors[:3], form.needs_grad, strict=False)
    )
    matrix = weight.flatten(1)
    for block, left, right in _blocks(a, b, weight):
        seed = grad[block]
        if of_weight is not None:
            of_weight += (seed.flatten(0, 2).mT @ _outer(left, right, divisor[block]).flatten(0, 2)).view_as(weight)
        if of_a is None and of_b is None:
            continue
        slopes = ((seed / divisor[block][..., None]).to(form.dtype) @ matrix).unflatten(-1, weight.shape[1:])
        slopes = slopes.transpose(2, 3).contiguous()
        if of_a is not None:
            of_a[block[0], :, block[1]] += torch.einsum("nsjd,nicjd->nsic", right, slopes)
        if of_b is not None:
            of_b[block[0]] += torch.einsum("nsic,nicjd->nsjd", left, slopes)
    return [of_a, of_b, of_weight, None]


TORCH = Backend("torch", _forward, backward)
