"""Compiled code and subclasses that have ``__torch_function__`` alone."""

from __future__ import annotations

import functools


@functools.cache
def admit_to_compiled_code(kind: type) -> None:
    """A graph's first run checks its ops' aliases, and fails on a subclass that it expects to dispatch for itself."""
    from torch._functorch._aot_autograd import runtime_wrappers

    checker = vars(runtime_wrappers)
    checker["HANDLED_TYPES"] = (*checker.get("HANDLED_TYPES", ()), kind)
