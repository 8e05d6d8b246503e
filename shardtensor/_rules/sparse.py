"""Products of a sparse matrix, which every rank holds, with a sharded dense one.

The dense operand is cut along its channels for the product. However the graph is wired, no rank then needs
another's values, so the memory and the traffic are those of one shard.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from shardtensor._base.context import local_work
from shardtensor._communication.movement import move
from shardtensor._dispatch.call import Call, is_strided
from shardtensor._dispatch.fallback import report_gather
from shardtensor._dispatch.layouts import resized
from shardtensor._dispatch.registry import sparse_handlers
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._rules.trading import traded
from shardtensor._tensor.conversion import join_pieces, local_piece, reshard
from shardtensor._tensor.tensor import ShardTensor


class _SumGradient(Function):
    """The sparse matrix itself. Each rank finds its gradient from some channels only, so the ranks add theirs."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, spec: ShardTensorSpec) -> Tensor:
        ctx.spec = spec
        return matrix.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        with local_work():
            grad = (grad.coalesce() if grad.is_sparse else grad).clone()
            values = grad if is_strided(grad) else grad.values()
            terms = ShardTensorSpec.whole(ctx.spec.grid, values.shape).with_partial(ctx.spec.cut_axes)
            values.copy_(move(values, terms, terms.summed))
        return grad, None


def _product(multiply: Callable[..., Tensor], first: Any = None, second: Any = None, *rest: Any, **options: Any) -> Any:
    is_dense_first = isinstance(first, ShardTensor)
    dense, matrix = (first, second) if is_dense_first else (second, first)
    if not (isinstance(dense, ShardTensor) and isinstance(matrix, Tensor)) or is_strided(matrix) or "out" in options:
        return NotImplemented
    if not dense.ndim or not dense.numel() or (matrix.ndim != 2 and matrix.ndim != dense.ndim):
        return NotImplemented
    summed = dense.ndim - 1 if is_dense_first else max(dense.ndim - 2, 0)
    home = dense.spec.summed
    spec = traded(home, [*range(matrix.ndim - 2), summed])
    # With too few channels to cut, the dense operand is gathered. It is then smaller than the matrix's entries.
    if len(spec.cut_axes) < len(home.cut_axes):
        report_gather(Call(torch.ops.aten.mm.default, (dense,), {}), dense, spec, is_routine=True)
    with local_work():
        matrix = _SumGradient.apply(matrix, spec) if matrix.requires_grad and spec.cut_axes else matrix
        operands = (local_piece(dense, spec), matrix)[:: 1 if is_dense_first else -1]
        local = multiply(*operands, *rest, **options)
        del operands
        dims = [(local.shape[dim], None) if dim == summed else each for dim, each in enumerate(spec.dims)]
        result = join_pieces(local, spec.with_dims(dims))
        return reshard(result, resized(home, result.shape), range(result.ndim))


def _added_product(
    multiply: Callable[..., Tensor], func: Any, *args: Any, beta: Any = 1, alpha: Any = 1, **rest: Any
) -> Any:
    product = NotImplemented if rest or len(args) != 3 or not is_strided(args[0]) else _product(multiply, *args[1:])
    if product is NotImplemented:
        return product
    return torch.add(args[0] * beta, product, alpha=alpha) if beta else product * alpha


for _owner in (torch, Tensor):
    sparse_handlers.update({getattr(_owner, name): _product for name in ("mm", "matmul", "mv", "bmm")})
    sparse_handlers[_owner.addmm] = functools.partial(_added_product, torch.mm)
sparse_handlers.update(dict.fromkeys((torch.sparse.mm, torch.spmm, Tensor.__matmul__), _product))
sparse_handlers[torch.sparse.addmm] = functools.partial(_added_product, torch.sparse.mm)
