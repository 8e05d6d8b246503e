"""What the checkpoint in ``format_1`` holds. Release 0.1.0 saved ``trained(mesh)`` there from two ranks.

That folder must open for ever, so never write it again.
"""

from collections import deque
from types import SimpleNamespace

import torch
from tensordict import TensorDict
from torch import nn

from shardtensor.checkpoint import RandomState
from shardtensor.testing import Sharded


def fresh(mesh=None, scale=0):
    def pair():
        whole = scale * torch.arange(15.0).view(5, 3)
        return Sharded(whole, (0, (4, 1))).on(mesh) if mesh else whole

    model = nn.Linear(2, 1, bias=False)
    nn.init.constant_(model.weight, scale)
    optimiser = torch.optim.SGD(model.parameters(), 0.5, momentum=0.5)
    return {
        "model": model,
        "optimiser": optimiser,
        "schedule": torch.optim.lr_scheduler.StepLR(optimiser, 1, 0.5),
        "schedules": [torch.optim.lr_scheduler.StepLR(optimiser, 5)],
        "random": RandomState(),
        "pair": pair(),
        "sample": TensorDict({"pair": pair(), "inner": {"mask": torch.full((5,), bool(scale))}}, [5]),
        "others": {3: [], "space": SimpleNamespace(step=7 * scale), "recent": deque([scale], 4)},
    }


def trained(mesh=None):
    state = fresh(mesh, 1)
    state["model"](torch.ones(2)).backward()
    for stepped in (state["optimiser"], state["schedule"], *state["schedules"]):
        stepped.step()
    torch.manual_seed(11)
    return state
