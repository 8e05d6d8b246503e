"""The steps of ``shardtensor fold``: check the inputs, start the ranks or join them, and fold one job after another."""

from __future__ import annotations

import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import shardtensor as st
from shardtensor._cli import forecast
from shardtensor._cli.fold.errors import (
    FoldError,
    complain,
    counted,
    on_all_ranks,
    on_first_rank,
    report,
    require_libraries,
)
from shardtensor._cli.fold.fold_job import fold_job
from shardtensor._cli.fold.jobs import Job, Planner, list_files
from shardtensor._cli.fold.memory import forecast_job, surely_fits
from shardtensor._cli.fold.model import DEMO_NOTICE, DTYPES, check_weights, load_model, without_chunks
from shardtensor._cli.fold.outputs.destination import prepare_output
from shardtensor._cli.fold.placement import Placement, place
from shardtensor._cli.fold.settings import Settings
from shardtensor._job.launcher import _check_ranks, launch
from shardtensor._job.startup import _accelerator, _find_job

#: Runs an action in one process, and gives its result to all. Actions are short, so that no rank waits long.
_Once = Callable[[Callable[[], Any]], Any]


@dataclass(frozen=True)
class Request:
    inputs: tuple[Path, ...]
    out: Path | None
    settings: Settings
    ranks: int | None
    skip_done: bool
    placement: Placement


def fold(request: Request) -> int:
    """Carry out the request, and return the exit status."""
    started = _find_job()
    try:
        # Only the first rank has files to remove, and a handler would keep a waiting rank from ending.
        unwinding = _exit_on_sigterm() if started.rank == 0 else nullcontext()
        with unwinding, tempfile.TemporaryDirectory(prefix="shardtensor-") as scratch:
            if started.has_launcher:
                return _fold_as_one_rank(request, started.size, Path(scratch))
            return _fold_locally(request, Path(scratch))
    except (FoldError, ChildProcessError, dist.DistNetworkError) as error:
        complain(error)
    except (RuntimeError, MemoryError) as error:
        if not forecast.is_out_of_memory(error):
            raise
        cause = str(error).partition("\n")[0] or type(error).__name__
        explanation = forecast.explanation_in(error) or f"{forecast.OUT_OF_MEMORY}."
        options = "--dtype bf16, --offload-lm, --shard-lm or fewer --alignment-rows"
        complain(f"{explanation} What needs less: more ranks, {options}. ({cause})")
    return 1


def dry_run(request: Request, memory: float | None) -> int:
    """Check the inputs and predict the memory of the longest, in this process alone. Nothing is written."""
    started = _find_job()
    if started.rank:
        return 0
    ranks = request.ranks or (started.size if started.has_launcher else _local_ranks())
    try:
        with tempfile.TemporaryDirectory(prefix="shardtensor-") as scratch:
            elsewhere = replace(request, out=Path(scratch, "results"), skip_done=False)
            jobs, failures = _plan(elsewhere, Path(scratch), lambda action: action())
            if not jobs:
                return 1
            job, others = jobs[-1], f", the longest of {len(jobs):,} jobs" * (len(jobs) > 1)
            report(f"Predicting for {job.source}{others}: {counted(job.tokens, 'token')} in {job.settings.dtype}")
            found = forecast_job(job, request.placement, ranks, memory, searches_down=True)
    except FoldError as error:
        complain(error)
        return 1
    print(found)
    return int(failures > 0 or not found.fits)


def _local_ranks() -> int:
    return torch.accelerator.device_count() if _accelerator() else 1


def make_mesh(ranks: int) -> tuple[DeviceMesh, torch.device]:
    """The mesh on which every fold runs, and this rank's device."""
    meshes = st.init_meshes(ranks, stream_alone=True)
    return meshes.domain, meshes.device


def _fold_locally(request: Request, scratch: Path) -> int:
    ranks = request.ranks or _local_ranks()
    with _as_fold_error(ValueError):
        _check_ranks(ranks)
    jobs, failures = _jobs_that_may_fit(request, ranks, scratch, lambda action: action())
    with _drafts_removed(jobs):
        if jobs:
            failures += launch(partial(_fold_on_new_rank, request, jobs), ranks)[0]
    return _exit_status(failures, len(jobs))


def _fold_on_new_rank(request: Request, jobs: list[Job]) -> int:
    return _fold_jobs(request, jobs, *make_mesh(dist.get_world_size()))


def _fold_as_one_rank(request: Request, ranks: int, scratch: Path) -> int:
    """Under torchrun or srun. Only rank 0 needs to see the inputs and the output folder."""
    with _as_fold_error(ValueError):
        mesh, device = make_mesh(ranks)
    is_first = dist.get_rank() == 0
    try:
        if request.ranks not in (None, ranks):
            raise FoldError(f"--ranks is {request.ranks}, but torchrun or srun started {ranks}. Leave --ranks out.")
        on_all_ranks(require_libraries)
        jobs, failures = _jobs_that_may_fit(request, ranks, scratch, _from_first_rank)
        with _drafts_removed(jobs if is_first else []):
            if jobs:
                failures += _fold_jobs(request, jobs, mesh, device)
        status = _exit_status(failures, len(jobs)) if is_first else int(failures > 0)
    except FoldError as error:
        if is_first:
            complain(error)
        status = 1
    dist.barrier()  # torchrun ends every rank as soon as one fails, and could cut a message off
    return status


def _from_first_rank(action: Callable[[], Any]) -> Any:
    result = [on_first_rank(action)]
    dist.broadcast_object_list(result, src=0)
    return result[0]


def _plan(request: Request, scratch: Path, once: _Once) -> tuple[list[Job], int]:
    """Find all that can be found wrong without the weights. Return the jobs to fold, and how many are bad."""
    require_libraries()
    files = once(partial(list_files, request.inputs))
    out, is_folder = once(partial(prepare_output, request.out, len(files)))
    planner = Planner(request.settings, out, is_folder, scratch)
    for file in files:
        once(partial(planner.read, file))
    jobs, failures = once(lambda: (_to_fold(planner.jobs, request.skip_done), planner.failures))
    if jobs:
        once(partial(check_weights, request.settings.weights))
    return jobs, failures


def _jobs_that_may_fit(request: Request, ranks: int, scratch: Path, once: _Once) -> tuple[list[Job], int]:
    """As ``_plan``, but on GPUs without the jobs that clearly cannot fit."""
    jobs, failures = _plan(request, scratch, once)
    while jobs:
        longest = once(partial(_checked, jobs.pop(), request.placement, ranks))
        if longest:
            return [*jobs, longest], failures
        failures += 1
    return jobs, failures


def _checked(job: Job, placement: Placement, ranks: int) -> Job | None:
    memory = forecast.gpu_memory()
    if memory is None or surely_fits(job, ranks, memory):
        return job
    report(f"Predicting the memory of {job.source}")
    found = forecast.apart(partial(forecast_job, job, placement, ranks, memory, searches_down=False))
    if found is None:
        return job
    if found.is_hopeless:
        complain(f"{job.source}: It cannot fit. {found.need} {found.remedy}")
        return None
    if not found.fits:
        complain(f"{job.source}: It may not fit. {found.need} {found.remedy}", "warning")
    return replace(job, advice=found.after_running_out())


def _to_fold(jobs: list[Job], skip_done: bool) -> list[Job]:
    """Smallest first: running out of memory ends the run, and so costs no job that would have fitted."""
    waiting = []
    for job in jobs:
        if skip_done and job.destination.holds(job.digest):
            report(f"Skipping {job.source}, which is done in {job.destination.structure()}")
        else:
            waiting.append(job)
    return sorted(waiting, key=lambda job: job.tokens)


def _fold_jobs(request: Request, jobs: list[Job], mesh: DeviceMesh, device: torch.device) -> int:
    """Load the model once, fold every job, and return how many failed."""
    weights, is_first = request.settings.weights, dist.get_rank() == 0
    if is_first:
        report(f"Loading {weights or 'the demo model'} on {counted(mesh.size(), 'rank')}")
    model = on_all_ranks(partial(load_model, weights, DTYPES[request.settings.dtype], torch.device("cpu")))
    place(without_chunks(model), device, **request.placement._asdict())
    st.prepare(model, mesh)
    failures = 0
    for job in jobs:
        try:
            fold_job(model, job, mesh, device)
        except FoldError as error:
            failures += 1
            if is_first:
                complain(f"{job.source}: {error}")
    if weights is None and is_first:
        report(DEMO_NOTICE)
    return failures


def _exit_status(failures: int, started: int) -> int:
    if failures > 1 or (failures and started):
        complain(f"{counted(failures, 'job')} could not be folded; the causes are above.")
    return int(failures > 0)


@contextmanager
def _drafts_removed(jobs: list[Job]) -> Iterator[None]:
    """A rank that is killed cannot do it for itself."""
    try:
        yield
    finally:
        for job in jobs:
            job.destination.remove_drafts()


@contextmanager
def _as_fold_error(kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kind as error:
        raise FoldError(str(error)) from None


@contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """Unwind instead of dying on the spot, so that the ranks and the drafts are gone by the time this process is."""
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
