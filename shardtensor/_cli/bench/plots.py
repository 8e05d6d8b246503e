"""Time, memory and traffic against length, for each layer and mesh."""

from __future__ import annotations

from pathlib import Path

from shardtensor._cli.bench.contenders import OURS, PLAIN
from shardtensor._cli.bench.report import Report, mesh_name
from shardtensor._cli.bench.workloads import WORKLOADS

#: A result's field -> its axis label and unit.
_PANELS = {"seconds": ("Time (ms)", 1e-3), "peak": ("Peak per rank (MiB)", 2**20), "sent": ("Sent (MiB)", 2**20)}


def draw_scaling(report: Report, path: Path) -> None:
    """Plot the jobs that include backward. It needs matplotlib."""
    from matplotlib.figure import Figure

    jobs = [job for job in report.results if job.backward and job.contender in (OURS, PLAIN) and not report.fault(job)]
    names = [name for name in dict.fromkeys(job.workload for job in jobs) if not WORKLOADS[name].is_op]
    lines = list(dict.fromkeys((job.contender, job.mesh) for job in jobs))
    figure = Figure(figsize=(1 + 2.2 * max(len(names), 2), 6.5), layout="constrained")
    grid = figure.subplots(len(_PANELS), max(len(names), 1), sharex=True, squeeze=False)
    for row, (field, (label, unit)) in zip(grid, _PANELS.items(), strict=True):
        row[0].set_ylabel(label)
        for axes, name in zip(row, names, strict=False):
            for color, (contender, mesh) in enumerate(lines):
                own = (job for job in jobs if (job.workload, job.contender, job.mesh) == (name, contender, mesh))
                points = sorted((job.length, value) for job in own if (value := getattr(report.results[job], field)))
                legend = "plain PyTorch" if contender == PLAIN else f"mesh {mesh_name(mesh)}"
                axes.plot([x for x, _ in points], [y / unit for _, y in points], "o-", color=f"C{color}", label=legend)
            axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    for top, bottom, name in zip(grid[0], grid[-1], names, strict=False):
        top.set_title(name.replace("_", " "), fontsize="medium")
        bottom.set_xlabel("Tokens")
    figure.legend(*grid[0][0].get_legend_handles_labels(), loc="outside lower center", ncols=max(len(lines), 1))
    figure.suptitle("Forward and backward")
    figure.savefig(path, dpi=90)
