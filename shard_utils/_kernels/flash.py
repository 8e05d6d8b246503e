"""Attention to some of the keys, on torch's fused kernels. Their log-sum-exp lets the parts be merged."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from shard_utils._kernels.attention import Attention, finite
from shard_utils._kernels.interface import Backend, Gradients, Tensors
from shardtensor._torch.attention import fused_attention, fused_attention_backward

#: The rows of a bias must start at multiples of this many elements.
_BIAS_ALIGNMENT = 16


def _accepts(form: Attention) -> bool:
    """A bias of -1e9 over a whole row would round its log-sum-exp, so biases are left to others."""
    width, mask = form.widths[0], form.mask
    fits = form.widths[1] == width and not width % 8 and form.dtype != torch.float64 and form.logit_dtype == form.wide
    return form.is_partial and fits and not form.biases and (not mask or (form.is_safe and mask.fill == -math.inf))


def _two_batch_dims(tensor: Tensor) -> Tensor:
    tensor = tensor[(None,) * (4 - tensor.ndim)].flatten(0, -4)
    return tensor if tensor.stride(-1) == 1 else tensor.clone(memory_format=torch.contiguous_format)


def _operands(form: Attention, tensors: Tensors) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    q, k, v = map(_two_batch_dims, tensors[:3])
    if not form.mask:
        return q, k, v, None
    keys, shape = k.shape[2], tensors[3].shape
    # The outer batch dims are merged into one, so the mask must have all of them or none.
    outer = tensors[0].shape[:-3] if shape[:-3].numel() > 1 else shape[:-3]
    bias = q.new_zeros(*outer, *shape[-3:-1], keys + -keys % _BIAS_ALIGNMENT)[..., :keys]
    return q, k, v, _two_batch_dims(form.hide(bias, tensors[3:], -math.inf)).expand(*q.shape[:3], keys)


def _forward(form: Attention, tensors: Tensors, is_causal: bool = False) -> Tensors:
    rows = tensors[0].shape[:-1]
    result, peak = fused_attention(*_operands(form, tensors), is_causal, form.scale)
    result, peak = result.to(form.wide).reshape(*rows, -1), peak.reshape(rows)
    total = torch.ones_like(peak)
    if form.mask:
        is_blind = (tensors[3] == form.mask.hides).all(-1)
        result.masked_fill_(is_blind[..., None], 0)
        peak.masked_fill_(is_blind, -math.inf)
        total.masked_fill_(is_blind, 0)
    return result, peak, total


def _backward(form: Attention, tensors: Tensors, grad: Tensor, outputs: Tensors, is_causal: bool = False) -> Gradients:
    result, peak, total = outputs
    grad, result = (_two_batch_dims(tensor.to(form.dtype)) for tensor in (grad, result))
    lse = finite(peak + total.log()).reshape(grad.shape[:3])
    grads = fused_attention_backward(grad, *_operands(form, tensors), is_causal, form.scale, result, lse)
    return [grads[i].reshape(tensors[i].shape) if is_needed else None for i, is_needed in enumerate(form.needs_grad)]


FLASH = Backend("flash", _forward, _backward, _accepts, ("cpu", "cuda"), is_traceable=True)
#: For square calls in which each query sees the keys up to its own place.
CAUSAL_FLASH = FLASH._replace(
    forward=functools.partial(_forward, is_causal=True), backward=functools.partial(_backward, is_causal=True)
)
