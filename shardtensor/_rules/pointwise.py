"""Ops that treat each element on its own, with broadcasting, and ops that give a Python value."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from shardtensor import _torch
from shardtensor._dispatch.registry import handler, overloads, rule
from shardtensor._tensor.local import whole

aten = torch.ops.aten

_UNTAGGED = (
    "_prelu_kernel _prelu_kernel_backward complex copy elu_backward empty_like fill fill_ floor_divide floor_divide_ "
    "full_like gelu_backward hardshrink_backward hardsigmoid_backward hardswish hardswish_backward hardtanh_backward "
    "leaky_relu_backward masked_fill masked_fill_ mish_backward ones_like polar rsub softplus_backward "
    "softshrink_backward zero zero_ zeros_like"
)
_DIVISIONS = "div div_ floor_divide floor_divide_ fmod fmod_ remainder remainder_"


def _named(names: str) -> list[_torch.OpOverload]:
    return [op for op in overloads(*(getattr(aten, name) for name in names.split())) if _gives_tensors(op)]


def _gives_tensors(op: _torch.OpOverload) -> bool:
    schema = _torch.schema(op)
    returns_tensors = bool(schema.returns) and all(
        isinstance(result.type, torch.TensorType) for result in schema.returns
    )
    return (
        returns_tensors
        and not any(argument.is_out for argument in schema.arguments)
        and not _torch.composite_kernel(op)
    )


def _has_integer_divisor(tensors: list[Tensor]) -> bool:
    return not any(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors)


@rule(aten.add.Tensor, aten.add_.Tensor, aten.sub.Tensor, aten.neg.default, additive=True)
@rule(aten.clone, aten._to_copy, aten.copy_.default, additive=True)
@rule(*(op for op in _named(_DIVISIONS) if "Scalar" not in op.name()), may_fail=_has_integer_divisor)
@rule(
    *(op for op in _torch.all_aten_ops() if torch.Tag.pointwise in op.tags and _gives_tensors(op)), *_named(_UNTAGGED)
)
def elementwise(*_: Any, **__: Any) -> str:
    return "...->..."


@handler(aten.log_sigmoid_forward.default)
def log_sigmoid(x: Tensor) -> tuple[Tensor, Tensor]:
    """The second result is scratch whose shape depends on the device, and backward does without it."""
    return x.clamp(max=0) - (-x.abs()).exp().log1p(), x.new_empty(0)


@handler(aten.log_sigmoid_backward.default, always=True, dynamic=True)
def log_sigmoid_backward(grad: Tensor, x: Tensor, _: Tensor) -> Tensor:
    return grad * (-x).sigmoid()


@handler(aten._local_scalar_dense.default, always=True, dynamic=True)
def item(x: Tensor) -> Any:
    return whole(x).item()


@handler(aten.is_same_size.default, always=True, dynamic=True)
def is_same_size(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape


@handler(aten.equal.default, dynamic=True)
def equal(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and bool((first == second).all())


@handler(aten.allclose.default, dynamic=True)
def allclose(*args: Any, **kwargs: Any) -> bool:
    return bool(torch.isclose(*args, **kwargs).all())
