"""One rank of a 2 x 2 mesh of GPUs that are not there. It changes torch for good, so it needs a process of its own.

Fake tensors refuse to mix devices as real ones do. A CPU build of torch cannot run backward on fake CUDA tensors,
so that runs on a second fake accelerator.
"""

import ctypes
import functools
import threading
import traceback
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode, UnsupportedFakeTensorException
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._pytree import tree_leaves

import shard_utils as su
import shardtensor as st
from shard_utils._kernels import selection
from shardtensor._cli.bench.workloads import DEFAULTS, inputs_of
from shardtensor._domain.block import DomainMode
from shardtensor._layout.block import Block, entered, first_guess
from shardtensor._layout.grid import Grid
from shardtensor._torch.fakes import DataDependentOutputException, DynamicOutputShapeException, fake_world
from shardtensor.testing import Sharded
from tests.algorithms import test_fusion as models
from tests.ops.test_stays_sharded import OPS

aten = torch.ops.aten
CUTS = (14, 9), (10, 13)
LENGTH, ACCELERATOR = 23, "standin"
LIBRARY = tuple(str(Path(package.__file__).parent) for package in (st, su))


class Watcher(FakeTensorMode):
    """Notes where the library makes the host wait for a copy. Reading a value raises."""

    def __init__(self):
        super().__init__(allow_non_fake_inputs=True)
        self.waits = set()

    def note_copy(self):
        frames = [frame for frame in traceback.extract_stack() if frame.filename.startswith(LIBRARY)]
        if frames:
            self.waits.add(f"copy in {Path(frames[-1].filename).name}: {frames[-1].name}")

    def dispatch(self, func, types, args=(), kwargs=None):
        result = super().dispatch(func, types, args, kwargs)
        if func is not torch.ops.prim.device.default:
            tensors = [x for x in tree_leaves((args, result)) if isinstance(x, torch.Tensor) and x.ndim]
            kinds = {x.device.type for x in tensors} - {"meta"}
            is_copy = func in (aten._to_copy.default, aten.copy_.default)
            blocks = not ((kwargs or {}).get("non_blocking") or (func is aten.copy_.default and any(args[2:])))
            is_upload = func is aten.lift_fresh.default and kinds - {"cpu"}
            if is_upload or (len(kinds) > 1 and (blocks if is_copy else "index" in func.name())):
                self.note_copy()
        return result


def _pair(mesh, width=4):
    return Sharded(torch.randn(2, LENGTH, LENGTH, width, device=Grid.of(mesh).device), *enumerate(CUTS, 1)).on(mesh)


def _on_pairs(function, count, mesh):
    return function, [_pair(mesh) for _ in range(count)]


def _layer(name, backend, mesh):
    torch.set_default_device(Grid.of(mesh).device)
    module, inputs = DEFAULTS[name].build(32), inputs_of(DEFAULTS[name], LENGTH, 32)
    torch.set_default_device(None)
    sharded = []
    for tensor, dims in inputs.values():
        cuts = [(dim, [n * tensor.shape[dim] // LENGTH for n in cut]) for dim, cut in zip(dims, CUTS, strict=False)]
        sharded.append(Sharded(tensor, *cuts, *[None] * (2 - len(cuts))).on(mesh))
    return su.kernel_backend(backend)(module), sharded


def _image(z):
    return z.movedim(-1, 1)


def _sequence(z):
    return z.flatten(1, 2).unflatten(-1, (2, -1)).transpose(1, 2)


FUNCTIONS = OPS | {
    "dropout": lambda z: F.dropout(z, 0.1) + torch.randn_like(z),
    "birth": lambda z: z + torch.zeros(z.shape, device=z.device) + torch.rand(z.shape, device=z.device),
    "pooling": lambda z: (F.max_pool2d(_image(z), 3, 2, 1), F.adaptive_avg_pool2d(_image(z), 5)),
    "resizing": lambda z: F.interpolate(_image(z), scale_factor=1.5, mode="bilinear"),
    "reflection": lambda z: F.pad(_image(z), (2, 2, 1, 1), mode="reflect"),
    "batch norm": lambda z: F.batch_norm(_image(z), z.new_zeros(4), z.new_ones(4), training=True),
    "causal attention": lambda z: F.scaled_dot_product_attention(*[_sequence(z)] * 3, is_causal=True),
    "long attention": lambda z: F.scaled_dot_product_attention(*[_sequence(z)] * 3),
    "neighbourhoods": lambda z: su.neighborhood_attention(*[z.unflatten(-1, (2, -1))] * 3, 3),
}
CASES = {
    **{name: functools.partial(_on_pairs, function, 1) for name, function in FUNCTIONS.items()},
    **{model.__name__: functools.partial(_on_pairs, model, 2) for model in (*models.TRIANGLES[:4], models.pair_bias)},
    **{f"{name} layer": functools.partial(_layer, name, "triton") for name in DEFAULTS},
    "pairformer layer without kernels": functools.partial(_layer, "pairformer", "torch"),
}


FAULTS = {
    "mixing": lambda z: z * torch.ones(4),
    "reading": lambda z: z * z.sum().item(),
    "uploading": lambda z: z.to("cpu").to(z.device),
}


def _install_devices():
    c10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
    guards = (ctypes.c_void_p * 2).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    guards[1] = guards[1] or guards[0]  # Without a CUDA build, the CPU's device guard, which does nothing.
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(ACCELERATOR)
    torch.get_device_module(ACCELERATOR).is_available = lambda: False


def _findings(case, mesh, backward):
    threads = {threading.current_thread()}
    with Watcher() as watcher, torch.set_grad_enabled(backward):
        function, inputs = case(mesh)
        try:
            with entered(Block(Grid.of(mesh), DomainMode, first_guess(Grid.of(mesh)))):
                outputs = tree_leaves(function(*(x.requires_grad_(backward) for x in inputs)))
                losses = [output.sum() for output in outputs]
                if any(loss.requires_grad for loss in losses):
                    total = sum(losses)
                    total.register_hook(lambda _: threads.add(threading.current_thread()))
                    total.backward()
        except (DataDependentOutputException, DynamicOutputShapeException, UnsupportedFakeTensorException):
            return watcher.waits | {"read"}
        except Exception:
            return {traceback.format_exc()}
    if len(threads) > 1:  # Its nodes would be numbered by another counter than forward's.
        return {"backward ran on another thread"}
    results = [*outputs, *(x.grad for x in inputs if x.grad is not None)]
    return watcher.waits | {"a result is on the CPU" for result in results if result.device.type == "cpu"}


def all_findings():
    """For each case, its errors and its waits."""
    _install_devices()
    cases = CASES | {name: functools.partial(_on_pairs, fault, 1) for name, fault in FAULTS.items()}
    found = {name: set() for name in cases}
    with fake_world(1, 4), mock.patch.object(selection, "_is_trusted", lambda *_: True):
        for device in ("cuda", ACCELERATOR):
            mesh = DeviceMesh("cpu", torch.arange(4).view(2, 2))
            Grid.of(mesh).device = torch.device(device, 0)
            for name, case in cases.items():
                found[name] |= _findings(case, mesh, backward=device == ACCELERATOR)
    return found
