"""Keeping a module's weights on the CPU except while it runs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from shardtensor._base.context import local_work
from shardtensor._base.errors import ShardingError
from shardtensor._tensor.gradients import watch
from shardtensor._tensor.tensor import ShardTensor
from shardtensor._torch import autograd, modules

M = TypeVar("M", bound=nn.Module)

_HOOKS = "_shardtensor_offload"


def offload(module: M, device: torch.device | str) -> M:
    """Keep a module's parameters and buffers on the CPU, and copy them to ``device`` for each call of it.

    It works in place, through hooks, and returns the module. Tensors passed directly as arguments go to
    ``device`` too. A submodule that is called on its own, as a checkpoint does, fetches just its own weights.
    Gradients reach the parameters on the CPU; autograd holds the copies that it needs until backward has run.

    Raises:
        ShardingError: If the module's weights are sharded. FSDP2 has ``CPUOffloadPolicy`` for that.
    """
    device = torch.device(device)
    _refuse_sharded(module)
    for part in module.modules():
        if hooks := vars(part).get(_HOOKS):
            hooks.reset()
    for _, name, tensor in _slots(module):
        if tensor.is_meta:
            raise ValueError(f"Cannot offload {name}: it is on the meta device. Load the weights first.")
        if not isinstance(tensor, ShardTensor):
            # Not module.cpu(), which would untie shared buffers.
            tensor.data = tensor.data.cpu()
            if tensor.is_leaf and tensor.grad is not None:
                tensor.grad.data = tensor.grad.data.cpu()
    for part in module.modules():
        if hooks := vars(part).get(_HOOKS):
            hooks.device, hooks.moves_inputs = device, hooks.moves_inputs or part is module
        elif any(_slots(part)):
            hooks = vars(part)[_HOOKS] = _Hooks(device, moves_inputs=part is module)
            part.register_forward_pre_hook(hooks.enter, prepend=True, with_kwargs=True)
            part.register_forward_hook(hooks.leave, always_call=True)
    return module


class _Loan(NamedTuple):
    """A copy that stands in a module's table of parameters or buffers for one call."""

    table: dict[str, Any]
    name: str
    original: Tensor
    copy: Tensor
    version: int


@dataclass
class _Hooks:
    device: torch.device
    moves_inputs: bool
    #: The loans of each call in progress. A call inside another finds nothing left to fetch.
    calls: list[list[_Loan]] = field(default_factory=list)

    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.calls.append(loans := [])
        _refuse_sharded(module)
        copies: dict[int, Tensor] = {}
        tracks_gradients = torch.is_grad_enabled()
        # Inference tensors would have no version to tell of writes.
        with local_work(), torch.inference_mode(False), torch.set_grad_enabled(tracks_gradients):
            for table, name, tensor in _slots(module):
                if id(tensor) not in copies:
                    copies[id(tensor)] = self._fetched(tensor)
                if (copy := copies[id(tensor)]) is not tensor:
                    watch(copy)  # The ranks must complete a gradient while it is still on their device.
                    loans.append(_Loan(table, name, tensor, copy, autograd.version(copy)))
                    table[name] = copy
        if self.moves_inputs:
            return tuple(map(self._fetched, args)), {key: self._fetched(value) for key, value in kwargs.items()}
        return None

    def leave(self, *_: object) -> None:
        for loan in self.calls.pop() if self.calls else ():
            _give_back(loan)

    def reset(self) -> None:
        """End the calls that were left open, as torch runs no hook after a KeyboardInterrupt."""
        while self.calls:
            self.leave()

    def _fetched(self, value: Any) -> Any:
        is_home = isinstance(value, Tensor) and not isinstance(value, ShardTensor | DTensor) and value.is_cpu
        return _transfer(value, self.device) if is_home else value


def _transfer(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device)


def _give_back(loan: _Loan) -> None:
    table, name, original, copy, version = loan
    current = table.get(name)
    if current is copy:
        table[name] = original
        # Batch norm writes to its buffers without changing their version.
        if (autograd.version(copy) != version or not isinstance(original, nn.Parameter)) and not copy.is_meta:
            with local_work(), torch.inference_mode(original.is_inference()):
                value = copy.detach().cpu()
                if not torch.equal(value, original):  # A constant may be an expanded tensor, which takes no writes.
                    original.data.copy_(value)
    elif type(current) is Tensor and not current.is_meta:  # The call assigned a new buffer.
        table[name] = current.cpu()


def _slots(module: nn.Module) -> Iterator[tuple[dict[str, Any], str, Tensor]]:
    for part in module.modules():
        for table in modules.tensor_tables(part):
            yield from [(table, name, tensor) for name, tensor in table.items() if tensor is not None]


def _refuse_sharded(module: nn.Module) -> None:
    is_managed = any(isinstance(part, FSDPModule) for part in module.modules())
    if is_managed or any(isinstance(parameter, DTensor | ShardTensor) for parameter in module.parameters()):
        raise ShardingError(
            f"offload() cannot move the weights of {type(module).__name__}, because they are sharded. "
            "Use fully_shard(..., offload_policy=CPUOffloadPolicy()) to shard and offload them."
        )
