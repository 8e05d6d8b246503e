"""Differentiable changes of layout, and conversion to and from plain tensors and DTensors."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from shardtensor._base.context import local_work
from shardtensor._base.errors import ShardingError, user_line
from shardtensor._collectives.ledger import running
from shardtensor._communication.movement import move, move_back
from shardtensor._layout import placements as parse
from shardtensor._layout.block import active
from shardtensor._layout.domain import Domain
from shardtensor._layout.grid import Grid
from shardtensor._layout.spec import Interleaved, ShardTensorSpec
from shardtensor._layout.strides import dense_strides, order_of
from shardtensor._tensor.gradients import watch
from shardtensor._tensor.lineage import note_plain
from shardtensor._tensor.local import as_sample, assemble, fetch, owned, spec_of
from shardtensor._tensor.shards import Shards
from shardtensor._tensor.tensor import ShardTensor, implements
from shardtensor._torch import autograd


class _Conversion(Function):
    @classmethod
    def apply(cls, tensor: Tensor, *args: Any) -> Any:
        if not autograd.in_transform():
            return super().apply(tensor, *args)
        if torch.func.debug_unwrap(tensor, recurse=False) is not tensor:
            raise ShardingError(
                f"A tensor that torch.func is transforming cannot be converted or run shard by shard\n"
                f"  at {user_line()}\nDo that outside the transformed function, or use torch.autograd."
            )
        with autograd.outside_transforms():  # The tensor is a constant to them.
            return super().apply(tensor, *args)


class _FromLocal(_Conversion):
    @staticmethod
    def forward(ctx: Any, local: Tensor, spec: ShardTensorSpec, order: Sequence[int] | None) -> ShardTensor:
        ctx.spec, ctx.arguments = spec.summed, (spec, order)
        shards = Shards(local.detach().resolve_conj().resolve_neg(), spec, dense_strides(spec.shape, order))
        shards.declared_partial = bool(spec.partial)
        if running.step is None:
            shards.lineage = hash((spec.grid.ledger.collectives,))
        return ShardTensor(shards)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return local_piece(grad, ctx.spec), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        return _FromLocal.apply(tangent, *ctx.arguments)


class _ToLocal(_Conversion):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, spec: ShardTensorSpec, grad_spec: ShardTensorSpec, copy: bool) -> Tensor:
        ctx.grad_spec, ctx.arguments = grad_spec, (spec, grad_spec, copy)
        with local_work():
            local = fetch(tensor, spec)
            return (owned(local, tensor) if copy else local).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        if type(grad) is Tensor and not (ctx.grad_spec.cut_axes or ctx.grad_spec.partial):
            note_plain(ctx.grad_spec.grid, "the gradient of a gathered tensor", [grad], is_gradient=True)
        tensor = join_pieces(grad.full_tensor() if isinstance(grad, ShardTensor) else grad, ctx.grad_spec)
        tensor._shards.declared_partial = False
        return tensor, None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        return _ToLocal.apply(tangent, *ctx.arguments)


class _Reshard(_Conversion):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, spec: ShardTensorSpec, order: Sequence[int] | None) -> ShardTensor:
        ctx.spec = tensor.spec.summed if isinstance(tensor, ShardTensor) else None
        ctx.order = order = order or order_of(tensor.stride())
        ctx.target = spec
        with local_work():
            result = assemble(owned(fetch(tensor, spec, order), tensor).detach(), spec, order)
        result._shards.declared_partial = bool(spec.partial)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return (reshard(grad, ctx.spec) if ctx.spec else grad), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        return _Reshard.apply(tangent, ctx.target, ctx.order)


class _ToRegions(_Conversion):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, regions: ShardTensorSpec) -> Tensor:
        ctx.regions, ctx.spec = regions, spec_of(tensor, regions.grid).summed
        with local_work():
            return owned(move(fetch(tensor, ctx.spec), ctx.spec, regions), tensor).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _FromRegions.apply(
            grad.full_tensor() if isinstance(grad, ShardTensor) else grad, ctx.regions, ctx.spec
        ), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        return _ToRegions.apply(tangent, ctx.regions)


class _FromRegions(_Conversion):
    @staticmethod
    def forward(ctx: Any, local: Tensor, regions: ShardTensorSpec, spec: ShardTensorSpec) -> ShardTensor:
        ctx.regions, ctx.spec = regions, spec
        with local_work():
            return assemble(move_back(local.detach(), regions, spec), spec)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _ToRegions.apply(grad, ctx.regions), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        return _FromRegions.apply(tangent, ctx.regions, ctx.spec)


def fetch_regions(tensor: Tensor, regions: ShardTensorSpec) -> Tensor:
    """A plain copy of this rank's box under ``spec.with_parts(...)``. Differentiable: overlaps add up."""
    watch(tensor)
    return _ToRegions.apply(tensor, regions)


def join_pieces(local: Tensor, spec: ShardTensorSpec, order: Sequence[int] | None = None) -> ShardTensor:
    """The tensor whose shard under ``spec`` is ``local``. Differentiable, and does not communicate."""
    return _FromLocal.apply(local, spec, order)


def local_piece(tensor: Tensor, spec: ShardTensorSpec, grad_partial: Sequence[int] = (), copy: bool = False) -> Tensor:
    """This rank's shard under ``spec``. Differentiable; the gradient is summed over the axes ``grad_partial``."""
    watch(tensor)
    return _ToLocal.apply(tensor, spec, spec.with_partial(grad_partial), copy)


@implements("reshard")
def reshard(tensor: Tensor, spec: ShardTensorSpec, order: Sequence[int] | None = None) -> ShardTensor:
    """``tensor`` itself if it has this layout, or else a copy that does. Differentiable."""
    if isinstance(tensor, ShardTensor) and tensor._shards.spec == spec:
        return tensor
    watch(tensor)
    return _Reshard.apply(tensor, spec, order)


def _partial_axes(placements: Sequence[Placement] | None, spec: ShardTensorSpec) -> list[int]:
    if placements is None:
        return []
    expected = spec.summed.placements
    fits = [
        ours == theirs or (ours.is_replicate() and theirs == Partial())
        for ours, theirs in zip(expected, placements, strict=False)
    ]
    if len(placements) != len(expected) or not all(fits):
        raise ShardingError(
            f"grad_placements={placements} may differ from {expected} only by Partial() for Replicate()."
        )
    return [axis for axis, placement in enumerate(placements) if placement.is_partial()]


@implements("to_local")
def to_local(tensor: ShardTensor, grad_placements: Sequence[Placement] | None) -> Tensor:
    tensor._shards.expose()
    return local_piece(tensor, tensor.spec, _partial_axes(grad_placements, tensor.spec))


@implements("full_tensor")
def full_tensor(tensor: ShardTensor, grad_placements: Sequence[Placement] | None) -> Tensor:
    spec = ShardTensorSpec.whole(tensor.spec.grid, tensor.spec.shape)
    return local_piece(tensor, spec, _partial_axes(grad_placements, spec), copy=True)


@implements("redistribute")
def redistribute(
    tensor: ShardTensor, mesh: DeviceMesh | None, placements: Sequence[Placement] | None, sizes: parse.Sizes
) -> ShardTensor:
    grid = tensor.spec.grid
    if mesh is not None and Grid.of(mesh) is not grid:
        raise ShardingError(
            f"redistribute() cannot move from {grid.mesh} to {mesh}. Use materialize() and scatter_tensor()."
        )
    placements = _plain_placements(tensor) if placements is None else placements
    spec = parse.spec_from_sizes(grid, tensor.spec.shape, placements, sizes)
    if any(isinstance(placement, Partial) and placement.reduce_op != "sum" for placement in placements):
        raise ShardingError(f"redistribute() can only leave a sum pending, not {placements}. Use Replicate().")
    return reshard(tensor, spec)


def _plain_placements(tensor: ShardTensor) -> list[Placement]:
    return [Shard(p.dim) if isinstance(p, Interleaved) else p for p in tensor.placements]


def _as_sum(local: Tensor, spec: ShardTensorSpec, placements: Sequence[Placement]) -> Tensor:
    for axis, placement in enumerate(placements):
        if isinstance(placement, Partial) and placement.reduce_op == "avg":
            local = local / spec.grid.shape[axis]
        elif isinstance(placement, Partial) and placement.reduce_op != "sum":
            raise ShardingError(
                f"{placement!r} is not supported: only sums and averages may be pending. Reduce it first."
            )
    return local


def _check_stated_shapes(
    spec: ShardTensorSpec, stated: Any, global_shape: Any, placements: Sequence[Placement]
) -> None:
    found = f"the pieces make {spec.shape}, {spec.describe()}"
    if global_shape is not None and tuple(global_shape) != spec.shape:
        raise ShardingError(f"global_shape is {tuple(global_shape)}, but {found}.")
    if isinstance(stated, Mapping):
        for axis, shapes in stated.items():
            dim = getattr(placements[axis], "dim", None) if axis in range(len(placements)) else None
            cut = None if dim is None else spec.cuts[dim]
            if cut and len(cut.axes) == 1 and tuple(shape[dim] for shape in shapes) != cut.lengths:
                raise ShardingError(f"sharding_shapes gives {list(shapes)} for mesh axis {axis}, but {found}.")
    elif stated == "chunk":
        if global_shape is None:
            raise ShardingError('sharding_shapes="chunk" needs global_shape.')
        if parse.chunked_spec(spec.grid, spec.shape, placements) != spec:
            raise ShardingError(f'sharding_shapes="chunk" means the cuts of torch.chunk, but {found}. Use "infer".')
    elif stated != "infer":
        raise ShardingError(f'sharding_shapes must be "infer", "chunk" or a dict of shapes, not {stated!r}.')


@implements("from_local")
def from_local(
    local: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], sharding_shapes: Any, global_shape: Any
) -> ShardTensor:
    grid = Grid.of(mesh)
    # A piece can only be known to fit by asking the others, whatever the caller says of their shapes.
    is_plain = isinstance(local, Tensor) and not isinstance(local, ShardTensor | DTensor)
    facts: dict[str, Any] = {"type": "Tensor" if is_plain else type(local).__name__}
    if is_plain:
        facts |= {
            "dtype": local.dtype,
            "requires_grad": local.requires_grad and torch.is_grad_enabled(),
            "placements": repr(list(placements) if isinstance(placements, Sequence) else placements),
            "global_shape": None if global_shape is None else tuple(global_shape),
        }
    everyone = grid.all_objects((facts, tuple(local.shape), local.stride()) if is_plain else (facts, (), ()))
    if any(theirs["type"] != "Tensor" for theirs, _, _ in everyone):
        kinds = [theirs["type"] for theirs, _, _ in everyone]
        raise ShardingError(f"from_local needs a plain tensor on every rank, even if an empty one, but got {kinds}.")
    for name in facts:
        if len(set(values := [theirs[name] for theirs, _, _ in everyone])) > 1:
            raise ShardingError(f"from_local: the ranks disagree in {name}: {values}. Pass the same on every rank.")
    spec = parse.spec_from_pieces(grid, [shape for _, shape, _ in everyone], placements)
    grid.agree(lambda: _check_stated_shapes(spec, sharding_shapes, global_shape, placements))
    _, _, strides = max(everyone, key=lambda piece: math.prod(piece[1]))
    with local_work():
        tensor = join_pieces(_as_sum(local.to(grid.device), spec, placements), spec, order_of(strides))
    tensor._shards.is_exposed = True
    # Inside a block this is a step of some algorithm, such as a user's handler, more often than a new sample.
    if not active:
        return as_sample(tensor)
    tensor._shards.domain = Domain.of(spec.cuts)
    return tensor


@implements("from_dtensor")
def from_dtensor(dtensor: DTensor) -> ShardTensor:
    mesh = dtensor.device_mesh
    known = [p if type(p) in (Shard, Replicate) or p == Partial() else Replicate() for p in dtensor.placements]
    if tuple(known) != dtensor.placements:
        dtensor = dtensor.redistribute(mesh, known)
    spec = parse.chunked_spec(Grid.of(mesh), dtensor.shape, known)
    with local_work():
        local = dtensor.to_local(grad_placements=spec.summed.placements)
        local = local.wait() if hasattr(local, "wait") and not local.requires_grad else local
        # DTensor gives an empty shard any shape with no elements.
        local = local if local.numel() else local.reshape(spec.local_shape)
        tensor = join_pieces(local, spec, order_of(dtensor.stride()))
    tensor._shards.is_exposed = True
    return tensor


@implements("to_dtensor")
def to_dtensor(tensor: ShardTensor) -> DTensor:
    tensor._shards.expose()
    placements = _plain_placements(tensor)
    spec = parse.chunked_spec(tensor.spec.grid, tensor.spec.shape, placements)
    with local_work():
        local = local_piece(tensor, spec).contiguous()
        return DTensor.from_local(local, spec.mesh, placements, shape=tensor.shape, stride=dense_strides(spec.shape))
