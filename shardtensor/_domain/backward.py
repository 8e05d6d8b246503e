"""The functions that start a backward pass, which runs in the block that recorded its graph."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

from torch import Tensor

from shardtensor import _torch
from shardtensor._base.trees import tensors_in
from shardtensor._collectives.transport import BackwardPass
from shardtensor._dispatch.registry import BACKWARD_ENTRIES, function_handlers, takes_dtensors
from shardtensor._domain.block import block_behind
from shardtensor._layout.block import active, entered
from shardtensor._tensor import conversion as _conversion
from shardtensor._tensor.lineage import as_step, lineage_of
from shardtensor._tensor.tensor import ShardTensor


def _like(tensor: Any, grad: Any) -> Any:
    """The gradient, sharded if its tensor is sharded and plain if that is plain."""
    if isinstance(tensor, ShardTensor) and type(grad) is Tensor and grad.shape == tensor.shape:
        return as_step("backward", (tensor, grad), {}, _conversion.reshard, grad, tensor.spec.summed)
    is_plain = isinstance(tensor, Tensor) and not isinstance(tensor, ShardTensor)
    return grad.full_tensor() if is_plain and isinstance(grad, ShardTensor) else grad


def _enter(func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    outputs, seeds = tensors_in(args[:1]), kwargs.get(BACKWARD_ENTRIES[func])
    # From a plain seed, parts of backward would run whole on every rank.
    if isinstance(seeds, Tensor) and len(outputs) == 1:
        kwargs = kwargs | {BACKWARD_ENTRIES[func]: _like(outputs[0], seeds)}
    elif isinstance(seeds, list | tuple) and len(seeds) == len(outputs):
        kwargs = kwargs | {BACKWARD_ENTRIES[func]: list(map(_like, outputs, seeds))}
    origin = hash(tuple(lineage_of(each._shards) for each in outputs if isinstance(each, ShardTensor)))
    # Checkpoints recompute in backward, and must find the handlers and the block that forward had.
    block = None if active else block_behind(outputs)
    with entered(block) if block else nullcontext(), BackwardPass.starting_from(origin):
        grads = _torch.call_with_handlers(func, types, args, kwargs)
    # Torch takes the gradient of an intermediate before the hook that would finish it.
    return tuple(map(_like, args[1], grads)) if isinstance(grads, tuple) else grads


function_handlers.update(dict.fromkeys(BACKWARD_ENTRIES, _enter))
takes_dtensors.update(BACKWARD_ENTRIES)
