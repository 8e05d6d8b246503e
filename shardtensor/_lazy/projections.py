"""Linear layers in the lazy graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._lazy.nodes import Node, Op


class Projection(Op):
    """``F.linear`` of an input, a weight and perhaps a bias. A range of its channels takes a range of the weight."""

    def __init__(self, function: Callable[..., Tensor], inputs: Sequence[Node], spec: ShardTensorSpec) -> None:
        last = len(spec.shape) - 1
        dims = [(*range(last), None), (last, None), (last,)]
        super().__init__(function, inputs, dims[: len(inputs)], spec, inputs[0].dtype, is_fusable=True)
        self.projections += 1
        self.warning = None  # Storing this does not store the product before it.


def channels_first(count: int, x: Tensor, *parameters: Tensor) -> Sequence[Tensor]:
    """Several projections of one block by one product, each with its channels outermost in memory.

    ``parameters`` are the ``count`` weights, and then their biases if they have any.
    """
    weights, biases, rows = parameters[:count], parameters[count:], x.reshape(-1, x.shape[-1]).t()
    weight = torch.cat(weights) if count > 1 else weights[0]
    product = torch.addmm(torch.cat(biases)[:, None], weight, rows) if biases else weight.mm(rows)
    return product.t().view(x.shape[:-1] + (-1,)).split_with_sizes([each.shape[0] for each in weights], -1)
