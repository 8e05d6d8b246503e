"""Comparing a backend with the PyTorch path, forward and backward, before it sees any real data."""

from __future__ import annotations

import functools
import importlib.util
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from shard_utils._kernels.interface import Backend, Form, Tensors, sampler

T = TypeVar("T")

#: The largest error allowed, relative to the largest expected value.
_TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}


class KernelCheck(NamedTuple):
    kernel: str
    backend: str
    dtype: torch.dtype
    status: Literal["passed", "failed", "not installed"]
    #: For a failure, what went wrong.
    detail: str = ""


def in_isolation(work: Callable[[], T]) -> T:
    """Run on a new thread, which has none of the caller's modes, autocast, checkpoint hooks or tracing."""

    def run() -> T:
        # The caller may be autograd's own thread for this device, which cannot serve a backward pass while it waits.
        with torch.autograd.set_multithreading_enabled(False), torch.cuda.device(index):
            return work()

    index = torch.cuda.current_device() if torch.cuda.is_initialized() else -1
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


@functools.cache
def check(backend: Backend, reference: Backend, form: Form, device: torch.device, allows_tf32: bool) -> KernelCheck:
    """``allows_tf32`` is torch's present setting, which picks other binaries."""
    verdict = functools.partial(KernelCheck, form.kernel, backend.name, form.dtype)
    try:
        if backend.package and importlib.util.find_spec(backend.package) is None:
            return verdict("not installed", f"{backend.package} is not installed")
        errors: list[tuple[str, float]] = []
        for tensors in form.examples(device):
            expected, actual = (_results(each, form, tensors) for each in (reference, backend))
            errors += [(name, _error(actual[name], wanted)) for name, wanted in expected.items()]
    except Exception as error:
        return verdict("failed", f"{type(error).__name__}: {str(error).strip()[-300:]}")
    is_tf32 = device.type == "cuda" and allows_tf32
    tolerance = _TOLERANCES.get(torch.float16 if is_tf32 and form.dtype == torch.float32 else form.dtype, 0)
    wrong = {name: f"{name} is off by {error:.1e}" for name, error in errors if not error <= tolerance}
    return verdict("failed", ", ".join(wrong.values())) if wrong else verdict("passed")


def _results(backend: Backend, form: Form, tensors: Tensors) -> dict[str, Tensor]:
    outputs = list(backend.forward(form, tensors))
    results = {}
    if getattr(form, "is_partial", False):
        outputs[0] = outputs[0] / outputs[2].clamp(min=1)[..., None]
        # Fully masked rows would dwarf the others.
        results["the log-sum-exp"] = (outputs[1] + outputs[2].log()).clamp(min=-10)
    results["the result"] = outputs[0]
    if any(form.needs_grad):
        grad = sampler(outputs[0].device)(outputs[0].shape, form.dtype)
        grads = backend.backward(form, tensors, grad, outputs if outputs[1:] else ())
        results |= {f"the gradient of operand {place}": g for place, g in enumerate(grads) if g is not None}
    return results


def _error(actual: Tensor, expected: Tensor) -> float:
    """A row that is masked fully may rightly give NaN."""
    if actual.shape != expected.shape or not torch.equal(actual.isnan(), expected.isnan()):
        return math.inf
    actual, expected = actual.float().nan_to_num(), expected.float().nan_to_num()
    return float((actual - expected).abs().max() / expected.abs().max().clamp(min=0.1))
