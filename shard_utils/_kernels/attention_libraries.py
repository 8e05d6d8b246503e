"""Other libraries' fused attention, for the forms in which it gives the same answer."""

from __future__ import annotations

import importlib
import math

import torch
import torch.nn.functional as F

from shard_utils._kernels.attention import Attention
from shard_utils._kernels.interface import Backend, Tensors, blocks, by_autograd, pick

_HALVES = (torch.float16, torch.bfloat16)
#: What cuEquivariance puts in place of a masked logit.
_CUEQUIVARIANCE_FILL = -1e9


def _sdpa_accepts(form: Attention) -> bool:
    """For other widths and dtypes, torch's function would hold all of the logits on some devices."""
    width = form.widths[0]
    if form.is_partial or form.widths[1] != width or width % 8 or form.dtype == torch.float64:
        return False
    if form.mask:
        return not form.biases and form.is_safe and form.mask.fill == -math.inf and form.mask.spans[-1]
    if not form.biases:
        return True
    # Its backward starts from one log-sum-exp, which is wrong in rows that a bias of -1e9 masks fully.
    bias = form.biases[0]
    is_plain = len(form.biases) == 1 and bias.dtype == form.dtype and bias.spans[-1]
    return is_plain and form.is_safe and form.logit_dtype == form.wide and not any(form.needs_grad)


def _sdpa(form: Attention, tensors: Tensors) -> Tensors:
    shape = (*tensors[0].shape[:-1], form.widths[1])
    given = [t[(None,) * (4 - t.ndim)] for t in (t if t.stride(-1) == 1 else t.contiguous() for t in tensors)]
    if form.mask and form.mask.hides:
        given[3] = ~given[3]
    results = []
    # The fused kernels take exactly two batch dims.
    for block in blocks(given[0].shape[:-4], 1, 1):
        q, k, v, *term = (pick(tensor, block).flatten(0, -4) for tensor in given)
        results.append(F.scaled_dot_product_attention(q, k, v, term[0] if term else None, scale=form.scale))
    return [(torch.stack(results) if len(results) > 1 else results[0]).reshape(shape)]


def _rows_and_heads(form: Attention) -> tuple[int, int] | None:
    """For triangle attention, the batch dim that the bias lacks and the one that the mask lacks."""
    if len(form.biases) != 1 or not form.mask or form.batch_dims not in (2, 3):
        return None
    rows, heads = ([d for d, has in enumerate(spans) if not has] for spans in (form.biases[0].spans, form.mask.spans))
    if len(rows) != 1 or heads[1:] != [form.batch_dims] or rows[0] >= form.batch_dims or rows[0] == heads[0]:
        return None
    return rows[0], heads[0]


def _cuequivariance_accepts(form: Attention) -> bool:
    """For other widths, its function would hold all of the logits."""
    width = form.widths[0]
    widest, step = (128, 8) if form.dtype in _HALVES else (32, 4)
    fits = form.dtype != torch.float64 and width == form.widths[1] <= widest and not width % step
    is_its_mask = form.mask is not None and form.mask.fill == _CUEQUIVARIANCE_FILL
    return fits and is_its_mask and not form.is_partial and _rows_and_heads(form) is not None


def _cuequivariance(form: Attention, tensors: Tensors) -> Tensors:
    dims = _rows_and_heads(form)
    assert dims and form.mask
    q, k, v, bias, mask = (t.movedim(dims, (-4, -3))[(None,) * (5 - t.ndim)] for t in tensors)
    attend = importlib.import_module("cuequivariance_torch").triangle_attention
    shown = ~mask if form.mask.hides else mask
    # Where a row has no keys, some of its kernels give zeros, and backward starts from a log-sum-exp rounded to -1e9.
    is_blind = ~shown.any(-1, keepdim=True)
    result = attend(q, k, v, bias, mask=shown | is_blind, scale=form.scale)
    result = torch.where(is_blind, v.mean(-2, keepdim=True), result)
    return [(result if form.batch_dims == 3 else result[0]).movedim((-4, -3), dims)]


SDPA = Backend("sdpa", _sdpa, by_autograd(_sdpa), _sdpa_accepts, ("cpu", "cuda"), is_traceable=True)
CUEQUIVARIANCE = Backend(
    "cuequivariance",
    _cuequivariance,
    by_autograd(_cuequivariance),
    _cuequivariance_accepts,
    ("cuda",),
    "cuequivariance_ops_torch",
    is_traceable=True,
)
