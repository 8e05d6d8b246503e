"""Write a prediction as ModelCIF."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from shardtensor._cli.fold.features.assembly import Assembly, BondedAtom, Chain, Residue
from shardtensor._cli.fold.outputs.summary import Provenance
from shardtensor._cli.fold.prediction import Prediction

_ENTRY = "prediction"
_POLYMER_TYPES = {"protein": "polypeptide(L)", "dna": "polydeoxyribonucleotide", "rna": "polyribonucleotide"}
_COMPONENT_TYPES = {"protein": "L-peptide linking", "dna": "DNA linking", "rna": "RNA linking", "ligand": "non-polymer"}
_ATOM_COLUMNS = (
    "group_PDB id type_symbol label_atom_id label_alt_id label_comp_id label_asym_id label_entity_id label_seq_id "
    "pdbx_PDB_ins_code Cartn_x Cartn_y Cartn_z occupancy B_iso_or_equiv auth_seq_id auth_comp_id auth_asym_id "
    "auth_atom_id pdbx_PDB_model_num"
)
_BOND_END = ("label_asym_id", "label_comp_id", "label_seq_id", "label_atom_id", "auth_asym_id", "auth_seq_id")

#: A category, the names of its columns, and its rows. None is written as '?', and False as '.'.
Table = tuple[str, str, Iterable[Sequence[object]]]


def to_mmcif(assembly: Assembly, prediction: Prediction, rank: int, provenance: Provenance) -> str:
    """The text of the file. B-factors hold each atom's pLDDT, from 0 to 100."""
    from gemmi import cif

    document = cif.Document()
    block = document.add_new_block(_ENTRY)
    tables = (
        *_model_tables(assembly, prediction, rank, provenance),
        *_entity_tables(assembly),
        *_chemistry_tables(assembly),
        *_confidence_tables(assembly, prediction),
        ("_atom_site", _ATOM_COLUMNS, _atom_rows(assembly, prediction)),
    )
    for category, columns, rows in tables:
        if values := list(zip(*rows, strict=True)):
            # gemmi quotes each value, so no description can be read as syntax.
            block.set_mmcif_category(category, dict(zip(columns.split(), map(list, values), strict=True)))
    options = cif.WriteOptions()
    options.prefer_pairs = options.misuse_hash = True  # the layout of the PDB's own files, which some readers need
    return str(document.as_string(options))


def _model_tables(assembly: Assembly, prediction: Prediction, rank: int, provenance: Provenance) -> Iterator[Table]:
    weights = str(provenance.settings.weights).encode(errors="replace").decode()
    title = provenance.notice or f"ESMFold2 prediction with the weights {weights} and seed {prediction.seed}"
    name = f"Rank {rank}: seed {prediction.seed}, sample {prediction.sample}"
    entities = dict.fromkeys(chain.entity + 1 for chain in assembly.chains)
    yield "_entry", "id", [[_ENTRY]]
    yield "_audit_conform", "dict_name dict_version", [("mmcif_ma.dic", "1.4.6")]
    yield "_struct", "entry_id title pdbx_structure_determination_methodology", [(_ENTRY, title, "computational")]
    programs = [(1, "ESMFold2", "model building", "package"), (2, "shardtensor", "model building", "package")]
    yield "_software", "pdbx_ordinal name classification type", programs
    yield "_ma_data", "id name content_type", [(1, "Input", "target"), (2, name, "model coordinates")]
    yield "_ma_target_entity", "entity_id data_id origin", [(entity, 1, None) for entity in entities]
    yield "_ma_target_entity_instance", "asym_id entity_id", [(c.id, c.entity + 1) for c in assembly.chains]
    yield (
        "_ma_model_list",
        "ordinal_id model_id model_group_id model_name model_group_name data_id model_type",
        [(1, 1, 1, name, "Samples", 2, "Ab initio model")],
    )


def _entity_tables(assembly: Assembly) -> Iterator[Table]:
    copies: dict[int, list[Chain]] = {}
    for chain in assembly.chains:
        copies.setdefault(chain.entity + 1, []).append(chain)
    entities, polymers, sequences, ligands = [], [], [], []
    for entity, chains in copies.items():
        molecule, residues = chains[0].molecule, chains[0].residues
        description = molecule.description or molecule.smiles or " ".join(molecule.codes) or None
        if molecule.kind == "ligand":
            entities.append((entity, "non-polymer" if len(residues) == 1 else "branched", description, len(chains)))
            ligands += [(entity, description, residues[0].component.code)] * (len(residues) == 1)
            continue
        entities.append((entity, "polymer", description, len(chains)))
        codes = [r.component.code for r in residues]
        is_letter = [r.is_standard and molecule.kind != "dna" and r.component.code != "UNK" for r in residues]
        exact = [a if plain else f"({b})" for a, b, plain in zip(molecule.sequence, codes, is_letter, strict=True)]
        strands = ",".join(chain.id for chain in chains)
        polymers.append((entity, _POLYMER_TYPES[molecule.kind], strands, _wrapped(exact), _wrapped(molecule.sequence)))
        sequences += [(entity, number, code, "n") for number, code in enumerate(codes, 1)]
    yield "_entity", "id type pdbx_description pdbx_number_of_molecules", entities
    codes_columns = "pdbx_seq_one_letter_code pdbx_seq_one_letter_code_can"
    yield "_entity_poly", f"entity_id type pdbx_strand_id {codes_columns}", polymers
    yield "_entity_poly_seq", "entity_id num mon_id hetero", sequences
    yield "_pdbx_entity_nonpoly", "entity_id name comp_id", ligands
    instances = [(chain.id, chain.entity + 1, chain.molecule.description or None) for chain in assembly.chains]
    yield "_struct_asym", "id entity_id details", instances
    yield from _numbering_tables(assembly)


def _numbering_tables(assembly: Assembly) -> Iterator[Table]:
    polymers, ligands, branches = [], [], []
    for chain, residue in assembly.residues():
        code, number = residue.component.code, residue.number
        row = (chain.id, chain.entity + 1, code, number, number, number, code, code, chain.id)
        if chain.molecule.kind != "ligand":
            polymers.append((*row, False, "n"))
        elif len(chain.residues) == 1:
            ligands.append((*row, False))
        else:
            branches.append((*row, "n"))
    shared = "asym_id entity_id mon_id {} pdb_seq_num auth_seq_num pdb_mon_id auth_mon_id"
    yield "_pdbx_poly_seq_scheme", f"{shared.format('seq_id')} pdb_strand_id pdb_ins_code hetero", polymers
    yield "_pdbx_nonpoly_scheme", f"{shared.format('ndb_seq_num')} pdb_strand_id pdb_ins_code", ligands
    yield "_pdbx_branch_scheme", f"{shared.format('num')} pdb_asym_id hetero", branches


def _chemistry_tables(assembly: Assembly) -> Iterator[Table]:
    """Viewers can look up no bonds for a SMILES ligand, so the file lists the components' bonds."""
    types: dict[str, str] = {}
    for chain, residue in assembly.residues():
        if types.get(residue.component.code) in (None, "non-polymer"):
            types[residue.component.code] = _COMPONENT_TYPES[chain.molecule.kind]
    yield "_chem_comp", "id type", sorted(types.items())
    bonds = [(code, *bond, "N") for code, own in assembly.component_bonds.items() for bond in own]
    yield "_chem_comp_bond", "comp_id atom_id_1 atom_id_2 value_order pdbx_aromatic_flag", bonds
    elements = {atom.element.upper() for _, residue in assembly.residues() for atom in residue.component.atoms}
    yield "_atom_type", "symbol", [[element] for element in sorted(elements)]
    ends = " ".join(f"ptnr{end}_{column}" for end in (1, 2) for column in (*_BOND_END, "symmetry"))
    links = [(f"covale{i}", "covale", *_bond_end(a), *_bond_end(b)) for i, (a, b) in enumerate(assembly.bonds, 1)]
    yield "_struct_conn", f"id conn_type_id {ends}", links
    yield "_struct_conn_type", "id", [["covale"]] * bool(links)


def _bond_end(end: BondedAtom) -> tuple[object, ...]:
    chain, residue = end.chain, end.residue
    atom = residue.component.atoms[end.offset].name
    return chain.id, residue.component.code, _place_in_polymer(chain, residue), atom, chain.id, residue.number, "1_555"


def _confidence_tables(assembly: Assembly, prediction: Prediction) -> Iterator[Table]:
    scores = {"pLDDT": float(prediction.plddt.mean()), "pTM": prediction.ptm}
    if prediction.iptm is not None:
        scores["ipTM"] = prediction.iptm
    metrics = [(1, "pLDDT", "pLDDT", "local")] + [(i, name, name, "global") for i, name in enumerate(scores, 2)]
    yield "_ma_qa_metric", "id name type mode", metrics
    values = [(i, 1, i + 1, f"{value:.3f}") for i, value in enumerate(scores.values(), 1)]
    yield "_ma_qa_metric_global", "ordinal_id model_id metric_id metric_value", values
    local: list[tuple[object, ...]] = []
    for chain, residue in assembly.residues():
        if chain.molecule.kind != "ligand":  # The category is for polymers.
            plddt = prediction.plddt[residue.first_atom :][: len(residue.component.atoms)].mean()
            local.append((len(local) + 1, 1, chain.id, residue.number, residue.component.code, 1, f"{plddt:.2f}"))
    columns = "ordinal_id model_id label_asym_id label_seq_id label_comp_id metric_id metric_value"
    yield "_ma_qa_metric_local", columns, local


def _atom_rows(assembly: Assembly, prediction: Prediction) -> Iterator[tuple[Any, ...]]:
    atoms = ((chain, residue, atom) for chain, residue in assembly.residues() for atom in residue.component.atoms)
    rows = zip(atoms, prediction.coordinates.tolist(), prediction.plddt.tolist(), strict=True)
    for serial, ((chain, residue, atom), position, plddt) in enumerate(rows, 1):
        identity = ("ATOM" if residue.is_standard else "HETATM", serial, atom.element.upper(), atom.name, False)
        place = (residue.component.code, chain.id, chain.entity + 1, _place_in_polymer(chain, residue), None)
        values = (*(f"{x:.3f}" for x in position), "1.00", f"{plddt:.2f}")
        yield (*identity, *place, *values, residue.number, residue.component.code, chain.id, atom.name, 1)


def _place_in_polymer(chain: Chain, residue: Residue) -> int | bool:
    return False if chain.molecule.kind == "ligand" else residue.number


def _wrapped(codes: Sequence[str]) -> str:
    """CIF allows 2,048 characters on a line."""
    return "\n".join("".join(codes[start : start + 80]) for start in range(0, len(codes), 80))
