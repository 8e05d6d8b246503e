"""``--dry-run``, and the same forecast at the start of a job on GPUs."""

import re

import pytest
import torch

from benchmarks import predictions
from shardtensor._cli import forecast
from shardtensor._cli.main import main
from shardtensor._tools.plan import Plan
from tests.fold.samples import LONG
from tests.models.whole import boltz, openfold3, protenix
from tests.run.test_commands import shallow_boltz  # noqa: F401


def forecast_for(whole, shared, ranks):
    planned = []

    def predict(count):
        planned.append(count)
        return Plan(1, (count,), int(whole + shared / count), int(0.8 * whole), 0, 0, 0, (), {}, "trunk")

    return forecast.forecast(predict, ranks, 80e9), planned


@pytest.mark.parametrize("ranks", [1, 4, 32])
@pytest.mark.parametrize(("shared", "fewest"), [(30e9, 1), (130e9, 3), (700e9, 12)])
def test_the_fewest_gpus_are_found_in_few_plans(ranks, shared, fewest):
    found, planned = forecast_for(12e9, shared, ranks)
    assert (found.fewest, found.fits) == (fewest, ranks >= fewest) and len(planned) <= 3


def test_very_many_gpus_are_extrapolated_and_weights_that_fit_on_none_are_named():
    found, planned = forecast_for(12e9, 60e12, 8)
    assert "About " in found.remedy and found.fewest == pytest.approx(1000, rel=0.05) and planned == [8]
    assert "No number of GPUs" in forecast_for(100e9, 1e9, 2)[0].remedy


def test_running_out_of_memory_names_the_stage():
    class Stage(torch.nn.Sequential):
        def forward(self):
            raise torch.OutOfMemoryError("full")

    model = torch.nn.ModuleDict({"trunk": Stage(torch.nn.Identity())})
    with pytest.raises(torch.OutOfMemoryError) as caught, forecast.explaining_lack_of_memory(model, "Take 4."):
        model["trunk"]()
    assert forecast.explanation_in(caught.value) == "Out of memory in trunk. Take 4."


def test_the_released_esmfold2_folds_5500_tokens_on_two_gpus(recwarn):
    """Only at such lengths are the per-token tensors sharded too, and a careless cut of one doubles the peak."""
    assert predictions.predict(5_500, 2).peak < predictions.LIMIT
    assert not [str(each.message) for each in recwarn if "shardtensor" in each.category.__module__]


@pytest.fixture
def long_input(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "long.fasta").write_text(f">long\n{LONG * 100}\n")
    return path


def test_fold_predicts_and_writes_nothing(long_input, capfd):
    assert main(["fold", str(long_input), "--demo", "--dry-run", "--ranks", "1", "--memory", "3"]) == 1
    out = capfd.readouterr().out
    assert "2,200 tokens in bf16" in out and "It does not fit in 3.0 GB" in out
    assert float(re.search(r"\d GPUs of 3.0 GB would do, with ([\d.]+) GB", out)[1]) <= 2.7
    assert list(long_input.parent.iterdir()) == [long_input]


@pytest.mark.sweep
def test_fold_refuses_at_the_start_what_cannot_fit(long_input, monkeypatch, capfd):
    monkeypatch.setattr(forecast, "gpu_memory", lambda: 2e9)
    assert main(["fold", str(long_input), "--demo", "--ranks", "1"]) == 1
    out, err = capfd.readouterr()
    assert re.search(r"It cannot fit. .* GPUs of 2.0 GB would do", err) and "Loading" not in out


PACKAGES = [pytest.param(protenix, id="protenix")]
PACKAGES += [pytest.param(each, id=each.__name__, marks=pytest.mark.sweep) for each in (boltz, openfold3)]


def results_in(folder):
    return list(folder.rglob("*.cif"))


@pytest.fixture
def own_torch_settings():
    """A dry run calls the package's command in this process, and that changes torch's settings for good."""
    precision = torch.get_float32_matmul_precision()
    with torch.enable_grad():
        yield
    torch.set_float32_matmul_precision(precision)


@pytest.mark.usefixtures("own_torch_settings")
@pytest.mark.parametrize("package", PACKAGES)
def test_run_predicts_and_folds_nothing(package, tmp_path, shallow_boltz, capfd):  # noqa: F811
    words = [*package.command(tmp_path, 23), str(tmp_path / "out")]
    assert main(["run", "--dry-run", "--ranks", "1", *words]) == 0
    out, err = capfd.readouterr()
    assert "23 tokens" in err and "It fits in 80.0 GB" in out and "Fewest GPUs: 1 GPU " in out
    assert not results_in(tmp_path / "out")


@pytest.mark.sweep
@pytest.mark.parametrize("package", [boltz, openfold3, protenix])
def test_run_refuses_at_the_start_what_cannot_fit(package, tmp_path, shallow_boltz, monkeypatch, capfd):  # noqa: F811
    monkeypatch.setattr(forecast, "gpu_memory", lambda: 1e5)
    main(["run", "--ranks", "2", *package.command(tmp_path, 23), str(tmp_path / "out")])
    assert capfd.readouterr().err.count("This input cannot fit.") == 1 and not results_in(tmp_path / "out")
