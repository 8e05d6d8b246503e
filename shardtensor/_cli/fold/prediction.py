"""What is kept of a fold."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Prediction:
    """One sample without its PAE matrix, which is too large to keep for each. Atoms are in the assembly's order."""

    seed: int
    sample: int  # from 1 for each seed
    coordinates: np.ndarray  # [atoms, 3], in angstroms
    plddt: np.ndarray  # [atoms], 0 to 100
    ptm: float
    iptm: float | None  # None for one chain
    #: ``[i, j]`` scores chain ``i`` when the prediction is aligned on chain ``j``.
    chain_pair_iptm: np.ndarray

    @property
    def ranking_score(self) -> float:
        """A complex is ranked mostly by its interfaces."""
        return self.ptm if self.iptm is None else 0.8 * self.iptm + 0.2 * self.ptm
