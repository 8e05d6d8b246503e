"""The scopes in which a rank works on its own data."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch

from shardtensor import _torch


class BlockMode(_torch.TorchDispatchMode):
    """The base of the mode that ``domain_parallel`` enters."""


#: What to call whenever a module is prepared or a ``domain_parallel`` block begins.
set_up_hooks: list[Callable[[], None]] = []


class _ThreadState(threading.local):
    working_locally = False


thread = _ThreadState()


def on_set_up(hook: Callable[[], None]) -> None:
    """Call ``hook`` whenever a module is prepared or a ``domain_parallel`` block begins."""
    set_up_hooks.append(hook)


def set_up() -> None:
    for hook in set_up_hooks:
        hook()


def defers_sums() -> bool:
    """Whether sums over ranks may be left pending. In backward they may, since a hook finishes each gradient once."""
    return _torch.in_backward() and not torch.is_grad_enabled()


class local_work:
    """A scope in which new tensors are plain, whatever their size, even inside ``domain_parallel``."""

    __slots__ = ("_mode", "_outer")

    def __enter__(self) -> None:
        self._outer, thread.working_locally = thread.working_locally, True
        self._mode = _torch.pop_mode(BlockMode)

    def __exit__(self, *_: Any) -> None:
        thread.working_locally = self._outer
        if self._mode:
            _torch.push_mode(self._mode)


class local_kernel(local_work):
    """A scope for work on shards: no autocast, no function handlers, and new tensors are plain."""

    __slots__ = ("_guards",)

    def __enter__(self) -> None:
        super().__enter__()
        self._guards = _torch.no_autocast(), _torch.no_function_handlers()
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *error: Any) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(*error)
        del self._guards, guard  # Autocast comes back only when its guard dies.
        super().__exit__()
