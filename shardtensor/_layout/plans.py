"""The plan cache. A plan is whatever follows from layouts and the domain alone, so it is worked out once."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar

from shardtensor._layout.domain import current

P = ParamSpec("P")
T = TypeVar("T")

_MOST_PLANS = 16384

#: The next to be dropped comes first. A key includes ``current.domain``.
plans: OrderedDict[Hashable, Any] = OrderedDict()


def keep(key: Hashable, plan: Any) -> None:
    plans[key] = plan
    while len(plans) > _MOST_PLANS:
        plans.popitem(last=False)


def cached_plan(planner: Callable[P, T]) -> Callable[P, T]:
    """Keep the results of a function of hashable arguments in the plan cache."""

    @functools.wraps(planner, updated=())
    def cached(*args: P.args, **kwargs: P.kwargs) -> T:
        key = (planner, current.domain, args, *kwargs.items())
        plan = plans.pop(key) if key in plans else planner(*args, **kwargs)
        keep(key, plan)
        return plan

    return cached
