"""Read a job in the JSON of AlphaFold 3, or of AlphaFold's server."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from shardtensor._cli.fold.errors import FoldError, located, printable, quoted
from shardtensor._cli.fold.inputs import alignments
from shardtensor._cli.fold.inputs.description import Complex, Kind, Molecule
from shardtensor._cli.fold.inputs.documents import (
    as_flag,
    as_list,
    as_site,
    as_text,
    as_texts,
    as_whole,
    description_of,
    fields,
    modifications,
    one_of,
)
from shardtensor._cli.fold.inputs.molecules import ccd_ligand, polymer, smiles_ligand
from shardtensor._cli.fold.inputs.text import Folder, read_text

MAX_SEEDS = 1_000

_POLYMERS: dict[str, Kind] = {"protein": "protein", "dna": "dna", "rna": "rna"}
_SERVER_POLYMERS: dict[str, Kind] = {"proteinChain": "protein", "dnaSequence": "dna", "rnaSequence": "rna"}
_JOB_KEYS = ("modelSeeds", "dialect", "version", "bondedAtomPairs", "userCCD", "userCCDPath")
_UNPAIRED_KEYS = ("unpairedMsa", "unpairedMsaPath")
_ALIGNMENT_KEYS = (*_UNPAIRED_KEYS, "pairedMsa", "pairedMsaPath")
_POLYMER_KEYS = {
    "protein": (*_ALIGNMENT_KEYS, "templates", "useStructureTemplate", "maxTemplateDate", "glycans"),
    "rna": _UNPAIRED_KEYS,
    "dna": (),
}


def read_job(document: object, folder: Folder) -> Complex:
    found = Complex()
    job = fields(document, ("sequences",), _JOB_KEYS, found.warnings)
    if (dialect := as_text(job.get("dialect", "alphafold3"), "dialect")) not in ("alphafold3", "alphafoldserver"):
        raise FoldError(f"the dialect {quoted(dialect)} is neither 'alphafold3' nor 'alphafoldserver'.")
    found.name = printable(as_text(job.get("name", ""), "name"))
    found.seeds = tuple(dict.fromkeys(as_whole(seed, "a seed", 0) for seed in as_list(job.get("modelSeeds"))))
    if len(found.seeds) > MAX_SEEDS:
        raise FoldError(f"modelSeeds holds more than the limit of {MAX_SEEDS:,} seeds.")
    found.dictionary = _inline_or_file(job, "userCCD", folder)
    for number, item in enumerate(as_list(job["sequences"]), 1):
        with located(f"entry {number} of 'sequences'"):
            _add_entry(found, item, folder)
    for number, bond in enumerate(as_list(job.get("bondedAtomPairs")), 1):
        with located(f"entry {number} of 'bondedAtomPairs'"):
            if not isinstance(bond, list) or len(bond) != 2:
                raise FoldError("a bond must be a list of two atoms.")
            found.bonds.append((as_site(bond[0]), as_site(bond[1])))
    return found


def _add_entry(found: Complex, item: object, folder: Folder) -> None:
    """AlphaFold 3 lists the ids of a molecule's copies, and the server counts them."""
    word, content = one_of(item, (*_POLYMERS, *_SERVER_POLYMERS, "ligand", "ion"))
    if kind := (_POLYMERS | _SERVER_POLYMERS).get(word):
        entry = fields(content, ("sequence",), ("id", "count", "modifications", *_POLYMER_KEYS[kind]))
        molecule = _polymer(found, kind, entry, folder)
    else:
        entry = fields(content, optional=("id", "count", "ccdCodes", "smiles", word))
        molecule = _ligand(entry, word)
    count = as_whole(entry.get("count", 1), "count")
    if "id" not in entry:
        found.add_copies(molecule, count)
        return
    ids = as_texts(entry["id"], "id")
    if "count" in entry and count != len(ids):
        raise FoldError(f"count is {count}, but 'id' lists {len(ids)}. Give one id for each copy.")
    found.add(molecule, ids)


def _ligand(entry: dict[str, Any], word: str) -> Molecule:
    given = [key for key in ("ccdCodes", "smiles", word) if as_list(entry.get(key))]
    if len(given) != 1:
        raise FoldError(f"a ligand needs exactly one of 'ccdCodes', 'smiles' and {word!r}.")
    if given == ["smiles"]:
        return smiles_ligand(as_text(entry["smiles"], "smiles"), description_of(entry))
    return ccd_ligand(as_texts(entry[given[0]], given[0]), description_of(entry))


def _polymer(found: Complex, kind: Kind, entry: dict[str, Any], folder: Folder) -> Molecule:
    keys = ("ptmPosition", "ptmType") if kind == "protein" else ("basePosition", "modificationType")
    sequence = as_text(entry["sequence"], "sequence")
    molecule = polymer(kind, sequence, modifications(entry, *keys), description_of(entry))
    if entry.get("glycans"):
        raise FoldError(
            "'glycans' does not say which atoms are linked. "
            "Give each glycan as a ligand with 'ccdCodes', and its links in 'bondedAtomPairs'."
        )
    if entry.get("templates") or as_flag(entry.get("useStructureTemplate", "maxTemplateDate" in entry), "templates"):
        found.ignore("templates")
    if kind != "protein":
        if any(entry.get(key) for key in _UNPAIRED_KEYS):
            found.ignore("alignments of RNA")
        return molecule
    if not any(key in entry for key in _ALIGNMENT_KEYS):
        found.ignore_search()
    parts = []
    for key, read in (("unpairedMsa", alignments.unpaired), ("pairedMsa", alignments.paired)):
        with located(key):
            if (text := _inline_or_file(entry, key, folder)) or entry.get(f"{key}Path"):
                parts.append(read(text, molecule))
    return replace(molecule, alignment=alignments.joined(parts))


def _inline_or_file(entry: dict[str, Any], key: str, folder: Folder) -> str:
    text, name = (as_text(entry.get(each, ""), each) for each in (key, f"{key}Path"))
    if text and name:
        raise FoldError(f"both {key!r} and '{key}Path' are given. Keep one.")
    if not name:
        return text
    with located(path := folder.find(name)):
        return read_text(path)
