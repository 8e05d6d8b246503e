"""The toolkit for writing a distributed algorithm.

An algorithm picks layouts, fetches each operand's shard, works on plain tensors inside
:func:`local_kernel`, and assembles the result. Register it with
:meth:`ShardTensor.register_function_handler` or :meth:`ShardTensor.register_dispatch_handler`.
"""

from shardtensor._base.context import local_kernel
from shardtensor._communication.movement import move, traffic
from shardtensor._layout.cuts import Cut
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._tensor.conversion import reshard
from shardtensor._tensor.local import assemble, fetch, global_indices, grid_of, spec_of
from shardtensor._tensor.tensor import ShardTensor

__all__ = [
    "Cut",
    "ShardTensor",
    "ShardTensorSpec",
    "assemble",
    "fetch",
    "global_indices",
    "grid_of",
    "local_kernel",
    "move",
    "reshard",
    "spec_of",
    "traffic",
]
