"""Getting data onto a mesh from one rank, and off it again."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement

from shardtensor._base.context import local_work
from shardtensor._base.errors import ShardingError
from shardtensor._base.trees import Path, map_leaves
from shardtensor._collectives.ledger import read_summaries
from shardtensor._communication.dealing import deal
from shardtensor._communication.exchange import Exchange, Selection, intersect
from shardtensor._domain.outline import Dims, Leaf, Policy, fill, require_dense
from shardtensor._layout import strides
from shardtensor._layout.grid import Grid
from shardtensor._layout.placements import Sizes, spec_from_sizes
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._tensor.conversion import join_pieces
from shardtensor._tensor.lineage import as_step
from shardtensor._tensor.local import as_sample, fetch, owned
from shardtensor._tensor.tensor import ShardTensor


def _collect(tensor: ShardTensor, root: int) -> Tensor | None:
    """The whole tensor on ``root`` only."""
    spec = tensor._shards.spec.summed
    grid, local, everything = spec.grid, fetch(tensor, spec), ShardTensorSpec.whole(spec.grid, spec.shape).box()
    replicated = [axis for axis in range(len(grid.shape)) if axis not in spec.cut_axes]
    senders = [
        peer
        for peer, at in enumerate(grid.coordinates)
        if all(at[axis] == grid.coordinates[root][axis] for axis in replicated)
        and intersect(spec.box(at), everything) is not None
    ]
    sends = {root: Selection(spec.box(), spec.box())} if grid.rank in senders else {}
    is_root = grid.rank == root
    receives = {peer: Selection(spec.box(grid.coordinates[peer]), everything) for peer in senders if is_root}
    whole = Exchange(grid, sends, receives, spec.shape if is_root else (0,), any(peer != root for peer in senders))(
        local
    )
    return owned(whole, tensor).detach() if is_root else None


def from_root(grid: Grid, root: int, describe: Any) -> Any:
    """What ``describe()`` gives on the root, on every rank; or its error, on every rank."""
    message = grid.agree(lambda: describe() if grid.rank == root else None)
    return grid.all_objects(message)[root]


def _root(grid: Grid, global_src: int) -> int:
    if len(set(named := grid.all_objects(global_src))) > 1:
        raise ShardingError(f"The ranks disagree on global_src: {named}. Pass the same global rank on all of them.")
    return grid.rank_of(global_src, "global_src")


def scatter_tensor(
    tensor: Tensor | None,
    global_src: int,
    mesh: DeviceMesh,
    placements: Sequence[Placement],
    global_shape: Sequence[int] | None = None,
    dtype: torch.dtype | None = None,
    requires_grad: bool = False,
    *,
    sizes: Sizes = None,
) -> ShardTensor:
    """Shard a tensor that one rank has. The others pass ``None`` and receive only their own shard.

    Args:
        global_src: The source's rank in the default process group.
        global_shape: If given, the shape that the tensor must have.
        dtype: If given, the dtype to convert to.
        requires_grad: Whether the result, always a leaf, requires a gradient.
        sizes: Each rank's length along each sharded mesh axis: ``{"row": [5, 2]}``, ``{0: [5, 2]}``,
            ``[[5, 2], None]``, or just ``[5, 2]`` if one axis is sharded. The default is balanced.

    The source's ``placements``, ``sizes`` and ``dtype`` hold. A bad argument raises on every rank.
    """
    grid = Grid.of(mesh)
    root = _root(grid, global_src)

    def describe() -> Any:
        require_dense(tensor, "The tensor to scatter")
        assert tensor is not None
        spec = spec_from_sizes(grid, tensor.shape, placements, sizes)
        if spec.partial:
            raise ShardingError("scatter_tensor takes Shard and Replicate placements, not Partial.")
        return spec.shape, spec.cuts, dtype or tensor.dtype, requires_grad

    shape, cuts, sent_dtype, needs_grad = from_root(grid, root, describe)
    spec = ShardTensorSpec(grid, shape, cuts)

    def check() -> None:
        if global_shape is not None and tuple(global_shape) != shape:
            raise ShardingError(f"global_shape is {tuple(global_shape)}, but the tensor to scatter has shape {shape}.")
        ours = spec_from_sizes(grid, shape, placements, sizes)
        if ours.placements != spec.placements or (sizes is not None and ours != spec):
            raise ShardingError(f"The ranks ask for different layouts: {spec.describe()}, and {ours.describe()}.")

    grid.agree(check)
    with local_work():
        piece = deal(tensor if grid.rank == root else None, root, spec, sent_dtype)
        return as_sample(join_pieces(piece, spec)).requires_grad_(needs_grad)  # type: ignore[return-value]


def deal_sample(outline: bytes, tensors: Sequence[Tensor], grid: Grid, root: int) -> Any:
    """The sample whose outline every rank has, and whose tensors only ``root`` has."""

    def piece_of(leaf: Leaf, spec: ShardTensorSpec) -> Tensor:
        return deal(tensors[leaf.number] if tensors else None, root, spec, leaf.dtype)

    return fill(grid.agree(lambda: pickle.loads(outline)), grid, piece_of)


def scatter_sample(
    sample: Any,
    global_src: int,
    mesh: DeviceMesh,
    dims: Dims | None = None,
    *,
    min_bytes: int | None = None,
) -> Any:
    """Shard the large tensors of a sample that one rank has, and copy the rest of it to every rank.

    Args:
        sample: Nested dicts, lists, tuples, dataclasses, TensorDicts and PyTorch Geometric graphs.
            The other ranks pass ``None``.
        global_src: The source's rank in the default process group.
        dims: Each key's domain dims, as in ``{"pair": (1, 2), "mask": (1,)}``, or its placements. A key may be
            a path (``"msa.mask"`` or ``("msa", "mask")``) and covers all that lies under it. One that the top
            level lacks is looked for at every depth. A tensor's first domain dim goes on the first
            mesh axis, and its second on the second. It may also be a function of the sample that returns such a
            mapping, as :func:`dims_like` makes.
        min_bytes: Also shard the tensors of at least this size that ``dims`` does not name: along dims as long
            as one that it does name, or else along their longest.

    With ``domain_size=1`` all tensors stay plain. A bad sample raises the same :class:`ShardingError` on every rank.
    """
    grid = Grid.of(mesh)
    root = _root(grid, global_src)
    tensors: list[Tensor] = []

    def describe() -> bytes:
        outline, tensors[:] = Policy(grid.shape, dims, min_bytes).outline(sample, torch.is_tensor)
        return outline

    return deal_sample(from_root(grid, root, describe), tensors, grid, root)


def materialize(tree: Any, dst: int | None = None) -> Any:
    """The tree with every ShardTensor gathered into a plain tensor. Every rank of their meshes must call it.

    With ``dst``, a rank in the default process group, only that rank receives the tensors, detached,
    and the others get ``None`` in their place. Without it, the result is differentiable.
    """

    def gather(_: Path, leaf: Any) -> Any:
        if not isinstance(leaf, ShardTensor):
            return leaf
        if dst is None:
            return leaf.full_tensor()
        with local_work():
            whole = as_step("materialize", (leaf,), {}, _collect, leaf, leaf.spec.grid.rank_of(dst, "dst"))
            return None if whole is None else strides.in_order(whole, leaf._shards.order)

    gathered = map_leaves(gather, tree)
    read_summaries()
    return gathered
