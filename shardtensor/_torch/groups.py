"""The private torch APIs behind the watchdog and the tools: process groups, the flight recorder and the profiler."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

current_node = torch._C._current_autograd_node
is_profiling = torch.autograd._profiler_enabled
is_batched = torch._C._functorch.is_functorch_wrapped_tensor
#: Unlike ``record_function``, it is no op, so dispatch modes and tracers do not see it.
profiler_range = torch._C._profiler._RecordFunctionFast
default_store: Callable[[], Any] = distributed_c10d._get_default_store


def _groups() -> dict[dist.ProcessGroup, dict[int, int]]:
    known = list(distributed_c10d._world.pg_group_ranks.items())
    return {group: ranks for group, ranks in known if isinstance(group, dist.ProcessGroup)}


def members(flight: Flight) -> list[int]:
    name = flight.group.partition(":")[2]
    return next((list(ranks) for group, ranks in _groups().items() if group.group_name == name), [])


def collectives_begun(group: Any) -> int:
    return group._get_sequence_number_for_group()


def set_timeouts(timeout: timedelta) -> None:
    for group in _groups():
        group.set_timeout(timeout)


def default_timeout() -> float:
    """The default process group's timeout, in seconds."""
    group: Any = dist.group.WORLD
    options = getattr(group._get_backend(group._device_types[0]), "options", None)
    return getattr(options, "_timeout", dist.constants.default_pg_timeout).total_seconds()


class Flight(NamedTuple):
    """One collective in torch's flight recorder."""

    #: ``backend:name``. A group with two backends numbers their collectives apart.
    group: str
    #: Its position among the group's collectives, on which the members agree.
    number: int
    name: str
    started_ns: int
    timeout: float
    is_pending: bool
    frames: list[dict[str, Any]]

    @property
    def stack(self) -> list[tuple[str, int, str]]:
        """The callers as (file, line, function), innermost first."""
        return [(frame["filename"], frame["line"], frame["name"]) for frame in self.frames]


def _dumps(collectives: bool, frames: bool) -> list[dict[str, Any]]:
    """The contents of the flight recorders. Gloo and NCCL each have one."""
    found = (getattr(torch._C._distributed_c10d, name, None) for name in ("_dump_fr_trace", "_dump_nccl_trace"))
    return [pickle.loads(dump(collectives, frames, False)) for dump in found if dump]


def _last_completed(dump: dict[str, Any]) -> dict[int, int]:
    """The latest finished collective of each group that seems to have another under way."""
    return {
        int(group): int(status["last_completed_collective"])
        for group, status in dump.get("pg_status", {}).items()
        if int(status["last_completed_collective"]) < int(status["last_enqueued_collective"])
    }


def may_be_waiting() -> bool:
    """Whether a collective may be pending. It is cheap, but can be true of an idle rank under gloo."""
    return any(map(_last_completed, _dumps(collectives=False, frames=False)))


def flights(frames: bool) -> list[Flight]:
    """This process's latest collectives, the library's and all others, oldest first."""
    found = []
    for dump in _dumps(collectives=True, frames=frames):
        completed = _last_completed(dump)
        for entry in dump.get("entries", ()):
            if entry["is_p2p"]:
                continue
            number = entry["collective_seq_id"]
            # NCCL never retires the parts of a coalesced collective.
            is_pending = not entry["retired"] and number > completed.get(entry["pg_id"], number)
            stack = entry.get("frames", [])
            backend, _, name = entry["profiling_name"].partition(":")
            group, timeout = f"{backend}:{entry['process_group'][0]}", entry["timeout_ms"] / 1000
            found.append(Flight(group, number, name, entry["time_created_ns"], timeout, is_pending, stack))
    return sorted(found, key=lambda flight: flight.started_ns)
