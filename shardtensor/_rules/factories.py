"""New tensors of a given shape: ``x.new_zeros`` and, inside ``domain_parallel``, ``torch.zeros``."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardtensor._base.context import defers_sums, local_work
from shardtensor._dispatch.layouts import layout_by_length, newborn, tiled
from shardtensor._dispatch.registry import handler
from shardtensor._layout import strides
from shardtensor._layout.grid import LARGE, Grid
from shardtensor._layout.spec import ShardTensorSpec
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
    grid = model.grid
    if defers_sums() and tuple(shape) != model.shape and any(cuts := grid.summed.get(tuple(shape), ())):
        return ShardTensorSpec(grid, tuple(shape), cuts)  # The gradient of a table that was indexed.
    if not model.cut_axes:
        return newborn(grid, shape, itemsize) or ShardTensorSpec.whole(grid, shape)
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
    spec = tiled(
        spec, [dim for dim in grid.domain_dims(shape) if shape[dim] not in whole or shape.count(shape[dim]) > 1]
    )
    if not spec.cut_axes and math.prod(shape) * itemsize >= LARGE:
        return tiled(spec, [list(shape).index(max(shape))])
    return spec


def _empty(
    spec: ShardTensorSpec, dtype: torch.dtype, device: torch.device, order: Sequence[int] | None = None
) -> Tensor:
    layout = strides.dense_strides(spec.local_shape, order)
    return assemble(torch.empty_strided(spec.local_shape, layout, dtype=dtype, device=device), spec, order)


def _new(x: ShardTensor, shape: Sequence[int], options: dict[str, Any], order: Sequence[int] | None = None) -> Tensor:
    dtype = options.get("dtype") or x.dtype
    return _empty(layout_like(x, shape, dtype.itemsize), dtype, options.get("device") or x.device, order)


for _op, _fill in _METHODS.items():
    handler(_op, always=True)(lambda x, shape, *value, fill=_fill, **options: fill(_new(x, shape, options), *value))


@handler(aten.new_empty_strided.default, always=True)
def new_empty_strided(x: ShardTensor, shape: Sequence[int], stride: Sequence[int], **options: Any) -> Tensor:
    return _new(x, shape, options, strides.order_of(tuple(stride)))


def create(grid: Grid, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    """A factory's result, born sharded; or None if it should be plain."""
    is_method = op in _METHODS
    if op.overloadpacket is aten.eye:
        shape, values = [args[0], args[-1]], []
    else:
        shape = next(arg for arg in args if isinstance(arg, list))
        values = [arg for arg in args[is_method:] if not isinstance(arg, list)]
    device = kwargs.get("device") or (args[0].device if is_method else torch.device("cpu"))
    is_usable = device.type == grid.device.type and kwargs.get("layout") in (None, torch.strided)
    if not is_usable or kwargs.get("pin_memory") or not (grid.domain_dims(shape) or grid.flat_pair_side(shape)):
        return None
    with local_work():
        stand_ins = (args[0].to("meta"), *args[1:]) if is_method else args
        generator = {"generator": kwargs["generator"]} if "generator" in kwargs else {}
        meta = op(*stand_ins, **(kwargs | {"device": torch.device("meta")} | dict.fromkeys(generator)))
        spec = newborn(grid, shape, meta.itemsize)
        if spec is None:
            return None
        return FACTORIES[op](_empty(spec, meta.dtype, device, strides.order_of(meta.stride())), *values, **generator)
