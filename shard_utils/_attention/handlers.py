"""``scaled_dot_product_attention``: a fused recipe beside a pair bias, and otherwise attention over sequences."""

from __future__ import annotations

import functools
import math
import string
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shard_utils._attention.driver import Options, attend
from shard_utils._products.autocast import to_autocast_dtype
from shard_utils._products.fusion import fuse
from shard_utils._products.recipes import (
    Fusion,
    Masked,
    Recipe,
    Scaled,
    Step,
    multiply,
    safe_softmax,
    without_unit_dims,
)
from shard_utils._products.schedules import Product
from shardtensor._communication.exchange import accumulation_dtype
from shardtensor._layout.block import replays_serial_rng
from shardtensor._tensor.conversion import reshard
from shardtensor._tensor.local import grid_of, spec_of
from shardtensor._tensor.tensor import ShardTensor

Drop = Callable[[Tensor], Tensor] | None

#: Up to this many bytes of keys are gathered once for a loop over blocks of queries, and not sent round on each turn.
_KEYS_FOR_A_LOOP = 2**20
_hide = Masked(-math.inf, hides=False)


def _as_recipe(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: Options, drop: Drop) -> Tensor:
    """Queries are labelled Q, keys K, their channels D and the values' E."""
    sizes = torch.broadcast_shapes(query.shape[:-2], key.shape[:-2], value.shape[:-2])
    batch, wide, grid = (
        string.ascii_lowercase[: len(sizes)],
        accumulation_dtype(query.dtype),
        grid_of("attention", (query, key, value, mask)),
    )
    shape = (*sizes, query.shape[-2], value.shape[-1])
    query = query.expand(*sizes, -1, -1) if query.shape[:-2] != sizes else query
    given = [
        (query, batch + "QD"),
        (key, batch + "KD"),
        *[(mask, batch + "QK")] * (mask is not None),
        (value, batch + "KE"),
    ]
    named = [without_unit_dims(tensor, labels) for tensor, labels in given if tensor is not None]
    tensors, terms = [tensor for tensor, _ in named], [labels for _, labels in named]
    rows = terms[0].removesuffix("D")
    steps = [Step(Scaled(options.scale), wide)]
    if mask is not None:
        steps.append(Step(_hide if mask.dtype == torch.bool else torch.add, wide, (terms[2],)))
    if options.is_causal:
        places = [
            without_unit_dims(torch.arange(t.shape[-2], device=t.device), own) for t, own in ((query, "Q"), (key, "K"))
        ]
        tensors[2:2] = [tensor for tensor, _ in places]
        steps.append(Step(lambda logits, row, column: _hide(logits, column <= row), wide, (places[0][1], "K")))
    steps.append(Step(safe_softmax, wide, softmax="K"))
    recipe = Recipe(Product(terms[0], terms[1], rows + "K"), tuple(steps), wide)
    consumer = Product(rows + "K", terms[-1], rows + "E" * (shape[-1] > 1))
    if drop:  # It takes all of the weights, which are then tiled.
        with torch.autocast(query.device.type, enabled=False):
            tensors = [reshard(tensor, spec_of(tensor, grid)) for tensor in tensors]
            weights = drop(recipe.run(tensors[:-1]).contiguous())
            return multiply(consumer, weights, tensors[-1].to(wide)).to(value.dtype).reshape(shape)

    return fuse(Fusion(recipe, consumer), tensors).view(shape)


def _as_sequences(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: Options) -> Tensor:
    sizes = torch.broadcast_shapes(query.shape[:-2], key.shape[:-2], value.shape[:-2])
    shared = torch.broadcast_shapes(key.shape[:-2], value.shape[:-2], (1,) * len(sizes))
    pairs = ((query, sizes), (key, shared), (value, shared))
    tensors = [tensor if tensor.shape[:-2] == batch else tensor.expand(*batch, -1, -1) for tensor, batch in pairs]
    if mask is not None:
        tensors.append(mask[(None,) * (len(sizes) + 2 - mask.ndim)])

    def definition(given: Sequence[Tensor], drop: Drop) -> Tensor:
        return _as_recipe(given[0], given[1], given[2], given[3] if given[3:] else None, options, drop)

    return attend(tensors, options, definition)


def _suits_recipe(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """Whether there is a pair bias that is tiled or serves sharded rows, or this is a turn of a loop over queries."""
    grid = grid_of("scaled_dot_product_attention", (query, key, value, mask))
    if mask is not None and mask.is_floating_point() and min(mask.shape[-2:]) > 1:
        return bool(spec_of(mask, grid).cut_axes) or any(spec_of(key, grid).cuts[:-2])
    return bool(spec_of(query, grid).window) and not spec_of(key, grid).window and key.nbytes <= _KEYS_FOR_A_LOOP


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
    is_recipe = replays_serial_rng() if options.dropout else _suits_recipe(query, key, value, mask)
    if is_grouped and (is_recipe or key.shape[-3] != value.shape[-3]):
        key, value = (tensor.repeat_interleave(query.shape[-3] // tensor.shape[-3], -3) for tensor in (key, value))
    elif is_grouped:  # Keys broadcast over their group of heads, so that they travel only once.
        groups = key.shape[-3], -1
        if mask is not None and mask.ndim > 2:
            mask = mask.unflatten(-3, groups if mask.shape[-3] > 1 else (1, 1))
        grouped = query.unflatten(-3, groups), key.unsqueeze(-3), value.unsqueeze(-3)
        return _as_sequences(*grouped, mask, options).flatten(-4, -3)
    if is_recipe:
        drop = functools.partial(F.dropout, p=options.dropout) if options.dropout else None
        return _as_recipe(query, key, value, mask, options, drop)
    return _as_sequences(query, key, value, mask, options)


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


def _is_left_aligned(_: Tensor, is_real: Tensor) -> bool:
    """``nn.TransformerEncoder`` asks this of its padding, passing the whole sequence, before it sees a subclass."""
    return bool((is_real[:, 1:] <= is_real[:, :-1]).all())


ShardTensor.register_dispatch_handler(torch.ops.aten._nested_tensor_from_mask_left_aligned.default, _is_left_aligned)
ShardTensor.register_function_handler(
    F.scaled_dot_product_attention, lambda _, __, args, kwargs: _attention(*args, **kwargs)
)
