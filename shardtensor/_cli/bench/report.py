"""The results as Markdown tables, with their ratios and floors."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from shardtensor._cli.bench.contenders import CONTENDERS, OURS, PLAIN
from shardtensor._cli.bench.measure import Job, Mesh, Rates, Result
from shardtensor._cli.bench.workloads import WORKLOADS

#: The digests of right answers differ by less than this, in any dtype.
_TOLERANCE = 0.02
_MIB = 2**20


def mesh_name(mesh: Mesh) -> str:
    return "x".join(map(str, mesh))


def _figure(value: float | None, unit: float = 1) -> str:
    if value is None:
        return ""
    return f"{value / unit:.{2 if value < 10 * unit else 1 if value < 100 * unit else 0}f}"


def _ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top is not None and bottom else None


def table(title: str, caption: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    lines = ["| " + " | ".join(cell.replace("|", "/") for cell in row) + " |" for row in rows]
    head = ["| " + " | ".join(header) + " |", "|---" * len(header) + "|"]
    return [f"## {title}", "", caption, "", *head, *lines, ""] if lines else []


def job_name(job: Job) -> list[str]:
    return [job.workload, "with backward" if job.backward else "forward", mesh_name(job.mesh)]


@dataclass
class Report:
    results: dict[Job, Result]
    rates: dict[Mesh, Rates]
    #: For each job of this library's.
    operations: dict[Job, int]

    def beside(self, job: Job, contender: str) -> Result:
        mesh = job.mesh if CONTENDERS[contender].is_sharded else (1,)
        return self.results.get(job._replace(contender=contender, mesh=mesh), Result())

    def fault(self, job: Job) -> str | None:
        ours, expected = self.results[job], self.beside(job, PLAIN).digest
        if ours.failure or ours.digest is None or expected is None:
            return ours.failure
        return None if math.isclose(ours.digest, expected, rel_tol=_TOLERANCE) else "Its answer is wrong."

    def speed_up(self, job: Job) -> float | None:
        return _ratio(self.beside(job, PLAIN).seconds, self.results[job].seconds)

    def floor(self, job: Job) -> float | None:
        """The seconds that the operations or the bytes need, whichever is more."""
        rates = self.rates[job.mesh]
        computing = self.operations[job] / math.prod(job.mesh) / rates.operations
        return max(computing, _ratio(self.results[job].sent, rates.bytes) or 0) or None

    def _jobs(self, is_op: bool) -> list[Job]:
        return [job for job in self.results if WORKLOADS[job.workload].is_op == is_op and not self.fault(job)]

    def _layer(self, job: Job) -> list[str]:
        ours, plain = self.results[job], self.beside(job, PLAIN)
        share = _ratio(ours.peak and ours.peak * math.prod(job.mesh), plain.peak)
        times = _figure(ours.seconds, 1e-3), _figure(self.speed_up(job)), _figure(_ratio(ours.seconds, self.floor(job)))
        return [*job_name(job), *times, _figure(ours.peak, _MIB), _figure(share), _figure(ours.sent, _MIB)]

    def _other(self, job: Job) -> list[str]:
        theirs, ours = self.results[job], self.beside(job, OURS)
        pairs = (theirs.seconds, ours.seconds), (theirs.peak, ours.peak), (theirs.sent, ours.sent)
        ratios = (_figure(_ratio(*pair)) for pair in pairs)
        figures = _figure(theirs.seconds, 1e-3), _figure(theirs.peak, _MIB), _figure(theirs.sent, _MIB)
        return [*job_name(job), job.contender, *figures, *ratios]

    def _layers(self, length: int) -> list[str]:
        jobs = [job for job in self._jobs(is_op=False) if job.length == length]
        return table(
            f"Layers at {length} tokens",
            "Speed-up is over plain PyTorch on one rank. Share is the ranks times the peak, over its peak.",
            ["Layer", "Pass", "Mesh", "ms", "Speed-up", "Time / floor", "Peak MiB", "Share", "Sent MiB"],
            (self._layer(job) for job in jobs if job.contender == OURS),
        ) + table(
            f"Others at {length} tokens",
            "The last three columns are ratios to eager shardtensor on the same mesh.",
            ["Layer", "Pass", "Mesh", "Run by", "ms", "Peak MiB", "Sent MiB", "Time", "Peak", "Sent"],
            (self._other(job) for job in jobs if job.contender not in (OURS, PLAIN)),
        )

    def _ops(self) -> list[str]:
        jobs = self._jobs(is_op=True)
        names = [name for name in CONTENDERS if any(job.contender == name for job in jobs)]

        def row(job: Job) -> list[str]:
            ratio = _ratio(self.results[job].seconds, self.beside(job, "DTensor").seconds)
            return [*job_name(job), *(_figure(self.beside(job, name).seconds, 1e-6) for name in names), _figure(ratio)]

        return table(
            "Overhead of one op",
            "Microseconds per call, on tiny tensors.",
            ["Op", "Pass", "Mesh", *names, "shardtensor / DTensor"],
            (row(job) for job in jobs if job.contender == OURS),
        )

    def _faults(self) -> list[str]:
        first: dict[tuple[str, str, str], str] = {}
        for job in self.results:
            if fault := self.fault(job):
                first.setdefault((job.workload, job.contender, mesh_name(job.mesh)), fault)
        rows = ([*key, fault] for key, fault in first.items())
        return table("Failures", "Each in at least one pass and length.", ["Layer", "Run by", "Mesh", "Why"], rows)

    def markdown(self) -> str:
        rates = table(
            "Floors",
            "Measured per rank while all ranks work. A layer's floor is its operations or its bytes over these rates, "
            "whichever takes longer.",
            ["Mesh", "Matmul GFLOP/s", "All-to-all GB/s"],
            ([mesh_name(mesh), *(_figure(rate, 1e9) for rate in each)] for mesh, each in self.rates.items()),
        )
        lengths = sorted({job.length for job in self._jobs(is_op=False)}, reverse=True)
        layers = (line for length in lengths for line in self._layers(length))
        return "\n".join([*rates, *layers, *self._ops(), *self._faults()])
