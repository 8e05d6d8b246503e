"""One call of an op: its tensors, the key under which its plan is cached, and its result on meta tensors."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardtensor import _torch
from shardtensor._base.trees import map_tensors, tensors_in
from shardtensor._layout.domain import current
from shardtensor._layout.grid import Grid
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._tensor.local import grid_of, spec_of
from shardtensor._tensor.tensor import ShardTensor
from shardtensor._torch import OpOverload


def is_strided(tensor: Tensor) -> bool:
    return isinstance(tensor, ShardTensor) or tensor.layout == torch.strided


def to_meta(tensor: Tensor) -> Tensor:
    shape, strides, offset = tensor.shape, tensor.stride(), tensor.storage_offset()
    extent = offset + 1 + sum(max(n - 1, 0) * stride for n, stride in zip(shape, strides, strict=True))
    return torch.empty(extent, dtype=tensor.dtype, device="meta").as_strided(shape, strides, offset)


@functools.cache
def written_arguments(op: OpOverload) -> tuple[tuple[int, str], ...]:
    arguments = enumerate(_torch.schema(op).arguments)
    return tuple(
        (i, argument.name) for i, argument in arguments if argument.alias_info and argument.alias_info.is_write
    )


@functools.cache
def _is_pointwise(op: OpOverload) -> bool:
    return torch.Tag.pointwise in op.tags


class Call:
    __slots__ = ("_any_float", "args", "grid", "key", "kwargs", "op", "tensors")

    def __init__(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], grid: Grid | None = None) -> None:
        self.op, self.args, self.kwargs = op, args, kwargs
        self.tensors: list[Tensor] = []
        # A step size that changes on every call must not cost a new plan.
        self._any_float = _is_pointwise(op)
        signature = self._signature(args), tuple(kwargs), self._signature(kwargs.values())
        self.grid: Grid = grid or grid_of(op, self.tensors)
        self.key = (op, signature, self.grid, current.domain, torch.get_default_dtype())

    def _signature(self, values: Iterable[Any]) -> tuple[Any, ...]:
        signature: list[Any] = []
        for value in values:
            if isinstance(value, ShardTensor):
                self.tensors.append(value)
                signature.append(value._shards.form)
            elif isinstance(value, Tensor):
                self.tensors.append(value)
                signature.append((value.shape, value.stride() if is_strided(value) else value.layout, value.dtype))
            elif isinstance(value, list | tuple):
                signature.append(self._signature(value))
            elif isinstance(value, torch.Generator | torch.UntypedStorage) or (
                self._any_float and type(value) is float
            ):
                signature.append(type(value))
            else:
                signature.append((type(value), value))
        return tuple(signature)

    @property
    def specs(self) -> list[ShardTensorSpec]:
        return [spec_of(tensor, self.grid) for tensor in self.tensors]

    @property
    def written(self) -> list[Tensor]:
        values = (
            self.args[i] if i < len(self.args) else self.kwargs.get(name) for i, name in written_arguments(self.op)
        )
        return tensors_in(list(values))

    def substituted(self, tensors: Iterable[Tensor]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments, with these tensors in place of the call's own."""
        following = iter(tensors)

        def replace(_: Tensor) -> Tensor:
            return next(following)

        args = [map_tensors(replace, value) for value in self.args]
        return args, {name: map_tensors(replace, value) for name, value in self.kwargs.items()}

    def run_on(self, tensors: Iterable[Tensor]) -> Any:
        args, kwargs = self.substituted(tensors)
        return self.op(*args, **kwargs)

    def on_meta(self) -> Any:
        """The result's shapes, dtypes and strides. Bad arguments raise here, on every rank alike."""
        args, kwargs = self.substituted(map(to_meta, self.tensors))
        placed = {"device": torch.device("meta"), "pin_memory": None}
        return self.op(*args, **(kwargs | {name: placed[name] for name in placed if name in kwargs}))
