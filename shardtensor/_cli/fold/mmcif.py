"""Write a prediction as mmCIF, with its confidences in ModelCIF's categories."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from shardtensor._cli.fold.fasta import Chain
from shardtensor._cli.fold.features import entity_ids
from shardtensor._cli.fold.prediction import Prediction

_ENTRY = "prediction"
_ATOM_COLUMNS = (
    "group_PDB id type_symbol label_atom_id label_alt_id label_comp_id label_asym_id label_entity_id label_seq_id "
    "pdbx_PDB_ins_code Cartn_x Cartn_y Cartn_z occupancy B_iso_or_equiv auth_seq_id auth_asym_id pdbx_PDB_model_num"
)


def to_mmcif(chains: Sequence[Chain], prediction: Prediction, title: str) -> str:
    """The text of the file. B-factors hold each atom's pLDDT, from 0 to 100."""
    from gemmi import cif

    document = cif.Document()
    block = document.add_new_block(_ENTRY)
    entities = entity_ids(chains)
    copies: dict[str, list[Chain]] = {sequence: [] for sequence in entities}
    for chain in chains:
        copies[chain.sequence].append(chain)
    first_copies = [same[0] for same in copies.values()]

    def table(category: str, columns: str, rows: Iterable[Sequence[object]]) -> None:
        # gemmi quotes each value, so no header can be read as syntax. None is '?', and False is '.'.
        values = zip(*rows, strict=True)
        block.set_mmcif_category(category, dict(zip(columns.split(), map(list, values), strict=True)))

    table("_entry", "id", [[_ENTRY]])
    table("_struct", "entry_id title pdbx_structure_determination_methodology", [(_ENTRY, title, "computational")])
    table(
        "_entity",
        "id type pdbx_description pdbx_number_of_molecules",
        [(entities[c.sequence], "polymer", c.header or None, len(copies[c.sequence])) for c in first_copies],
    )
    table(
        "_entity_poly",
        "entity_id type pdbx_strand_id pdbx_seq_one_letter_code_can",
        [(i, "polypeptide(L)", ",".join(c.name for c in copies[s]), _wrapped(s)) for s, i in entities.items()],
    )
    table(
        "_entity_poly_seq",
        "entity_id num mon_id hetero",
        [(entities[chain.sequence], number, residue, "n") for chain, number, residue in _residues(first_copies)],
    )
    table("_struct_asym", "id entity_id details", [(c.name, entities[c.sequence], c.header or None) for c in chains])

    scores = {"pLDDT": float(prediction.atom_plddt.mean()), "pTM": prediction.ptm}
    if prediction.iptm is not None:
        scores["ipTM"] = prediction.iptm
    table("_ma_model_list", "ordinal_id model_id model_name model_type", [(1, 1, "Best sample", "Ab initio model")])
    table(
        "_ma_qa_metric",
        "id name type mode",
        [(1, "pLDDT", "pLDDT", "local")] + [(i, name, name, "global") for i, name in enumerate(scores, 2)],
    )
    table(
        "_ma_qa_metric_global",
        "ordinal_id model_id metric_id metric_value",
        [(i, 1, i + 1, f"{value:.3f}") for i, value in enumerate(scores.values(), 1)],
    )
    local = zip(_residues(chains), prediction.residue_plddt.tolist(), strict=True)
    table(
        "_ma_qa_metric_local",
        "ordinal_id model_id label_asym_id label_seq_id label_comp_id metric_id metric_value",
        [
            (i, 1, c.name, number, residue, 1, f"{value:.2f}")
            for i, ((c, number, residue), value) in enumerate(local, 1)
        ],
    )
    table("_atom_site", _ATOM_COLUMNS, _atom_rows(chains, prediction))

    options = cif.WriteOptions()
    options.prefer_pairs = options.misuse_hash = True  # the layout of the PDB's own files, which some readers need
    return str(document.as_string(options))


def _wrapped(sequence: str) -> str:
    """CIF allows 2,048 characters on a line."""
    return "\n".join(sequence[start : start + 80] for start in range(0, len(sequence), 80))


def _residues(chains: Sequence[Chain]) -> Iterator[tuple[Chain, int, str]]:
    from transformers.models.esmfold2.protein_utils import PROTEIN_1TO3

    for chain in chains:
        for number, letter in enumerate(chain.sequence, 1):
            yield chain, number, PROTEIN_1TO3[letter]


def _atom_rows(chains: Sequence[Chain], prediction: Prediction) -> Iterator[tuple[Any, ...]]:
    from transformers.models.esmfold2.protein_utils import PROTEIN_HEAVY_ATOMS

    entities = entity_ids(chains)
    atoms = ((*residue, atom) for residue in _residues(chains) for atom in PROTEIN_HEAVY_ATOMS[residue[2]])
    rows = zip(atoms, prediction.coordinates.tolist(), prediction.atom_plddt.tolist(), strict=True)
    for serial, ((chain, number, residue, atom), position, plddt) in enumerate(rows, 1):
        identity = ("ATOM", serial, atom[0], atom, False, residue, chain.name, entities[chain.sequence], number, None)
        yield (*identity, *(f"{x:.3f}" for x in position), "1.00", f"{plddt:.2f}", number, chain.name, 1)
