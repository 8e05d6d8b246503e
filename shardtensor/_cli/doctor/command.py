"""Check the versions and devices, test and time each collective, and run the kernels' self-checks.

Runs alone, or under torchrun or srun to check a whole job.
"""

from __future__ import annotations

import argparse
import functools
import socket
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

import shard_utils
from shardtensor._cli.arguments import whole_number
from shardtensor._cli.doctor import machine
from shardtensor._cli.doctor.collectives import TRIALS, try_collective
from shardtensor._cli.doctor.machine import FAILED, OK, WARNING, Finding
from shardtensor._cli.doctor.remedies import remedy_for
from shardtensor._collectives.signatures import name_ranks
from shardtensor._job.launcher import launch
from shardtensor._job.startup import Meshes, _accelerator, _find_job, init_meshes
from shardtensor._job.watch import watchdog
from shardtensor._tools.verify import verify

T = TypeVar("T")

_KERNEL_REMEDY = "The library uses PyTorch in its place, which is right but slower. Reinstall it to match this torch."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ranks",
        type=whole_number(1),
        metavar="N",
        help="processes to start when alone (default: one per GPU, else 2)",
    )
    parser.add_argument(
        "--megabytes", type=whole_number(1), metavar="M", help="per rank and collective (default: 256 on GPUs, else 4)"
    )
    parser.add_argument(
        "--timeout", type=whole_number(1), default=120, metavar="S", help="for each step (default: %(default)s seconds)"
    )


def run(arguments: argparse.Namespace) -> int:
    job = _find_job()
    examine = functools.partial(_examine, arguments.megabytes, arguments.timeout)
    if job.rank == 0:  # Now, as the ranks may never meet.
        _show(Finding("versions", OK, machine.versions()))
        _show(Finding("variables", OK, machine.variables() or "none set"))
    try:
        if job.has_launcher:
            return examine()
        return max(launch(examine, arguments.ranks or (torch.accelerator.device_count() if _accelerator() else 2)))
    except (RuntimeError, ValueError, OSError) as error:
        message = str(watchdog.explain(error)).strip()
        for hazard in machine.hazards():
            _show(hazard)
        cause = message.partition("\nException raised from")[0]  # A C++ stack follows.
        _show(Finding(f"rank {job.rank}" if job.has_launcher else "ranks", FAILED, cause, remedy_for(cause)))
        return 1


def _show(finding: Finding) -> None:
    text = "\n".join([finding.detail, *[f"Remedy: {finding.remedy}"] * bool(finding.remedy)])
    print(f"{finding.status:8}{finding.check:16}" + text.replace("\n", "\n" + " " * 24), flush=True)


def _examine(megabytes: int | None, timeout: int) -> int:
    meshes, failures = init_meshes(_find_job().size, timeout=timeout), 0
    for finding in findings(meshes, megabytes):
        failures += finding.status == FAILED
        if dist.get_rank() == 0:
            _show(finding)
    if dist.get_rank() == 0:
        print(f"{failures} check{'s' * (failures > 1)} failed." if failures else "No check failed.", flush=True)
    dist.barrier()  # torchrun ends every rank as soon as one fails, and could cut the report off
    return min(failures, 1)


def _by_value(*ours: T) -> dict[T, list[int]]:
    """Each value that any rank has, with those ranks."""
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, ours)
    ranks: dict[T, list[int]] = {}
    for rank, values in enumerate(everyone):
        for value in values:
            ranks.setdefault(value, []).append(rank)
    return ranks


def findings(meshes: Meshes, megabytes: int | None = None) -> Iterator[Finding]:
    """The findings of all ranks. Every rank gets the same."""
    device = meshes.device
    nbytes = (megabytes or (4 if device.type == "cpu" else 256)) * 10**6
    for (host, kind), ranks in _by_value((socket.gethostname(), machine.describe_device(device))).items():
        yield Finding("devices", OK, f"{name_ranks(ranks)} on {host}: {kind}, over {dist.get_backend()}")
    if len(versions := _by_value(machine.versions())) > 1:
        detail = "\n".join(f"{name_ranks(ranks)}: {found}" for found, ranks in versions.items())
        yield Finding("same versions", WARNING, detail, "Install the same packages on every node.")
    for hazard, ranks in _by_value(*machine.hazards()).items():
        yield hazard._replace(detail=f"{name_ranks(ranks)}: {hazard.detail}")
    for name in TRIALS:
        results = _by_value(try_collective(name, nbytes, device))
        if wrong := [rank for (count, _), ranks in results.items() if count for rank in ranks]:
            remedy = (
                "Do not use these nodes. NCCL_P2P_DISABLE=1 or NCCL_IB_DISABLE=1 may tell which link corrupts data."
            )
            yield Finding(name, FAILED, f"wrong values on {name_ranks(wrong)}", remedy)
        else:
            speed = f"{min(speed for _, speed in results) / 1e9:.2f} GB/s on the slowest rank, for {nbytes / 1e6:g} MB"
            yield Finding(name, OK, speed if dist.get_world_size() > 1 else "one rank, so nothing is sent")
    yield _triangle_product(meshes)
    kernels = (
        (f"{check.kernel} by {check.backend} in {str(check.dtype).removeprefix('torch.')}", check.status, check.detail)
        for check in shard_utils.check_kernels(device)
    )
    outcomes = _by_value(*((name, status, detail if status == "failed" else "") for name, status, detail in kernels))
    for (name, status, detail), ranks in outcomes.items():
        text = f"{name}: {status} on {name_ranks(ranks)}"
        yield Finding("kernel", FAILED, f"{text}: {detail}", _KERNEL_REMEDY) if detail else Finding("kernel", OK, text)


def _triangle_product(meshes: Meshes) -> Finding:
    def step(layer: nn.Module, sample: dict[str, Tensor]) -> Tensor:
        return torch.einsum("bikd,bjkd->bijd", layer(sample["pair"]), sample["pair"])

    length = 2 * max(meshes.domain.shape) + 3
    sample = {"pair": torch.randn(1, length, length, 8, dtype=torch.float64)}
    found = verify(nn.Linear(8, 8).double(), sample, {"pair": (1, 2)}, ranks=meshes.domain, step=step)
    return Finding("sharded layer", OK if found else FAILED, str(found))
