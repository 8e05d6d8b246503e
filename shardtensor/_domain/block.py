"""``domain_parallel``: settings for a block of code, and sharding for tensors that it makes from plain ones."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from shardtensor import _torch
from shardtensor._base import context as _context
from shardtensor._base.context import local_work
from shardtensor._base.errors import ShardingError
from shardtensor._communication.movement import from_first_rank
from shardtensor._dispatch import ops, registry
from shardtensor._dispatch.call import tensors_in
from shardtensor._dispatch.layouts import newborn
from shardtensor._layout.block import Block, active, entered
from shardtensor._layout.grid import Grid
from shardtensor._rules.factories import FACTORIES, create
from shardtensor._tensor.tensor import ShardTensor
from shardtensor._torch import OpOverload
from shardtensor._torch.callers import allocates_for_weights, called_from
from shardtensor._torch.compiling import in_compiled_graph, never_compiled

aten = torch.ops.aten

#: The latest blocks, each with the numbers of the autograd nodes that it made.
_finished: deque[tuple[range, Block]] = deque(maxlen=64)


@contextmanager
def domain_parallel(mesh: DeviceMesh, *, strict: bool = False, serial_rng: bool = False) -> Iterator[None]:
    """Run a block in which pair-sized tensors are born sharded even if no input of theirs is.

    Every rank of ``mesh`` must enter. They all take the random state of its first rank, so that
    plain tensors drawn inside are equal on all of them.

    Args:
        strict: Raise :class:`ShardingError` where an op would fall back to gathering its operands.
        serial_rng: Draw sharded random tensors from torch's own stream, exactly as an unsharded
            run does. Each rank then draws the whole tensor, so this is for comparisons only.
    """
    grid = Grid.of(mesh)
    _context.set_up()
    _share_random_state(grid)
    settings, first = Block(grid, DomainMode, strict, serial_rng), _torch.next_node_number()
    with entered(settings):
        yield
    if nodes := range(first, _torch.next_node_number()):
        _finished.append((nodes, settings))


def settings_behind(outputs: Iterable[Tensor]) -> Block | None:
    """The settings of a finished block that recorded part of these tensors' autograd graph."""
    pending, seen = [output.grad_fn for output in outputs], set()
    while pending and _finished:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            number = _torch.node_number(node)
            if settings := next((settings for nodes, settings in _finished if number in nodes), None):
                return settings
            if number >= _finished[0][0].start:
                pending += [earlier for earlier, _ in node.next_functions]
    return None


def _share_random_state(grid: Grid) -> None:
    with local_work():
        torch.set_rng_state(from_first_rank(torch.get_rng_state(), grid))
        device = torch.get_device_module(grid.device)
        if hasattr(device, "get_rng_state"):
            device.set_rng_state(from_first_rank(device.get_rng_state(), grid))


class DomainMode(_context.BlockMode):
    """A dispatch mode, unlike a function mode, sees through vmap and stays on while checkpoints recompute."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Without this, ``torch.compile`` would quietly run everything eagerly."""
        return True

    @never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, OpOverload):
            return func(*args, **kwargs)
        if ShardTensor in types:
            return ops.dispatch(func, args, kwargs)
        if DTensor in types:
            _refuse_unprepared(func)
        if active and not types and not _context.thread.working_locally:
            with _torch.no_function_handlers():
                result = _born_sharded(active[-1].grid, func, args, kwargs)
            if result is not None:
                return result
        if any(isinstance(arg, Tensor) and arg.dtype.is_complex for arg in args):
            with _torch.lazy_conjugation():
                return func(*args, **kwargs)
        return func(*args, **kwargs)


def _refuse_unprepared(op: Any) -> None:
    """A tensor parallel layer would return features that differ by rank, and births would mix them up."""
    is_layer = op.overloadpacket in (aten.linear, aten.addmm, aten.mm, aten.embedding)
    if is_layer and called_from("torch.nn.modules.linear", "torch.nn.modules.sparse", depth=8):
        raise ShardingError(
            "A layer with DTensor weights cannot run inside domain_parallel as it is. "
            "Call shardtensor.prepare(model, mesh) after parallelize_module."
        )


def _broadcast_shape(*args: Any) -> Sequence[int]:
    shapes = [tensor.shape for tensor in tensors_in(args)]
    ndim = max(map(len, shapes), default=0)
    return [max(shape[dim] for shape in shapes if len(shape) >= -dim) for dim in range(-ndim, 0)]


def _pairwise_shape(first: Tensor, second: Tensor, *_: Any) -> Sequence[int]:
    return (*first.shape[:-1], second.shape[-2])


def _product_shape(first: Tensor, second: Tensor, *_: Any) -> Sequence[int]:
    return (*first.shape[:-1], second.shape[-1])


@functools.cache
def _result_shape(op: OpOverload) -> Any:
    """For an op that can make a large tensor out of small ones, how to foresee the shape."""
    if op in (aten.mm.default, aten.bmm.default):
        return _product_shape
    if op in (aten._cdist_forward.default, aten._euclidean_dist.default):
        return _pairwise_shape
    is_elementwise = torch.Tag.pointwise in op.tags or op is aten.index.Tensor
    if is_elementwise and op in registry.rules and not _torch.schema(op).is_mutable:
        return (lambda _, indices: _broadcast_shape(indices)) if op is aten.index.Tensor else _broadcast_shape
    return None


def _born_sharded(grid: Grid, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    if grid.is_off:
        return None
    if op in FACTORIES:
        return None if allocates_for_weights() or in_compiled_graph() else create(grid, op, args, kwargs)
    if _context.defers_sums():  # The gradients of plain tensors must stay plain.
        return None
    if (result_shape := _result_shape(op)) is None:
        # Under inference_mode, ops such as einsum and outer arrive before they are decomposed.
        composite = _torch.composite_kernel(op) if torch.is_inference_mode_enabled() else None
        if composite is None:
            return None
        with DomainMode():
            return composite(*args, **kwargs)
    tensors = tensors_in(args)
    shape = torch.Size(result_shape(*args))
    if len(shape) < 2 or any(t.ndim and t.device.type != grid.device.type for t in tensors):
        return None
    stored = (torch.Size(n for n, stride in zip(t.shape, t.stride(), strict=True) if stride).numel() for t in tensors)
    dims = grid.domain_dims(shape)
    if len(dims) < 2 or shape.numel() <= max(stored) or not newborn(grid, shape, max(t.itemsize for t in tensors)):
        return None
    return None if in_compiled_graph() else ops.dispatch(op, args, kwargs)
