"""The packages' own commands write the same files on several ranks as alone."""

import functools

import pytest
import torch
from rdkit.Chem import AllChem, Descriptors

from tests.models.whole import boltz, complexes, openfold3, protenix
from tests.run.files import assert_same_as_alone

pytestmark = pytest.mark.filterwarnings("ignore:.*Disabling autocast")


@pytest.fixture
def shallow_boltz(monkeypatch):
    """One block for the command's 64, and float32, in which rounding hides no fault."""
    from boltz import main

    monkeypatch.setattr(main, "PairformerArgsV2", functools.partial(main.PairformerArgsV2, num_blocks=1))
    monkeypatch.setattr(main, "MSAModuleArgs", functools.partial(main.MSAModuleArgs, msa_blocks=1))
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    monkeypatch.setattr(AllChem, "Descriptors", Descriptors, raising=False)  # Newer versions of RDKit lack it.
    trainer = main.Trainer
    monkeypatch.setattr(main, "Trainer", lambda **options: trainer(**options | {"precision": 32}))


def test_boltz(tmp_path, shallow_boltz):
    names = assert_same_as_alone(boltz.command(tmp_path, 23), tmp_path)
    assert {"complex_model_0.cif", "pae_complex_model_0.npz", "confidence_complex_model_0.json"} <= names


@pytest.mark.sweep
@pytest.mark.parametrize("ranks", [3, 4])
def test_boltz_with_a_template_steering_affinity_and_embeddings(tmp_path, shallow_boltz, ranks):
    template = complexes.write_template(tmp_path / "known.cif", complexes.chains(23)[0])
    sections = {
        "templates": [{"cif": template, "chain_id": "A", "force": True, "threshold": 2.0}],
        "constraints": [{"pocket": {"binder": "L", "contacts": [["A", 2], ["B", 3]], "force": True}}],
        "properties": [{"affinity": {"binder": "L"}}],
    }
    *words, last = boltz.command(tmp_path, 23, **sections)
    options = "--use_potentials --write_embeddings --diffusion_samples 2 --sampling_steps_affinity 2"
    names = assert_same_as_alone([*words, *options.split(), last], tmp_path, ranks)
    assert {"complex_model_1.cif", "affinity_complex.json", "embeddings_complex.npz", "complex_known.npz"} <= names


def test_openfold3(tmp_path):
    names = assert_same_as_alone(openfold3.command(tmp_path, 23), tmp_path)
    assert {"complex_seed_42_sample_2_model.cif", "complex_seed_42_sample_2_confidences.json"} <= names


@pytest.mark.sweep
@pytest.mark.parametrize("ranks", [3, 4])
def test_openfold3_with_a_template_one_sample_at_a_time_and_all_its_files(tmp_path, ranks):
    template = complexes.write_template(tmp_path / "known.cif", complexes.chains(23)[0])
    words = openfold3.command(
        tmp_path,
        23,
        template=template,
        model_update=openfold3.UPDATE | {"presets": ["predict", "low_mem"]},
        output_writer_settings={"write_features": True, "write_latent_outputs": True},
    )
    assert "complex_seed_42_latent_output.pt" in assert_same_as_alone(words, tmp_path, ranks)
    assert torch.load(next(tmp_path.rglob("*_batch.pt")), weights_only=False)["template_distogram"].any()


def test_protenix(tmp_path):
    names = assert_same_as_alone(protenix.command(tmp_path, 23), tmp_path)
    assert {"complex_sample_1.cif", "complex_summary_confidence_sample_1.json"} <= names


@pytest.mark.sweep
@pytest.mark.parametrize("ranks", [3, 4])
def test_protenix_with_guidance_two_seeds_and_its_matrices(tmp_path, ranks):
    *words, last = protenix.command(tmp_path, 23)
    options = "--use_tfg_guidance true --need_atom_confidence true --seeds 1,2"
    names = assert_same_as_alone([*words, *options.split(), last], tmp_path, ranks, tolerance=0.011)  # Two decimals.
    assert "complex_full_data_sample_1.json" in names
