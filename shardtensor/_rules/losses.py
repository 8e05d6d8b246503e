"""Losses: computed element by element, then reduced like any other tensor."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from shardtensor import _torch
from shardtensor._dispatch.registry import decompose, handler, rule
from shardtensor._rules.gather_scatter import require_in_range
from shardtensor._tensor.compiling import check_values
from shardtensor._torch import OpOverload

aten = torch.ops.aten
_NONE, _MEAN = 0, 1


def _by_name(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    names = (argument.name for argument in _torch.schema(op).arguments)
    return {"reduction": _MEAN} | dict(zip(names, args, strict=False)) | kwargs


def _unreduced(op: OpOverload, *args: Any, **kwargs: Any) -> str | None:
    return "...->..." if _by_name(op, args, kwargs)["reduction"] == _NONE else None


def _reduced(op: OpOverload, *args: Any, **kwargs: Any) -> Tensor:
    given = _by_name(op, args, kwargs)
    losses = op(**(given | {"reduction": _NONE}))
    return losses.mean() if given["reduction"] == _MEAN else losses.sum()


def _gradient_of_reduced(op: OpOverload, *args: Any, **kwargs: Any) -> Tensor:
    given = _by_name(op, args, kwargs)
    shape = torch.broadcast_shapes(given["self"].shape, given["target"].shape)
    grad = given["grad_output"] / shape.numel() if given["reduction"] == _MEAN else given["grad_output"]
    return op(**(given | {"reduction": _NONE, "grad_output": grad.expand(shape)}))


_ELEMENTWISE = ("mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss", "binary_cross_entropy")
for _name in (*_ELEMENTWISE, "binary_cross_entropy_with_logits"):
    for _suffix, _run in (("", _reduced), ("_backward", _gradient_of_reduced)):
        if _packet := getattr(aten, _name + _suffix, None):
            rule(_packet.default, may_fail=_packet is aten.binary_cross_entropy)(
                functools.partial(_unreduced, _packet.default)
            )
            handler(_packet.default)(functools.partial(_run, _packet.default))

decompose(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)


@handler(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def nll_loss(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int) -> Any:
    classes = x.shape[1 if x.ndim > 1 else 0]
    check_values(
        lambda labels: require_in_range(labels.masked_fill(labels == ignore_index, 0), classes, IndexError), target
    )
    definition = _torch.decomposition(aten.nll_loss2d_forward.default)
    assert definition is not None
    return definition(x, target.long(), weight, reduction, ignore_index)
