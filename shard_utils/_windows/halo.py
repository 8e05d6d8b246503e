"""Halos for stencils that users write themselves."""

from __future__ import annotations

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from shard_utils._windows.filters import pad_along
from shard_utils._windows.rims import as_rim
from shard_utils._windows.sliding import clamped
from shardtensor._base.context import local_kernel
from shardtensor._layout.cuts import Cut
from shardtensor._tensor.conversion import fetch_regions
from shardtensor._tensor.tensor import ShardTensor
from shardtensor._torch import wrappers

_MODES = {"constant": None, "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


@wrappers.not_compiled
def halo_exchange(
    tensor: ShardTensor, widths: Mapping[int, int | tuple[int, int]], mode: str = "constant", value: float = 0.0
) -> Tensor:
    """This rank's piece with a rim of its neighbours' values, corners included, as a plain tensor. Differentiable.

    A halo may be wider than the neighbours' pieces. An empty piece gets its rim too.
    Backward raises if it needs the gradient of a plain weight that was used on the result.

    Args:
        widths: For each dim to extend, the width of the halo, or its widths before and after.
        mode: What lies beyond the edges of the whole tensor, as for ``torch.nn.functional.pad``:
            ``"constant"``, ``"reflect"``, ``"replicate"`` or ``"circular"``.
        value: The constant.
    """
    sides = _checked(tensor, widths, mode)
    spec = tensor.spec.summed
    if any((cut := spec.cuts[dim]) and not cut.is_ordered for dim in sides):
        raise ValueError(f"The pieces of {tensor} are no intervals. Call .redistribute() with Shard first.")
    padding = _MODES[mode]
    source = pad_along(tensor, sides, padding) if padding else tensor
    parts, margins = {}, dict.fromkeys(range(tensor.ndim), (0, 0)) | ({} if padding else sides)
    for dim, (before, after) in sides.items():
        if cut := spec.cuts[dim]:
            starts = [sum(cut.lengths[:slot]) + (before if padding else 0) for slot in range(len(cut.parts))]
            reach = [(start - before, start + n + after) for start, n in zip(starts, cut.lengths, strict=True)]
            parts[dim] = Cut(cut.axes, cut.sides, tuple(clamped(*each, source.shape[dim]) for each in reach))
            start, stop = reach[cut.slot(spec.grid.coordinate)]
            margins[dim] = max(-start, 0), max(stop - source.shape[dim], 0)
    local = fetch_regions(source, source.spec.summed.with_parts(parts))  # type: ignore[attr-defined]
    with local_kernel():
        rim = F.pad(local, [n for dim in reversed(range(tensor.ndim)) for n in margins[dim]], value=value)
    is_part = any(spec.grid.shape[axis] > 1 for axis in spec.cut_axes)
    return as_rim(rim) if is_part and torch.is_grad_enabled() else rim


def _checked(tensor: ShardTensor, widths: Mapping[int, int | tuple[int, int]], mode: str) -> dict[int, tuple[int, int]]:
    if not isinstance(tensor, ShardTensor):
        raise TypeError(f"halo_exchange needs a ShardTensor, not {type(tensor).__name__}. Pad a plain one with F.pad.")
    if mode not in _MODES:
        raise ValueError(f"mode must be one of {', '.join(map(repr, _MODES))}, not {mode!r}.")
    sides = {}
    for dim, width in widths.items():
        length, pair = tensor.size(dim), (width, width) if isinstance(width, int) else tuple(width)
        if len(pair) != 2 or min(pair) < 0:
            raise ValueError(f"The halo of dim {dim} must be a width, or two, of at least 0, not {width!r}.")
        most = {"reflect": length - 1, "circular": length}.get(mode, max(pair))
        if max(pair) > most or (mode == "replicate" and not length):
            raise ValueError(f"A {mode} halo of {width} does not fit dim {dim}, of length {length}. Make it narrower.")
        sides[dim % tensor.ndim] = pair[0], pair[1]
    return sides
