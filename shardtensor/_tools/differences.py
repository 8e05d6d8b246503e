"""How far a sharded run's tensor is from the unsharded run's."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from shardtensor._tools.tables import outline


def magnitude(tensor: Tensor) -> float:
    """The largest finite absolute value."""
    return float(_widened(tensor).abs().nan_to_num(0, 0).max()) if tensor.numel() else 0.0


def relative_error(actual: Tensor | None, expected: Tensor | None, smallest_scale: float = 0.0) -> float:
    """The largest difference over the largest value. A missing tensor counts as zeros, and integers must be equal."""
    if actual is None or expected is None:
        present = actual if expected is None else expected
        return 0.0 if present is None else relative_error(torch.zeros_like(present), present, smallest_scale)
    if outline(actual) != outline(expected):
        return math.inf
    if not (expected.is_floating_point() or expected.is_complex()):
        return 0.0 if torch.equal(actual, expected) else math.inf
    if not (gaps := _gaps(actual, expected)).any():
        return 0.0
    scale = max(magnitude(expected), smallest_scale)
    return float(gaps.max()) / scale if scale else math.inf


def explain(what: str, actual: Tensor | None, expected: Tensor | None) -> str:
    """An indented line that describes the worst element."""
    if actual is None or expected is None or outline(actual) != outline(expected):
        sharded, unsharded = ("missing" if tensor is None else outline(tensor) for tensor in (actual, expected))
        return f"  {what} is {sharded} sharded, and {unsharded} unsharded"
    gaps = _gaps(actual, expected)
    index = tuple(int(i) for i in torch.unravel_index(gaps.argmax(), gaps.shape)) if gaps.ndim else ()
    values = f"{actual[index].item():.6g} sharded and {expected[index].item():.6g} unsharded"
    return f"  {what}, {outline(expected)}, is {values}" + f" at {list(index)}" * bool(index)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _gaps(actual: Tensor, expected: Tensor) -> Tensor:
    actual, expected = _widened(actual), _widened(expected)
    is_same = (actual == expected) | (actual.isnan() & expected.isnan())
    return (actual - expected).abs().nan_to_num(math.inf, math.inf).masked_fill(is_same, 0)
