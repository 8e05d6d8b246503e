"""Whether the benchmark's layers give plain PyTorch's answers: on small inputs, and past 2^31 elements."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import shard_utils
import shardtensor as st
from shardtensor._cli.bench.measure import Job, Settings, set_up, start, summary
from shardtensor._cli.bench.workloads import DEFAULTS
from shardtensor._cli.doctor.command import findings
from shardtensor._cli.doctor.machine import FAILED, OK, WARNING, Finding

#: For the long input: each layer, and whether its gradient is compared too.
_LONG_LAYERS = {"triangle_multiplication": True, "triangle_attention": True, "pairformer": False}
_LIVE_TOKENS = 24
#: The largest error allowed, as a share of the largest value.
_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 5e-2}


def machine_and_layers(length: int, settings: Settings) -> list[Finding]:
    """What ``doctor`` finds, and then each layer beside plain PyTorch. Every rank calls this."""
    meshes = st.init_meshes(dist.get_world_size(), stream_alone=True)
    torch.backends.cudnn.allow_tf32 = False  # It rounds a shard differently from the whole.
    return [*findings(meshes), *_layers(meshes, length, settings)]


def _call(module: nn.Module, sample: dict[str, Tensor]) -> Any:
    return module(*sample.values())


def _layers(meshes: st.Meshes, length: int, settings: Settings) -> Iterator[Finding]:
    for dtype in dict.fromkeys((torch.float32, settings.dtype)):
        for name in (name for name, workload in DEFAULTS.items() if not workload.is_op):
            module, inputs = set_up(Job(name, length, True, "", ()), settings._replace(dtype=dtype), meshes.device)
            sample = {key: tensor.requires_grad_("mask" not in key) for key, (tensor, _) in inputs.items()}
            dims = {key: dims for key, (_, dims) in inputs.items()}
            check = f"{name} in {str(dtype).removeprefix('torch.')}"
            try:
                with shard_utils.kernel_backend() as calls:
                    found = st.verify(module, sample, dims, ranks=meshes.domain, step=_call)
            except Exception as error:
                yield Finding(check, FAILED, summary(error))
                continue
            kernels = "".join(f" It ran {kernel} by {backend}." for kernel, backend in calls)
            yield Finding(check, OK if found else FAILED, f"{found}{kernels}")


def long_input(length: int, settings: Settings) -> list[Finding]:
    """On one rank, layers whose masks leave only a few tokens, beside plain PyTorch on just those tokens."""
    mesh, device = start((1,))
    found = []
    for name, backward in _LONG_LAYERS.items():
        check = f"{name} on {length**2 * settings.width:,} elements"
        try:
            error = _error_on_live_tokens(Job(name, length, backward, "", ()), settings, mesh, device)
        except Exception as failure:
            found.append(
                Finding(check, WARNING if isinstance(failure, torch.OutOfMemoryError) else FAILED, summary(failure))
            )
            continue
        detail = f"The result{' and its gradient' * backward} of {length:,} tokens: off by {error:.1e}."
        found.append(Finding(check, OK if error <= _TOLERANCES[settings.dtype] else FAILED, detail))
    return found


def _at(tensor: Tensor, dims: tuple[int, ...], tokens: list[int]) -> Tensor:
    """By slices, so as not to rely on how a kernel indexes."""
    for dim in dims:
        tensor = torch.stack([tensor.select(dim, token) for token in tokens], dim)
    return tensor.float()


def _pair_and_gradient(module: nn.Module, sample: dict[str, Tensor], backward: bool) -> list[Tensor]:
    with torch.set_grad_enabled(backward):
        z = sample["z"].requires_grad_(backward)
        result = _call(module, sample)
        pair = result[-1] if isinstance(result, tuple) else result
        if not backward:
            return [pair]
        return [pair, *torch.autograd.grad((pair.square() * sample["pair_mask"][..., None]).sum(), z)]


def _error_on_live_tokens(job: Job, settings: Settings, mesh: Any, device: torch.device) -> float:
    module, inputs = set_up(job, settings, device)
    tokens = sorted({(job.length - 1) * place // (_LIVE_TOKENS - 1) for place in range(_LIVE_TOKENS)})
    is_live = torch.zeros(1, job.length, dtype=settings.dtype, device=device)
    is_live[:, tokens] = 1
    masks, dims = (
        {"mask": is_live, "pair_mask": is_live[..., None] * is_live},
        {k: each[1] for k, each in inputs.items()},
    )
    sample = {name: masks.get(name, tensor) for name, (tensor, _) in inputs.items()}
    few = {name: _at(tensor, dims[name], tokens) for name, tensor in sample.items()}
    expected = _pair_and_gradient(copy.deepcopy(module).float(), few, job.backward)
    sample = st.scatter_sample(sample, 0, mesh, dims)
    del inputs
    results: list[Any] = _pair_and_gradient(st.prepare(module, mesh), sample, job.backward)
    with torch.no_grad():
        pairs = zip((_at(result.to_local(), dims["z"], tokens) for result in results), expected, strict=True)
        return float(torch.stack([(ours - theirs).abs().max() / theirs.abs().max() for ours, theirs in pairs]).max())
