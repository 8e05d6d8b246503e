"""The packages' own commands write the same files on several ranks as alone."""

import functools
import subprocess
import sys
from importlib import resources

import pytest
import torch
from rdkit.Chem import AllChem, Descriptors

from shardtensor._base.trees import named_tensors
from shardtensor._cli.main import main
from shardtensor._cli.run import team
from tests.models.whole import boltz, complexes, openfold3, protenix
from tests.run.files import assert_same_as_alone, assert_same_files
from tests.tools.jobs import environment, torchrun

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*Disabling autocast")


@pytest.fixture
def shallow_boltz(monkeypatch):
    """One block for the command's 64, and float32, in which rounding hides no fault."""
    from boltz import main as command

    for name in ("PairformerArgs", "PairformerArgsV2"):
        monkeypatch.setattr(command, name, functools.partial(getattr(command, name), num_blocks=1))
    monkeypatch.setattr(command, "MSAModuleArgs", functools.partial(command.MSAModuleArgs, msa_blocks=1))
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    monkeypatch.setattr(AllChem, "Descriptors", Descriptors, raising=False)  # Newer versions of RDKit lack it.
    trainer = command.Trainer
    monkeypatch.setattr(command, "Trainer", lambda **options: trainer(**options | {"precision": 32}))


@pytest.fixture
def pair_results(monkeypatch, tmp_path):
    """Gives the names of the pair-sized results that went to the first rank."""
    collect, log = team.collect_on_host, tmp_path / "collected"

    def noted(results, is_first):
        names = [name for name, tensor in named_tensors(results).items() if tensor.shape.count(23) > 1]
        if is_first:
            log.write_text(" ".join(name.rpartition(".")[2] for name in names))
        return collect(results, is_first)

    monkeypatch.setattr(team, "collect_on_host", noted)
    return lambda: set(log.read_text().split())


def test_boltz(tmp_path, shallow_boltz, pair_results, capfd):
    names = assert_same_as_alone(boltz.command(tmp_path, 23), tmp_path)
    assert {"complex_model_0.cif", "pae_complex_model_0.npz", "confidence_complex_model_0.json"} <= names
    assert pair_results() == {"pae", "pde"}
    assert capfd.readouterr().out.count("Processing 1 inputs") == 2  # Once in each run.


@pytest.mark.sweep
def test_boltz_1(tmp_path, shallow_boltz):
    *words, last = boltz.command(tmp_path, 23)
    boltz.write_boltz1(tmp_path / "cache")
    assert "complex_model_0.cif" in assert_same_as_alone([*words, "--model", "boltz1", last], tmp_path)


@pytest.mark.sweep
def test_boltz_may_not_start_ranks_of_its_own(tmp_path, shallow_boltz, capfd):
    assert main(["run", "--ranks", "2", *boltz.command(tmp_path, 23), str(tmp_path), "--devices", "2"]) == 1
    assert capfd.readouterr().err.count("would start ranks of its own") == 1


@pytest.mark.sweep
def test_boltz_as_released_under_torchrun(tmp_path):
    """All 64 blocks, in bfloat16, and in new interpreters."""
    words = [*boltz.command(tmp_path, 13), str(out := tmp_path / "out")]
    start = functools.partial(subprocess.run, env=environment(TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1"), check=True)
    start([sys.executable, "-m", "boltz.main", *words[1:]])
    expected = out.rename(tmp_path / "alone")
    start([*torchrun(3), "-m", "shardtensor", "run", "--serial-rng", *words])
    assert "complex_model_0.cif" in assert_same_files(out, expected, 0.1)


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


def test_openfold3(tmp_path, pair_results, capfd):
    def with_kernels(words):
        runner = tmp_path / "runner.yml"
        runner.write_text(runner.read_text().replace("kernels: false", "kernels: true"))
        return words

    names = assert_same_as_alone(openfold3.command(tmp_path, 23), tmp_path, with_kernels=with_kernels)
    assert {"complex_seed_42_sample_2_model.cif", "complex_seed_42_sample_2_confidences.json"} <= names
    assert pair_results() == {"pae", "pde"}
    assert capfd.readouterr().err.count("Switching off OpenFold3's use_triton_triangle_kernels") == 1


@pytest.mark.sweep
@pytest.mark.parametrize("ranks", [3, 4])
def test_openfold3_with_a_template_one_sample_at_a_time_and_all_its_files(tmp_path, ranks):
    template = str(resources.files("openfold3") / "tests/test_data/mmcifs/1ubq.cif")
    words = openfold3.command(
        tmp_path,
        23,
        template=template,
        model_update=openfold3.UPDATE | {"presets": ["predict", "low_mem"]},
        data_module_args={"num_workers": 1},  # From a fork server, as by default.
        output_writer_settings={"write_features": True, "write_latent_outputs": True},
    )
    assert "complex_seed_42_latent_output.pt" in assert_same_as_alone(words, tmp_path, ranks)
    assert torch.load(next(tmp_path.rglob("*_batch.pt")), weights_only=False)["template_distogram"].any()


def test_protenix(tmp_path, pair_results, capfd):
    def with_kernels(words):
        return ["cuequivariance" if word == "torch" else word for word in words]

    names = assert_same_as_alone(protenix.command(tmp_path, 23), tmp_path, with_kernels=with_kernels)
    assert not pair_results() and capfd.readouterr().err.count("in place of cuequivariance's") == 2
    assert {"complex_sample_1.cif", "complex_summary_confidence_sample_1.json"} <= names


@pytest.mark.sweep
@pytest.mark.parametrize("ranks", [3, 4])
def test_protenix_with_guidance_two_seeds_and_its_matrices(tmp_path, ranks):
    *words, last = protenix.command(tmp_path, 23)
    options = "--use_tfg_guidance true --need_atom_confidence true --seeds 1,2"
    names = assert_same_as_alone([*words, *options.split(), last], tmp_path, ranks, tolerance=0.011)  # Two decimals.
    assert "complex_full_data_sample_1.json" in names


@pytest.mark.sweep
def test_without_serial_rng_a_seed_gives_the_same_files_on_any_number_of_ranks(tmp_path):
    words = protenix.command(tmp_path, 23)
    for ranks in "13":
        assert main(["run", "--ranks", ranks, *words, str(tmp_path / ranks)]) == 0
    assert "complex_sample_1.cif" in assert_same_files(tmp_path / "3", tmp_path / "1", 2e-3)
