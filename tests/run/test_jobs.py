"""How ``run`` starts, waits and fails, with a small package in place of the real ones."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import shardtensor as st
from shardtensor._cli.main import main
from shardtensor._cli.run.results import collect_on_host
from tests.meter import meter
from tests.run import toy
from tests.tools.jobs import environment, free_port, torchrun


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    def run(*fault, ranks=3, version="1.0", script="toy", **changes):
        toy.install(tmp_path, version, script)
        monkeypatch.syspath_prepend(tmp_path)
        toy.register(monkeypatch.setitem, **changes)
        status = main(["run", "--ranks", str(ranks), "--serial-rng", "toy", "fold", str(tmp_path), *fault])
        return status, "".join(capfd.readouterr())

    return run


def assert_written(folder, *lengths):
    assert sorted(int(path.stem) for path in folder.glob("*.pt")) == sorted(lengths)
    torch.manual_seed(0)
    model = toy.Model(4, 4)
    for length in lengths:
        torch.manual_seed(length)
        expected, actual = model({"pair": torch.randn(length, length, 4)}), torch.load(folder / f"{length}.pt")
        assert actual["is_sharded"]
        torch.testing.assert_close(actual["pair"], expected["pair"])


def test_one_rank_streams(run, tmp_path):
    assert run(ranks=1) == (0, "Searching\n")
    assert_written(tmp_path, 2, 7, 5)


@pytest.mark.parametrize("words", [[], ["alphafold", "predict"], ["run_openfold", "train"], ["boltz"]])
def test_an_unknown_command_lists_those_supported(words, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *words])
    assert "`boltz predict` or `run_openfold predict` or `protenix pred`" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"), [({"package": "absent"}, "absent is not installed"), ({"script": "new"}, "no command named")]
)
def test_a_missing_package_or_script(run, change, message, capfd):
    with pytest.raises(SystemExit, match="2"):
        run(**change)
    assert message in capfd.readouterr().err


def test_an_untested_version_that_lacks_the_hooked_method_does_not_run(run):
    status, printed = run(version="2.0", hooks={"tests.run.toy.Model.predict": None})
    assert status == 1 and "Searching" not in printed
    assert printed.count("tested with toy 1.0, and 2.0 is installed") == printed.count("Model.predict is missing") == 1


def test_a_run_that_never_reaches_the_model_says_so(run):
    status, printed = run("no-input", ranks=2)
    assert status == 0 and printed.count("No input reached the model") == 1


def test_the_exit_status_is_the_commands(run):
    assert run("exit", ranks=2) == (7, "Searching\n")


def test_an_error_in_the_model_is_printed_once(run, tmp_path):
    status, printed = run("model-error")
    assert status == 1 and printed.count("ValueError: A wrong input") == printed.count("Traceback") == 1
    assert_written(tmp_path, 2)


def test_ranks_that_run_out_of_memory_together_skip_together(run, tmp_path):
    advice = "shardtensor: error: Out of memory. --dry-run tells how many GPUs would do."
    assert run("memory-on-all", ranks=4) == (0, f"Searching\nSkipping 7\n{advice}\n")
    assert_written(tmp_path, 2, 5)


@pytest.mark.parametrize("rank", [0, pytest.param(2, marks=pytest.mark.sweep)])
def test_all_stop_if_only_one_runs_out_of_memory(run, tmp_path, rank):
    status, printed = run(f"memory-on-{rank}")
    assert status == 1 and "Skipping" not in printed and printed.count("shardtensor: error") == 1
    assert f"Rank {rank} has failed" in printed and "Use more ranks" in printed
    assert_written(tmp_path, 2)


@pytest.mark.sweep
def test_all_stop_if_one_is_killed(run):
    status, printed = run("death-on-1")
    assert status == 1 and "Rank 1" in printed and printed.count("shardtensor: error") == 1


@pytest.mark.sweep
def test_a_long_search_is_no_timeout(run, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDTENSOR_TIMEOUT", "5")
    assert run("slow-search") == (0, "Searching\n")
    assert_written(tmp_path, 2, 7, 5)


def start(launcher, folder, *fault):
    """Each process's exit status, and all that they printed."""
    toy.install(folder)
    words = ["-m", "tests.run.toy", "run", "--serial-rng", "toy", "fold", str(folder), *fault]
    shared = environment(PYTHONPATH=os.pathsep.join([str(folder), str(Path(__file__).parents[2])]))
    step = {"SLURM_STEP_ID": "0", "SLURM_NTASKS": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    tasks = [([sys.executable], step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank}) for rank in "01"]
    with open(folder / "log", "a") as log:
        started = [
            subprocess.Popen([*program, *words], env=shared | variables, stdout=log, stderr=log)
            for program, variables in (tasks if launcher == "srun" else [(torchrun(2), {})])
        ]
    try:
        return [process.wait(100) for process in started], (folder / "log").read_text()
    finally:
        for process in started:
            process.terminate()


@pytest.mark.sweep
@pytest.mark.parametrize("launcher", ["torchrun", "srun"])
def test_under_a_launcher(launcher, tmp_path):
    statuses, printed = start(launcher, tmp_path, "memory-on-all")
    assert not any(statuses) and printed.count("Searching") == printed.count("Skipping") == 1, printed
    assert_written(tmp_path, 2, 5)


@pytest.mark.sweep
@pytest.mark.parametrize(("fault", "status"), [("exit", 7), ("memory-on-0", 1), ("memory-on-1", 1)])
def test_under_srun_every_task_ends_by_itself(fault, status, tmp_path):
    statuses, printed = start("srun", tmp_path, fault)
    assert statuses == [status, status] and printed.count("shardtensor: error") == (status == 1), printed


@pytest.mark.parametrize("shape", [(3,), (2, 2)])
def test_results_reach_only_the_first_rank_and_in_pieces(ranks, shape):
    whole = torch.randn(2, 601, 601)

    def body(mesh):
        pair, is_first = st.scatter_sample({"pair": whole}, 0, mesh, {"pair": (1, 2)})["pair"], dist.get_rank() == 0
        with meter() as reading:
            results = collect_on_host({"pair": pair, "small": [pair[0, :2], "text"]}, is_first)
        if is_first:
            assert torch.equal(results["pair"], whole) and torch.equal(results["small"][0], whole[0, :2])
        else:
            assert results == {"pair": None, "small": [None, "text"]}
        assert reading.peak < whole.nbytes * (is_first + 2.2 / mesh.size())

    ranks.run(body, shape)
