"""A made-up complex of two protein chains and glycerol, and the chemical components that it needs."""

import functools
import random

import biotite.structure.info
import gemmi
import numpy as np
from biotite.interface.rdkit import to_mol
from biotite.sequence import ProteinSequence
from biotite.structure.io.pdb import PDBFile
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


def write_template(path, sequence):
    """An mmCIF file of one chain, A, whose residues lie along a random walk."""
    codes, residues = [ProteinSequence.convert_letter_1to3(letter) for letter in sequence], []
    for number, (code, place) in enumerate(zip(codes, positions(len(codes)), strict=True), 1):
        atoms = biotite.structure.info.residue(code)
        atoms = atoms[(atoms.element != "H") & (atoms.atom_name != "OXT")]
        atoms.res_id[:], atoms.chain_id[:], atoms.hetero[:], atoms.coord = number, "A", False, atoms.coord + 3 * place
        residues.append(atoms)
    (file := PDBFile()).set_structure(biotite.structure.concatenate(residues))
    structure = gemmi.read_pdb_string("\n".join(file.lines))
    structure.setup_entities()
    structure.entities[0].full_sequence = codes
    structure.assign_label_seq_id()
    structure.make_mmcif_document().write_file(str(path))
    return str(path)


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
