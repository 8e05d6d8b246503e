"""ipTM for all pairs of chains at once. The model's own loop over the pairs costs collectives for each."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

MAX_PAE = 32.0  # the upper edge of the model's last bin, in angstroms


def tm_sums_by_chain(pae_logits: Tensor, asym_id: Tensor, chains: int) -> Tensor:
    """``[tokens, chains]``: each chain's expected TM terms, added up, when aligned on the token."""
    tokens, bins = pae_logits.shape[-2:]
    errors = (torch.arange(bins, device=pae_logits.device) + 0.5) * (MAX_PAE / bins)
    scale = 1.24 * (max(tokens, 19) - 15) ** (1 / 3) - 1.8  # d0 of Zhang and Skolnick, 2004
    terms = (pae_logits.softmax(-1, dtype=torch.float32) / (1 + (errors / scale) ** 2)).sum(-1)
    membership = asym_id[..., None] == torch.arange(chains, device=asym_id.device)
    return (terms @ membership.float())[0]


def interface_scores(sums: np.ndarray, asym_id: np.ndarray) -> tuple[float | None, np.ndarray]:
    """The ipTM of the complex, and that of each pair of chains: the best token's mean term."""
    sizes = np.bincount(asym_id)
    by_pair = np.maximum.reduceat(sums / sizes, np.cumsum(sizes) - sizes).T.astype(np.float32)
    if len(sizes) == 1:
        return None, by_pair
    to_others = sums.sum(axis=1, dtype=np.float64) - sums[np.arange(len(sums)), asym_id]
    return float((to_others / (len(sums) - sizes[asym_id])).max()), by_pair
