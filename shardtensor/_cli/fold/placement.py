"""Put a loaded model on its device, without the bulk of the language model if so asked."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

import shardtensor as st


class Placement(NamedTuple):
    offload_lm: bool = False
    shard_lm: bool = False

    def bytes_spared(self, model: Any, ranks: int) -> int:
        """Of the weights on each device. The layer that runs is there, and under FSDP the next and their buffers."""
        sizes = [sum(weight.nbytes for weight in layer.parameters()) for layer in model.esmc.layers]
        resting = 0 if self.offload_lm else sum(sizes) // (ranks if self.shard_lm else 1)
        return max(0, int(sum(sizes) - resting - max(sizes) * (3 if self.shard_lm else 1)))


def place(model: Any, device: torch.device, *, offload_lm: bool, shard_lm: bool) -> None:
    """Move a model that is on the CPU. With either option, no more than a layer of its language model moves at once."""
    lm = model.esmc
    if not (offload_lm or shard_lm):
        model.to(device)
        return
    # The embedding goes to the device with the rest, so that ``lm.device`` still names it.
    layers, lm.layers = lm.layers, torch.nn.ModuleList()
    model.to(device)
    lm.layers = layers
    if shard_lm:
        _shard(model, device, offload_lm)
    else:
        for layer in layers:
            st.offload(layer, device)


def _shard(model: Any, device: torch.device, offload: bool) -> None:
    layers = model.esmc.layers.requires_grad_(False)
    # FSDP wants one dtype in a layer, and the norms stay in fp32. They are small.
    kept = set(model.parameters()) - {weight for weight in layers.parameters() if weight.ndim > 1}
    for parameter in kept:
        parameter.data = parameter.data.to(device)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    policy = CPUOffloadPolicy(pin_memory=device.type != "cpu") if offload else OffloadPolicy()
    # One root lets the layers share streams. It cannot be the language model: FSDP changes the class
    # of what it wraps, and transformers looks up by class which hidden states to record.
    for part in (*layers, model):
        fully_shard(part, mesh=mesh, reshard_after_forward=True, offload_policy=policy, ignored_params=kept)
