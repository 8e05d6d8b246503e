"""``shardtensor fold`` from end to end, on real ranks."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import gemmi
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from shardtensor._cli.fold import arguments, command, fold_job
from shardtensor._cli.fold.model import DEMO_NOTICE, demo_model
from shardtensor._cli.main import main
from shardtensor._tools.meter import high_water
from tests.fold.samples import HOMOLOGUES, LONG, MIXED, alphafold3

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc")

SEQUENCES = ["MKTAYIAKQRQIS", "GSHMW", "GSHMW"]
FOLD = ["-m", "shardtensor", "fold"]


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    demo_model().save_pretrained(folder)
    return folder


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """A working folder that holds only the input, with no network."""
    folder = tmp_path / "work"
    folder.mkdir()
    (folder / "in.fasta").write_text(f">one\n{SEQUENCES[0]}\n>two\n{':'.join(SEQUENCES[1:])}\n")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    return folder


def fold(*args, status=0):
    assert main(["fold", "--steps=3", *map(str, args)]) == status


def coordinates(path):
    return torch.tensor([site.atom.pos.tolist() for site in gemmi.read_structure(str(path))[0].all()])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def test_the_demo_writes_every_sample_and_says_that_they_mean_nothing(capfd):
    Path("in.fasta").write_text(MIXED)
    fold("in.fasta", "--demo", "--ranks", 2, "--samples", 2)
    out, err = capfd.readouterr()
    endings = ["cif", "fasta", "pae.npy", "pae.png", "rank2.cif", "rank2.pae.npy", "summary.json"]
    assert sorted(os.listdir()) == [f"in.{ending}" for ending in endings]
    assert DEMO_NOTICE in out
    assert DEMO_NOTICE in Path("in.cif").read_text()
    assert re.findall(r"rank (\d): [\d,]+ MiB", out) == ["0", "1"]
    assert re.findall(r"(\d+)% \|", err)[-1] == "100" and err.count("  0% |") == 1
    assert "chain breaks" in err
    model = gemmi.read_structure("in.cif")[0]
    assert {chain.name: " ".join(residue.name for residue in chain) for chain in model} == {
        "A": "MET LYS SEP ALA TYR",
        "B": "DG DA DT",
        "C": "LIG1",
        "Z": "ZN",
    }
    assert all(1 < site.atom.b_iso <= 100 for site in model.all())
    assert np.load("in.pae.npy").shape == (22, 22)


def test_a_folder_folds_with_one_load_and_a_rerun_skips_what_is_done(capfd):
    def server_job(name, sequence):
        return {"name": name, "sequences": [{"proteinChain": {"sequence": sequence, "count": 1}}]}

    Path("hits.a3m").write_text(HOMOLOGUES)
    Path("in.json").write_text(alphafold3({"protein": {"sequence": LONG, "unpairedMsaPath": "hits.a3m"}}))
    Path("jobs.json").write_text(json.dumps([server_job("../../up", "MK"), server_job("bad", "M1")]))
    Path("bad.yaml").write_text("sequences: [")
    Path("notes.txt").write_text("not an input")
    options = (".", "--demo", "--ranks", 2, "--out", "results/all", "--skip-done")
    fold(*options, status=1)
    out, err = capfd.readouterr()
    assert out.count("Loading") == 1
    assert re.findall(r"error: ([^:\n]*)", err) == [
        "bad.yaml",
        "jobs.json, job 2",
        "2 jobs could not be folded; the causes are above.",
    ]
    assert sorted(map(str, Path("..").rglob("*.cif"))) == [
        f"../work/results/all/{name}.cif" for name in ("in-2", "in", "jobs_up")
    ]

    Path("in.fasta").write_text("GG")
    fold(*options, status=1)
    out = capfd.readouterr().out
    assert re.findall(r"(Skipping|Folding) ([\w.]+)", out) == [
        ("Skipping", "in.json"),
        ("Skipping", "jobs.json"),
        ("Folding", "in.fasta"),
    ]


def test_a_job_that_fails_after_its_fold_leaves_the_ranks_ready_for_the_next(monkeypatch, capfd):
    def broken_if_short(model, features, *args, real=fold_job.fold_sharded):
        for sample in real(model, features, *args):
            if sample and len(sample[1]) == 2:
                sample[0].coordinates[0] = np.nan
            yield sample

    monkeypatch.setattr(fold_job, "fold_sharded", broken_if_short)
    Path("short.fasta").write_text("GG")
    fold("in.fasta", "short.fasta", "--demo", "--ranks", 2, status=1)
    assert "short.fasta: the model returned numbers that are not finite" in capfd.readouterr().err
    assert [name for name in os.listdir() if not name.startswith("in.")] == ["short.fasta"]
    assert Path("in.cif").exists()


@pytest.mark.parametrize(("accelerator", "dtype"), [(None, "fp32"), (torch.device("cuda"), "bf16")])
def test_the_defaults_are_biohubs(monkeypatch, accelerator, dtype):
    monkeypatch.setattr(arguments, "_accelerator", lambda: accelerator)
    monkeypatch.setattr(arguments, "fold", lambda request: vars(request.settings))
    expected = {"weights": "biohub/ESMFold2-hf", "samples": 1, "loops": 20, "steps": 200, "alignment_rows": 1024}
    assert main(["fold", "in.fasta"]) == expected | {"dtype": dtype, "seeds": ()}


def test_saved_weights_and_a_seed_give_one_structure_on_any_number_of_ranks(weights):
    fold("in.fasta", "--demo", "--ranks", 1, "--seed", 5, "--out", "1.cif")
    entries = [{"protein": {"sequence": sequence}} for sequence in SEQUENCES]
    Path("seeded.json").write_text(alphafold3(*entries, modelSeeds=[5]))
    fold("seeded.json", "--weights", weights, "--loops", 1, "--ranks", 4, "--out", "4.cif")
    torch.testing.assert_close(coordinates("4.cif"), coordinates("1.cif"), atol=5e-3, rtol=0)
    assert DEMO_NOTICE not in Path("4.cif").read_text()
    fold("in.fasta", "--demo", "--ranks", 1, "--seed", 6, "--out", "other.cif")
    assert (coordinates("other.cif") - coordinates("1.cif")).abs().max() > 1


def test_bf16_is_close_to_fp32_but_not_the_same(weights):
    for dtype in ("fp32", "bf16"):
        fold("in.fasta", "--weights", weights, "--ranks", 2, "--loops", 1, "--dtype", dtype, "--out", f"{dtype}.cif")
    error = (coordinates("bf16.cif") - coordinates("fp32.cif")).norm() / coordinates("fp32.cif").norm()
    assert 1e-4 < error < 0.1


@pytest.mark.parametrize(
    ("dtype", "ranks", "options"),
    [
        ("fp32", 2, ["--offload-lm", "--shard-lm"]),
        pytest.param("bf16", 4, ["--shard-lm --offload-lm"], marks=pytest.mark.sweep),
    ],
)
def test_where_the_language_model_is_kept_does_not_change_the_structure(dtype, ranks, options):
    common = ("in.fasta", "--demo", "--dtype", dtype, "--ranks", ranks)
    fold(*common)
    for option in options:
        fold(*common, *option.split(), "--out", "other.cif")
        assert torch.equal(coordinates("other.cif"), coordinates("in.cif"))


def test_the_meter_sees_a_passing_peak_but_not_an_earlier_one():
    torch.ones(2**26).sum()
    with high_water("cpu") as reading:
        torch.ones(2**24).sum()
    assert reading.peak == pytest.approx(2**26, rel=0.2)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["absent.fasta"], "absent.fasta: cannot read the file"),
        ([os.devnull], "the file is empty"),
        (["in.fasta", "--out", "x.pdb"], "must name a .cif file"),
        (["in.fasta", os.devnull, "--out", "x.cif"], "--out must name a folder"),
        ([".."], "holds no file that ends in .fasta"),
        (["in.fasta", "--out", "absent/x.cif"], "the folder absent does not exist"),
        (["in.fasta", "--out", "in.fasta/x.cif"], "Not a directory"),
        (["in.fasta", "--weights", "./absent"], "not a folder with a config.json"),
        (["in.fasta", "--weights", "."], "not a folder with a config.json"),
    ],
)
def test_bad_input_is_one_line_before_any_rank_starts(monkeypatch, capfd, args, message):
    monkeypatch.setattr(command, "launch", lambda *_: pytest.fail("ranks started"))
    assert main(["fold", *args]) == 1
    [line] = capfd.readouterr().err.splitlines()
    assert message in line
    assert os.listdir() == ["in.fasta"]


@pytest.mark.parametrize("args", [[], ["--demo", "--ranks=0"], ["--demo", "--seed=-1"], ["--demo", "--weights=x"]])
def test_bad_options_are_usage_errors(args):
    with pytest.raises(SystemExit, match="2"):
        main(["fold", *args])


def test_a_missing_library_names_the_install_command(monkeypatch, capfd):
    monkeypatch.setitem(sys.modules, "gemmi", None)
    assert main(["fold", "--demo"]) == 1
    assert 'needs gemmi. In a clone of shardtensor, run: pip install ".[fold]"' in capfd.readouterr().err


def rename_as_biohub(folder):
    tensors = load_file(folder / "model.safetensors")
    save_file({k.replace(".layers.", ".blocks."): v for k, v in tensors.items()}, folder / "model.safetensors")


@pytest.mark.parametrize(
    "convert",
    [rename_as_biohub, lambda folder: (folder / "config.json").write_text('{"model_type": "esmfold2", "d_pair": 256}')],
)
def test_weights_in_biohubs_own_layout_are_refused_before_any_rank_starts(
    weights, tmp_path, monkeypatch, capfd, convert
):
    monkeypatch.setattr(command, "launch", lambda *_: pytest.fail("ranks started"))
    convert(copy := shutil.copytree(weights, tmp_path / "copy"))
    fold("in.fasta", "--weights", copy, status=1)
    assert "in the layout of Biohub's own code" in capfd.readouterr().err


def drop_a_tensor(folder):
    tensors = load_file(folder / "model.safetensors")
    save_file({k: v for k, v in tensors.items() if k != "distogram_head.bias"}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: os.truncate(folder / "model.safetensors", 5000), "Cannot load"),
        (lambda folder: (folder / "config.json").write_text("{"), "Cannot load"),
        (lambda folder: (folder / "config.json").write_text(json.dumps({"model_type": "esm"})), "not ESMFold2"),
        (drop_a_tensor, "lacks 1 of the model's tensors, such as distogram_head.bias"),
    ],
)
def test_damaged_weights_are_one_line(weights, tmp_path, capfd, damage, message):
    damage(copy := shutil.copytree(weights, tmp_path / "copy"))
    assert main(["fold", "in.fasta", "--weights", str(copy), "--ranks", "2"]) == 1
    [line] = capfd.readouterr().err.splitlines()
    assert message in line


def test_running_out_of_memory_suggests_what_to_change(monkeypatch, capfd):
    monkeypatch.setattr(fold_job, "fold_sharded", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert main(["fold", "in.fasta", "--demo"]) == 1
    assert "--dry-run tells how many GPUs would do. What needs less: more ranks" in capfd.readouterr().err


def test_the_default_weights_with_no_network(tmp_path):
    env = {**os.environ, "HF_HOME": str(tmp_path / "hub")}
    done = subprocess.run([sys.executable, *FOLD, "in.fasta"], env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1
    assert re.fullmatch(r"shardtensor: error: Cannot load biohub/ESMFold2-hf: .* or try --demo\.\n", done.stderr)


def test_under_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    args = [*torchrun, f"--master-port={free_port()}", *FOLD, "in.fasta", "--demo", "--steps=3", "--out", "job.cif"]
    done = subprocess.run(args, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Wrote job.cif") == 1
    fold("in.fasta", "--demo", "--ranks", 2)
    torch.testing.assert_close(coordinates("job.cif"), coordinates("in.cif"), atol=5e-3, rtol=0)


def test_under_srun_a_mistake_ends_every_task_with_one_message():
    step = {"SLURM_STEP_ID": "0", "SLURM_NTASKS": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    args = [sys.executable, *FOLD, "--demo", "--ranks", "3"]
    envs = [{**os.environ, **step, "SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in "01"]
    tasks = [subprocess.Popen(args, env=env, stderr=subprocess.PIPE, text=True) for env in envs]
    try:
        errors = "".join(task.communicate(timeout=120)[1] for task in tasks)
    finally:
        for task in tasks:
            task.kill()
    assert [task.returncode for task in tasks] == [1, 1]
    assert errors.count("--ranks is 3, but torchrun or srun started 2") == 1
    assert "Traceback" not in errors


@pytest.mark.parametrize(
    "number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.sweep)], ids=lambda number: number.name
)
def test_an_interrupted_fold_leaves_no_output_and_no_rank(number):
    with subprocess.Popen(
        [sys.executable, *FOLD, "in.fasta", "--demo", "--ranks", "2", "--samples", "1000"],
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
        preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL),  # a background job starts with it ignored
    ) as parent:
        while len(os.listdir()) == 1:  # until the first sample is among the drafts
            assert parent.poll() is None
            time.sleep(0.05)
        (os.killpg if number == signal.SIGINT else os.kill)(parent.pid, number)  # Ctrl-C goes to the whole group
        assert parent.wait(30) == 128 + number
        with pytest.raises(ProcessLookupError):
            os.killpg(parent.pid, 0)
        assert "Traceback" not in parent.stderr.read()
    assert os.listdir() == ["in.fasta"]
