"""Ops without a rule: gather the operands, run the op whole on every rank, and shard the results again."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardtensor import _torch
from shardtensor._base import events as _events
from shardtensor._base.errors import GatherWarning, ShardingError, format_bytes, user_line, warn_user
from shardtensor._base.trees import map_tensors
from shardtensor._communication.movement import from_first_rank, traffic
from shardtensor._dispatch.call import Call
from shardtensor._dispatch.layouts import layout_by_length, resized
from shardtensor._layout import strides
from shardtensor._layout.block import current_block
from shardtensor._layout.grid import LARGE
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._tensor.local import assemble, describe, fetch, owned, rebind, whole
from shardtensor._tensor.tensor import ShardTensor
from shardtensor._torch import OpOverload


def report_gather(
    call: Call, tensor: Tensor, target: ShardTensorSpec, dims: Sequence[int] | None = None, is_routine: bool = False
) -> None:
    """Warn of a large gather, or refuse it under ``strict``, which also refuses small ones unless they are routine."""
    if not isinstance(tensor, ShardTensor) or not traffic(tensor._shards.spec.summed, target.summed):
        return
    size = target.largest_shard * tensor.dtype.itemsize
    if _events.listeners and (size >= LARGE or not is_routine):
        _events.emit(_events.GATHER, size, describe(tensor))
    block = current_block()
    is_strict = block is not None and block.strict
    if size < LARGE and (is_routine or not is_strict):
        return
    if dims:
        cause = f"needs dim {' and '.join(map(str, dims))} whole"
        remedy = "Apply it along an unsharded dim, or call .redistribute() first."
    elif is_routine:
        cause, remedy = "needs an operand whole", "Shard the other operands too, or call .redistribute() first."
    else:
        cause = "has no sharded rule for these arguments"
        remedy = (
            "Give it one with shardtensor.register_rule, or call .full_tensor() first if gathering is what you want."
        )
    message = (
        f"{call.op.overloadpacket} {cause}, which {'would gather' if is_strict else 'gathers'} {format_bytes(size)} "
        f"on each rank\n  tensor: {describe(tensor)}\n  at {user_line()}\n{remedy}"
    )
    if is_strict:
        raise ShardingError(message)
    warn_user(message, GatherWarning)


@functools.cache
def _may_differ(op: OpOverload) -> bool:
    """Whether equal inputs can give ranks different results: random draws, and solvers that iterate."""
    return torch.Tag.nondeterministic_seeded in op.tags or "linalg" in op.name()


def _running_statistics(call: Call) -> list[Tensor]:
    """The sharded operands that batch normalisation updates, though its schema does not say so."""
    names = (argument.name for argument in _torch.schema(call.op).arguments)
    given = dict(zip(names, call.args, strict=False))
    updated = [given.get("running_mean"), given.get("running_var")] if given.get("training") else []
    return [tensor for tensor in updated if isinstance(tensor, ShardTensor)]


def _refuse_large_plain_target(call: Call, target: Tensor) -> None:
    specs = zip(call.tensors, call.specs, strict=True)
    spread = [t for t, spec in specs if traffic(spec.summed, ShardTensorSpec.whole(call.grid, spec.shape))]
    if spread and target.nbytes >= LARGE:
        raise ShardingError(
            f"{call.op.overloadpacket} writes a sharded value into a plain tensor of {format_bytes(target.nbytes)}, "
            f"which every rank holds whole\n  target: {describe(target)}\n  value: {describe(spread[0])}\n"
            f"  at {user_line()}\n"
            "Create the target inside domain_parallel() or with value.new_zeros(), or write value.full_tensor()."
        )


def _as_serial(tensor: Tensor, is_written: bool) -> Tensor:
    """The whole tensor, in the memory order that the unsharded one would have: random fills depend on it."""
    if not isinstance(tensor, ShardTensor):
        return tensor
    gathered = strides.in_order(whole(tensor), tensor._shards.order)
    return owned(gathered, tensor) if is_written else gathered


def run_gathered(call: Call, quietly: bool = False) -> Any:
    # Forward mode finds the shape of a product with a zero tangent so.
    if not call.written and any(isinstance(t, ShardTensor) and t.device.type == "meta" for t in call.tensors):
        return call.on_meta()
    grid, written = call.grid, call.written + _running_statistics(call)
    plain_targets = [tensor for tensor in written if not isinstance(tensor, ShardTensor)]
    for target in plain_targets:
        _refuse_large_plain_target(call, target)
    if not quietly:
        for tensor in sorted(call.tensors, key=lambda tensor: -tensor.numel()):
            report_gather(call, tensor, ShardTensorSpec.whole(grid, tensor.shape), is_routine=bool(plain_targets))
    wholes: dict[int, Tensor] = {}
    for tensor in call.tensors:
        if id(tensor) not in wholes:
            wholes[id(tensor)] = _as_serial(tensor, any(tensor is target for target in written))

    def run() -> Any:
        return call.run_on(wholes[id(tensor)] for tensor in call.tensors)

    must_agree = _may_differ(call.op) and grid.size > 1
    result = grid.agree(run) if must_agree else run()

    def shard(values: Tensor) -> Tensor:
        if values.layout != torch.strided:
            return values
        values = values.resolve_conj().resolve_neg()
        values = from_first_rank(values, grid) if must_agree else values
        spec = layout_by_length(grid, values.shape, call.specs)
        if not spec.cut_axes and values.nbytes >= LARGE:  # Its dims have other lengths, as after a strided window.
            model = next((model for model in call.specs if model.cut_axes and len(model.shape) == values.ndim), None)
            spec = resized(model.summed, values.shape) if model else spec
        local = fetch(values, spec)
        is_part = local.numel() < math.prod(spec.shape)
        return assemble(
            local.clone() if is_part else owned(local, *call.tensors), spec, strides.order_of(values.stride())
        )

    for target in written:
        values = wholes[id(target)]
        if isinstance(target, ShardTensor) and target.shape != values.shape:
            rebind(target, shard(values))
            continue
        values = from_first_rank(values, grid) if must_agree else values
        if isinstance(target, ShardTensor):
            with target._shards.writing(spec := target._shards.spec.summed) as local:
                local.copy_(fetch(values, spec))
        elif values is not target:
            target.copy_(values)
    originals = {id(wholes[id(target)]): target for target in written}
    return map_tensors(lambda values: originals[id(values)] if id(values) in originals else shard(values), result)


def check_overlap(call: Call) -> None:
    """Refuse the overlapping writes that torch refuses. Its own check looks at memory, which differs by rank."""
    for target in call.written:
        if not isinstance(target, ShardTensor) or not target.numel():
            continue
        if any(stride == 0 and n > 1 for n, stride in zip(target.shape, target.stride(), strict=True)):
            raise RuntimeError(
                f"{call.op.overloadpacket} writes to an expanded tensor, in which several elements share one "
                "memory location. Call .clone() on it first."
            )
        for other in call.tensors:
            if other is target or not isinstance(other, ShardTensor) or other._shards.root is not target._shards.root:
                continue
            (start, stop), (other_start, other_stop) = (
                (t.storage_offset() * t.itemsize, t.storage_offset() * t.itemsize + t.nbytes) for t in (target, other)
            )
            is_same = (start, stop, target.stride()) == (other_start, other_stop, other.stride())
            if (
                not is_same
                and start < other_stop
                and other_start < stop
                and _torch.is_dense(target)
                and _torch.is_dense(other)
            ):
                raise RuntimeError(
                    f"{call.op.overloadpacket} writes to a tensor that shares part of its memory with an input. "
                    "Call .clone() on the input first."
                )


def whole_operand(op: OpOverload, tensor: Tensor) -> Tensor:
    """All of an operand, such as a weight, on every rank. Do not write to it. Gathering a large one warns."""
    if not isinstance(tensor, ShardTensor):
        return tensor
    spec = ShardTensorSpec.whole(tensor.spec.grid, tensor.shape)
    report_gather(Call(op, (tensor,), {}), tensor, spec, is_routine=True)
    return fetch(tensor, spec)
