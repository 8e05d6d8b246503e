"""The mmCIF file and the picture, read back as other programs would."""

import signal
from dataclasses import replace
from pathlib import Path

import gemmi
import matplotlib.image
import pytest
import torch

from shardtensor._cli.fold.errors import FoldError
from shardtensor._cli.fold.fasta import Chain, chain_name
from shardtensor._cli.fold.features import featurise
from shardtensor._cli.fold.mmcif import to_mmcif
from shardtensor._cli.fold.outputs import write_outputs
from shardtensor._cli.fold.prediction import Prediction


def example(*sequences, header="a protein"):
    chains = [Chain(chain_name(index), header, sequence) for index, sequence in enumerate(sequences)]
    atoms, residues = int(featurise(chains)["atom_attention_mask"].sum()), sum(map(len, sequences))
    return chains, Prediction(
        coordinates=torch.linspace(-2000, 20000, 3 * atoms).reshape(atoms, 3),  # past the PDB format's columns
        atom_plddt=torch.linspace(0, 100, atoms),
        residue_plddt=torch.linspace(10, 90, residues),
        pae=torch.linspace(0, 32, residues**2).reshape(residues, residues),
        pae_stride=1,
        ptm=0.5,
        iptm=0.25 if len(chains) > 1 else None,
    )


def parse(text):
    return gemmi.cif.read_string(text).sole_block()


def test_each_atom_has_the_name_position_and_confidence_that_the_model_gave_it():
    chains, prediction = example("ACDEFGHIKLMNPQRSTVWYX", "GW", "GW")
    block = parse(to_mmcif(chains, prediction, "title"))
    structure = gemmi.make_structure_from_block(block)
    atoms = [site.atom for site in structure[0].all()]

    codes = featurise(chains)["ref_atom_name_chars"][0, : len(atoms)] + 32
    assert [atom.name for atom in atoms] == [bytes(code).decode().strip() for code in codes.tolist()]
    torch.testing.assert_close(torch.tensor([a.pos.tolist() for a in atoms]), prediction.coordinates, atol=2e-3, rtol=0)
    torch.testing.assert_close(torch.tensor([a.b_iso for a in atoms]), prediction.atom_plddt, atol=6e-3, rtol=0)
    assert [gemmi.one_letter_code([r.name for r in chain]) for chain in structure[0]] == [c.sequence for c in chains]
    assert [list(entity.subchains) for entity in structure.entities] == [["A"], ["B", "C"]]

    local = block.get_mmcif_category("_ma_qa_metric_local")
    assert list(map(float, local["metric_value"])) == pytest.approx(prediction.residue_plddt.tolist(), abs=6e-3)
    metrics, scores = block.get_mmcif_category("_ma_qa_metric"), block.get_mmcif_category("_ma_qa_metric_global")
    names = dict(zip(metrics["id"], metrics["name"], strict=True))
    values = {names[i]: float(value) for i, value in zip(scores["metric_id"], scores["metric_value"], strict=True)}
    assert values == {"pLDDT": 50.0, "pTM": 0.5, "ipTM": 0.25}


def test_seventy_chains_stay_distinct():
    structure = gemmi.make_structure_from_block(parse(to_mmcif(*example(*["GA"] * 70), "title")))
    assert len({chain.name for chain in structure[0]}) == 70


@pytest.mark.parametrize("sequences", [("MK",), ("MK", "GS")], ids=["pairs", "loop"])
@pytest.mark.parametrize(
    "header",
    ["loop_", "data_x", "_atom_site.id 1", "; text", "#1", "?", ".", "$x", "[a]", '5\' "end" \' " ;', "β-lactamase"],
)
def test_a_header_stays_text(header, sequences):
    block = parse(to_mmcif(*example(*sequences, header=header), "title"))
    assert block.get_mmcif_category("_entity")["pdbx_description"] == [header] * len(sequences)
    assert block.get_mmcif_category("_struct_asym")["details"] == [header] * len(sequences)


@pytest.mark.parametrize("sequences", [("G",), ("MKT", "GS")])
def test_the_structure_and_its_picture_are_the_only_files_written(tmp_path, sequences):
    write_outputs(tmp_path / "x.cif", *example(*sequences), weights="mine", seed=3)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["x.cif", "x.pae.png"]
    assert matplotlib.image.imread(tmp_path / "x.pae.png").std() > 0.1
    assert "weights mine and seed 3" in (tmp_path / "x.cif").read_text()


def test_a_full_disk_leaves_the_previous_output_as_it_was(tmp_path, monkeypatch):
    out, write_bytes = tmp_path / "x.cif", Path.write_bytes
    out.write_text("previous")

    def fill_up_in_the_structure(path, data):
        write_bytes(path, data[:10])
        if data.startswith(b"data_"):
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_up_in_the_structure)
    with pytest.raises(FoldError, match="No space left on device"):
        write_outputs(out, *example("MK"), weights=None, seed=0)
    assert list(tmp_path.iterdir()) == [out]
    assert out.read_text() == "previous"


def test_a_signal_between_the_two_files_waits_for_the_second(tmp_path, monkeypatch):
    rename, seen = Path.replace, []

    def rename_then_signal(path, target):
        rename(path, target)
        if target.suffix == ".png":
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Path, "replace", rename_then_signal)
    previous = signal.signal(signal.SIGTERM, lambda *_: seen.extend(path.name for path in tmp_path.iterdir()))
    try:
        write_outputs(tmp_path / "x.cif", *example("MK"), weights=None, seed=0)
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert sorted(seen) == ["x.cif", "x.pae.png"]


def test_coordinates_that_are_not_finite_are_not_written(tmp_path):
    chains, prediction = example("MK")
    broken = replace(prediction, coordinates=prediction.coordinates / 0)
    with pytest.raises(FoldError, match="not finite"):
        write_outputs(tmp_path / "x.cif", chains, broken, weights=None, seed=0)
    assert not list(tmp_path.iterdir())
