"""From tensors to launches of the Triton kernels. Importing this module imports Triton."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from shard_utils._kernels import triton_source
from shard_utils._kernels.attention import Attention
from shard_utils._kernels.draws import Draw
from shard_utils._kernels.interface import Gradients, Tensors
from shard_utils._kernels.outer import OuterProjection
from shard_utils._kernels.triton_source import disguised
from shardtensor._rules.random import Below
from shardtensor._torch import allows_tf32

_DTYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}
#: Bytes in a block of queries, keys or values, beyond which a kernel's shared memory would not fit an A100.
_LARGEST_BLOCK = 2**13
#: With 4, the compiler spills hundreds of bytes of registers per thread.
_WARPS = 8
#: ``tl.dot`` takes no shorter dims.
_SHORTEST = 16
#: Rows start at multiples of this many elements, and tensors at multiples of this many bytes, so that loads are wide.
_STEP, _ALIGNMENT = 8, 16


def launch(kernel: Any, programs: tuple[int, ...], device: torch.device, *arguments: Any, **constants: Any) -> None:
    with torch.cuda.device(device if device.type == "cuda" else -1):
        kernel[programs](*arguments, **constants, num_warps=_WARPS, num_stages=2, enable_fp_fusion=True)


def _precision() -> str:
    """Three TF32 products come close to float32's accuracy, and still use the tensor cores."""
    return "tf32" if allows_tf32() else "tf32x3"


def _padded(width: int) -> int:
    return max(_SHORTEST, triton.next_power_of_2(width))


def _strides(tensor: Tensor) -> list[int]:
    return [stride if length > 1 else 0 for length, stride in zip(tensor.shape, tensor.stride(), strict=True)]


def _aligned(tensor: Tensor, step: int) -> Tensor:
    """The tensor, or a copy of it, with adjacent columns and with rows that start and end on whole steps."""
    *strides, column = _strides(tensor)
    width = tensor.shape[-1]
    if (column == 1 or width == 1) and not (tensor.data_ptr() % _ALIGNMENT or any(n % step for n in (*strides, width))):
        return tensor
    compact = tensor[tuple(slice(None if stride else 1) for stride in strides)]
    padded = tensor.new_empty((*compact.shape[:-1], width + -width % step))
    return padded[..., :width].copy_(compact).expand(tensor.shape)


class _Matrix(NamedTuple):
    tensor: Tensor
    step: int

    @staticmethod
    def of(tensor: Tensor, step: int | None = None) -> _Matrix:
        """A new contiguous tensor is never copied if the step is left to follow from its width."""
        step = step or math.gcd(tensor.shape[-1], _STEP)
        return _Matrix(_aligned(tensor, step), step)

    def argument(self, order: Iterable[int]) -> tuple[Any, ...]:
        strides = disguised(*(stride // self.step for stride in _strides(self.tensor)[:-1]))
        return self.tensor, tuple(strides[dim] for dim in order), strides[-1], tl.constexpr(self.step)


def _vectors(tensors: Tensors) -> tuple[_Matrix, ...]:
    return tuple(_Matrix.of(tensor[..., None]) for tensor in tensors)


def _arguments(tree: Any, order: Sequence[int]) -> Any:
    if isinstance(tree, _Matrix):
        return tree.argument(order)
    return tuple(_arguments(each, order) for each in tree) if isinstance(tree, tuple) else tree


def _term(tensor: Tensor, spans: Sequence[bool]) -> tuple[Any, ...]:
    return _Matrix.of(tensor, _STEP if spans[-1] else 1), tl.constexpr(spans[-2]), tl.constexpr(spans[-1])


class _Call:
    """The arguments that the attention kernels share."""

    def __init__(self, form: Attention, tensors: Tensors) -> None:
        q, k, v, *terms = tensors
        fill, hides = (float(form.mask.fill), form.mask.hides) if form.mask else (0.0, False)
        biases = tuple(_term(term, bias.spans) for term, bias in zip(terms, form.biases, strict=False))
        masks = (_term(terms[-1].view(torch.uint8), form.mask.spans),) if form.mask else ()
        self.inputs = (*map(_Matrix.of, (q, k, v)), (float(form.scale), biases, masks, fill))
        self.sizes, self.lengths = q.shape[:-2], (q.shape[-2], k.shape[-2])
        width = _padded(max(form.widths))
        block = max(_SHORTEST, min(64, _LARGEST_BLOCK // (width * q.itemsize)))
        self.blocks = [triton.cdiv(length, block) for length in self.lengths]
        self.constants = {
            "HIDES": int(hides),
            "LOGITS": _DTYPES[form.logit_dtype],
            "PRECISION": _precision(),
            "BLOCK": block,
            "KEY_WIDTH": form.widths[0],
            "VALUE_WIDTH": form.widths[1],
            "WIDTH": width,
        }
        self.device = q.device

    def run(
        self, kernel: Any, programs: int, matrices: tuple[Any, ...], order: Sequence[int] = (), **others: Any
    ) -> None:
        """``order`` is that of the batch dims, if it is not the usual one."""
        order = order or range(len(self.sizes))
        numbers = disguised(*(self.sizes[dim] for dim in order)), disguised(*self.lengths)
        arguments = _arguments((*self.inputs, *matrices), order)
        launch(kernel, (programs,), self.device, *arguments, *numbers, **self.constants, **others)


def attention(form: Attention, tensors: Tensors) -> Tensors:
    call, outputs = _Call(form, tensors), form.empty_outputs(tensors, with_statistics=True)
    programs, given = math.prod(call.sizes) * call.blocks[0], (_Matrix.of(outputs[0]), _vectors(outputs[1:]))
    call.run(triton_source.attention_forward, programs, given, IS_SAFE=form.is_safe, IS_PARTIAL=form.is_partial)
    return outputs


def attention_backward(form: Attention, tensors: Tensors, seed: Tensor, outputs: Tensors) -> Gradients:
    call, rows = _Call(form, tensors), (_Matrix.of(seed.to(form.dtype)), _vectors(form.row_terms(seed, outputs)))
    grads = {place: tensors[place].new_empty(tensors[place].shape) for place in range(3)}
    given = (*rows, tuple(map(_Matrix.of, grads.values())))
    for side, blocks in enumerate(call.blocks):
        call.run(triton_source.attention_backward, math.prod(call.sizes) * blocks, given, OF_KEYS=side)
    for place in (place for place in range(3, len(tensors)) if form.needs_grad[place]):
        grad = grads[place] = seed.new_empty(tensors[place].shape, dtype=torch.float32)
        order = sorted(range(len(call.sizes)), key=lambda dim: grad.shape[dim] == 1)
        own, matrices = math.prod(grad.shape[:-2]), (*rows, _Matrix.of(grad, 1))
        (sharers,) = disguised(math.prod(call.sizes) // own)
        call.run(triton_source.attention_bias_backward, own * math.prod(call.blocks), matrices, order, sharers=sharers)
    return [grads[place] if is_needed else None for place, is_needed in enumerate(form.needs_grad)]


def outer_projection(form: OuterProjection, tensors: Tensors) -> Tensors:
    (a, b, weight, divisor), (result,) = tensors, form.empty_outputs(tensors)
    (batch, depth, height), breadth, (left, right, out) = a.shape[:3], b.shape[2], form.widths
    side, outputs = 8, 128
    launch(
        triton_source.outer_projection,
        (batch * triton.cdiv(height, side) * triton.cdiv(breadth, side), triton.cdiv(out, outputs)),
        a.device,
        _Matrix.of(a.flatten(2), math.gcd(left, _STEP)).argument([0]),
        _Matrix.of(b.flatten(2), math.gcd(right, _STEP)).argument([0]),
        _Matrix.of(weight.flatten(1)).argument([]),
        _Matrix.of(divisor.flatten(1)[..., None]).argument([0]),
        _Matrix.of(result.flatten(1, 2)).argument([0]),
        disguised(depth, height, breadth),
        PRECISION=_precision(),
        LEFT=left,
        RIGHT=right,
        OUT=out,
        SIDE=side,
        DEPTH=32,
        WIDTH=outputs,
    )
    return [result]


def _table(tensor: Tensor) -> tuple[Any, ...]:
    """A slice may start anywhere, and Triton builds a kernel anew for a pointer that is not aligned."""
    tensor = tensor.contiguous()
    return tensor.as_strided((1,), (1,), 0), *disguised(int(tensor.storage_offset()))


def draw(form: Draw, tensors: Tensors) -> Tensors:
    (key, *offsets), (result,), block = map(_table, tensors), form.empty_outputs(tensors), 2048
    threshold = form.values.threshold if isinstance(form.values, Below) else None
    launch(
        triton_source.draw,
        (triton.cdiv(result.numel(), block),),
        result.device,
        result.view(torch.uint8) if form.dtype == torch.bool else result,
        key,
        tuple(offsets),
        disguised(*result.shape),
        *disguised(result.numel(), threshold or 0),
        BITS=form.values.bits,
        IS_UNIT=threshold is None,
        BLOCK=block,
    )
    return [result]
