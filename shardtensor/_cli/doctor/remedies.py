"""What to do about failures that are known by their message."""

from __future__ import annotations

import re

FABRIC_MANAGER = (
    "NVSwitch needs Fabric Manager: start it with `systemctl start nvidia-fabricmanager`, and reset the GPUs if it was "
    "restarted. Where you cannot, set NCCL_NVLS_ENABLE=0."
)
SHARED_MEMORY = "Give the container more shared memory (--shm-size=16g or --ipc=host), or set NCCL_SHM_DISABLE=1."
_UNKNOWN = "Run again with NCCL_DEBUG=INFO and TORCH_CPP_LOG_LEVEL=INFO, and look for the first warning."

#: The first match holds.
_KNOWN = {
    r"nvls|NVLink SHARP|multicast|system not yet initialized|error 802|Cuda failure (1|401) ": FABRIC_MANAGER,
    r"/dev/shm|shared memory|bus error": SHARED_MEMORY,
    r"duplicate GPU|invalid device ordinal|of its own|but this machine shows": (
        "Start one rank for each GPU, and check CUDA_VISIBLE_DEVICES."
    ),
    r"driver version is insufficient|driver on your system is too old|no kernel image": (
        "This build of torch does not match the driver or the GPU. Update the driver, or install another build."
    ),
    r"ibv_|NET/IB": "Allow locked memory (ulimit -l unlimited). To rule InfiniBand out, set NCCL_IB_DISABLE=1.",
    r"peer access|p2p": "Turn off PCIe ACS and the IOMMU. To rule peer-to-peer copies out, set NCCL_P2P_DISABLE=1.",
    r"address already in use|EADDRINUSE": "Another job has this port. Change MASTER_PORT or --master-port.",
    r"out of memory": "Something else holds the GPU's memory (see nvidia-smi), or --megabytes is too large.",
    r"unable to find (address|interface)|no socket interface|connection refused|no route|unreachable|connectFullMesh": (
        "Name the interface that joins the nodes in NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME (see `ip address`), and "
        "let the firewall pass all ports between them."
    ),
    r"clients joined|client socket has timed out|wait timeout": (
        "Not every rank reached rank 0. Check MASTER_ADDR, MASTER_PORT, the number of nodes and the firewall."
    ),
    r"has not finished|timed out": (
        "The ranks have met, but data does not flow. Set NCCL_SOCKET_IFNAME, and try NCCL_P2P_DISABLE=1 and "
        "NCCL_IB_DISABLE=1 in turn to find the link at fault."
    ),
}


def remedy_for(message: str) -> str:
    return next((remedy for sign, remedy in _KNOWN.items() if re.search(sign, message, re.IGNORECASE)), _UNKNOWN)
