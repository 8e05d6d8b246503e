"""The taps of an interpolation, measured on torch's own kernel, whose rounding differs by mode, device and version."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shard_utils._windows.taps import Taps
from shardtensor._communication.exchange import accumulation_dtype
from shardtensor._torch.tracing import outside_tracing

_SMOOTH = {"linear1d": 1, "bilinear2d": 2, "bicubic2d": 2, "trilinear3d": 3}
_CANDIDATES = {
    **{f"upsample_{name}": ndim for name, ndim in _SMOOTH.items()},
    **{f"{name}{ndim}d": ndim for name in ("upsample_nearest", "_upsample_nearest_exact") for ndim in (1, 2, 3)},
    **{f"_upsample_{name}2d_aa": 2 for name in ("bilinear", "bicubic", "lanczos")},
}
#: The ops that this version of torch has, and how many dims each resizes.
INTERPOLATIONS = {name: ndim for name, ndim in _CANDIDATES.items() if hasattr(torch.ops.aten, name)}

#: No filter reaches further than this many of its steps from its centre.
_WIDEST_FILTER = 3
#: On the CPU, a nearest-neighbour kernel that rounds differently takes images whose sides add up to this or less.
_SMALL_IMAGE = 128
_PROBED_AT_ONCE = 2**22


def _respond(op: Any, dim: int, size: tuple[int, ...], rest: tuple[Any, ...], lines: Tensor) -> Tensor:
    """The op along ``dim`` alone, of each line."""
    is_nearest = "nearest" in op.name()
    flags, scales = (rest[:0], rest) if is_nearest else (rest[:1], rest[1:])
    # The other dims grow too, as a kernel that sees equal sizes just copies.
    across = max(2, min(sum(size), _SMALL_IMAGE + 1) - size[dim]) if is_nearest and len(size) == 2 else 2
    shape = [lines.shape[1] if d == dim else 1 for d in range(len(size))]
    result = op(
        lines.view(-1, 1, *shape),
        [n if d == dim else across for d, n in enumerate(size)],
        *flags,
        *(scale if d == dim else None for d, scale in enumerate(scales)),
    )
    return result[(slice(None), 0, *(slice(None) if d == dim else 0 for d in range(len(size))))]


def _combs(period: int, places: Tensor, outputs: int) -> Iterator[tuple[Tensor, Tensor]]:
    for teeth in torch.arange(period, device=places.device).split(max(1, _PROBED_AT_ONCE // max(len(places), outputs))):
        yield teeth[:, None], places % period == teeth[:, None]


@functools.lru_cache(maxsize=64)
def interpolation_taps(
    op: Any,
    dim: int,
    length: int,
    size: tuple[int, ...],
    rest: tuple[Any, ...],
    dtype: torch.dtype,
    device: torch.device,
) -> Taps:
    """A comb whose period exceeds the filter's width meets each output in one tap, and so shows that tap's weight.

    A comb of NaN shows which inputs are read at all, as torch's zero weights spread NaN too.
    """
    dtype = accumulation_dtype(dtype) if dtype.is_floating_point else torch.float32
    device = device if torch.get_device_module(device).is_available() else torch.device("cpu")
    respond, outputs = functools.partial(_respond, op, dim, size, rest), size[dim]
    scale = rest[dim + 1] if len(rest) > dim + 1 else None
    step = max(1, length / max(outputs - 1, 1), 1 / (scale or 1)) if op.name().endswith("_aa") else 1
    radius = math.ceil(_WIDEST_FILTER * step + length * torch.finfo(dtype).eps * 8) + 1
    period, entries = min(length, 2 * radius + 1), []
    with outside_tracing():
        places = torch.arange(length, device=device)
        centres = respond(places.to(dtype)[None])[0].round().long()
        starts = (centres - radius).clamp(0, length - period)
        for teeth, comb in _combs(period, places, outputs):
            is_read = respond(torch.zeros_like(comb, dtype=dtype).masked_fill_(comb, math.nan)).isnan()
            columns = starts + (teeth - starts) % period
            entries.append((is_read.nonzero()[:, 1], columns[is_read], respond(comb.to(dtype))[is_read]))
        rows, read, weights = (torch.cat(each).cpu().numpy() for each in zip(*entries, strict=True))
    order = np.lexsort((read, rows))
    if "nearest" in op.name():
        return Taps.picking(read[order], length)
    return Taps(rows[order], read[order], weights[order], length, outputs)
