"""The features, against those of Biohub's own builder."""

import importlib
import importlib.util
import io
import pickle
import random
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from transformers.models.esmfold2.protein_utils import PROTEIN_REF_POS, prepare_protein_features

from shardtensor._cli.fold.errors import FoldError
from shardtensor._cli.fold.features.tensors import bond_matrix
from tests.fold.samples import HOMOLOGUES, LONG, SHORT, alphafold3, features_of, read

ALL_RESIDUES = "ACDEFGHIKLMNPQRSTVWY"
CODES = "A C G U DA DC DG DT SEP ACE NH2 MSE PSU 5CM ATP HEM MG NAG BMA"
SEED = 7

pytestmark = pytest.mark.filterwarnings("ignore:No MSA provided")


def rdkit_component(code):
    """An entry of Biohub's pickled dictionary, made by Biotite's own converter."""
    from biotite.interface.rdkit import to_mol
    from biotite.structure import info

    table = info.get_from_ccd("chem_comp_atom", code)
    atoms = info.residue(code)
    for name, position in PROTEIN_REF_POS.get(code, {}).items():
        atoms.coord[atoms.atom_name == name] = position
    molecule = to_mol(atoms)
    flags = table["pdbx_leaving_atom_flag"].as_array()
    for atom, name, flag in zip(molecule.GetAtoms(), atoms.atom_name, flags, strict=True):
        atom.SetProp("name", str(name))
        atom.SetProp("leaving_atom", str(int(flag == "Y")))
    return molecule


@pytest.fixture(scope="module")
def biohub():
    """Its builder alone: the package around it, and some of its imports, need libraries that it never calls."""
    package = ModuleType("esm.models.esmfold2")
    package.__path__ = [str(Path(importlib.util.find_spec("esm").origin).parent / "models" / "esmfold2")]
    stand_ins = {package.__name__: package, "zstd": mock.Mock(), "cloudpathlib": SimpleNamespace(CloudPath=Path)}
    sys.modules.update(stand_ins)
    builder, types, conformers = (
        importlib.import_module(f"{package.__name__}.{name}") for name in ("prepare_input", "types", "conformers")
    )
    dictionary = {code: rdkit_component(code) for code in [*CODES.split(), *PROTEIN_REF_POS]}
    conformers._CCD_MOLECULES = dictionary

    def build(*sequences, bonds=None):
        described = types.StructurePredictionInput(sequences=list(sequences), covalent_bonds=bonds)
        features = builder.prepare_esmfold2_input(described, seed=SEED)[0]
        return features | {"attention_mask": features["token_attention_mask"]}

    yield SimpleNamespace(**vars(types), build=build, alignment=lambda text: types.MSA.from_a3m(io.StringIO(text)))
    for name in stand_ins:
        del sys.modules[name]


def dense(described, **options):
    features = features_of(described, seed=SEED, **options)[1]
    features["token_bonds"] = bond_matrix(features["token_index"], features.pop("bonded_tokens"))
    return {name: value[0] for name, value in features.items()}


def assert_equal(ours, theirs):
    assert len(ours) == 23
    torch.testing.assert_close(ours, {name: theirs[name] for name in ours}, atol=1e-6, rtol=1e-6)


def test_every_kind_of_molecule_and_bond_gives_biohubs_features(biohub, tmp_path):
    changes = {1: "ACE", 4: "SEP", 5: "MSE", 9: "NH2"}
    smiles = ["C[C@H](N)C(=O)[O-]", "Clc1ccccc1/C=C/[N+](C)(C)C"]
    text = alphafold3(
        {"protein": {"id": ["A", "B"], "sequence": f"{ALL_RESIDUES}XG"}},
        {
            "protein": {
                "id": "C",
                "sequence": "XKNSMYCAX",
                "modifications": [{"ptmType": code, "ptmPosition": at} for at, code in changes.items()],
            }
        },
        {"dna": {"id": "D", "sequence": "ACGTNC", "modifications": [{"modificationType": "5CM", "basePosition": 6}]}},
        {"rna": {"id": "E", "sequence": "AUCGUN", "modifications": [{"modificationType": "PSU", "basePosition": 2}]}},
        {"ligand": {"id": ["F", "G"], "ccdCodes": ["NAG", "BMA"]}},
        *({"ligand": {"id": code, "ccdCodes": [code]}} for code in ("ATP", "HEM", "MG")),
        *({"ligand": {"id": name, "smiles": text}} for name, text in zip("ST", smiles, strict=True)),
        {"protein": {"id": "U", "sequence": f"{ALL_RESIDUES}XG"}},
        bondedAtomPairs=[
            [["C", 3, "ND2"], ["F", 1, "C1"]],
            [["F", 1, "O4"], ["F", 2, "C1"]],
            [["A", 2, "SG"], ["B", 2, "SG"]],
        ],
    )
    theirs = biohub.build(
        biohub.ProteinInput(["A", "B"], f"{ALL_RESIDUES}XG"),
        biohub.ProteinInput("C", "XKNSMYCAX", [biohub.Modification(at - 1, code) for at, code in changes.items()]),
        biohub.DNAInput("D", "ACGTNC", [biohub.Modification(5, "5CM")]),
        biohub.RNAInput("E", "AUCGUN", [biohub.Modification(1, "PSU")]),
        biohub.LigandInput(["F", "G"], ccd=["NAG", "BMA"]),
        *(biohub.LigandInput(code, ccd=[code]) for code in ("ATP", "HEM", "MG")),
        *(biohub.LigandInput(name, smiles=text) for name, text in zip("ST", smiles, strict=True)),
        biohub.ProteinInput("U", f"{ALL_RESIDUES}XG"),
        bonds=[
            biohub.CovalentBond("C", 2, 7, "F", 0, 0),
            biohub.CovalentBond("F", 0, 10, "F", 1, 0),
            biohub.CovalentBond("A", 1, 5, "B", 1, 5),
        ],
    )
    assert_equal(dense(read(tmp_path, "in.json", text)), theirs)


def random_alignment(draw, query, rows):
    lines = [f">query\n{query}\n"]
    for _ in range(rows):
        letters = (draw.choice(["", "", "", "a", "gg"]) + draw.choice(f"{ALL_RESIDUES}---XB") for _ in query)
        lines.append(f">hit key={draw.choice([-1, -1, *range(8)])}\n{''.join(letters)}\n")
    return "".join(lines)


@pytest.mark.parametrize("seed", range(8))
def test_alignments_are_paired_as_biohub_pairs_them(biohub, tmp_path, seed):
    draw = random.Random(seed)
    proteins = [(["A", "B"][: 1 + seed % 2], LONG), (["C"], SHORT), (["D"], "MSKV")]
    texts = [random_alignment(draw, query, draw.randrange(20)) for _, query in proteins]
    entries = [
        {"protein": {"id": ids, "sequence": query, "unpairedMsa": text}}
        for (ids, query), text in zip(proteins, texts, strict=True)
    ]
    entries[2]["protein"]["modifications"] = [{"ptmType": "SEP", "ptmPosition": 2}]
    entries += [{"rna": {"id": "E", "sequence": "GA"}}, {"protein": {"id": "F", "sequence": "WW"}}]
    chains = [biohub.ProteinInput(*each, msa=biohub.alignment(t)) for each, t in zip(proteins, texts, strict=True)]
    chains[2].modifications = [biohub.Modification(1, "SEP")]
    theirs = biohub.build(*chains, biohub.RNAInput("E", "GA"), biohub.ProteinInput("F", "WW"))
    assert_equal(dense(read(tmp_path, "in.json", alphafold3(*entries))), theirs)


def test_a_protein_has_the_features_that_transformers_gives_it():
    expected = {name: value[0] for name, value in prepare_protein_features(ALL_RESIDUES).items()}
    assert_equal(dense(ALL_RESIDUES), expected | {"entity_id": expected["entity_id"] - 1})


def test_of_a_deep_alignment_the_query_and_a_seeded_draw_of_rows_are_kept(tmp_path):
    described = read(tmp_path, "in.a3m", random_alignment(random.Random(0), LONG, 50))
    whole, drawn = dense(described), dense(described, rows=10)
    rows = [whole["msa"].tolist().index(row) for row in drawn["msa"].tolist()]
    assert len(set(rows)) == 10 and rows[0] == 0 and rows != list(range(10))
    assert torch.equal(drawn["deletion_value"], whole["deletion_value"][rows])
    assert torch.equal(drawn["deletion_mean"], whole["deletion_mean"])
    assert torch.equal(drawn["msa"], dense(described, rows=10)["msa"])


def test_paired_rows_meet_by_species_or_else_by_order(tmp_path):
    def rows(*headers):
        hits = [f">q\nMK\n>{headers[0]}\nAK\n>{headers[1]}\nCK\n", f">q\nGS\n>{headers[2]}\nAS\n>{headers[3]}\nCS\n"]
        entries = [{"protein": {"sequence": text[3:5], "pairedMsa": text, "unpairedMsa": ""}} for text in hits]
        return dense(read(tmp_path, "in.json", alphafold3(*entries)))["msa"][1:, ::2].tolist()

    alanine, cysteine = 2, 6
    crossed = [[alanine, cysteine], [cysteine, alanine]]
    assert rows("tr|A1|A1_HUMAN/1-2", "sp|B1|B1_MOUSE", "tr|C1|C1_MOUSE", "tr|D1|D1_HUMAN x") == crossed
    assert rows("a TaxID=1", "b TaxID=2", "c TaxID=2", "d TaxID=1") == crossed
    assert rows("a", "b", "c", "d") == [[alanine, alanine], [cysteine, cysteine]]


def test_biohubs_own_dictionary_gives_the_shapes_if_it_is_named(tmp_path, monkeypatch):
    from rdkit import Chem

    molecule = rdkit_component("ACE")
    computed = Chem.Conformer(molecule.GetConformer())
    computed.SetPositions(positions := np.arange(3.0 * molecule.GetNumAtoms()).reshape(-1, 3))
    computed.SetProp("name", "Computed")
    molecule.AddConformer(computed, assignId=True)
    previous = Chem.GetDefaultPickleProperties()
    Chem.SetDefaultPickleProperties(Chem.PropertyPickleOptions.AllProps)
    (tmp_path / "ccd.pkl").write_bytes(pickle.dumps({"ACE": molecule}))
    Chem.SetDefaultPickleProperties(previous)
    monkeypatch.setenv("ESMCFOLD_CCD_PATH", str(tmp_path / "ccd.pkl"))
    assert dense(">A|ccd\nACE")["ref_pos"][:3].tolist() == positions[:3].tolist()


def test_a_users_own_component_is_folded(tmp_path):
    columns = ["atom_id", "type_symbol", "charge", *(f"pdbx_model_Cartn_{axis}_ideal" for axis in "xyz")]
    dictionary = "\n".join(
        [
            *("data_MY-1", "loop_", *(f"_chem_comp_atom.{column}" for column in columns)),
            *("C1 C 0 0 0 0", "H1 H 0 1 1 1", "BR1 BR -1 1.9 0 0"),
            *("loop_", "_chem_comp_bond.atom_id_1", "_chem_comp_bond.atom_id_2", "C1 H1", "C1 BR1"),
        ]
    )
    features = dense(read(tmp_path, "in.json", alphafold3({"ligand": {"ccdCodes": ["MY-1"]}}, userCCD=dictionary)))
    assert features["ref_element"][:3].tolist() == [6, 35, 0]
    assert features["ref_charge"][:2].tolist() == [0, -1]
    assert features["token_bonds"][..., 0].tolist() == [[0, 1], [1, 0]]


def bonded(first, second=("A", 1, "N"), ligand="NAG"):
    molecules = {"protein": {"id": "A", "sequence": "MK"}}, {"ligand": {"id": "B", "ccdCodes": [ligand]}}
    return alphafold3(*molecules, bondedAtomPairs=[[first, second]])


def test_a_leaving_atom_stays_if_the_bond_is_to_it(tmp_path):
    tokens = [features_of(read(tmp_path, "in.json", bonded(["B", 1, atom])))[0].tokens for atom in ("C1", "O1")]
    assert tokens == [2 + 14, 2 + 15]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (">A|ccd\nNOT_A_CODE", "chain A: 'NOT_A_CODE' is not a molecule of the Chemical Component Dictionary"),
        (">protein|a\nMK(QQQQ)", "'QQQQ' is not a molecule"),
        (">A|smiles\nC1CC", "is not a SMILES"),
        (">A|smiles\nATP", "a CCD code has its own field"),
        (">A|smiles\nCC(C)(C)(C)C", "is no molecule: Explicit valence"),
        (">A|smiles\nCC*", "wildcard"),
        (">A|smiles\n" + "C" * 301, "limit of 300 heavy atoms"),
        (">A|ccd\nMG", "at least two"),
        (">a\nM*", "at least two"),
        (alphafold3({"ligand": {"ligand": "CCD_HEM", "count": 1000}}), "limit of 40,000"),
        (alphafold3({"ligand": {"ccdCodes": ["X"]}}, userCCD="data_X\n_chem_comp.id X"), "userCCD is not in"),
        (bonded(["C", 1, "C1"]), "there is no chain 'C'"),
        (bonded(["A", 3, "CA"]), "run from 1 to 2"),
        (bonded(["A", 2, "SG"]), "LYS has no atom 'SG'. Its heavy atoms are N CA C O CB"),
        (bonded(["A", 1, "N"]), "to itself"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_chemistry_is_refused_with_its_cause(tmp_path, capfd, text, message):
    with pytest.raises(FoldError) as error:
        features_of(read(tmp_path, "in", text))
    assert message in str(error.value)
    assert capfd.readouterr().err == ""


def test_an_alignments_insertions_become_deletion_counts(tmp_path):
    assert dense(read(tmp_path, "in.a3m", HOMOLOGUES))["has_deletion"].nonzero().tolist() == [[2, 6]]
