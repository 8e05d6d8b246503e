"""The steps of ``shardtensor fold``: check, start the ranks or join them, fold, write, report."""

from __future__ import annotations

import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import shardtensor as st
from shardtensor._cli.fold import memory
from shardtensor._cli.fold.errors import FoldError, on_all_ranks, require_libraries
from shardtensor._cli.fold.fasta import Chain, looks_like_dna, read_fasta
from shardtensor._cli.fold.model import DEMO_NOTICE, check_weights, load_model
from shardtensor._cli.fold.outputs import check_output, picture_path, write_outputs
from shardtensor._cli.fold.placement import place
from shardtensor._cli.fold.prediction import Prediction
from shardtensor._cli.fold.progress import show_progress
from shardtensor._cli.fold.run import fold_sharded
from shardtensor._job.launcher import _check_ranks, launch
from shardtensor._job.startup import Meshes, _accelerator, _find_job, init_meshes


@dataclass(frozen=True)
class Request:
    fasta: Path
    out: Path
    ranks: int | None
    weights: str | None  # None for the demo model
    dtype: torch.dtype
    seed: int
    samples: int | None
    offload_lm: bool
    shard_lm: bool


@dataclass(frozen=True)
class _Result:
    prediction: Prediction
    peaks: list[memory.Peak]
    seconds: float


def fold(request: Request) -> int:
    """Carry out the request, and return the exit status."""
    job = _find_job()
    try:
        if job.has_launcher:
            return _fold_in_job(request, job.size)
        _fold_locally(request)
        return 0
    except (FoldError, ChildProcessError, dist.DistNetworkError) as error:
        _complain(error)
    except (RuntimeError, MemoryError) as error:
        # The CPU allocator's error has no class of its own.
        if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "can't allocate memory" not in str(error):
            raise
        cause = str(error).partition("\n")[0]
        advice = "Try more ranks, --dtype bf16, --offload-lm, --shard-lm or --samples 1."
        _complain(f"Out of memory. {advice} ({cause or type(error).__name__})")
    return 1


def _fold_locally(request: Request) -> None:
    ranks = request.ranks or (torch.accelerator.device_count() if _accelerator() else 1)
    with _as_fold_error(ValueError):
        _check_ranks(ranks)
    chains = _check(request, ranks)
    with _exit_on_sigterm():
        result = launch(partial(_fold_on_new_rank, request, chains), ranks)[0]
    _finish(request, chains, result)


def _fold_on_new_rank(request: Request, chains: list[Chain]) -> _Result | None:
    return _fold_on_rank(request, chains, init_meshes(dist.get_world_size()))


def _fold_in_job(request: Request, ranks: int) -> int:
    """As one of the ranks that torchrun or srun started. Only rank 0 needs to see the input and the output folder."""
    with _as_fold_error(ValueError):
        meshes = init_meshes(ranks)
    first = dist.get_rank() == 0
    try:
        if request.ranks not in (None, ranks):
            raise FoldError(f"--ranks is {request.ranks}, but torchrun or srun started {ranks}. Leave --ranks out.")
        on_all_ranks(require_libraries)
        chains = [on_all_ranks(lambda: _check(request, ranks) if first else [])]
        dist.broadcast_object_list(chains, src=0)
        result = _fold_on_rank(request, chains[0], meshes)
        on_all_ranks(lambda: _finish(request, chains[0], result))
    except FoldError as error:
        if first:
            _complain(error)
        dist.barrier()  # torchrun ends every rank as soon as one fails, and could cut the message off
        return 1
    return 0


def _check(request: Request, ranks: int) -> list[Chain]:
    """All that can be found wrong without the weights, cheapest first."""
    chains = read_fasta(request.fasta)
    check_output(request.out)
    require_libraries()
    check_weights(request.weights)
    for chain in chains:
        if looks_like_dna(chain.sequence):
            print(f"shardtensor: warning: chain {chain.name} looks like DNA, but is read as protein", file=sys.stderr)
    size = f"{_count(sum(len(chain.sequence) for chain in chains), 'residue')} in {_count(len(chains), 'chain')}"
    print(f"Folding {size} on {_count(ranks, 'rank')} with {request.weights or 'the demo model'}", flush=True)
    return chains


def _fold_on_rank(request: Request, chains: list[Chain], meshes: Meshes) -> _Result | None:
    model = on_all_ranks(partial(load_model, request.weights, request.dtype, torch.device("cpu")))
    place(model, meshes.device, offload_lm=request.offload_lm, shard_lm=request.shard_lm)
    # A job's domain of one rank would draw torch's own random numbers, and so give another structure for the seed.
    mesh = meshes.domain if meshes.domain.size() > 1 else dist.init_device_mesh(meshes.device.type, (1,))
    st.prepare(model, mesh)
    meter, start = memory.MemoryMeter(meshes.device), time.monotonic()
    with show_progress(model) if dist.get_rank() == 0 else nullcontext():
        prediction = fold_sharded(model, chains, mesh, request.seed, request.samples)
    peaks: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(peaks, meter.read())
    return None if prediction is None else _Result(prediction, peaks, time.monotonic() - start)


def _finish(request: Request, chains: list[Chain], result: _Result | None) -> None:
    if result is None:  # on every rank but the first
        return
    prediction = result.prediction
    write_outputs(request.out, chains, prediction, request.weights, request.seed)
    interface = "" if prediction.iptm is None else f", ipTM {prediction.iptm:.3f}"
    scores = f"mean pLDDT {prediction.atom_plddt.mean():.1f}, pTM {prediction.ptm:.3f}{interface}"
    print(f"Folded in {result.seconds:.1f} s: {scores}")
    print(memory.describe(result.peaks))
    print(f"Wrote {request.out} and {picture_path(request.out)}", flush=True)
    if request.weights is None:
        print(DEMO_NOTICE, flush=True)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _complain(message: object) -> None:
    print(f"shardtensor: error: {message}", file=sys.stderr, flush=True)


@contextmanager
def _as_fold_error(kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kind as error:
        raise FoldError(str(error)) from None


@contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """Unwind instead of dying on the spot, so that the ranks are gone by the time this process is."""
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
