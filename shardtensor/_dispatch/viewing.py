"""Running view ops. They never communicate, and writes through their results reach every alias."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardtensor import _torch
from shardtensor._base.errors import ShardingError
from shardtensor._base.trees import tensors_in
from shardtensor._dispatch import registry
from shardtensor._dispatch.call import Call
from shardtensor._dispatch.fallback import report_gather
from shardtensor._layout import strides
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._tensor.shards import Form, Shards, View
from shardtensor._tensor.tensor import ShardTensor

aten = torch.ops.aten


class _Route:
    """The steps from a tensor to one view of it, which has the geometry of ``meta``."""

    def __init__(self, steps: list[View], meta: Tensor) -> None:
        *first, self._last = steps
        self._first = [(step, strides.dense_strides(step.spec.shape)) for step in first]
        self._form = Form.of(self._last.spec, meta.stride(), int(meta.storage_offset()), meta.dtype)

    def take(self, base: ShardTensor, start: Shards | None = None) -> ShardTensor:
        shards, form = start or base._shards, self._form
        for step, dense in self._first:
            shards = shards.viewed(step, dense, 0, shards.dtype)
        shards = shards.viewed(self._last, form.strides, form.offset, form.dtype)
        shards.form = form
        if base.is_inference() == torch.is_inference_mode_enabled():
            return ShardTensor(shards)
        # A view shares its base's version counter, so it must be an inference tensor exactly if the base is.
        with torch.inference_mode(base.is_inference()):
            return ShardTensor(shards)


class ViewPlan:
    """A plan that needs nothing of a call but its first argument, so that a shortcut can stand for the call."""

    def __init__(self, of: Callable[[ShardTensor], Any]) -> None:
        self.of = of

    def __call__(self, call: Call) -> Any:
        return self.of(call.args[0])


def plan(call: Call) -> Callable[[Call], Any]:
    base = call.args[0]
    if not isinstance(base, ShardTensor):
        raise ShardingError(
            f"{call.op} takes a view of a plain tensor with a sharded argument. Call .full_tensor() on it."
        )
    meta = call.on_meta()
    spec = base._shards.spec
    if call.op is aten.as_strided.default:
        return lambda call: _as_strided(call, meta)
    rule = registry.views.get(call.op)
    if rule is None:
        return lambda call: _of_whole(call, meta)
    if call.op is aten.expand.default:  # Its layout depends on more than the call, so it is not cached.
        return lambda call: _Route(rule(spec, meta), meta).take(call.args[0])
    steps = rule(spec, meta, *call.args[1:], **call.kwargs)
    if steps is None:
        return lambda call: _of_whole(call, meta)
    if not isinstance(meta, Tensor):
        routes = [_Route(*each) for each in zip(steps, meta, strict=True)]
        return ViewPlan(lambda base: [route.take(base) for route in routes])
    return ViewPlan(_Route(steps, meta).take)


def _of_whole(call: Call, meta: Any) -> Any:
    """A view with no rule: one that reads and writes through the gathered tensor."""
    op, (base, *args), kwargs = call.op, call.args, call.kwargs
    needs = ShardTensorSpec.whole(call.grid, base.shape)
    report_gather(call, base, needs)

    def view(index: int, result: Tensor) -> ShardTensor:
        step = View(
            needs, ShardTensorSpec.whole(call.grid, result.shape), lambda t: tensors_in(op(t, *args, **kwargs))[index]
        )
        return _Route([step], result).take(base)

    return view(0, meta) if isinstance(meta, Tensor) else [view(*each) for each in enumerate(meta)]


def _as_strided(call: Call, meta: Tensor) -> ShardTensor:
    """Strides refer to the memory of the unsharded base, so that is rebuilt for each read and write."""
    base: ShardTensor = call.args[0]
    shards, root = base._shards, base._shards.root
    if (meta.shape, meta.stride(), meta.storage_offset()) == (base.shape, shards.strides, shards.offset):
        return _Route([View(shards.spec, shards.spec, torch.ops.aten.alias)], meta).take(base)
    owner = ShardTensor(root)
    last = meta.storage_offset() + sum((n - 1) * stride for n, stride in zip(meta.shape, meta.stride(), strict=True))
    if meta.numel() and (root.dtype != shards.dtype or not _torch.is_dense(owner) or last >= owner.numel()):
        raise ShardingError(
            "as_strided reaches memory that is no element of the sharded tensor. Call .full_tensor() first."
        )
    needs, order = ShardTensorSpec.whole(call.grid, root.spec.shape), root.order
    report_gather(call, owner, needs)
    in_memory = needs.with_dims(needs.dims[dim] for dim in order)

    def restride(tensor: Tensor) -> Tensor:
        if not tensor.is_contiguous():
            raise RuntimeError("needs a contiguous copy")
        return tensor.as_strided(meta.shape, meta.stride(), tensor.storage_offset() + meta.storage_offset())

    steps = [
        View(needs, in_memory, lambda tensor: tensor.permute(order)),
        View(in_memory, ShardTensorSpec.whole(call.grid, meta.shape), restride),
    ]
    return _Route(steps, meta).take(base, root)
