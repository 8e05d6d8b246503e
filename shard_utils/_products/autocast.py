"""Calls that are rerouted above the dispatcher never reach torch's autocast, so they apply it themselves."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

_DEVICE_TYPES = {"cpu", "cuda", (torch.accelerator.current_accelerator() or torch.device("cpu")).type}


def to_autocast_dtype(*values: Any) -> list[Any]:
    if not any(map(torch.is_autocast_enabled, _DEVICE_TYPES)):
        return list(values)

    def cast(value: Any) -> Any:
        is_eligible = isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64
        if is_eligible and torch.is_autocast_enabled(device := value.device.type):
            return value.to(torch.get_autocast_dtype(device))
        return value

    return [cast(value) for value in values]
