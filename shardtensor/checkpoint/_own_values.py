"""Values that differ between ranks. The first rank's go under the usual names, and each other rank adds its own."""

from __future__ import annotations

import pickle
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardtensor.checkpoint._folder import CheckpointError

#: The item that holds the job's layout, and for each rank the fields of its ``Differences``.
RANKS = "shardtensor.ranks"


class Fingerprints(NamedTuple):
    outlines: dict[str, int]
    tensors: dict[str, tuple[Any, ...]]


class Differences(NamedTuple):
    """The entries whose outlines, and the tensors whose values, are not those of the first rank."""

    outlines: list[str]
    tensors: list[str]


def is_plain(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and not value.is_meta


def own_name(rank: int, name: str) -> str:
    return f"{RANKS}.{rank}.{name}"


def fingerprints(outlines: Mapping[str, Any], items: Mapping[str, Any]) -> Fingerprints:
    """An entry that is None is one that this rank does not hold, as after ``materialize(dst=0)``."""
    return Fingerprints(
        {key: _of_outline(key, outline) for key, outline in outlines.items() if outline is not None},
        {name: _of_tensor(item) for name, item in items.items() if is_plain(item)},
    )


def _of_outline(key: str, outline: Any) -> int:
    try:
        return zlib.crc32(pickle.dumps(outline))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise CheckpointError(f"Saving {key!r} failed, as it cannot be pickled: {error}") from error


def _of_tensor(tensor: Tensor) -> tuple[Any, ...]:
    values = tensor.detach().cpu()
    values = (values.dequantize() if values.is_quantized else values.to_dense()).resolve_conj().resolve_neg()
    # A dim of length 1 may have any stride, which a view as bytes refuses.
    flat = values.contiguous().as_strided((values.numel(),), (1,))
    return tuple(tensor.shape), tensor.dtype, zlib.crc32(flat.view(torch.uint8).numpy().data)


def differences(ours: Fingerprints, first: Fingerprints) -> Differences:
    return Differences(
        [key for key, value in ours.outlines.items() if first.outlines.get(key) != value],
        [name for name, value in ours.tensors.items() if first.tensors.get(name) != value],
    )
