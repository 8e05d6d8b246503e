"""Read Boltz's YAML."""

from __future__ import annotations

from typing import cast

from shardtensor._cli.fold.errors import FoldError, located, quoted
from shardtensor._cli.fold.inputs.alignments import with_alignment_file
from shardtensor._cli.fold.inputs.description import Complex, Kind, Site
from shardtensor._cli.fold.inputs.documents import (
    as_flag,
    as_list,
    as_site,
    as_text,
    as_texts,
    description_of,
    fields,
    modifications,
    one_of,
)
from shardtensor._cli.fold.inputs.molecules import ccd_ligand, polymer, smiles_ligand
from shardtensor._cli.fold.inputs.text import Folder


def read_job(document: object, folder: Folder) -> Complex:
    found = Complex()
    job = fields(document, ("sequences",), ("version", "constraints", "templates", "properties"), found.warnings)
    if (version := as_text(job.get("version", "1"), "version")) not in ("1", "1.0"):
        raise FoldError(f"the version is {quoted(version)}, but Boltz's format has only version 1.")
    for number, item in enumerate(as_list(job["sequences"]), 1):
        with located(f"entry {number} of 'sequences'"):
            kind, content = one_of(item, ("protein", "dna", "rna", "ligand"))
            if kind == "ligand":
                _add_ligand(found, content)
            else:
                _add_polymer(found, cast(Kind, kind), content, folder)
    for number, item in enumerate(as_list(job.get("constraints")), 1):
        with located(f"entry {number} of 'constraints'"):
            kind, content = one_of(item, ("bond", "pocket", "contact"))
            if kind == "bond":
                ends = fields(content, ("atom1", "atom2"))
                found.bonds.append((as_site(ends["atom1"]), as_site(ends["atom2"])))
            else:
                found.ignore(f"{kind} constraints")
    if job.get("templates"):
        found.ignore("templates")
    if job.get("properties"):
        found.warnings.append("ESMFold2 predicts no affinity, so 'properties' is ignored.")
    return found


def _add_ligand(found: Complex, content: object) -> None:
    entry = fields(content, ("id",), ("ccd", "smiles"))
    if ("ccd" in entry) == ("smiles" in entry):
        raise FoldError("a ligand needs exactly one of 'ccd' and 'smiles'.")
    if "ccd" in entry:
        molecule = ccd_ligand(as_texts(entry["ccd"], "ccd"), description_of(entry))
    else:
        molecule = smiles_ligand(as_text(entry["smiles"], "smiles"), description_of(entry))
    found.add(molecule, as_texts(entry["id"], "id"))


def _add_polymer(found: Complex, kind: Kind, content: object, folder: Folder) -> None:
    entry = fields(content, ("id", "sequence"), ("msa", "modifications", "cyclic"))
    sequence, ids = as_text(entry["sequence"], "sequence"), as_texts(entry["id"], "id")
    molecule = polymer(kind, sequence, modifications(entry, "position", "ccd"), description_of(entry))
    alignment = as_text(entry.get("msa", ""), "msa")
    if kind != "protein":
        if alignment not in ("", "empty"):
            found.ignore(f"alignments of {kind.upper()}")
    elif alignment:
        molecule = with_alignment_file(molecule, alignment, folder)
    else:
        found.ignore_search()
    found.add(molecule, ids)
    if as_flag(entry.get("cyclic", False), "cyclic"):
        last, first = ("C", "N") if kind == "protein" else ("O3'", "P")
        found.bonds += [(Site(chain, molecule.residues, last), Site(chain, 1, first)) for chain in ids]
        found.warn("ESMFold2 has no cyclic positions; a cyclic chain gets only a bond between its ends.")
