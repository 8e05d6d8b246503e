"""The written files, read back as other programs would."""

import json
from dataclasses import replace
from pathlib import Path

import biotite.structure.io.pdbx as pdbx
import gemmi
import matplotlib.image
import numpy as np
import pytest
from Bio import SeqIO
from Bio.PDB import MMCIFParser
from numpy.testing import assert_allclose

from shardtensor._cli.fold.errors import FoldError
from shardtensor._cli.fold.outputs.destination import Destination
from shardtensor._cli.fold.outputs.files import Results
from shardtensor._cli.fold.outputs.geometry import find_flaws
from shardtensor._cli.fold.outputs.mmcif import to_mmcif
from shardtensor._cli.fold.outputs.summary import Provenance
from shardtensor._cli.fold.prediction import Prediction
from shardtensor._cli.fold.settings import Settings
from tests.fold.samples import MIXED, alphafold3, features_of, read

PROVENANCE = Provenance("in.fasta", "job", Settings("mine", seeds=(3,)), ranks=2, digest="abc")


def predicted(assembly, sample=1, ptm=0.5):
    chains = len(assembly.chains)
    coordinates = np.linspace(-2000, 20000, 3 * assembly.atoms).reshape(-1, 3)  # past the PDB format's columns
    plddt, iptm = np.linspace(0, 100, assembly.atoms), 0.25 if chains > 1 else None
    return Prediction(3, sample, coordinates, plddt, ptm, iptm, np.arange(chains**2).reshape(chains, -1) / 100)


def block_of(assembly):
    return gemmi.cif.read_string(to_mmcif(assembly, predicted(assembly), 1, PROVENANCE)).sole_block()


def write(out, described="MK:GS", scores=(0.5,)):
    assembly = features_of(described)[0]
    results = Results(destination := Destination(out), assembly, PROVENANCE)
    for sample, ptm in enumerate(scores, 1):
        results.add(predicted(assembly, sample, ptm), np.eye(assembly.tokens, dtype=np.float32) * 30 + sample)
    results.write()
    return destination


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_each_atom_has_the_name_element_position_and_confidence_that_the_model_gave_it():
    assembly, features = features_of(f">all\nACDEFGHIKLMNPQRSTVWYX:GW:GW\n{MIXED}")
    block, prediction = block_of(assembly), predicted(assembly)
    structure = gemmi.make_structure_from_block(block)
    atoms = [site.atom for site in structure[0].all()]

    codes = features["ref_atom_name_chars"][0, : len(atoms)] + 32
    assert [atom.name for atom in atoms] == [bytes(code).decode().strip() for code in codes.tolist()]
    assert [atom.element.atomic_number for atom in atoms] == features["ref_element"][0, : len(atoms)].tolist()
    assert_allclose([atom.pos.tolist() for atom in atoms], prediction.coordinates, atol=2e-3)
    assert_allclose([atom.b_iso for atom in atoms], prediction.plddt, atol=6e-3)
    assert ["".join(entity.subchains) for entity in structure.entities] == ["A", "BC", "D", "E", "F", "Z"]

    polymers = [residue for chain in structure[0] for residue in chain.get_polymer()]
    local = block.get_mmcif_category("_ma_qa_metric_local")["metric_value"]
    assert_allclose(list(map(float, local)), [np.mean([a.b_iso for a in residue]) for residue in polymers], atol=0.02)
    metrics, scores = block.get_mmcif_category("_ma_qa_metric"), block.get_mmcif_category("_ma_qa_metric_global")
    by_id = dict(zip(metrics["id"], metrics["name"], strict=True))
    values = {by_id[i]: float(value) for i, value in zip(scores["metric_id"], scores["metric_value"], strict=True)}
    assert values == {"pLDDT": 50.0, "pTM": 0.5, "ipTM": 0.25}


def test_biopython_reads_the_sequences_and_the_structure(tmp_path):
    write(tmp_path / "x.cif", f"{MIXED}>H|protein\nGW\n>glycan|g\nNAG(4-1 NAG)")
    sequences = {r.annotations["chain"]: str(r.seq) for r in SeqIO.parse(tmp_path / "x.cif", "cif-seqres")}
    assert (sequences["A"], sequences["H"], len(sequences["B"])) == ("MKSAY", "GW", 3)
    model = MMCIFParser().get_structure("x", tmp_path / "x.cif")[0]
    assert {chain.id: len(chain) for chain in model} == {"A": 5, "B": 3, "C": 1, "Z": 1, "H": 2, "D": 2}


def test_the_bonds_of_a_smiles_ligand_and_those_to_it_are_written(tmp_path):
    molecules = {"protein": {"id": "A", "sequence": "GC"}}, {"ligand": {"id": "L", "smiles": "C=O"}}
    text = alphafold3(*molecules, bondedAtomPairs=[[["A", 2, "SG"], ["L", 1, "C4"]]])
    write(tmp_path / "x.cif", read(tmp_path, "in.json", text))
    file = pdbx.CIFFile.read(tmp_path / "x.cif")
    atoms = pdbx.get_structure(file, model=1, include_bonds=True)
    bonds = {(*atoms.atom_name[[a, b]], order) for a, b, order in atoms.bonds.as_array()}
    assert {("SG", "C4", 1), ("C4", "O3", 2), ("CB", "SG", 1)} <= bonds


def test_seventy_chains_stay_distinct():
    structure = gemmi.make_structure_from_block(block_of(features_of(":".join(["GA"] * 70))[0]))
    assert len({chain.name for chain in structure[0]}) == 70


@pytest.mark.parametrize("sequences", ["MK", "MK:GS"], ids=["pairs", "loop"])
@pytest.mark.parametrize(
    "header",
    ["loop_", "data_x", "_atom_site.id 1", "; text", "#1", "?", ".", "$x", "[a]", '5\' "end" \' " ;', "β-lactamase"],
)
def test_a_header_stays_text(header, sequences):
    block, count = block_of(features_of(f">{header}\n{sequences}")[0]), sequences.count(":") + 1
    assert block.get_mmcif_category("_entity")["pdbx_description"] == [header] * count
    assert block.get_mmcif_category("_struct_asym")["details"] == [header] * count


def test_a_chain_id_stays_text(tmp_path):
    ids = ["$\\x$", "../a", "?", "'"]
    write(tmp_path / "x.cif", "".join(f">{name}|protein\nMK\n" for name in ids))
    assert [chain.name for chain in gemmi.read_structure(str(tmp_path / "x.cif"))[0]] == ids


def test_samples_are_ranked_and_each_keeps_its_own_pae(tmp_path):
    write(tmp_path / "x.cif", scores=(0.2, 0.9, 0.4))
    summary = json.loads((tmp_path / "x.summary.json").read_text())
    assert [(each["sample"], each["structure"]) for each in summary["samples"]] == [
        (2, "x.cif"),
        (3, "x.rank2.cif"),
        (1, "x.rank3.cif"),
    ]
    for each in summary["samples"]:
        assert np.load(tmp_path / each["pae"]).min() == each["sample"]
        assert f"seed 3, sample {each['sample']}" in (tmp_path / each["structure"]).read_text()
    best = summary["samples"][0]
    assert (best["ranking_score"], best["plddt"], best["chain_pair_iptm"]) == (0.38, 50, [[0, 0.01], [0.02, 0.03]])
    assert [(chain["id"], chain["first_token"]) for chain in summary["chains"]] == [("A", 0), ("B", 2)]
    assert summary["settings"]["weights"] == "mine"
    assert matplotlib.image.imread(tmp_path / "x.pae.png").std() > 0.1


def test_a_rerun_with_fewer_samples_leaves_none_of_the_earlier_ones(tmp_path):
    (tmp_path / "x.rank9.cif").write_text("the user's own")
    write(tmp_path / "x.cif", scores=(0.2, 0.9))
    destination = write(tmp_path / "x.cif")
    assert names(tmp_path) == ["x.cif", "x.pae.npy", "x.pae.png", "x.rank9.cif", "x.summary.json"]
    assert destination.holds("abc") and not destination.holds("another digest")
    destination.pae().unlink()
    assert not destination.holds("abc")


def test_a_full_disk_leaves_the_previous_output_as_it_was(tmp_path, monkeypatch):
    out, write_bytes = tmp_path / "x.cif", Path.write_bytes
    out.write_text("previous")

    def fill_up_in_the_structure(path, data):
        write_bytes(path, data[:10])
        if data.startswith(b"data_"):
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_up_in_the_structure)
    with pytest.raises(FoldError, match="No space left on device"):
        write(out)
    assert names(tmp_path) == ["x.cif"]
    assert out.read_text() == "previous"


def test_coordinates_that_are_not_finite_are_not_written(tmp_path):
    assembly = features_of("MK")[0]
    results, prediction = Results(Destination(tmp_path / "x.cif"), assembly, PROVENANCE), predicted(assembly)
    results.add(prediction, np.eye(2))
    with pytest.raises(FoldError, match="not finite"):
        results.add(replace(prediction, coordinates=prediction.coordinates * np.nan), np.eye(2))
    assert names(tmp_path) == []


def test_clashes_and_breaks_are_counted_and_bonds_are_neither():
    assembly = features_of("GGG:G")[0]
    # N, CA and C of each glycine on a line, 1.4 angstroms apart, with its O to the side.
    residue = np.array([[0, 0, 0], [1.4, 0, 0], [2.8, 0, 0], [2.8, 1.2, 0]])
    places = np.array([[0, 0, 0], [4.2, 0, 0], [8.4, 0, 0], [0, 0, 9]])
    sound = (places[:, None] + residue).reshape(-1, 3)
    assert find_flaws(assembly, sound) == (0, 0)
    assert find_flaws(assembly, sound).warning is None
    flawed = sound.copy()
    flawed[8:12] += 5
    flawed[12] = [0, 0, 1]
    assert find_flaws(assembly, flawed) == (2, 1)
    assert find_flaws(assembly, sound * 0) == (16, 0)
