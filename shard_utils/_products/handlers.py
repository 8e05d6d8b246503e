"""Routing torch's products to ``contract``, before they decompose into views that merge sharded dims.

A handler that meets arguments which torch would refuse returns NotImplemented, and torch raises its own error.
"""

from __future__ import annotations

import functools
import itertools
import math
import string
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shard_utils._products.autocast import to_autocast_dtype
from shard_utils._products.contraction import contract, linear
from shard_utils._products.schedules import Product
from shardtensor._base.context import local_kernel
from shardtensor._communication.exchange import accumulation_dtype
from shardtensor._dispatch.registry import has_own_backward
from shardtensor._tensor.local import grid_of
from shardtensor._tensor.tensor import ShardTensor

aten = torch.ops.aten
Term = tuple[str, Tensor]


def _parse(equation: str, operands: Sequence[Tensor]) -> tuple[list[str], str] | None:
    """The terms and the output, with ellipses spelled out."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if len(terms) != len(operands) or not set((inputs + output).replace("...", "")) <= set(string.ascii_letters + ","):
        return None
    spare = [operand.ndim - len(term.replace("...", "")) for term, operand in zip(terms, operands, strict=True)]
    if any(n < 0 or (n and "..." not in term) or term.count("...") > 1 for n, term in zip(spare, terms, strict=True)):
        return None
    dots = "".join(letter for letter in string.ascii_letters if letter not in equation)[: max(spare)]
    if not arrow:
        output = "..." + "".join(sorted(letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1))
    terms = [term.replace("...", dots[len(dots) - n :]) for term, n in zip(terms, spare, strict=True)]
    output = output.replace("...", dots, 1)
    is_valid = len(dots) == max(spare) and len(set(output)) == len(output) and set(output) <= set("".join(terms))
    return (terms, output) if is_valid else None


def _lengths(terms: Sequence[Term]) -> dict[str, int] | None:
    lengths: dict[str, int] = {}
    for labels, tensor in terms:
        for label, length in zip(labels, tensor.shape, strict=True):
            known = lengths.setdefault(label, length)
            if length != known and 1 not in (length, known):
                return None
            lengths[label] = length if known == 1 else known
    return lengths


def _simplified(term: Term, lengths: dict[str, int]) -> Term:
    """Without repeated labels, and without dims that only broadcast."""
    labels, tensor = term
    while repeated := next((label for label in labels if labels.count(label) > 1), None):
        first = labels.index(repeated)
        second = labels.index(repeated, first + 1)
        labels = labels.replace(repeated, "", 2) + repeated
        tensor = tensor.diagonal(0, first, second)
    broadcast = [dim for dim, label in enumerate(labels) if tensor.shape[dim] != lengths[label]]
    return "".join(label for dim, label in enumerate(labels) if dim not in broadcast), tensor.squeeze(
        broadcast
    ) if broadcast else tensor


def _summed(term: Term, needed: str) -> Term:
    labels, tensor = term
    dims = [dim for dim, label in enumerate(labels) if label not in needed]
    return "".join(label for label in labels if label in needed), tensor.sum(
        dims, dtype=tensor.dtype
    ) if dims else tensor


def _pair(first: Term, second: Term, output: str) -> Tensor:
    (left_labels, left), (right_labels, right) = _summed(first, second[0] + output), _summed(second, first[0] + output)
    if not (isinstance(left, ShardTensor) or isinstance(right, ShardTensor)):
        return torch.einsum(f"{left_labels},{right_labels}->{output}", left, right)
    return contract(Product(left_labels, right_labels, output), left, right)


def einsum(equation: str, operands: Sequence[Tensor]) -> Tensor:
    parsed = _parse(equation, operands)
    if parsed is None or len(operands) < 2 or len({operand.dtype for operand in operands}) > 1:
        return NotImplemented
    terms, output = list(zip(parsed[0], operands, strict=True)), parsed[1]
    lengths = _lengths(terms)
    if lengths is None or 0 in lengths.values() or operands[0].dtype == torch.bool:
        return NotImplemented
    grid_of("einsum", operands)
    terms = [_simplified(term, lengths) for term in terms]
    while len(terms) > 2:

        def kept(pair: tuple[int, ...]) -> str:
            needed = output + "".join(labels for i, (labels, _) in enumerate(terms) if i not in pair)
            return "".join(dict.fromkeys(label for i in pair for label in terms[i][0] if label in needed))

        i, j = min(
            itertools.combinations(range(len(terms)), 2), key=lambda pair: math.prod(lengths[k] for k in kept(pair))
        )
        terms[i] = (kept((i, j)), _pair(terms[i], terms[j], kept((i, j))))
        del terms[j]
    return _pair(terms[0], terms[1], output)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    if not (left.ndim and right.ndim) or left.shape[-1] != right.shape[-2 if right.ndim > 1 else 0]:
        return NotImplemented
    if (
        left.ndim > 2 == right.ndim
        and not isinstance(right, ShardTensor)
        and left.dtype == right.dtype
        and left.numel()
    ):
        return linear(left, right.t(), None)
    rows, columns = "i" * (left.ndim > 1), "j" * (right.ndim > 1)
    result = einsum(f"...{rows}k,...k{columns}->...{rows}{columns}", (left, right))
    return result if result is NotImplemented else result.contiguous()


def _are_tensors(values: Sequence[Any]) -> bool:
    return all(isinstance(value, Tensor) for value in values)


def _einsum_handler(func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    equation, *operands = args
    operands = operands[0] if len(operands) == 1 and isinstance(operands[0], list | tuple) else operands
    if not isinstance(equation, str) or not _are_tensors(operands):
        return NotImplemented
    # Torch's autocast acts on the matrix products inside einsum, and there are none without a summed label.
    parsed = _parse(equation, operands)
    shared = (
        {label for term in parsed[0] for label in term if sum(label in other for other in parsed[0]) > 1}
        if parsed
        else set()
    )
    if not parsed or shared <= set(parsed[1]):
        return NotImplemented
    return einsum(equation, to_autocast_dtype(*operands))


def _matmul_handler(func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    if kwargs or len(args) != 2 or not _are_tensors(args):
        return NotImplemented
    ndim = _REQUIRED_NDIM.get(func)
    if ndim and not (args[0].ndim == args[1].ndim == ndim and args[0].shape[:-2] == args[1].shape[:-2]):
        return NotImplemented
    return matmul(*to_autocast_dtype(*(args[::-1] if func is Tensor.__rmatmul__ else args)))


def _linear_handler(func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
    x, weight, bias = to_autocast_dtype(given["input"], given["weight"], given.get("bias"))
    fits = weight.ndim == 2 and x.shape[-1:] == weight.shape[1:] and x.dtype == weight.dtype
    return linear(x, weight, bias) if fits and (bias is None or bias.dtype == x.dtype) else NotImplemented


_REQUIRED_NDIM: dict[Any, int] = {torch.mm: 2, Tensor.mm: 2, torch.bmm: 3, Tensor.bmm: 3}
for _function in (
    torch.matmul,
    torch.linalg.matmul,
    Tensor.matmul,
    Tensor.__matmul__,
    Tensor.__rmatmul__,
    *_REQUIRED_NDIM,
):
    ShardTensor.register_function_handler(_function, _matmul_handler)
    has_own_backward.add(_function)
has_own_backward.update((torch.einsum, F.linear))
ShardTensor.register_function_handler(torch.einsum, _einsum_handler)
ShardTensor.register_function_handler(F.linear, _linear_handler)


def _register_op(op: Any, added: Any, equation: str) -> None:
    """Products that torch reaches from inside other ops and their gradients."""
    left_labels, right_labels, output = equation.replace("->", ",").split(",")

    def run(left: Tensor, right: Tensor) -> Tensor:
        lengths = dict(zip(left_labels + right_labels, left.shape + right.shape, strict=False))
        shapes = [tuple(lengths.get(label) for label in labels) for labels in (left_labels, right_labels)]
        if shapes != [left.shape, right.shape] or left.dtype != right.dtype or left.dtype == torch.bool:
            return NotImplemented
        with local_kernel():
            return contract(Product(left_labels, right_labels, output), left, right)

    def run_and_add(bias: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
        if bias.dtype != left.dtype or not (bias.is_floating_point() or bias.is_complex()):
            return NotImplemented
        is_sharded = isinstance(left, ShardTensor) or isinstance(right, ShardTensor)
        result = run(left, right) if is_sharded else op(left, right)
        if result is NotImplemented:
            return result
        result, bias = result if alpha == 1 else result * alpha, bias.expand(result.shape)
        return result.add(bias if beta else torch.zeros_like(bias), alpha=beta).contiguous()

    for variant, function in ((op, run), (added, run_and_add)):
        if variant:
            ShardTensor.register_dispatch_handler(variant, function)
        if variant and "dtype" in variant.overloadpacket.overloads():
            ShardTensor.register_dispatch_handler(variant.overloadpacket.dtype, functools.partial(_widened, function))


def _widened(product: Callable[..., Tensor], *args: Any, **factors: float) -> Tensor:
    """A product with ``out_dtype``. Half types multiply exactly in float32, so casting first gives the same sums."""
    *added, left, right, dtype = args
    if left.dtype != right.dtype or dtype not in (left.dtype, accumulation_dtype(left.dtype)):
        return NotImplemented
    return product(*(tensor.to(dtype) for tensor in (*added, left, right)), **factors)


_register_op(aten.mm.default, aten.addmm.default, "ik,kj->ij")
_register_op(aten.bmm.default, aten.baddbmm.default, "bik,bkj->bij")
_register_op(aten.mv.default, aten.addmv.default, "ik,k->i")
_register_op(aten.dot.default, None, "k,k->")
