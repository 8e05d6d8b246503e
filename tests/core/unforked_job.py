"""One of two ranks that share neither a hash seed nor any generator's state."""

import random
import string

import numpy as np
import torch

import shardtensor as st

mesh = st.init_meshes(2).domain
sample = {key: torch.full((5, 2), float(number)) for number, key in enumerate(string.ascii_lowercase)}
sample = st.scatter_sample(sample, 0, mesh, dict.fromkeys(sample, (0,)))
with st.domain_parallel(mesh):
    moved = sample["b"][:, None].to(torch.float64) @ torch.from_numpy(np.random.rand(2, 2)) * random.random()
    print("total", moved.sum(dim=None, dtype=torch.float32).item())
try:
    for key in set(sample):
        sample[key].mean().item()  # over a set
except st.ShardingError as error:
    print(error)
torch.distributed.destroy_process_group()
