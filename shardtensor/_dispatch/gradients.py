"""The hooks are in ``_tensor.gradients``."""

from shardtensor._tensor.gradients import watch_parameters

__all__ = ["watch_parameters"]
