"""What a kernel is: a *form* that describes a call, and backends that can run it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from shardtensor._torch.tracing import is_tracing

Tensors = Sequence[Tensor]
Gradients = list[Tensor | None]
Block = tuple[slice, ...]

#: Smaller blocks cost more in overhead than they save in memory, and larger ones leave a CPU's cache.
_CPU_BLOCKS = (2**15, 2**18)
_SMALLEST_ACCELERATOR_BLOCK = 2**22


class Form(Hashable, Protocol):
    """All about a call except the lengths of its shards, so it is equal on every rank."""

    @property
    def kernel(self) -> str: ...

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def needs_grad(self) -> tuple[bool, ...]:
        """For each tensor of the call."""

    def examples(self, device: torch.device) -> list[list[Tensor]]:
        """The operands of calls that a backend must get right: small tensors of awkward shapes and strides."""

    def empty_outputs(self, tensors: Tensors, with_statistics: bool = False) -> list[Tensor]: ...

    def unscaled(self) -> Form:
        """The form that stands for this one in checks, whatever its scale."""


class Backend(NamedTuple):
    name: str
    #: ``(form, tensors)`` -> the result, and then any statistics.
    forward: Callable[[Any, Tensors], Tensors]
    #: ``(form, tensors, grad, outputs)`` -> gradients. ``outputs`` is empty unless forward gave statistics.
    backward: Callable[[Any, Tensors, Tensor, Tensors], Gradients]
    accepts: Callable[[Any], bool] = lambda form: True
    #: The device types on which it is chosen unasked.
    devices: tuple[str, ...] = ()
    #: The optional package that it needs.
    package: str | None = None
    #: Whether forward gives statistics even where the form does not ask for them.
    gives_statistics: bool = False
    #: Whether it is a few of torch's ops. Others must give new contiguous tensors, and are traced as one op.
    is_traceable: bool = False


def block_limit(largest: int, device: torch.device) -> int:
    """How many elements a temporary may have, beside a largest operand of this many."""
    if device.type != "cpu" or is_tracing():
        return max(_SMALLEST_ACCELERATOR_BLOCK, largest // 2)
    return min(max(_CPU_BLOCKS[0], largest // 2), _CPU_BLOCKS[1])


def blocks(shape: Sequence[int], each: int, limit: int) -> Iterator[Block]:
    """Cover a shape whose positions cost ``each`` with blocks that cost up to ``limit``, outer dims cut first."""
    if each and all(shape):
        steps = [max(1, limit // (each * math.prod(shape[dim + 1 :]))) for dim in range(len(shape))]
        parts = [math.ceil(length / step) for length, step in zip(shape, steps, strict=True)]
        yield from itertools.product(
            *(
                [slice(length * part // count, length * (part + 1) // count) for part in range(count)]
                for length, count in zip(shape, parts, strict=True)
            )
        )


def pick(tensor: Tensor, block: Block) -> Tensor:
    """A block of the leading dims. Those of length one broadcast."""
    return tensor[tuple(part if length > 1 else slice(None) for part, length in zip(block, tensor.shape, strict=False))]


def by_autograd(function: Callable[[Any, Tensors], Tensors]) -> Callable[[Any, Tensors, Tensor, Tensors], Gradients]:
    """The backward of a differentiable forward, which runs it again."""

    def backward(form: Form, tensors: Tensors, grad: Tensor, _: Tensors) -> Gradients:
        leaves = [t.detach().requires_grad_(needed) for t, needed in zip(tensors, form.needs_grad, strict=True)]
        with torch.enable_grad():
            result = function(form, leaves)[0]
        grads = iter(torch.autograd.grad(result, [leaf for leaf in leaves if leaf.requires_grad], grad))
        return [next(grads) if needed else None for needed in form.needs_grad]

    return backward


def sampler(device: torch.device) -> Callable[[Sequence[int], torch.dtype], Tensor]:
    """Draws the same normal numbers on every rank, and leaves torch's own generator alone."""
    generator = torch.Generator().manual_seed(0)
    return lambda shape, dtype: torch.randn(tuple(shape), generator=generator, device="cpu").to(device, dtype)
