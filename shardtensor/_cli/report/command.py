"""Check the answers, the kernels and a pair tensor past 2^31 elements, and measure time, memory and the longest input.

It needs no model and no network, and stops at its time limit with what it has.
"""

from __future__ import annotations

import argparse
import functools
import math
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import torch

from shardtensor._base.errors import format_bytes
from shardtensor._cli.arguments import UsageError, whole_number
from shardtensor._cli.bench import command as bench
from shardtensor._cli.bench.contenders import CONTENDERS, CUEQUIVARIANCE, OURS, PLAIN, PLAIN_COMPILED, WITHOUT_KERNELS
from shardtensor._cli.bench.measure import Job, Mesh, Settings, measure_rates, operations, summary
from shardtensor._cli.bench.report import Report, job_name, mesh_name, table
from shardtensor._cli.doctor import machine
from shardtensor._cli.doctor.machine import FAILED, Finding
from shardtensor._cli.report import memory, parity
from shardtensor._job.launcher import launch
from shardtensor._job.startup import _find_job, _mesh_shape

_positive = whole_number(1)
_LAYERS = ("triangle_multiplication", "triangle_attention", "pairformer")
#: By device type. On a GPU, the long pair tensor has over 2^31 elements.
_DEFAULTS = {
    "cpu": {"length": 131, "long": 131, "width": 32, "megabytes": 64, "dtype": "fp32"},
    "cuda": {"length": 1024, "long": 4131, "width": 128, "megabytes": 16384, "dtype": "bf16"},
}
#: Odd, and long enough to stream.
_PARITY_LENGTH = 211


class _OutOfTime(BaseException):
    """No step takes it for a failure of its own."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add(name: str, text: str, **options: object) -> None:
        cpu, cuda = (each[name] for each in _DEFAULTS.values())
        parser.add_argument(f"--{name}", help=f"{text} (default: {cuda} on GPUs, {cpu} on a CPU)", **options)  # type: ignore[arg-type]

    parser.add_argument("--device", choices=_DEFAULTS, help="default: cuda if there is a GPU")
    parser.add_argument("--ranks", type=_positive, help="beside one rank alone (default: all GPUs, or 2 on a CPU)")
    add("length", "tokens of the timed layers", type=_positive)
    add("long", "tokens of the long input", type=_positive)
    add("width", "channels of the pair", type=bench.width_option)
    add("dtype", "of weights and inputs", choices=bench.DTYPES)
    add("megabytes", "MiB for each rank, in which to fit the longest input", type=_positive)
    parser.add_argument("--seconds", type=_positive, default=450, help="the time limit (default: %(default)s)")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--out", type=Path, metavar="FILE", help="also write the report there")


class _Run:
    """The steps, and what they have found so far."""

    def __init__(self, arguments: argparse.Namespace, ranks: int, device: str) -> None:
        self.arguments, self.device = arguments, device
        self.settings = Settings(arguments.width, bench.DTYPES[arguments.dtype], repeats=3)
        self.meshes = list(dict.fromkeys([(1,), _mesh_shape(ranks)]))
        self.findings: list[Finding] = []
        self.timed = Report({}, {}, {})
        self.peaks: list[list[str]] = []
        self.longest: list[list[str]] = []

    def steps(self) -> Iterator[tuple[str, Callable[[], None]]]:
        """What matters most comes first."""
        yield "the machine, the kernels and the layers' answers", self._check
        yield "the long input", self._check_long_input
        others = [CUEQUIVARIANCE, WITHOUT_KERNELS, *[PLAIN_COMPILED] * (not self.arguments.no_compile)]
        for name in (name for name in (PLAIN, OURS, *others) if CONTENDERS[name].is_available(self.device)):
            for mesh in self.meshes if name == OURS else self.meshes[:1]:
                yield f"the time of {name} on mesh {mesh_name(mesh)}", functools.partial(self._time, name, mesh)
                if name != WITHOUT_KERNELS:
                    search = functools.partial(self._search, name, mesh)
                    yield f"the longest input of {name} on mesh {mesh_name(mesh)}", search
            if name == OURS:
                yield "the predictions of plan", self._predict

    def _check(self) -> None:
        check = functools.partial(parity.machine_and_layers, min(_PARITY_LENGTH, self.arguments.length), self.settings)
        self.findings += launch(check, math.prod(self.meshes[-1]))[0]

    def _check_long_input(self) -> None:
        self.findings += launch(functools.partial(parity.long_input, self.arguments.long, self.settings), 1)[0]

    def _time(self, name: str, mesh: Mesh) -> None:
        jobs = [Job(layer, self.arguments.length, back, name, mesh) for layer in _LAYERS for back in (False, True)]
        if name == OURS:
            self.timed.rates[mesh] = launch(functools.partial(measure_rates, mesh, self.settings), math.prod(mesh))[0]
            self.timed.operations |= {job: operations(job, self.settings) for job in jobs}
        self.timed.results |= bench.results_of(jobs, self.settings)

    def _search(self, name: str, mesh: Mesh) -> None:
        job = Job(_LAYERS[-1], self.arguments.length, False, name, mesh)
        search = functools.partial(memory.longest_input, job, self.settings, self.arguments.megabytes * 2**20)
        try:
            length, peak = launch(search, math.prod(mesh))[0]
        except Exception as error:
            if name == OURS:
                raise
            self.longest.append([name, mesh_name(mesh), summary(error), ""])
        else:
            self.longest.append(
                [name, mesh_name(mesh), *([f"{length:,}", format_bytes(peak)] if length else ["none", ""])]
            )

    def _predict(self) -> None:
        for job, result in self.timed.results.items():
            if job.contender == OURS and result.peak:
                planned = memory.predicted_peak(job, self.settings)
                figures = format_bytes(result.peak), format_bytes(planned), f"{result.peak / planned:.2f}"
                self.peaks.append([*job_name(job), *figures])

    def has_failed(self) -> bool:
        ours = (job for job in self.timed.results if job.contender.startswith(OURS))
        return any(finding.status == FAILED for finding in self.findings) or any(map(self.timed.fault, ours))

    def markdown(self) -> str:
        checks = table(
            "Checks",
            "Layers are compared with plain PyTorch, forward and backward, as a share of the largest value.",
            ["Check", "Status", "Detail"],
            (
                [check, status, " ".join(f"{detail} {remedy}".split())]
                for check, status, detail, remedy in self.findings
            ),
        )
        peaks = table(
            "Peak memory beside the plan",
            f"On the worst rank, above the inputs and weights, at {self.arguments.length:,} tokens.",
            ["Layer", "Pass", "Mesh", "Measured", "Planned", "Measured / planned"],
            self.peaks,
        )
        longest = table(
            "The longest input",
            f"The longest that was run through one pairformer layer, forward, in {self.arguments.megabytes:,} MiB of "
            "tensors on each rank, inputs included.",
            ["Run by", "Mesh", "Tokens", "Peak"],
            self.longest,
        )
        settings = f"{self.arguments.dtype}; {self.settings.width} pair channels"
        head = f"{bench.hardware(self.device)}; {machine.versions()}; {settings}."
        return "\n".join([head, "", *checks, self.timed.markdown(), *peaks, *longest])


def _stop(*_: object) -> None:
    raise _OutOfTime


def run(arguments: argparse.Namespace) -> int:
    """Print the report. The status is 1 if a check failed, or if this library failed a job or gave a wrong answer."""
    if _find_job().size > 1:
        raise UsageError("report starts its own ranks, so run it without torchrun or srun")
    device = bench.chosen_device(arguments.device)
    ranks = arguments.ranks or (torch.cuda.device_count() if device == "cuda" else 2)
    if device == "cuda" and ranks > torch.cuda.device_count():
        raise UsageError(f"--ranks {ranks} needs as many GPUs, and there are {torch.cuda.device_count()}")
    if arguments.out:
        try:
            arguments.out.touch()
        except OSError as error:
            raise UsageError(f"--out must be a file: {error}") from None
    vars(arguments).update({name: getattr(arguments, name) or value for name, value in _DEFAULTS[device].items()})
    report = _Run(arguments, ranks, device)
    waiting = dict(report.steps())
    signal.signal(signal.SIGALRM, _stop)
    with suppress(_OutOfTime):
        signal.alarm(arguments.seconds)
        for title, step in list(waiting.items()):
            print(f"Finding {title}", file=sys.stderr, flush=True)
            try:
                step()
            except Exception as error:
                report.findings.append(Finding(title, FAILED, summary(error)))
            del waiting[title]
        signal.alarm(0)
    text = report.markdown()
    if waiting:
        text += f"\nThe {arguments.seconds} seconds ran out before: {'; '.join(waiting)}. Give more with --seconds.\n"
    print(text)
    if arguments.out:
        arguments.out.write_text(text, encoding="utf-8")
    return int(report.has_failed())
