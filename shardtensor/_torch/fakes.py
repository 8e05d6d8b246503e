"""The private torch APIs behind ``plan``: tensors without data, and a process group without peers."""

from __future__ import annotations

import functools
import logging
import sys
from collections.abc import Callable, Iterator, Sequence, ValuesView
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg
from torch import Tensor
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    in_kernel_invocation_manager,
)
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from shardtensor._torch.tracing import outside_tracing

__all__ = ["DataDependentOutputException", "DynamicOutputShapeException", "FakeTensor"]

aten, _collectives = torch.ops.aten, torch.ops._c10d_functional
_no_dispatch = torch._C._DisableTorchDispatch
DEVICE = torch.ops.prim.device.default
_VIEWS = {aten.slice.Tensor, aten.select.int, aten.transpose.int, aten.split_with_sizes.default, aten.expand.default}
_VIEWS |= {op.default for op in (aten.permute, aten.unsqueeze, aten.view, aten._unsafe_view, aten.as_strided, aten.t)}
_VIEWS |= {aten.detach.default, aten.alias.default, aten.view.dtype, aten.split.Tensor, aten.squeeze.dim}


class _ModeThatEnds(FakeTensorMode):
    """A fake tensor brings its mode to every op. Left alone, ``real += fake`` would then do nothing, in silence."""

    has_ended = False

    def dispatch(self, *args: Any, **kwargs: Any) -> Any:
        if self.has_ended:
            raise RuntimeError(
                "This tensor has no values: it was made during shardtensor.plan, and kept outside the model, as in a "
                "global cache. Empty that cache after each plan, or plan in a process of its own."
            )
        return super().dispatch(*args, **kwargs)


@contextmanager
def fake_tensors() -> Iterator[None]:
    """A scope in which new tensors have no data, and real ones are read as if they had none."""
    # The library tries calls that may fail, and the mode would log each with a traceback.
    log = logging.getLogger(FakeTensor.__module__)
    log.disabled, was_disabled = True, log.disabled
    mode = _ModeThatEnds(allow_non_fake_inputs=True)
    try:
        with mode:
            yield
    finally:
        log.disabled, mode.has_ended = was_disabled, True


def present_mode() -> Any:
    """The mode of ``fake_tensors``, to enter again from outside it."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)


@contextmanager
def fake_world(rank: int, size: int) -> Iterator[None]:
    hook = sys.excepthook  # A new group puts its rank in front of every traceback.
    dist.init_process_group("fake", store=dist.HashStore(), rank=rank, world_size=size)
    try:
        yield
    finally:
        dist.destroy_process_group()
        sys.excepthook = hook


class FastMode(TorchDispatchMode):
    """A mode that answers most ops without torch's fake mode, which would take minutes at 64 ranks."""

    def __init__(self) -> None:
        super().__init__()
        #: The position of the argument that a call returned, or else how to make its new results.
        self._results: dict[Any, int | list[Any]] = {}
        self._states: dict[Any, dict[str, Any]] = {}
        self._in_flight: dict[int, Any] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled here, and the guard against that costs as much as an op.

    def run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        first = args[0] if args else None
        if op is _collectives.wait_tensor.default:  # The real one returns its argument, and lets go of what was sent.
            self._in_flight.pop(id(args[0].untyped_storage()), None)
            return first
        if op is _collectives.all_to_all_single.default:
            incoming = op(*args, **kwargs)
            self._in_flight[id(incoming.untyped_storage())] = first
            return incoming
        if op in _VIEWS and not kwargs and isinstance(first, FakeTensor) and first.constant is None:
            with in_kernel_invocation_manager(first.fake_mode):
                views = op(*args)
            with _no_dispatch():
                wrap = functools.partial(self._fake, first.fake_mode, first.fake_device)
                return list(map(wrap, views)) if isinstance(views, list) else wrap(views)
        try:
            known = self._results.get(key := (op, _key(args), tuple(kwargs), _key(kwargs.values())))
        except TypeError:
            return op(*args, **kwargs)
        if isinstance(known, int):
            return args[known]
        if known:
            with _no_dispatch():
                results = [self._empty(*each) if each else None for each in known]
            return tuple(results) if results[1:] else results[0]
        result = op(*args, **kwargs)
        self._remember(key, op, args, result)
        return result

    def _fake(self, mode: FakeTensorMode, device: torch.device, meta: Tensor) -> FakeTensor:
        """As ``FakeTensor(mode, meta, device)``, in a fifth of the time."""
        if (state := self._states.get((mode, device))) is None:
            state = self._states[mode, device] = vars(FakeTensor(mode, meta, device))
        fake = Tensor._make_subclass(FakeTensor, meta, False, dispatch_device=True, device_for_backend_keys=device)
        vars(fake).update(state)
        return fake

    def _empty(self, mode: FakeTensorMode, device: torch.device, dtype: torch.dtype, *geometry: Any) -> FakeTensor:
        return self._fake(mode, device, torch.empty_strided(*geometry, dtype=dtype, device="meta"))

    def _remember(self, key: Any, op: Any, args: Sequence[Any], result: Any) -> None:
        if args and result is args[0]:
            if torch.Tag.inplace_view not in op.tags:
                self._results[key] = 0
            return
        results = result if isinstance(result, tuple) else (result,)
        memory = {id(arg.untyped_storage()) for arg in args if isinstance(arg, FakeTensor)}

        def is_new(each: Any) -> bool:
            is_plain = isinstance(each, FakeTensor) and each.constant is None and each.layout == torch.strided
            return is_plain and not each.storage_offset() and id(each.untyped_storage()) not in memory

        if not (op.is_view or op._schema.is_mutable) and all(is_new(each) for each in results if each is not None):
            self._results[key] = [
                None if each is None else (each.fake_mode, each.fake_device, each.dtype, each.shape, each.stride())
                for each in results
            ]


def _key(value: Any) -> Any:
    """The cache key of an argument. It raises ``TypeError`` for a tensor that has values."""
    if isinstance(value, Tensor):
        if not isinstance(value, FakeTensor) or value.constant is not None or value.layout != torch.strided:
            raise TypeError
        return value.shape, value.stride(), value.dtype, value.fake_device
    return tuple(map(_key, value)) if isinstance(value, list | tuple | ValuesView) else (type(value), value)


def with_unknown_length(op: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], length: int) -> Any:
    """The fake result of an op such as ``nonzero``, with this length where the values would decide."""

    def stand_in(tensor: Tensor) -> Tensor:
        return torch.empty([n if isinstance(n, int) else length for n in tensor.shape], dtype=tensor.dtype)

    with outside_tracing(), FakeTensorMode(shape_env=ShapeEnv()):
        symbolic = op(*tree_map_only(Tensor, stand_in, args), **tree_map_only(Tensor, stand_in, kwargs))
    return tree_map_only(Tensor, stand_in, symbolic)
