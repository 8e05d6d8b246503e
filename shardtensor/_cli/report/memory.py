"""Peak memory as ``plan`` predicts it, and the longest input that fits as it is measured."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn

from shardtensor._cli.bench.contenders import Ready
from shardtensor._cli.bench.measure import Job, Settings, peak_of, run_pass, set_up, start, with_gradients
from shardtensor._cli.bench.workloads import WORKLOADS, inputs_of
from shardtensor._tools.plan import plan

#: Each may cost a compilation.
_TRIES = 5
#: The search ends at a length that uses this share of the memory, and aims between that and all of it.
_FULL_ENOUGH = 0.94


def predicted_peak(job: Job, settings: Settings) -> int:
    """Above the inputs and weights, as the benchmark counts it."""
    with torch.device("meta"):
        module, inputs = set_up(job, settings, torch.device("meta"))

    def sample(length: int) -> dict[str, Tensor]:
        made = inputs_of(WORKLOADS[job.workload], length, settings.width, settings.dtype)
        return {name: tensor for name, (tensor, _) in made.items()}

    def step(model: nn.Module, given: dict[str, Tensor]) -> Any:
        with torch.set_grad_enabled(job.backward):
            return run_pass(job, model, with_gradients(job, Ready(model, list(given.values()))))

    dims, ranks = {name: dims for name, (_, dims) in inputs.items()}, job.mesh if job.mesh[1:] else job.mesh[0]
    found = plan(module, sample, dims, length=job.length, ranks=ranks, step=step)  # type: ignore[arg-type]
    return found.peak - found.weights - found.inputs


def longest_input(job: Job, settings: Settings, memory: int) -> tuple[int, int]:
    """The longest length that ran in this many bytes on each rank, and its peak. The job's length is tried first."""
    mesh, device = start(job.mesh)
    peaks: dict[int, int] = {}
    length, too_long = job.length, math.inf
    for _ in range(_TRIES):
        try:
            peaks[length] = peak = peak_of(job._replace(length=length), settings, mesh, device)
        except torch.OutOfMemoryError:
            length, too_long = length * 3 // 4, length
            continue
        # Layers grow with the square or the cube. Until that is known, the guess errs on the short side.
        power = 3.0 if peak < memory else 2.0
        if len(peaks) > 1:
            earlier = list(peaks)[-2]
            power = min(max(math.log(peak / peaks[earlier], length / earlier), 1.5), 3.0)
        aim = memory * (1 + _FULL_ENOUGH) / 2
        length = int(min(length * (aim / peak) ** (1 / power), too_long - 1))
        if _FULL_ENOUGH * memory <= peak <= memory or length in peaks or not length:
            break
    return max(((length, peak) for length, peak in peaks.items() if peak <= memory), default=(0, 0))
