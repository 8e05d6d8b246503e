"""Private parts of modules and optimisers, and of the tensor parallel styles that hook into modules."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
from torch.optim.optimizer import _foreach_supported_types as for_optimisers
from torch.utils._foreach_utils import _foreach_supported_types as for_clipping


def tensor_tables(module: nn.Module) -> tuple[dict[str, Any], ...]:
    """The module's own parameters and buffers, by name."""
    return module._parameters, module._buffers


def hook_tables(module: nn.Module) -> tuple[dict[int, Any], ...]:
    """The hooks that run before the module's ``forward``, and those that run after it."""
    return module._forward_pre_hooks, module._forward_hooks


def linear_style_layout(hook: Any) -> tuple[tuple[Placement, ...], DeviceMesh] | None:
    """The layout that a hook of ``ColwiseParallel`` or ``RowwiseParallel`` converts, or None for any other hook."""
    styles = (ColwiseParallel, RowwiseParallel)
    known = [function for style in styles for function in (style._prepare_input_fn, style._prepare_output_fn)]
    captured = inspect.getclosurevars(hook).nonlocals if inspect.isfunction(hook) else {}
    convert: Any = captured.get("input_fn") or captured.get("output_fn")
    return (tuple(convert.args[0]), captured["device_mesh"]) if getattr(convert, "func", None) in known else None


def allow_foreach(tensor_type: Any) -> None:
    """Let optimisers and gradient clipping keep their ``_foreach`` kernels when a tensor has this type."""
    for listed in (for_optimisers, for_clipping):
        if tensor_type not in listed:
            listed.append(tensor_type)


def foreach_loop(op: OpOverload) -> Callable[..., Any] | None:
    """Torch's own definition of a ``_foreach`` op as a loop over the ordinary op."""
    key = DispatchKey.CompositeExplicitAutograd
    return functools.partial(op._op_dk, key) if op.has_kernel_for_dispatch_key(key) else None
