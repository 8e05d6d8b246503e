"""Private hooks around a tensor's memory."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch._C import DispatchKey

#: Whether ``first.data = second`` is allowed, which ``Module.to`` asks before it assigns.
can_assign_data = torch._has_compatible_shallow_copy_type
_library = torch.library.Library("aten", "IMPL")


def before_data_assignment(check: Callable[[Tensor, Tensor], None]) -> None:
    """Call ``check(tensor, data)`` before ``tensor.data = data``, if either of them is a Python subclass.

    Only ``tensor`` gets a say through ``__torch_function__``, but the assignment runs an op on both. The key
    used here is one that plain tensors lack, so they pay nothing.
    """
    op = torch.ops.aten._has_compatible_shallow_copy_type.default

    def kernel(tensor: Tensor, data: Tensor) -> bool:
        check(tensor, data)
        with torch._C.DisableTorchFunction():
            return op._op_dk(DispatchKey.CompositeImplicitAutograd, tensor, data)

    _library.impl(op, kernel, "PythonTLSSnapshot")
