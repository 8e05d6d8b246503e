"""Products that are much larger than their factors are returned unevaluated.

Bias adds, scales, masks, softmax, casts and reshapes only extend the recipe. A second product then
fuses with it. Anything else computes it, so the result is right either way.
"""

from __future__ import annotations

import math
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from shard_utils._products.fusion import fuse
from shard_utils._products.recipes import Fusion, Recipe, gradients_of, without_unit_dims
from shard_utils._products.schedules import Product, schedule
from shard_utils._products.steps import PERMUTATIONS, RESHAPES, recognise
from shardtensor._base.context import local_kernel
from shardtensor._base.errors import FusionWarning, warn_user
from shardtensor._dispatch.deferral import attach, defer, promise_of, redefine, snapshot
from shardtensor._layout.block import domain_for
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._tensor.local import fetch, grid_of, spec_of
from shardtensor._tensor.tensor import ShardTensor

#: A product is deferred if it has this many times the elements of its larger factor.
_GROWTH = 2
_WARN_FROM_BYTES = 2**20


class _Formula(NamedTuple):
    recipe: Recipe
    #: The labels that make up each dim: several if it was merged, and none if it has length one.
    dims: tuple[str, ...]
    shape: tuple[int, ...]

    def run(self, tensors: Sequence[Tensor]) -> Tensor:
        labels = self.recipe.product.out
        return (
            self.recipe.run(tensors).permute([labels.index(label) for label in "".join(self.dims)]).reshape(self.shape)
        )


class _Promise(NamedTuple):
    formula: _Formula
    tensors: tuple[Tensor, ...]
    is_view: bool = False

    @property
    def lengths(self) -> dict[str, int]:
        product = self.formula.recipe.product
        return dict(zip(product.left + product.right, self.tensors[0].shape + self.tensors[1].shape, strict=True))

    def absorb(self, tensor: ShardTensor, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if tensor is args[0] and (func in PERMUTATIONS or func in RESHAPES):
            return self._rearranged(tensor, func, args[1:], kwargs)
        call = recognise(tensor, func, args, kwargs)
        if call is None or (call.in_place and self.is_view):
            return NotImplemented
        step, tensors, dims = call.step, self.tensors, self.formula.dims
        if call.softmax_dim is not None:
            if len(dims[call.softmax_dim]) != 1:
                return NotImplemented
            step = step._replace(softmax=dims[call.softmax_dim])
        if call.operand is not None:
            operand, labels = self.by_labels(call.operand, dims)
            operand = snapshot(operand, grid_of(func, (tensor, operand)))
            step, tensors = step._replace(operands=(labels,)), (*tensors, operand)
        recipe = self.formula.recipe._replace(steps=(*self.formula.recipe.steps, step))
        promise = _Promise(self.formula._replace(recipe=recipe), tensors)
        order = range(tensor.ndim) if step.softmax else tensor.dim_order()
        return _deferred(promise, tensor.spec, order, step.dtype, tensor if call.in_place else None)

    def by_labels(self, tensor: Tensor, dims: Sequence[str], **other_lengths: int) -> tuple[Tensor, str]:
        """A view with one dim per label, of a tensor whose last dims are ``dims`` or broadcast against them."""
        tensor, labels = without_unit_dims(tensor, dims)
        lengths = self.lengths | other_lengths
        return tensor if len(labels) == tensor.ndim else tensor.view([lengths[label] for label in labels]), labels

    def _rearranged(self, tensor: ShardTensor, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with local_kernel():
            # For a permutation, the strides serve as name tags.
            strides = range(1, tensor.ndim + 1) if func in PERMUTATIONS else tensor.stride()
            before = torch.empty_strided(tensor.shape, tuple(strides), dtype=tensor.dtype, device="meta")
            after = func(before, *args, **kwargs)
        if after is before:
            return tensor
        if func in PERMUTATIONS:
            order = [stride - 1 for stride in after.stride()]
            formula = self.formula._replace(
                dims=tuple(self.formula.dims[dim] for dim in order), shape=tuple(after.shape)
            )
            return attach(torch.ops.aten.permute(tensor, order), _Promise(formula, self.tensors, is_view=True))
        is_view = after.untyped_storage() is before.untyped_storage()
        promise = self._regrouped(tuple(after.shape))
        if promise is None or after.dtype != before.dtype or not (is_view or after.is_contiguous()):
            return NotImplemented
        base = (
            tensor
            if is_view
            else _deferred(self._replace(is_view=False), tensor.spec, range(tensor.ndim), tensor.dtype)
        )
        return (
            base
            if not is_view and after.shape == before.shape
            else attach(torch.ops.aten.view(base, after.shape), promise)
        )

    def _regrouped(self, shape: tuple[int, ...]) -> _Promise | None:
        """The same value in another shape. A label that the shape cuts in two is cut in the factors as well."""
        recipe, tensors, lengths = self.formula.recipe, list(self.tensors), self.lengths
        labels, dims = list("".join(self.formula.dims)), []
        for wanted in shape:
            group = ""
            while wanted > 1:
                label = labels.pop(0)
                if wanted % lengths[label]:
                    if lengths[label] % wanted or recipe.steps:
                        return None
                    inner = next(letter for letter in string.ascii_letters if letter not in lengths)
                    lengths |= {label: wanted, inner: lengths[label] // wanted}
                    for side, term in enumerate(recipe.product[:2]):
                        if label in term:
                            halves = tensors[side].unflatten(term.index(label), (wanted, -1))
                            tensors[side] = snapshot(halves, grid_of("view", [halves]))
                    recipe = Recipe(Product(*(term.replace(label, label + inner) for term in recipe.product)))
                    labels.insert(0, inner)
                group, wanted = group + label, wanted // lengths[label]
            dims.append(group)
        return _Promise(_Formula(recipe, tuple(dims), shape), tuple(tensors), is_view=True)


def _warn_if_costly(promise: _Promise, spec: ShardTensorSpec, itemsize: int) -> None:
    """Pair-sized values are normal. Cubic ones are not, nor are pairs with the channels of both factors."""
    product, lengths = promise.formula.recipe.product, promise.lengths
    domain = domain_for([spec]).dims([lengths[label] for label in product.out])
    channels = {label for dim, label in enumerate(product.out) if dim not in domain and label not in product.batch}
    is_outer = len(domain) > 1 and channels & set(product.left) and channels & set(product.right)
    if (len(domain) > 2 or is_outer) and math.prod(spec.shape) * itemsize >= _WARN_FROM_BYTES:
        warn_user(
            f"A product of shape {spec.shape} is computed in full, {spec.largest_shard * itemsize / 2**20:.1f} MiB on "
            "each rank, because this line uses it in a way that cannot be fused. Adds, scales, masked_fill, softmax, "
            "casts and reshapes can, if a matmul, einsum or linear follows.",
            FusionWarning,
        )


class _Defer(Function):
    @staticmethod
    def forward(ctx: Any, formula: _Formula, layout: Any, target: ShardTensor | None, *tensors: Tensor) -> Tensor:
        ctx.formula = formula
        ctx.save_for_backward(*tensors)
        spec, order, dtype = layout

        def compute() -> Tensor:
            with local_kernel(), torch.no_grad():
                _warn_if_costly(_Promise(formula, tensors), spec, dtype.itemsize)
                return fetch(formula.run(tensors), spec, order)

        if target is None:
            return defer(compute, spec, order, dtype, tensors[0].device)
        redefine(target, compute)
        ctx.mark_dirty(target)
        return target

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return None, None, None, *gradients_of(ctx.formula.run, ctx.saved_tensors, ctx.needs_input_grad[3:], grad)


def _deferred(
    promise: _Promise, spec: ShardTensorSpec, order: Sequence[int], dtype: torch.dtype, target: Tensor | None = None
) -> ShardTensor:
    """A new tensor with this value, or ``target`` overwritten with it."""
    with local_kernel():
        return attach(_Defer.apply(promise.formula, (spec, tuple(order), dtype), target, *promise.tensors), promise)


def defer_product(product: Product, left: Tensor, right: Tensor) -> Tensor | None:
    """The product, unevaluated, if it is large enough for that to matter."""
    lengths = dict(zip(product.left + product.right, left.shape + right.shape, strict=True))
    shape = tuple(lengths[label] for label in product.out)
    if math.prod(shape) < _GROWTH * max(left.numel(), right.numel()) or not left.is_floating_point():
        return None
    grid = grid_of("einsum", (left, right))
    specs = spec_of(left, grid), spec_of(right, grid)
    if not product.batch and any(not (spec.cut_axes or domain_for(specs).dims(spec.shape)) for spec in specs):
        return None  # A projection by weights is an ordinary activation.
    if bool(specs[0].window) != bool(specs[1].window):
        return None  # A loop over blocks of rows bounds its own memory, and must fetch the other factor only once.
    spec = schedule(product, *specs, None, False).target
    left, left_labels = without_unit_dims(left, product.left)
    right, right_labels = without_unit_dims(right, product.right)
    dims = tuple(label if lengths[label] > 1 else "" for label in product.out)
    recipe = Recipe(Product(left_labels, right_labels, "".join(dims)).natural())
    promise = _Promise(_Formula(recipe, dims, shape), (snapshot(left, grid), snapshot(right, grid)))
    return _deferred(promise, spec, [product.out.index(label) for label in product.natural().out], left.dtype)


def fuse_product(product: Product, left: Tensor, right: Tensor) -> Tensor | None:
    """The product, fused with a factor that is deferred, unless it and the other factor are as large."""
    lengths = dict(zip(product.left + product.right, left.shape + right.shape, strict=True))
    natural = product.natural().out
    shape = [lengths[label] for label in natural]
    for (ours, own), (other, others) in (
        ((left, product.left), (right, product.right)),
        ((right, product.right), (left, product.left)),
    ):
        promise = promise_of(ours)
        if promise is None or min(math.prod(shape), _GROWTH * other.numel()) >= ours.numel():
            continue
        groups = dict(zip(own, promise.formula.dims, strict=True))
        unused = (letter for letter in string.ascii_letters if letter not in promise.lengths)
        groups |= {label: next(unused) if lengths[label] > 1 else "" for label in others if label not in own}
        new_lengths = {groups[label]: lengths[label] for label in others if label not in own}
        other, labels = promise.by_labels(other, [groups[label] for label in others], **new_lengths)
        recipe = promise.formula.recipe
        consumer = Product(recipe.product.out, labels, "".join(groups[label] for label in natural))
        result = fuse(Fusion(recipe, consumer), (*promise.tensors, other)).view(shape)
        return result.permute([natural.index(label) for label in product.out])
    return None
