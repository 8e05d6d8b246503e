"""The private torch APIs behind the memory meter and ``bench``."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch._C._profiler import _EventType


def count_cpu_memory_on_every_thread() -> None:
    """Make the profiler see frees on a process group's threads too. Linux only.

    The flag stays on: a block freed while it is off would never leave the allocator's total.
    """
    c10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
    ctypes.c_bool.in_dll(c10, "FLAGS_caffe2_report_cpu_memory_usage").value = True


def _events(profiler: Any) -> Iterator[Any]:
    pending = profiler.kineto_results.experimental_event_tree()
    while pending:
        event = pending.pop()
        pending.extend(event.children)
        yield event


def cpu_allocations(profiler: Any) -> Iterator[tuple[int, int, int]]:
    """The time and size of each allocation, and the process's live bytes after it."""
    for event in (event for event in _events(profiler) if event.tag == _EventType.Allocation):
        fields = event.extra_fields
        if fields.device.type == "cpu" and fields.alloc_size > 0:
            yield event.start_time_ns, fields.alloc_size, fields.total_allocated


def bytes_given_to_collectives(profiler: Any) -> int:
    """The size of the collectives' inputs. The profiler must have recorded shapes."""
    calls = (e for e in _events(profiler) if e.tag == _EventType.TorchOp and e.name.startswith(("nccl:", "gloo:")))
    inputs = (each for call in calls for each in call.extra_fields.inputs if hasattr(each, "sizes"))
    return sum(math.prod(each.sizes) * each.dtype.itemsize for each in inputs)


def compiled_whole(function: Callable[..., Any], backend: str = "inductor") -> Callable[..., Any]:
    """Compile a function as one graph, even if it is in this package, which the compiler otherwise skips."""
    return torch.compile(torch._dynamo.dont_skip_tracing(function), backend=backend, fullgraph=True, dynamic=False)
