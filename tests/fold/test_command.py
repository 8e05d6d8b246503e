"""``shardtensor fold`` from end to end, on real ranks."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import gemmi
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

import shardtensor as st
from shardtensor._cli.fold import command, run
from shardtensor._cli.fold.fasta import Chain
from shardtensor._cli.fold.memory import MemoryMeter
from shardtensor._cli.fold.model import DEMO_NOTICE, demo_model
from shardtensor._cli.main import main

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


def fold(*args):
    assert main(["fold", *map(str, args)]) == 0


def coordinates(path):
    return torch.tensor([site.atom.pos.tolist() for site in gemmi.read_structure(str(path))[0].all()])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def test_the_demo_writes_both_files_and_says_that_they_mean_nothing(capfd):
    fold("in.fasta", "--demo", "--ranks", 2)
    out, err = capfd.readouterr()
    assert sorted(os.listdir()) == ["in.cif", "in.fasta", "in.pae.png"]
    assert DEMO_NOTICE in out
    assert DEMO_NOTICE in Path("in.cif").read_text()
    assert re.findall(r"rank (\d): [\d,]+ MiB", out) == ["0", "1"]
    assert set(re.findall(r"(\w[\w ]*?) +100%", err)) == {"Language model", "Trunk", "Diffusion", "Confidence"}
    model = gemmi.read_structure("in.cif")[0]
    assert [gemmi.one_letter_code([residue.name for residue in chain]) for chain in model] == SEQUENCES
    assert all(1 < site.atom.b_iso <= 100 for site in model.all())


def test_saved_weights_and_a_seed_give_one_structure_on_any_number_of_ranks(weights):
    fold("in.fasta", "--demo", "--ranks", 1, "--seed", 5, "--out", "1.cif")
    for ranks in (3, 4):
        fold("in.fasta", "--weights", weights, "--ranks", ranks, "--seed", 5, "--out", f"{ranks}.cif")
        torch.testing.assert_close(coordinates(f"{ranks}.cif"), coordinates("1.cif"), atol=5e-3, rtol=0)
    assert DEMO_NOTICE not in Path("4.cif").read_text()
    fold("in.fasta", "--demo", "--ranks", 1, "--seed", 6, "--out", "other.cif")
    assert (coordinates("other.cif") - coordinates("1.cif")).abs().max() > 1


def test_bf16_is_close_to_fp32_but_not_the_same(weights):
    for dtype in ("fp32", "bf16"):
        fold("in.fasta", "--weights", weights, "--ranks", 2, "--samples", 1, "--dtype", dtype, "--out", f"{dtype}.cif")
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
    common = ("in.fasta", "--demo", "--samples", 1, "--dtype", dtype, "--ranks", ranks)
    fold(*common)
    for option in options:
        fold(*common, *option.split(), "--out", "other.cif")
        assert torch.equal(coordinates("other.cif"), coordinates("in.cif"))


def test_fewer_residues_than_ranks():
    Path("short.fasta").write_text("GG")
    fold("short.fasta", "--demo", "--ranks", 3)
    assert coordinates("short.cif").shape == (8, 3)


def fold_both_ways(chains):
    run.MAX_PAE_SIDE = 8
    mesh, model = st.init_meshes(dist.get_world_size()).domain, demo_model()
    plain = run.fold_plain(model, chains, seed=1)
    return plain, run.fold_sharded(st.prepare(model, mesh), chains, mesh, seed=1, serial_rng=True)


def test_the_sharded_fold_matches_plain_pytorch_and_thins_a_large_pae():
    results = st.launch(partial(fold_both_ways, [Chain("A", "", sequence) for sequence in SEQUENCES]), 4)
    plain, sharded = results[0]
    assert (sharded.pae_stride, sharded.pae.shape) == (3, (8, 8))
    torch.testing.assert_close(vars(sharded), vars(plain), atol=2e-3, rtol=0)
    assert [prediction for _, prediction in results[1:]] == [None] * 3


def test_the_meter_sees_a_passing_peak_but_not_an_earlier_one():
    torch.ones(2**26).sum()
    meter = MemoryMeter(torch.device("cpu"))
    torch.ones(2**24).sum()
    assert meter.read().growth == pytest.approx(2**26, rel=0.2)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["absent.fasta"], "Cannot read absent.fasta"),
        ([os.devnull], "holds no sequence"),
        (["in.fasta", "--out", "x.pdb"], "must name a .cif file"),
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
    monkeypatch.setattr(command, "fold_sharded", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert main(["fold", "in.fasta", "--demo"]) == 1
    assert "Out of memory. Try more ranks" in capfd.readouterr().err


def test_the_default_weights_with_no_network(tmp_path):
    env = {**os.environ, "HF_HOME": str(tmp_path / "hub")}
    done = subprocess.run([sys.executable, *FOLD, "in.fasta"], env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1
    assert re.fullmatch(r"shardtensor: error: Cannot load biohub/ESMFold2: .* or try --demo\.\n", done.stderr)


def test_under_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    args = [*torchrun, f"--master-port={free_port()}", *FOLD, "in.fasta", "--demo", "--out", "job.cif"]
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
        [sys.executable, *FOLD, "--demo", "--ranks", "2"],
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
        preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL),  # a background job starts with it ignored
    ) as parent:
        assert any("Trunk" in line for line in parent.stderr)
        (os.killpg if number == signal.SIGINT else os.kill)(parent.pid, number)  # Ctrl-C goes to the whole group
        assert parent.wait(30) == 128 + number
        with pytest.raises(ProcessLookupError):
            os.killpg(parent.pid, 0)
        assert "Traceback" not in parent.stderr.read()
    assert os.listdir() == ["in.fasta"]
