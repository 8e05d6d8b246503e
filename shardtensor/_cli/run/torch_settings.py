"""The settings of torch that a command chooses on the first rank, and under which all ranks must compute."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class TorchSettings:
    device_type: str
    autocast: torch.dtype | None
    default_dtype: torch.dtype
    matmul_precision: str
    is_deterministic: bool
    only_warns: bool

    @classmethod
    def current(cls, device: torch.device) -> TorchSettings:
        return cls(
            device.type,
            torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None,
            torch.get_default_dtype(),
            torch.get_float32_matmul_precision(),
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        )

    @contextmanager
    def applied(self) -> Iterator[None]:
        """All but autocast outlast the block, as they do on the first rank."""
        torch.set_default_dtype(self.default_dtype)
        torch.set_float32_matmul_precision(self.matmul_precision)
        torch.use_deterministic_algorithms(self.is_deterministic, warn_only=self.only_warns)
        with torch.autocast(self.device_type, self.autocast, enabled=self.autocast is not None):
            yield
