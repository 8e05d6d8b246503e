"""The tensor class: its public methods, and the two points at which torch hands control to it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from shardtensor import _torch
from shardtensor._base.errors import ShardingError
from shardtensor._layout.placements import Sizes
from shardtensor._layout.spec import Interleaved, ShardTensorSpec
from shardtensor._tensor.checkpointing import Tiles
from shardtensor._tensor.lineage import as_step
from shardtensor._tensor.shards import Shards
from shardtensor._torch.compiling import never_compiled

F = TypeVar("F", bound=Callable[..., Any])


class _Implementation:
    """The functions behind the methods of ShardTensor. They need the class, so they register with ``implements``."""

    # conversion.py
    from_local: Callable[..., ShardTensor]
    from_dtensor: Callable[[DTensor], ShardTensor]
    to_dtensor: Callable[[ShardTensor], DTensor]
    to_local: Callable[..., Tensor]
    full_tensor: Callable[..., Tensor]
    redistribute: Callable[..., ShardTensor]
    reshard: Callable[..., ShardTensor]
    # compiling.py
    layout_of: Callable[[ShardTensor], Any]
    wrap: Callable[..., ShardTensor]
    as_tangent: Callable[..., ShardTensor]
    shard_for_graph: Callable[[ShardTensor], Tensor]
    cache_key: Callable[[ShardTensor], str]
    # The dispatch layer
    dispatch_function: Callable[..., Any]
    dispatch_op: Callable[..., Any]
    add_function_handler: Callable[..., None]
    add_dispatch_handler: Callable[..., None]


implementation = _Implementation()


def implements(name: str) -> Callable[[F], F]:
    """Register the function that ShardTensor calls as ``implementation.<name>``."""

    def register(function: F) -> F:
        setattr(implementation, name, function)
        return function

    return register


class ShardTensor(Tiles, Tensor):
    """A tensor whose elements are spread over a mesh, in shards of any size.

    It has the shape, strides and values of the unsharded tensor, and ordinary PyTorch works on it.
    Every rank of the mesh must run the same operations in the same order. Make one with
    :func:`scatter_tensor`, :func:`scatter_sample`, :meth:`from_local` or :meth:`from_dtensor`.
    """

    _shards: Shards

    def __new__(cls, shards: Shards) -> ShardTensor:
        if not isinstance(shards, Shards):
            raise TypeError("Make a ShardTensor with scatter_tensor(), scatter_sample() or ShardTensor.from_local().")
        tensor = _torch.make_wrapper(
            cls, shards.spec.shape, shards.strides, shards.offset, dtype=shards.dtype, device=shards.device
        )
        tensor._shards = shards
        return tensor

    @staticmethod
    @never_compiled
    def from_local(
        local: Tensor,
        mesh: DeviceMesh,
        placements: Sequence[Placement],
        sharding_shapes: str | dict[int, Sequence[Sequence[int]]] = "infer",
        global_shape: Sequence[int] | None = None,
    ) -> ShardTensor:
        """Join each rank's shard into one tensor that shares their memory. Differentiable.

        ``sharding_shapes`` is ``"infer"`` (the ranks compare shapes), ``"chunk"`` (the cuts of
        ``torch.chunk``, which needs ``global_shape``), or a dict from each sharded mesh axis to the
        shapes of the shards along it. Pieces that do not fit together raise on every rank.
        """
        return implementation.from_local(local, mesh, placements, sharding_shapes, global_shape)

    @staticmethod
    @never_compiled
    def from_dtensor(dtensor: DTensor) -> ShardTensor:
        """The same tensor, sharing its memory. Differentiable."""
        return implementation.from_dtensor(dtensor)

    @never_compiled
    def to_dtensor(self) -> DTensor:
        """The same values as a DTensor, moved to ``torch.chunk`` cuts if need be. Differentiable."""
        return as_step("to_dtensor", (self,), {}, implementation.to_dtensor, self)

    @never_compiled
    def to_local(self, *, grad_placements: Sequence[Placement] | None = None) -> Tensor:
        """This rank's shard. Differentiable.

        The gradient is taken to be laid out as this tensor is. If replicas use their shards in
        different ways, so that their gradients must be added, say ``Partial()`` in ``grad_placements``.
        """
        return as_step("to_local", (self,), {}, implementation.to_local, self, grad_placements)

    @never_compiled
    def full_tensor(self, *, grad_placements: Sequence[Placement] | None = None) -> Tensor:
        """A plain copy of the whole tensor, on every rank. Differentiable."""
        return as_step("full_tensor", (self,), {}, implementation.full_tensor, self, grad_placements)

    @never_compiled
    def redistribute(
        self, mesh: DeviceMesh | None = None, placements: Sequence[Placement] | None = None, *, sizes: Sizes = None
    ) -> ShardTensor:
        """The same values in another layout: a copy, or this tensor if it has that layout. Differentiable.

        ``sizes`` picks the cuts as in :func:`scatter_tensor`. The default is balanced.
        """
        return as_step("redistribute", (self,), {}, implementation.redistribute, self, mesh, placements, sizes)

    # Models ask for these all the time, and torch would route each question through __torch_function__.
    shape = property(lambda self: torch.Size(self._shards.spec.shape))
    ndim = property(lambda self: len(self._shards.strides))
    dtype = property(lambda self: self._shards.dtype)
    device = property(lambda self: self._shards.device)

    @property
    def spec(self) -> ShardTensorSpec:
        """The tensor's layout on every rank."""
        shards = self._shards
        return shards.spec if shards.declared_partial else shards.spec.summed

    @property
    def placements(self) -> tuple[Placement, ...]:
        """One placement per mesh axis."""
        return self.spec.placements

    @property
    def device_mesh(self) -> DeviceMesh:
        """The mesh that the tensor lives on."""
        return self._shards.spec.mesh

    @never_compiled
    def offsets(self, mesh_dim: int | None = None) -> tuple[int, ...] | int:
        """For each mesh axis, or for one, the global index at which this rank's shard starts in the dim it cuts."""
        spec = self.spec
        if any(isinstance(placement, Interleaved) for placement in spec.placements):
            raise ShardingError(f"A piece of {self} has no single offset. Call .redistribute() with Shard first.")
        starts = {
            axis: sum(cut.lengths[: cut.slot(spec.grid.coordinate)]) for cut in spec.cuts if cut for axis in cut.axes
        }
        offsets = tuple(starts.get(axis, 0) for axis in range(len(spec.placements)))
        return offsets if mesh_dim is None else offsets[mesh_dim]

    @classmethod
    def register_dispatch_handler(cls, op: Any, handler: Callable[..., Any]) -> None:
        """Call ``handler(*args, **kwargs)`` for an aten or custom op, below autograd.

        If it returns ``NotImplemented``, the call goes to the handler registered before it, and at last to the library.
        """
        implementation.add_dispatch_handler(op, handler)

    @classmethod
    def register_function_handler(cls, func: Callable[..., Any], handler: Callable[..., Any]) -> None:
        """Call ``handler(func, types, args, kwargs)`` for a torch function, above autograd.

        If it returns ``NotImplemented``, the call goes to the handler registered before it, and at last to the library.
        """
        implementation.add_function_handler(func, handler)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        spec, shards = self.spec, self._shards
        dtype = str(shards.dtype).removeprefix("torch.")
        suffix = ", requires_grad=True" if self.requires_grad else ""
        return (
            f"ShardTensor({spec.shape} {dtype} on {shards.device}, {spec.describe()}, local {spec.local_shape}{suffix})"
        )

    @classmethod
    @never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        return as_step(func, args, kwargs, implementation.dispatch_function, func, types, args, kwargs)

    @classmethod
    @never_compiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return implementation.dispatch_op(func, args, kwargs or {})

    @never_compiled
    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["_local_tensor"], implementation.layout_of(self)

    @staticmethod
    @never_compiled
    def __tensor_unflatten__(inner: dict[str, Tensor], layout: Any, size: Any, strides: Sequence[int]) -> ShardTensor:
        return implementation.wrap(inner["_local_tensor"], layout, strides)

    def __coerce_tangent_metadata__(self) -> ShardTensor:
        return implementation.as_tangent(self)

    def __coerce_same_metadata_as_tangent__(self, layout: Any, expected_type: type | None = None) -> Tensor:
        return self.full_tensor() if expected_type is torch.Tensor else implementation.as_tangent(self, layout)

    @property
    def _local_tensor(self) -> Tensor:
        return implementation.shard_for_graph(self)

    @_local_tensor.setter
    def _local_tensor(self, local: Tensor) -> None:
        self._shards = implementation.wrap(local, implementation.layout_of(self), self._shards.strides)._shards

    @property
    def _dynamo_static_indices(self) -> set[int]:
        """Tell the compiler that no dim is dynamic: cuts are plain numbers, so each length has its own graph."""
        return set(range(len(self._shards.strides)))

    def _stable_hash_for_caching(self) -> str:
        return implementation.cache_key(self)
