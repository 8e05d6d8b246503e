"""Softmax and layer normalisation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardtensor._communication.exchange import accumulation_dtype
from shardtensor._dispatch.registry import handler, rule
from shardtensor._rules.along_dims import along
from shardtensor._rules.statistics import is_usable, normalise, normalise_backward

aten = torch.ops.aten


@rule(aten.native_layer_norm.default, aten._fused_rms_norm.default, reshards=True, is_by_rows=True)
def layer_norm(x: Tensor, normalized_shape: Sequence[int], *_: Any) -> str:
    """Each position is normalised on its own, so only the normalised dims must be whole."""
    positions = "..." + "_" * len(normalized_shape)
    return f"{positions},*->{positions}"


@rule(aten.native_layer_norm_backward.default, reshards=True, is_by_rows=True)
def layer_norm_backward(grad: Tensor, x: Tensor, normalized_shape: Sequence[int], *_: Any) -> str:
    positions = "..." + "_" * len(normalized_shape)
    return f"{positions},{positions},{positions},{positions},*->{positions},*"


@rule(aten._fused_rms_norm_backward.default, reshards=True, is_by_rows=True)
def rms_norm_backward(grad: Tensor, x: Tensor, normalized_shape: Sequence[int], *_: Any) -> str:
    positions = "..." + "_" * len(normalized_shape)
    return f"{positions},{positions},{positions},*->{positions},*"


def _last(x: Tensor, normalized_shape: Sequence[int]) -> tuple[range, range]:
    """The dims that are normalised, and the others."""
    first = x.ndim - len(normalized_shape)
    return range(first, x.ndim), range(first)


@handler(aten.native_layer_norm.default)
def layer_norm_across_cuts(
    x: Tensor, normalized_shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    if not is_usable(x, weight, bias):
        return NotImplemented
    found = normalise(x, _last(x, normalized_shape)[0], weight, bias, eps)
    return found.result, found.mean, found.scale


@handler(aten.native_layer_norm_backward.default)
def layer_norm_backward_across_cuts(grad: Tensor, x: Tensor, normalized_shape: Sequence[int], *rest: Any) -> Any:
    (mean, scale, weight, _, wanted), (dims, others) = rest, _last(x, normalized_shape)
    return normalise_backward(grad, x, dims, (mean, scale), weight, others, wanted)


@handler(aten._fused_rms_norm.default)
def rms_norm_across_cuts(
    x: Tensor, normalized_shape: Sequence[int], weight: Tensor | None, eps: float | None
) -> tuple[Tensor, Tensor]:
    if not is_usable(x, weight):
        return NotImplemented
    eps = torch.finfo(accumulation_dtype(x.dtype)).eps if eps is None else eps
    found = normalise(x, _last(x, normalized_shape)[0], weight, None, eps, centres=False)
    return found.result, found.scale


@handler(aten._fused_rms_norm_backward.default)
def rms_norm_backward_across_cuts(grad: Tensor, x: Tensor, normalized_shape: Sequence[int], *rest: Any) -> Any:
    (scale, weight, wanted), (dims, others) = rest, _last(x, normalized_shape)
    return normalise_backward(grad, x, dims, (None, scale), weight, others, [*wanted, False])[:2]


@rule(aten._softmax.default, aten._log_softmax.default, aten._safe_softmax.default)
def softmax_of_whole_dim(x: Tensor, dim: int, *_: Any) -> str:
    return along(x, dim)


@rule(aten._softmax_backward_data.default, aten._log_softmax_backward_data.default)
def softmax_backward_of_whole_dim(grad: Tensor, result: Tensor, dim: int, *_: Any) -> str:
    return along(result, dim)


def _below_peak(x: Tensor, dim: int) -> Tensor:
    return x - x.amax(dim, keepdim=True).to(accumulation_dtype(x.dtype))


@handler(aten._softmax.default)
def softmax(x: Tensor, dim: int, half_to_float: bool = False) -> Tensor:
    weights = _below_peak(x, dim).exp_()
    return weights.div_(weights.sum(dim, keepdim=True))


@handler(aten._safe_softmax.default)
def safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    return softmax(x.to(dtype or x.dtype), dim).masked_fill_(x.isneginf().all(dim, keepdim=True), 0)


@handler(aten._log_softmax.default)
def log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    shifted = _below_peak(x, dim)
    return shifted.sub_(shifted.exp().sum(dim, keepdim=True).log())


@handler(aten._softmax_backward_data.default)
def softmax_backward(grad: Tensor, result: Tensor, dim: int, _: torch.dtype) -> Tensor:
    weighted = result.to(accumulation_dtype(result.dtype)) * grad
    return weighted.addcmul_(result, weighted.sum(dim, keepdim=True), value=-1)


@handler(aten._log_softmax_backward_data.default)
def log_softmax_backward(grad: Tensor, result: Tensor, dim: int, _: torch.dtype) -> Tensor:
    wide = accumulation_dtype(result.dtype)
    return grad - result.to(wide).exp() * grad.sum(dim, keepdim=True, dtype=wide)
