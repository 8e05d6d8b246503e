"""Running a recipe and the product that consumes it together, so that the value between them never exists.

This is attention of every kind, and the outer product mean. A kernel does each rank's work if one fits, and else the
recipe runs block by block. If the ranks hold different keys of a softmax, they merge their statistics.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from shard_utils._kernels.attention import finite
from shard_utils._kernels.plain import needing_grad
from shard_utils._products.fusion_plans import FusionPlan, plan_fusion
from shard_utils._products.local_work import LocalWork, RecipeBlocks
from shard_utils._products.patterns import match_kernel
from shard_utils._products.recipes import Fusion, aligned, gradients_of
from shardtensor._base.context import local_kernel
from shardtensor._communication.exchange import accumulation_dtype
from shardtensor._communication.movement import move, start_move, traffic
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._tensor.compiling import as_one_op
from shardtensor._tensor.conversion import reshard
from shardtensor._tensor.local import assemble, fetch, grid_of, spec_of


def _shards(plan: FusionPlan, tensors: Sequence[Tensor]) -> list[Tensor]:
    pairs = zip(tensors, plan.operands, strict=True)
    return [fetch(tensor, spec, None, None if spec.window else plan.turn).detach() for tensor, spec in pairs]


def _merged(fusion: Fusion, spec: ShardTensorSpec, weighted: Tensor, peak: Tensor, total: Tensor) -> list[Tensor]:
    """The result over all ranks' keys, and each row's largest logit and sum of weights."""
    rows, out = fusion.separable, fusion.consumer.out
    stats = spec.with_dims(spec.dims[out.index(label)] for label in rows)
    highest = finite(move(peak, stats, stats.summed, None, lambda a, b: torch.maximum(a, b, out=a)))
    scale = (peak - highest).exp_()
    all_weighted = start_move(weighted.mul_(aligned(scale, rows, out)), spec, spec.summed)
    total = move(total * scale, stats, stats.summed)
    if fusion.is_safe:
        total = total.masked_fill(total == 0, 1)
    return [all_weighted() / aligned(total, rows, out), highest, total]


def _forward(fusion: Fusion, plan: FusionPlan, work: LocalWork, *tensors: Tensor) -> list[Tensor]:
    """The result, and then what backward needs beside the operands."""
    outputs = work.forward(_shards(plan, tensors))
    if work.merges:
        outputs = _merged(fusion, plan.out, *outputs)
    result = outputs[0] if work.merges else move(outputs[0], plan.out, plan.out.summed)
    # Statistics are of use only with the result, to which the caller may write.
    kept = outputs if outputs[1:] and any(work.needs_grad) else ()
    return [assemble(result.to(tensors[-1].dtype, copy=bool(kept)), plan.out.summed), *kept]


def _backward(plan: FusionPlan, work: LocalWork, grad: Tensor, *saved: Tensor) -> list[Tensor | None]:
    tensors, outputs = saved[: len(plan.operands)], saved[len(plan.operands) :]
    sums = work.backward(_shards(plan, tensors), fetch(grad, plan.out.summed), outputs)
    grads: list[Tensor | None] = [None] * len(tensors)
    axes = {axis for spec in plan.operands for axis in spec.cut_axes}
    for i in sorted(sums):
        spec = plan.operands[i].with_partial(axes - set(plan.operands[i].cut_axes))
        # In a loop, the turns' gradients add up where they are computed and travel once.
        home = spec if plan.turn else spec_of(tensors[i], spec.grid).summed
        # Backends differ in the dtypes of their gradients, and ranks with empty shards use another.
        term = sums.pop(i).to(accumulation_dtype(tensors[i].dtype) if spec.partial else tensors[i].dtype)
        grads[i] = assemble(move(term, spec, home).to(tensors[i].dtype), home)
    return grads


class _Fused(Function):
    @staticmethod
    def forward(ctx: Any, fusion: Fusion, plan: FusionPlan, work: LocalWork, *tensors: Tensor) -> Tensor:
        ctx.fusion, ctx.plan, ctx.work = fusion, plan, work
        with local_kernel():
            result, *kept = _whole(plan, functools.partial(_forward, fusion, plan, work), *tensors)
        ctx.save_for_backward(*tensors, *kept)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        needed, saved = ctx.needs_input_grad[3:], ctx.saved_tensors
        if torch.is_grad_enabled():
            return None, None, None, *gradients_of(ctx.fusion.run, saved[: len(needed)], needed, grad)
        with local_kernel():
            return None, None, None, *_whole(ctx.plan, functools.partial(_backward, ctx.plan, ctx.work), grad, *saved)


def _whole(plan: FusionPlan, function: Callable[..., Sequence[Any]], *tensors: Tensor) -> Sequence[Any]:
    """The turns of a loop share what they fetch, which they could not do from inside separate ops."""
    return function(*tensors) if plan.turn else as_one_op(function, *tensors)


def fuse(fusion: Fusion, tensors: Sequence[Tensor]) -> Tensor:
    """The consumer's result, contiguous. Differentiable."""
    grid, consumer, terms = grid_of("a fused product", tensors), fusion.consumer, fusion.terms
    normalised = [step.softmax for step in fusion.recipe.steps if fusion.mergeable_step is None]
    cuttable = "".join(label for label in consumer.left if label not in normalised)
    specs = [spec_of(tensor, grid).summed for tensor in tensors]
    plan = plan_fusion(tuple(zip(terms, specs, strict=True)), cuttable, fusion.separable, consumer.out)
    merges = bool(plan.out.partial) and fusion.mergeable_step is not None
    needs_grad = needing_grad(tensors)
    work = match_kernel(fusion, tensors, needs_grad, merges, grid) or RecipeBlocks(
        fusion, plan.budget, needs_grad, merges
    )
    result = _run(
        fusion, plan, work, [_settled(*each, plan) for each in zip(tensors, specs, plan.operands, strict=True)]
    )
    return reshard(result, plan.target)


def _settled(tensor: Tensor, old: ShardTensorSpec, new: ShardTensorSpec, plan: FusionPlan) -> Tensor:
    """An operand moves for good if it fits, so that backward need not send it again. Else it is fetched per use."""
    fits = new.largest_shard <= 1.5 * plan.budget and len(new.cut_axes) >= len(old.cut_axes)
    return reshard(tensor, new) if traffic(old, new) and fits and not plan.turn else tensor


def _run(fusion: Fusion, plan: FusionPlan, work: LocalWork, tensors: Sequence[Tensor]) -> Tensor:
    label = plan.streamed
    if label is None:
        return _Fused.apply(fusion, plan, work, *tensors)
    pieces, place = [], fusion.consumer.out.index(label)
    for start, stop in plan.blocks:
        parts, specs = list(tensors), list(plan.operands)
        for i, labels in enumerate(fusion.terms):
            if label in labels:
                dim = labels.index(label)
                parts[i], specs[i] = parts[i].narrow(dim, start, stop - start), specs[i].sliced(dim, start, stop)
        step = plan._replace(operands=tuple(specs), out=plan.out.sliced(place, start, stop))
        pieces.append(_Fused.apply(fusion, step, work, *parts))
    return torch.cat(pieces, place)
