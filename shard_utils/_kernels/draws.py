"""Keyed random draws as a kernel. Every backend gives the same bits, so each rank may choose alone."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from shard_utils._kernels.interface import Backend, Tensors
from shardtensor._rules.random import Below, Unit, values_at


class Draw(NamedTuple):
    """A block of random values, of the tensors ``key, *offsets``."""

    dtype: torch.dtype
    ndim: int
    values: Below | Unit

    @property
    def kernel(self) -> str:
        return "draw"

    @property
    def needs_grad(self) -> tuple[bool, ...]:
        return (False,) * (1 + self.ndim)

    def unscaled(self) -> Draw:
        return self._replace(values=Below(2**52)) if isinstance(self.values, Below) else self

    def examples(self, device: torch.device) -> list[list[Tensor]]:
        lengths = [*[2] * self.ndim, 3, 5, 79][-self.ndim :]
        starts = (torch.arange(1, 1 + n, device=device) * 1009 ** (dim % 5) for dim, n in enumerate(lengths))
        offsets = [
            start.view([-1 if other == dim else 1 for other in range(self.ndim)]) for dim, start in enumerate(starts)
        ]
        return [[torch.full((), -(3**39), device=device), *offsets]]

    def empty_outputs(self, tensors: Tensors, with_statistics: bool = False) -> list[Tensor]:
        return [tensors[0].new_empty([offset.numel() for offset in tensors[1:]], dtype=self.dtype)]


def _forward(form: Draw, tensors: Tensors) -> Tensors:
    return [values_at(form.values, tensors[0], tensors[1:]).to(form.dtype)]


TORCH = Backend("torch", _forward, lambda *_: [])
