"""The pair operations of AlphaFold-style models, for authors of new ones.

Each is the plain PyTorch that such models write, so on sharded tensors it runs the same distributed
algorithms. Plain tensors go straight to the kernels. Leading dims (``...``) broadcast.
"""

from __future__ import annotations

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from shard_utils._kernels.attention import masked_logit
from shard_utils._kernels.plain import plain_attention, plain_outer_projection

_TRIANGLES = {"outgoing": "...ikc,...jkc->...ijc", "incoming": "...kic,...kjc->...ijc"}


def triangle_multiplication(a: Tensor, b: Tensor, direction: Literal["outgoing", "incoming"] = "outgoing") -> Tensor:
    """For each edge ``ij``, the sum over ``k`` of ``a[ik] * b[jk]`` (outgoing) or ``a[ki] * b[kj]`` (incoming).

    Args:
        a, b: ``[..., L, L, C]``, already gated and masked.

    Returns:
        ``[..., L, L, C]``.
    """
    if direction not in _TRIANGLES:
        raise ValueError(f'triangle_multiplication: direction is "outgoing" or "incoming", not {direction!r}.')
    _check_shapes("triangle_multiplication", a=(a, "L L C"), b=(b, "L L C"))
    return torch.einsum(_TRIANGLES[direction], a, b)


def triangle_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor,
    mask: Tensor | None = None,
    *,
    node: Literal["starting", "ending"] = "starting",
    scale: float | None = None,
) -> Tensor:
    """Edge ``ij`` attends to edges ``ik`` with ``bias[jk]`` (starting node), or to ``kj`` with ``bias[ki]`` (ending).

    Args:
        q, k: ``[..., L, L, H, D]``.
        v: ``[..., L, L, H, E]``.
        bias: ``[..., L, L, H]``.
        mask: ``[..., L, L]``, zero for edges that are not attended to.
        scale: The factor on ``q``; by default ``D ** -0.5``.

    Returns:
        ``[..., L, L, H, E]``.
    """
    if node not in ("starting", "ending"):
        raise ValueError(f'triangle_attention: node is "starting" or "ending", not {node!r}.')
    _check_shapes(
        "triangle_attention",
        q=(q, "L L H D"),
        k=(k, "L L H D"),
        v=(v, "L L H E"),
        bias=(bias, "L L H"),
        mask=(mask, "L L"),
    )
    if node == "ending":
        q, k, v = (x.transpose(-4, -3) for x in (q, k, v))
        bias, mask = bias.transpose(-3, -2), None if mask is None else mask.mT
    q, k, v = (x.transpose(-3, -2) for x in (q, k, v))
    keep = None if mask is None else mask[..., None, None, :]
    out = biased_attention(q, k, v, bias.movedim(-1, -3).unsqueeze(-4), keep, scale).transpose(-3, -2)
    return out.transpose(-4, -3) if node == "ending" else out


def attention_pair_bias(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor | None = None, *, scale: float | None = None
) -> Tensor:
    """Token ``i`` attends to tokens ``j`` with ``bias[ij]``.

    Args:
        q: ``[..., I, H, D]``.
        k: ``[..., J, H, D]``.
        v: ``[..., J, H, E]``.
        bias: ``[..., I, J, H]``.
        mask: ``[..., J]``, zero for tokens that are not attended to.
        scale: The factor on ``q``; by default ``D ** -0.5``.

    Returns:
        ``[..., I, H, E]``.
    """
    _check_shapes(
        "attention_pair_bias", q=(q, "I H D"), k=(k, "J H D"), v=(v, "J H E"), bias=(bias, "I J H"), mask=(mask, "J")
    )
    q, k, v = (x.transpose(-3, -2) for x in (q, k, v))
    keep = None if mask is None else mask[..., None, None, :]
    return biased_attention(q, k, v, bias.movedim(-1, -3), keep, scale).transpose(-3, -2)


def outer_product_mean(
    a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None, mask: Tensor | None = None
) -> Tensor:
    """A linear map of the mean, over sequences ``s``, of the outer product of ``a[si]`` and ``b[sj]``.

    Args:
        a: ``[..., S, L, C]``.
        b: ``[..., S, L, D]``.
        weight, bias: ``[E, C * D]`` and ``[E]``, as in ``nn.Linear``.
        mask: ``[..., S, L]``, zero for positions to leave out. A pair that no sequence covers has mean zero.

    Returns:
        ``[..., L, L, E]``.
    """
    _check_shapes("outer_product_mean", a=(a, "S L C"), b=(b, "S L D"), mask=(mask, "S L"))
    if weight.ndim != 2 or weight.shape[1] != a.shape[-1] * b.shape[-1]:
        raise ValueError(
            f"outer_product_mean: weight must be [E, C * D = {a.shape[-1] * b.shape[-1]}], not {list(weight.shape)}."
        )
    count: Tensor | int = max(a.shape[-3], 1)
    if mask is not None:
        keep = (mask != 0).to(a.dtype)
        a, b = a * keep[..., None], b * keep[..., None]
        count = torch.einsum("...si,...sj->...ij", keep, keep).clamp(min=1)[..., None]
    if (projected := plain_outer_projection(a, b, weight, count)) is not None:
        return projected if bias is None else projected + bias.to(projected.dtype)
    outer = torch.einsum("...sic,...sjd->...ijcd", a, b)
    return F.linear(outer.reshape(*outer.shape[:-2], weight.shape[1]) / count, weight, bias)


def pair_weighted_averaging(v: Tensor, logits: Tensor, mask: Tensor | None = None) -> Tensor:
    """In every sequence, position ``i`` takes the average of ``v[sj]`` with weights ``softmax(logits[ij])`` over ``j``.

    Args:
        v: ``[..., S, L, H, D]``.
        logits: ``[..., L, L, H]``.
        mask: ``[..., L, L]``, zero for pairs that get no weight.

    Returns:
        ``[..., S, L, H, D]``.
    """
    _check_shapes("pair_weighted_averaging", v=(v, "S L H D"), logits=(logits, "L L H"), mask=(mask, "L L"))
    if mask is not None:
        logits = logits + (mask == 0).to(logits.dtype)[..., None] * masked_logit(logits.dtype)
    return torch.einsum("...hij,...sjhd->...sihd", logits.movedim(-1, -3).softmax(-1), v)


def biased_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    """Attention over the last two dims. ``bias`` and ``mask`` broadcast against the logits."""
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    hidden = None if mask is None else mask == 0
    if (result := plain_attention(q, k, v, bias, hidden, scale)) is not None:
        return result
    logits = torch.matmul(q * scale, k.transpose(-1, -2))
    logits = logits + bias.to(logits.dtype)
    if hidden is not None:
        logits = logits.masked_fill(hidden, masked_logit(logits.dtype))
    return torch.matmul(logits.softmax(-1), v)


def _check_shapes(function: str, **arguments: tuple[Tensor | None, str]) -> None:
    """Each argument comes with names for its last dims. Dims of one name must be equally long."""
    lengths: dict[str, int] = {}
    for name, (tensor, dims) in arguments.items():
        if tensor is None:
            continue
        labels = dims.split()
        known = "".join(f", {label} = {n}" for label, n in lengths.items() if label in labels)
        last = zip(labels, tensor.shape[-len(labels) :], strict=True)
        if tensor.ndim < len(labels) or any(lengths.setdefault(label, n) != n for label, n in last):
            raise ValueError(f"{function}: {name} must be [..., {', '.join(labels)}]{known}, not {list(tensor.shape)}.")
