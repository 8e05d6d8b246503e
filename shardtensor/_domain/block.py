"""``domain_parallel``: a block of code, and the dispatch mode through which it sees every op."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from shardtensor import _torch
from shardtensor._base import context as _context
from shardtensor._base.errors import ShardingError
from shardtensor._base.trees import tensors_in
from shardtensor._collectives import ledger, transport
from shardtensor._dispatch import ops
from shardtensor._domain import births
from shardtensor._layout.block import Block, current_block, entered, first_guess
from shardtensor._layout.grid import Grid
from shardtensor._tensor.local import is_born
from shardtensor._tensor.tensor import ShardTensor
from shardtensor._torch import OpOverload
from shardtensor._torch.callers import called_from
from shardtensor._torch.compiling import never_compiled
from shardtensor._torch.tracing import is_tracing

aten = torch.ops.aten

#: The latest blocks, each with the numbers of the autograd nodes that it made.
_finished: deque[tuple[range, Block]] = deque(maxlen=64)


@contextmanager
def domain_parallel(mesh: DeviceMesh, *, strict: bool = False, serial_rng: bool = False) -> Iterator[None]:
    """Run a block in which pair-sized tensors are born sharded even if no input of theirs is.

    Every rank of ``mesh`` must enter. They all take the states of its first rank's global generators
    (torch's, NumPy's and Python's), so that plain values drawn inside are equal on all of them.

    The block learns which lengths are domain lengths from the sharded tensors that it uses.
    Before it has used any, it goes by the sample that was scattered last.

    Args:
        strict: Raise :class:`ShardingError` where an op would fall back to gathering its operands.
        serial_rng: Draw sharded random tensors from torch's own stream, exactly as an unsharded
            run does. Each rank then draws the whole tensor, so this is for comparisons only.
    """
    grid = Grid.of(mesh)
    _context.set_up()
    block, first = Block(grid, DomainMode, first_guess(grid), strict, serial_rng), _torch.next_node_number()
    block.share_generators()
    with entered(block):
        yield
    if not is_tracing():
        transport.finish_block(grid)
    if nodes := range(first, _torch.next_node_number()):
        _finished.append((nodes, replace(block, generators_agree=False)))


def block_behind(outputs: Iterable[Tensor]) -> Block | None:
    """A copy of the finished block that recorded part of these tensors' autograd graph."""
    pending, seen = [output.grad_fn for output in outputs], set()
    while pending and _finished:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            number = _torch.node_number(node)
            if block := next((block for nodes, block in _finished if number in nodes), None):
                return replace(block)
            if number >= _finished[0][0].start:
                pending += [earlier for earlier, _ in node.next_functions]
    return None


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
        block = None if _context.thread.working_locally else current_block()
        if block:
            block.notice_checkpoint()
        if ShardTensor in types:
            operands = tensors_in(args)
            result = ops.dispatch(func, args, kwargs)
            _mark_born(result, is_born(operands))
            return result
        if ledger.unread and _copies_to_host(func, kwargs):
            ledger.read_summaries()
        if DTensor in types:
            _refuse_unprepared(func)
        if block and not types and not block.grid.is_off:
            with _torch.no_function_handlers():
                result = births.run_plain_op(block, func, args, kwargs)
            if result is not NotImplemented:
                _mark_born(result, True)
                return result
        if any(isinstance(arg, Tensor) and arg.dtype.is_complex for arg in args):
            with _torch.lazy_conjugation():
                return func(*args, **kwargs)
        return func(*args, **kwargs)


def _copies_to_host(op: OpOverload, kwargs: dict[str, Any]) -> bool:
    is_download = op is aten._to_copy.default and kwargs.get("device") == torch.device("cpu")
    return op is aten._local_scalar_dense.default or (is_download and not kwargs.get("non_blocking"))


def _mark_born(result: Any, mark: bool) -> None:
    for tensor in tensors_in(result):
        if isinstance(tensor, ShardTensor):
            tensor._shards.is_born = mark


def _refuse_unprepared(op: Any) -> None:
    """A tensor parallel layer would return features that differ by rank, and births would mix them up."""
    is_layer = op.overloadpacket in (aten.linear, aten.addmm, aten.mm, aten.embedding)
    if is_layer and called_from("torch.nn.modules.linear", "torch.nn.modules.sparse", depth=8):
        raise ShardingError(
            "A layer with DTensor weights cannot run inside domain_parallel as it is. "
            "Call shardtensor.prepare(model, mesh) after parallelize_module."
        )
