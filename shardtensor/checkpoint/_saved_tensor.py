"""A saved tensor that is read a slice at a time."""

from __future__ import annotations

import operator
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import ChunkStorageMetadata, DefaultLoadPlanner, LoadPlan, TensorStorageMetadata
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from shardtensor._base.context import local_work
from shardtensor.checkpoint._folder import CheckpointError
from shardtensor.checkpoint._io import read_items
from shardtensor.checkpoint._reader import Reader


class _BoxPlanner(DefaultLoadPlanner):
    """Loads one box of a saved tensor into a plain tensor of the box's shape."""

    def __init__(self, starts: list[int]) -> None:
        super().__init__(flatten_state_dict=False)
        self._starts = torch.Size(starts)

    def create_local_plan(self) -> LoadPlan:
        [(name, values)] = self.state_dict.items()
        saved = self.metadata.state_dict_metadata[name]  # type: ignore[union-attr]
        assert isinstance(saved, TensorStorageMetadata)
        return LoadPlan(
            create_read_items_for_chunk_list(name, saved, [ChunkStorageMetadata(self._starts, values.shape)])
        )

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self.state_dict[index.fqn]


class SavedTensor:
    """It has ``shape`` and ``dtype``, and indexing it with integers, slices and ``...`` reads a plain tensor."""

    def __init__(self, reader: Reader, name: str, saved: TensorStorageMetadata) -> None:
        self._reader, self._name = reader, name
        self.shape, self.dtype = tuple(saved.size), saved.properties.dtype

    def __repr__(self) -> str:
        return f"SavedTensor({self._name!r}, {self.shape}, {self.dtype})"

    def __getitem__(self, index: Any) -> Tensor:
        sides = list(index) if isinstance(index, tuple) else [index]
        gap = next((place for place, side in enumerate(sides) if side is Ellipsis), len(sides))
        del sides[gap : gap + 1]
        if len(sides) > len(self.shape):
            raise IndexError(f"{self} has too few dims for the index {index}.")
        sides[gap:gap] = [slice(None)] * (len(self.shape) - len(sides))
        spans, within = [], []
        for side, length in zip(sides, self.shape, strict=True):
            chosen = range(length)[side if isinstance(side, slice) else operator.index(side)]
            spans.append(range(chosen, chosen + 1) if isinstance(chosen, int) else range(chosen.start, chosen.stop))
            within.append(0 if isinstance(chosen, int) else slice(None, None, chosen.step))
        with local_work():
            values = torch.empty([len(span) for span in spans], dtype=self.dtype, device="cpu")
            if values.numel():
                read_items(self._reader, {self._name: values}, _BoxPlanner([span.start for span in spans]))
            return values[tuple(within)]


def open_tensor(path: str | os.PathLike[str], name: str) -> SavedTensor:
    """One tensor of a checkpoint, unread, by its dotted name. It needs no process group.

    The result has ``shape`` and ``dtype``. Slicing it reads the tiles that the slice touches, one at a time.
    :func:`shardtensor.data.read_array` takes it, to shard a saved tensor whose shape is not known in advance.
    """
    reader = Reader(Path(path))
    items = reader.index.state_dict_metadata
    tensors = {key: item for key, item in items.items() if isinstance(item, TensorStorageMetadata)}
    if name not in tensors:
        raise CheckpointError(f"{path} has no tensor {name!r}. It has {list(tensors)[:40]}.")
    return SavedTensor(reader, name, tensors[name])
