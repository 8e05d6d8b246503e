"""Modules whose weights ``fully_shard`` or ``parallelize_module`` has spread over the ranks.

To this library a plain tensor is equal on all ranks. FSDP2 keeps to that, as it gathers a weight before use.
Tensor parallelism does not: it hands each rank its own features as a plain tensor. So its layers are made to
gather their weights too.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from shardtensor._base.context import local_work
from shardtensor._base.errors import ShardingError
from shardtensor._layout.grid import Grid
from shardtensor._tensor.conversion import from_dtensor
from shardtensor._tensor.tensor import ShardTensor
from shardtensor._torch import modules
from shardtensor._torch.callers import called_from

_DTENSOR_PACKAGE = "torch.distributed.tensor."


def adopt(module: nn.Module, grid: Grid) -> None:
    """Make the sharded layers of a module fit for sharded inputs. Doing it again is harmless."""
    parallel = [(name, part) for name, part in module.named_modules() if _style_hooks(part)]
    for name, part in parallel:
        _check_style(name or type(part).__name__, part, grid)
    for _, part in parallel:
        for table, key in _style_hooks(part):
            del table[key]
        part.register_forward_pre_hook(_gather_weights)
        part.register_forward_hook(_drop_weights, always_call=True)


def _style_hooks(module: nn.Module) -> list[tuple[dict[int, Any], int]]:
    """Where a parallel style has put the hooks that convert the module's inputs and outputs."""
    return [
        (table, key)
        for table in modules.hook_tables(module)
        for key, hook in table.items()
        if (getattr(hook, "__module__", None) or "").startswith(_DTENSOR_PACKAGE)
    ]


def _check_style(name: str, module: nn.Module, grid: Grid) -> None:
    """Accept the layers that stand for the unsharded layer. Other styles expect inputs that differ by rank."""
    for table, key in _style_hooks(module):
        layout = modules.linear_style_layout(table[key])
        if layout is None or layout[0] not in ((Replicate(),), (Shard(-1),)):
            raise ShardingError(
                f"{name} has a parallel style that cannot be combined with sharded inputs. Use ColwiseParallel and "
                "RowwiseParallel, with layouts of Replicate() or Shard(-1), or use fully_shard."
            )
        if not set(layout[1].mesh.flatten().tolist()) <= set(grid.global_ranks):
            raise ShardingError(
                f"{name} is tensor parallel over ranks that do not share a sample. "
                "Give parallelize_module the domain mesh, flattened if it has two axes."
            )


def _gather_weights(module: nn.Module, _: object) -> None:
    # An instance attribute hides the parameter from forward(), but not from parameters() or state_dict().
    for name, parameter in module.named_parameters(recurse=False):
        if isinstance(parameter, DTensor):
            with local_work():
                vars(module)[name] = from_dtensor(parameter).full_tensor()


def _drop_weights(module: nn.Module, *_: object) -> None:
    for name, _parameter in module.named_parameters(recurse=False):
        vars(module).pop(name, None)


def _refuse_nesting(func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Refuse a ShardTensor in ``DTensor.from_local``, which has no override of its own but takes this view."""
    if len(args) == 2 and args[0] is args[1] and called_from(_DTENSOR_PACKAGE, depth=5):
        raise ShardingError(
            "A ShardTensor cannot be the local piece of a DTensor. If it is the input of a tensor parallel layer, "
            "call shardtensor.prepare(model, mesh) after parallelize_module. Otherwise use .to_dtensor()."
        )
    return NotImplemented


def _refuse_flat_parameter(*_: Any) -> Any:
    if called_from("torch.distributed.fsdp._flat_param", depth=5):
        raise ShardingError(
            "FullyShardedDataParallel cannot hold a parameter that is a ShardTensor. "
            "Use fully_shard or DistributedDataParallel."
        )
    return NotImplemented


ShardTensor.register_function_handler(Tensor.view_as, _refuse_nesting)
ShardTensor.register_function_handler(torch.flatten, _refuse_flat_parameter)
