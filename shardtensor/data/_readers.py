"""Each rank reads its own slice of an array, and no rank reads all of it."""

from __future__ import annotations

import itertools
import os
import pickle
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement

from shardtensor._base.context import local_work
from shardtensor._base.errors import ShardingError
from shardtensor._base.trees import leaves
from shardtensor._domain.outline import Dims, Leaf, Policy, fill
from shardtensor._layout.cuts import Coordinate, Cut
from shardtensor._layout.grid import Grid
from shardtensor._layout.placements import Sizes, spec_from_sizes
from shardtensor._tensor.conversion import join_pieces
from shardtensor._tensor.local import as_sample
from shardtensor._tensor.tensor import ShardTensor


def is_sliceable(value: Any) -> bool:
    dtype = getattr(value, "dtype", None)
    is_numeric = isinstance(dtype, torch.dtype) or (isinstance(dtype, np.dtype) and dtype.kind in "biufc")
    return is_numeric and hasattr(value, "shape") and hasattr(value, "__getitem__")


def read_box(array: Any, box: tuple[slice, ...]) -> Tensor:
    """Copy a box of an array. Unlike a memory map, the copy is dense, writable and in this machine's byte order."""
    shape = tuple(side.stop - side.start for side in box)
    # Not every library takes an empty slice.
    values = np.empty(shape, array.dtype) if 0 in shape and isinstance(array.dtype, np.dtype) else array[box]
    if not isinstance(values, Tensor):
        values = np.asarray(values)
        values = torch.from_numpy(np.array(values, values.dtype.newbyteorder("="), order="C"))
    else:
        values = values.detach().clone(memory_format=torch.contiguous_format)
    if values.shape != shape:
        raise ShardingError(f"The slice {box} of an array of shape {array.shape} came with shape {values.shape}.")
    return values


def _read_piece(array: Any, cuts: Sequence[Cut | None], at: Coordinate) -> Tensor:
    parts = (cut.part(at) if cut else ((0, n),) for cut, n in zip(cuts, array.shape, strict=True))
    return read_box(array, tuple(slice(*part[0]) if part else slice(0, 0) for part in parts))


def _require_same(grid: Grid, facts: Sequence[str]) -> None:
    everyone = grid.all_objects(list(facts))
    for rank, theirs in zip(grid.global_ranks, everyone, strict=True):
        for first, other in itertools.zip_longest(everyone[0], theirs, fillvalue="nothing more"):
            if first != other:
                raise ShardingError(
                    f"The ranks of a domain read different things: rank {grid.global_ranks[0]} has {first}, and rank "
                    f"{rank} has {other}. Give them the same files, a ReplicaSampler on the data mesh, and one seed."
                )


def read_array(
    array: Any,
    mesh: DeviceMesh,
    placements: Sequence[Placement],
    *,
    sizes: Sizes = None,
    dtype: torch.dtype | None = None,
) -> ShardTensor:
    """Shard an array that every rank can open. Each reads only its own slice, and no data is sent.

    Args:
        array: The path of a ``.npy`` file, or anything with ``shape``, ``dtype`` and slicing, such as a
            memory map, an HDF5 dataset or a Zarr array.
        sizes: The cuts, as in :func:`shardtensor.scatter_tensor`. The default is balanced.
        dtype: If given, the dtype to convert to.

    If reading fails on any rank, all of them raise.
    """
    grid = Grid.of(mesh)

    def read() -> Any:
        source = np.load(array, mmap_mode="r") if isinstance(array, str | os.PathLike) else array
        if not is_sliceable(source):
            raise ShardingError(f"read_array needs a .npy file or a sliceable array of numbers, not {source!r:.200}.")
        spec = spec_from_sizes(grid, source.shape, placements, sizes)
        if spec.partial:
            raise ShardingError("read_array takes Shard and Replicate placements, not Partial.")
        return spec, _read_piece(source, spec.cuts, grid.coordinate).to(grid.device, dtype)

    with local_work():
        spec, piece = grid.agree(read)
        _require_same(grid, [f"{piece.dtype} {spec.shape}, {spec.describe()}"])
        return as_sample(join_pieces(piece, spec))


class Slices(NamedTuple):
    """What one rank has read of a sample. It can come from a loader's worker, and be pinned."""

    outline: bytes
    pieces: list[Tensor]
    #: Words for what must be the same on all ranks.
    facts: list[str]


def slice_sample(sample: Any, policy: Policy, at: Coordinate) -> Slices:
    """Read one rank's slices of a sample. This sends nothing, and needs no process group."""
    outline, arrays = policy.outline(sample, is_sliceable)
    pieces, facts = [], []
    for leaf in leaves(pickle.loads(outline)):
        if isinstance(leaf, Leaf):
            pieces.append(piece := _read_piece(arrays[leaf.number], leaf.cuts, at))
            layout = f"cut along {leaf.layout}" if leaf.layout else f"with checksum {_checksum(piece)}"
            facts.append(f"{leaf.name!r}, {piece.dtype} {leaf.shape} {layout}")
    return Slices(outline, pieces, facts)


def _checksum(piece: Tensor) -> int:
    return zlib.crc32(piece.cpu().flatten().view(torch.uint8).numpy().data)


def join_slices(grid: Grid, read: Callable[[], Slices | None]) -> Any:
    """The sample of which ``read`` gives each rank its slices, or None if it gives None on all of them."""
    with local_work():
        slices = grid.agree(read)
        _require_same(grid, ["no more samples"] if slices is None else slices.facts)
    if slices is None:
        return None
    pieces = slices.pieces
    return fill(pickle.loads(slices.outline), grid, lambda leaf, _: pieces[leaf.number].to(grid.device))


def read_sample(sample: Any, mesh: DeviceMesh, dims: Dims | None = None, *, min_bytes: int | None = None) -> Any:
    """As :func:`shardtensor.scatter_sample`, for a sample of sliceable arrays that every rank has opened.

    Each rank reads its own slice of the sharded arrays, and all of the others. No data is sent.
    """
    grid = Grid.of(mesh)
    return join_slices(grid, lambda: slice_sample(sample, Policy(grid.shape, dims, min_bytes), grid.coordinate))
