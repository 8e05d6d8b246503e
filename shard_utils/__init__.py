"""Distributed algorithms for ``shardtensor``. Importing that package registers them."""

from shard_utils._adapters import remove_adapters
from shard_utils._attention import handlers as _attention  # noqa: F401
from shard_utils._attention import matching as _matching  # noqa: F401
from shard_utils._kernels.selection import check_kernels, kernel_backend
from shard_utils._layers import (
    attention_pair_bias,
    outer_product_mean,
    pair_weighted_averaging,
    triangle_attention,
    triangle_multiplication,
)
from shard_utils._neighborhoods.attention import neighborhood_attention
from shard_utils._points.neighbors import gather_neighbors, knn, radius_search
from shard_utils._products import handlers as _products  # noqa: F401
from shard_utils._products import loops as _loops  # noqa: F401
from shard_utils._products.schedules import contraction_schedule
from shard_utils._windows import halo_exchange

__all__ = [
    "attention_pair_bias",
    "check_kernels",
    "contraction_schedule",
    "gather_neighbors",
    "halo_exchange",
    "kernel_backend",
    "knn",
    "neighborhood_attention",
    "outer_product_mean",
    "pair_weighted_averaging",
    "radius_search",
    "remove_adapters",
    "triangle_attention",
    "triangle_multiplication",
]
