"""``scaled_dot_product_attention``: checking its arguments, and handing them to the driver."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shard_utils._attention import encoder as _encoder  # noqa: F401
from shard_utils._attention.driver import attend
from shard_utils._kernels.attention import Attention, Bias, Mask
from shard_utils._kernels.plain import needing_grad
from shard_utils._products.autocast import to_autocast_dtype
from shardtensor._communication.exchange import accumulation_dtype
from shardtensor._dispatch.registry import has_own_backward
from shardtensor._layout.block import replays_serial_rng
from shardtensor._tensor.conversion import reshard
from shardtensor._tensor.local import grid_of, spec_of
from shardtensor._tensor.tensor import ShardTensor


class Options(NamedTuple):
    scale: float
    is_causal: bool
    dropout: float


def _definition(options: Options, tensors: Sequence[Tensor], drop: Callable[[Tensor], Tensor] | None) -> Tensor:
    """The same attention in plain ops."""
    grid, wide = grid_of("attention", tensors), accumulation_dtype(tensors[0].dtype)
    query, key, value, *mask = (reshard(tensor, spec_of(tensor, grid)) for tensor in tensors)
    with torch.autocast(query.device.type, enabled=False):
        logits = query.to(wide) @ key.to(wide).mT * options.scale
        if options.is_causal:
            rows, columns = (torch.arange(length, device=query.device) for length in logits.shape[-2:])
            mask = [columns <= rows[:, None]]  # type: ignore[list-item]
        for term in mask:
            logits = logits.masked_fill(~term, -math.inf) if term.dtype == torch.bool else logits + term
        weights = torch.ops.aten._safe_softmax(logits, -1)
        return ((drop(weights) if drop else weights) @ value.to(wide)).to(value.dtype)


def _form(options: Options, tensors: Sequence[Tensor]) -> Attention:
    q, _, v, *mask = tensors
    spans = tuple(length > 1 for each in mask for length in each.shape)
    is_boolean = bool(mask) and mask[0].dtype == torch.bool
    return Attention(
        dtype=q.dtype,
        batch_dims=q.ndim - 2,
        widths=(q.shape[-1], v.shape[-1]),
        scale=options.scale,
        logit_dtype=accumulation_dtype(q.dtype),
        biases=() if is_boolean else tuple(Bias(bias.dtype, spans) for bias in mask),
        mask=Mask(spans, -math.inf, hides=False) if is_boolean else None,
        needs_grad=needing_grad(tensors),
        is_safe=True,
    )


def _broadcast_and_attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: Options) -> Tensor:
    sizes = torch.broadcast_shapes(query.shape[:-2], key.shape[:-2], value.shape[:-2])
    shared = torch.broadcast_shapes(key.shape[:-2], value.shape[:-2], (1,) * len(sizes))
    pairs = ((query, sizes), (key, shared), (value, shared))
    tensors = [tensor if tensor.shape[:-2] == batch else tensor.expand(*batch, -1, -1) for tensor, batch in pairs]
    if mask is not None:
        tensors.append(mask[(None,) * (len(sizes) + 2 - mask.ndim)])
    if options.dropout and replays_serial_rng():
        return _definition(options, tensors, functools.partial(F.dropout, p=options.dropout))
    definition = functools.partial(_definition, options)
    return attend(tensors, _form(options, tensors), options.is_causal, options.dropout, definition)


def _compact(mask: Tensor) -> Tensor:
    """A padding mask that was expanded to all queries is taken for what it is."""
    if mask.requires_grad or all(mask.stride()):
        return mask
    return mask[tuple(slice(None if stride else 1) for stride in mask.stride())]


def _is_causal_bias(mask: Tensor | None) -> bool:
    """Such a tensor's own values mean nothing. Its module is slow to import, and is loaded if there is one."""
    return isinstance(mask, getattr(sys.modules.get("torch.nn.attention.bias"), "CausalBias", ()))


def _from_causal_bias(bias: Any, device: torch.device) -> Tensor | None:
    """The mask, or None if it is that of ``is_causal``."""
    queries, keys = bias.seq_len_q, bias.seq_len_kv
    if bias.variant.name == "UPPER_LEFT" or queries == keys:
        return None
    return torch.arange(keys, device=device) <= torch.arange(keys - queries, keys, device=device)[:, None]


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: Options, is_grouped: bool
) -> Tensor:
    if is_grouped and key.shape[-3] != value.shape[-3]:
        key, value = (tensor.repeat_interleave(query.shape[-3] // tensor.shape[-3], -3) for tensor in (key, value))
    elif is_grouped:  # Keys broadcast over their group of heads, so that they travel only once.
        groups = key.shape[-3], -1
        if mask is not None and mask.ndim > 2:
            mask = mask.unflatten(-3, groups if mask.shape[-3] > 1 else (1, 1))
        grouped = query.unflatten(-3, groups), key.unsqueeze(-3), value.unsqueeze(-3)
        return _broadcast_and_attend(*grouped, mask, options).flatten(-4, -3)
    return _broadcast_and_attend(query, key, value, mask, options)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Arguments that torch would refuse, and a single key, are left to torch."""
    if _is_causal_bias(attn_mask):
        if is_causal:
            raise ValueError("scaled_dot_product_attention takes a CausalBias or is_causal=True, not both.")
        mask = _from_causal_bias(attn_mask, query.device)
        return F.scaled_dot_product_attention(
            query, key, value, mask, dropout_p, mask is None, scale=scale, enable_gqa=enable_gqa
        )
    query, key, value, mask = to_autocast_dtype(query, key, value, None if attn_mask is None else _compact(attn_mask))
    if min(query.ndim, key.ndim, value.ndim) < 2 + enable_gqa or not (query.numel() and key.numel() and value.numel()):
        return NotImplemented
    if enable_gqa and (query.shape[-3] % key.shape[-3] or query.shape[-3] % value.shape[-3]):
        return NotImplemented
    batches = ((*t.shape[:-3], query.shape[-3]) if enable_gqa else t.shape[:-2] for t in (query, key, value))
    shape = (*torch.broadcast_shapes(*batches), query.shape[-2], key.shape[-2])
    fits = query.shape[-1] == key.shape[-1] and key.shape[-2] == value.shape[-2] > 1 and 0 <= dropout_p <= 1
    if not fits or not query.is_floating_point() or not query.dtype == key.dtype == value.dtype:
        return NotImplemented
    if attn_mask is not None:
        is_valid = mask.dtype in (torch.bool, torch.float32, query.dtype) and mask.ndim > 1 and not is_causal
        if not is_valid or torch.broadcast_shapes(attn_mask.shape, shape) != shape:
            return NotImplemented
    options = Options(1 / math.sqrt(query.shape[-1]) if scale is None else scale, is_causal, dropout_p)
    is_grouped = enable_gqa and not query.shape[-3] == key.shape[-3] == value.shape[-3]
    result = _attend(query, key, value, mask, options, is_grouped)
    # Torch's fused kernels, which take 4-D inputs, leave heads inside positions if the query has them so.
    is_fused = query.ndim == len(shape) == 4 and not dropout_p and not (mask is not None and mask.requires_grad)
    if is_fused and query.stride(2) > query.stride(1):
        return result.transpose(1, 2).contiguous().transpose(1, 2)
    return result.contiguous()


ShardTensor.register_function_handler(
    F.scaled_dot_product_attention, lambda _, __, args, kwargs: _attention(*args, **kwargs)
)
has_own_backward.add(F.scaled_dot_product_attention)
