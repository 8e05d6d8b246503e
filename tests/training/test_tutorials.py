"""The training tutorials, run as a user runs them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from matplotlib.image import imread

TUTORIALS = Path(__file__).parents[2] / "tutorials"


def run(name, folder, *options):
    done = subprocess.run(
        [sys.executable, TUTORIALS / name, *options], cwd=folder, capture_output=True, text=True, timeout=500
    )
    assert done.returncode == 0, done.stderr
    assert "GatherWarning" not in done.stderr
    return [float(number) for number in re.findall(r"\d+\.\d+(?:e[-+]\d+)?", done.stdout)]


def test_the_pairformer_learns_as_in_one_process_before_and_after_resuming(tmp_path):
    first, last, difference = run("train_pairformer.py", tmp_path, "--steps=4")
    assert last < first and difference < 1e-4
    assert imread(tmp_path / "build/train_pairformer/loss.png").shape[:2] == (400, 700)


def test_the_point_cloud_model_learns_as_in_one_process(tmp_path):
    first, last, difference = run("train_point_cloud.py", tmp_path, "--epochs=4")
    assert last < first and difference < 1e-5


def test_lightning_trains_as_one_process_does(tmp_path):
    from tutorials.train_lightning import Smoother, examples

    torch.manual_seed(0)
    model, samples = Smoother(), examples()
    optimiser = model.configure_optimizers()
    for batch in [samples[:2], samples[2:]] * 2:
        optimiser.zero_grad()
        (loss := sum(model(sample["pair"][None]) for sample in batch) / 2).backward()
        optimiser.step()
    [printed] = run("train_lightning.py", tmp_path)
    assert abs(printed - loss.item()) < 1e-4


@pytest.mark.sweep
def test_openfold3_is_fine_tuned_as_in_one_process(tmp_path):
    first, last, difference = run("finetune_openfold3.py", tmp_path, "--epochs=2")[-3:]
    assert last < first and difference < 1e-3
