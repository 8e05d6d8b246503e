"""A package with a command of its own, and faults on request: ``toy fold FOLDER [FAULT]``.

Run as a module, it is ``shardtensor`` with an integration for that command.
"""

import os
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist

import shardtensor as st
from shardtensor._cli.main import main
from shardtensor._cli.run import integrations, team
from shardtensor._cli.run.integrations.interface import Call, Integration


class Model(torch.nn.Linear):
    def forward(self, batch, fault=None):
        pair = super().forward(batch["pair"] + torch.randn_like(batch["pair"]))
        pair = torch.einsum("ikc,jkc->ijc", pair, pair)
        is_chosen = dist.is_initialized() and fault and fault.endswith(f"on-{dist.get_rank()}")
        if fault == "memory-on-all" or (is_chosen and fault.startswith("memory")):
            raise torch.OutOfMemoryError("The device is full")
        if is_chosen and fault.startswith("death"):
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "model-error":
            raise ValueError("A wrong input")
        return {"pair": pair + pair.transpose(0, 1), "is_sharded": isinstance(pair, st.ShardTensor)}


def command():
    _, _, folder, *faults = sys.argv
    fault = faults[0] if faults else None
    assert not dist.is_initialized() and {"WORLD_SIZE", "SLURM_NTASKS"}.isdisjoint(os.environ)
    print("Searching")
    if fault == "slow-search":
        time.sleep(1.5 * float(os.environ["SHARDTENSOR_TIMEOUT"]))
    if fault == "exit":
        sys.exit(7)
    torch.manual_seed(0)
    model = Model(4, 4)
    for length in () if fault == "no-input" else (2, 7, 5):
        torch.manual_seed(length)
        try:
            result = model({"pair": torch.randn(length, length, 4)}, fault if length == 7 else None)
        except torch.OutOfMemoryError:
            print(f"Skipping {length}")
        else:
            torch.save(result, Path(folder, f"{length}.pt"))


def _step(model, batch):
    return model.forward(batch, batch["fault"])


def _forward(runner, _, model, batch, fault=None):
    return runner(Call(model, batch | {"fault": fault}, {"pair": (0, 1)}, _step))


TOY = Integration("toy", "1.0", "toy", "fold", {"tests.run.toy.Model.forward": _forward})


def install(folder, version="1.0", script="toy"):
    """Write what pip would, so that the package is found if the folder is on the path."""
    (info := folder / f"toy-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: toy\nVersion: {version}\n")
    (info / "entry_points.txt").write_text(f"[console_scripts]\n{script} = tests.run.toy:command\n")


def register(setitem, **changes):
    setitem(integrations.INTEGRATIONS, ("toy", "fold"), replace(TOY, **changes))
    setitem(vars(team), "_PATIENCE", 3.0)


if __name__ == "__main__":
    from tests.run import toy

    toy.register(dict.__setitem__)
    sys.exit(main())
