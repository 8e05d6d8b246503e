"""The toolkit for distributed algorithms. ``shard_utils`` is written with nothing else.

An algorithm picks layouts, fetches each operand's shard, works on plain tensors inside
:func:`local_kernel`, and assembles the result. Register it with
:meth:`ShardTensor.register_function_handler` or :meth:`ShardTensor.register_dispatch_handler`.
"""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from shardtensor import _torch
from shardtensor._base.context import defers_sums, local_kernel, set_up_hooks
from shardtensor._base.errors import FusionWarning, warn_user
from shardtensor._base.planning import is_planning, supplied_length
from shardtensor._communication.exchange import accumulation_dtype
from shardtensor._communication.movement import move, move_back, start_move, traffic
from shardtensor._communication.routing import swap, swap_counts
from shardtensor._dispatch.call import Call
from shardtensor._dispatch.deferral import attach, defer, promise_of, redefine, snapshot
from shardtensor._dispatch.fallback import report_gather
from shardtensor._dispatch.layouts import Operand, choose_cuts, resized, spec_for
from shardtensor._dispatch.registry import handler, rule
from shardtensor._dispatch.viewing import slice_origin, state_of
from shardtensor._layout.block import current_block
from shardtensor._layout.cuts import Cut
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._layout.strides import empty as empty_in_order
from shardtensor._layout.strides import order_of
from shardtensor._rules.random import random_key, uniform_at
from shardtensor._tensor.compiling import as_one_op
from shardtensor._tensor.conversion import fetch_windows, join_pieces, local_piece, reshard
from shardtensor._tensor.local import assemble, assemble_sum, fetch, global_indices, grid_of, spec_of
from shardtensor._tensor.tensor import ShardTensor
from shardtensor._torch.attention import fused_attention, fused_attention_backward
from shardtensor._torch.compiling import never_compiled
from shardtensor._torch.tracing import cache_outside_tracing, is_tracing, outside_tracing

__all__ = [
    "Cut",
    "FusionWarning",
    "Operand",
    "ShardTensor",
    "ShardTensorSpec",
    "accumulation_dtype",
    "as_one_op",
    "assemble",
    "assemble_sum",
    "attach",
    "cache_outside_tracing",
    "choose_cuts",
    "defer",
    "defers_sums",
    "empty_in_order",
    "fetch",
    "fetch_windows",
    "fused_attention",
    "fused_attention_backward",
    "global_indices",
    "grid_of",
    "handler",
    "in_domain_parallel",
    "is_planning",
    "is_tracing",
    "join_pieces",
    "local_kernel",
    "local_piece",
    "move",
    "move_back",
    "never_compiled",
    "on_set_up",
    "order_of",
    "outside_tracing",
    "promise_of",
    "random_key",
    "redefine",
    "replays_serial_rng",
    "reshard",
    "resized",
    "rule",
    "slice_origin",
    "snapshot",
    "spec_for",
    "spec_of",
    "start_move",
    "state_of",
    "supplied_length",
    "swap",
    "swap_counts",
    "traffic",
    "uniform_at",
    "warn_user",
    "whole_operand",
]


def whole_operand(op: _torch.OpOverload, tensor: Tensor) -> Tensor:
    """An operand that every rank needs all of, such as a weight; only to be read. Gathering a large one warns."""
    if not isinstance(tensor, ShardTensor):
        return tensor
    spec = ShardTensorSpec.whole(tensor.spec.grid, tensor.shape)
    report_gather(Call(op, (tensor,), {}), tensor, spec, is_routine=True)
    return fetch(tensor, spec)


def in_domain_parallel() -> bool:
    """Whether a ``domain_parallel`` block is open, in which plain operands may give sharded results."""
    return current_block() is not None


def replays_serial_rng() -> bool:
    """Whether random numbers must be those of an unsharded run, which no :func:`random_key` gives."""
    return (active := current_block()) is not None and active.serial_rng


def on_set_up(hook: Callable[[], None]) -> None:
    """Call ``hook`` whenever a module is prepared or a ``domain_parallel`` block begins."""
    set_up_hooks.append(hook)
