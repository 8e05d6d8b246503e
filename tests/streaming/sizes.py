"""Thresholds at which tensors of a few elements are lazy, and go through several blocks and stages."""

from contextlib import contextmanager
from unittest import mock

from shard_utils._products import schedules, stages
from shardtensor._layout.plans import plans
from shardtensor._lazy import blocks, policy


@contextmanager
def tiny_blocks(block=512, stage=8):
    with (
        mock.patch.object(policy, "SMALLEST", 1),
        mock.patch.object(blocks, "CPU_BYTES", (block, block)),
        mock.patch.object(blocks, "_ACCELERATOR_BYTES", (block, block)),
        mock.patch.object(schedules, "THINNEST", 1),
        mock.patch.object(stages, "SMALLEST_STAGE", stage),
    ):
        plans.clear()
        try:
            yield
        finally:
            plans.clear()
