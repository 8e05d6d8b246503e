"""Checksums of plain tensors that depend on the order of the elements, and change little with rounding."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

#: Tensors are read in rows of this many elements, each with a weight of its own.
_ROW = 2**14
#: A large tensor is read in about this many parts, so that it needs no second copy.
_PARTS = 16
_PRIME = 65521
#: Added to each norm, since a tensor that is zero on paper holds only rounding errors.
_FLOOR = 1e-2

#: The relative change that counts as rounding. It leaves room for some layers to amplify the last bit.
ROUNDING = 1e-4
_HALF_ROUNDING = 2**-5


@functools.cache
def _weights(dtype: torch.dtype, device: torch.device) -> Tensor:
    generator = np.random.default_rng(0)
    if dtype == torch.int64:
        values = generator.integers(1, _PRIME, _ROW)
    else:
        values = (generator.uniform(0.5, 1.5, _ROW) * generator.choice([-1, 1], _ROW)).astype(np.float32)
    return torch.from_numpy(values).to(device, non_blocking=True)


@functools.lru_cache(maxsize=256)
def _first_weights(dtype: torch.dtype, device: torch.device, length: int) -> Tensor:
    return _weights(dtype, device)[:length]


def _parts(tensor: Tensor, limit: int) -> Iterator[Tensor]:
    if tensor.numel() <= limit:
        yield tensor
    elif len(tensor) == 1:
        yield from _parts(tensor[0], limit)
    else:
        for half in tensor.chunk(2):
            yield from _parts(half, limit)


def _weighted_sum(flat: Tensor) -> Tensor:
    """The sum for a part. Accelerators have no matrix products of integers."""
    length = flat.numel()
    weights = _first_weights(flat.dtype, flat.device, min(length, _ROW))
    if length <= _ROW:
        return flat.dot(weights) if flat.is_floating_point() else (flat * weights).sum()
    rows = flat[: length - length % _ROW].view(-1, _ROW)
    sums = rows.mv(weights) if flat.is_floating_point() else (rows * weights).sum(1)
    return _weighted_sum(torch.cat((sums, _weighted_sum(flat[rows.numel() :])[None])))


def _integer_sum(tensor: Tensor) -> Tensor:
    sums = [_weighted_sum(part.reshape(-1).long()) for part in _parts(tensor, max(_ROW, tensor.numel() // _PARTS))]
    return sums[0] if len(sums) == 1 else _weighted_sum(torch.stack(sums))


def _sum_and_norm(part: Tensor) -> tuple[Tensor, Tensor]:
    # Masks hold infinities and huge numbers, which would overflow or hide every other element.
    flat = part.float().nan_to_num(3.0, 5.0, -7.0).clamp_(-1e12, 1e12).flatten()
    return _weighted_sum(flat), torch.linalg.vector_norm(flat)


def checksum(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """A weighted sum and a norm, on the tensor's device. For integers, a change moves the sum by 1 or more."""
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    if not tensor.is_floating_point():
        total = (_integer_sum(tensor) % _PRIME).float()
        return total, torch.ones_like(total)
    if isinstance(tensor, nn.Parameter) and tensor.dtype == torch.float32:  # Weights are no masks, and need no copy.
        flat = tensor.flatten()
        return _weighted_sum(flat), flat.dot(flat).sqrt()
    if tensor.numel() <= 4 * _ROW:
        return _sum_and_norm(tensor)
    sums, norms = zip(*map(_sum_and_norm, _parts(tensor, max(4 * _ROW, tensor.numel() // _PARTS))), strict=True)
    return _weighted_sum(torch.stack(sums)), torch.linalg.vector_norm(torch.stack(norms))


def exact_checksum(tensor: Tensor) -> Tensor:
    """One integer that changes with any bit of a floating-point tensor."""
    return _integer_sum(tensor.resolve_conj().reshape(-1).contiguous().view(torch.int16))


def rounding_of(dtype: torch.dtype, is_coarse: bool) -> float:
    """``is_coarse`` says that the values may have been computed with fewer bits than the dtype has."""
    return _HALF_ROUNDING if dtype.is_floating_point and (dtype.itemsize < 4 or is_coarse) else ROUNDING


def scale_free(checksums: Tensor) -> Tensor:
    """Rows of a sum and a norm, as two numbers that each move by about the relative change in their tensor.

    Rows get weights of both signs, so that the rounding errors of many add up as independent ones do.
    """
    norms = checksums[:, 1] + _FLOOR
    weights = _weights(torch.float32, checksums.device)[: len(norms), None]
    return torch.stack((checksums[:, 0] / norms, norms.log()), 1).nan_to_num(3.0, 50.0, -50.0) * weights
