"""Measure time, peak memory and bytes sent, beside plain PyTorch and other libraries."""

from __future__ import annotations

import argparse
import fnmatch
import functools
import importlib
import importlib.util
import itertools
import math
import os
import platform
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import torch

from shardtensor._cli.arguments import UsageError, whole_number
from shardtensor._cli.bench import contenders
from shardtensor._cli.bench.contenders import CONTENDERS, OURS
from shardtensor._cli.bench.layers import HEAD_WIDTH
from shardtensor._cli.bench.measure import Job, Mesh, Result, Settings, measure_rates, operations, run_jobs, summary
from shardtensor._cli.bench.plots import draw_scaling
from shardtensor._cli.bench.report import Report, mesh_name
from shardtensor._cli.bench.workloads import DEFAULTS, TINY, WORKLOADS
from shardtensor._job.launcher import launch
from shardtensor._job.startup import _domain_shape, _find_job

T = TypeVar("T")

_positive = whole_number(1)
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
#: By device type: lengths, the pair's width, and the dtype. The lengths cut evenly, or DTensor could run nothing.
_DEFAULTS = {"cpu": ((40, 72, 104), 64, "fp32"), "cuda": ((248, 504, 760), 128, "bf16")}


def width_option(text: str) -> int:
    if _positive(text) % HEAD_WIDTH:
        raise argparse.ArgumentTypeError(f"expected a multiple of {HEAD_WIDTH}, not {text!r}")
    return int(text)


def _mesh(text: str) -> Mesh:
    if not re.fullmatch(r"[1-9]\d*(x[1-9]\d*)?", text):
        raise argparse.ArgumentTypeError(f"expected a number of ranks, or ROWSxCOLS such as 2x2, not {text!r}")
    sides = tuple(map(int, text.split("x")))
    return sides if sides[1:] else _domain_shape(sides[0], sides[0])


def _pattern(text: str) -> list[str]:
    if not (names := fnmatch.filter(WORKLOADS, text)):
        raise argparse.ArgumentTypeError(f"{text!r} matches none of: {', '.join(WORKLOADS)}")
    return names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("layers", nargs="*", type=_pattern, metavar="LAYER", help=f"names or patterns among: {', '.join(WORKLOADS)}")
    add("--device", choices=_DEFAULTS, help="default: cuda if there is a GPU")
    add("--mesh", nargs="+", type=_mesh, help="such as 2 or 2x3 (default: 2 and 2x2 on a CPU; 1, 2, 4 and all GPUs)")
    add("--length", nargs="+", type=_positive, help="tokens (default: 40 72 104 on a CPU, 248 504 760 on GPUs)")
    add("--width", type=width_option, help="channels of the pair (default: 64 on a CPU, 128 on GPUs)")
    add("--dtype", choices=DTYPES, help="default: fp32 on a CPU, bf16 on GPUs")
    add("--repeats", type=_positive, default=3, help="timed runs, of which the median counts (default: %(default)s)")
    add("--no-compile", action="store_true", help="leave out the rows for torch.compile")
    add("--no-peers", action="store_true", help="leave out DTensor, PhysicsNeMo and cuEquivariance")
    add("--out", type=Path, metavar="FOLDER", help="also write bench.md and scaling.png there")


def _applies(job: Job, lengths: Sequence[int], meshes: Sequence[Mesh]) -> bool:
    workload, is_longest = WORKLOADS[job.workload], job.length == max(lengths)
    if job.contender in (OURS, contenders.PLAIN):
        return True
    if job.contender == contenders.PLAIN_COMPILED:
        return workload.is_compiled and job.backward and is_longest
    if job.contender == contenders.COMPILED:
        # Each graph takes long to build, so there is one for each workload.
        mesh = next((mesh for mesh in meshes if mesh != (1,)), (1,))
        return workload.is_compiled and job.backward and is_longest and job.mesh == mesh
    if job.contender == contenders.CUEQUIVARIANCE:
        return is_longest and job.workload.startswith(("triangle", "pairformer"))
    if workload.is_op:
        return job.contender != contenders.WITHOUT_KERNELS
    return is_longest and job.contender != contenders.IN_CONTEXT


def _jobs(arguments: argparse.Namespace, lengths: Sequence[int], meshes: Sequence[Mesh], device: str) -> list[Job]:
    names = [name for name, contender in CONTENDERS.items() if contender.is_available(device)]
    names = [name for name in names if name.startswith((OURS, contenders.PLAIN)) or not arguments.no_peers]
    names = [
        name
        for name in names
        if name not in (contenders.COMPILED, contenders.PLAIN_COMPILED) or not arguments.no_compile
    ]
    jobs = (
        Job(workload, length, backward, name, mesh)
        for workload in dict.fromkeys(itertools.chain(*arguments.layers)) or DEFAULTS
        for length in ([TINY] if WORKLOADS[workload].is_op else lengths)
        for backward in (False, True)
        for name in names
        for mesh in (meshes if CONTENDERS[name].is_sharded else [(1,)])
    )
    return [job for job in jobs if _applies(job, lengths, meshes)]


def _on_ranks(function: Callable[[], T], mesh: Mesh) -> T:
    return function() if _find_job().size > 1 else launch(function, math.prod(mesh))[0]


def results_of(jobs: Sequence[Job], settings: Settings) -> dict[Job, Result]:
    """Run the jobs. If the ranks die, as they may for want of memory, each half of the jobs gets new ones."""
    try:
        return dict(zip(jobs, _on_ranks(functools.partial(run_jobs, jobs, settings), jobs[0].mesh), strict=True))
    except Exception as error:
        if _find_job().size > 1:
            raise
        if len(jobs) == 1:
            return {jobs[0]: Result(failure=summary(error))}
    return results_of(jobs[: len(jobs) // 2], settings) | results_of(jobs[len(jobs) // 2 :], settings)


def hardware(device: str) -> str:
    if device == "cuda":
        return f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()} on this node"
    name = platform.processor() or platform.machine()
    with suppress(OSError, TypeError):
        name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]  # type: ignore[index]
    return f"{name}, {os.cpu_count()} cores, one thread per rank"


def _meshes(asked: Sequence[Mesh] | None, device: str) -> list[Mesh]:
    started, gpus = _find_job().size, torch.cuda.device_count()
    counts = [started] if started > 1 else [2, 4] if device == "cpu" else [n for n in (1, 2, 4, gpus) if n <= gpus]
    meshes = list(dict.fromkeys(asked or [_domain_shape(count, count) for count in counts]))
    for mesh in meshes:
        if started > 1 and math.prod(mesh) != started:
            raise UsageError(f"--mesh {mesh_name(mesh)} does not match the {started} ranks that were started")
        if started == 1 and device == "cuda" and math.prod(mesh) > gpus:
            raise UsageError(f"--mesh {mesh_name(mesh)} needs {math.prod(mesh)} GPUs, and there are {gpus}")
    return meshes


def chosen_device(asked: str | None) -> str:
    """The device type, made ready for measuring."""
    if asked == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if asked not in (None, device):
        raise UsageError("--device cuda was asked for, but torch finds no GPU")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    if device == "cpu":
        with torch.profiler.profile():  # The profiler complains if it first starts in a forked rank.
            pass
    return device


def _check_needs(arguments: argparse.Namespace) -> None:
    needs_boltz = any(name.startswith("boltz") for name in itertools.chain(*arguments.layers))
    if needs_boltz and not importlib.util.find_spec("boltz"):
        raise UsageError("the boltz_* layers need Boltz: pip install boltz")
    if arguments.out:
        if not importlib.util.find_spec("matplotlib"):
            raise UsageError("--out needs matplotlib for its plots: pip install matplotlib")
        try:
            arguments.out.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"--out must be a folder: {error}") from None


def run(arguments: argparse.Namespace) -> int:
    """Print the report. The status is 1 if this library failed a job or gave a wrong answer."""
    device = chosen_device(arguments.device)
    _check_needs(arguments)
    meshes = _meshes(arguments.mesh, device)
    lengths, width, dtype = _DEFAULTS[device]
    lengths, width, dtype = arguments.length or lengths, arguments.width or width, arguments.dtype or dtype
    settings, is_first = Settings(width, DTYPES[dtype], arguments.repeats), _find_job().rank == 0
    jobs = _jobs(arguments, list(dict.fromkeys(lengths)), meshes, device)
    counts = {job: operations(job, settings) for job in jobs if job.contender == OURS}
    rates = {mesh: _on_ranks(functools.partial(measure_rates, mesh, settings), mesh) for mesh in meshes}
    results: dict[Job, Result] = {}
    for contender, mesh in dict.fromkeys((job.contender, job.mesh) for job in jobs):
        if is_first:
            print(f"Measuring {contender} on mesh {mesh_name(mesh)}", file=sys.stderr, flush=True)
        results |= results_of([job for job in jobs if (job.contender, job.mesh) == (contender, mesh)], settings)
    report = Report({job: results[job] for job in jobs}, rates, counts)
    if is_first:
        text = f"{hardware(device)}; torch {torch.__version__}; {dtype}; {width} pair channels.\n\n{report.markdown()}"
        print(text)
        if arguments.out:
            (arguments.out / "bench.md").write_text(text, encoding="utf-8")
            draw_scaling(report, arguments.out / "scaling.png")
    return int(any(report.fault(job) for job in jobs if job.contender.startswith(OURS)))
