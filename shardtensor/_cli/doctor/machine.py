"""What one process can find out without any other."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from shardtensor._base.errors import format_bytes
from shardtensor._cli.doctor import remedies

OK, WARNING, FAILED = "ok", "warning", "FAILED"

_OPTIONAL = ("triton", "natten", "cuequivariance-torch", "transformers")
_VARIABLES = ("NCCL_", "TORCH_NCCL_", "GLOO_", "SHARDTENSOR_", "CUDA_VISIBLE_DEVICES")
_ENOUGH_SHARED_MEMORY = 2**30


class Finding(NamedTuple):
    check: str
    status: str
    detail: str
    remedy: str = ""


def _version(package: str) -> str | None:
    with suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(package)
    return None


def versions() -> str:
    found = {"shardtensor": _version("shardtensor"), "torch": torch.__version__, "Python": platform.python_version()}
    found |= {"CUDA": torch.version.cuda, "ROCm": torch.version.hip}
    if torch.distributed.is_nccl_available():
        found["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    found |= {package: _version(package) for package in _OPTIONAL}
    return ", ".join(f"{name} {version}" for name, version in found.items() if version)


def variables() -> str:
    return " ".join(f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith(_VARIABLES))


def describe_device(device: torch.device) -> str:
    if device.type == "cpu":
        return f"CPU, {torch.get_num_threads()} thread{'s' * (torch.get_num_threads() > 1)}"
    properties = torch.get_device_module(device).get_device_properties(device)
    return f"{properties.name}, {format_bytes(properties.total_memory)}"


def hazards(root: Path = Path("/")) -> list[Finding]:
    """States of an NVIDIA machine that are known to break or slow a job."""
    if not any(root.glob("dev/nvidia[0-9]*")):
        return []
    found = []
    if not torch.cuda.is_available() and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        remedy = "Install a CUDA build of torch that the driver supports."
        found.append(Finding("GPUs", WARNING, "the machine has some, but torch cannot use them", remedy))
    has_switches = any(root.glob("proc/driver/nvidia-nvswitch/devices/*"))
    if has_switches and os.environ.get("NCCL_NVLS_ENABLE") != "0" and not _is_running("nv-fabricmanage", root):
        detail = "not seen running; a container or a virtual machine may hide it"
        found.append(Finding("Fabric Manager", WARNING, detail, remedies.FABRIC_MANAGER))
    with suppress(OSError):
        if (free := shutil.disk_usage(root / "dev/shm").free) < _ENOUGH_SHARED_MEMORY:
            found.append(Finding("/dev/shm", WARNING, f"only {format_bytes(free)} free", remedies.SHARED_MEMORY))
    return found


def _is_running(name: str, root: Path) -> bool:
    """Whether a program of this name is running. The kernel keeps only 15 letters of a name."""
    for file in root.glob("proc/[0-9]*/comm"):
        with suppress(OSError):
            if file.read_text().strip() == name:
                return True
    return False
