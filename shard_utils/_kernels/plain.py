"""The kernels as differentiable functions of plain tensors."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function, forward_ad

from shard_utils._kernels.attention import Attention, Bias, Mask, masked_logit
from shard_utils._kernels.interface import Backend, Tensors
from shard_utils._kernels.outer import OuterProjection
from shard_utils._kernels.selection import choose
from shard_utils._products.autocast import to_autocast_dtype
from shard_utils._products.contraction import gradients_of
from shardtensor._base.context import local_kernel
from shardtensor._communication.exchange import accumulation_dtype
from shardtensor._tensor.local import grid_of


class _Kernel(Function):
    @staticmethod
    def forward(ctx: Any, backend: Backend, form: Attention | OuterProjection, *tensors: Tensor) -> Tensor:
        ctx.backend, ctx.form = backend, form
        with local_kernel():
            result, *statistics = backend.forward(form, tensors)
        # A copy, as the caller may write to the result.
        kept = (result.clone(), *statistics) if statistics and any(form.needs_grad) else ()
        ctx.save_for_backward(*tensors, *kept)
        return result.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        form, saved = ctx.form, ctx.saved_tensors
        tensors, outputs = saved[: len(form.needs_grad)], saved[len(form.needs_grad) :]
        if torch.is_grad_enabled():
            return None, None, *gradients_of(form.definition, tensors, form.needs_grad, grad)
        with local_kernel():
            return None, None, *ctx.backend.backward(form, tensors, grad, outputs)


def needing_grad(tensors: Tensors) -> tuple[bool, ...]:
    return tuple(torch.is_grad_enabled() and tensor.requires_grad for tensor in tensors)


def in_domain_parallel() -> bool:
    try:
        return bool(grid_of("a kernel", ()))
    except IndexError:
        return False


def _factors(factors: Tensors, *others: object) -> list[Tensor] | None:
    """The factors after autocast, if a kernel may run. Subclasses, transforms and tracing must see torch's own ops."""
    if torch.compiler.is_compiling() or in_domain_parallel():
        return None
    for tensor in (value for value in (*factors, *others) if isinstance(value, Tensor)):
        is_transformed = torch.func.debug_unwrap(tensor, recurse=False) is not tensor
        if type(tensor) not in (Tensor, nn.Parameter) or is_transformed or not tensor.numel():
            return None
        if forward_ad.unpack_dual(tensor).tangent is not None:
            return None
    cast = to_autocast_dtype(*factors)
    return cast if all(tensor.is_floating_point() and tensor.dtype == cast[0].dtype for tensor in cast) else None


def plain_attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, hidden: Tensor | None, scale: float
) -> Tensor | None:
    """Attention over the last two dims, if the tensors are plain."""
    if not (factors := _factors([q, k, v], bias, hidden)):
        return None
    q, k, v = factors
    terms = [bias.to(q.dtype), *([] if hidden is None else [hidden])]
    batch = torch.broadcast_shapes(*(tensor.shape[:-2] for tensor in (q, k, v, *terms)))
    terms = [term[(None,) * (len(batch) + 2 - term.ndim)] for term in terms]
    units = [dim for dim, length in enumerate(batch) if length == 1]
    tensors = [tensor.squeeze(units) for tensor in (*(t.expand(*batch, -1, -1) for t in (q, k, v)), *terms)]
    spans = [tuple(length > 1 for length in term.shape) for term in tensors[3:]]
    form = Attention(
        dtype=q.dtype,
        batch_dims=len(batch) - len(units),
        widths=(k.shape[-1], v.shape[-1]),
        scale=scale,
        logit_dtype=q.dtype,
        biases=(Bias(q.dtype, spans[0]),),
        mask=None if hidden is None else Mask(spans[1], masked_logit(q.dtype), hides=True),
        needs_grad=needing_grad(tensors),
    )
    return _Kernel.apply(choose(form, q.device), form, *tensors).reshape(*batch, q.shape[-2], v.shape[-1])


def plain_outer_projection(a: Tensor, b: Tensor, weight: Tensor, count: Tensor | int) -> Tensor | None:
    """The projection of the outer product over ``count``, which is a number or ``[..., I, J, 1]``, if all are plain."""
    if not (factors := _factors([a, b, weight], count)):
        return None
    a, b, weight = factors
    shape = (*torch.broadcast_shapes(a.shape[:-3], b.shape[:-3]), a.shape[-2], b.shape[-2])
    wide = accumulation_dtype(a.dtype)
    divisor = count[..., 0].to(wide) if isinstance(count, Tensor) else a.new_full((), count, dtype=wide)
    tensors = [
        *(factor.expand(*shape[:-2], -1, -1, -1).reshape(-1, *factor.shape[-3:]) for factor in (a, b)),
        weight.unflatten(1, (a.shape[-1], b.shape[-1])),
        divisor.expand(shape).reshape(-1, *shape[-2:]),
    ]
    form = OuterProjection(a.dtype, (a.shape[-1], b.shape[-1], len(weight)), needing_grad(tensors))
    return _Kernel.apply(choose(form, a.device), form, *tensors).reshape(*shape, -1)
