"""What is kept of a fold."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Prediction:
    """The best sample, in plain float32 tensors on the CPU. Atoms are in the order of the model's features."""

    coordinates: Tensor  # [atoms, 3], in angstroms
    atom_plddt: Tensor  # [atoms], 0 to 100
    residue_plddt: Tensor  # [residues], 0 to 100
    pae: Tensor  # of every ``pae_stride``-th residue against every other such, in angstroms
    pae_stride: int
    ptm: float
    iptm: float | None  # None for one chain
