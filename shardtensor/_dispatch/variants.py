"""In-place and ``out=`` variants, run as the plain op followed by a write."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardtensor import _torch
from shardtensor._base.errors import ShardingError, user_line
from shardtensor._base.trees import tensors_in
from shardtensor._dispatch import registry
from shardtensor._dispatch.call import Call, to_meta
from shardtensor._tensor.local import assemble, describe, fetch, rebind
from shardtensor._tensor.tensor import ShardTensor
from shardtensor._torch import OpOverload

aten = torch.ops.aten


def _inputs(op: OpOverload) -> list[tuple[str, str]]:
    return [(argument.name, str(argument.type)) for argument in _torch.schema(op).arguments if not argument.is_out]


def same_inputs(op: OpOverload, packet: object) -> OpOverload | None:
    """The overload in ``packet`` that takes the same inputs as ``op``, and writes to none."""
    candidates = registry.overloads(packet) if isinstance(packet, _torch.OpOverloadPacket) else ()
    matches = (other for other in candidates if _inputs(other) == _inputs(op))
    return next((other for other in matches if not _torch.schema(other).is_mutable), None)


@functools.cache
def functional_op(op: OpOverload) -> OpOverload | None:
    name = op.overloadpacket.__name__.removesuffix("_")
    return same_inputs(op, getattr(getattr(torch.ops, op.namespace), name, None))


def through_functional_op(call: Call) -> Callable[[Call], Any] | None:
    functional = functional_op(call.op) if call.written else None
    if functional is None or not (functional in registry.rules or functional in registry.handlers):
        return None
    outs = {argument.name for argument in _torch.schema(call.op).arguments if argument.is_out}
    try:
        expected = tensors_in(call.on_meta())
        args, kwargs = call.substituted(map(to_meta, call.tensors))
        natural = tensors_in(functional(*args, **{name: kwargs[name] for name in kwargs.keys() - outs}))
    except Exception:
        return None
    # Some ops compute in the dtype of ``out``, and none that is given only plain inputs would come back here.
    if [(t.shape, t.dtype) for t in expected] != [(t.shape, t.dtype) for t in natural]:
        return None

    def run(call: Call) -> Any:
        targets = call.written
        results = functional(*call.args, **{name: call.kwargs[name] for name in call.kwargs.keys() - outs})
        for target, result in zip(targets, tensors_in(results), strict=True):
            if target.shape == result.shape:
                target.copy_(_cut_like(target, result))
            else:
                assert isinstance(target, ShardTensor)
                rebind(
                    target, result if isinstance(result, ShardTensor) else target.new_empty(result.shape).copy_(result)
                )
        return targets[0] if len(targets) == 1 else tuple(targets)

    return run


def _cut_like(target: Tensor, result: Tensor) -> Tensor:
    """The op may have spread its result further than its target. Going back is no gather that a user could avoid."""
    if not (isinstance(target, ShardTensor) and isinstance(result, ShardTensor)):
        return result
    spec = target._shards.spec.summed
    is_wider = 0 < len(spec.cut_axes) < len(result._shards.spec.cut_axes)
    return assemble(fetch(result, spec), spec) if is_wider else result


def change_geometry(call: Call) -> ShardTensor:
    """Run ``squeeze_``, ``t_`` and the like: the tensor becomes a view of what it was."""
    tensor, *args = call.args
    if isinstance(tensor, ShardTensor):
        if call.op is aten.detach_.default:
            return tensor
        if call.op in (aten.resize_.default, aten.resize_as_.default):
            shape = tuple(args[0].shape if call.op is aten.resize_as_.default else args[0])
            if shape == tuple(tensor.shape):
                return tensor
            if not tensor.numel():
                return rebind(tensor, torch.empty_like(tensor.new_empty(shape), **call.kwargs))
            if tensor.is_contiguous() and (numel := torch.Size(shape).numel()) <= tensor.numel() and not call.kwargs:
                return rebind(tensor, tensor.view(-1)[:numel].view(shape))
        elif (functional := functional_op(call.op)) and functional.is_view:
            return rebind(tensor, functional(*call.args, **call.kwargs))
    raise ShardingError(
        f"{call.op.overloadpacket} changes the storage of a tensor, which a sharded one does not have in one place\n"
        f"  tensor: {describe(tensor)}\n  at {user_line()}\nMake a new tensor instead, or call .full_tensor() first."
    )
