"""Whether a job fits on its GPUs and how many would hold it: for ``--dry-run``, and before a job starts."""

from __future__ import annotations

import argparse
import math
import multiprocessing
import traceback
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import nn

from shardtensor._cli.arguments import gigabytes
from shardtensor._job.startup import _accelerator
from shardtensor._tools.plan import Plan
from shardtensor._tools.workload import stages_of

OUT_OF_MEMORY = "Out of memory"

#: The share of a GPU that tensors can fill. The CUDA context, NCCL's buffers and fragmentation take the rest.
USABLE = 0.9
#: A plan may be this many times too high.
_ERROR = 1.15
_DEFAULT_MEMORY = 80e9
#: A plan takes longer with more ranks, so beyond these the count is extrapolated.
_MOST_PLANNED = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("will it fit?")
    group.add_argument(
        "--dry-run",
        action="store_true",
        help="on the CPU, predict the peak on each of --ranks GPUs and the fewest that hold it; exit with 1 if more",
    )
    group.add_argument(
        "--memory",
        type=gigabytes,
        metavar="GB",
        help="of each GPU, for --dry-run (default: 80)",
    )


def gpu_memory() -> float | None:
    if (device := _accelerator()) is None:
        return None
    return float(torch.get_device_module(device).get_device_properties(0).total_memory)


def _size(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def _gpus(count: int) -> str:
    return f"{count:,} GPU{'s' * (count != 1)}"


@dataclass(frozen=True)
class Forecast:
    plan: Plan
    #: Of each GPU.
    memory: float
    #: The fewest GPUs that hold the job, or None if no number does; and the peak on each.
    fewest: int | None
    peak_on_fewest: float

    @property
    def ranks(self) -> int:
        return math.prod(self.plan.mesh)

    @property
    def fits(self) -> bool:
        return self.plan.peak <= USABLE * self.memory

    @property
    def is_hopeless(self) -> bool:
        return self.plan.peak > _ERROR * self.memory

    @property
    def need(self) -> str:
        stage = f", in {self.plan.stage}" if self.plan.stage else ""
        each = "each of " * (self.ranks > 1)
        return f"The predicted peak is {_size(self.plan.peak)} on {each}{_gpus(self.ranks)}{stage}."

    @property
    def remedy(self) -> str:
        if self.fewest is None:
            return f"No number of GPUs of {_size(self.memory)} would do: each needs {_size(self.peak_on_fewest)}."
        about = "About " * (self.fewest > _MOST_PLANNED)
        return (
            f"{about}{_gpus(self.fewest)} of {_size(self.memory)} would do, with {_size(self.peak_on_fewest)} on each."
        )

    def after_running_out(self) -> str:
        if not self.fits:
            return self.remedy
        return f"{self.need} That should fit, so see whether other programs use the GPUs. Else try {2 * self.ranks}."

    def __str__(self) -> str:
        verdict = "fits" if self.fits else "does not fit"
        return "\n".join(
            [
                f"{self.need} Weights are {_size(self.plan.weights)} of that.",
                f"It {verdict} in {_size(self.memory)}, of which a tenth is left for CUDA, NCCL and fragmentation.",
                f"Fewest GPUs: {self.remedy}",
            ]
        )


def forecast(predict: Callable[[int], Plan], ranks: int, memory: float | None, searches_down: bool = True) -> Forecast:
    """``predict`` plans for a number of ranks. Without ``searches_down``, a job that fits takes only one plan."""
    memory = memory or _DEFAULT_MEMORY
    limit, plans, count = USABLE * memory, {}, ranks
    while count not in plans:
        with warnings.catch_warnings(action="ignore"):  # The job itself will give them.
            plans[count] = predict(count)
        fewest = min((each for each, plan in plans.items() if plan.peak <= limit), default=math.inf)
        too_few = max((each for each, plan in plans.items() if plan.peak > limit and each < fewest), default=0)
        whole, shared = _parts_of_peak(plans, count)
        if fewest == ranks and not searches_down:
            break
        if whole >= limit and fewest == math.inf:
            return Forecast(plans[ranks], memory, None, whole)
        needed = shared / (limit - whole) if whole < limit else math.inf
        count = int(min(max(math.ceil(min(needed, 2**31)), too_few + 1), fewest))
        if count > _MOST_PLANNED and count not in plans:
            return Forecast(plans[ranks], memory, count, whole + shared / count)
    return Forecast(plans[ranks], memory, count, plans[count].peak)


def _parts_of_peak(plans: dict[int, Plan], count: int) -> tuple[float, float]:
    """The bytes that every rank holds whole and those that the ranks share, by this plan and the nearest other."""
    plan, whole = plans[count], float(plans[count].weights)
    if others := plans.keys() - {count}:
        other = min(others, key=lambda each: abs(each - count))
        fitted = (plan.peak * count - plans[other].peak * other) / (count - other)
        # Meshes of other shapes need other buffers, which would mislead a fit through two close counts.
        whole = min(max(whole, fitted), plan.peak) if max(count, other) >= 1.5 * min(count, other) else whole
    return whole, (plan.peak - whole) * count


def apart(work: Callable[[], Forecast]) -> Forecast | None:
    """Make a forecast in a new process, since a plan cannot share one with a job. Its failure must not stop the job."""
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(work).result()
    except Exception as error:
        warnings.warn(f"The memory could not be predicted: {error}", RuntimeWarning, stacklevel=2)
        return None


def is_out_of_memory(error: BaseException) -> bool:
    """The CPU allocator's error has no class of its own."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


@contextmanager
def explaining_lack_of_memory(model: nn.Module, advice: str | None) -> Iterator[None]:
    """Note on such an error the outermost part of the model that was running. Notes travel between processes."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            names = {id(module): name for name, module in stages_of(model).items()}
            owners = (id(frame.f_locals.get("self")) for frame, _ in traceback.walk_tb(error.__traceback__))
            stage = next((names[owner] for owner in owners if owner in names), None)
            where = f" in {stage}" if stage else ""
            error.add_note(f"{OUT_OF_MEMORY}{where}. {advice or '--dry-run tells how many GPUs would do.'}")
        raise


def explanation_in(error: BaseException) -> str | None:
    return next((note for note in getattr(error, "__notes__", ()) if note.startswith(OUT_OF_MEMORY)), None)
