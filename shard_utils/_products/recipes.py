"""A product and the elementwise steps after it, described so that they can be run on shards or on blocks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shard_utils._products.contraction import contract
from shard_utils._products.schedules import Product
from shardtensor._tensor.tensor import ShardTensor


class Step(NamedTuple):
    """``apply(value, *operands)``, with the operands lined up against the value. The result has type ``dtype``."""

    apply: Callable[..., Tensor]
    dtype: torch.dtype
    #: The labels of each operand.
    operands: tuple[str, ...] = ()
    #: If the step is a softmax, its label; ``apply`` then takes the value and the dim.
    softmax: str | None = None


def unchanged(value: Tensor) -> Tensor:
    return value


@dataclass(frozen=True)
class Scaled:
    """Multiplication or division by a number."""

    number: float
    divides: bool = False

    @property
    def factor(self) -> float:
        return 1 / self.number if self.divides else self.number

    def __call__(self, value: Tensor) -> Tensor:
        return value / self.number if self.divides else value * self.number


@dataclass(frozen=True)
class Masked:
    """``fill`` wherever a mask equals ``hides``."""

    fill: float
    hides: bool = True

    def __call__(self, value: Tensor, mask: Tensor) -> Tensor:
        return value.masked_fill(mask if self.hides else ~mask, self.fill)


def safe_softmax(value: Tensor, dim: int) -> Tensor:
    """Zeros, not NaN, where every logit is minus infinity."""
    return torch.ops.aten._safe_softmax(value, dim)


class Recipe(NamedTuple):
    """Its tensors are the two factors and then the steps' operands. No label has length one."""

    product: Product
    steps: tuple[Step, ...] = ()
    #: The dtype to multiply in, if not that of the factors.
    widen_to: torch.dtype | None = None

    @property
    def terms(self) -> list[str]:
        return [self.product.left, self.product.right, *(labels for step in self.steps for labels in step.operands)]

    def run(self, tensors: Sequence[Tensor], steps: int | None = None) -> Tensor:
        """The value after all steps, or after the first few, of plain or of sharded tensors."""
        left, right, *others = tensors
        value = multiply(self.product, left.to(self.widen_to or left.dtype), right.to(self.widen_to or right.dtype))
        labels = self.product.out
        for step in self.steps[:steps]:
            if step.softmax:
                value = step.apply(value.to(torch.promote_types(value.dtype, step.dtype)), labels.index(step.softmax))
            else:
                value = step.apply(value, *(aligned(others.pop(0), own, labels) for own in step.operands))
            value = value.to(step.dtype)
        return value


class Fusion(NamedTuple):
    """Its tensors are the recipe's, and then the consumer's other factor."""

    recipe: Recipe
    consumer: Product

    @property
    def terms(self) -> list[str]:
        return [*self.recipe.terms, self.consumer.right]

    @property
    def separable(self) -> str:
        normalised = [step.softmax for step in self.recipe.steps]
        return "".join(label for label in self.consumer.left if label in self.consumer.out and label not in normalised)

    @property
    def is_safe(self) -> bool:
        return any(step.apply is safe_softmax for step in self.recipe.steps)

    @property
    def mergeable_step(self) -> int | None:
        """The place of the one softmax, if the consumer just averages with its weights."""
        steps = self.recipe.steps
        places = [place for place, step in enumerate(steps) if step.softmax]
        if len(places) != 1 or steps[places[0]].softmax != self.consumer.summed:
            return None
        return places[0] if all(step.apply is unchanged for step in steps[places[0] + 1 :]) else None

    def run(self, tensors: Sequence[Tensor]) -> Tensor:
        value = self.recipe.run(tensors[:-1])
        return multiply(self.consumer, value, tensors[-1].to(value.dtype)).to(tensors[-1].dtype)


def multiply(product: Product, left: Tensor, right: Tensor) -> Tensor:
    if isinstance(left, ShardTensor) or isinstance(right, ShardTensor):
        return contract(product, left, right)
    return torch.einsum(f"{product.left},{product.right}->{product.out}", left, right)


def aligned(tensor: Tensor, labels: str, to: str) -> Tensor:
    """A view that broadcasts against a tensor labelled ``to``. A 0-D tensor stays so, for type promotion's sake."""
    if not labels or labels == to:
        return tensor
    ordered = tensor.permute([labels.index(label) for label in to if label in labels])
    return ordered[tuple(slice(None) if label in labels else None for label in to)]


def without_unit_dims(tensor: Tensor, labels: Sequence[str]) -> tuple[Tensor, str]:
    """``labels`` has an entry for each dim, counted from the last."""
    labels = labels[len(labels) - tensor.ndim :]
    units = [dim for dim, length in enumerate(tensor.shape) if length == 1]
    return tensor.squeeze(units) if units else tensor, "".join(
        own for dim, own in enumerate(labels) if dim not in units
    )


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
