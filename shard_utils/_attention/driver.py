"""From sharded operands to a plan, its run and its gradients."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from shard_utils._attention.dropout import Dropout
from shard_utils._attention.plans import Plan, plan_attention
from shard_utils._attention.ring import Work
from shard_utils._attention.tiles import Tiling
from shard_utils._kernels.attention import Attention, Bias, Mask
from shard_utils._products.recipes import gradients_of
from shardtensor._base.context import local_kernel
from shardtensor._communication.exchange import accumulation_dtype
from shardtensor._communication.movement import move, traffic
from shardtensor._layout.strides import order_of
from shardtensor._rules.random import random_key
from shardtensor._tensor.compiling import as_one_op
from shardtensor._tensor.conversion import reshard
from shardtensor._tensor.local import assemble, fetch, grid_of, spec_of

#: The same attention in ops that can be differentiated twice, given the tensors and what drops weights.
Definition = Callable[[Sequence[Tensor], Callable[[Tensor], Tensor] | None], Tensor]


class Options(NamedTuple):
    scale: float
    is_causal: bool
    dropout: float


def _forward(plan: Plan, tiling: Tiling, seed: Tensor, *tensors: Tensor) -> list[Tensor]:
    """The sharded result, and then what backward needs beside the operands."""
    with local_kernel():
        last = tensors[0].ndim - 1
        order = [*(dim for dim in order_of(tensors[0].stride()) if dim != last), last]
        result, *statistics = Work(plan, tiling, seed, tensors).forward(order)
        if not any(tiling.form.needs_grad):
            return [assemble(result, plan.out.summed, order)]
        # A copy, as the caller may write to the result.
        return [assemble(result.clone(), plan.out.summed, order), result, *statistics]


def _backward(plan: Plan, tiling: Tiling, grad: Tensor, seed: Tensor, *saved: Tensor) -> list[Tensor | None]:
    tensors, outputs = saved[:-3], saved[-3:]
    grads: list[Tensor | None] = [None] * len(tensors)
    axes = {*plan.out.cut_axes, *plan.out.partial}
    with local_kernel():
        sums = Work(plan, tiling, seed, tensors).backward(fetch(grad, plan.out.summed), outputs)
        for i in list(sums):
            spec = plan.operands[i].with_partial(axes - set(plan.operands[i].cut_axes))
            home = spec_of(tensors[i], spec.grid).summed
            grads[i] = assemble(move(sums.pop(i), spec, home).to(tensors[i].dtype), home, order_of(tensors[i].stride()))
    return grads


class _Attend(Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, tiling: Tiling, definition: Definition, seed: Tensor, *tensors: Tensor) -> Tensor:
        ctx.plan, ctx.tiling, ctx.definition = plan, tiling, definition
        result, *kept = as_one_op(functools.partial(_forward, plan, tiling), seed, *tensors)
        ctx.save_for_backward(seed, *tensors, *kept)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        seed, *saved = ctx.saved_tensors
        if torch.is_grad_enabled():
            drop = Dropout(ctx.tiling.dropout, seed).apply if ctx.tiling.dropout else None
            grads = gradients_of(lambda each: ctx.definition(each, drop), saved[:-3], ctx.tiling.form.needs_grad, grad)
        else:
            grads = as_one_op(functools.partial(_backward, ctx.plan, ctx.tiling), grad, seed, *saved)
        return None, None, None, None, *grads


def _form(plan: Plan, options: Options, tensors: Sequence[Tensor]) -> Attention:
    q, _, v, *mask = tensors
    needs_grad = tuple(torch.is_grad_enabled() and tensor.requires_grad for tensor in tensors)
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
        needs_grad=needs_grad,
        is_safe=True,
        is_partial=any((plan.ring, plan.out.partial, options.is_causal, options.dropout, *needs_grad)),
    )


def attend(tensors: Sequence[Tensor], options: Options, definition: Definition) -> Tensor:
    """Attention of queries, keys, values and any mask. Keys and values may broadcast, alike, along batch dims."""
    grid, device = grid_of("scaled_dot_product_attention", tensors), tensors[0].device
    specs = tuple(spec_of(tensor, grid).summed for tensor in tensors)
    plan = plan_attention(specs, options.is_causal)
    tiling = Tiling(_form(plan, options, tensors), plan.operands[0], options.is_causal, options.dropout, device)
    with local_kernel():
        seed = random_key(grid, device) if options.dropout else torch.empty(0, device=device)
    # Operands move for good, so that backward need not send them again.
    moves = zip(tensors, specs, plan.operands, strict=True)
    moved = (reshard(tensor, new) if traffic(old, new) else tensor for tensor, old, new in moves)
    return reshard(_Attend.apply(plan, tiling, definition, seed, *moved), plan.target)
