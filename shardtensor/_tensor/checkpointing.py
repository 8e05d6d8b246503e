"""How ``torch.distributed.checkpoint`` sees a ShardTensor: as the boxes of it that this rank holds."""

from __future__ import annotations

import itertools
import math

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from shardtensor._base.context import local_work
from shardtensor._base.errors import ShardingError
from shardtensor._layout import runs
from shardtensor._tensor.shards import Shards


class Tiles:
    """A base of ShardTensor. All ranks list their tiles together, but only one of a tile's holders reads it."""

    _shards: Shards
    #: The shard that is being saved, if it took communication to get it.
    _fetched_to_save: Tensor | None = None

    def __create_write_items__(self, name: str, _: object) -> list[WriteItem]:
        shards = self._shards
        with local_work():
            local = shards.fetch(shards.spec.summed)
        self._fetched_to_save = None if _has_own_memory(shards) else local
        properties, size = TensorProperties(shards.dtype), torch.Size(shards.spec.shape)
        return [
            WriteItem(
                MetadataIndex(name, tile.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(tile, properties, size),
            )
            for tile in _tiles(shards)
        ]

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        """The tiles to load into."""
        shards, self._fetched_to_save = self._shards, None
        if not _has_own_memory(shards):
            raise ShardingError(
                f"Cannot load a checkpoint into {self}: it is a pending sum, or a view that no rank can take of its "
                "own piece. Load into torch.empty_like() of it, and copy from that."
            )
        with local_work(), shards.writing(shards.spec):  # Those that borrow this memory must let go of it.
            return _tiles(shards)

    def __get_tensor_shard__(self, index: MetadataIndex) -> Tensor:
        shards = self._shards
        tile = shards.read() if self._fetched_to_save is None else self._fetched_to_save
        if math.prod(shards.spec.shape):
            for dim, (start, held) in enumerate(zip(index.offset or (), shards.spec.box(), strict=True)):
                tile = tile.narrow(dim, runs.count_below(held, start), dict(held)[start] - start)
        return tile


def _has_own_memory(shards: Shards) -> bool:
    return not (shards.is_indirect or shards.spec.partial)


def _tiles(shards: Shards) -> list[ChunkStorageMetadata]:
    """An empty shard has no tiles. An empty tensor has one, or the checkpoint would not list it."""
    spec = shards.spec
    boxes = itertools.product(*spec.box()) if math.prod(spec.shape) else [tuple((0, n) for n in spec.shape)]
    return [
        ChunkStorageMetadata(torch.Size(start for start, _ in box), torch.Size(stop - start for start, stop in box))
        for box in boxes
    ]
