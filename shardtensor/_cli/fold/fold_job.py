"""Fold one job on all ranks, and write and report it on the first."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardtensor._cli.fold.errors import complain, counted, on_first_rank, report
from shardtensor._cli.fold.jobs import Job
from shardtensor._cli.fold.outputs.files import Results
from shardtensor._cli.fold.outputs.summary import Provenance
from shardtensor._cli.fold.progress import show_progress
from shardtensor._cli.fold.run import Sample, fold_sharded
from shardtensor._cli.forecast import explaining_lack_of_memory
from shardtensor._tools.meter import Reading, high_water


def fold_job(model: Any, job: Job, mesh: DeviceMesh, device: torch.device) -> None:
    """Every rank calls it. A ``FoldError`` rises on all of them, and leaves them ready for the next job."""
    features = results = None
    progress: Any = nullcontext()
    if dist.get_rank() == 0:
        assembly, features = job.load()
        if model.msa_encoder is None and features["msa"].shape[1] > 1:
            warning = "these weights have no alignment encoder, so only the alignments' profiles are used."
            complain(f"{job.source}: {warning}", "warning")
            job = replace(job, warnings=(*job.warnings, warning))
        provenance = Provenance(job.source, job.name, job.settings, mesh.size(), job.digest, job.warnings)
        results = Results(job.destination, assembly, provenance)
        progress = show_progress(model, job.settings, assembly.tokens, assembly.atoms)
        size = f"{counted(assembly.tokens, 'token')} in {counted(len(assembly.chains), 'chain')}"
        report(f"Folding {job.source}: {size}")

    start = time.monotonic()
    with progress, high_water(device.type) as reading, explaining_lack_of_memory(model, job.advice):
        for sample in fold_sharded(model, features, mesh, job.settings):
            on_first_rank(partial(_keep, results, sample))
            del sample  # Its PAE matrix would outlive the next one's making.
    peaks: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(peaks, reading)
    on_first_rank(partial(_finish, results, job, peaks, device, time.monotonic() - start))


def _keep(results: Results | None, sample: Sample | None) -> None:
    assert results is not None and sample is not None
    results.add(*sample)


def _finish(results: Results | None, job: Job, peaks: Sequence[Reading], device: torch.device, seconds: float) -> None:
    assert results is not None
    best, flaws = results.write()
    interface = "" if best.iptm is None else f", ipTM {best.iptm:.3f}"
    print(f"Folded in {seconds:.1f} s: mean pLDDT {best.plddt.mean():.1f}, pTM {best.ptm:.3f}{interface}")
    meaning = "resident memory of the process" if device.type == "cpu" else f"tensors on the {device.type} device"
    print(f"Peak memory per rank ({meaning}, weights included):")
    for rank, reading in enumerate(peaks):
        total, added = (f"{size / 2**20:,.0f} MiB" for size in (reading.entry + reading.peak, reading.peak))
        print(f"  rank {rank}: {total}, of which the fold added {added}")
    report(f"Wrote {job.destination.structure()}; {job.destination.summary} lists all files")
    if flaws.warning:
        complain(f"{job.source}: {flaws.warning}", "warning")
