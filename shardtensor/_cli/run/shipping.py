"""Sending a model from the first rank to the others, which so need neither its checkpoint nor its options."""

from __future__ import annotations

import io
import pickle
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


def broadcast(value: Any, device: torch.device) -> Any:
    """The first rank's value on every rank. Its tensors on ``device`` go straight to each rank's own device."""
    if dist.get_world_size() == 1:
        return value
    is_first, buffer = dist.get_rank() == 0, io.BytesIO()
    packer = _Packer(buffer, device)
    packer.dump(value)
    tensors = packer.tensors
    message: list[Any] = [buffer.getvalue(), {key: _stand_in(tensor) for key, tensor in tensors.items()}]
    dist.broadcast_object_list(message, src=0)
    pickled, stand_ins = message
    if not is_first:
        tensors = {key: _allocate(device, *stand_in) for key, stand_in in stand_ins.items()}
    for tensor in tensors.values():
        if tensor.numel():
            dist.broadcast(tensor.data.contiguous().view(-1).view(torch.uint8), src=0)
    return value if is_first else _Unpacker(io.BytesIO(pickled), tensors).load()


def _stand_in(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, isinstance(tensor, nn.Parameter), tensor.requires_grad


def _allocate(device: torch.device, shape: torch.Size, dtype: torch.dtype, is_parameter: bool, trains: bool) -> Tensor:
    empty = torch.empty(shape, dtype=dtype, device=device)
    return nn.Parameter(empty, trains) if is_parameter else empty


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, device: torch.device) -> None:
        super().__init__(file)
        self._device = device
        self.tensors: dict[int, Tensor] = {}

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, Tensor) or value.device != self._device:
            return None
        self.tensors[id(value)] = value
        return id(value)

    def reducer_override(self, value: Any) -> Any:
        """FairScale's activation checkpoints hold their module by a weak reference."""
        return (_refer_to, (value(),)) if type(value) is weakref.ref else NotImplemented


def _refer_to(value: object) -> weakref.ref[object]:
    return weakref.ref(value)


class _Unpacker(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, tensors: dict[int, Tensor]) -> None:
        super().__init__(file)
        self._tensors = tensors

    def persistent_load(self, key: int) -> Tensor:
        return self._tensors[key]
