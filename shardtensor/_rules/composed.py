"""Ops that are a line or two of others."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardtensor._dispatch.registry import decompose, handler, overloads
from shardtensor._dispatch.variants import same_inputs

aten = torch.ops.aten

decompose(aten.rot90.default, aten.addr.default)


def _copy_of(view: Any, *args: Any, **kwargs: Any) -> Any:
    result = view(*args, **kwargs)
    return result.clone() if isinstance(result, Tensor) else [each.clone() for each in result]


_VIEWS = (
    "alias",
    "diagonal",
    "expand",
    "narrow",
    "permute",
    "select",
    "slice",
    "squeeze",
    "t",
    "transpose",
    "unsqueeze",
)
for _name in _VIEWS:
    for _op in overloads(getattr(aten, f"{_name}_copy")):
        if _view := same_inputs(_op, getattr(aten, _name)):
            handler(_op)(functools.partial(_copy_of, _view))


@handler(aten.dist.default)
def dist(first: Tensor, second: Tensor, p: float = 2) -> Tensor:
    return torch.linalg.vector_norm(first - second, p)


# cuDNN's sampler is bilinear, pads with zeros and aligns corners. It has no meta kernel, which a rule would need.
@handler(aten.cudnn_grid_sampler.default, dynamic=True)
def cudnn_grid_sample(x: Tensor, points: Tensor) -> Tensor:
    return aten.grid_sampler_2d(x, points, 0, 0, True)


@handler(aten.cudnn_grid_sampler_backward.default, dynamic=True)
def cudnn_grid_sample_backward(x: Tensor, points: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    return aten.grid_sampler_2d_backward(grad, x, points, 0, 0, True, [True, True])


@handler(aten.take.default)
def take(x: Tensor, index: Tensor) -> Tensor:
    return x.reshape(-1)[index] if index.dtype == torch.int64 else NotImplemented


@handler(aten.masked_scatter_backward.default, dynamic=True)
def masked_scatter_backward(grad: Tensor, mask: Tensor, shape: Sequence[int]) -> Tensor:
    used = grad.masked_select(mask)
    return torch.nn.functional.pad(used, (0, torch.Size(shape).numel() - used.numel())).reshape(shape)
