"""The package as a user gets it: installed outside the checkout, from a wheel or from a git URL."""

import os
import subprocess
import sys
import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

pytestmark = [pytest.mark.package, pytest.mark.timeout(1800)]


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def from_wheel(folder):
    run("git", "clone", "-q", ROOT, "clone", cwd=folder)
    run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "./clone", cwd=folder)
    (wheel,) = folder.glob("shardtensor-*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {"shardtensor/py.typed", "shard_utils/py.typed"} <= set(names)
    assert not any(name.startswith("tests") for name in names)
    return f"{wheel}[fold]"


def from_git(folder):
    return f"shardtensor[fold] @ git+file://localhost{ROOT}"  # Older pip needs a host.


@pytest.mark.parametrize("source", [from_wheel, from_git])
def test_the_installed_package_folds_the_demo(tmp_path, source):
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    programs = tmp_path / "env" / "bin"
    torch = f"torch=={version('torch').partition('+')[0]}"
    run(programs / "pip", "install", "-q", torch, source(tmp_path), cwd=tmp_path)
    empty = tmp_path / "elsewhere"
    empty.mkdir()
    place = run(programs / "python", "-c", "import shardtensor; print(shardtensor.__file__)", cwd=empty)
    assert place.startswith(str(tmp_path / "env"))
    run(programs / "shardtensor", "fold", "--demo", "--ranks", "2", "--out", "demo.cif", cwd=empty)
    assert "ZN" in (empty / "demo.cif").read_text()  # The bundled file and the dictionary of ligands are there.
