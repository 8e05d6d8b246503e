"""A made-up complex of two protein chains and glycerol, and the chemical components that it needs."""

import functools
import random

import biotite.structure.info
import numpy as np
from biotite.interface.rdkit import to_mol
from biotite.sequence import ProteinSequence
from rdkit import Chem

LIGAND, LIGAND_TOKENS = "GOL", 6
LETTERS = "ACDEFGHIKLMNPQRSTVWY"
CODES = [*map(ProteinSequence.convert_letter_1to3, LETTERS), "UNK", LIGAND]


def chains(length):
    """Two sequences that, with the ligand, make ``length`` tokens."""
    residues = "".join(random.Random(0).choices(LETTERS, k=length - LIGAND_TOKENS))
    cut = len(residues) * 3 // 5
    return residues[:cut], residues[cut:]


def write_alignment(path, sequence, depth=5):
    draw = random.Random(1)
    rows = ["".join(x if draw.random() < 0.7 else draw.choice(LETTERS + "-") for x in sequence) for _ in range(depth)]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f">row{number}\n{row}\n" for number, row in enumerate([sequence, *rows[1:]])))
    return str(path)


def positions(atoms):
    """A random walk, so that some atoms are near each other and some are not."""
    return np.random.default_rng(0).normal(size=(atoms, 3)).cumsum(0).astype(np.float32)


@functools.cache
def molecule(code):
    """A component of Biotite's dictionary without its hydrogens, with ideal coordinates and named atoms."""
    atoms = biotite.structure.info.residue(code)
    mol = to_mol(atoms)
    for atom, name in zip(mol.GetAtoms(), atoms.atom_name, strict=True):
        atom.SetProp("name", name)
        atom.SetProp("leaving_atom", str(int(name == "OXT")))
    Chem.SanitizeMol(mol)
    Chem.AssignStereochemistryFrom3D(mol)
    return Chem.RemoveHs(mol)
