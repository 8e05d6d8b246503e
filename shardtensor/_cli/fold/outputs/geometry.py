"""Count clashes and chain breaks, which confidence scores do not always show."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from shardtensor._cli.fold.errors import counted
from shardtensor._cli.fold.features.assembly import BACKBONE_LINKS, Assembly

#: In angstroms. Even a metal is further from its ligands, and a backbone's bonds are 1.3 to 1.6 long.
CLASH, BREAK = 1.5, 2.5
#: The search stops at so many for each atom, or a collapsed structure would take quadratic memory.
_NEIGHBOURS = 16


class Flaws(NamedTuple):
    clashing_atoms: int
    chain_breaks: int

    @property
    def warning(self) -> str | None:
        if not any(self):
            return None
        return (
            f"the best structure has {counted(self.clashing_atoms, 'clashing atom')} and "
            f"{counted(self.chain_breaks, 'chain break')}. Inspect it: very large folds can collapse."
        )


def find_flaws(assembly: Assembly, coordinates: np.ndarray) -> Flaws:
    """An atom clashes if it is too near an atom of another residue, and the two are not bonded."""
    from scipy.spatial import KDTree

    backbone = _backbone_bonds(assembly)
    lengths = np.linalg.norm(coordinates[backbone[:, 0]] - coordinates[backbone[:, 1]], axis=1)

    listed = [[end.residue.first_atom + end.offset for end in bond] for bond in assembly.bonds]
    bonds = np.concatenate([backbone, np.array(listed, dtype=np.int64).reshape(-1, 2)])
    sizes = [len(residue.component.atoms) for _, residue in assembly.residues()]
    residue_of = np.repeat(np.arange(len(sizes)), sizes)
    distances, neighbours = KDTree(coordinates).query(coordinates, _NEIGHBOURS, distance_upper_bound=CLASH)
    atoms, order = np.nonzero(np.isfinite(distances))
    pairs = np.stack([atoms, neighbours[atoms, order]], axis=1)
    pair_number = np.array([assembly.atoms, 1])
    is_bonded = np.isin(np.sort(pairs) @ pair_number, np.sort(bonds) @ pair_number)
    clashes = pairs[(residue_of[pairs[:, 0]] != residue_of[pairs[:, 1]]) & ~is_bonded]
    return Flaws(len(np.unique(clashes)), int((lengths > BREAK).sum()))


def _backbone_bonds(assembly: Assembly) -> np.ndarray:
    bonds = []
    for chain in assembly.chains:
        if link := BACKBONE_LINKS.get(chain.molecule.kind):
            for before, after in itertools.pairwise(chain.residues):
                last, first = before.offset_of(link[0]), after.offset_of(link[1])
                if last is not None and first is not None:
                    bonds.append((before.first_atom + last, after.first_atom + first))
    return np.array(bonds, dtype=np.int64).reshape(-1, 2)
