"""Rules for torch's own ops, one file per family. Importing a file registers them."""

from shardtensor._rules import (  # noqa: F401
    along_dims,
    channel_norms,
    composed,
    distributed_calls,
    extremes,
    factories,
    flex_attention,
    foreach,
    gather_scatter,
    indexing,
    joining,
    losses,
    masks,
    normalisation,
    pointwise,
    random,
    reductions,
    reshape,
    storage,
    views,
)
