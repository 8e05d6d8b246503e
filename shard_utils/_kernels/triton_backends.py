"""The Triton backends. They import Triton only to launch."""

from __future__ import annotations

import importlib
import os
from typing import Any

import torch

from shard_utils._kernels import draws, outer
from shard_utils._kernels.attention import Attention
from shard_utils._kernels.interface import Backend, Form

_WIDEST_HEAD = 128


def _launcher(name: str) -> Any:
    return lambda *arguments: getattr(importlib.import_module("shard_utils._kernels.triton_launch"), name)(*arguments)


def _accepts_dtype(form: Form) -> bool:
    """Triton's interpreter has no bfloat16 arithmetic."""
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    return form.dtype in (torch.float16, torch.float32) or (form.dtype == torch.bfloat16 and not is_interpreted)


def _accepts_attention(form: Attention) -> bool:
    """The gradient of a bias is summed over batch dims only."""
    learned = (bias for bias, is_needed in zip(form.biases, form.needs_grad[3:], strict=False) if is_needed)
    return _accepts_dtype(form) and max(form.widths) <= _WIDEST_HEAD and all(all(bias.spans[-2:]) for bias in learned)


ATTENTION = Backend(
    "triton",
    _launcher("attention"),
    _launcher("attention_backward"),
    _accepts_attention,
    ("cuda",),
    "triton",
    gives_statistics=True,
)
OUTER_PROJECTION = Backend("triton", _launcher("outer_projection"), outer.backward, _accepts_dtype, ("cuda",), "triton")
DRAW = Backend(
    "triton",
    _launcher("draw"),
    draws.TORCH.backward,
    lambda form: form.dtype == torch.bool or _accepts_dtype(form),
    ("cuda",),
    "triton",
)
