"""What is measured: a module, and the inputs that it is called on."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardtensor._cli.bench import layers

_MSA_DEPTH = 64
#: So short that an op's time is all dispatch.
TINY = 8


class Workload(NamedTuple):
    #: From the width of the pair.
    build: Callable[[int], nn.Module]
    #: The names of its positional arguments.
    inputs: tuple[str, ...]
    #: Whether it is one op on tiny tensors.
    is_op: bool = False
    is_compiled: bool = False


def _shapes(length: int, width: int) -> dict[str, tuple[tuple[int, ...], tuple[int, ...]]]:
    """Each input's shape and domain dims."""
    return {
        "z": ((1, length, length, width), (1, 2)),
        "s": ((1, length, 3 * width), (1,)),
        "m": ((1, _MSA_DEPTH, length, width // 2), (2,)),
        "pair_mask": ((1, length, length), (1, 2)),
        "mask": ((1, length), (1,)),
        "msa_mask": ((1, _MSA_DEPTH, length), (2,)),
        # DTensor's convolution can cut only the last dim.
        "image": ((1, width // 2, 3 * length, 3 * length), (3, 2)),
    }


def inputs_of(
    workload: Workload, length: int, width: int, dtype: torch.dtype = torch.float32
) -> dict[str, tuple[Tensor, tuple[int, ...]]]:
    """Tensors from torch's generator, with their domain dims. A mask hides a tenth of its positions."""
    shapes = {name: _shapes(length, width)[name] for name in workload.inputs}
    return {
        name: ((torch.rand(shape) > 0.1).to(dtype) if "mask" in name else torch.randn(shape, dtype=dtype), dims)
        for name, (shape, dims) in shapes.items()
    }


class _Add(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x + x


class _Boltz(nn.Module):
    """A layer of the ``boltz`` package, unmodified."""

    def __init__(self, call: Callable[..., Any], width: int) -> None:
        super().__init__()
        stack, outer = (
            importlib.import_module(f"boltz.model.layers.{m}") for m in ("pairformer", "outer_product_mean")
        )
        self.layer = stack.PairformerLayer(3 * width, width, dropout=0.0, v2=True)
        self.outer, self.call = outer.OuterProductMean(width // 2, width // 4, width), call
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -0.1, 0.1)

    def forward(self, *inputs: Tensor) -> Any:
        return self.call(self, *inputs)


def _boltz(call: Callable[..., Any], like: str) -> Workload:
    return Workload(lambda width: _Boltz(call, width), DEFAULTS[like].inputs)


DEFAULTS = {
    "triangle_multiplication": Workload(layers.TriangleMultiplication, ("z", "pair_mask")),
    "triangle_attention": Workload(layers.TriangleAttention, ("z", "pair_mask")),
    "outer_product_mean": Workload(layers.OuterProductMean, ("m", "msa_mask")),
    "pair_bias_attention": Workload(layers.PairBiasAttention, ("s", "z", "mask")),
    "pair_weighted_averaging": Workload(layers.PairWeightedAveraging, ("m", "z", "pair_mask")),
    "pairformer": Workload(layers.Pairformer, ("s", "z", "mask", "pair_mask"), is_compiled=True),
    "convolution": Workload(layers.convolution_block, ("image",), is_compiled=True),
    "add": Workload(lambda _: _Add(), ("z",), is_op=True),
    "layer_norm": Workload(nn.LayerNorm, ("z",), is_op=True),
    "linear": Workload(lambda width: nn.Linear(width, width), ("z",), is_op=True),
}
_BOLTZ_CALLS: dict[str, Callable[..., Any]] = {
    "triangle_multiplication": lambda net, z, mask: net.layer.tri_mul_out(z, mask=mask),
    "triangle_attention": lambda net, z, mask: net.layer.tri_att_start(z, mask=mask),
    "outer_product_mean": lambda net, m, mask: net.outer(m, mask),
    "pair_bias_attention": lambda net, s, z, mask: net.layer.attention(s=s, z=z, mask=mask, k_in=s),
    "pairformer": lambda net, *inputs: net.layer(*inputs),
}
WORKLOADS = DEFAULTS | {f"boltz_{name}": _boltz(call, name) for name, call in _BOLTZ_CALLS.items()}
