"""Torch's fused attention kernels with their log-sum-exp, which the public function does not return.

Tensors are ``[B, H, L, D]``. A bias is broadcast by its strides. Causal calls are square, as the kernels differ in
the corner at which they would start the diagonal.
"""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention

aten = torch.ops.aten

#: The memory-efficient kernel pads each head's log-sum-exp to a multiple of this, except on ROCm.
_ROW_ALIGNMENT = 1 if torch.version.hip else 32


def _suits_flash(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, is_causal: bool) -> bool:
    return bias is None and can_use_flash_attention(SDPAParams(q, k, v, None, 0.0, is_causal, False))


def fused_attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, is_causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """The result, and each row's log-sum-exp. Both are undefined for a row that the bias hides fully."""
    if q.is_cpu:
        return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, is_causal, attn_mask=bias, scale=scale)
    if _suits_flash(q, k, v, bias, is_causal):
        return aten._scaled_dot_product_flash_attention(q, k, v, 0.0, is_causal, scale=scale)[:2]
    result, lse, *_ = aten._scaled_dot_product_efficient_attention(q, k, v, bias, True, 0.0, is_causal, scale=scale)
    return result, lse[..., : q.shape[2]]


def fused_attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    is_causal: bool,
    scale: float,
    result: Tensor,
    lse: Tensor,
) -> tuple[Tensor, ...]:
    """What these keys add to the gradients of ``q, k, v``. ``result`` and ``lse`` may cover other keys too."""
    result = result.transpose(1, 2).contiguous().transpose(1, 2)  # The kernels expect it as they would have left it.
    if q.is_cpu:
        backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
        return backward(grad, q, k, v, result, lse, 0.0, is_causal, attn_mask=bias, scale=scale)
    # Without dropout, the random state is not read.
    offset = q.new_empty((), dtype=torch.int64)
    if _suits_flash(q, k, v, bias, is_causal):
        lengths, state = (None, None, q.shape[2], k.shape[2]), q.new_empty(2, dtype=torch.uint64)
        return aten._scaled_dot_product_flash_attention_backward(
            grad, q, k, v, result, lse.contiguous(), *lengths, 0.0, is_causal, state, offset, scale=scale
        )
    lse = F.pad(lse, (0, -q.shape[2] % _ROW_ALIGNMENT), value=math.inf).contiguous()
    return aten._scaled_dot_product_efficient_attention_backward(
        grad, q, k, v, bias, result, lse, offset, offset, 0.0, [True, True, True, False], is_causal, scale=scale
    )[:3]
