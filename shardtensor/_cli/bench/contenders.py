"""The ways to run a workload: this library, plain PyTorch, and other libraries."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_module, distribute_tensor

import shard_utils
import shardtensor as st
from shardtensor._cli.bench import layers
from shardtensor._torch.profiling import compiled_whole

Inputs = dict[str, tuple[Tensor, tuple[int, ...]]]


class Ready(NamedTuple):
    call: Callable[..., Any]
    inputs: Sequence[Tensor]
    #: Entered around each pass.
    scope: Callable[[], Any] = contextlib.nullcontext
    #: The last part of a backward pass.
    finish: Callable[[], object] = lambda: None


class Contender(NamedTuple):
    set_up: Callable[[nn.Module, Inputs, DeviceMesh], Ready]
    is_sharded: bool = True
    #: The optional package that it needs.
    package: str | None = None
    needs_gpu: bool = False

    def is_available(self, device_type: str) -> bool:
        is_installed = self.package is None or importlib.util.find_spec(self.package) is not None
        return is_installed and (device_type == "cuda" or not self.needs_gpu)


def _plain(module: nn.Module, inputs: Inputs, _: DeviceMesh) -> Ready:
    return Ready(module, [tensor for tensor, _ in inputs.values()])


def _plain_compiled(module: nn.Module, inputs: Inputs, mesh: DeviceMesh) -> Ready:
    torch.compiler.reset()
    return _plain(module, inputs, mesh)._replace(call=compiled_whole(module.forward))


def _ours(module: nn.Module, inputs: Inputs, mesh: DeviceMesh, **changes: Any) -> Ready:
    sample, dims = ({name: each[side] for name, each in inputs.items()} for side in (0, 1))
    sharded = st.scatter_sample(sample, int(mesh.mesh.flatten()[0]), mesh, dims)
    return Ready(st.prepare(module, mesh), list(sharded.values()))._replace(**changes)


def _compiled(module: nn.Module, inputs: Inputs, mesh: DeviceMesh) -> Ready:
    torch.compiler.reset()
    return _ours(module, inputs, mesh, call=compiled_whole(module.forward))


def _in_domain_parallel(module: nn.Module, inputs: Inputs, mesh: DeviceMesh) -> Ready:
    return _ours(module, inputs, mesh, scope=functools.partial(st.domain_parallel, mesh))


def _without_kernels(module: nn.Module, inputs: Inputs, mesh: DeviceMesh) -> Ready:
    return _ours(module, inputs, mesh, scope=functools.partial(shard_utils.kernel_backend, "torch"))


def _placements(dims: tuple[int, ...], mesh: DeviceMesh) -> list[Placement]:
    return [Shard(dims[axis]) if axis < len(dims) else Replicate() for axis in range(mesh.ndim)]


def _dtensor(module: nn.Module, inputs: Inputs, mesh: DeviceMesh) -> Ready:
    def sum_gradients() -> list[Tensor]:
        return [p.grad.full_tensor() for p in module.parameters() if isinstance(p.grad, DTensor)]

    sharded = [distribute_tensor(tensor, mesh, _placements(dims, mesh)) for tensor, dims in inputs.values()]
    return Ready(distribute_module(module, mesh), sharded, finish=sum_gradients)


def _physicsnemo(module: nn.Module, inputs: Inputs, mesh: DeviceMesh) -> Ready:
    library = importlib.import_module("physicsnemo.domain_parallel")
    if mesh.device_type != "cuda":  # It does this itself only where it finds a GPU.
        library.register_custom_ops()
    pieces = [distribute_tensor(tensor, mesh, _placements(dims, mesh)) for tensor, dims in inputs.values()]
    return Ready(module, [library.ShardTensor.from_local(x.to_local(), mesh, x.placements) for x in pieces])


def _cuequivariance(module: nn.Module, inputs: Inputs, mesh: DeviceMesh) -> Ready:
    library = importlib.import_module("cuequivariance_torch")

    def multiply(layer: layers.TriangleMultiplication, z: Tensor, pair_mask: Tensor) -> Tensor:
        return library.triangle_multiplicative_update(
            z,
            direction="outgoing" if layer.is_outgoing else "incoming",
            mask=pair_mask,
            norm_in_weight=layer.norm_in.weight,
            norm_in_bias=layer.norm_in.bias,
            p_in_weight=layer.sides.weight,
            g_in_weight=layer.side_gates.weight,
            norm_out_weight=layer.norm_out.weight,
            norm_out_bias=layer.norm_out.bias,
            p_out_weight=layer.out.weight,
            g_out_weight=layer.gate.weight,
        )

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor) -> Tensor:
        return library.triangle_attention(q, k, v, bias, mask=mask.bool(), scale=layers.HEAD_WIDTH**-0.5)

    for layer in module.modules():
        if isinstance(layer, layers.TriangleMultiplication):
            vars(layer)["forward"] = functools.partial(multiply, layer)
        elif isinstance(layer, layers.TriangleAttention):
            vars(layer)["attend"] = attend
    return _plain(module, inputs, mesh)


PLAIN, OURS, COMPILED = "PyTorch", "shardtensor", "shardtensor, compiled"
PLAIN_COMPILED = "PyTorch, compiled"
IN_CONTEXT, CUEQUIVARIANCE, WITHOUT_KERNELS = (
    "shardtensor in domain_parallel",
    "cuEquivariance",
    "shardtensor, no kernels",
)
CONTENDERS = {
    PLAIN: Contender(_plain, is_sharded=False),
    PLAIN_COMPILED: Contender(_plain_compiled, is_sharded=False),
    OURS: Contender(_ours),
    COMPILED: Contender(_compiled),
    IN_CONTEXT: Contender(_in_domain_parallel),
    WITHOUT_KERNELS: Contender(_without_kernels, needs_gpu=True),
    "DTensor": Contender(_dtensor),
    "PhysicsNeMo": Contender(_physicsnemo, package="physicsnemo"),
    CUEQUIVARIANCE: Contender(_cuequivariance, False, "cuequivariance_ops_torch", needs_gpu=True),
}
