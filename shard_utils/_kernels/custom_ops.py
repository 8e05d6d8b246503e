"""A backend as one opaque op forward and one backward, for fake tensors and for ``torch.compile``.

A trace then holds neither a Triton launch nor an unrolled loop over blocks. The form travels as text, so that a
compiled graph means the same in any process.
"""

from __future__ import annotations

import functools
import pickle

import torch
from torch import Tensor

from shard_utils._kernels.interface import Backend, Form, Gradients, Tensors
from shard_utils._kernels.selection import BACKENDS
from shardtensor._base.context import local_kernel
from shardtensor._communication.exchange import accumulation_dtype
from shardtensor._torch.tracing import is_tracing


@functools.lru_cache(maxsize=1024)
def _decoded(name: str, text: str) -> tuple[Backend, Form]:
    form = pickle.loads(bytes.fromhex(text))
    return next(backend for backend in BACKENDS[form.kernel] if backend.name == name), form


@torch.library.custom_op("shardtensor::kernel", mutates_args=())
def _forward(name: str, text: str, tensors: list[Tensor]) -> list[Tensor]:
    backend, form = _decoded(name, text)
    with local_kernel():
        return list(backend.forward(form, tensors))


@_forward.register_fake
def _(name: str, text: str, tensors: list[Tensor]) -> list[Tensor]:
    backend, form = _decoded(name, text)
    return form.empty_outputs(tensors, backend.gives_statistics)


@torch.library.custom_op("shardtensor::kernel_backward", mutates_args=())
def _backward(name: str, text: str, tensors: list[Tensor], grad: Tensor, outputs: list[Tensor]) -> list[Tensor]:
    backend, form = _decoded(name, text)
    with local_kernel():
        grads = backend.backward(form, tensors, grad, outputs)
    return [each.to(accumulation_dtype(each.dtype)) for each in grads if each is not None]


@_backward.register_fake
def _(name: str, text: str, tensors: list[Tensor], grad: Tensor, outputs: list[Tensor]) -> list[Tensor]:
    form = _decoded(name, text)[1]
    needed = (tensor for tensor, is_needed in zip(tensors, form.needs_grad, strict=True) if is_needed)
    return [tensor.new_empty(tensor.shape, dtype=accumulation_dtype(form.dtype)) for tensor in needed]


def for_shards(backend: Backend, form: Form, shards: Tensors) -> Backend:
    """The backend as it can run on these shards. Only the PyTorch path takes empty ones."""
    if not all(shard.numel() for shard in shards):
        return BACKENDS[form.kernel][-1]
    if backend.is_traceable or not is_tracing():
        return backend
    call = backend.name, pickle.dumps(form).hex()

    def backward(form: Form, tensors: Tensors, grad: Tensor, outputs: Tensors) -> Gradients:
        grads = iter(_backward(*call, list(tensors), grad, list(outputs)))
        return [next(grads) if is_needed else None for is_needed in form.needs_grad]

    return backend._replace(forward=lambda _, tensors: _forward(*call, list(tensors)), backward=backward)
