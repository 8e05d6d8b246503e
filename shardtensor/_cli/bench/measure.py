"""What each rank does: time a job, meter it, and find the machine's own rates."""

from __future__ import annotations

import functools
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.flop_counter import FlopCounterMode

from shardtensor._cli.bench.contenders import CONTENDERS, Inputs, Ready
from shardtensor._cli.bench.workloads import WORKLOADS, inputs_of
from shardtensor._job.startup import init_meshes
from shardtensor._tensor.tensor import ShardTensor
from shardtensor._tools.meter import meter
from shardtensor._torch.profiling import count_cpu_memory_on_every_thread

Mesh = tuple[int, ...]

#: An op is timed in batches of this many calls: so many batches without backward, and with it.
_OP_CALLS, _OP_BATCHES = 20, (100, 12)
#: Seconds for which a rank waits for the others, in case another library loses its way.
_PATIENCE = 600


class Settings(NamedTuple):
    width: int
    dtype: torch.dtype
    repeats: int


class Job(NamedTuple):
    workload: str
    length: int
    backward: bool
    contender: str
    mesh: Mesh


class Result(NamedTuple):
    """The figures of the worst rank. One that could not be measured is None."""

    seconds: float | None = None
    peak: int | None = None
    sent: int | None = None
    #: A weighted sum of the outputs' squares, which shows a wrong answer.
    digest: float | None = None
    failure: str | None = None


class Rates(NamedTuple):
    """The machine's rates per second and rank, while all ranks work."""

    operations: float
    bytes: float | None


def set_up(job: Job, settings: Settings, device: torch.device) -> tuple[nn.Module, Inputs]:
    torch.manual_seed(0)
    workload = WORKLOADS[job.workload]
    module = workload.build(settings.width).to(device, settings.dtype).train(job.backward)
    with device:
        return module, inputs_of(workload, job.length, settings.width, settings.dtype)


def _as_tuple(result: Any) -> Sequence[Tensor]:
    return result if isinstance(result, tuple) else (result,)


def run_pass(job: Job, module: nn.Module, ready: Ready) -> Sequence[Tensor]:
    outputs = _as_tuple(ready.call(*ready.inputs))
    for output in outputs:
        if isinstance(output, ShardTensor):
            output._shards.root.read()  # A lazy value has cost nothing yet.
    if job.backward:
        torch.autograd.backward(outputs, [output.detach() for output in outputs])
        ready.finish()
        for leaf in (*ready.inputs, *module.parameters()):
            leaf.grad = None
    return outputs


def with_gradients(job: Job, ready: Ready) -> Ready:
    named = zip(WORKLOADS[job.workload].inputs, ready.inputs, strict=True)
    return ready._replace(inputs=[x.detach().requires_grad_(job.backward and "mask" not in name) for name, x in named])


def operations(job: Job, settings: Settings) -> int:
    """The floating-point operations of the products and convolutions in the unsharded layer."""
    with torch.device("meta"):
        module, inputs = set_up(job, settings, torch.device("meta"))
    ready = with_gradients(job, Ready(module, [tensor for tensor, _ in inputs.values()]))
    with FlopCounterMode(display=False) as counter:
        run_pass(job, module, ready)
    return counter.get_total_flops()


def _everyone(ours: Any) -> list[Any]:
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, ours)
    return gathered


def _times(work: Callable[[], object], device: torch.device, repeats: int, calls: int = 1) -> list[float]:
    """For each repeat, the slowest rank's seconds per call."""
    wait = torch.get_device_module(device).synchronize
    times = []
    for _ in range(repeats):
        dist.barrier()
        wait()
        began = time.perf_counter()
        for _ in range(calls):
            work()
        wait()
        times.append((time.perf_counter() - began) / calls)
    return list(map(max, zip(*_everyone(times), strict=True)))


def _seconds(work: Callable[[], object], device: torch.device, repeats: int) -> float:
    return statistics.median(_times(work, device, repeats))


def _digest(outputs: Sequence[Tensor]) -> float:
    wholes = (getattr(x, "full_tensor", x.detach)().detach().flatten().float() for x in outputs)
    return sum(float(x.square() @ torch.linspace(0, 1, len(x), device=x.device)) for x in wholes)


def _ready(
    job: Job, settings: Settings, mesh: DeviceMesh, device: torch.device
) -> tuple[Ready, Callable[[], Sequence[Tensor]]]:
    module, inputs = set_up(job, settings, device)
    ready = with_gradients(job, CONTENDERS[job.contender].set_up(module, inputs, mesh))
    return ready, functools.partial(run_pass, job, module, ready)


def peak_of(job: Job, settings: Settings, mesh: DeviceMesh, device: torch.device) -> int:
    """The worst rank's, with its part of the inputs."""
    ready, run = _ready(job, settings, mesh, device)
    with ready.scope(), torch.set_grad_enabled(job.backward):
        run()  # Compilers try out their kernels in the first.
        with meter(device.type) as reading:
            run()
    shards = (x._shards.read() if isinstance(x, ShardTensor) else x for x in ready.inputs)
    return max(_everyone(reading.peak + sum(shard.nbytes for shard in shards)))


def _measure(job: Job, settings: Settings, mesh: DeviceMesh, device: torch.device) -> Result:
    ready, run = _ready(job, settings, mesh, device)
    with ready.scope(), torch.set_grad_enabled(job.backward):
        digest = _digest(run())
        if WORKLOADS[job.workload].is_op:
            # Batches of tiny calls are easily disturbed, so the best counts.
            return Result(min(_times(run, device, _OP_BATCHES[job.backward], _OP_CALLS)), digest=digest)
        seconds = _seconds(run, device, settings.repeats)
        if device.type == "cpu" and sys.platform != "linux":
            return Result(seconds, digest=digest)
        with meter(device.type) as reading:
            run()
    peak, sent = map(max, zip(*_everyone((reading.peak, reading.sent)), strict=True))
    return Result(seconds, peak, sent, digest)


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"[:110]


def start(shape: Mesh) -> tuple[DeviceMesh, torch.device]:
    torch.set_num_threads(1)
    if sys.platform == "linux":
        count_cpu_memory_on_every_thread()
    meshes = init_meshes((shape[0], shape[1]) if shape[1:] else shape[0], timeout=_PATIENCE, stream_alone=True)
    return meshes.domain, meshes.device


def run_jobs(jobs: Sequence[Job], settings: Settings) -> list[Result]:
    """Jobs that share a mesh. Every rank calls this, and gets the same results."""
    mesh, device = start(jobs[0].mesh)
    results = []
    for job in jobs:
        try:
            with warnings.catch_warnings(action="ignore"):
                result = _measure(job, settings, mesh, device)
        except Exception as error:
            result = Result(failure=summary(error))
        results.append(next((each for each in _everyone(result) if each.failure), result))
    return results


def measure_rates(shape: Mesh, settings: Settings) -> Rates:
    _, device = start(shape)
    side, ranks = 1024 if device.type == "cpu" else 8192, dist.get_world_size()
    matrix = torch.randn(side, side, dtype=settings.dtype, device=device)
    product = torch.empty_like(matrix)
    multiplying = _seconds(lambda: torch.mm(matrix, matrix, out=product), device, 7)
    if ranks == 1:
        return Rates(2 * side**3 / multiplying, None)
    outgoing, incoming = torch.zeros(2, ranks, side * side // ranks, device=device)
    sending = _seconds(lambda: dist.all_to_all_single(incoming, outgoing), device, 7)
    return Rates(2 * side**3 / multiplying, outgoing.nbytes * (ranks - 1) / ranks / sending)
