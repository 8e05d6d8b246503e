"""Products of two tensors on any layouts, forward and backward."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from shard_utils._products.evaluation import evaluate, narrowed, sliced
from shard_utils._products.pipeline import Pipeline, pipeline
from shard_utils._products.schedules import Product, Schedule, schedule
from shardtensor._base.context import defers_sums, local_kernel
from shardtensor._communication.movement import traffic
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._tensor.compiling import as_one_op
from shardtensor._tensor.conversion import reshard
from shardtensor._tensor.local import assemble, fetch, grid_of, spec_of
from shardtensor._tensor.tensor import ShardTensor


@dataclass
class Progress:
    """How much of a product that was computed ahead of a loop over ``label`` the loop has used."""

    label: str
    stop: int = 0
    is_open: bool = True


class _Contract(Function):
    @staticmethod
    def forward(
        ctx: Any, left: Tensor, right: Tensor, product: Product, plan: Schedule, progress: Progress | None
    ) -> Tensor:
        ctx.save_for_backward(left, right)
        ctx.product, ctx.plan, ctx.progress = product, plan, progress
        with local_kernel():
            return evaluate(product, plan, left, right)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        operands, plan = ctx.saved_tensors, ctx.plan
        # In a loop, the turns' gradients add up where they are computed and travel once.
        homes = (plan.left, plan.right) if plan.turn else [spec_of(x, plan.out.grid).summed for x in operands]
        return *_gradients(ctx, ctx.product, operands, homes, grad), None, None, None


def _gradients(
    ctx: Any, product: Product, operands: Sequence[Tensor], homes: Sequence[ShardTensorSpec], grad: Tensor
) -> list[Any]:
    progress, shapes = ctx.progress, [operand.shape for operand in operands]
    if progress:
        # Rows that the loop never asked for may hold NaN, which must not leak into the gradients.
        progress.is_open = False
        *operands, grad = (
            narrowed(tensor, labels, progress.label, 0, progress.stop)
            for tensor, labels in zip((*operands, grad), product, strict=True)
        )
    grads: list[Tensor | None] = [None, None]
    for side in (side for side in (0, 1) if ctx.needs_input_grad[side]):
        ours, other = operands[side], operands[1 - side]
        like = sliced(homes[side], product[side], progress.label, 0, progress.stop) if progress else homes[side]
        result = contract(Product(product.out, product[1 - side], product[side]), grad, other.conj(), like)
        missing = [n for dim in reversed(range(ours.ndim)) for n in (0, shapes[side][dim] - ours.shape[dim])]
        grads[side] = F.pad(result, missing) if any(missing) else result
    return grads


class _Pipelined(Function):
    """The moved operands are results too: backward need not send them again, and can itself be differentiated."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, stages: Pipeline, progress: Progress | None) -> Any:
        ctx.stages, ctx.progress = stages, progress
        ctx.set_materialize_grads(False)
        with local_kernel():
            ctx.orders = [x.dim_order() if ctx.needs_input_grad[side] else None for side, x in enumerate((left, right))]
            result, *moved = as_one_op(functools.partial(stages.forward, keeps=True), left, right)
        ctx.save_for_backward(*moved)
        return result, *moved

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *of_moved: Tensor | None) -> Any:
        # Reading the saved tensors may recompute a checkpoint, which must not happen inside a local kernel.
        stages, progress, moved = ctx.stages, ctx.progress, ctx.saved_tensors
        grads: Sequence[Tensor | None] = (None, None)
        stopped_early = progress and progress.stop < stages.homes[2].shape[stages.product.out.index(progress.label)]
        if grad is not None and (torch.is_grad_enabled() or stopped_early):
            grads = _gradients(ctx, stages.product, moved, stages.homes, grad)
        elif grad is not None:
            with local_kernel():
                grads = as_one_op(functools.partial(stages.backward, ctx.orders), grad, *moved)
        terms = zip(grads, of_moved, stages.homes, strict=False)
        return *(_plus(ours, theirs, home) for ours, theirs, home in terms), None, None


def _plus(grad: Tensor | None, other: Tensor | None, spec: ShardTensorSpec) -> Tensor | None:
    if other is None:
        return grad
    return reshard(other, spec) if grad is None else grad + reshard(other, spec)


def contract(
    product: Product, left: Tensor, right: Tensor, like: ShardTensorSpec | None = None, progress: Progress | None = None
) -> Tensor:
    """The product, laid out as ``like`` or else as its operands suggest. Differentiable."""
    asked, product = product.out, product.natural()
    grid = like.grid if like else grid_of("einsum", (left, right))
    if like:
        like = like.with_dims(like.dims[asked.index(label)] for label in product.out)
    for_training = torch.is_grad_enabled() and (left.requires_grad or right.requires_grad)
    specs = spec_of(left, grid).summed, spec_of(right, grid).summed
    plan = schedule(product, *specs, like, for_training)
    stages = pipeline(product, plan, *specs)
    if not for_training:
        with local_kernel(), torch.no_grad():
            # A single stage would overlap nothing, and hold both operands' buffers at once.
            if stages and len(stages.stages) > 1:
                (result,) = as_one_op(stages.forward, left, right)
            else:
                result = evaluate(product, plan, left, right)
    elif stages:
        result = _Pipelined.apply(left, right, stages, progress)[0]
    elif plan.streamed or plan.turn or plan.out.partial:
        result = _Contract.apply(left, right, product, plan, progress)
    else:
        # Backward finds the operands where forward multiplied them, so they are not sent again.
        left, right = (
            _moved(left, plan.left, product.order(product.left)),
            _moved(right, plan.right, product.order(product.right)),
        )
        local_plan = Schedule(plan.left, plan.right, plan.out, plan.out)
        result = reshard(_Contract.apply(left, right, product, local_plan, progress), plan.target)
    return result if asked == product.out else result.permute([product.out.index(label) for label in asked])


def _moved(tensor: Tensor, spec: ShardTensorSpec, order: list[int]) -> Tensor:
    return reshard(tensor, spec, order) if traffic(spec_of(tensor, spec.grid).summed, spec) else tensor


class _Linear(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        result: Any = _project(x, weight, bias)
        ctx.spec = result.spec
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        if defers_sums() and isinstance(grad, ShardTensor) and spec_of(grad, ctx.spec.grid) == ctx.spec:
            with local_kernel():
                return _local_gradients(ctx.needs_input_grad, ctx.spec, grad, x, weight)
        rows = "abcdefghijklmnopqrstuvwx"[: grad.ndim - 1]
        grad_x = grad_weight = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_x = linear(grad, weight.conj().t(), None)
        if ctx.needs_input_grad[1]:
            like = spec_of(weight, grid_of("linear", [x]))
            grad_weight = contract(Product(rows + "y", rows + "z", "yz"), grad, x.conj(), like)
        if ctx.needs_input_grad[2]:
            grad_bias = grad.sum(list(range(grad.ndim - 1)))
        return grad_x, grad_weight, grad_bias


@functools.lru_cache(maxsize=4096)
def _projected(spec: ShardTensorSpec, width: int) -> ShardTensorSpec:
    return spec.with_dims([*spec.dims[:-1], (width, None)])


def _project(x: Any, weight: Tensor, bias: Tensor | None) -> Tensor:
    spec = x.spec.summed
    with local_kernel():
        return assemble(F.linear(fetch(x, spec), weight, bias), _projected(spec, weight.shape[0]))


def _local_gradients(needed: Sequence[bool], spec: ShardTensorSpec, grad: Tensor, x: Any, weight: Tensor) -> Any:
    """For a gradient that is laid out as the result was. The parameters' are sums over ranks, left pending."""
    shard, (width, depth) = fetch(grad, spec), weight.shape
    count, grads = math.prod(shard.shape[:-1]), list[Tensor | None]([None] * 3)
    rows = shard.reshape(count, width)

    def pending(term: Tensor) -> Tensor:
        return assemble(term, ShardTensorSpec.whole(spec.grid, term.shape).with_partial(spec.cut_axes))

    if needed[0]:
        grads[0] = assemble((rows @ weight.conj()).view(*shard.shape[:-1], depth), _projected(spec, depth))
    if needed[1]:
        grads[1] = pending(rows.mT @ fetch(x, x.spec.summed).conj().reshape(count, depth))
    if needed[2]:
        grads[2] = pending(rows.sum(0))
    return tuple(grads)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """``F.linear`` for a 2-D weight. With plain weights and whole channels, each rank just projects its shard."""
    if not any(isinstance(tensor, ShardTensor) for tensor in (x, weight, bias)):
        return F.linear(x, weight, bias)
    is_local = (
        isinstance(x, ShardTensor)
        and len(x.spec.shape) > 1
        and not x.spec.cuts[-1]
        and not isinstance(weight, ShardTensor)
    )
    if is_local and (bias is None or (not isinstance(bias, ShardTensor) and bias.shape == weight.shape[:1])):
        return _Linear.apply(x, weight, bias) if torch.is_grad_enabled() else _project(x, weight, bias)
    rows = "abcdefghijklmnopqrstuvwx"[: x.ndim - 1]
    is_sharded = isinstance(x, ShardTensor) or isinstance(weight, ShardTensor)
    result = contract(Product(rows + "z", "yz", rows + "y"), x, weight) if is_sharded else F.linear(x, weight)
    return result if bias is None else result + bias
