"""Running a schedule on shards, at once or block by block, below autograd."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from shard_utils._products.pipeline import finish, one_ahead, start_fetch
from shard_utils._products.schedules import Product, Schedule
from shardtensor._base.context import defers_sums
from shardtensor._communication.exchange import accumulation_dtype
from shardtensor._communication.movement import move
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._tensor.compiling import as_one_op
from shardtensor._tensor.local import assemble, fetch


def narrowed(tensor: Tensor, labels: str, label: str, start: int, stop: int) -> Tensor:
    return tensor.narrow(labels.index(label), start, stop - start) if label in labels else tensor


def sliced(spec: ShardTensorSpec, labels: str, label: str, start: int, stop: int) -> ShardTensorSpec:
    return spec.sliced(labels.index(label), start, stop) if label in labels else spec


def _multiply(product: Product, left: Tensor, right: Tensor) -> Tensor:
    return torch.einsum(f"{product.left},{product.right}->{product.out}", left, right)


def _deliver(local: Tensor, plan: Schedule) -> Tensor:
    if plan.out.cuts == plan.target.cuts and defers_sums():
        return assemble(local, plan.out)
    return assemble(move(local, plan.out, plan.target).contiguous(), plan.target)


def evaluate(product: Product, plan: Schedule, left: Tensor, right: Tensor) -> Tensor:
    if plan.streamed:
        return as_one_op(lambda *operands: [_stream(product, plan, *operands)], left, right)[0]
    shards = (
        fetch(tensor, spec, product.order(labels), None if spec.window else plan.turn)
        for tensor, spec, labels in ((left, plan.left, product.left), (right, plan.right, product.right))
    )
    return _deliver(_multiply(product, *shards), plan)


def _stream(product: Product, plan: Schedule, left: Tensor, right: Tensor) -> Tensor:
    label = plan.streamed
    assert label
    is_summed = label not in product.out
    shape, dtype = (
        (plan.out.local_shape, accumulation_dtype(left.dtype)) if is_summed else (plan.target.local_shape, left.dtype)
    )
    result = (torch.zeros if is_summed else torch.empty)(shape, dtype=dtype, device=left.device)
    filled = result if is_summed else assemble(result, plan.target)

    def start(tensor: Tensor, spec: ShardTensorSpec, labels: str, bounds: tuple[int, int]) -> Callable[[], Tensor]:
        block = narrowed(tensor, labels, label, *bounds), sliced(spec, labels, label, *bounds), product.order(labels)
        return start_fetch(*block) if plan.overlaps else functools.partial(fetch, *block)

    arrivals = (
        (bounds, [start(left, plan.left, product.left, bounds), start(right, plan.right, product.right, bounds)])
        for bounds in plan.blocks
    )
    for bounds, waits in one_ahead(arrivals):
        block = _multiply(product, *finish(waits))
        if is_summed:
            result += block
        else:
            source, target = (sliced(spec, product.out, label, *bounds) for spec in (plan.out, plan.target))
            narrowed(filled, product.out, label, *bounds).copy_(assemble(move(block, source, target), target))
        del block
    return _deliver(result, plan).to(left.dtype) if is_summed else filled
