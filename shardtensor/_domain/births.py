"""Which results of ops on plain tensors are born sharded inside ``domain_parallel``. Weights never are."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from shardtensor import _torch
from shardtensor._base.context import defers_sums, local_work
from shardtensor._base.trees import tensors_in
from shardtensor._dispatch import ops, registry
from shardtensor._dispatch.layouts import birth_layout
from shardtensor._layout.block import Block
from shardtensor._layout.grid import LARGE
from shardtensor._layout.strides import order_of
from shardtensor._lazy import policy
from shardtensor._rules import factories, pair_indices
from shardtensor._rules.random import KEYED, is_large_draw
from shardtensor._tensor.lineage import as_step
from shardtensor._tensor.local import whole
from shardtensor._tensor.tensor import ShardTensor
from shardtensor._torch import OpOverload
from shardtensor._torch.callers import allocates_for_weights, builds_module
from shardtensor._torch.compiling import in_compiled_graph

aten = torch.ops.aten

#: No dtype has more bytes than this.
_WIDEST = 16


def run_plain_op(block: Block, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result of an op on plain tensors, or NotImplemented if torch should run it as usual."""
    if op in factories.FACTORIES:
        return _create(block, op, args, kwargs)
    if op in pair_indices.OPS and not _must_stay_plain():
        return pair_indices.create(block.grid, block.domain, op, *args, **kwargs)
    if op in KEYED:
        return _draw(block, op, args, kwargs)
    if defers_sums():  # The gradients of plain tensors must stay plain.
        return NotImplemented
    if result_shape := _result_shape(op):
        is_large = _makes_pair(block, tensors_in(args), torch.Size(result_shape(*args))) or _repeats_rows(
            block, op, args
        )
        if not is_large or _must_stay_plain():
            return NotImplemented
        return as_step(op, args, kwargs, ops.dispatch, op, args, kwargs)
    # Under inference_mode, ops such as einsum and outer arrive before they are decomposed.
    if torch.is_inference_mode_enabled() and (composite := _torch.composite_kernel(op)):
        with block.mode():
            return composite(*args, **kwargs)
    return NotImplemented


def _must_stay_plain() -> bool:
    return in_compiled_graph() or builds_module()


def _create(block: Block, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    shape, domain = factories.factory_arguments(op, args)[0], block.domain
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    may_be_keyed = is_random and torch.Size(shape).numel() * _WIDEST >= LARGE
    if not (may_be_keyed or domain.dims(shape) or domain.dims_with_spare(shape) or domain.unflattened(shape)):
        return NotImplemented
    foreseen = factories.foresee(block.grid, op, args, kwargs)
    if foreseen is None:
        return NotImplemented
    meta, device = foreseen
    spec = birth_layout(block.grid, domain, shape, meta.itemsize)
    if not (spec or (is_random and meta.nbytes >= LARGE)) or allocates_for_weights() or _must_stay_plain():
        return NotImplemented
    if spec is None:
        empty = torch.empty_like(meta, device=device)
        with block.mode():  # It comes back to ``_draw``.
            return factories.fill(op, empty, args, kwargs)

    def create() -> Any:
        with local_work():
            empty = factories.empty_shards(spec, meta.dtype, device, order_of(meta.stride()))
            return factories.fill(op, empty, args, kwargs)

    return as_step(op, args, kwargs, create)


def _draw(block: Block, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    """A large plain tensor gets the random values that it would get if it had been born sharded."""
    is_usable = all(t.device.type == block.grid.device.type and t.layout == torch.strided for t in tensors_in(args))
    if block.serial_rng or not (is_usable and is_large_draw(args)) or allocates_for_weights() or _must_stay_plain():
        return NotImplemented
    block.pin_checkpoints()
    with block.mode():
        return KEYED[op](*args, **kwargs)


def _makes_pair(block: Block, operands: Sequence[Tensor], shape: torch.Size) -> bool:
    if len(shape) < 2 or any(t.ndim and t.device.type != block.grid.device.type for t in operands):
        return False
    stored = (torch.Size(n for n, stride in zip(t.shape, t.stride(), strict=True) if stride).numel() for t in operands)
    if shape.numel() <= max(stored) or len(block.domain.dims(shape)) < 2:
        return False
    return birth_layout(block.grid, block.domain, shape, max(t.itemsize for t in operands)) is not None


def _repeats_rows(block: Block, op: OpOverload, args: Any) -> bool:
    """Whether it is a look-up that is much larger than its table, such as a weight matrix for each atom."""
    if op is not aten.index.Tensor or any(t.device.type != block.grid.device.type for t in tensors_in(args)):
        return False
    table, indices = args
    if any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(indices)) or len(indices) > table.ndim:
        return False
    rows = math.prod(length for length, index in zip(table.shape, indices, strict=False) if index is not None)
    size = table.nbytes // max(rows, 1) * math.prod(_broadcast_shape(indices))
    return size >= max(LARGE, 8 * table.nbytes) and policy.is_worth_streaming(size)


def _broadcast_shape(*args: Any) -> Sequence[int]:
    shapes = [tensor.shape for tensor in tensors_in(args)]
    ndim = max(map(len, shapes), default=0)
    return [max(shape[dim] for shape in shapes if len(shape) >= -dim) for dim in range(-ndim, 0)]


def _pairwise_shape(first: Tensor, second: Tensor, *_: Any) -> Sequence[int]:
    return (*first.shape[:-1], second.shape[-2])


def _product_shape(first: Tensor, second: Tensor, *_: Any) -> Sequence[int]:
    return (*first.shape[:-1], second.shape[-1])


@functools.cache
def _result_shape(op: OpOverload) -> Callable[..., Sequence[int]] | None:
    """For an op that can make a large tensor out of small ones, how to foresee the shape."""
    if op in (aten.mm.default, aten.bmm.default):
        return _product_shape
    if op in (aten._cdist_forward.default, aten._euclidean_dist.default):
        return _pairwise_shape
    is_elementwise = torch.Tag.pointwise in op.tags or op is aten.index.Tensor
    if is_elementwise and op in registry.rules and not _torch.schema(op).is_mutable:
        return (lambda _, indices: _broadcast_shape(indices)) if op is aten.index.Tensor else _broadcast_shape
    return None


def _keep_parameter_plain(module: nn.Module, name: str, parameter: Any) -> None:
    """Gather a parameter that was born sharded because it was made outside a module's constructor.

    It changes in place, as other modules and optimisers may hold it too. Torch refuses that if a graph has used it.
    """
    if isinstance(parameter, ShardTensor) and parameter._shards.is_born:
        with local_work():
            plain = nn.Parameter(whole(parameter).detach().clone(), parameter.requires_grad)
        with suppress(RuntimeError):
            torch.utils.swap_tensors(parameter, plain)


register_module_parameter_registration_hook(_keep_parameter_plain)
