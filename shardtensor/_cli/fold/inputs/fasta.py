"""Read FASTA: plain, with Boltz's or Chai's typed headers, or with the Protein Data Bank's lists of copies."""

from __future__ import annotations

import difflib
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple, cast

from shardtensor._cli.fold.errors import FoldError, located, quoted
from shardtensor._cli.fold.inputs.alignments import with_alignment_file
from shardtensor._cli.fold.inputs.description import MAX_CHAINS, Complex, Kind, Molecule, Site, free_ids, require_size
from shardtensor._cli.fold.inputs.molecules import ccd_ligand, polymer, smiles_ligand
from shardtensor._cli.fold.inputs.text import Folder, Record, records

_POLYMERS = ("protein", "dna", "rna")
_BOLTZ_TYPES = (*_POLYMERS, "ccd", "smiles")
_CHAI_TYPES = (*_POLYMERS, "ligand", "glycan")
# As in "Chains A, C[auth X]". The author's id is the one that papers and viewers show.
_DATABANK_CHAINS = re.compile(r"Chains?\s+(\w+(?:\s*\[auth \w+\])?(?:\s*,\s*\w+(?:\s*\[auth \w+\])?)*)", re.I | re.A)
_PDBE_HEADER = re.compile(r"pdb\|\w{4}\|(\w{1,2}(?: +\w{1,2})*)", re.A)
_MODIFIED_RESIDUE = re.compile(r"\((\w+)\)")
_GLYCAN_PART = re.compile(r"\(\s*(\d)-(\d)\s*(\w+)\s*|\)\s*")
_CAPITALISED_WORD = re.compile(r"[A-Z][a-z]+:?(\s|$)")


class _Header(NamedTuple):
    type: str | None = None  # None if only the letters can tell
    ids: Sequence[str] = ()
    #: Whether the ids may give way to others, as when two entries of the Protein Data Bank both have a chain A.
    ids_may_change: bool = True
    description: str = ""
    alignment: str = ""
    is_databank: bool = False


def read_fasta(text: str, folder: Folder) -> Complex:
    """One complex of all records."""
    listed = list(itertools.islice(records(text), MAX_CHAINS + 1))
    require_size(0, len(listed))
    if not listed:
        raise FoldError("the file holds no sequence.")
    if listed[0].header is None:
        _require_bare_sequence(listed)
    headers = []
    for record in listed:
        with located(_place(record)):
            headers.append(_read_header(record.header or ""))
    found = Complex()
    fixed = {chain for header in headers if not header.ids_may_change for chain in header.ids}
    spare = free_ids({chain for header in headers for chain in header.ids})
    for record, header in zip(listed, headers, strict=True):
        with located(_place(record)):
            molecules, links = _read_body(record.lines, header, folder)
            if len(molecules) > 1 and (len(header.ids) > 1 or not header.ids_may_change):
                raise FoldError("the header names its chains, so ':' cannot part them. Give each its own record.")
            for molecule in molecules:
                for wanted in (len(molecules) == 1 and header.ids) or [""]:
                    is_taken = header.ids_may_change and (wanted in found.chains or wanted in fixed)
                    chain = next(spare) if is_taken or not wanted else wanted
                    if is_taken:
                        found.warnings.append(f"the chain id {wanted} is used twice, so one of them becomes {chain}.")
                    found.add(molecule, [chain])
                    found.bonds += [(Site(chain, *first), Site(chain, *second)) for first, second in links]
    return found


def _place(record: Record) -> str:
    return f"line {record.line_number}" + (f" ({quoted('>' + record.header)})" if record.header else "")


def _require_bare_sequence(listed: Sequence[Record]) -> None:
    """A title such as "Light chain" spells amino acids, so a file with no header must look like wrapped letters."""
    first, *others = listed[0].lines
    if len(listed) > 1:
        raise FoldError(
            f"there is text before the first header, on line {listed[0].line_number}. "
            "Delete it or, if it is a sequence, give it a '>' header."
        )
    if not others or first.endswith(":"):
        return
    is_in_tens = all(len(word) == 10 for word in first.split()[:-1])
    is_same_case = (first.isupper() and others[0].isupper()) or (first.islower() and others[0].islower())
    if not (is_in_tens and is_same_case and len(first) >= len(others[0].rstrip("*:"))):
        raise FoldError(
            f"line {listed[0].line_number}, {quoted(first)}, may be a title or a chain of its own, and the file has "
            "no header. Start each title with '>', and put one above each sequence."
        )


def _read_header(header: str) -> _Header:
    fields = [field.strip() for field in header.split("|")]
    if len(fields) == 1:
        return _Header(description=header)
    first, second = fields[0].lower(), fields[1].lower()
    if first in _CHAI_TYPES:
        name = fields[1].removeprefix("name=")
        kind = "smiles" if first == "ligand" else first
        return _Header(kind, [name] if re.fullmatch("[A-Z]{1,2}", name) else [], description=name)
    if second in _BOLTZ_TYPES:
        return _Header(second, [fields[0]], ids_may_change=False, alignment="|".join(fields[2:]).rstrip("|"))
    if chains := _DATABANK_CHAINS.fullmatch(fields[1]):
        ids = [re.findall(r"\w+", chain)[-1] for chain in chains[1].split(",")]
        return _Header(ids=ids, description=header, is_databank=True)
    if chains := _PDBE_HEADER.fullmatch(header):
        return _Header(ids=chains[1].split(), description=header, is_databank=True)
    if re.match(r"chains\s", second):
        raise FoldError("the list of chains cannot be read. Write it as in '>1ABC_1|Chains A, C|name'.")
    types = [*_BOLTZ_TYPES, *_CHAI_TYPES, "ion"]
    if any(word.isalpha() and difflib.get_close_matches(word[:20], types, cutoff=0.82) for word in (first, second)):
        raise FoldError(
            f"the header seems to give a type. Write '>ID|TYPE' with one of {', '.join(_BOLTZ_TYPES)}; "
            f"or '>TYPE|name=NAME' with one of {', '.join(_CHAI_TYPES)}."
        )
    return _Header(description=header)


_Link = tuple[tuple[int, str], tuple[int, str]]


def _read_body(lines: Sequence[str], header: _Header, folder: Folder) -> tuple[list[Molecule], list[_Link]]:
    """The record's molecules, and the bonds between the residues of each."""
    if header.alignment and header.type != "protein":
        raise FoldError("only a protein takes an alignment. Remove the header's third field.")
    if header.type == "smiles":
        return [smiles_ligand("".join(lines), header.description)], []
    if header.type == "ccd":
        return [ccd_ligand([" ".join(lines)] if lines else [], header.description)], []
    if header.type == "glycan":
        codes, links = _read_glycan("".join(lines))
        return [ccd_ligand(codes, header.description)], links
    parts = " ".join(lines).split(":")
    require_size(0, len(parts))
    molecules = []
    for number, part in enumerate(parts, 1):
        try:
            molecules.append(with_alignment_file(_read_polymer(part, header), header.alignment, folder))
        except FoldError as error:
            raise FoldError(f"chain {number}: {error}" if len(parts) > 1 else str(error)) from None
    _refuse_prose(lines)
    return molecules, []


def _refuse_prose(lines: Sequence[str]) -> None:
    """A note below a header or a sequence may spell amino acids too."""
    has_capital_lines = any(line.isupper() for line in lines)
    for line in lines:
        is_phrase = has_capital_lines and not line.isupper() and any(len(word) != 10 for word in line.split()[:-1])
        if is_phrase or _CAPITALISED_WORD.match(line):
            raise FoldError(
                f"{quoted(line)} reads like words. Start a note with '#', or write the sequence in one case."
            )


def _read_polymer(text: str, header: _Header) -> Molecule:
    if header.type is None:
        kind = _kind_by_letters("".join(text.split()).upper().removesuffix("*"), header)
        # The Protein Data Bank writes X for an unknown nucleotide too.
        return polymer(kind, text if kind == "protein" else text.upper().replace("X", "N"), (), header.description)
    kind = cast(Kind, header.type)
    # Chai writes a modified residue as its CCD code, in brackets.
    pieces = _MODIFIED_RESIDUE.split(text)
    letters, codes = pieces[::2], pieces[1::2]
    positions = itertools.accumulate(len("".join(piece.split())) + 1 for piece in letters)
    unknown = "X" if kind == "protein" else "N"
    return polymer(kind, unknown.join(letters), zip(positions, codes, strict=False), header.description)


def _kind_by_letters(sequence: str, header: _Header) -> Kind:
    """U is no amino acid here, but A, C, G, T and N are, so DNA needs more evidence than RNA."""
    letters = set(sequence)
    if letters <= set("ACGUNX") and "U" in letters:
        return "rna"
    if not letters <= set("ACGTNX"):
        return "protein"
    looks_like_dna = len(sequence) >= 6 and len(letters & set("ACGT")) >= 3
    if header.is_databank:
        if "T" not in letters and re.search(r"RNA\b|5'-R\(", header.description):
            return "rna"
        if re.search(r"DNA\b|5'-D\(", header.description) or (looks_like_dna and "T" in letters):
            return "dna"
    if looks_like_dna:
        raise FoldError(
            "the letters could be a nucleic acid or a protein. Say which in the header: '>A|dna', '>A|rna' or "
            "'>A|protein', with a chain id for A."
        )
    return "protein"


def _read_glycan(text: str) -> tuple[list[str], list[_Link]]:
    """Chai's ``NAG(4-1 NAG)``: each branch gives the oxygen of its parent, then its own carbon."""
    broken = FoldError(f"the glycan {quoted(text)} cannot be read. Write it as in 'NAG(4-1 NAG(4-1 BMA))'.")
    if not (part := re.match(r"(\w+)\s*", text)):
        raise broken
    codes, links, open_sugars = [part[1]], [], [1]
    while part.end() < len(text):
        if not (part := _GLYCAN_PART.match(text, part.end())) or not open_sugars:
            raise broken
        if part[3]:
            codes.append(part[3])
            require_size(len(codes), 1)
            links.append(((open_sugars[-1], f"O{part[1]}"), (len(codes), f"C{part[2]}")))
            open_sugars.append(len(codes))
        else:
            open_sugars.pop()
    if open_sugars != [1]:
        raise broken
    return codes, links
