"""Molecules from the words that files use for them, checked."""

from __future__ import annotations

import re
import string
from collections.abc import Iterable

from shardtensor._cli.fold.errors import FoldError, printable, quoted
from shardtensor._cli.fold.inputs.description import Kind, Molecule, require_size

_LETTERS = {"protein": "ACDEFGHIKLMNPQRSTVWYX", "dna": "ACGTN", "rna": "ACGUN"}
_ALPHABET_ADVICE = {
    "protein": "Use the 20 standard amino acids, and X or a modification for any other residue.",
    "dna": "DNA takes A, C, G and T, and N or a modification for any other base.",
    "rna": "RNA takes A, C, G and U, and N or a modification for any other base.",
}
_LETTER_ADVICE = {
    "*": "A '*' may only end a chain.",
    ">": "A header must start its line.",
    **dict.fromkeys("-.", "Remove the gaps or, if this is an alignment, give it as an .a3m file."),
    **dict.fromkeys(string.digits, "Remove the numbering."),
}
_THREE_LETTER_CODES = re.compile(
    r"(?:(?:ALA|ARG|ASN|ASP|CYS|GLN|GLU|GLY|HIS|ILE|LEU|LYS|MET|PHE|PRO|SER|THR|TRP|TYR|VAL|XAA|UNK|TER)[\s,-]*){2,}\*?",
    re.IGNORECASE,
)


def polymer(kind: Kind, text: str, modifications: Iterable[tuple[int, str]] = (), description: str = "") -> Molecule:
    """A chain from one-letter codes, in either case and with any spacing."""
    sequence = "".join(text.split()).removesuffix("*")
    require_size(len(sequence), 1)
    if not sequence:
        raise FoldError("there is no sequence.")
    # In unbroken capitals, two codes such as ALAVAL turn up among real peptides.
    could_be_letters = text.strip() == sequence and sequence.isalpha() and sequence.isupper() and len(sequence) == 6
    if kind == "protein" and not could_be_letters and _THREE_LETTER_CODES.fullmatch(text.strip()):
        raise FoldError(
            "the sequence reads as three-letter codes. Write it in one-letter codes, as in MKT for Met Lys Thr; "
            "or, if it already is, put a space after its first letter."
        )
    if unknown := re.search(f"[^{_LETTERS[kind]}{_LETTERS[kind].lower()}]", sequence):
        advice = _LETTER_ADVICE.get(unknown[0], _ALPHABET_ADVICE[kind])
        raise FoldError(f"unknown letter {unknown[0]!r} at position {unknown.start() + 1}. {advice}")
    changed: dict[int, str] = {}
    for position, code in modifications:
        if not 1 <= position <= len(sequence):
            raise FoldError(f"a modification is at position {position}, but positions run from 1 to {len(sequence)}.")
        if position in changed:
            raise FoldError(f"position {position} has two modifications. Keep one.")
        changed[position] = _code(code)
    return Molecule(kind, sequence.upper(), tuple(sorted(changed.items())), description=printable(description))


def ccd_ligand(codes: Iterable[str], description: str = "") -> Molecule:
    if not (checked := tuple(map(_code, codes))):
        raise FoldError("the ligand has no CCD code.")
    return Molecule("ligand", codes=checked, description=printable(description))


def smiles_ligand(smiles: str, description: str = "") -> Molecule:
    # RDKit would take whatever follows a space for a name, and fold part of the molecule.
    if len(smiles.split()) != 1:
        raise FoldError(f"the SMILES {quoted(smiles)} is empty or has a space in it. Give the SMILES alone.")
    return Molecule("ligand", smiles=smiles.strip(), description=printable(description))


def _code(text: str) -> str:
    """AlphaFold's server writes ``CCD_`` before each code."""
    return text.strip().upper().removeprefix("CCD_")
