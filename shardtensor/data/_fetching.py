"""What runs in a DataLoader's workers: naming the sample that fails, and batching arrays without reading them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, default_collate, default_convert

from shardtensor._base.errors import ShardingError
from shardtensor._base.trees import Path, dotted, map_leaves
from shardtensor._domain.outline import Policy
from shardtensor._layout.cuts import Coordinate
from shardtensor.data._readers import Slices, is_sliceable, read_box, slice_sample


class SampleError(ShardingError):
    """A sample could not be loaded. Every rank of its domain raises this, with the sample's index and the cause."""


@contextmanager
def blaming(what: str) -> Iterator[None]:
    try:
        yield
    except SampleError:
        raise
    except Exception as error:
        raise SampleError(f"Could not load {what}: {type(error).__name__}: {error}") from error


@dataclass
class _Drawn:
    #: Words for the indices.
    what: str
    items: Any


class _Indexed:
    """A dataset whose items and errors say which indices they came from."""

    def __init__(self, dataset: Any) -> None:
        vars(self)["_dataset"] = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: Any) -> _Drawn:
        with blaming(what := f"sample {index}"):
            return _Drawn(what, self._dataset[index])

    def __getitems__(self, indices: Sequence[Any]) -> _Drawn:
        with blaming(what := f"sample{'s' * (len(indices) > 1)} {', '.join(map(str, indices))}"):
            fetch_all = getattr(self._dataset, "__getitems__", None)
            return _Drawn(what, fetch_all(indices) if fetch_all else [self[index].items for index in indices])

    # A worker_init_fn reaches the dataset through get_worker_info(), and so gets this object.
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_dataset" not in vars(self):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)


@dataclass
class _Collate:
    collate: Callable[[Any], Any]
    #: What to make of the batch and the words for its indices.
    finish: Callable[[Any, str], Any]

    def __call__(self, drawn: Any) -> Any:
        if not isinstance(drawn, _Drawn):
            return self.finish(self.collate(drawn), "")
        with blaming(drawn.what):
            return self.finish(self.collate(drawn.items), drawn.what)


def finishing(loader: DataLoader[Any], finish: Callable[[Any, str], Any], lazily: bool = False) -> DataLoader[Any]:
    """A loader with the same sampler and settings, whose workers also call ``finish``."""
    collate: Any = loader.collate_fn
    if lazily:
        collate = {default_collate: _collate_unread, default_convert: _unread}.get(collate, collate)
    changed = copy.copy(loader)
    # DataLoader refuses to have its dataset assigned. Building a new one would lose a subclass and its settings.
    vars(changed).update(collate_fn=_Collate(collate, finish), _iterator=None)
    if not isinstance(loader.dataset, IterableDataset):
        vars(changed)["dataset"] = _Indexed(loader.dataset)
    return changed


def outline_batch(policy: Policy, batch: Any, _: str) -> tuple[bytes, list[Tensor]]:
    return policy.outline(batch, torch.is_tensor)


def slice_batch(policy: Policy, at: Coordinate, batch: Any, what: str) -> Slices:
    slices = slice_sample(batch, policy, at)
    slices.facts.insert(0, what)
    return slices


class _Stack:
    """Arrays stacked along a new first dim. Slicing it reads only that slice of each."""

    def __init__(self, arrays: Sequence[Any], name: str) -> None:
        if len(shapes := {tuple(array.shape) for array in arrays}) > 1:
            raise ShardingError(
                f"{name!r} has the shapes {sorted(shapes)} within one batch. Use batch_size=1, or pad the arrays."
            )
        self._arrays, self.shape, self.dtype = arrays, (len(arrays), *arrays[0].shape), arrays[0].dtype

    def __getitem__(self, box: tuple[slice, ...]) -> Tensor:
        chosen = self._arrays[box[0]]
        return torch.stack([read_box(array, box[1:]) for array in chosen or self._arrays[:1]])[: len(chosen)]


def _unread(sample: Any) -> Any:
    return sample


def _collate_unread(samples: Sequence[Any]) -> Any:
    """``default_collate``, which is shown an empty tensor in the place of each array."""
    arrays: dict[Path, list[Any]] = {}

    def withhold(path: Path, leaf: Any) -> Any:
        if not is_sliceable(leaf):
            return leaf
        arrays.setdefault(path, []).append(leaf)
        return torch.empty(0)

    batch = default_collate([map_leaves(withhold, sample) for sample in samples])
    return map_leaves(lambda path, leaf: _Stack(arrays[path], dotted(path)) if path in arrays else leaf, batch)
