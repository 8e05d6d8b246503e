"""The one driver of distributed attention: from sharded operands to a plan, its run in stages, and its gradients."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from shard_utils._attention.dropout import Dropout
from shard_utils._attention.plans import Plan, plans_for, stages_of
from shard_utils._attention.ring import Work
from shard_utils._attention.tiles import Tiling
from shard_utils._kernels.attention import Attention
from shard_utils._products.contraction import gradients_of
from shard_utils._products.stages import Result, Source, Wait, overlapped
from shardtensor._communication.exchange import accumulation_dtype
from shardtensor._communication.movement import traffic
from shardtensor._layout.spec import ShardTensorSpec as Spec
from shardtensor._layout.strides import order_of
from shardtensor._lazy.evaluation import evaluating
from shardtensor._lazy.relocation import bytes_sent, cheaper_leaves
from shardtensor._rules.random import random_key
from shardtensor._tensor import lazy
from shardtensor._tensor.compiling import as_one_op
from shardtensor._tensor.conversion import reshard
from shardtensor._tensor.local import fetch, grid_of, spec_of

#: The same attention in ops that can be differentiated twice, given the tensors and what drops weights.
Definition = Callable[[Sequence[Tensor], Callable[[Tensor], Tensor] | None], Tensor]


class Job(NamedTuple):
    """A call of attention. Its tensors are the queries, keys and values, and then the terms on the logits."""

    plan: Plan
    tiling: Tiling

    @staticmethod
    def of(tensors: Sequence[Tensor], form: Attention, is_causal: bool = False, dropout: float = 0.0) -> Job:
        grid = grid_of("attention", tensors)
        specs = tuple(spec_of(tensor, grid).summed for tensor in tensors)
        plan = min(plans_for(specs, is_causal), key=functools.partial(_cost, tensors))
        # Torch's fused kernels give statistics, and with those their backward need not run forward again.
        wants_statistics = any(form.needs_grad) and not form.biases and form.is_safe
        form = form._replace(is_partial=any((plan.ring, plan.out.partial, is_causal, dropout, wants_statistics)))
        return Job(plan, Tiling(form, plan.operands[0], is_causal, dropout, tensors[0].device))

    def forward(self, seed: Tensor, *tensors: Tensor) -> list[Any]:
        """The result, and then three tensors or Nones that backward needs beside the operands."""
        with evaluating():
            result, *statistics = as_one_op(self._forward, seed, *tensors)
            # A copy, as the caller may write to the result. It is only made if that happens.
            return [result, *([result.clone(), *statistics] if statistics else [None] * 3)]

    def backward(self, seed: Tensor, grad: Tensor, tensors: Sequence[Tensor], kept: Sequence[Any]) -> Sequence[Any]:
        with evaluating():
            return as_one_op(self._backward, seed, grad, *tensors, *(each for each in kept if each is not None))

    def _stages(self, seed: Tensor, tensors: Sequence[Tensor], rows: Sequence[Tensor]) -> Iterator[tuple[Work, Any]]:
        """Each stage's work, and its part of tensors that have a row for each query."""
        plan, grid = self.plan, self.plan.out.grid
        stages = [plan] if self.tiling.is_causal or self.tiling.dropout else stages_of(plan)
        # Terms are narrow and every block of the logits reads them, so they are stored.
        fixed = {
            place: fetch(tensors[place], spec)
            for place, spec in enumerate(stages[0].operands)
            if place > 2 and spec.is_partition
        }
        terms = [place for place in range(3, len(tensors)) if place not in fixed]
        groups = tensors[:3], [tensors[place] for place in terms], rows
        sources = [Source(group, grid) for group in groups]

        def start(stage: Plan) -> list[Wait]:
            specs = stage.operands[:3], [stage.operands[i] for i in terms], [_rows(stage.out, t.ndim) for t in rows]
            starts = zip(sources, specs, groups, strict=True)
            return [wait for source, each, group in starts for wait in source.start(each, list(map(_order, group)))]

        for stage, arrived in overlapped(stages, start, grid):
            shards = [fixed[place] if place in fixed else arrived.pop(0) for place in range(len(tensors))]
            yield Work(stage, self.tiling, seed, shards), [arrived.pop(0) for _ in rows]
            del shards

    def _forward(self, seed: Tensor, *tensors: Tensor) -> list[Tensor]:
        form, target, order = self.tiling.form, self.plan.target, _order(tensors[0])
        results = [Result(target, order, form.dtype)]
        if any(form.needs_grad) and self.tiling.gives_statistics:
            results += [Result(_rows(target, len(order) - 1), range(len(order) - 1), form.wide) for _ in "pt"]
        for work, _ in self._stages(seed, tensors, ()):
            results[0].land()
            for result, block in zip(results, work.forward(order), strict=False):
                result.add(block, _rows(work.plan.out, block.ndim))
            del work, block
        return [result.finish() for result in results]

    def _backward(self, seed: Tensor, grad: Tensor, *saved: Tensor) -> list[Tensor | None]:
        needed, grid = self.tiling.form.needs_grad, self.plan.out.grid
        tensors, kept = saved[: len(needed)], saved[len(needed) :]
        results = {
            place: Result(spec_of(tensor, grid).summed, _order(tensor), tensor.dtype)
            for place, tensor in enumerate(tensors)
            if needed[place]
        }
        for work, rows in self._stages(seed, tensors, [grad, *kept]):
            axes, sums = {*work.plan.out.cut_axes, *work.plan.out.partial}, work.backward(rows[0], rows[1:])
            for place, result in results.items():
                spec = work.plan.operands[place]
                spec, dtype = spec.with_partial(axes - set(spec.cut_axes)), tensors[place].dtype
                # Backends differ in the dtypes of their gradients, and ranks with empty shards use another.
                is_term = spec.partial or spec.is_partition
                result.add(sums.pop(place).to(accumulation_dtype(dtype) if is_term else dtype), spec)
            del work, rows
        return [results[place].finish() if place in results else None for place in range(len(tensors))]


def _order(tensor: Tensor) -> list[int]:
    """Kernels want the channels innermost."""
    last = tensor.ndim - 1
    return [*(dim for dim in order_of(tensor.stride()) if dim != last), last]


def _rows(out: Spec, ndim: int) -> Spec:
    """The layout of the result, or of a statistic of its rows."""
    return out.summed.with_dims(out.dims[:ndim])


def _cost(tensors: Sequence[Tensor], plan: Plan) -> float:
    """A plan's cost, less what is saved by sending the leaves of lazy operands in their place."""
    wanted = [
        (tensor._shards.node(), spec)  # type: ignore[attr-defined]
        for tensor, spec in zip(tensors[:3], plan.operands, strict=False)
        if lazy.is_lazy(tensor) and tensor._shards.is_followed  # type: ignore[attr-defined]
    ]
    leaves = cheaper_leaves(wanted)
    return plan.cost - ((bytes_sent(dict(wanted)) - bytes_sent(leaves)) / tensors[0].dtype.itemsize if leaves else 0)


class _Attend(Function):
    @staticmethod
    def forward(ctx: Any, job: Job, definition: Definition, seed: Tensor, *tensors: Tensor) -> Tensor:
        ctx.job, ctx.definition = job, definition
        result, *kept = job.forward(seed, *tensors)
        ctx.save_for_backward(seed, *tensors, *kept)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (seed, *saved), tiling = ctx.saved_tensors, ctx.job.tiling
        if torch.is_grad_enabled():
            drop = Dropout(tiling.dropout, seed).apply if tiling.dropout else None
            grads = gradients_of(lambda each: ctx.definition(each, drop), saved[:-3], tiling.form.needs_grad, grad)
        else:
            grads = ctx.job.backward(seed, grad, saved[:-3], saved[-3:])
        return None, None, None, *grads


def attend(
    tensors: Sequence[Tensor], form: Attention, is_causal: bool, dropout: float, definition: Definition
) -> Tensor:
    """Attention that can be differentiated. Keys and values may broadcast, alike, along batch dims."""
    job = Job.of(tensors, form, is_causal, dropout)
    plan, device = job.plan, tensors[0].device
    with evaluating():
        seed = random_key(plan.out.grid, device) if dropout else torch.empty(0, device=device)
    if len(stages_of(plan)) > 1 and not (is_causal or dropout):
        return _Attend.apply(job, definition, seed, *tensors)
    # The operands move for good, so that backward need not send them again.
    moves = (
        (tensor, spec_of(tensor, new.grid).summed, new) for tensor, new in zip(tensors, plan.operands, strict=True)
    )
    moved = (reshard(tensor, new) if traffic(old, new) else tensor for tensor, old, new in moves)
    job = job._replace(plan=plan._replace(target=plan.out.summed))
    return reshard(_Attend.apply(job, definition, seed, *moved), plan.target)
