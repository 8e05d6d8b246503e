"""Run unmodified PyTorch models on samples that are spread over a mesh of ranks."""

# The modules marked F401 are imported for the rules and hooks that they register.
from shardtensor import _rules  # noqa: F401
from shardtensor._base.errors import FusionWarning, GatherWarning, RankError, ShardingError
from shardtensor._dispatch import local_functions as _local_functions  # noqa: F401
from shardtensor._dispatch.user_ops import local_map, register_rule
from shardtensor._domain import backward as _backward  # noqa: F401
from shardtensor._domain.block import domain_parallel
from shardtensor._domain.lengths import dims_like
from shardtensor._domain.scatter import materialize, scatter_sample, scatter_tensor
from shardtensor._job.launcher import launch
from shardtensor._job.startup import Meshes, init_meshes
from shardtensor._layout.spec import ShardTensorSpec
from shardtensor._lazy.fusing import fused_blocks
from shardtensor._lazy.policy import streaming
from shardtensor._tensor.tensor import ShardTensor
from shardtensor._tools.picture import draw_layout
from shardtensor._tools.plan import Plan, longest_input, plan
from shardtensor._tools.trace import Trace, trace
from shardtensor._tools.verify import Verification, verify
from shardtensor._training import reducers as _reducers  # noqa: F401
from shardtensor._training.modules import prepare, sync_module_over_mesh
from shardtensor._training.offload import offload

import shard_utils  # isort: skip  # noqa: F401  (it registers the distributed algorithms)

__all__ = [
    "FusionWarning",
    "GatherWarning",
    "Meshes",
    "Plan",
    "RankError",
    "ShardTensor",
    "ShardTensorSpec",
    "ShardingError",
    "Trace",
    "Verification",
    "dims_like",
    "domain_parallel",
    "draw_layout",
    "fused_blocks",
    "init_meshes",
    "launch",
    "local_map",
    "longest_input",
    "materialize",
    "offload",
    "plan",
    "prepare",
    "register_rule",
    "scatter_sample",
    "scatter_tensor",
    "streaming",
    "sync_module_over_mesh",
    "trace",
    "verify",
]
