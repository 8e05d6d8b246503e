"""Which backend runs a call. The choice depends on nothing that differs between the ranks of a mesh."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shard_utils._kernels import attention, attention_libraries, draws, flash, outer, triton_backends
from shard_utils._kernels.interface import Backend, Form, Tensors
from shard_utils._kernels.self_check import KernelCheck, check, in_isolation
from shardtensor._base.errors import warn_user
from shardtensor._rules import random
from shardtensor._torch import allows_tf32
from shardtensor._torch.tracing import is_tracing

#: For each kernel, the best first. The last is the PyTorch path, against which the others are checked.
BACKENDS = {
    "attention": [
        attention_libraries.SDPA,
        flash.FLASH,
        attention_libraries.CUEQUIVARIANCE,
        triton_backends.ATTENTION,
        attention.TORCH,
    ],
    "outer_projection": [triton_backends.OUTER_PROJECTION, outer.TORCH],
    "draw": [triton_backends.DRAW, draws.TORCH],
}
#: A draw's kernel counts its elements in 32 bits.
_LARGEST_DRAW = 2**30


class _Scope(NamedTuple):
    forced: str | None
    calls: Counter[tuple[str, str]]


#: Not thread-local: on an accelerator, checkpoints recompute on autograd's own threads.
_scopes: list[_Scope] = []


@contextmanager
def kernel_backend(name: str | None = None) -> Iterator[Counter[tuple[str, str]]]:
    """Count the calls in a block by ``(kernel, backend)``, and force a backend if one is named.

    Args:
        name: ``"torch"``, ``"sdpa"``, ``"flash"``, ``"triton"`` or ``"cuequivariance"``; the same on every rank.
            Calls that it cannot run take the PyTorch path. A backward pass uses the backend of its forward pass.
    """
    names = sorted({backend.name for backends in BACKENDS.values() for backend in backends})
    if name is not None and name not in names:
        raise ValueError(f"The kernel backend must be one of {names}, not {name!r}.")
    _scopes.append(_Scope(name or _forced(), Counter()))
    try:
        yield _scopes[-1].calls
    finally:
        _scopes.pop()


def _forced() -> str | None:
    return _scopes[-1].forced if _scopes else None


def choose(form: Form, device: torch.device, grid: Any = None) -> Backend:
    """The best backend that has passed its check. With a grid, all of its ranks must call this, empty shards or not."""
    chosen = _best(form, device, grid)
    for scope in _scopes:
        scope.calls[form.kernel, chosen.name] += 1
    return chosen


def _best(form: Form, device: torch.device, grid: Any) -> Backend:
    *candidates, reference = BACKENDS[form.kernel]
    forced = _forced()
    for backend in candidates:
        is_wanted = backend.name == forced if forced else device.type in backend.devices
        if not (is_wanted and backend.accepts(form)):
            continue
        if _is_trusted(backend, form.unscaled(), device, grid, bool(forced), allows_tf32()):
            return backend
    return reference


def _fused_draw(values: random.Values, dtype: torch.dtype, key: Tensor, offsets: Tensors) -> Tensor | None:
    count = math.prod(offset.numel() for offset in offsets)
    if not (isinstance(values, random.Below | random.Unit) and offsets and 0 < count <= _LARGEST_DRAW) or is_tracing():
        return None
    form = draws.Draw(dtype, len(offsets), values)
    backend = _best(form, key.device, None)
    return None if backend is draws.TORCH else backend.forward(form, [key, *offsets])[0]


random.fused_draws.append(_fused_draw)


@functools.cache
def _is_trusted(backend: Backend, form: Form, device: torch.device, grid: Any, is_forced: bool, is_tf32: bool) -> bool:
    if device.type == "cuda" and not torch.cuda.is_available():
        return backend.package in (None, "triton")  # Fake tensors, for a machine with a CUDA build of torch.

    def verdicts() -> list[KernelCheck]:
        ours = check(backend, BACKENDS[form.kernel][-1], form, device, is_tf32)
        return [ours] if grid is None else grid.all_objects(ours)

    found = in_isolation(verdicts)
    rank, bad = next(((rank, each) for rank, each in enumerate(found) if each.status != "passed"), (0, None))
    if bad and (is_forced or any(each.status != "not installed" for each in found)):
        where = f"rank {grid.global_ranks[rank]}" if len(found) > 1 else str(device)
        warn_user(
            f"The {backend.name} backend of the {form.kernel} kernel failed its check in {form.dtype} on {where}: "
            f"{bad.detail}. No rank of the mesh will use it, so results are right but may be slower. "
            "Run `shardtensor doctor` on that machine.",
            RuntimeWarning,
        )
    return bad is None


def check_kernels(device: torch.device | str) -> list[KernelCheck]:
    """Check each backend that this device would use against PyTorch, forward and backward. No other rank takes part.

    Returns:
        Named tuples of ``kernel``, ``backend``, ``dtype``, ``status`` and ``detail``. The status is ``"passed"``,
        ``"failed"`` or ``"not installed"``.
    """
    device, found = torch.device(device), []
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        for kernel, (*backends, reference) in BACKENDS.items():
            for backend in (backend for backend in backends if device.type in backend.devices):
                form = next((f for f in _usual_forms(dtype) if f.kernel == kernel and backend.accepts(f)), None)
                if form:
                    found.append(
                        in_isolation(functools.partial(check, backend, reference, form, device, allows_tf32()))
                    )
    return found


def _usual_forms(dtype: torch.dtype) -> list[Form]:
    plain = attention.Attention(dtype, 2, (32, 32), 0.2, torch.float32, (), None, (True,) * 3)
    triangle = plain._replace(
        biases=(attention.Bias(dtype, (False, True, True, True)),),
        mask=attention.Mask((True, False, False, True), -1e9, True),
        needs_grad=(*plain.needs_grad, True, False),
    )
    return [
        triangle,
        plain,
        outer.OuterProjection(dtype, (32, 32, 128), (True, True, True, False)),
        draws.Draw(dtype, 4, random.Below(2**52)),
    ]
