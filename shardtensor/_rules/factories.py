"""New tensors of a given shape: ``x.new_zeros`` and, inside ``domain_parallel``, ``torch.zeros``."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardtensor._base.context import local_work
from shardtensor._dispatch.layouts import birth_layout, layout_by_length, tiled
from shardtensor._dispatch.registry import handler
from shardtensor._layout import strides
from shardtensor._layout.block import domain_for
from shardtensor._layout.grid import LARGE, Grid
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._lazy import policy
from shardtensor._lazy.nodes import Constant
from shardtensor._tensor import lazy
from shardtensor._tensor.gradients import input_layout
from shardtensor._tensor.local import assemble
from shardtensor._tensor.tensor import ShardTensor
from shardtensor._torch import OpOverload

aten = torch.ops.aten

#: How to fill an empty tensor, given the arguments that follow the shape.
_METHODS: dict[OpOverload, Callable[..., Tensor]] = {
    aten.new_empty.default: lambda x: x,
    aten.new_zeros.default: Tensor.zero_,
    aten.new_ones.default: lambda x: x.fill_(1),
    aten.new_full.default: Tensor.fill_,
}
#: How to fill an empty tensor, given the arguments other than the shape.
FACTORIES: dict[OpOverload, Callable[..., Tensor]] = {
    aten.empty.memory_format: lambda x: x,
    aten.zeros.default: Tensor.zero_,
    aten.ones.default: lambda x: x.fill_(1),
    aten.full.default: Tensor.fill_,
    **dict.fromkeys((aten.eye.default, aten.eye.m), lambda x: (x.zero_().diagonal().fill_(1), x)[1]),
    **dict.fromkeys((aten.rand.default, aten.rand.generator), Tensor.uniform_),
    **dict.fromkeys((aten.randn.default, aten.randn.generator), Tensor.normal_),
    **dict.fromkeys((aten.randint.default, aten.randint.generator), lambda x, high, **kw: x.random_(0, high, **kw)),
    **dict.fromkeys((aten.randint.low, aten.randint.low_generator), Tensor.random_),
    **_METHODS,
}


def layout_like(x: ShardTensor, shape: Sequence[int], itemsize: int) -> ShardTensorSpec:
    """The layout of a new tensor that is related to ``x``."""
    model = x._shards.spec
    grid, domain = model.grid, domain_for([model])
    if tuple(shape) != model.shape and (indexed := input_layout(grid, shape)):
        return indexed  # The gradient of a table that was indexed.
    if not model.cut_axes:
        return birth_layout(grid, domain, shape, itemsize) or ShardTensorSpec.whole(grid, shape)
    spec = layout_by_length(grid, shape, [model])
    if spec.shape == model.shape:
        return spec
    if len(shape) == len(model.shape) and sum(map(bool, model.cuts)) > 1:
        resized = [dim for dim, length in enumerate(shape) if length != model.shape[dim]]
        # A buffer for part of a tiled tensor, such as half of its columns, is tiled too.
        if (
            len(resized) == 1
            and (cut := model.cuts[dim := resized[0]])
            and len(cut.parts) < shape[dim] < model.shape[dim]
        ):
            return model.summed.with_cuts({dim: grid.cut(cut.axes, shape[dim])})
    # A dim that the model holds whole is no domain dim, even if it has the length of one.
    whole = {length for length, cut in model.dims if not cut and not any(n == length and c for n, c in model.dims)}
    dims = [dim for dim in domain.dims(shape) if shape[dim] not in whole or shape.count(shape[dim]) > 1]
    keeps_channels = len(model.shape) > 2 and model.dims[-1:] == [(n, None) for n in shape[-1:]]
    spec = tiled(spec, [dim for dim in dims if not (keeps_channels and dim == len(shape) - 1)])
    if not spec.cut_axes and math.prod(shape) * itemsize >= LARGE:
        return tiled(spec, [list(shape).index(max(shape))])
    return spec


def empty_shards(
    spec: ShardTensorSpec, dtype: torch.dtype, device: torch.device, order: Sequence[int] | None = None
) -> Tensor:
    if policy.is_worth_streaming(spec.largest_shard * dtype.itemsize) and not dtype.is_complex:
        device = torch.empty(0, device=device).device
        return lazy.tensor_of(Constant(None, spec, dtype, device), strides.dense_strides(spec.shape, order))
    layout = strides.dense_strides(spec.local_shape, order)
    return assemble(torch.empty_strided(spec.local_shape, layout, dtype=dtype, device=device), spec, order)


def _new(x: ShardTensor, shape: Sequence[int], options: dict[str, Any], order: Sequence[int] | None = None) -> Tensor:
    dtype = options.get("dtype") or x.dtype
    return empty_shards(layout_like(x, shape, dtype.itemsize), dtype, options.get("device") or x.device, order)


for _op, _fill in _METHODS.items():
    handler(_op, always=True)(lambda x, shape, *value, write=_fill, **options: write(_new(x, shape, options), *value))


@handler(aten.new_empty_strided.default, always=True)
def new_empty_strided(x: ShardTensor, shape: Sequence[int], stride: Sequence[int], **options: Any) -> Tensor:
    return _new(x, shape, options, strides.order_of(tuple(stride)))


def factory_arguments(op: OpOverload, args: Sequence[Any]) -> tuple[Sequence[int], list[Any]]:
    """The shape that a factory is asked for, and the arguments for its entry in ``FACTORIES``."""
    if op.overloadpacket is aten.eye:
        return [args[0], args[-1]], []
    shape = next(arg for arg in args if isinstance(arg, list))
    return shape, [arg for arg in args[op in _METHODS :] if not isinstance(arg, list)]


def foresee(grid: Grid, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Tensor, Any] | None:
    """A factory's result as a meta tensor, and its device; or None if the mesh cannot hold such a tensor."""
    is_method = op in _METHODS
    device = kwargs.get("device") or (args[0].device if is_method else torch.device("cpu"))
    if device.type != grid.device.type or kwargs.get("layout") not in (None, torch.strided) or kwargs.get("pin_memory"):
        return None
    with local_work():
        stand_ins = (args[0].to("meta"), *args[1:]) if is_method else args
        on_meta = {"device": torch.device("meta")} | dict.fromkeys(kwargs.keys() & {"generator"})
        return op(*stand_ins, **(kwargs | on_meta)), device


def fill(op: OpOverload, empty: Tensor, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    """Give an empty tensor the values that a factory would."""
    generator = {name: kwargs[name] for name in kwargs.keys() & {"generator"}}
    return FACTORIES[op](empty, *factory_arguments(op, args)[1], **generator)
