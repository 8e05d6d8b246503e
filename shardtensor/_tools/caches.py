"""Emptying the caches in which a model's library has kept a plan's tensors, so that a later run makes real ones."""

from __future__ import annotations

import functools
import gc
from collections.abc import Iterator
from contextlib import contextmanager

from shardtensor._tensor.tensor import ShardTensor
from shardtensor._torch.fakes import FakeTensor

#: A cache's own table, and three levels of containers in a result.
_DEPTH = 5


@contextmanager
def forgetting_cached_tensors() -> Iterator[None]:
    try:
        yield
    finally:
        for each in gc.get_objects():
            if type(each) is functools._lru_cache_wrapper and _holds_planned_tensor(each):
                each.cache_clear()


def _holds_planned_tensor(cache: object) -> bool:
    containers = [cache]
    for _ in range(_DEPTH):
        held = gc.get_referents(*containers)
        if any(type(each) in (FakeTensor, ShardTensor) for each in held):
            return True
        containers = [each for each in held if issubclass(type(each), dict | list | tuple)]
    return False
