"""The atoms, bonds and reference shape of one residue or ligand."""

from __future__ import annotations

import functools
import io
import os
import pickle
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shardtensor._cli.fold.errors import FoldError, quoted

#: Finding a shape for more can take RDKit many minutes.
MAX_SMILES_ATOMS = 300
#: Biohub's own variable, which names its pickled dictionary.
BIOHUB_DICTIONARY = "ESMCFOLD_CCD_PATH"

_ORDERS = {1.0: "sing", 1.5: "arom", 2.0: "doub", 3.0: "trip"}
_COORDINATES = ("pdbx_model_Cartn_{}_ideal", "model_Cartn_{}")


class Atom(NamedTuple):
    name: str
    element: str  # as in the periodic table: "C", "Zn"
    charge: int = 0
    position: tuple[float, ...] = (0.0, 0.0, 0.0)
    #: Whether the atom goes when its residue is linked to another.
    leaves: bool = False


@dataclass(frozen=True)
class Component:
    """Heavy atoms only. A bond is two atom names and its order, in mmCIF's word for it."""

    code: str
    atoms: tuple[Atom, ...]
    bonds: tuple[tuple[str, str, str], ...] = ()


class Dictionary:
    """The Chemical Component Dictionary, with the user's own components before it."""

    def __init__(self, own: str = "") -> None:
        self._own = _read_own(own) if own else {}

    def __getitem__(self, code: str) -> Component:
        if component := self._own.get(code) or _published(code, os.environ.get(BIOHUB_DICTIONARY)):
            return component
        raise FoldError(
            f"{quoted(code)} is not a molecule of the Chemical Component Dictionary. "
            "Check the CCD code or, for a ligand, give a SMILES."
        )


@functools.lru_cache(maxsize=1024)
def _published(code: str, biohub_path: str | None) -> Component | None:
    if biohub_path and (molecule := _biohub_molecules(biohub_path).get(code)) and molecule.GetNumConformers():
        return _from_rdkit(code, molecule)
    from biotite.structure.info import get_from_ccd

    atoms = get_from_ccd("chem_comp_atom", code)
    return None if atoms is None else _from_tables(code, atoms, get_from_ccd("chem_comp_bond", code))


@functools.cache
def _biohub_molecules(path: str) -> Mapping[str, Any]:
    try:
        with open(path, "rb") as file:
            return dict(pickle.load(file))
    except Exception as error:  # A damaged pickle can raise anything.
        raise FoldError(f"cannot load {path}, which {BIOHUB_DICTIONARY} names: {error}.") from None


def _read_own(text: str) -> dict[str, Component]:
    from biotite import DeserializationError, InvalidFileError
    from biotite.structure.io.pdbx import CIFFile

    try:
        blocks = {name.upper(): block for name, block in CIFFile.read(io.StringIO(text)).items()}
        return {
            code: _from_tables(code, block["chem_comp_atom"], block.get("chem_comp_bond"))
            for code, block in blocks.items()
        }
    except (DeserializationError, InvalidFileError, KeyError, ValueError) as error:
        raise FoldError(f"userCCD is not in the mmCIF format of the Chemical Component Dictionary ({error}).") from None


def _from_tables(code: str, atoms: Any, bonds: Any) -> Component:
    """From the categories ``chem_comp_atom`` and ``chem_comp_bond``."""

    def column(table: Any, name: str, default: str | None = None) -> list[str]:
        if default is not None and name not in table:
            return [default] * table.row_count
        return list(table[name].as_array(str, masked_value=default).tolist())

    names, elements = column(atoms, "atom_id"), [symbol.capitalize() for symbol in column(atoms, "type_symbol")]
    charges = [int(float(charge)) for charge in column(atoms, "charge", "0")]
    leaves = [flag == "Y" for flag in column(atoms, "pdbx_leaving_atom_flag", "N")]
    heavy = [index for index, element in enumerate(elements) if element not in ("H", "D")]
    for element in {elements[index] for index in heavy} - set(atomic_numbers()):
        raise FoldError(f"the component {quoted(code)} has an atom of the unknown element {quoted(element)}.")
    if not heavy:
        raise FoldError(f"the component {quoted(code)} has no atom but hydrogen, which the model leaves out.")
    positions = _reference_positions(code, atoms, heavy)
    kept = {names[index] for index in heavy}
    if len(kept) < len(heavy):
        raise FoldError(f"the component {quoted(code)} has two atoms of one name.")
    links = []
    if bonds is not None:
        orders = [order.lower() for order in column(bonds, "value_order", "sing")]
        links = list(zip(column(bonds, "atom_id_1"), column(bonds, "atom_id_2"), orders, strict=True))
    return Component(
        code,
        tuple(
            Atom(names[index], elements[index], charges[index], tuple(position), leaves[index])
            for index, position in zip(heavy, positions.tolist(), strict=True)
        ),
        tuple(link for link in links if link[0] in kept and link[1] in kept),
    )


def _reference_positions(code: str, atoms: Any, heavy: list[int]) -> np.ndarray:
    """The ideal coordinates or, where they are incomplete, those from an experiment, centred."""
    for pattern in _COORDINATES:
        if all(pattern.format(axis) in atoms for axis in "xyz"):
            columns = [atoms[pattern.format(axis)].as_array(np.float32, masked_value=np.nan) for axis in "xyz"]
            positions = np.stack(columns, axis=1)[heavy]
            if np.isfinite(positions).all():
                return positions if pattern == _COORDINATES[0] else positions - positions.mean(axis=0)
    if len(heavy) == 1:
        return np.zeros((1, 3))
    raise FoldError(f"the component {quoted(code)} lacks the coordinates of some atoms. Give it as a SMILES.")


@functools.cache
def atomic_numbers() -> dict[str, int]:
    from gemmi import Element

    return {Element(number).name: number for number in range(1, 119)}


def from_smiles(smiles: str, code: str, seed: int) -> Component:
    """Atoms are named as Biohub and Boltz name them: by element, and canonical rank with the hydrogens counted."""
    from rdkit import Chem, rdBase
    from rdkit.Chem import rdDistGeom, rdForceFieldHelpers

    too_large = FoldError(f"the SMILES {quoted(smiles)} is over the limit of {MAX_SMILES_ATOMS} heavy atoms.")
    if len(smiles) > 16 * MAX_SMILES_ATOMS:
        raise too_large
    with rdBase.BlockLogs():
        unchecked = Chem.MolFromSmiles(smiles, sanitize=False) if smiles.isascii() and smiles.isprintable() else None
        if unchecked is None:
            raise FoldError(
                f"{quoted(smiles)} is not a SMILES. Check its brackets and ring numbers; a CCD code has its own field."
            )
        if unchecked.GetNumHeavyAtoms() > MAX_SMILES_ATOMS:
            raise too_large
        if problems := Chem.DetectChemistryProblems(unchecked):
            raise FoldError(f"the SMILES {quoted(smiles)} is no molecule: {problems[0].Message().strip()}.")
        if not unchecked.GetNumHeavyAtoms() or not all(atom.GetAtomicNum() for atom in unchecked.GetAtoms()):
            raise FoldError(f"the SMILES {quoted(smiles)} has a wildcard or no heavy atom. Give a whole molecule.")
        molecule = Chem.AddHs(Chem.MolFromSmiles(smiles))
        for atom, rank in zip(molecule.GetAtoms(), Chem.CanonicalRankAtoms(molecule), strict=True):
            atom.SetProp("name", f"{atom.GetSymbol().upper()}{rank + 1}")
        search = rdDistGeom.ETKDGv3()
        search.randomSeed, search.timeout = seed % 2**31, 60
        for search.useRandomCoords in (False, True):
            if rdDistGeom.EmbedMolecule(molecule, search) >= 0 and molecule.GetNumConformers():
                break
        else:
            raise FoldError(f"RDKit finds no shape for the SMILES {quoted(smiles)}. Check its stereochemistry.")
        with suppress(RuntimeError, ValueError):  # The force field lacks some metals, and the embedded shape serves.
            rdForceFieldHelpers.UFFOptimizeMolecule(molecule, maxIters=1000)
        molecule = Chem.RemoveHs(molecule)
        Chem.Kekulize(molecule, clearAromaticFlags=True)
        return _from_rdkit(code, molecule)


def _from_rdkit(code: str, molecule: Any) -> Component:
    from rdkit import Chem

    heavy = Chem.RemoveHs(molecule, sanitize=False)
    shapes = {shape.GetPropsAsDict().get("name"): shape for shape in reversed(list(heavy.GetConformers()))}
    positions = (shapes.get("Computed") or shapes.get("Ideal") or heavy.GetConformer()).GetPositions().tolist()
    atoms = [
        Atom(
            atom.GetProp("name"),
            atom.GetSymbol(),
            atom.GetFormalCharge(),
            tuple(position),
            bool(atom.HasProp("leaving_atom")) and atom.GetProp("leaving_atom") == "1",
        )
        for atom, position in zip(heavy.GetAtoms(), positions, strict=True)
    ]
    bonds = [
        (
            atoms[bond.GetBeginAtomIdx()].name,
            atoms[bond.GetEndAtomIdx()].name,
            _ORDERS.get(bond.GetBondTypeAsDouble(), "sing"),
        )
        for bond in heavy.GetBonds()
    ]
    return Component(code, tuple(atoms), tuple(bonds))
