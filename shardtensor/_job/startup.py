"""Join the job's process group and lay its ranks out as data and domain meshes."""

from __future__ import annotations

import atexit
import math
import numbers
import os
import re
import socket
import sys
import warnings
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardtensor._collectives import transport
from shardtensor._job.hosts import group_by_node
from shardtensor._job.watch import watchdog
from shardtensor._torch import groups
from shardtensor._torch.meshes import let_stream_alone

__all__ = ["Meshes", "init_meshes"]

# SLURM gives its batch, extern and interactive shells step numbers from here up.
_FIRST_RESERVED_STEP = 0xFFFFFFF0


@dataclass(frozen=True)
class Meshes:
    """This rank's place in the job. Both meshes are slices of one root mesh."""

    #: The ranks that share one sample, with axes ``("row",)`` or ``("row", "col")``.
    domain: DeviceMesh
    #: The ranks that hold the same piece of different samples, with the axis ``"data"``.
    data: DeviceMesh
    #: The device on which this rank computes.
    device: torch.device


def init_meshes(
    domain_size: int | tuple[int, int],
    *,
    timeout: float | timedelta | None = None,
    debug: bool | None = None,
    stream_alone: bool = False,
) -> Meshes:
    """Split the job into domains. Every rank must call it.

    A domain's ranks are consecutive, unless another choice spans fewer nodes, as under ``srun -m cyclic``.

    It uses the default process group if there is one, as inside :func:`launch`. Otherwise it starts
    one from the variables that torchrun or srun set, or, with neither, for this process alone.

    From then on, a rank that dies, raises, stalls or takes another branch stops the others with a
    :class:`RankError` that names it.

    Args:
        domain_size: The ranks that share a sample, or ``(rows, cols)``. A number gives the most nearly
            square mesh (6 gives 2 x 3), which has one axis for 1 or a prime.
        timeout: The seconds for which a rank waits for the others, at start-up and in each collective. The default
            is ``SHARDTENSOR_TIMEOUT``, or else the process group's own.
        debug: Compare each collective's op, line and sizes across the ranks before it runs, and raise
            :class:`ShardingError` if they differ. The default is ``SHARDTENSOR_DEBUG=1``, or else off.
        stream_alone: On a domain of one rank, make samples ShardTensors all the same, so that they stream and take
            less memory. Without it, such a run is plain PyTorch. Larger domains always stream.

    Raises:
        ValueError: If ``domain_size`` does not divide the number of ranks.
    """
    job = _find_job()
    shape = _domain_shape(domain_size, job.size)
    limit = _time_limit(timeout)
    device = _claim_device(job)
    if not dist.is_initialized():
        _join(job, device, limit)

    size = math.prod(shape)
    axes = ("row", "col")[: len(shape)]
    domains = _domains(job.size, size)
    root = DeviceMesh(device.type, torch.tensor(domains, device="cpu").view(-1, *shape), mesh_dim_names=("data", *axes))
    if stream_alone:
        let_stream_alone(root)
    if len(shape) == 2 and size < job.size:
        # Exchanges across both axes need a group of the whole domain, and all ranks must create it together.
        dist.new_subgroups_by_enumeration(domains)
    if limit:
        groups.set_timeouts(limit)
    if debug is not None or "SHARDTENSOR_DEBUG" in os.environ:
        transport.compares_signatures = os.environ["SHARDTENSOR_DEBUG"] not in ("", "0") if debug is None else debug
    watchdog.start()
    return Meshes(domain=root[axes], data=root["data"], device=device)


def _domains(world: int, size: int) -> list[list[int]]:
    nodes = [""] * world
    if 1 < size < world and dist.get_backend() != "fake":
        dist.all_gather_object(nodes, socket.gethostname())
    return group_by_node(nodes, size)


def _time_limit(timeout: float | timedelta | None) -> timedelta | None:
    given: Any = os.environ.get("SHARDTENSOR_TIMEOUT") or None if timeout is None else timeout
    if given is None:
        return None
    with suppress(TypeError, ValueError, OverflowError):
        limit = given if isinstance(given, timedelta) else timedelta(seconds=float(given))
        if limit > timedelta(0):
            return limit
    name = "SHARDTENSOR_TIMEOUT" if timeout is None else "timeout"
    raise ValueError(f"{name} must be a positive number of seconds, not {given!r}.")


def _sides(domain_size: object) -> tuple[int, ...]:
    """The sides of a mesh shape, with 0 for whatever is no whole number."""
    given = domain_size if isinstance(domain_size, tuple | list) and len(domain_size) == 2 else [domain_size]
    return tuple(int(n) if isinstance(n, numbers.Integral) and not isinstance(n, bool) else 0 for n in given)


def _mesh_shape(ranks: object) -> tuple[int, ...]:
    sides = _sides(ranks)
    if min(sides) < 1:
        raise ValueError(f"ranks must be a whole number, 1 or more, or (rows, cols), not {ranks!r}.")
    if len(sides) == 2:
        return sides
    rows = max(n for n in range(1, math.isqrt(sides[0]) + 1) if sides[0] % n == 0)
    return sides if rows == 1 else (rows, sides[0] // rows)


def _domain_shape(domain_size: object, world: int) -> tuple[int, ...]:
    sides = _sides(domain_size)
    if min(sides) < 1 or world % math.prod(sides):
        valid = ", ".join(str(n) for n in range(1, world + 1) if world % n == 0)
        hint = " Start more ranks with torchrun, srun or shardtensor.launch." if world == 1 else ""
        raise ValueError(
            f"domain_size={domain_size!r} does not fit a job of {world} rank{'s' * (world > 1)}. "
            f"Valid sizes: {valid}, or (rows, cols) with such a product.{hint}"
        )
    return _mesh_shape(domain_size)


@dataclass(frozen=True)
class _Job:
    """How this process was started."""

    rank: int = 0
    size: int = 1
    local_rank: int | None = None
    by_srun: bool = False

    @property
    def has_launcher(self) -> bool:
        """Whether a launcher started this process. An srun step of one task is only a shell on a node, so it is not."""
        return self.size > 1 or (self.local_rank is not None and not self.by_srun)


def _find_job() -> _Job:
    env = os.environ
    # torchrun comes first: started by srun, its workers inherit the SLURM variables of their agent.
    if "RANK" in env and "WORLD_SIZE" in env:
        job = _Job(int(env["RANK"]), int(env["WORLD_SIZE"]), _integer("LOCAL_RANK"))
    elif _in_srun_step():
        size = _integer("SLURM_STEP_NUM_TASKS") or _integer("SLURM_NTASKS") or 1
        job = _Job(int(env["SLURM_PROCID"]), size, _integer("SLURM_LOCALID"), by_srun=True)
    else:
        job = _Job()
    if dist.is_initialized():
        return _Job(dist.get_rank(), dist.get_world_size(), job.local_rank, job.by_srun)
    return job


def _integer(variable: str) -> int | None:
    return int(os.environ[variable]) if os.environ.get(variable) else None


def _in_srun_step() -> bool:
    """Whether srun started this process. A batch script sees the same variables, but has no peers."""
    if "SLURM_PROCID" not in os.environ:
        return False
    step = _integer("SLURM_STEP_ID")
    return "SLURM_JOB_ID" not in os.environ if step is None else 0 <= step < _FIRST_RESERVED_STEP


def _slurm_address() -> str:
    """The step's first node, at a port that differs between the jobs and steps that may share it."""
    host = os.environ.get("MASTER_ADDR")
    if not host:
        nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_JOB_NODELIST")
        if not nodes:
            raise ValueError("SLURM names no nodes for this step. Set MASTER_ADDR to the host of rank 0.")
        host = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]  # gpu[03-05,09],big1 -> gpu03
    step = 64 * (_integer("SLURM_JOB_ID") or 0) + (_integer("SLURM_STEP_ID") or 0)
    port = _integer("MASTER_PORT") or 20000 + step % 12000  # below the ports that Linux hands out itself
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def _accelerator() -> torch.device | None:
    """The kind of accelerator that ranks use here. One that has no collectives of its own (MPS) does not count."""
    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None or dist.Backend.default_device_backend_map.get(device.type, "gloo") == "gloo":
        return None
    return device


def _claim_device(job: _Job) -> torch.device:
    accelerator = _accelerator()
    if accelerator is None or (dist.is_initialized() and dist.get_backend() == "gloo"):
        return torch.device("cpu")
    count = torch.accelerator.device_count()
    if job.local_rank is None or (job.by_srun and count == 1):  # srun can show each task its own GPU only
        index = torch.accelerator.current_device_index()
    elif job.local_rank < count:
        index = job.local_rank
    else:
        raise ValueError(
            f"Local rank {job.local_rank} needs a {accelerator.type} device of its own, but this node shows {count}. "
            "Start fewer ranks on each node."
        )
    torch.accelerator.set_device_index(index)
    return torch.device(accelerator.type, index)


def _join(job: _Job, device: torch.device, limit: timedelta | None) -> None:
    if job.size > 1:
        address, options = _slurm_address() if job.by_srun else "env://", {"timeout": limit} if limit else {}
        store, _, _ = next(dist.rendezvous(address, job.rank, job.size, **options))
        _start_group(store, job, device, limit)
    else:
        # Gloo listens even when it has no peers; keep it off the network.
        chosen = "GLOO_SOCKET_IFNAME" in os.environ
        os.environ.setdefault("GLOO_SOCKET_IFNAME", _loopback())
        try:
            _start_group(dist.HashStore(), job, device)
        finally:
            if not chosen:
                del os.environ["GLOO_SOCKET_IFNAME"]
    atexit.register(_leave, os.getpid())


def _loopback() -> str:
    return "lo" if sys.platform == "linux" else "lo0"


def _start_group(store: dist.Store, job: _Job, device: torch.device, limit: timedelta | None = None) -> None:
    def start(prefix: str, device_id: torch.device | None) -> None:
        backend = dist.get_default_backend_for_device(device)
        keys = dist.PrefixStore(f"{prefix}/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        dist.init_process_group(
            backend, store=keys, rank=job.rank, world_size=job.size, device_id=device_id, timeout=limit
        )

    if device.index is not None:
        # Connecting eagerly makes sub-groups cheap, but some clusters only manage it on first use.
        try:
            return start("eager", device)
        except RuntimeError as error:
            warnings.warn(f"Eager start-up failed, so ranks will connect on first use: {error}", stacklevel=2)
            if dist.is_initialized():
                dist.destroy_process_group()
    start("lazy", None)


def _leave(owner: int) -> None:
    watchdog.stop()
    # After an uncaught error the peers are not leaving, and an orderly shutdown could wait for them.
    if os.getpid() == owner and dist.is_initialized() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()
