"""The state of the global generators of Python, NumPy and torch."""

from __future__ import annotations

import hashlib
import pickle
import random
from typing import Any

import numpy as np
import torch

from shardtensor._base.context import local_work


def capture(device: torch.device | None = None) -> dict[str, Any]:
    """The states on the host, and that of ``device`` if it is given. They hold no tensors."""
    with local_work():
        state = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state().numpy()}
        if device and device.type != "cpu":
            state[device.type] = torch.get_device_module(device).get_rng_state(device).numpy()
    return state


def digest(state: dict[str, Any]) -> bytes:
    return hashlib.sha256(pickle.dumps(state)).digest()


def restore(state: dict[str, Any], device: torch.device | None = None) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    with local_work():
        torch.set_rng_state(torch.tensor(state["cpu"], device="cpu"))
        if device and device.type != "cpu" and device.type in state:
            torch.get_device_module(device).set_rng_state(torch.tensor(state[device.type], device="cpu"), device)


def seed_all(seed: int, stream: int) -> None:
    """Seed all three generators. Streams other than 0 hash the seed, since adding to it would make runs overlap."""
    if stream:
        seed = int(np.random.SeedSequence([seed, stream]).generate_state(1, np.uint64)[0])
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)
