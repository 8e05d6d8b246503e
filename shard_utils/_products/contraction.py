"""Products and linear layers that autograd can differentiate any number of times."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from shard_utils._products.multiplication import Factors, both_gradients, is_local, multiply, summed_product
from shard_utils._products.schedules import Product, term_spec
from shardtensor._base.context import defers_sums, local_kernel
from shardtensor._dispatch import pieces
from shardtensor._dispatch.layouts import Operand
from shardtensor._layout.plans import cached_plan
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._layout.strides import order_of
from shardtensor._lazy import policy
from shardtensor._lazy.evaluation import evaluating
from shardtensor._lazy.projections import Projection
from shardtensor._tensor import lazy
from shardtensor._tensor.local import assemble, fetch, grid_of, spec_of
from shardtensor._tensor.tensor import ShardTensor

Gradients = Sequence[Tensor | None]

_FEATURES = 8

#: Functions of a product and its result's gradient that may know its gradients, and else give None.
gradient_rewrites: list[Callable[[Factors, Tensor], Gradients | None]] = []


class _Contract(Function):
    """It saves only the factors, which cost nothing if they are lazy. Backward sends them again."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, product: Product, like: ShardTensorSpec | None) -> Tensor:
        ctx.save_for_backward(left, right)
        ctx.product, ctx.grid = product, like.grid if like else grid_of("einsum", (left, right))
        with evaluating():
            result = multiply(Factors(product, left, right, like, ctx.needs_input_grad[:2]))
        ctx.spec = spec_of(result, ctx.grid).summed
        ctx.is_lazy = lazy.is_lazy(result)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        product, operands, needed = ctx.product, ctx.saved_tensors, ctx.needs_input_grad[:2]
        if not torch.is_grad_enabled() and not grad.is_complex():
            factors = Factors(product, operands[0], operands[1], ctx.spec, needed)
            with evaluating():
                for rewrite in gradient_rewrites:
                    if (grads := rewrite(factors, grad)) is not None:
                        return *grads, None, None
                if all(needed) and not ctx.is_lazy and not is_local(factors, factors.plan()):
                    layouts = [(spec, order_of(x.stride())) for spec, x in zip(factors.specs, operands, strict=True)]
                    return *both_gradients(factors, grad, layouts), None, None
        return (
            *(gradient(product, side, operands, grad, ctx.grid) if needed[side] else None for side in (0, 1)),
            None,
            None,
        )


def gradient(product: Product, side: int, operands: Sequence[Tensor], grad: Tensor, grid: Any) -> Tensor:
    like = spec_of(operands[side], grid).summed
    return contract(Product(product.out, product[1 - side], product[side]), grad, operands[1 - side].conj(), like)


def contract(product: Product, left: Tensor, right: Tensor, like: ShardTensorSpec | None = None) -> Tensor:
    """The product, laid out as ``like`` or else as its operands suggest. Differentiable."""
    if torch.is_grad_enabled() and (left.requires_grad or right.requires_grad):
        return _Contract.apply(left, right, product, like)
    with evaluating():
        return multiply(Factors(product, left, right, like))


class _Linear(Function):
    @staticmethod
    def forward(ctx: Any, x: ShardTensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.spec = _projected(x._shards.spec.summed, len(weight))
        return _project(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x, weight), needed = ctx.saved_tensors, ctx.needs_input_grad
        # The sums come first, so that they ride on the pass that computes the input's gradient.
        grad_weight = _weight_gradient(ctx.spec, grad, x, weight) if needed[1] else None
        grad_bias = grad.sum(list(range(grad.ndim - 1))) if needed[2] else None
        return linear(grad, weight.conj().t(), None) if needed[0] else None, grad_weight, grad_bias


def _weight_gradient(spec: ShardTensorSpec, grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    rows = "abcdefghijklmnopqrstuvwx"[: grad.ndim - 1]
    product, like = Product(rows + "y", rows + "z", "yz"), spec_of(weight, spec.grid)
    if not (defers_sums() and spec_of(grad, spec.grid) == spec and spec.cut_axes and not grad.is_complex()):
        return contract(product, grad, x.conj(), like)
    cuts = Operand(spec, tuple(product.left)).cuts  # The usual case needs no schedule.
    with evaluating():
        inputs = [lazy.node_of(grad, spec), lazy.node_of(x, _projected(spec, x.shape[-1]))]
        policy.before_use(inputs, is_additive=False)
        return summed_product(product, inputs, cuts, term_spec(like, "yz", cuts))


@cached_plan
def _projected(spec: ShardTensorSpec, width: int) -> ShardTensorSpec:
    return spec.with_dims([*spec.dims[:-1], (width, None)])


def _local_linear(spec: ShardTensorSpec, out: ShardTensorSpec, has_bias: bool) -> Callable[..., Tensor]:
    if max(spec.largest_shard, out.largest_shard) <= pieces.MOST_ELEMENTS:
        return F.linear
    labels = (*map(str, range(len(spec.shape) - 1)), None)
    limit = pieces.Limit.of(labels, (*spec.shape[:-1], max(spec.shape[-1], out.shape[-1])))
    return pieces.Divided(F.linear, [labels, (None, None), (None,)][: 2 + has_bias], [labels], [limit])


def _project(x: ShardTensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    spec = x._shards.spec.summed
    out = _projected(spec, len(weight))
    # A wider result is as short-lived as its input, unless that is a mere feature or two.
    size = out.largest_shard * x.dtype.itemsize if len(weight) > _FEATURES * x.shape[-1] else x._shards.root_size
    is_streamed = x._shards.is_lazy or policy.is_worth_streaming(size)
    function, parameters = _local_linear(spec, out, bias is not None), [weight] if bias is None else [weight, bias]
    with local_kernel():
        if not (is_streamed and spec.largest_shard and out.largest_shard and weight.device == x.device):
            return assemble(function(fetch(x, spec), *parameters), out)
        inputs = [lazy.node_of(x, spec), *(lazy.node_of(each, spec_of(each, spec.grid)) for each in parameters)]
        policy.before_use(inputs[:1], is_additive=False)
        return lazy.settled(Projection(function, inputs, out))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """``F.linear`` for a 2-D weight. With plain weights and whole channels, each rank just projects its shard."""
    if not any(isinstance(tensor, ShardTensor) for tensor in (x, weight, bias)):
        return F.linear(x, weight, bias)
    has_plain_bias = bias is None or (not isinstance(bias, ShardTensor) and bias.shape == weight.shape[:1])
    has_plain_weights = has_plain_bias and not isinstance(weight, ShardTensor)
    if has_plain_weights and isinstance(x, ShardTensor) and x.ndim > 1 and not x.spec.cuts[-1]:
        return _Linear.apply(x, weight, bias) if torch.is_grad_enabled() else _project(x, weight, bias)
    rows = "abcdefghijklmnopqrstuvwx"[: x.ndim - 1]
    is_sharded = isinstance(x, ShardTensor) or isinstance(weight, ShardTensor)
    result = contract(Product(rows + "z", "yz", rows + "y"), x, weight) if is_sharded else F.linear(x, weight)
    return result if bias is None else result + bias


def gradients_of(run: Callable[..., Tensor], tensors: Sequence[Tensor], needed: Sequence[bool], grad: Tensor) -> Any:
    """The gradients of a function of sharded tensors, by running it again. They can be differentiated in turn."""
    is_recorded = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(grad.device.type, enabled=False):
        # Aliases, as one of the tensors may have been made from another.
        inputs = [tensor.view_as(tensor) for tensor in tensors]
        result = run(inputs)
    asked = [tensor for tensor, is_needed in zip(inputs, needed, strict=True) if is_needed]
    grads = iter(torch.autograd.grad(result, asked, grad, create_graph=is_recorded))
    return [next(grads) if is_needed else None for is_needed in needed]
