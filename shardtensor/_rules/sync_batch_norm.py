"""The steps of ``SyncBatchNorm``. It combines the replicas' statistics itself, so those are plain tensors."""

from __future__ import annotations

import torch
from torch import Tensor

from shardtensor._communication.exchange import accumulation_dtype
from shardtensor._dispatch.registry import handler
from shardtensor._tensor.local import whole

aten = torch.ops.aten
MaybeTensor = Tensor | None


def _pooled_dims(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


def _per_channel(x: Tensor, values: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (x.ndim - 2))


@handler(aten.batch_norm_stats.default, dynamic=True)
def statistics(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(x.to(accumulation_dtype(x.dtype)), _pooled_dims(x), correction=0)
    return whole(mean), (whole(variance) + eps).rsqrt()


@handler(aten.batch_norm_gather_stats_with_counts.default, dynamic=True)
def combined_statistics(
    x: Tensor,
    means: Tensor,
    scales: Tensor,
    running_mean: MaybeTensor,
    running_variance: MaybeTensor,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    means, scales, counts = whole(means), whole(scales), whole(counts).to(means.dtype)
    total = counts.sum()
    shares = (counts / total)[:, None]
    mean = (shares * means).sum(0)
    variance = (shares * (scales.pow(-2) - eps + (means - mean).square())).sum(0)
    for running, latest in ((running_mean, mean), (running_variance, variance * total / (total - 1))):
        if running is not None:
            running.copy_(running.to(latest.dtype).lerp(latest, momentum))
    return mean, (variance + eps).rsqrt()


@handler(aten.batch_norm_elemt.default, dynamic=True)
def normalise(x: Tensor, weight: MaybeTensor, bias: MaybeTensor, mean: Tensor, scale: Tensor, eps: float) -> Tensor:
    result = (x - _per_channel(x, mean)).mul_(_per_channel(x, scale if weight is None else scale * weight))
    return (result if bias is None else result.add_(_per_channel(x, bias))).to(x.dtype)


@handler(aten.batch_norm_backward_reduce.default, dynamic=True)
def gradient_sums(
    grad: Tensor, x: Tensor, mean: Tensor, scale: Tensor, weight: MaybeTensor, *wanted: bool
) -> tuple[Tensor, ...]:
    total = whole(grad.sum(_pooled_dims(x), dtype=mean.dtype))
    centred = whole((grad * (x - _per_channel(x, mean))).sum(_pooled_dims(x)))
    dtype = mean.dtype if weight is None else weight.dtype
    return total, centred, (centred * scale).to(dtype), total.to(dtype, copy=True)


@handler(aten.batch_norm_backward_elemt.default, dynamic=True)
def input_gradient(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    scale: Tensor,
    weight: MaybeTensor,
    total: Tensor,
    centred: Tensor,
    counts: Tensor,
) -> Tensor:
    count = counts.sum()
    slope, shift = _per_channel(x, -scale.square() * centred / count), _per_channel(x, total / count)
    result = (x - _per_channel(x, mean)).mul_(slope).add_(grad).sub_(shift)
    return result.mul_(_per_channel(x, scale if weight is None else scale * weight)).to(x.dtype)
