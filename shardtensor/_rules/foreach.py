"""Ops on lists of tensors, as optimisers, gradient clipping and the gradient scaler call them.

A list may mix plain tensors, DTensors and ShardTensors. Each kind gets a call of its own, so the plain ones keep
their fast kernels.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardtensor import _torch
from shardtensor._base.context import local_work
from shardtensor._base.trees import map_tensors, tensors_in
from shardtensor._communication.movement import start_sum
from shardtensor._dispatch import registry
from shardtensor._dispatch.call import Call
from shardtensor._layout.grid import Grid
from shardtensor._tensor.local import fetch, whole
from shardtensor._tensor.tensor import ShardTensor
from shardtensor._torch import OpOverload, modules

aten = torch.ops.aten

_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
_FUSED_STEPS = ("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_")


def _kind(row: Sequence[Any]) -> object:
    sharded = next((value for value in row if isinstance(value, ShardTensor)), None)
    return any(isinstance(value, DTensor) for value in row) if sharded is None else sharded._shards.spec.grid


def _by_kind(func: Callable[..., Any], types: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    lists = [arg for arg in args if isinstance(arg, list | tuple) and arg]
    if len({len(each) for each in lists}) != 1:
        return NotImplemented
    kinds: dict[object, list[int]] = {}
    for position, row in enumerate(zip(*lists, strict=True)):
        kinds.setdefault(_kind(row), []).append(position)
    results: dict[int, Any] = {}
    for kind, positions in kinds.items():

        def select(arg: Any, kind: object = kind, positions: list[int] = positions) -> Any:
            if isinstance(arg, list | tuple):
                return [arg[position] for position in positions] if arg else arg
            is_foreign = isinstance(arg, ShardTensor) or (isinstance(arg, DTensor) and isinstance(kind, Grid))
            return arg.full_tensor() if is_foreign else arg  # a scalar, such as the factor that clips gradients

        with _torch.no_subclass_function_handlers():
            result = func(*map(select, args), **{name: select(value) for name, value in kwargs.items()})
        results |= zip(positions, result or (), strict=False)
    if func.__name__.endswith("_"):
        return result and args[0]
    return tuple(results[position] for position in sorted(results))


def _on_shards(op: OpOverload, *args: Any, **kwargs: Any) -> None:
    """Run an in-place, elementwise op once on this rank's shards, all cut as those of the first list are."""
    with _torch.no_function_handlers(), local_work(), contextlib.ExitStack() as writes:
        written = {id(tensor) for tensor in Call(op, args, kwargs).written}

        def shard(tensor: Tensor, leader: Tensor) -> Tensor:
            if not isinstance(leader, ShardTensor) or tensor.shape != leader.shape:
                return whole(tensor)
            spec = leader._shards.spec.summed
            if isinstance(tensor, ShardTensor) and id(tensor) in written:
                local = writes.enter_context(tensor._shards.writing(spec))
            else:
                local = fetch(tensor, spec)
            if not local.is_contiguous():  # The kernels walk through all their operands' memory in step.
                local, scattered = local.contiguous(), local
                if id(tensor) in written:
                    writes.callback(scattered.copy_, local)
            return local

        shards = [
            [shard(*pair) for pair in zip(arg, args[0], strict=False)] if isinstance(arg, list) else arg for arg in args
        ]
        op(*shards, **{name: map_tensors(whole, value) for name, value in kwargs.items()})


def _unscale(grads: list[Tensor], found: Tensor, inverse_scale: Tensor) -> None:
    """Unscale the gradients. One that overflows on any rank makes all ranks skip the step."""
    _on_shards(getattr(aten, _UNSCALE).default, grads, found, inverse_scale)
    with local_work():
        for grid in dict.fromkeys(
            grad._shards.spec.grid for grad in tensors_in(grads) if isinstance(grad, ShardTensor)
        ):
            found.copy_(start_sum(found, grid)() > 0)


for _op in _torch.all_aten_ops():
    _name = _op.overloadpacket.__name__
    if _name in _FUSED_STEPS:
        registry.add_dispatch_handler(_op, functools.partial(_on_shards, _op))
    elif _name == _UNSCALE:
        registry.add_dispatch_handler(_op, _unscale)
    elif _name.startswith("_foreach_") and (_one_by_one := modules.foreach_loop(_op)):
        registry.add_dispatch_handler(_op, _one_by_one)
    else:
        continue
    if hasattr(torch, _name):
        registry.function_handlers[getattr(torch, _name)] = _by_kind
        registry.takes_dtensors.add(getattr(torch, _name))

modules.allow_foreach(ShardTensor)
