"""Batch, instance and group normalisation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardtensor._communication.exchange import accumulation_dtype
from shardtensor._dispatch.registry import handler
from shardtensor._layout import strides
from shardtensor._rules.statistics import is_usable, normalise, normalise_backward
from shardtensor._tensor.local import assemble, fetch, grid_of, spec_of, whole
from shardtensor._tensor.tensor import ShardTensor

aten = torch.ops.aten
MaybeTensor = Tensor | None


def _per_channel(x: Tensor, values: MaybeTensor) -> Any:
    return None if values is None else values.reshape(-1, *[1] * (x.ndim - 2))


def _update(running: MaybeTensor, latest: Tensor, momentum: float) -> None:
    if running is not None:
        latest = latest.flatten() if isinstance(running, ShardTensor) else whole(latest).flatten()
        running.copy_(running.to(latest.dtype) * (1 - momentum) + latest * momentum)


def _with_fixed_statistics(x: Tensor, parameters: Sequence[MaybeTensor], eps: float) -> Tensor:
    spec = spec_of(x, grid_of("batch_norm", (x, *parameters))).summed
    local = fetch(x, spec)
    channels = spec.with_dims(spec.dims[1:2])
    ours = [each if each is None else fetch(each, channels) for each in parameters]
    result = aten.native_batch_norm(local, *ours, False, 0.0, eps)[0] if local.numel() else local.clone()
    return assemble(result, spec, strides.order_of(x.stride()))


@handler(aten.native_batch_norm.default, aten._native_batch_norm_legit.default, dynamic=True, updates_plain=True)
def batch_norm(
    x: Tensor,
    weight: MaybeTensor,
    bias: MaybeTensor,
    means: MaybeTensor,
    variances: MaybeTensor,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    if not is_usable(x, weight, bias, means, variances):
        return NotImplemented
    if not training:
        unused = torch.empty(0, dtype=accumulation_dtype(x.dtype), device=x.device)
        return _with_fixed_statistics(x, (weight, bias, means, variances), eps), unused, unused.clone()
    dims = [0, *range(2, x.ndim)]
    found, count = normalise(x, dims, _per_channel(x, weight), _per_channel(x, bias), eps), x.numel() // x.shape[1]
    _update(means, found.mean, momentum)
    _update(variances, found.variance * (count / (count - 1) if count > 1 else math.nan), momentum)
    return found.result, found.mean.flatten(), found.scale.flatten()


@handler(aten.native_batch_norm_backward.default, dynamic=True)
def batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: MaybeTensor,
    means: Any,
    variances: Any,
    mean: Any,
    scale: Any,
    training: bool,
    eps: float,
    wanted: Sequence[bool],
) -> tuple[MaybeTensor, ...]:
    if not training:
        mean, scale = means, (variances.to(accumulation_dtype(x.dtype)) + eps).rsqrt()
    dims, statistics = [0, *range(2, x.ndim)], (_per_channel(x, mean), _per_channel(x, scale))
    return normalise_backward(grad, x, dims, statistics, _per_channel(x, weight), dims, wanted, not training)


@handler(aten._native_batch_norm_legit.no_stats, dynamic=True)
def batch_norm_without_running_statistics(x: Tensor, weight: MaybeTensor, bias: MaybeTensor, *rest: Any) -> Any:
    return batch_norm(x, weight, bias, None, None, *rest)


@handler(aten._native_batch_norm_legit_no_training.default, dynamic=True)
def batch_norm_without_training(*args: Any) -> Any:
    return aten.native_batch_norm(*args[:5], False, *args[5:])


# Torch picks these for GPUs above dispatch. All go the native way, so that forward and backward agree.
@handler(aten.miopen_batch_norm.default, always=True, dynamic=True)
def vendor_batch_norm(*args: Any) -> Any:
    return aten.native_batch_norm(*args)


@handler(aten.cudnn_batch_norm.default, always=True, dynamic=True)
def cudnn_batch_norm(x: Tensor, *args: Any) -> Any:
    return *aten.native_batch_norm(x, *args), torch.empty(0, dtype=torch.uint8, device=x.device)


@handler(aten.cudnn_batch_norm_backward.default, aten.miopen_batch_norm_backward.default, always=True, dynamic=True)
def vendor_batch_norm_backward(x: Tensor, grad: Tensor, *args: Any) -> Any:
    return aten.native_batch_norm_backward(grad, x, *args[:5], True, args[5], [True] * 3)


def _grouped(x: Tensor, groups: int, values: MaybeTensor) -> Any:
    return None if values is None else values.reshape(groups, -1, *[1] * (x.ndim - 2))


@handler(aten.native_group_norm.default, dynamic=True)
def group_norm(x: Tensor, weight: MaybeTensor, bias: MaybeTensor, *sizes: Any) -> tuple[Tensor, Tensor, Tensor]:
    batch, _, _, groups, eps = sizes
    if not is_usable(x, weight, bias):
        return NotImplemented
    weight, bias = (_grouped(x, groups, each) for each in (weight, bias))
    found = normalise(x.unflatten(1, (groups, -1)), range(2, x.ndim + 1), weight, bias, eps)
    return found.result.flatten(1, 2), found.mean.reshape(batch, groups), found.scale.reshape(batch, groups)


@handler(aten.native_group_norm_backward.default, dynamic=True)
def group_norm_backward(grad: Tensor, x: Tensor, mean: Tensor, scale: Tensor, weight: MaybeTensor, *sizes: Any) -> Any:
    batch, _, _, groups, wanted = sizes
    mean, scale = (each.reshape(batch, groups, *[1] * (x.ndim - 1)) for each in (mean, scale))
    grads = normalise_backward(
        grad.unflatten(1, (groups, -1)),
        x.unflatten(1, (groups, -1)),
        range(2, x.ndim + 1),
        (mean, scale),
        _grouped(x, groups, weight),
        [0, *range(3, x.ndim + 1)],
        wanted,
    )
    return tuple(
        each if each is None else each.flatten(dim, dim + 1) for each, dim in zip(grads, (1, 0, 0), strict=True)
    )
