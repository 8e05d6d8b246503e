"""Work that a compiled graph calls as one op, without looking inside.

Ranks have shards of different shapes, so each compiles a different graph. Left to itself, the compiler would drop,
merge or reorder collectives on some ranks only. So every collective lies inside such an op, and these keep their order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shardtensor import _torch
from shardtensor._base.context import local_kernel, local_work
from shardtensor._collectives.ledger import Step, running
from shardtensor._torch import compiling

Work = Callable[..., Sequence[Tensor]]


@dataclass
class _Job:
    work: Work
    #: The shape, strides, dtype and device that the graph expects of each result.
    results: list[tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device]] | None = None


#: Graphs name jobs by their place here, so none is ever removed.
_jobs: list[_Job] = []


def _work(job: _Job, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    outer = running.step
    running.step = outer or (None if _torch.in_backward() else Step(running.graph))
    try:
        with local_kernel(), torch.no_grad():
            return job.work(*tensors)
    finally:
        running.step = outer


@torch.library.custom_op(
    "shardtensor::run", mutates_args=(), tags=(torch.Tag.flexible_layout, torch.Tag.cudagraph_unsafe)
)
def _run(tensors: list[Tensor], after: Tensor | None, number: int) -> list[Tensor]:
    job = _jobs[number]
    results: list[Tensor] = []
    for result, (shape, strides, dtype, device) in zip(_work(job, tensors), job.results or (), strict=True):
        is_shared = any(_torch.shares_memory(result, other) for other in (*tensors, *results))
        is_dense = result.stride() == strides or (_torch.is_dense(result) and _same_order(result, strides))
        if is_shared or result.storage_offset() or result.dtype != dtype or not is_dense:
            with local_work():
                result = torch.empty_strided(shape, strides, dtype=dtype, device=device).copy_(result)
        results.append(result.as_strided(shape, strides))
    return [*results, tensors[0].new_empty(1)]


def _same_order(tensor: Tensor, strides: Sequence[int]) -> bool:
    return all(n <= 1 or ours == theirs for n, ours, theirs in zip(tensor.shape, tensor.stride(), strides, strict=True))


@_run.register_fake
def _foresee(tensors: list[Tensor], after: Tensor | None, number: int) -> list[Tensor]:
    job = _jobs[number]
    if job.results is None:
        dense = map(torch.empty_like, _work(job, tensors))
        job.results = [(each.shape, each.stride(), each.dtype, each.device) for each in dense]
    empty = (torch.empty_strided(*result[:2], dtype=result[2], device=result[3]) for result in job.results)
    return [*empty, tensors[0].new_empty(1)]


compiling.keep_every_call(_run)


def record(work: Work, *tensors: Tensor) -> list[Tensor]:
    """Put a call of a function of plain tensors into the graph that is being recorded. It must hold no tensors."""
    _jobs.append(_Job(work))
    with compiling.never_recomputed() as notes:
        # Inductor keeps only the order that data imposes, so each op hands a token to the next.
        *results, notes["token"] = _run([tensor.detach() for tensor in tensors], notes.get("token"), len(_jobs) - 1)
    return results
